"""Gaussian filters, and those by a Gaussian's derivatives."""

import math
import numbers
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT64
from faltung.core.errors import ShapeError
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, per_axis, remembered
from faltung.ndimage.separable import AxisPass, separable


def gaussian_filter(
    input: ArrayLike,
    sigma: float | Sequence[float],
    order: int | Sequence[int] = 0,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | Sequence[int | None] | None = None,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """Blur by a Gaussian of deviation `sigma`, or its derivative of `order`, which ends after `truncate` deviations.

    `radius` gives that end in samples instead. The other arguments are those of `correlate`.

    >>> gaussian_filter(np.uint8([0, 0, 200, 0, 0]), 1, saturate=True)
    array([12, 48, 80, 48, 12], dtype=uint8)
    """
    x = arguments.samples(input)
    return _gaussian(x, sigma, order, mode, cval, truncate, radius, axes, saturate, nan_policy).apply(x, output)


def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """`gaussian_filter` along one axis."""
    x = arguments.samples(input)
    return _gaussian1d(x, sigma, axis, order, mode, cval, truncate, radius, saturate, nan_policy).apply(x, output)


@remembered
def _gaussian(
    x: ArrayLike, sigma: Any, order: Any, mode: Any, cval: Any, truncate: float, radius: Any, axes: Any, *options: Any
) -> ArrayFilter:
    lines = gaussian_lines(arguments.parse_axes(axes, x.ndim), sigma, order, mode, truncate, radius)
    return separable(x, [lines], cval, *options)


@remembered
def _gaussian1d(
    x: ArrayLike, sigma: Any, axis: int, order: Any, mode: Any, cval: Any, truncate: float, radius: Any, *options: Any
) -> ArrayFilter:
    (axis,) = arguments.parse_axes([axis], x.ndim)
    return separable(x, [[_gaussian_pass(axis, sigma, order, mode, truncate, radius)]], cval, *options)


def gaussian_lines(
    axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: float = 4.0, radius: Any = None
) -> list[AxisPass]:
    """Return the passes of `gaussian_filter`, which leaves out each axis whose sigma is next to nothing."""
    named = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = zip(axes, *(per_axis(value, len(axes), name) for name, value in named.items()), strict=True)
    return [
        _gaussian_pass(axis, deviation, derivative, border, truncate, reach)
        for axis, deviation, derivative, border, reach in columns
        if not deviation <= 1e-15
    ]


def _gaussian_pass(axis: int, sigma: Any, order: Any, mode: Any, truncate: float, radius: Any) -> AxisPass:
    if not 0 < sigma < math.inf:
        raise ShapeError(f"sigma is {sigma!r} but must be positive and finite")
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0 or order < 0:
        raise ShapeError(f"radius is {radius!r} and order {order!r}, but both must be integers from 0 on")
    check_fits("the Gaussian", [16 * int(radius)], FLOAT64)
    return AxisPass.weighted(axis, _weights(float(sigma), operator.index(order), int(radius)), mode)


@lru_cache(16)
def _weights(sigma: float, order: int, radius: int) -> ArrayLike:
    """Return the weights as a correlation takes them. Each derivative is a Hermite polynomial times the Gaussian."""
    places = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    if not order:
        return bell / bell.sum()
    return np.polynomial.hermite_e.hermeval(places, [0] * order + [1]) / sigma**order * bell / bell.sum()
