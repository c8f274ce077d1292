"""Constants that keep their identity from one plan to the next, so that weights are folded and packed once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from faltung.core.arrays import memory_order, numpy_address
from faltung.core.cache import cached_property
from faltung.core.dtypes import DType

SMALL = 4096
"""Up to this many elements, a constant is computed at once and told from others by its contents."""


class LazyArray:
    """The array `function(*arguments)`, where an argument that is itself a `LazyArray` stands for its array.

    Only an array that a plan reads is kept, so the steps between a file's weights and the folded ones hold no memory.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], shape: tuple[int, ...], dtype: DType
    ) -> None:
        self._function, self._arguments, self.shape, self.dtype = function, arguments, shape, dtype

    @property
    def array(self) -> np.ndarray:
        """The array without gaps, which is kept from now on."""
        array = self.compute()
        # Of two threads that both compute it, each gets the first result.
        kept: np.ndarray = vars(self).setdefault("_array", array.copy() if memory_order(array) is None else array)
        return kept

    def compute(self) -> np.ndarray:
        """The array, which is not kept on this account."""
        if (kept := vars(self).get("_array")) is not None:
            return np.asarray(kept)
        with np.errstate(all="ignore"):
            arguments = (each.compute() if isinstance(each, LazyArray) else each for each in self._arguments)
            return np.asarray(self._function(*arguments), self.dtype)

    @cached_property
    def is_whole(self) -> bool:
        """Whether all its elements are whole numbers. The first few settle that for most weights."""
        array = self.compute()
        return all(np.array_equal(part, np.rint(part)) for part in (array.flat[:64], array))


class Constants:
    """Gives one `LazyArray` for one value, for as long as a plan uses it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, LazyArray] = WeakValueDictionary()

    def of(self, array: np.ndarray, dtype: DType) -> LazyArray:
        """The array as `dtype`. A large one is not copied: it is told by its address, so it must never change."""
        if array.size > SMALL:
            key = (numpy_address(array), array.shape, array.strides, array.dtype, dtype)
            return self._known.setdefault(key, LazyArray(np.asarray, (array,), array.shape, dtype))
        contents = array.astype(dtype).tobytes(), array.shape, dtype
        return self._known.setdefault(contents, LazyArray(_from_bytes, contents, array.shape, dtype))

    def derive(
        self, shape: tuple[int, ...], dtype: DType, function: Callable[..., Any], *arguments: Hashable
    ) -> LazyArray:
        """The constant `function(*arguments)`, which has `shape`. `function` is the same object in every plan."""
        lazy = LazyArray(function, arguments, shape, dtype)
        if math.prod(shape) <= SMALL:
            return self.of(lazy.compute(), dtype)
        return self._known.setdefault((function, *arguments), lazy)


def _from_bytes(data: bytes, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()
