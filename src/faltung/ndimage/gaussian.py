"""Gaussian filters, and those by a Gaussian's derivatives."""

import numbers
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.arrays import Array
from faltung.core.dtypes import FLOAT64
from faltung.core.errors import ShapeError
from faltung.ndimage import arguments
from faltung.ndimage.arguments import per_axis
from faltung.ndimage.separable import AxisPass, separable


def gaussian_filter(
    input: Array,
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
) -> Array:
    """Blur by a Gaussian of deviation `sigma`, or its derivative of `order`, which ends after `truncate` deviations.

    `radius` gives that end in samples instead. The other arguments are those of `correlate`.

    >>> gaussian_filter(np.uint8([0, 0, 200, 0, 0]), 1, saturate=True)
    array([12, 48, 80, 48, 12], dtype=uint8)
    """
    x = arguments.samples(input)
    lines = gaussian_lines(arguments.parse_axes(axes, x.ndim), sigma, order, mode, truncate, radius)
    return separable(x, [lines], output, cval, saturate, nan_policy)


def gaussian_filter1d(
    input: Array,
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
) -> Array:
    """`gaussian_filter` along one axis."""
    if not sigma > 0:
        raise ShapeError(f"sigma is {sigma!r} but must be positive")
    options: Any = {"radius": [radius], "axes": [axis], "saturate": saturate, "nan_policy": nan_policy}
    return gaussian_filter(input, [sigma], [order], output, [mode], cval, truncate, **options)


def gaussian_lines(
    axes: Sequence[int], sigma: Any, order: Any, mode: Any, truncate: float = 4.0, radius: Any = None
) -> list[AxisPass]:
    named = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    lines = []
    for axis, (deviation, derivative, border, reach) in zip(
        axes, zip(*(per_axis(value, len(axes), name) for name, value in named.items()), strict=True), strict=True
    ):
        if not np.isfinite(deviation):
            raise ShapeError(f"sigma is {sigma!r} but must be finite")
        if deviation > 1e-15:
            reach = int(truncate * float(deviation) + 0.5) if reach is None else reach
            if not isinstance(reach, numbers.Integral) or reach < 0 or derivative < 0:
                raise ShapeError(f"radius is {reach!r} and order {derivative!r}, but both must be integers from 0 on")
            check_fits("the Gaussian", [16 * int(reach)], FLOAT64)
            lines.append(
                AxisPass.weighted(axis, _weights(float(deviation), operator.index(derivative), int(reach)), border)
            )
    return lines


@lru_cache(16)
def _weights(sigma: float, order: int, radius: int) -> Array:
    """As a correlation takes them. Each derivative is a Hermite polynomial times the Gaussian."""
    places = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * places**2)
    return np.polynomial.hermite_e.hermeval(places, [0] * order + [1]) / sigma**order * bell / bell.sum()
