"""`lfilter` and `filtfilt`. A filter with one denominator coefficient is a convolution; any other is left to SciPy."""

import importlib
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT64, DType
from faltung.core.errors import ShapeError
from faltung.filters.inputs import as_numbers
from faltung.filters.scipy import scipy_signal
from faltung.ops.arguments import one_of
from faltung.ops.front_ends import is_lazy
from faltung.signal.convolution import convolved_part, samples

_PADDINGS = ("odd", "even", "constant")


def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike = None) -> Any:
    """Filter `x` along `axis` by the transfer function `b / a`.

    Given the delays' initial state `zi`, it returns the result and their final state.

    >>> lfilter([1, 1], 2, [2, 4, 6])
    array([1., 3., 5.])
    """
    if _is_recursive(a):
        recursive = scipy_signal("lfilter", "a recursive filter")
        if zi is None and is_lazy(x):
            return on_whole_axis(partial(recursive, b, a, axis=axis), x, axis)
        return recursive(b, a, x, axis, zi)
    x, zi = samples(x, "x"), None if zi is None else samples(zi, "zi")
    axis, taps = _checked_axis(x, axis), _taps(b, a, x.dtype if zi is None else np.result_type(x.dtype, zi.dtype))
    length, delays = x.shape[axis], len(taps) - 1
    if zi is None:
        return _along(x, taps, axis, 0, length)
    state = _with_length(x.shape, axis, delays)
    if (
        zi.ndim != x.ndim
        or zi.shape[axis] != delays
        or any(n not in (1, m) for n, m in zip(zi.shape, state, strict=True))
    ):
        raise ShapeError(f"zi has shape {zi.shape} but must have {state}, or 1 in place of any length of x")
    full = _along(x, taps, axis, 0, length + delays)
    full[_span(axis, 0, delays)] += zi
    return full[_span(axis, 0, length)], full[_span(axis, length, None)]


def filtfilt(
    b: ArrayLike,
    a: ArrayLike,
    x: ArrayLike,
    axis: int = -1,
    padtype: str | None = "odd",
    padlen: int | None = None,
    method: str = "pad",
    irlen: int | None = None,
) -> ArrayLike:
    """Filter `x` along `axis` forward and then backward, which delays no frequency.

    Each end is first extended by `padlen` samples, by default three times the filter's length: by an "odd" or "even"
    reflection, or with its "constant" value. `method="gust"` instead chooses the initial states, from the
    `irlen` samples at each end, so that the order of the two directions matters least.
    """
    if _is_recursive(a):
        options = {"axis": axis, "padtype": padtype, "padlen": padlen, "method": method, "irlen": irlen}
        return on_whole_axis(partial(scipy_signal("filtfilt", "a recursive filter"), b, a, **options), x, axis)
    x = samples(x, "x")
    if one_of(method, "method", ("pad", "gust")) == "gust":
        axis, taps = _checked_axis(x, axis), _taps(b, a, np.result_type(x.dtype, FLOAT64))
        return on_whole_axis(partial(_gustafsson, taps, axis, irlen), x, axis, dtype=taps.dtype)
    # SciPy's initial state, and so its result, is in float64 unless all coefficients are floats of fewer bits.
    axis, taps = _checked_axis(x, axis), _taps(b, a, np.result_type(x.dtype, _taps(b, a, np.dtype(bool)).dtype))
    padding = 0 if padtype is None else 3 * len(taps) if padlen is None else max(operator.index(padlen), 0)
    if x.shape[axis] <= padding:
        raise ShapeError(f"x has {x.shape[axis]} samples along axis {axis}, but needs more than padlen, {padding}")
    padtype = "constant" if padtype is None else one_of(padtype, "padtype", _PADDINGS)
    return on_whole_axis(partial(_both_ways, taps, axis, padtype, padding), x, axis, dtype=taps.dtype)


