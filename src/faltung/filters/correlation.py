"""One kernel over an array: complex numbers, integers, and samples that are not finite, as real filters."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import refuse_masked
from faltung.core.dtypes import BY_NAME, FLOAT32, FLOAT64, INT64, UINT8, DType, is_float
from faltung.core.errors import DTypeError
from faltung.cpu.filters.unplanned import correlate_small, is_small
from faltung.filters.large_kernels import LEAST_TAPS, correlate_large
from faltung.filters.layout import FilterSpec, new_filtered, run_filter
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

_TYPES = {*BY_NAME.values(), np.dtype(np.complex64), np.dtype(np.complex128)}
# The rounding error of a float64 sum or transform, against the largest sum possible, with a margin.
_ROUNDING = 2.0**-46
# `fft` rounds sums of whole numbers, and up to this sum of magnitudes it needs no further transform to do so.
_EXACT_TRANSFORM = 2.0**47
# Beyond this a fraction is taken to be meant, however large other samples are.
_WIDEST_SNAP = 2.0**-16
# From this many taps and outputs on, float64 sums by a transform are quicker than integer ones by the definition.
_TRANSFORM_FROM_TAPS = 400
MOST_DIRECT_TAPS = 200
"""Beyond this a transform is quicker than passes."""
# Up to this many terms of NaN for each result, the transform's own way of adding them one by one is quicker.
_FEW_NAN_TERMS = 16
# A float32 transform takes samples whose peak is up to this many times their faintest tenth, and up to this large.
_NARROW_RANGE, _NARROW_PEAK = 500, 2.0**39
_PROBES = 1024
_MOST_REMEMBERED_TAPS = 1 << 14
# From here on `signal` checks whether a kernel is an outer product.
_LEAST_FACTORED_TAPS = 81
# Up to these lengths, a kernel along one axis, and a side of any other, has a plan of its own.
_MOST_EXACT_LINE, _MOST_EXACT_SIDE = 8, 32


def check_type(dtype: DType, name: str) -> DType:
    """Refuse a type that no filter takes, and return any other in this machine's byte order."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in _TYPES:
        raise DTypeError(
            f"{name} has type {dtype}; use bool, an integer type, or a float of up to 64 bits, real or complex"
        )
    return native


def as_numbers(array: Any, name: str) -> np.ndarray:
    if type(array) is np.ndarray and array.dtype in _TYPES:
        return array
    refuse_masked(array, name)
    numbers = np.asarray(array)
    return numbers.astype(check_type(numbers.dtype, name), copy=False)


def correlated(x: np.ndarray, weights: np.ndarray, spec: FilterSpec, shape: Sequence[int], dtype: DType) -> np.ndarray:
    """Correlate into a new array. Short filters of plain floats take the shortest way, to save time in Python."""
    is_plain = weights.dtype == dtype == x.dtype and dtype.kind == "f" and dtype.itemsize >= 4 and not spec.fill
    if is_plain and weights.size < _LEAST_FACTORED_TAPS and x.ndim <= MAX_RANK and not _spare_taps(weights.shape):
        return new_filtered(x, weights, spec)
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
    elif (spec.per_element or _may_be_factored(out, weights, spec)) and (
        passes := _passes_for(out.dtype, x, weights, spec)
    ):
        passes.run(out, x)
    elif spec.saturate and not is_float(out.dtype):
        sums = correlate_into(new_array(out.shape, FLOAT64), x, weights, spec)
        run_pass(out, sums, PassKernel("weighted", np.ones((1,) * x.ndim)), _border(spec, 0), saturate=True)
    elif is_float(out.dtype):
        _correlate_floats(out, x, weights, spec)
    elif not is_float(x.dtype) and float(spec.fill).is_integer() and are_whole(weights):
        _correlate_integers(out, x, weights, spec)
    else:
        _correlate_snapped(out, x, weights, spec)


def _border(spec: FilterSpec, reach: int = 1) -> FilterBorder:
    return FilterBorder(
        tuple(before * reach for before, _ in spec.padding), (spec.mode,) * len(spec.padding), spec.fill
    )


