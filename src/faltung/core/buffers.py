"""The memory that a plan reads and writes, named without addresses, and strided views of it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.symbolic import Index, SymInt
from faltung.core.tensor import TensorDesc, matching_axes, with_size

# Pixels whose distance is a multiple of 1 KiB share four of a first-level cache's 64 sets. One more line spreads them.
_CROWDED_BYTES, _LINE_BYTES = 1024, 64


@dataclass(frozen=True)
class ArgumentBuffer:
    """One of the arrays that a run is given: its inputs, and then its results."""

    position: int


@dataclass(eq=False)
class ConstantBuffer:
    """A contiguous array that the plan keeps. If its type is `object`, it holds integers that follow the sizes."""

    array: np.ndarray
    identity: object = None
    """What stands for the same values in every plan, if anything does."""


@dataclass(eq=False)
class TemporaryBuffer:
    """A part of the workspace, which lives from the first problem that mentions it to the last."""

    count: Index
    dtype: DType


class BufferView(NamedTuple):
    """A tensor that lies in a buffer. The offset and the strides count elements."""

    buffer: ArgumentBuffer | ConstantBuffer | TemporaryBuffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    dtype: DType

    @staticmethod
    def of_argument(position: int, shape: Sequence[Index], dtype: DType, order: Sequence[int]) -> "BufferView":
        """An argument without gaps, whose axes lie in memory in `order`, outermost first."""
        return BufferView(ArgumentBuffer(position), 0, tuple(shape), _strides(shape, order), dtype)

    @staticmethod
    def of_constant(array: np.ndarray, dtype: DType, order: Sequence[int], identity: object = None) -> "BufferView":
        """An array without gaps, whose axes lie in memory in `order`."""
        buffer = ConstantBuffer(array.transpose(order), identity)
        return BufferView(buffer, 0, array.shape, _strides(array.shape, order), dtype)

    @staticmethod
    def of_temporary(shape: Sequence[Index], dtype: DType, order: Sequence[int]) -> "BufferView":
        """A new temporary, whose axes lie in memory in `order`."""
        room = tuple(shape)
        if list(order) != sorted(order):
            inner = shape[order[-1]]
            if type(inner) is not SymInt and inner * dtype.itemsize % _CROWDED_BYTES == 0:
                room = with_size(room, order[-1], inner + _LINE_BYTES // dtype.itemsize)
        return BufferView(TemporaryBuffer(math.prod(room), dtype), 0, tuple(shape), _strides(room, order), dtype)

    @property
    def desc(self) -> TensorDesc:
        return TensorDesc(self.shape, self.strides, self.dtype)

    def permuted(self, order: Sequence[int]) -> "BufferView":
        shape, strides, _ = self.desc.permute(order)
        return self._replace(shape=shape, strides=strides)

    def sliced(self, axis: int, start: Index, count: Index, step: int = 1) -> "BufferView":
        stride = self.strides[axis]
        shape, strides = with_size(self.shape, axis, count), with_size(self.strides, axis, stride * step)
        return self._replace(offset=self.offset + start * stride, shape=shape, strides=strides)

    def expanded(self, shape: Sequence[Index]) -> "BufferView":
        """The view broadcast to a shape of its own rank."""
        axes = zip(self.shape, shape, self.strides, strict=True)
        return self._replace(shape=tuple(shape), strides=tuple(step if old == new else 0 for old, new, step in axes))

    def reshaped(self, shape: Sequence[Index]) -> "BufferView | None":
        """The same elements in another shape, or None if no strides describe that."""
        strides: list[Index] = [0] * len(shape)
        for before, after in matching_axes(self.shape, shape):
            for outer, inner in itertools.pairwise(before):
                if self.strides[outer] != self.strides[inner] * self.shape[inner]:
                    return None
            stride = self.strides[before[-1]]
            for axis in reversed(after):
                strides[axis], stride = stride, stride * shape[axis]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def coincides(self, other: "BufferView") -> bool:
        """Whether a view of the same shape shows the very same elements."""
        if self.buffer != other.buffer or self.offset != other.offset:
            return False
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(mine == theirs or size == 1 for size, mine, theirs in axes)


Views: TypeAlias = Sequence[BufferView]


def _strides(shape: Sequence[Index], order: Sequence[int]) -> tuple[Index, ...]:
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