def on_whole_axis(
    function: Callable[[ArrayLike], ArrayLike], x: Any, axis: int, step: int = 1, dtype: DType | None = None
) -> ArrayLike:
    """Apply a function that keeps every `step`th place of `axis`. For a Dask array it is lazy."""
    if not is_lazy(x):
        return function(x)
    x, axis = samples(x, "x"), normalize_axis_index(axis, x.ndim)
    if dtype is None:
        dtype = function(np.zeros(_with_length((1,) * x.ndim, axis, min(x.shape[axis], 1 << 16)), x.dtype)).dtype
    return importlib.import_module("faltung.dask").along_whole_axis(function, x, axis, -(-x.shape[axis] // step), dtype)


def _is_recursive(a: Any) -> bool:
    return (len(a) if type(a) in (list, tuple) else np.size(a)) > 1


def _checked_axis(x: ArrayLike, axis: int) -> int:
    if not x.ndim:
        raise ShapeError("x has no axis, but needs at least one")
    return normalize_axis_index(axis, x.ndim)


def _taps(b: Any, a: Any, dtype: DType) -> ArrayLike:
    """Return `b / a` in the type of the result, for samples of `dtype`."""
    b, a = np.atleast_1d(as_numbers(b, "b"), as_numbers(a, "a"))
    if b.ndim != 1 or a.shape != (1,) or not b.size:
        raise ShapeError(f"b has shape {b.shape} and a {a.shape}, but both must have one axis, which is not empty")
    dtype = np.result_type(b.dtype, a.dtype, dtype)
    return np.divide(b, a, dtype=dtype if dtype.kind in "fc" else FLOAT64)


def _with_length(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return *shape[:axis], length, *shape[axis + 1 :]


def _span(axis: int, start: int | None, stop: int | None, step: int = 1) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(start, stop, step)


def _along(x: ArrayLike, taps: ArrayLike, axis: int, start: int, count: int) -> ArrayLike:
    """Return `count` outputs of the full convolution along one axis, from `start` on."""
    kernel, shape = taps.reshape(_with_length((1,) * x.ndim, axis, len(taps))), _with_length(x.shape, axis, count)
    if not x.size:
        return np.zeros(shape, taps.dtype)
    return convolved_part(x, kernel, _with_length((0,) * x.ndim, axis, start), shape, taps.dtype, swaps=False)


def _extended(x: ArrayLike, axis: int, padtype: str, padding: int, length: int) -> tuple[ArrayLike, ArrayLike]:
    """Return `length` samples before `x` and as many after it: `padding` reflected ones, and then the last again."""
    inward = np.minimum(np.arange(1, length + 1), 0 if padtype == "constant" else padding)
    before, after = x.take(inward[::-1], axis), x.take(-1 - inward, axis)
    if padtype != "odd":
        return before, after
    return 2 * x[_span(axis, 0, 1)] - before, 2 * x[_span(axis, -1, None)] - after


def _both_ways(taps: ArrayLike, axis: int, padtype: str, padding: int, x: ArrayLike) -> ArrayLike:
    """Each direction starts in the steady state, as if its first sample had always been there."""
    length, delays, x = x.shape[axis], len(taps) - 1, x.astype(taps.dtype, copy=False)
    before, after = _extended(x, axis, padtype, padding, delays)
    extended = np.concatenate([before, x, after[_span(axis, 0, padding)]], axis)
    if padding >= delays:
        # No output then depends on the steady state, and the two directions are one filter.
        return _along(extended, _along(taps, taps[::-1], 0, 0, 2 * delays + 1), axis, 2 * delays, length)
    forward = _along(extended, taps, axis, delays, length + padding)
    steady = forward.take(np.full(delays - padding, -1), axis)
    return _along(np.concatenate([forward, steady], axis), taps[::-1], axis, delays, length)


def _gustafsson(taps: ArrayLike, axis: int, irlen: int | None, x: ArrayLike) -> ArrayLike:
    """Filter forward and backward, from the initial states with which the other order gives the nearest result."""

    def forward(signal: ArrayLike) -> ArrayLike:
        return _along(signal, taps, 0, 0, len(signal))

    def backward(signal: ArrayLike) -> ArrayLike:
        return forward(signal[::-1])[::-1]

    x, length, delays = x.swapaxes(0, axis), x.shape[axis], len(taps) - 1
    result, reach = backward(forward(x)), delays if irlen is None else operator.index(irlen)
    if delays and x.size:
        ends = np.arange(length) if length <= 2 * reach else np.r_[:reach, length - reach : length]
        # A state adds itself to the first outputs of its own direction, and those may then go through the other.
        alone = np.eye(length if length <= 2 * reach else reach, delays)
        first, filtered = (np.pad(each, [(0, len(ends) - len(each)), (0, 0)]) for each in (alone, backward(alone)))
        mismatch = (forward(backward(x)) - result)[ends].reshape(len(ends), -1)
        states = np.linalg.lstsq(np.hstack([filtered - first, (first - filtered)[::-1]]), mismatch, rcond=None)[0]
        result[ends] += (np.hstack([filtered, first[::-1]]) @ states).reshape(len(ends), *x.shape[1:])
    return result.swapaxes(0, axis)
