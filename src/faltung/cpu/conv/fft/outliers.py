"""The samples that a transform must not see.

A transform spreads each sample's rounding error, and its NaN, over the whole block. So samples that are not finite,
or that tower over their block, are set aside, and their terms are added one by one.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, clamp, convert, dot, maximum, minimum, routine, where

_STRETCH_VECTORS = 4
# A sample is loud if it is within this factor of the largest.
_LOUD = 32
# Loud samples are few if they are at most one in this many.
_FEW = 256


def safe_magnitude(dtype: DType) -> float:
    """Return the magnitude up to which sums of squares and products of spectra cannot overflow."""
    return 2.0**40 if dtype == FLOAT32 else 2.0**230


def least_noise(dtype: DType) -> float:
    """Return the size below which rounding errors no longer shrink with the numbers."""
    return 2.0**-135 if dtype == FLOAT32 else 2.0**-1060


def headroom(dtype: DType) -> float:
    """How many times the promised accuracy exceeds a transform's rounding error, squared."""
    return 25.0**2 if dtype == FLOAT32 else 1000.0**2


class Survey(NamedTuple):
    """Statistics of a block's samples up to some limit."""

    energy: Value
    peak: Value
    nonzero: Value
    calm: Value
    """The stretches that hold some of these samples, other than zeros, and none beyond the limit."""
    exceeded: Value
    """The stretches that hold a sample beyond the limit, or NaN."""


def _largest(vector: Value) -> Value:
    return vector if vector.lanes == 1 else _largest(maximum(*vector.halves()))


@routine
def _survey(k: Kernel, block: Pointer, size: Index, limit: Value, report: Pointer) -> None:
    lanes = k.lanes(block.dtype)
    zero, bound = k.constant(0, block.dtype, lanes), limit.broadcast(lanes)
    energy, peak, nonzero, calm, exceeded = map(k.variable, (zero, zero, zero, 0, 0))
    for at in k.range(0, size, _STRETCH_VECTORS * lanes, nonempty=True):
        sizes = [abs((block + at).vector(number * lanes)) for number in range(_STRETCH_VECTORS)]
        within = [size <= bound for size in sizes]
        kept = [where(inside, size, 0) for inside, size in zip(within, sizes, strict=True)]
        top, beyond = reduce(maximum, kept), (~reduce(Value.__and__, within)).any()
        energy.value += reduce(Value.__add__, [size * size for size in kept])
        nonzero.value += reduce(Value.__add__, [where(size > 0, zero + 1, 0) for size in kept])
        peak.value = maximum(peak.value, top)
        calm.value += convert((top > 0).any() & ~beyond, calm.value.dtype)
        exceeded.value += convert(beyond, exceeded.value.dtype)
    found = energy.value.sum(), _largest(peak.value), nonzero.value.sum(), calm.value, exceeded.value
    for number, value in enumerate(found):
        report[number] = convert(value, block.dtype)


def survey(k: Kernel, block: Pointer, size: Index, limit: Value, report: Pointer) -> Survey:
    """Survey the samples up to `limit`. `report` is scratch for the result."""
    _survey(k, block, size, limit, report)
    return Survey(*(report[number] for number in range(len(Survey._fields))))


def finite_peak(k: Kernel, block: Pointer, size: Index, kept: Survey, report: Pointer) -> Value:
    """Return the largest finite magnitude in a block, in float64, given a survey that may have left some out."""
    peak = k.variable(kept.peak)
    with k.when(kept.exceeded > 0):
        peak.value = survey(k, block, size, k.constant(float(np.finfo(block.dtype).max), block.dtype), report).peak
    return convert(peak.value, FLOAT64)


class Outliers(NamedTuple):
    limit: Value
    """Samples beyond this magnitude are outliers."""
    number: Value
    """An upper bound on the number of outliers; 0 if there is none."""
    kept: Survey
    """The survey of the other samples."""


