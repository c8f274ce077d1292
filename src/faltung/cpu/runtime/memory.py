"""Places in memory, as a plan names them before it has any data."""

import enum
from typing import Any

import numpy as np

from faltung.core.allocation import ALIGNMENT
from faltung.core.dtypes import BOOL, INT64, UINT8, DType
from faltung.cpu.jit import Index, Pointer, round_up


class Region(enum.IntEnum):
    ABSOLUTE = 0
    SCRATCH = 1
    """A thread's own part of the workspace. When a stage starts, its first `STATE_WORDS` words are zero."""
    SHARED = 2
    """The part of the workspace that carries data from one stage to the next."""
    PACKED = 3
    """Packed weights: in the workspace for a one-shot call, and kept by a layer."""
    ARRAYS = 4
    """The call's first array; the others follow."""


STATE_WORDS = 32


class Buffer(Pointer):
    """Stands for a pointer while planning. A task finds a real one in its place."""

    def __init__(self, region: int, dtype: DType, offset: int = 0, owner: Any = None) -> None:
        self.region, self.dtype, self.offset, self.owner = region, UINT8 if dtype == BOOL else dtype, offset, owner

    def __add__(self, offset: Index) -> "Buffer":
        return Buffer(self.region, self.dtype, self.offset + offset * self.dtype.itemsize, self.owner)


def array_buffer(position: int, dtype: DType) -> Buffer:
    """Element zero of one of the call's arrays."""
    return Buffer(Region.ARRAYS + position, dtype)


def table(values: Any, dtype: DType = INT64) -> Buffer:
    """Constants that the plan keeps."""
    owner = np.ascontiguousarray(values, dtype)
    return Buffer(Region.ABSOLUTE, dtype, owner.ctypes.data, owner)


class Arena:
    """Hands out aligned buffers of one region."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.bytes = STATE_WORDS * INT64.itemsize if region is Region.SCRATCH else 0
        self._state_words = 0

    def take(self, count: int, dtype: DType) -> Buffer:
        buffer = Buffer(self.region, dtype, self.bytes)
        self.bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return buffer

    def take_state(self, count: int) -> Buffer:
        """Words of scratch in which a task leaves notes for the next one on its thread. A stage finds them zero."""
        self._state_words += count
        assert self.region is Region.SCRATCH and self._state_words <= STATE_WORDS
        return Buffer(self.region, INT64) + (self._state_words - count)
