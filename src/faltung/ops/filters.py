"""What the SciPy fronts share: a correlation between arrays of any numeric types, in the cheapest sums that serve."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import Array
from faltung.core.dtypes import BY_NAME, FLOAT32, FLOAT64, INT64, UINT8, DType, is_float
from faltung.core.errors import DTypeError
from faltung.ops.filter_layout import Window, run_filter

_TYPES = {*BY_NAME.values(), np.dtype(np.complex64), np.dtype(np.complex128)}
# The rounding error of a float64 sum or transform, against the largest sum possible, with a margin.
_ROUNDING = 2.0**-46
# Beyond this a fraction is taken to be meant, however large other samples are.
_WIDEST_SNAP = 2.0**-16
# From this many taps and outputs on, float64 sums by a transform are quicker than integer ones by the definition.
_TRANSFORM_FROM_TAPS = 400


def check_type(dtype: DType, name: str) -> DType:
    """Return it in this machine's byte order."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in _TYPES:
        raise DTypeError(
            f"{name} has type {dtype}; use bool, an integer type, or a float of up to 64 bits, real or complex"
        )
    return native


def as_numbers(array: Any, name: str) -> Array:
    if isinstance(array, np.ndarray) and hasattr(array, "mask"):
        raise DTypeError(f"{name} is a masked array; pass {name}.filled(value)")
    numbers = np.asarray(array)
    return numbers.astype(check_type(numbers.dtype, name), copy=False)


def correlate_into(out: Array, x: Array, weights: Array, window: Window) -> Array:
    """The three arrays have one rank, and `out` is complex if another is. Nothing is conjugated."""
    if not out.size:
        return out
    if not out.ndim:
        correlate_into(out[None], x[None], weights[None], window._replace(padding=((0, 0),)))
        return out
    if np.may_share_memory(x, out) or np.may_share_memory(weights, out):
        x, weights = x.copy(), weights.copy()
    if out.dtype.kind == "c":
        _correlate_complex(out, x, weights, window)
    else:
        _correlate_real(out, x, weights, window)
    return out


def _correlate_complex(out: Array, x: Array, weights: Array, window: Window) -> None:
    fill = complex(window.fill)
    real, imag = window._replace(fill=fill.real), window._replace(fill=fill.imag)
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


def _correlate_real(out: Array, x: Array, weights: Array, window: Window) -> None:
    x = x.view(UINT8) if x.dtype.kind == "b" else x
    weights = weights.view(UINT8) if weights.dtype.kind == "b" else weights
    if window.fill and window.mode != "zeros":
        window = window._replace(fill=0)
    if out.dtype.kind == "b":
        # SciPy stores a bool as it does a byte.
        np.not_equal(correlate_into(new_array(out.shape, UINT8), x, weights, window), 0, out=out)
    elif is_float(out.dtype):
        _correlate_floats(out, x, weights, window)
    elif not is_float(x.dtype) and float(window.fill).is_integer() and _are_whole(weights):
        _correlate_integers(out, x, weights, window)
    else:
        _correlate_snapped(out, x, weights, window)


def _run(out: Array, x: Array, weights: Array, window: Window) -> None:
    # A NaN equals no other, so only this one finds its plan again.
    run_filter(out, x, weights, window if window.fill == window.fill else window._replace(fill=math.nan))


def _are_whole(weights: Array) -> bool:
    if not is_float(weights.dtype):
        return True
    wide = weights.astype(FLOAT64)
    return bool(((np.rint(wide) == wide) & (np.abs(wide) < 2.0**63)).all())


def _survive_float32(values: Array) -> bool:
    """Whether none overflows, and none that is not zero loses its precision."""
    if values.dtype != FLOAT64:
        return True
    sizes = np.abs(values)
    return not ((sizes > 1e38) & (sizes < math.inf) | (sizes < 1e-37) & (sizes > 0)).any()


def _correlate_floats(out: Array, x: Array, weights: Array, window: Window) -> None:
    if window.fill:
        window = window._replace(fill=float(window.fill))
    narrow = out.itemsize <= 4 and _survive_float32(weights) and (not window.fill or 1e-37 < abs(window.fill) < 1e38)
    weights = weights.astype(FLOAT32 if narrow else FLOAT64, copy=False)
    _run(out, x, weights, window)
    if _zeros_could_spread(x, weights, window) and not _is_free_of_nan_windows(out, weights.shape):
        _correlate_within_footprint(out, x, weights, window)


