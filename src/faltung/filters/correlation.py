"""One kernel over an array: complex numbers, integers, and samples that are not finite, as real filters."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.dtypes import FLOAT32, FLOAT64, UINT8, DType, is_float
from faltung.cpu.filters.unplanned import correlate_small, is_small
from faltung.filters.convolution import is_free_of_nan_windows, new_convolution, run_convolution
from faltung.filters.integers import correlate_integers, snap_distance
from faltung.filters.layout import FilterSpec
from faltung.filters.passes import (
    FilterBorder,
    PassKernel,
    PassPlan,
    are_whole,
    fit_one_block,
    plan_passes,
    run_pass,
    survive_float32,
)
from faltung.filters.separation import factors
from faltung.ops.arguments import MAX_RANK

MOST_DIRECT_TAPS = 200
"""The number of taps beyond which a transform is quicker than passes."""
# Up to this many terms of NaN for each result, the transform's own way of adding them one by one is quicker.
_FEW_NAN_TERMS = 16
# A float32 transform takes samples whose peak is up to this many times their faintest tenth, and up to this large.
_NARROW_RANGE, _NARROW_PEAK = 500, 2.0**39
_PROBES = 1024
_MOST_REMEMBERED_TAPS = 1 << 14
# From here on `signal` checks whether a kernel is an outer product.
_LEAST_FACTORED_TAPS = 81


def correlated(
    x: np.ndarray, weights: np.ndarray, spec: FilterSpec, shape: tuple[int, ...], dtype: DType
) -> np.ndarray:
    """Correlate into a new array. Short filters of plain floats take the shortest way, to save time in Python."""
    is_plain = weights.dtype == dtype == x.dtype and dtype.kind == "f" and dtype.itemsize >= 4 and not spec.fill
    is_short = weights.size < _LEAST_FACTORED_TAPS or (x.ndim == 1 and weights.size <= MOST_DIRECT_TAPS)
    if is_plain and is_short and x.ndim <= MAX_RANK and not is_small(dtype, shape, weights.shape):
        return new_convolution(x, weights, spec)
    return correlate_into(new_array(shape, dtype), x, weights, spec)


def correlate_into(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> np.ndarray:
    """Correlate arrays of one rank and any types, without conjugating. `out` is complex if another is."""
    if not out.size:
        return out
    if not out.ndim:
        correlate_into(out[None], x[None], weights[None], spec._replace(padding=((0, 0),)))
        return out
    if np.may_share_memory(x, out) or np.may_share_memory(weights, out):
        x, weights = x.copy(), weights.copy()
    if out.dtype.kind == "c":
        _correlate_complex(out, x, weights, spec)
    else:
        _correlate_real(out, x, weights, spec)
    return out


def _correlate_complex(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    fill = complex(spec.fill)
    real, imag = spec._replace(fill=fill.real), spec._replace(fill=fill.imag)
    _correlate_real(out.real, x.real, weights.real, real)
    if weights.dtype.kind == "c":
        _correlate_real(out.imag, x.real, weights.imag, real)
    elif x.dtype.kind == "c":
        _correlate_real(out.imag, x.imag, weights, imag)
    else:
        out.imag = 0
    if weights.dtype.kind == x.dtype.kind == "c":
        part = new_array(out.shape, out.real.dtype.newbyteorder("="))
        with np.errstate(all="ignore"):
            out.real -= correlate_into(part, x.imag, weights.imag, imag)
            out.imag += correlate_into(part, x.imag, weights.real, imag)


def _correlate_real(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    x = x.view(UINT8) if x.dtype.kind == "b" else x
    weights = weights.view(UINT8) if weights.dtype.kind == "b" else weights
    if spec.fill and spec.mode != "zeros":
        spec = spec._replace(fill=0)
    if out.dtype.kind == "b":
        # SciPy stores a bool as it does a byte.
        np.not_equal(correlate_into(new_array(out.shape, UINT8), x, weights, spec), 0, out=out)
    elif _allows_passes(out, weights, spec) and (passes := _passes_for(out.dtype, x, weights, spec)):
        passes.run(out, x)
    elif spec.saturate and not is_float(out.dtype):
        sums = correlate_into(new_array(out.shape, FLOAT64), x, weights, spec)
        run_pass(out, sums, PassKernel("weighted", np.ones((1,) * x.ndim)), _border(spec, 0), saturate=True)
    elif is_float(out.dtype):
        _correlate_floats(out, x, weights, spec)
    elif not is_float(x.dtype) and float(spec.fill).is_integer() and are_whole(weights):
        correlate_integers(out, x, weights, spec)
    else:
        _correlate_snapped(out, x, weights, spec)


def _border(spec: FilterSpec, reach: int = 1) -> FilterBorder:
    return FilterBorder(
        tuple(before * reach for before, _ in spec.padding), (spec.mode,) * len(spec.padding), spec.fill
    )


def _allows_passes(out: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """Whether to try passes. They skip zero weights, so `signal` has them only for a dense outer product of floats."""
    if spec.per_element:
        return True
    if spec.paired or spec.algorithm != "auto" or not is_float(out.dtype) or sum(weights.shape) > MOST_DIRECT_TAPS:
        return False
    return _LEAST_FACTORED_TAPS <= weights.size > max(weights.shape) and bool(weights.all())


def _passes_for(out: DType, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> PassPlan | None:
    """Plan passes, if the kernel or its factors are short."""
    is_exact = is_float(out) or spec.saturate
    is_exact = is_exact or (not is_float(x.dtype) and float(spec.fill).is_integer() and are_whole(weights))
    plan = _short_passes if weights.size <= _MOST_REMEMBERED_TAPS else _short_passes.__wrapped__
    snap = None if is_exact else snap_distance(x, weights, spec)
    return plan(out, x.dtype, weights.tobytes(), weights.dtype, weights.shape, spec, snap)


def passes_for_type(dtype: DType, weights: np.ndarray, spec: FilterSpec) -> PassPlan | None:
    """Return the passes that `correlate_into` takes for any input and result of `dtype`, if there are such."""
    # A snap follows the samples of wider integers.
    is_known = dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize <= 2)
    if not (is_known and dtype.isnative and weights.ndim and weights.dtype.kind in "iuf"):
        return None
    return _passes_for(dtype, np.empty(0, dtype), weights, spec if spec.mode == "zeros" else spec._replace(fill=0))


@lru_cache(maxsize=64)
def _short_passes(
    out: DType, x: DType, taps: bytes, dtype: DType, shape: tuple[int, ...], spec: FilterSpec, snap: float | None
) -> PassPlan | None:
    weights, is_narrow = np.frombuffer(taps, dtype).reshape(shape), is_float(out) and out.itemsize <= 4
    kernels = [PassKernel("weighted", each) for each in factors(weights, 1e-6 if is_narrow else 1e-15)]
    if len(kernels) == 1 and not spec.per_element:
        return None
    if sum(np.count_nonzero(kernel.taps) for kernel in kernels) > MOST_DIRECT_TAPS or not fit_one_block(kernels):
        return None
    if not is_float(out) and not np.isfinite(weights).all():
        return None
    return plan_passes(out, x, [kernels], _border(spec), spec.saturate, snap=snap)


def _correlate_floats(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    if spec.fill:
        spec = spec._replace(fill=float(spec.fill))
    narrow = out.itemsize <= 4 and survive_float32(weights) and (not spec.fill or 1e-37 < abs(spec.fill) < 1e38)
    dtype = FLOAT32 if narrow else FLOAT64
    if x.dtype == out.dtype == dtype and is_small(
        dtype, out.shape, (1, *weights.shape[1:]) if spec.paired else weights.shape
    ):
        before, weights = tuple(before for before, _ in spec.padding), weights.astype(dtype, copy=False)
        correlate_small(out, x, weights, before, spec.mode, spec.fill, not spec.per_element, spec.paired)
        return
    is_long = weights.size > MOST_DIRECT_TAPS * (len(weights) if spec.paired else 1)
    if narrow and is_long and spec.algorithm in ("auto", "fft"):
        narrow = not _has_wide_range(x)
    weights = weights.astype(FLOAT32 if narrow else FLOAT64, copy=False)
    if is_long and not spec.paired and _correlate_around_holes(out, x, weights, spec):
        return
    run_convolution(out, x, weights, spec)
    if _zeros_could_spread(x, weights, spec) and not is_free_of_nan_windows(out, weights.shape):
        _correlate_within_footprint(out, x, weights, spec)


def _has_wide_range(x: np.ndarray) -> bool:
    """Whether a float32 transform would set so many samples aside that a float64 one is quicker. A guess will do."""
    probes = np.abs(x.flat[:: x.size // _PROBES | 1], dtype=FLOAT64)
    probes = np.sort(probes[(probes > 0) & (probes < math.inf)])
    return bool(probes.size and probes[-1] > min(_NARROW_RANGE * probes[probes.size // 10], _NARROW_PEAK))


def _correlate_around_holes(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """If x has many NaN, filter it with those filled in, mark the results whose windows hold one, and return True."""
    # Twice as many probes as taps meet a few dozen NaN where those begin to matter.
    step = max(int((x.size / (2 * weights.size)) ** (1 / x.ndim)) | 1, 7)
    probes = x[(slice(None, None, step),) * x.ndim]
    is_padded_alone = any(any(pads) and taps == 1 for pads, taps in zip(spec.padding, weights.shape, strict=True))
    if (
        is_padded_alone
        or not is_float(x.dtype)
        or np.count_nonzero(np.isnan(probes)) * weights.size <= _FEW_NAN_TERMS * probes.size
    ):
        return False
    holes, finite = np.isnan(x), np.abs(probes[np.isfinite(probes)])
    filled = np.where(holes, np.sort(finite)[finite.size // 2] if finite.size else x.dtype.type(1), x)
    _correlate_floats(out, filled, weights, spec)
    marks, hidden = holes.view(UINT8), spec._replace(fill=0)
    if spec.per_element and not weights.all():
        counts = new_array(out.shape, FLOAT64)
        run_convolution(counts, marks, (weights != 0).astype(FLOAT64), hidden._replace(per_element=False))
        marks = counts > 0.5
    else:
        for axis in np.flatnonzero(np.array(weights.shape) > 1):
            taps, before = (
                [n if each == axis else other for each in range(x.ndim)]
                for n, other in ((weights.shape[axis], 1), (spec.padding[axis][0], 0))
            )
            grown = new_array([out.shape[n] if n == axis else size for n, size in enumerate(marks.shape)], UINT8)
            box = PassKernel("maximum", np.broadcast_to(True, taps), is_box=True)
            run_pass(grown, marks, box, _border(hidden)._replace(before=tuple(before)))
            marks = grown
    np.copyto(out, np.nan, where=marks.view(bool))
    return True


def _zeros_could_spread(x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    if not spec.per_element or (not is_float(x.dtype) and math.isfinite(spec.fill)):
        return False
    return not weights.all() and bool(np.isfinite(weights).all())


def _correlate_within_footprint(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Filter the finite samples, then count the others that each result meets under a weight that is not zero."""

    def filtered(target: np.ndarray, part: Any, kernel: np.ndarray, spec: FilterSpec) -> np.ndarray:
        run_convolution(target, part(x), kernel, spec._replace(fill=float(part(np.float64(spec.fill)))))
        return target

    def count(part: Any, kernel: np.ndarray) -> np.ndarray:
        return filtered(new_array(out.shape, FLOAT64), part, kernel.astype(FLOAT64), spec._replace(per_element=False))

    filtered(out, lambda samples: np.where(np.isfinite(samples), samples, samples.dtype.type(0)), weights, spec)
    if math.isinf(spec.fill) or np.isinf(x).any():
        total = count(np.isinf, weights != 0)
        signed = count(lambda samples: (samples == np.inf).astype(np.int8) - (samples == -np.inf), np.sign(weights))
        rising, falling = total + signed > 1, total - signed > 1
        out[rising], out[falling], out[rising & falling] = np.inf, -np.inf, np.nan
    out[count(np.isnan, weights != 0) > 0.5] = np.nan


def _correlate_snapped(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    weights, spec = weights.astype(FLOAT64), spec._replace(fill=float(spec.fill))
    snap = snap_distance(x, weights, spec)
    if _zeros_could_spread(x, weights, spec) and not (math.isfinite(spec.fill) and np.isfinite(x).all()):
        sums = new_array(out.shape, FLOAT64)
        _correlate_within_footprint(sums, x, weights, spec)
        x, weights, spec = sums, np.ones((1,) * x.ndim), FilterSpec(((0, 0),) * x.ndim)
    run_convolution(out, x, weights, spec._replace(snap=snap))
