"""Edge and ridge filters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.arrays import Array
from faltung.core.dtypes import is_float
from faltung.ndimage import arguments
from faltung.ndimage.arguments import per_axis
from faltung.ndimage.gaussian import gaussian_lines
from faltung.ndimage.linear import correlate
from faltung.ndimage.separable import AxisPass, separable


def sobel(
    input: Array,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    saturate: bool = False,
) -> Array:
    """The difference of the two neighbours along `axis`, smoothed by 1, 2, 1 along every other.

    >>> sobel([[0, 1, 4], [0, 1, 4]])
    array([[ 4, 16, 12],
           [ 4, 16, 12]])
    """
    return _edges(input, axis, [1, 2, 1], output, mode, cval, saturate)


def prewitt(
    input: Array,
    axis: int = -1,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    saturate: bool = False,
) -> Array:
    """As `sobel`, smoothed by 1, 1, 1."""
    return _edges(input, axis, [1, 1, 1], output, mode, cval, saturate)


def laplace(
    input: Array,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
) -> Array:
    """The sum of the second differences along `axes`."""
    x = arguments.samples(input)
    axes = arguments.parse_axes(axes, x.ndim)
    modes = per_axis(mode, len(axes), "mode")
    # One kernel does it all, unless SciPy would truncate each difference by itself.
    result = x.dtype if output is None else np.dtype(output.dtype if isinstance(output, np.ndarray) else output)
    truncates = not (is_float(result) or saturate) and (is_float(x.dtype) or not float(cval.real).is_integer())
    if 0 < len(axes) <= 3 and len(set(modes)) == 1 and not truncates:
        distances = np.abs(np.indices([3] * len(axes)) - 1).sum(0)
        kernel = np.where(distances, distances == 1, -2 * len(axes))
        return correlate(x, kernel, output, modes[0], cval, axes=axes, saturate=saturate)
    terms = [[AxisPass.weighted(axis, [1, -2, 1], border)] for axis, border in zip(axes, modes, strict=True)]
    return separable(x, terms, output, cval, saturate)


def gaussian_laplace(
    input: Array,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    **kwargs: Any,
) -> Array:
    """The sum of a Gaussian's second derivatives along `axes`. `kwargs` are `truncate` and `radius`."""
    x = arguments.samples(input)
    axes = arguments.parse_axes(axes, x.ndim)
    return separable(x, _gaussian_terms(axes, axes, sigma, 2, mode, kwargs), output, cval, saturate)


def gaussian_gradient_magnitude(
    input: Array,
    sigma: float | Sequence[float],
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    **kwargs: Any,
) -> Array:
    """The length of the gradient, by a Gaussian's first derivatives. `kwargs` are `truncate` and `radius`.

    As in SciPy, it is derived along `axes` but smoothed along all.
    """
    x = arguments.samples(input)
    terms = _gaussian_terms(arguments.parse_axes(axes, x.ndim), range(x.ndim), sigma, 1, mode, kwargs)
    return separable(x, terms, output, cval, saturate, join="length")


def _edges(input: Any, axis: int, smoothing: Sequence[int], output: Any, mode: Any, cval: Any, saturate: bool) -> Array:
    x = arguments.samples(input)
    (axis,), modes = arguments.parse_axes([axis], x.ndim), per_axis(mode, x.ndim, "mode")
    lines = [AxisPass.weighted(other, smoothing, modes[other]) for other in range(x.ndim) if other != axis]
    return separable(x, [[AxisPass.weighted(axis, [-1, 0, 1], modes[axis]), *lines]], output, cval, saturate)


def _gaussian_terms(
    axes: Sequence[int], smoothed: Sequence[int], sigma: Any, order: int, mode: Any, options: dict[str, Any]
) -> list[list[AxisPass]]:
    """As in SciPy, each term has one mode on all axes: that of its own derivative."""
    return [
        gaussian_lines(smoothed, sigma, [order * (other == axis) for other in smoothed], border, **options)
        for axis, border in zip(axes, per_axis(mode, len(axes), "mode"), strict=True)
    ]
