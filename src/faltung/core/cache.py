"""Caches that hold no lock, so that a fork cannot leave one locked."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(dict[K, V]):
    """A dictionary that forgets its oldest entries once their sizes add up to more than `capacity`."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity, self.size = capacity, 0
        self._sizes: dict[K, int] = {}

    def remember(self, key: K, value: V, size: int = 1) -> V:
        """Add an entry and return its value. The newest entry stays, however large it is."""
        self.forget(key)
        while self and self.size + size > self.capacity:
            # Another thread may evict or add an entry in between.
            with suppress(RuntimeError, StopIteration):
                self.forget(next(iter(self)))
        self[key] = value
        replaced = self._sizes.pop(key, 0)
        self._sizes[key] = size
        self.size += size - replaced
        return value

    def forget(self, key: K) -> None:
        self.pop(key, None)
        size = self._sizes.pop(key, 0)
        self.size -= size

    def clear(self) -> None:
        super().clear()
        self._sizes, self.size = {}, 0


class cached_property(Generic[V]):
    """A cached property without the lock that Python 3.11's shares among instances. Two threads may both compute."""

    def __init__(self, compute: Callable[[Any], V]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> V:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self.compute.__name__] = self.compute(instance)
        return value
