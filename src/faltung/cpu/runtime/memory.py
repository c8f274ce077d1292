"""Places in memory, as a plan names them before it has any data."""

import enum
from typing import Any

import numpy as np

from faltung.core.allocation import ALIGNMENT
from faltung.core.dtypes import BOOL, INT64, UINT8, DType
from faltung.core.symbolic import SymArray, SymInt
from faltung.cpu.jit import Index, Pointer, round_up

STATE_WORDS = 64


class Region(enum.Enum):
    SCRATCH = "a thread's own part of the workspace, whose first STATE_WORDS words are zero when it joins a stage"
    SHARED = "a part of the workspace that lives from the first stage that mentions it to the last"
    PACKED = "packed weights, which a layer keeps; in a one-shot call they are as SHARED"


class Buffer(Pointer):
    """A pointer as a plan names it: an offset from a base. A task finds a real address in its place."""

    def __init__(self, base: Any, dtype: DType, offset: Index = 0) -> None:
        self.base, self.dtype, self.offset = base, UINT8 if dtype == BOOL else dtype, offset
        """`offset` bytes into `base`: an `Arena`, the position of one of the call's arrays, or a table's values."""

    def __add__(self, offset: Index) -> "Buffer":
        return Buffer(self.base, self.dtype, self.offset + offset * self.dtype.itemsize)

    def cast(self, dtype: DType) -> "Buffer":
        return Buffer(self.base, dtype, self.offset)


def array_buffer(position: int, dtype: DType) -> Buffer:
    """Return a buffer at element zero of one of the call's arrays."""
    return Buffer(position, dtype)


def table(values: Any, dtype: DType = INT64) -> Buffer:
    """Return a buffer of constants that the plan keeps. Integers may be symbolic, in a `SymArray` or a flat list."""
    if isinstance(values, SymArray) or (isinstance(values, list) and SymInt in map(type, values)):
        return Buffer(values, INT64)
    return Buffer(np.ascontiguousarray(values, dtype), dtype)


class Arena:
    """A region of memory that hands out aligned buffers, one after the other."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.bytes: Index = STATE_WORDS * INT64.itemsize if region is Region.SCRATCH else 0
        self._state_words = 0

    def take(self, count: Index, dtype: DType) -> Buffer:
        buffer = Buffer(self, dtype, self.bytes)
        self.bytes += round_up(count * dtype.itemsize, ALIGNMENT)
        return buffer

    def take_state(self, count: int) -> Buffer:
        """Take words of scratch in which a task leaves notes for its thread's next one. A stage finds them zero."""
        self._state_words += count
        assert self.region is Region.SCRATCH and self._state_words <= STATE_WORDS
        return Buffer(self, INT64) + (self._state_words - count)