def _may_be_factored(out: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """Whether passes, which skip zero weights, could do a convolution of `signal` if its kernel is an outer product."""
    if spec.paired or spec.algorithm != "auto" or not is_float(out.dtype):
        return False
    return (
        _LEAST_FACTORED_TAPS <= weights.size > max(weights.shape)
        and sum(weights.shape) <= MOST_DIRECT_TAPS
        and bool(weights.all())
    )


def _passes_for(out: DType, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> PassPlan | None:
    """Plan passes, if the kernel or its factors are short."""
    is_exact = is_float(out) or spec.saturate
    is_exact = is_exact or (not is_float(x.dtype) and float(spec.fill).is_integer() and are_whole(weights))
    plan = _short_passes if weights.size <= _MOST_REMEMBERED_TAPS else _short_passes.__wrapped__
    snap = None if is_exact else _snap(x, weights, spec)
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


@lru_cache(256)
def _spare_taps(taps: tuple[int, ...]) -> dict[int, int]:
    """Return, by axis, the zero taps that round a long kernel up to a length whose plan serves its neighbours too."""
    is_line = math.prod(taps) == max(taps)
    spare = {}
    for axis, count in enumerate(taps):
        if count > (_MOST_EXACT_LINE if is_line else _MOST_EXACT_SIDE):
            spare[axis] = -count % max(1 << (count - 1).bit_length() - (3 if is_line else 4), 4)
    return spare


def _run(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Correlate real arrays by one convolution, whose sums have the type of the weights."""
    if spec.fill != spec.fill:  # A NaN equals no other, so only this one finds its plan again.
        spec = spec._replace(fill=math.nan)
    may_transform = (
        is_float(weights.dtype) and spec.algorithm in ("auto", "fft") and not (spec.per_element or spec.paired)
    )
    is_large = may_transform and weights.size >= LEAST_TAPS and spec.mode == "zeros" and not spec.fill
    if is_large and correlate_large(out, x, weights, spec):
        return
    hides_no_nan = is_float(out.dtype) or (not is_float(x.dtype) and math.isfinite(spec.fill))
    if hides_no_nan and not spec.paired and (spare := _spare_taps(weights.shape)):
        lengthened = np.zeros([count + spare.get(axis, 0) for axis, count in enumerate(weights.shape)], weights.dtype)
        lengthened[tuple(map(slice, weights.shape))] = weights
        padding = tuple((before, after + spare.get(axis, 0)) for axis, (before, after) in enumerate(spec.padding))
        run_filter(out, x, lengthened, spec._replace(padding=padding), list(spare))
        # The zeros would carry a NaN or an infinity beyond its windows.
        if lengthened.size == weights.size or not is_float(out.dtype) or _is_free_of_nan_windows(out, weights.shape):
            return
    run_filter(out, x, weights, spec)


def _correlate_floats(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    if spec.fill:
        spec = spec._replace(fill=float(spec.fill))
    narrow = out.itemsize <= 4 and survive_float32(weights) and (not spec.fill or 1e-37 < abs(spec.fill) < 1e38)
    if (
        x.dtype == out.dtype
        and (narrow or out.itemsize == 8)
        and is_small(x.dtype, out.shape, weights.shape)
        and not spec.paired
    ):
        before = [before for before, _ in spec.padding]
        correlate_small(out, x, weights.astype(x.dtype, copy=False), before, spec.mode, spec.fill, not spec.per_element)
        return
    is_long = weights.size > MOST_DIRECT_TAPS * (len(weights) if spec.paired else 1)
    if narrow and is_long and spec.algorithm in ("auto", "fft"):
        narrow = not _has_wide_range(x)
    weights = weights.astype(FLOAT32 if narrow else FLOAT64, copy=False)
    if is_long and not spec.paired and _correlate_around_holes(out, x, weights, spec):
        return
    _run(out, x, weights, spec)
    if _zeros_could_spread(x, weights, spec) and not _is_free_of_nan_windows(out, weights.shape):
        _correlate_within_footprint(out, x, weights, spec)


def _has_wide_range(x: np.ndarray) -> bool:
    """Whether a float32 transform would set so many samples aside that a float64 one is quicker. A guess will do."""
    probes = np.abs(x.flat[:: x.size // _PROBES | 1], dtype=FLOAT64)
    probes = np.sort(probes[(probes > 0) & (probes < math.inf)])
    return bool(probes.size and probes[-1] > min(_NARROW_RANGE * probes[probes.size // 10], _NARROW_PEAK))


def _correlate_around_holes(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """If x has many NaN, filter it with those filled in, mark the results whose windows hold one, and return True."""
    probes = x[(slice(None, None, 7),) * x.ndim]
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
        _run(counts, marks, (weights != 0).astype(FLOAT64), hidden._replace(per_element=False))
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


def _is_free_of_nan_windows(out: np.ndarray, taps: Sequence[int]) -> bool:
    """Whether `out` is finite. A sample that is not spoils a box of the kernel's shape, so one slice of each tells."""
    axis = next((axis for axis, count in enumerate(taps) if count > 1), 0)
    slices = out.swapaxes(0, axis)
    return bool(np.isfinite(slices[:: taps[axis]]).all() and np.isfinite(slices[-1]).all())


def _correlate_within_footprint(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Filter the finite samples, then count the others that each result meets under a weight that is not zero."""

    def filtered(target: np.ndarray, part: Any, kernel: np.ndarray, spec: FilterSpec) -> np.ndarray:
        _run(target, part(x), kernel, spec._replace(fill=float(part(np.float64(spec.fill)))))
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
        _run(part, x, weights.astype(FLOAT64), spec)
        if number:
            out += (part << shift).astype(out.dtype)


def _correlate_integers(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Correlate exactly modulo the result's width, so that sums need be no wider, and their sign does not matter."""
    long = min(weights.size, out.size) >= _TRANSFORM_FROM_TAPS and spec.algorithm == "auto"
    if long and min(weights.size, out.size) >= _TRANSFORM_FROM_TAPS * len(pairs := _limbs(x, weights, spec)):
        _correlate_limbs(out, pairs)
        return
    out = _signed(out)
    dtype, half = out.dtype.newbyteorder("="), 2 ** (8 * out.itemsize - 1)
    wrapped = spec._replace(fill=(int(spec.fill) + half) % (2 * half) - half)
    _run(out, _signed(x) if x.itemsize >= out.itemsize else x, weights.astype(INT64).astype(dtype), wrapped)


def _snap(x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> float:
    """Return how near a whole number a sum is taken for it. That is compiled in, so it has only a few values."""
    error = _largest_sum(x, weights, spec) * _ROUNDING
    return 16.0 ** math.ceil(math.log(max(error, _ROUNDING), 16)) if error < _WIDEST_SNAP else _WIDEST_SNAP


def _correlate_snapped(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    weights, spec = weights.astype(FLOAT64), spec._replace(fill=float(spec.fill))
    snap = _snap(x, weights, spec)
    if _zeros_could_spread(x, weights, spec) and not (math.isfinite(spec.fill) and np.isfinite(x).all()):
        sums = new_array(out.shape, FLOAT64)
        _correlate_within_footprint(sums, x, weights, spec)
        x, weights, spec = sums, np.ones((1,) * x.ndim), FilterSpec(((0, 0),) * x.ndim)
    _run(out, x, weights, spec._replace(snap=snap))
