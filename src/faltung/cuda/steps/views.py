"""From indices to addresses."""

import math
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.cuda.language import NARROW_LIMIT, VECTOR_BYTES, Fixed, index_type, jit
from faltung.cuda.program import DeviceBuffer


class DeviceView(NamedTuple):
    """The strides of an array, in a form from which the compiler can prove that wide loads are aligned."""

    strides: tuple[int, ...]
    """The strides, in multiples of `unit`."""
    unit: Fixed[int]
    inner: Fixed[int]
    """The channel axis whose elements are adjacent, or else the last axis if its are, or -1."""
    index_type: Fixed[DType]

    @staticmethod
    def of(buffer: DeviceBuffer, lanes: int = 1) -> "DeviceView":
        """Describe a buffer for a tiling with so many `lanes`."""
        shape, strides, dtype = buffer.operand
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        inner = strides.index(1) if 1 in strides[:2] else len(strides) - 1 if strides[-1] == 1 else -1
        outer = [0 if axis == inner else stride for axis, stride in enumerate(strides)]
        unit = math.gcd(VECTOR_BYTES // dtype.itemsize if inner < 2 else lanes, *outer) if inner >= 0 else 1
        first, last = buffer.operand.byte_span
        return DeviceView(
            tuple(stride // unit for stride in outer), unit, inner, index_type((last - first) // dtype.itemsize)
        )


def lies_along_channels(buffer: DeviceBuffer) -> bool:
    """Whether neighbouring channels are closer in memory than neighbouring positions."""
    shape, strides, _ = buffer.operand
    others = [abs(stride) for size, stride in zip(shape[2:], strides[2:], strict=True) if size > 1]
    return shape[1] > 1 and all(abs(strides[1]) < stride for stride in others)


@jit
def element(
    pointer: tl.tensor, view: DeviceView, outer: tl.tensor, channel: tl.tensor, positions: tl.tuple
) -> tl.tensor:
    """The address of `[outer, channel, *positions]`. The indices broadcast against each other."""
    indices = (outer, channel) + positions
    offset = tl.cast(0, view.index_type)
    for axis in tl.static_range(len(indices)):
        if axis != view.inner:
            offset = offset + tl.cast(indices[axis], view.index_type) * view.strides[axis]
    offset = offset * view.unit
    if view.inner >= 0:
        offset = offset + indices[view.inner]
    return pointer + offset


@jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load, with zeros where `mask` is false."""
    pointers, mask = tl.broadcast(pointers, mask)
    return tl.load(pointers, mask, other=0)


@jit
def write(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Round to the array's type, and store."""
    pointers, mask = tl.broadcast(pointers, mask)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@jit
def unravel(flat: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """What is left of `flat` above the sizes, and its index along each, the last one fastest."""
    indices = ()  # type: tl.tuple
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        indices = (flat % sizes[axis],) + indices
        flat = flat // sizes[axis]
    return flat, indices


class Multiple(NamedTuple):
    """A size of which only a factor is compiled in. From that the compiler sees that whole vectors share a mask."""

    units: int
    unit: Fixed[int]

    @staticmethod
    def of(size: int) -> "Multiple":
        unit = math.gcd(size, VECTOR_BYTES) if size < NARROW_LIMIT else 1
        return Multiple(size // unit, unit)


@jit
def size_of(multiple: Multiple) -> tl.tensor:
    return multiple.units * multiple.unit


class Radix(NamedTuple):
    """A size that is not compiled in. A product and a shift divide by it, where a division takes 20 instructions."""

    size: int
    multiplier: int
    shift: int

    @staticmethod
    def of(size: int) -> "Radix":
        """Make a divisor that is exact for indices below 2**30. A larger index never gets too small a quotient."""
        shift = 30 + (size - 1).bit_length()
        return Radix(size, (1 << shift) // size + 1, shift) if 0 < size < 1 << 30 else Radix(size, 0, 0)


@jit
def split(flat: tl.tensor, radices: tl.tuple) -> tl.tuple:
    """Unravel an index as `unravel` does, by run-time sizes."""
    indices = ()  # type: tl.tuple
    for axis in tl.static_range(len(radices) - 1, -1, -1):
        if flat.dtype == tl.int64:
            quotient = flat // radices[axis].size
        else:
            wide = flat.to(tl.uint32).to(tl.uint64) * tl.cast(radices[axis].multiplier, tl.uint32).to(tl.uint64)
            quotient = (wide >> tl.cast(radices[axis].shift, tl.uint64)).to(tl.int32)
        flat, indices = quotient, (flat - quotient * radices[axis].size,) + indices
    return flat, indices


@jit
def ravel(indices: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    flat = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(sizes)):
        flat = flat * sizes[axis] + indices[axis]
    return flat