def find_outliers(k: Kernel, block: Pointer, size: Index, ceiling: Value, report: Pointer) -> Outliers:
    """Go down from `ceiling`, past the loudest samples that are left, for as long as they could be outliers.

    They are if they are few and their rounding error would drown the rest. However many, they also are if a wide gap
    parts them from the rest, which fills stretches of its own: that is how a region without data looks.
    """
    first = survey(k, block, size, ceiling, report)
    limit, peak, kept = k.variable(ceiling), k.variable(first.peak), list(map(k.variable, first))
    energy, _, nonzero, *_ = kept
    room, few = headroom(block.dtype), convert(k.index(size // _FEW + 1), block.dtype)
    for again in k.loop():
        trial = peak.value * (1 / _LOUD)
        quiet = survey(k, block, size, trial, report)
        are_few = nonzero.value - quiet.nonzero <= few
        are_apart = (quiet.calm > 1) & (quiet.peak * room < peak.value)
        with k.when(are_apart | (are_few & (energy.value > quiet.energy * room))):
            limit.value = trial
            for variable, value in zip(kept, quiet, strict=True):
                variable.value = value
        peak.value = quiet.peak
        again.value = (are_few | are_apart) & (quiet.peak > 0)
    found = Survey(*(variable.value for variable in kept))
    return Outliers(limit.value, convert(found.exceeded, INT64) * (_STRETCH_VECTORS * k.lanes(block.dtype)), found)


def remove_outliers(k: Kernel, block: Pointer, size: Index, limit: Value) -> None:
    for at in k.range(0, size, k.lanes(block.dtype), nonempty=True):
        block[at] = where(abs(block.vector(at)) <= limit, block.vector(at), 0)


class TapBox(NamedTuple):
    """Where a block holds weights: a box from `first` on. Between them lie zeros, which must not meet a NaN."""

    first: Index
    counts: tuple[Index, ...]
    strides: tuple[Index, ...]


class SampleBox(NamedTuple):
    """The part of a block whose index along each axis lies from `low` up to `high`."""

    bounds: tuple[tuple[Index, Index], ...]
    strides: tuple[Index, ...]

    def holds(self, at: Value) -> Index:
        inside: Index = True
        for (low, high), stride in zip(self.bounds, self.strides, strict=True):
            position, at = at // stride, at % stride
            inside = (position >= low) & (position < high) & inside
        return inside


def _outliers(k: Kernel, block: Pointer, size: Index, box: SampleBox, limit: Value) -> Iterator[Value]:
    lanes = k.lanes(block.dtype)
    for start in k.range(0, size, lanes, nonempty=True):
        with k.when((~(abs(block.vector(start)) <= limit)).any()):
            for at in k.range(start, start + lanes, nonempty=True):
                with k.when(~(abs(block[at]) <= limit) & (at < size)), k.when(box.holds(at)):
                    yield at


@routine
def add_terms(
    k: Kernel,
    sums: Pointer,
    wanted: tuple[Index, Index],
    block: Pointer,
    box: SampleBox,
    limit: Value,
    weights: Pointer,
    taps: TapBox,
) -> None:
    """Add to the `wanted` range of float64 `sums` the convolution of the outliers in `box` with `weights`."""
    lanes, step = k.lanes(FLOAT64), taps.strides[-1]
    for at in _outliers(k, block, wanted[1], box, limit):
        sample = convert(block[at], FLOAT64)
        for indices in k.grid(taps.counts[:-1]):
            row = taps.first + dot(indices, taps.strides[:-1])
            end = minimum(row + taps.counts[-1] * step, wanted[1] - at)
            start = where(step == 1, clamp(wanted[0] - at, row, maximum(row, end)), row)
            middle = where((step == 1) & (start < end), start + ((end - start) & -lanes), start)
            for first, last, stride, width in (start, middle, lanes, lanes), (middle, end, step, 1):
                for tap in k.range(first, last, stride):
                    term = convert(weights.vector(tap, width), FLOAT64) * sample
                    sums[at + tap] = sums.vector(at + tap, width) + term
