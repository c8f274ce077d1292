"""Kernels about as large as their input, as in an autocorrelation, by one convolution of flat rows.

Both arrays are laid out with the strides of the result, which gives their convolution rank 1. A transform spreads its
rounding error over all outputs, so what that would spoil is mended here, or else left to the algorithm `fft`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.dtypes import FLOAT32, FLOAT64, DType, is_float
from faltung.core.filters import PartitionedProblem
from faltung.core.tensor import TensorDesc
from faltung.filters.layout import FilterSpec
from faltung.filters.passes import are_whole
from faltung.ops.calls import Operation, Request
from faltung.ops.dispatch import invoke

_LEAST_TAPS = 1 << 14
# The bytes of the largest block of `fft`.
_BLOCK_BYTES = 2 << 20
# With this many partitions, the products of spectra cost about as much as the transforms.
_PARTITIONS, _SHORTEST_PARTITION, _LONGEST_PARTITION = 16, 1 << 12, 1 << 17
# A gap between the planes of a spectrum spreads them over the cache's sets.
_GAP = 272
# No output's rounding error exceeds this times the product of the two arrays' norms.
_ROUNDING = {FLOAT32: 2.0**-17, FLOAT64: 2.0**-46}
# How many times the promised accuracy exceeds a transform's, by the types of the sums and of the result.
_HEADROOM = {(FLOAT32, FLOAT32): 2.0**4, (FLOAT64, FLOAT32): 2.0**30, (FLOAT64, FLOAT64): 2.0**10}
# Norms within this factor of 1 keep all products clear of overflow and underflow.
_SAFE_NORM = {FLOAT32: 2.0**30, FLOAT64: 2.0**300}
_PROBES = 256
# A gap in magnitude is no matter of chance if this many samples lie below it.
_MANY = 64
# A smaller factor between samples makes none an outlier.
_LEAST_GAP = 512


def _describe(_spec: None, counts: Any, x: TensorDesc, weights: TensorDesc, _out: None) -> Request:
    (first, outputs), (partitions, length) = counts, weights.shape
    result = TensorDesc.dense((outputs, length), x.dtype)
    spectra = TensorDesc.dense((x.shape[0] - 1 + partitions, 2 * (length + _GAP)), x.dtype)
    return Request(PartitionedProblem(x, weights, result, spectra, first), (result, spectra))


_PARTITIONED = Operation("partitioned convolution", ("x", "kernel"), _describe)


class _FlatLayout:
    """The strides with which a part of the full convolution of two arrays is also that of two flat rows."""

    def __init__(self, x: Sequence[int], taps: Sequence[int], starts: Sequence[int], counts: Sequence[int]) -> None:
        # A row may run over into the next, as long as that only reaches outputs before the part.
        axes = zip(x, taps, starts, counts, strict=True)
        self._pitches = [max(start + count, m + n - 1 - start, m, n) for m, n, start, count in axes]
        self._strides = [math.prod(self._pitches[axis + 1 :]) for axis in range(len(x))]
        self._first, self._counts = self._offset(starts), counts
        self.lengths = [self._offset([n - 1 for n in shape]) + 1 for shape in (x, taps, counts)]

    def _offset(self, indices: Sequence[int]) -> int:
        return sum(index * stride for index, stride in zip(indices, self._strides, strict=True))

    def _view(self, flat: np.ndarray, first: int, shape: Sequence[int]) -> np.ndarray:
        return np.ndarray(shape, flat.dtype, flat, flat.itemsize * first, [flat.itemsize * n for n in self._strides])

    def convolve(self, x: np.ndarray, kernel: np.ndarray, dtype: DType = FLOAT64) -> tuple[np.ndarray, np.ndarray]:
        """Return the part, and the flat partitions of which it is a view."""
        length = 1 << (min(self.lengths[:2]) // _PARTITIONS).bit_length()
        length = min(max(length, _SHORTEST_PARTITION), _LONGEST_PARTITION)
        check_fits("the spectra", [5, self.lengths[0] + self.lengths[1]], dtype)
        rows = []
        for array, size, margin in zip((x, kernel), self.lengths, (1, 0), strict=False):
            rows.append(np.zeros((-(-size // length) + 2 * margin, length), dtype))
            self._view(rows[-1], margin * length, array.shape)[...] = array
        first, skipped = divmod(self._first, length)
        flat = invoke(_PARTITIONED, rows, None, None, (first, -(-(skipped + self.lengths[2]) // length)))[0]
        return self._view(flat, skipped, self._counts), flat


def _overlap_save_samples(outputs: int, taps: Sequence[int], dtype: DType) -> float:
    """Estimate how many samples `fft` would transform."""
    rank, block = sum(count > 1 for count in taps), _BLOCK_BYTES / dtype.itemsize
    parts = max(math.prod(taps) * 1.5**rank / block, 1)
    useful = (1 - (math.prod(taps) / parts / block) ** (1 / rank)) ** rank
    return float(max(outputs / useful, min(block, 2**rank * math.prod(taps))) * (parts + 1))


def _norm(array: np.ndarray) -> float:
    axes = list(range(array.ndim))
    return math.sqrt(np.einsum(array, axes, array, axes, [], dtype=FLOAT64, casting="unsafe"))


def _has_outliers(array: np.ndarray, factor: float) -> bool:
    """Whether some samples are `factor` times as large as many of the others, with none in between."""
    probes = np.abs(array.flat[:: array.size // _PROBES | 1], dtype=FLOAT64)
    if max(float(array.max()), -float(array.min())) <= factor * np.sort(probes)[len(probes) // 10]:
        return False
    exponents = np.bincount(np.frexp(array[array != 0])[1] + 1100)
    occupied = np.flatnonzero(exponents)
    return bool(((np.diff(occupied) > math.log2(factor)) & (np.cumsum(exponents)[occupied[:-1]] >= _MANY)).any())


def _is_whole(array: np.ndarray) -> bool:
    return are_whole(array.flat[:: array.size // 100 + 1]) and are_whole(array)


def _exact(layout: _FlatLayout, x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolve whole numbers into int64, splitting the wider array into digits until the rounding error allows it."""
    if _norm(x) * _norm(kernel) * _ROUNDING[FLOAT64] < 0.5:
        return np.rint(layout.convolve(x, kernel)[0]).astype(np.int64)
    arrays = [x.astype(np.int64), kernel.astype(np.int64)]
    widths = [int(np.abs(each).max()).bit_length() for each in arrays]
    wider, bits = int(widths[1] > widths[0]), max(widths) // 2
    high, low = (
        _exact(layout, *(digits if n == wider else arrays[n] for n in range(2)))
        for digits in (arrays[wider] >> bits, arrays[wider] & (1 << bits) - 1)
    )
    return (high << bits) + low


