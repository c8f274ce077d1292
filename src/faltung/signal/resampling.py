"""Changes of the sampling rate by a ratio."""

import importlib
import math
import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from faltung.core.allocation import check_fits
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.errors import ShapeError
from faltung.filters.inputs import as_numbers
from faltung.filters.polyphase import resample
from faltung.filters.scipy import scipy_signal
from faltung.ops.arguments import one_of
from faltung.signal.convolution import samples
from faltung.signal.fir import on_whole_axis

_MODES = "constant", "edge", "wrap", "symmetric", "reflect", "antisymmetric", "antireflect", "smooth", "line"
_BACKGROUNDS: dict[str, Callable[..., ArrayLike]] = {
    "mean": np.mean,
    "median": np.median,
    "maximum": np.max,
    "minimum": np.min,
}
# The filter that `resample_poly` designs has this many zero crossings on either side.
_CROSSINGS = 10


def upfirdn(
    h: ArrayLike, x: ArrayLike, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: complex = 0
) -> ArrayLike:
    """Put `up - 1` zeros between the samples along `axis`, convolve with `h`, and keep every `down`th result.

    `mode` says what lies beyond the ends: "constant" for `cval`, "edge", "wrap", "symmetric", "reflect",
    "antisymmetric", "antireflect", "smooth" or "line".

    >>> upfirdn([1, 1], [1, 2, 3], 2)
    array([1., 1., 2., 2., 3., 3.])
    """
    h, x, (up, down) = as_numbers(h, "h"), samples(x, "x"), _rates(up, down)
    if h.ndim != 1 or not h.size:
        raise ShapeError(f"h has shape {h.shape} but must have one axis, which is not empty")
    axis = normalize_axis_index(axis, x.ndim)
    count = max(((x.shape[axis] - 1) * up + h.size - 1) // down + 1, 0)
    return _apply(x, h, up, down, 0, count, axis, one_of(str(mode).lower(), "mode", _MODES), cval)


def resample_poly(
    x: ArrayLike,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> ArrayLike:
    """Change the rate along `axis` by `up / down`, with no delay.

    `window` shapes the low-pass filter, or is an array of its weights. Any but Kaiser's and Hamming's needs SciPy.
    `padtype` is a mode of `upfirdn`, or the "mean", "median", "maximum" or "minimum" that lies beyond the ends.
    """
    x, (up, down), padtype = samples(x, "x"), _rates(up, down), one_of(padtype, "padtype", (*_MODES, *_BACKGROUNDS))
    if cval is not None and padtype != "constant":
        raise ShapeError(f'cval is {cval!r}, but has no effect unless padtype is "constant"')
    common, axis = math.gcd(up, down), normalize_axis_index(axis, x.ndim)
    up, down = up // common, down // common
    if up == down == 1:
        return x.copy()
    if isinstance(window, (list, np.ndarray)):
        if (h := as_numbers(window, "window")).ndim != 1 or not h.size:
            raise ShapeError(f"window has shape {h.shape} but must have one axis, which is not empty")
    else:
        rate = max(up, down)
        h = _low_pass(rate, 2 * _CROSSINGS * rate + 1, _hashable(window)).astype(
            x.dtype if x.dtype.kind in "fc" else FLOAT64
        )
    return _apply(x, h * up, up, down, (h.size - 1) // 2, -(-x.shape[axis] * up // down), axis, padtype, cval or 0)


def decimate(
    x: ArrayLike, q: int, n: int | None = None, ftype: Any = "iir", axis: int = -1, zero_phase: bool = True
) -> ArrayLike:
    """Keep every `q`th sample along `axis`, after a low-pass filter of order `n`.

    `ftype` is "fir" for a Hamming-windowed filter, by default of order `20 * q`, or "iir", or a `dlti` system.
    Recursive filters are left to SciPy.
    """
    q, n = operator.index(q), None if n is None else operator.index(n)
    if ftype != "fir" and len(getattr(ftype, "poles", [0])):
        options = {"q": q, "n": n, "ftype": ftype, "axis": axis, "zero_phase": zero_phase}
        return on_whole_axis(partial(scipy_signal("decimate", "a recursive filter"), **options), x, axis, q)
    x, order = samples(x, "x"), 2 * _CROSSINGS * q if n is None else n
    if q < 1 + (ftype == "fir") or order < 0:
        raise ShapeError(f"q is {q} and n {n}, but q must be at least 2 and n at least 0")
    if ftype == "fir":
        h = _low_pass(q, order + 1, "hamming").astype(x.dtype if x.dtype.char in "fdFD" else FLOAT64)
    else:
        h = ftype.to_tf().num / ftype.to_tf().den
    if zero_phase:
        return resample_poly(x, 1, q, axis, h)
    axis = normalize_axis_index(axis, x.ndim)
    return _apply(x, h, 1, q, 0, -(-x.shape[axis] // q), axis, "constant", 0)


def _rates(up: Any, down: Any) -> tuple[int, int]:
    if type(up) is type(down) is int and min(up, down) >= 1:
        return up, down
    rates = np.asarray(up), np.asarray(down)
    if not all(rate.ndim == 0 and rate.dtype.kind in "biuf" and 1 <= rate < 2**62 and rate % 1 == 0 for rate in rates):
        raise ShapeError(f"up is {up!r} and down {down!r}, but both must be whole numbers from 1 on")
    return int(up), int(down)


def _hashable(window: Any) -> Any:
    """Return a window's name and parameters with tuples and numbers in place of lists and arrays."""
    window = window.tolist() if isinstance(window, np.ndarray) else window
    return tuple(map(_hashable, window)) if isinstance(window, (tuple, list)) else window


@lru_cache(8)
def _low_pass(rate: int, taps: int, window: Any) -> ArrayLike:
    """Design a windowed-sinc filter that passes `1 / rate` of the band."""
    check_fits("the filter", [taps, 8], FLOAT64)
    if isinstance(window, tuple) and window[0] == "kaiser":
        shape = np.kaiser(taps, window[1])
    elif window == "hamming":
        shape = np.hamming(taps)
    else:
        shape = scipy_signal("get_window", f"the window {window!r}")(window, taps, fftbins=False)
    weights = np.sinc((np.arange(taps) - (taps - 1) / 2) / rate) * shape
    return weights / weights.sum()


def _apply(
    x: ArrayLike, h: ArrayLike, up: int, down: int, shift: int, count: int, axis: int, mode: str, cval: Any
) -> ArrayLike:
    given = FLOAT64 if mode in ("mean", "median") and x.dtype.kind in "biu" else x.dtype
    dtype = given if given == h.dtype and given.char in "fd" else np.result_type(h.dtype, given, FLOAT32)
    options = h.astype(dtype, copy=type(x) is not np.ndarray), up, down, shift, count, axis, mode, cval
    if type(x) is np.ndarray:
        return _resampled(*options, x)
    front_end = importlib.import_module("faltung.dask")
    return front_end.along_whole_axis(partial(_resampled, *options), x, axis, count, dtype)


def _resampled(
    h: ArrayLike, up: int, down: int, shift: int, count: int, axis: int, mode: str, cval: Any, x: ArrayLike
) -> ArrayLike:
    if x.ndim == 1 and mode == "constant" and cval == 0:
        return resample(x, h, up, down, shift, count, None)
    x, background = x.swapaxes(axis, -1), None
    if mode in _BACKGROUNDS and x.shape[-1]:
        background = _BACKGROUNDS[mode](x, -1, keepdims=True).astype(h.dtype)
        x = x - background
    beyond = partial(_beyond, x, h.dtype, mode if mode in _MODES and x.shape[-1] else "constant", cval)
    y = resample(x, h, up, down, shift, count, None if mode == "constant" and cval == 0 else beyond)
    return (y if background is None else y + background).swapaxes(-1, axis)


def _beyond(x: ArrayLike, dtype: Any, mode: str, cval: Any, places: ArrayLike) -> Any:
    """Return the samples at `places`, which lie outside the last axis."""
    if mode == "constant":
        return cval
    last, dtype = x.shape[-1] - 1, dtype if x.dtype.kind == "c" else np.finfo(dtype).dtype

    def at(indices: Any) -> ArrayLike:
        return x[..., np.atleast_1d(indices)].astype(dtype)

    ends = np.clip(places, 0, last)
    if mode in ("edge", "wrap"):
        return at(ends if mode == "edge" else places % (last + 1))
    if mode in ("smooth", "line"):
        inner = np.clip(np.where(places < 0, 1, last - 1), 0, last)
        slope = (at(last) - at(0)) / max(last, 1) if mode == "line" else (at(ends) - at(inner)) * np.sign(places)
        return at(ends) + slope * (places - ends)
    repeats_end = mode.endswith("symmetric")
    period = max(2 * (last + repeats_end), 1)
    turns, phase = np.divmod(places, period)
    falling = phase > last
    mirrored = at(np.where(falling, period - phase - repeats_end, phase))
    if mode == "antireflect":
        return np.where(falling, 2 * at(last) - mirrored, mirrored) + 2 * turns * (at(last) - at(0))
    return np.where(falling, -mirrored, mirrored) if mode == "antisymmetric" else mirrored