def _zeros_could_spread(x: Array, weights: Array, window: Window) -> bool:
    if not window.per_element or (not is_float(x.dtype) and math.isfinite(window.fill)):
        return False
    return not weights.all() and bool(np.isfinite(weights).all())


def _is_free_of_nan_windows(out: Array, taps: Sequence[int]) -> bool:
    """A sample that is not finite spoils a whole box of the kernel's shape, so one slice in each such box tells."""
    axis = next((axis for axis, count in enumerate(taps) if count > 1), 0)
    slices = out.swapaxes(0, axis)
    return bool(np.isfinite(slices[:: taps[axis]]).all() and np.isfinite(slices[-1]).all())


def _correlate_within_footprint(out: Array, x: Array, weights: Array, window: Window) -> None:
    """Filter the finite samples, then count the others that each result meets under a weight that is not zero."""

    def filtered(target: Array, part: Any, kernel: Array, window: Window) -> Array:
        _run(target, part(x), kernel, window._replace(fill=float(part(np.float64(window.fill)))))
        return target

    def count(part: Any, kernel: Array) -> Array:
        return filtered(new_array(out.shape, FLOAT64), part, kernel.astype(FLOAT64), window._replace(per_element=False))

    filtered(out, lambda samples: np.where(np.isfinite(samples), samples, samples.dtype.type(0)), weights, window)
    if math.isinf(window.fill) or np.isinf(x).any():
        total = count(np.isinf, weights != 0)
        signed = count(lambda samples: (samples == np.inf).astype(np.int8) - (samples == -np.inf), np.sign(weights))
        rising, falling = total + signed > 1, total - signed > 1
        out[rising], out[falling], out[rising & falling] = np.inf, -np.inf, np.nan
    out[count(np.isnan, weights != 0) > 0.5] = np.nan


def _largest_sum(x: Array, weights: Array, window: Window) -> float:
    """A bound on the finite sums. Narrow integers are bounded by their type, which takes no pass over them."""
    if not is_float(x.dtype) and x.itemsize <= 2:
        peak = 2.0 ** (8 * x.itemsize)
    else:
        peak = max(float(np.fmax.reduce(x, None)), -float(np.fmin.reduce(x, None)))
    return max(peak, abs(float(window.fill))) * float(np.abs(weights.astype(FLOAT64)).sum())


def _signed(array: Array) -> Array:
    return array.view(array.dtype.str.replace("u", "i"))


def _correlate_integers(out: Array, x: Array, weights: Array, window: Window) -> None:
    """Exact modulo the result's width, so the sums need be no wider than that, and their sign does not matter."""
    long = min(weights.size, out.size) >= _TRANSFORM_FROM_TAPS and window.algorithm == "auto"
    if long and _largest_sum(x, weights, window) * _ROUNDING < 1 / 8:
        _run(out, x, weights.astype(FLOAT64), window._replace(algorithm="fft", snap=0.5))
        return
    out = _signed(out)
    dtype, half = out.dtype.newbyteorder("="), 2 ** (8 * out.itemsize - 1)
    wrapped = window._replace(fill=(int(window.fill) + half) % (2 * half) - half)
    _run(out, _signed(x) if x.itemsize >= out.itemsize else x, weights.astype(INT64).astype(dtype), wrapped)


def _correlate_snapped(out: Array, x: Array, weights: Array, window: Window) -> None:
    weights, window = weights.astype(FLOAT64), window._replace(fill=float(window.fill))
    error = _largest_sum(x, weights, window) * _ROUNDING
    # The distance is compiled in, so it takes only a few values.
    snap = 16.0 ** math.ceil(math.log(max(error, _ROUNDING), 16)) if error < _WIDEST_SNAP else _WIDEST_SNAP
    if _zeros_could_spread(x, weights, window) and not (math.isfinite(window.fill) and np.isfinite(x).all()):
        sums = new_array(out.shape, FLOAT64)
        _correlate_within_footprint(sums, x, weights, window)
        x, weights, window = sums, np.ones((1,) * x.ndim), Window(((0, 0),) * x.ndim)
    _run(out, x, weights, window._replace(snap=snap))
