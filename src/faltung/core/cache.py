"""Caches that hold no lock, so that a fork cannot leave one locked."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """Forgets its oldest entries. Look-ups are a plain dictionary's."""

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


class cached_property(Generic[V]):
    """That of `functools` has one lock for all instances in Python 3.11. Here two threads may both compute."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self.compute.__name__] = self.compute(instance)
        return value
