"""Upsampling, filtering and downsampling along the last axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits, new_array
from faltung.core.filters import PolyphaseProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.filters.unplanned import correlate_small
from faltung.ops.calls import Operation, Request
from faltung.ops.dispatch import invoke

# Up to this many samples at the high rate times taps, filtering at that rate is quicker than finding a plan.
_MOST_SMALL_WORK = 1 << 18
# Inserting, packing and storing a sample cost as much as this many taps.
_COPY_TAPS = 24


def _describe(spec: tuple[int, int, int], periods: Any, x: TensorDesc, weights: TensorDesc, _out: None) -> Request:
    result = TensorDesc.dense((x.shape[0], periods[0] * spec[0]), weights.dtype)
    return Request(PolyphaseProblem(x, weights, result, *spec), (result,))


_POLYPHASE = Operation("polyphase", ("x", "weight"), _describe)


def _is_finite(weights: np.ndarray) -> bool:
    return np.count_nonzero(np.isfinite(weights)) == len(weights)


def _resample_small(x: np.ndarray, weights: np.ndarray, up: int, down: int, shift: int, count: int) -> np.ndarray:
    """Resample one real signal by the definition, which needs no plan."""
    if up == 1:
        stuffed = x.astype(weights.dtype, copy=False)
    else:
        stuffed = np.zeros(len(x) * up, weights.dtype)
        stuffed[::up] = x
    sums = np.empty((count - 1) * down + 1, weights.dtype)
    correlate_small(sums, stuffed, weights[::-1], (len(weights) - 1 - shift,))
    return sums if down == 1 else sums[::down].copy()


def resample(
    x: np.ndarray,
    weights: np.ndarray,
    up: int,
    down: int,
    shift: int,
    count: int,
    beyond: Callable[[np.ndarray], Any] | None,
) -> np.ndarray:
    """Compute `y[m] = Σ x[k] * weights[m * down + shift - k * up]`, for `count` outputs in the type of the weights.

    `beyond` gives the samples at positions outside x, unless they are zeros.
    """
    is_small = count and x.size and max(count * down, x.size * up) * (len(weights) + _COPY_TAPS) <= _MOST_SMALL_WORK
    # An infinite weight must not meet an inserted zero.
    if is_small and x.ndim == 1 and not beyond and weights.dtype.kind == "f" and (up == 1 or _is_finite(weights)):
        return _resample_small(x, weights, up, down, shift, count)
    if (common := math.gcd(up, down)) > 1:
        # Only every so many weights ever meet a sample.
        kept = weights[shift % common :: common]
        weights = kept if kept.size else np.zeros(1, kept.dtype)
        up, down, shift = up // common, down // common, shift // common
    (*outer, length), periods, lead = x.shape, -(-count // up), (len(weights) - 1) // up + 1
    total = max(lead + (periods + 2) * down + shift // up, lead + length)
    check_fits("the result", (*outer, max(total, periods * up)), weights.dtype)
    if not (count and math.prod(outer)):
        return np.empty((*outer, count), weights.dtype)
    padded = new_array((*outer, total), weights.dtype if x.dtype.kind == "c" else weights.real.dtype)
    padded[..., lead : lead + length] = x
    padded[..., :lead] = beyond(np.arange(-lead, 0)) if beyond else 0
    padded[..., lead + length :] = beyond(np.arange(length, total - lead)) if beyond else 0

    def of_real(samples: np.ndarray, taps: np.ndarray) -> np.ndarray:
        arrays = np.ascontiguousarray(samples).reshape(-1, total), np.ascontiguousarray(taps)
        rows: np.ndarray = invoke(_POLYPHASE, arrays, None, (up, down, shift + lead * up), (periods,), recorded=True)
        return rows.reshape(*outer, -1)[..., :count]

    def by_real(taps: np.ndarray) -> np.ndarray:
        if x.dtype.kind != "c":
            return of_real(padded, taps)
        result = np.empty((*outer, count), padded.dtype)
        result.real, result.imag = of_real(padded.real, taps), of_real(padded.imag, taps)
        return result

    if weights.dtype.kind == "c" and weights.imag.any():
        return by_real(weights.real) + 1j * by_real(weights.imag)
    return by_real(weights.real).astype(weights.dtype, copy=False)
