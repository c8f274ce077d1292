"""Constants that keep their identity from one trace to the next, so that weights are folded and packed once."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from faltung.core.arrays import numpy_address
from faltung.core.dtypes import BYTES, FLOAT32, INT16, INT32, DType

# Up to this many elements, a constant is computed at once and told from others by its contents.
_SMALL = 4096
INTEGERS = (*BYTES, INT16, INT32)
"""Those of quantised layers. A constant of any other type becomes float32."""


class Known:
    """The array `function(*arguments)`, where an argument that is itself `Known` stands for its array.

    Only an array that has been asked for is kept, so the steps between a file's weights and the folded ones hold no
    memory.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], dtype: DType) -> None:
        self._function, self._arguments, self.dtype = function, arguments, dtype

    @property
    def array(self) -> np.ndarray:
        # Of two threads that both compute it, each gets the first result.
        return vars(self).setdefault("_array", self.compute())

    def compute(self) -> np.ndarray:
        """The array, which is not kept on this account."""
        if "_array" in vars(self):
            return self._array  # type: ignore[attr-defined]
        with np.errstate(all="ignore"):
            arguments = (each.compute() if isinstance(each, Known) else each for each in self._arguments)
            return np.asarray(self._function(*arguments), self.dtype)


class Constants:
    """Gives one `Known` for one value, for as long as a program uses it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Known] = WeakValueDictionary()

    def of(self, array: np.ndarray) -> Known:
        """A large array is not copied. It is told by its address, so it must never change."""
        dtype = array.dtype if array.dtype in INTEGERS else FLOAT32
        if array.size > _SMALL:
            key = (numpy_address(array), array.shape, array.strides, array.dtype)
            return self._known.setdefault(key, Known(np.asarray, (array,), dtype))
        contents = array.astype(dtype).tobytes(), array.shape, dtype
        return self._known.setdefault(contents, Known(_from_bytes, contents, dtype))

    def derive(self, shape: tuple[int, ...], dtype: DType, function: Callable[..., Any], *arguments: Hashable) -> Known:
        """`function` is the same object in every trace, and its result has `shape`."""
        known = Known(function, arguments, dtype)
        if math.prod(shape) <= _SMALL:
            return self.of(known.compute())
        return self._known.setdefault((function, *arguments), known)


def _from_bytes(data: bytes, shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()
