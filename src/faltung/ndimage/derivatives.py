"""Edge and ridge filters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import is_float
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, per_axis, remembered
from faltung.ndimage.gaussian import gaussian_lines
from faltung.ndimage.linear import linear_filter
from faltung.ndimage.separable import AxisPass, separable


def sobel(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    saturate: bool = False,
) -> ArrayLike:
    """The difference of the two neighbours along `axis`, smoothed by 1, 2, 1 along every other.

    >>> sobel([[0, 1, 4], [0, 1, 4]])
    array([[ 4, 16, 12],
           [ 4, 16, 12]])
    """
    x = arguments.samples(input)
    return _edges(x, axis, 2, mode, cval, saturate).apply(x, output)


def prewitt(
    input: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    saturate: bool = False,
) -> ArrayLike:
    """The difference of the two neighbours along `axis`, smoothed by 1, 1, 1 along every other."""
    x = arguments.samples(input)
    return _edges(x, axis, 1, mode, cval, saturate).apply(x, output)


def laplace(
    input: ArrayLike,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
) -> ArrayLike:
    """The sum of the second differences along `axes`."""
    x = arguments.samples(input)
    result = x.dtype if output is None else np.dtype(output.dtype if isinstance(output, np.ndarray) else output)
    return _laplace(x, is_float(result), mode, cval, axes, saturate).apply(x, output)


def gaussian_laplace(
    input: ArrayLike,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    **kwargs: Any,
) -> ArrayLike:
    """The sum of a Gaussian's second derivatives along `axes`. `kwargs` are `truncate` and `radius`."""
    x = arguments.samples(input)
    return _gaussian_derivatives(x, 2, sigma, mode, cval, axes, saturate, list(kwargs.items())).apply(x, output)


def gaussian_gradient_magnitude(
    input: ArrayLike,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    **kwargs: Any,
) -> ArrayLike:
    """The length of the gradient, by a Gaussian's first derivatives. `kwargs` are `truncate` and `radius`.

    As in SciPy, it is derived along `axes` but smoothed along all.
    """
    x = arguments.samples(input)
    return _gaussian_derivatives(x, 1, sigma, mode, cval, axes, saturate, list(kwargs.items())).apply(x, output)


@remembered
def _edges(x: ArrayLike, axis: int, middle_weight: int, mode: Any, cval: Any, saturate: bool) -> ArrayFilter:
    (axis,), modes = arguments.parse_axes([axis], x.ndim), per_axis(mode, x.ndim, "mode")
    lines = [AxisPass.weighted(other, [1, middle_weight, 1], modes[other]) for other in range(x.ndim) if other != axis]
    return separable(x, [[AxisPass.weighted(axis, [-1, 0, 1], modes[axis]), *lines]], cval, saturate)


@remembered
def _laplace(x: ArrayLike, gives_floats: bool, mode: Any, cval: Any, axes: Any, saturate: bool) -> ArrayFilter:
    axes = arguments.parse_axes(axes, x.ndim)
    modes = per_axis(mode, len(axes), "mode")
    # One kernel does it all, unless SciPy would truncate each difference by itself.
    truncates = not (gives_floats or saturate) and (is_float(x.dtype) or not float(cval.real).is_integer())
    if 0 < len(axes) <= 3 and len(set(modes)) == 1 and not truncates:
        distances = np.abs(np.indices([3] * len(axes)) - 1).sum(0)
        kernel = np.where(distances, distances == 1, -2 * len(axes))
        return linear_filter(x, kernel, False, modes[0], cval, 0, axes, saturate, "propagate")
    terms = [[AxisPass.weighted(axis, [1, -2, 1], border)] for axis, border in zip(axes, modes, strict=True)]
    return separable(x, terms, cval, saturate)


@remembered
def _gaussian_derivatives(
    x: ArrayLike, order: int, sigma: Any, mode: Any, cval: Any, axes: Any, saturate: bool, keywords: Any
) -> ArrayFilter:
    """Plan the length of the first derivatives or the sum of the second. As in SciPy, each has one mode on all axes."""
    axes = arguments.parse_axes(axes, x.ndim)
    smoothed = range(x.ndim) if order == 1 else axes
    terms = [
        gaussian_lines(smoothed, sigma, [order * (other == axis) for other in smoothed], border, **dict(keywords))
        for axis, border in zip(axes, per_axis(mode, len(axes), "mode"), strict=True)
    ]
    return separable(x, terms, cval, saturate, join="length" if order == 1 else "add")
