"""An array's description, without its data."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from faltung.core.dtypes import DType
from faltung.core.symbolic import Index, maximum, minimum, surely

# A stride up to this is part of a plan's choice, as that of a colour's plane in a photo is.
SHORT_STRIDE = 4

T = TypeVar("T")


class TensorDesc(NamedTuple):
    """Strides count elements, and may be zero or negative."""

    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    dtype: DType

    @staticmethod
    def dense(shape: Sequence[Index], dtype: DType, order: Sequence[int] | None = None) -> "TensorDesc":
        """An array without gaps, whose axes lie in memory in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= shape[axis] or 1
        return TensorDesc(tuple(shape), tuple(strides), dtype)

    @property
    def size(self) -> Index:
        return math.prod(self.shape)

    def fixed(self) -> "TensorDesc":
        """Return this descriptor in plain ints, which guards on every symbolic size and stride."""
        return TensorDesc(tuple(map(int, self.shape)), tuple(map(int, self.strides)), self.dtype)

    def resized(self, shape: Sequence[int]) -> "TensorDesc":
        """Return a descriptor in plain ints of another shape, with the same order in memory, directions and gaps."""
        steps = [abs(stride) for stride in self.strides]
        is_short = [surely(step <= SHORT_STRIDE) for step in steps]
        strides = [int(stride) if short else 0 for stride, short in zip(self.strides, is_short, strict=True)]
        moving = [axis for axis, size in enumerate(self.shape) if size > 1 and steps[axis] > 0]
        old_reach, reach, gap = 1, 1, 63
        for number, axis in enumerate(sorted(moving, key=steps.__getitem__)):
            step = abs(strides[axis]) if number == 0 and strides[axis] else reach + gap * bool(steps[axis] != old_reach)
            strides[axis] = -step if self.strides[axis] < 0 else step
            old_reach, reach, gap = steps[axis] * self.shape[axis], step * shape[axis], 3 * step
        for axis in set(range(len(shape))) - set(moving):
            strides[axis] = strides[axis] if is_short[axis] else reach
        return TensorDesc(tuple(shape), tuple(strides), self.dtype)

    def permute(self, order: Sequence[int | None]) -> "TensorDesc":
        """Reorder the axes; None stands for a new axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in order)
        return TensorDesc(shape, tuple(0 if axis is None else self.strides[axis] for axis in order), self.dtype)

    @property
    def is_contiguous(self) -> bool:
        dense = TensorDesc.dense(self.shape, self.dtype).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, dense, strict=True))

    @property
    def is_channels_last(self) -> bool:
        """Whether axis 1 is innermost in memory, and the others keep their order."""
        steps = [abs(self.strides[axis]) for axis in (0, *range(2, len(self.shape)), 1) if self.shape[axis] > 1]
        return self.shape[1] > 1 and steps[-1] > 0 and steps == sorted(steps, reverse=True)

    @property
    def byte_span(self) -> tuple[Index, Index]:
        """The first byte and the one past the last, counted from element zero."""
        if not self.size:
            return 0, 0
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        first, last = sum(minimum(reach, 0) for reach in reaches), sum(maximum(reach, 0) for reach in reaches)
        return first * self.dtype.itemsize, (last + 1) * self.dtype.itemsize

    @property
    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, size in sorted((abs(step), n) for step, n in zip(self.strides, self.shape, strict=True) if n > 1):
            if stride <= reach:
                return bool(self.size > 0)
            reach += (size - 1) * stride
        return False


def with_size(shape: Sequence[T], axis: int, size: T) -> tuple[T, ...]:
    """A shape, or any other tuple with an entry for each axis, with one entry replaced."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def matching_axes(old: Sequence[Index], new: Sequence[Index]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Axes of length 1 are in none.

    The array is not empty.
    """
    olds, news = ([index for index, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        had, has = old[before[0]], new[after[0]]
        while olds or news:
            if had == has:
                break
            if had < has:
                before.append(olds.pop(0))
                had *= old[before[-1]]
            else:
                after.append(news.pop(0))
                has *= new[after[-1]]
        runs.append((before, after))
    return runs
