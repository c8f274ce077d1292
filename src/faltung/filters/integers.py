"""Filters whose result is an integer type: exact sums of whole weights, and the snap of other sums."""

import math
from collections.abc import Sequence

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.dtypes import FLOAT64, INT64, is_float
from faltung.filters.convolution import run_convolution
from faltung.filters.layout import FilterSpec

# The rounding error of a float64 sum or transform, against the largest sum possible, with a margin.
_ROUNDING = 2.0**-46
# `fft` rounds sums of whole numbers, and up to this sum of magnitudes it needs no further transform to do so.
_EXACT_TRANSFORM = 2.0**47
# Beyond this a fraction is taken to be meant, however large other samples are.
_WIDEST_SNAP = 2.0**-16
# From this many taps and outputs on, float64 sums by a transform are quicker than integer ones by the definition.
_TRANSFORM_FROM_TAPS = 400


def _largest_sum(x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> float:
    """Return a bound on the finite sums. Narrow integers are bounded by their type, which takes no pass over them."""
    if not is_float(x.dtype) and x.itemsize <= 2:
        peak = 2.0 ** (8 * x.itemsize)
    else:
        peak = max(float(np.fmax.reduce(x, None)), -float(np.fmin.reduce(x, None)))
    return max(peak, abs(float(spec.fill))) * float(np.abs(weights.astype(FLOAT64)).sum())


def _signed(array: np.ndarray) -> np.ndarray:
    return array.view(array.dtype.str.replace("u", "i"))


def _split(numbers: np.ndarray, bits: int, count: int) -> list[np.ndarray]:
    """Split into parts whose sum, each `bits` higher than the last, is `numbers` modulo 2**64. They are signed."""
    parts, rest = [], numbers if count == 1 else numbers.astype(INT64)
    for _ in range(count - 1):
        parts.append(((rest + (1 << bits - 1)) & ((1 << bits) - 1)) - (1 << bits - 1))
        rest = (rest >> bits) + (parts[-1] < 0)
    return [*parts, rest]


def _limbs(
    x: np.ndarray, weights: np.ndarray, spec: FilterSpec
) -> list[tuple[np.ndarray, np.ndarray, FilterSpec, int]]:
    """Split an integer filter into the fewest whose transforms are exact, each with the shift of its result."""
    if _largest_sum(x, weights, spec) < _EXACT_TRANSFORM:
        return [(x, weights, spec._replace(fill=float(spec.fill), algorithm="fft", snap=0.5), 0)]
    widths = [
        max(int(max(abs(float(each.max())), abs(float(each.min())), abs(fill))).bit_length(), 1)
        for each, fill in ((x, spec.fill), (weights, 0))
    ]
    room = int(math.log2(1 / 8 / _ROUNDING / weights.size))
    options = ((a, b) for a in range(1, 17) for b in range(1, 17) if -(-widths[0] // a) + -(-widths[1] // b) <= room)
    counts = min(options, key=math.prod, default=(16, 16))
    bits = [-(-width // count) for width, count in zip(widths, counts, strict=True)]
    fills = _split(np.array([(int(spec.fill) + 2**63) % 2**64 - 2**63]), bits[0], counts[0])
    return [
        (part, kernel, spec._replace(fill=float(fill[0]), algorithm="fft", snap=0.5), a * bits[0] + b * bits[1])
        for a, (part, fill) in enumerate(zip(_split(x, bits[0], counts[0]), fills, strict=True))
        for b, kernel in enumerate(_split(weights, bits[1], counts[1]))
        if a * bits[0] + b * bits[1] < 64
    ]


def _correlate_limbs(out: np.ndarray, limbs: Sequence[tuple[np.ndarray, np.ndarray, FilterSpec, int]]) -> None:
    for number, (x, weights, spec, shift) in enumerate(limbs):
        part = new_array(out.shape, INT64) if number else out
        run_convolution(part, x, weights.astype(FLOAT64), spec)
        if number:
            out += (part << shift).astype(out.dtype)


def correlate_integers(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Correlate exactly modulo the result's width, so that sums need be no wider, and their sign does not matter."""
    long = min(weights.size, out.size) >= _TRANSFORM_FROM_TAPS and spec.algorithm == "auto"
    if long and min(weights.size, out.size) >= _TRANSFORM_FROM_TAPS * len(pairs := _limbs(x, weights, spec)):
        _correlate_limbs(out, pairs)
        return
    out = _signed(out)
    dtype, half = out.dtype.newbyteorder("="), 2 ** (8 * out.itemsize - 1)
    wrapped = spec._replace(fill=(int(spec.fill) + half) % (2 * half) - half)
    run_convolution(out, _signed(x) if x.itemsize >= out.itemsize else x, weights.astype(INT64).astype(dtype), wrapped)


def snap_distance(x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> float:
    """Return how near a whole number a sum is taken for it. That is compiled in, so it has only a few values."""
    error = _largest_sum(x, weights, spec) * _ROUNDING
    return 16.0 ** math.ceil(math.log(max(error, _ROUNDING), 16)) if error < _WIDEST_SNAP else _WIDEST_SNAP