def _rounded(
    layout: _FlatLayout, x: np.ndarray, kernel: np.ndarray, norms: Sequence[float], dtype: DType, result: DType
) -> np.ndarray | None:
    """Convolve in `dtype`, unless that is not accurate enough for a result of type `result`."""
    headroom = _HEADROOM[dtype, result]
    if not all(1 / _SAFE_NORM[dtype] < norm < _SAFE_NORM[dtype] for norm in norms):
        return None
    if any(_has_outliers(each, max(headroom, _LEAST_GAP)) for each in (x, kernel)):
        return None
    sums, flat = layout.convolve(x, kernel, dtype)
    # The error follows all of the arrays, whose loud samples may meet only outside the part.
    if sums.size < math.prod(m + n - 1 for m, n in zip(x.shape, kernel.shape, strict=True)):
        loudness = max(math.prod(norms) / math.sqrt(sum(layout.lengths[:2])), _norm(flat) / math.sqrt(flat.size))
        if _norm(sums) / math.sqrt(sums.size) * headroom < loudness:
            return None
    if not (x.all() and kernel.all()) and np.abs(sums).min() <= math.prod(norms) * _ROUNDING[dtype]:
        sums[layout.convolve(x != 0, kernel != 0)[0] < 0.5] = 0
    return sums


def _sums(layout: _FlatLayout, x: np.ndarray, kernel: np.ndarray, out: DType) -> np.ndarray | None:
    """Convolve in the cheapest way that keeps the rules on accuracy, zeros and whole numbers, if there is one."""
    norms, result = (_norm(x), _norm(kernel)), FLOAT32 if is_float(out) and out.itemsize <= 4 else FLOAT64
    if not (_is_whole(x) and _is_whole(kernel)):
        if not is_float(out):
            return None
        sums = _rounded(layout, x, kernel, norms, FLOAT32, result) if result == FLOAT32 else None
        return _rounded(layout, x, kernel, norms, FLOAT64, result) if sums is None else sums
    error = math.prod(norms) * _ROUNDING[FLOAT64]
    if error < 0.5 or (result == FLOAT64 and math.prod(norms) < 2.0**62):
        return _exact(layout, x, kernel)
    sums = _rounded(layout, x, kernel, norms, FLOAT64, result) if is_float(out) else None
    # Sums that outgrow the whole numbers of their type need not be exact.
    return sums if sums is not None and np.abs(sums).max() > 2 / np.finfo(result).eps + error else None


def correlate_large(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """Correlate, if this way takes the problem, is the quickest and is accurate. Return whether it did."""
    if weights.size < _LEAST_TAPS or not is_float(weights.dtype) or spec.algorithm not in ("auto", "fft"):
        return False
    if spec.mode != "zeros" or spec.fill or spec.per_element or spec.paired:
        return False
    if any(max(pads) >= taps for taps, pads in zip(weights.shape, spec.padding, strict=True)):
        return False
    starts = [taps - 1 - before for taps, (before, _) in zip(weights.shape, spec.padding, strict=True)]
    layout = _FlatLayout(x.shape, weights.shape, starts, out.shape)
    # Each partition is transformed with twice its length, and the passes around that add a half.
    if 3 * sum(layout.lengths) > _overlap_save_samples(out.size, weights.shape, weights.dtype):
        return False
    if (sums := _sums(layout, x, np.flip(weights), out.dtype)) is None:
        return False
    with np.errstate(over="ignore"):
        out[...] = sums
    return True
