"""Changes of the sampling rate by a ratio."""

import importlib
import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.arrays import Array
from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.errors import ShapeError
from faltung.filters.correlation import as_numbers
from faltung.filters.polyphase import resample
from faltung.ops.arguments import one_of
from faltung.ops.front_ends import is_lazy
from faltung.signal.convolution import samples

_MODES = "constant", "edge", "wrap", "symmetric", "reflect", "antisymmetric", "antireflect", "smooth", "line"
_BACKGROUNDS: dict[str, Callable[..., Array]] = {
    "mean": np.mean,
    "median": np.median,
    "maximum": np.max,
    "minimum": np.min,
}
# The filter that `resample_poly` designs has this many zero crossings on either side.
_CROSSINGS = 10


def upfirdn(
    h: Array, x: Array, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant", cval: complex = 0
) -> Array:
    """Put `up - 1` zeros between the samples along `axis`, convolve with `h`, and keep every `down`th result.

    `mode` says what lies beyond the ends: "constant" for `cval`, "edge", "wrap", "symmetric", "reflect",
    "antisymmetric", "antireflect", "smooth" or "line".

    >>> upfirdn([1, 1], [1, 2, 3], 2)
    array([1., 1., 2., 2., 3., 3.])
    """
    h, x, (up, down) = as_numbers(h, "h"), samples(x, "x"), _rates(up, down)
    if h.ndim != 1 or not h.size:
        raise ShapeError(f"h has shape {h.shape} but must have one axis, which is not empty")
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    count = max(((x.shape[axis] - 1) * up + h.size - 1) // down + 1, 0)
    return _apply(x, h, up, down, 0, count, axis, one_of(str(mode).lower(), "mode", _MODES), cval)


def resample_poly(
    x: Array,
    up: int,
    down: int,
    axis: int = 0,
    window: Any = ("kaiser", 5.0),
    padtype: str = "constant",
    cval: Any = None,
) -> Array:
    """Change the rate along `axis` by `up / down`, with no delay.

    `window` shapes the low-pass filter, or is an array of its weights. Any window but Kaiser's needs SciPy.
    `padtype` is a mode of `upfirdn`, or the "mean", "median", "maximum" or "minimum" that lies beyond the ends.
    """
    x, (up, down), padtype = samples(x, "x"), _rates(up, down), one_of(padtype, "padtype", (*_MODES, *_BACKGROUNDS))
    if cval is not None and padtype != "constant":
        raise ShapeError(f'cval is {cval!r}, but has no effect unless padtype is "constant"')
    up, down, axis = (
        up // (common := math.gcd(up, down)),
        down // common,
        np.lib.array_utils.normalize_axis_index(axis, x.ndim),
    )
    if up == down == 1:
        return x.copy()
    if isinstance(window, (list, np.ndarray)):
        if (h := as_numbers(window, "window")).ndim != 1 or not h.size:
            raise ShapeError(f"window has shape {h.shape} but must have one axis, which is not empty")
    else:
        h = _low_pass(max(up, down), window).astype(x.dtype if x.dtype.kind in "fc" else FLOAT64)
    return _apply(x, h * up, up, down, (h.size - 1) // 2, -(-x.shape[axis] * up // down), axis, padtype, cval or 0)


def _rates(up: Any, down: Any) -> tuple[int, int]:
    if not all(
        isinstance(rate, (int, float, np.number)) and rate >= 1 and float(rate).is_integer() for rate in (up, down)
    ):
        raise ShapeError(f"up is {up!r} and down {down!r}, but both must be whole numbers from 1 on")
    return int(up), int(down)


@lru_cache(8)
def _low_pass(rate: int, window: Any) -> Array:
    check_fits("the filter", [taps := 2 * _CROSSINGS * rate + 1, 8], FLOAT64)
    if isinstance(window, tuple) and window[0] == "kaiser":
        shape = np.kaiser(taps, window[1])
    else:
        shape = importlib.import_module("scipy.signal").get_window(window, taps, fftbins=False)
    weights = np.sinc((np.arange(taps) - taps // 2) / rate) * shape
    return weights / weights.sum()


def _apply(x: Array, h: Array, up: int, down: int, shift: int, count: int, axis: int, mode: str, cval: Any) -> Array:
    dtype = np.result_type(
        h.dtype, FLOAT64 if mode in ("mean", "median") and x.dtype.kind in "biu" else x.dtype, FLOAT32
    )
    function = partial(_resampled, h.astype(dtype), up, down, shift, count, axis, mode, cval)
    if is_lazy(x):
        return importlib.import_module("faltung.dask").along_whole_axis(function, x, axis, count, dtype)
    return function(x)


def _resampled(
    h: Array, up: int, down: int, shift: int, count: int, axis: int, mode: str, cval: Any, x: Array
) -> Array:
    x, background = np.moveaxis(x, axis, -1), None
    if mode in _BACKGROUNDS and x.shape[-1]:
        background = _BACKGROUNDS[mode](x, -1, keepdims=True).astype(h.dtype)
        x = x - background
    beyond = partial(_beyond, x, h.dtype, mode if mode in _MODES and x.shape[-1] else "constant", cval)
    y = resample(x, h, up, down, shift, count, beyond)
    return np.moveaxis(y if background is None else y + background, -1, axis)


def _beyond(x: Array, dtype: Any, mode: str, cval: Any, places: Array) -> Any:
    """The samples at `places`, which lie outside the last axis."""
    if mode == "constant":
        return cval
    last, dtype = x.shape[-1] - 1, dtype if x.dtype.kind == "c" else np.finfo(dtype).dtype

    def at(indices: Any) -> Array:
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
