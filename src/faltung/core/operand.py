"""An array's description, without its data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.dtypes import DType


class Operand(NamedTuple):
    """Strides count elements, and may be zero or negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType, order: Sequence[int] | None = None) -> "Operand":
        """An array without gaps, whose axes lie in memory in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= max(shape[axis], 1)
        return Operand(tuple(shape), tuple(strides), dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def permute(self, order: Sequence[int | None]) -> "Operand":
        """Reorder the axes; None stands for a new axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in order)
        return Operand(shape, tuple(0 if axis is None else self.strides[axis] for axis in order), self.dtype)

    @property
    def is_contiguous(self) -> bool:
        dense = Operand.dense(self.shape, self.dtype).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    @property
    def is_channels_last(self) -> bool:
        """Whether axis 1 is innermost in memory, and the others keep their order."""
        steps = [abs(self.strides[axis]) for axis in (0, *range(2, len(self.shape)), 1) if self.shape[axis] > 1]
        return self.shape[1] > 1 and steps[-1] > 0 and steps == sorted(steps, reverse=True)

    @property
    def byte_span(self) -> tuple[int, int]:
        """The first byte and the one past the last, counted from element zero."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    @property
    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return self.size > 0
            reach += (size - 1) * stride
        return False
