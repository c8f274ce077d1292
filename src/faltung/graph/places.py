"""Where a node's elements lie in memory, and what a view makes of that."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.arrays import memory_order
from faltung.core.dtypes import DType
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc
from faltung.cpu.runtime.memory import Arena, Buffer, Region, array_buffer, table
from faltung.graph import shapes
from faltung.graph.nodes import Shape

# Pixels whose distance is a multiple of 1 KiB share four of a first-level cache's 64 sets. One more line spreads them.
_CROWDED_BYTES, _LINE_BYTES = 1024, 64


class Place(NamedTuple):
    buffer: Buffer
    """Element zero."""
    shape: Shape
    strides: tuple[Index, ...]

    @staticmethod
    def of_call(position: int, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> "Place":
        """One of the call's arrays, which has no gaps."""
        return Place(array_buffer(position, dtype), shape, _strides(shape, order or range(len(shape))))

    @staticmethod
    def of_array(array: np.ndarray) -> "Place | None":
        """None if it has gaps."""
        order = memory_order(array)
        if order is None:
            return None
        return Place(table(array.transpose(order), array.dtype), array.shape, _strides(array.shape, order))

    @staticmethod
    def temporary(shape: Shape, dtype: DType, order: Sequence[int]) -> "Place":
        room = shape
        if list(order) != sorted(order):
            inner = shape[order[-1]]
            if shapes.is_static([inner]) and inner * dtype.itemsize % _CROWDED_BYTES == 0:
                room = shapes.with_size(shape, order[-1], inner + _LINE_BYTES // dtype.itemsize)
        return Place(Arena(Region.SHARED).take(math.prod(room), dtype), shape, _strides(room, order))

    @property
    def operand(self) -> TensorDesc:
        return TensorDesc(self.shape, self.strides, self.buffer.dtype)

    def permuted(self, order: Sequence[int]) -> "Place":
        return Place(self.buffer, *self.operand.permute(order)[:2])

    def sliced(self, axis: int, start: Index, count: Index, step: int = 1) -> "Place":
        stride = self.strides[axis]
        shape, strides = shapes.with_size(self.shape, axis, count), shapes.with_size(self.strides, axis, stride * step)
        return Place(self.buffer + start * stride, shape, strides)

    def at(self, index: int) -> "Place":
        return Place(self.buffer + index * self.strides[0], self.shape[1:], self.strides[1:])

    def expanded(self, shape: Shape) -> "Place":
        axes = zip(self.shape, shape, self.strides, strict=True)
        return Place(self.buffer, shape, tuple(stride if old == new else 0 for old, new, stride in axes))

    def reshaped(self, shape: Shape) -> "Place | None":
        """None if no strides describe it."""
        strides: list[Index] = [0] * len(shape)
        for before, after in shapes.matching_axes(self.shape, shape):
            for outer, inner in itertools.pairwise(before):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
            stride = self.strides[before[-1]]
            for axis in reversed(after):
                strides[axis], stride = stride, stride * shape[axis]
        return Place(self.buffer, shape, tuple(strides))

    def coincides(self, other: "Place") -> bool:
        """With one of the same shape."""
        a, b = self.buffer, other.buffer
        if not (a.base is b.base or (isinstance(a.base, int) and isinstance(b.base, int) and a.base == b.base)):
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return bool(a.offset == b.offset) and all(mine == theirs or size == 1 for size, mine, theirs in axes)


def _strides(shape: Shape, order: Sequence[int]) -> tuple[Index, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
