"""Smoothing and differentiation by a polynomial that is fitted to each window."""

import operator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.polynomial import legendre

from faltung.core.allocation import check_fits
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT64
from faltung.core.errors import DTypeError, ShapeError
from faltung.ndimage import correlate1d
from faltung.ops.arguments import one_of
from faltung.signal.convolution import samples
from faltung.signal.fir import on_whole_axis


def savgol_filter(
    x: ArrayLike,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: float = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: float = 0.0,
) -> ArrayLike:
    """Fit a polynomial of `polyorder` to each window along `axis`, and take its derivative `deriv` in the middle.

    `delta` is the spacing of the samples. With `mode="interp"`, the first and the last window's polynomials give the
    ends too. The other modes are `ndimage`'s "mirror", "constant", "nearest" and "wrap".

    >>> savgol_filter([0, 1, 4, 9, 16], 3, 2, deriv=1).round(9) + 0
    array([0., 2., 4., 6., 8.])
    """
    x, mode = samples(x, "x"), one_of(mode, "mode", ("interp", "mirror", "constant", "nearest", "wrap"))
    if x.dtype.kind == "c":
        raise DTypeError("x is complex; filter its real and imaginary parts one by one")
    x, axis = x if x.dtype.char in "fd" else x.astype(FLOAT64), normalize_axis_index(axis, x.ndim)
    if not (0 <= polyorder < window_length and deriv >= 0 and window_length % 1 == 0):
        raise ShapeError(
            f"window_length is {window_length!r}, polyorder {polyorder!r} and deriv {deriv!r}, but all must be whole "
            "numbers from 0 on, and polyorder must be less than window_length"
        )
    fit = _fit(int(window_length), operator.index(polyorder), operator.index(deriv), float(delta))
    if mode != "interp":
        return _filtered(fit[0], axis, mode, cval, x)
    if window_length > x.shape[axis]:
        raise ShapeError(f'window_length is {window_length}, but mode "interp" allows at most {x.shape[axis]} here')
    return on_whole_axis(partial(_with_fitted_ends, *fit, axis), x, axis, dtype=x.dtype)


@lru_cache(16)
def _fit(length: int, order: int, derivative: int, spacing: float) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """Return the filter's weights, the matrix from a window to its polynomial, and that from a polynomial to results.

    Legendre polynomials on [-1, 1] keep the fit well conditioned, however long the window is.
    """
    check_fits("the fit", [length, order + 1, 8], FLOAT64)
    half = max(length - 1, 1) / 2
    places = (np.arange(length) - (length - 1) / 2) / half
    to_polynomial = np.linalg.pinv(legendre.legvander(places, order))
    derivatives = legendre.legder(np.eye(order + 1), derivative, 1 / (half * spacing))
    return legendre.legval(0, derivatives) @ to_polynomial, to_polynomial, legendre.legval(places, derivatives).T


def _filtered(weights: ArrayLike, axis: int, mode: str, cval: Any, x: ArrayLike) -> ArrayLike:
    """An even window has one more sample after its own than before."""
    return correlate1d(x, weights, axis, None, mode, cval, len(weights) % 2 - 1)


def _with_fitted_ends(
    weights: ArrayLike, to_polynomial: ArrayLike, to_results: ArrayLike, axis: int, x: ArrayLike
) -> ArrayLike:
    y, length, half = _filtered(weights, axis, "constant", 0, x), len(weights), len(weights) // 2
    x, ends = x.swapaxes(axis, -1), y.swapaxes(axis, -1)
    with np.errstate(all="ignore"):
        if half:
            ends[..., :half] = x[..., :length] @ to_polynomial.T @ to_results[:half].T
            ends[..., -half:] = x[..., -length:] @ to_polynomial.T @ to_results[-half:].T
    return y
