"""Finding the blocks that a transform would spoil.

A transform mixes all samples of a tile, so one that is not finite, or dwarfs its neighbours, would reach outputs
whose windows lack it. Such a block is computed by the defining sum.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import INT64, DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View

GROUP = 16
"""The fewest samples whose largest stands for the magnitude in one place."""
# At this ratio between two places, the smaller one's outputs keep about five digits in float32.
_MAX_RATIO_BITS = 8
# Padding and silence have no magnitude of their own. They count as this one, which lets 16-bit data pass.
_ZERO_BITS = 9
# No measurement is this large, but no-data values are. Below it, no product of transforms can overflow; above its
# reciprocal, none underflows.
_LIMIT_BITS = 40


class Places(NamedTuple):
    """`size` elements, in which a place of `length` samples starts every `stride`."""

    size: Index
    length: Index
    stride: Index


def _integers(dtype: DType) -> tuple[DType, int, int]:
    """The integer type whose order is that of the magnitudes, with NaN on top; then a factor of 2, and 1.0, in it."""
    info = np.finfo(dtype)
    return np.dtype(f"i{dtype.itemsize}"), 1 << int(info.nmant), (int(info.maxexp) - 1) << int(info.nmant)


def _largest(k: Kernel, start: Pointer, length: Index) -> Value:
    dtype = _integers(start.dtype)[0]
    result = k.variable(k.constant(0, dtype))
    for case in k.cases(length >= k.lanes(dtype), True):
        lanes = (k.lanes(dtype), 1)[case]
        largest = k.variable(k.constant(0, dtype, lanes))
        for at in k.cover(length, lanes):
            largest.value = maximum(largest.value, abs(start.vector(at, lanes)).bits(dtype))
        result.value = largest.value
        while result.value.lanes > 1:
            result.value = maximum(*result.value.halves())
    return result.value


@routine
def _survey(k: Kernel, samples: Pointer, places: Places, report: Pointer) -> None:
    """Report the largest and the least magnitude of a place, as integers."""
    dtype, double, one = _integers(samples.dtype)
    high, low = k.variable(k.constant(0, dtype)), k.variable(k.constant(one + _LIMIT_BITS * double, dtype))
    for place in k.range(ceil_div(places.size, places.stride), nonempty=True):
        magnitude = _largest(k, samples + minimum(place * places.stride, places.size - places.length), places.length)
        high.value = maximum(high.value, magnitude)
        low.value = minimum(low.value, where(magnitude == 0, one + _ZERO_BITS * double, magnitude))
    report[0], report[1] = convert(high.value, INT64), convert(low.value, INT64)


def _unfit(high: Value, low: Value, dtype: DType) -> Value:
    _, double, one = _integers(dtype)
    beyond = (high >= one + _LIMIT_BITS * double) | ((high > 0) & (high < one - _LIMIT_BITS * double))
    return beyond | (high - low > _MAX_RATIO_BITS * double)


def unfit_samples(k: Kernel, samples: Pointer, places: Places, report: Pointer) -> Value:
    """`report` is two words of scratch."""
    _survey(k, samples, places, report)
    return _unfit(report[0], report[1], samples.dtype)


def unfit_weights(k: Kernel, weights: View, taps: Sequence[Index], length: Index, report: Pointer) -> Value:
    """Each tap has `length` weights.

    A transform lets every sample of a window disturb the output, so a tap that all but ignores its sample is unfit.
    """
    high, low = k.variable(0), k.variable(2**63 - 1)
    for tap in k.grid(taps):
        _survey(k, weights.at(*tap).pointer, Places(length, length, length), report)
        high.value, low.value = maximum(high.value, report[0]), minimum(low.value, report[0])
    return _unfit(high.value, low.value, weights.pointer.dtype)
