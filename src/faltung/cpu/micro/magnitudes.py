"""Magnitudes, by which the fast algorithms find the outputs that a transform would spoil.

They are held as the integers with the same bits. These have the same order, with NaN on top.
"""

import numpy as np

from faltung.core.dtypes import DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, maximum, minimum, routine, where


def integer_type(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def power_of_two(exponent: int, dtype: DType) -> int:
    """Return `2**exponent` as a magnitude of the float type `dtype`."""
    info = np.finfo(dtype)
    return (int(info.maxexp) - 1 + exponent) << int(info.nmant)


def doublings(count: int, dtype: DType) -> int:
    """What multiplying by `2**count` adds to a magnitude."""
    return count << int(np.finfo(dtype).nmant)


def largest_lane(vector: Value) -> Value:
    return vector if vector.lanes == 1 else largest_lane(maximum(*vector.halves()))


def largest(k: Kernel, magnitudes: Pointer, count: Index) -> Value:
    """Return the largest of `count` magnitudes. The count is rounded up to whole vectors."""
    lanes = k.lanes(magnitudes.dtype)
    found = k.variable(k.constant(0, magnitudes.dtype, lanes))
    for at in k.range(0, count, lanes, nonempty=True):
        found.value = maximum(found.value, magnitudes.vector(at))
    return largest_lane(found.value)


def _largest_of_each(vectors: list[Value]) -> Value:
    """Reduce a square of vectors to one, which has the largest lane of each."""
    lanes, width = len(vectors), 1
    while width < lanes:
        lower = [lane - width + lanes if lane & width else lane for lane in range(lanes)]
        upper = [pick + width for pick in lower]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors, width = [maximum(a.shuffle(lower, b), a.shuffle(upper, b)) for a, b in pairs], 2 * width
    return vectors[0]


@routine
def measure(
    k: Kernel, magnitudes: Pointer, places: Index, numbers: Pointer, stride: Index, length: Index, scales: Pointer
) -> None:
    """For each place, `stride` apart: the largest of its `length` numbers, each times its positive scale.

    It reads and writes whole vectors. The last place fills the spare lanes.
    """
    integers, lanes = magnitudes.dtype, k.lanes(numbers.dtype)
    unsigned = k.constant(np.iinfo(integers).max, integers, lanes)
    for first in k.range(0, places, lanes, nonempty=True):
        starts = [numbers + minimum(first + n, places - 1) * stride for n in range(lanes)]
        found = [k.variable(k.constant(0, integers, lanes)) for _ in starts]
        for at in k.range(0, length, lanes, nonempty=True):
            mask = where(k.constant(range(lanes), integers) < convert(length - at, integers), unsigned, 0)
            scale = scales.vector(at)
            for start, each in zip(starts, found, strict=True):
                size = (start.vector(at).bits(integers) & mask).bits(numbers.dtype)
                each.value = maximum(each.value, (size * scale).bits(integers))
        magnitudes[first] = _largest_of_each([each.value for each in found])


def widen(k: Kernel, target: Pointer, source: Pointer, count: Index, taps: Index, step: Index) -> None:
    """Set `count` magnitudes, in whole vectors, to the largest of `taps` that lie `step` apart. It works in place."""
    lanes = k.lanes(target.dtype)
    for at in k.range(0, count, lanes):
        found = k.variable(k.constant(0, target.dtype, lanes))
        for tap in k.range(at, at + taps * step, step):
            found.value = maximum(found.value, source.vector(tap))
        target[at] = found.value
