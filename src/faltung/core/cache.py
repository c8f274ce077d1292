"""A dictionary of bounded size."""

from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Forgets its oldest entries. Look-ups are a plain dictionary's, and no lock is needed, so a fork is safe."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity

    def remember(self, key: K, value: V) -> V:
        while len(self) >= self.capacity:
            # Another thread may evict or add an entry in between.
            with suppress(KeyError, RuntimeError, StopIteration):
                del self[next(iter(self))]
        self[key] = value
        return value
