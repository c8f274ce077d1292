"""Filters by a kernel of the caller's."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.filters.correlation import correlate_into, passes_for_type
from faltung.filters.inputs import as_numbers
from faltung.filters.layout import FilterSpec
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, AxisHalo, FilterError, remembered
from faltung.ndimage.omission import omits, without_nan


def correlate(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """Slide `weights`, conjugated if complex, over the `axes` of `input`, by default all.

    `output` is an array to write to or the result's type, by default that of `input`. `mode` says what lies beyond
    the edges: "reflect", "mirror", "nearest", "wrap", or "constant" for `cval`. A positive `origin` moves the window
    toward lower indices. With `saturate` an integer result is rounded and clipped, and does not wrap. With
    `nan_policy="omit"` NaN samples are left out, and the other weights are scaled to the same total.

    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 0, -1]], mode="nearest")
    array([[-1, -2, -1],
           [-1, -2, -1]])
    """
    x = arguments.samples(input)
    return linear_filter(x, weights, False, mode, cval, origin, axes, saturate, nan_policy).apply(x, output)


def convolve(
    input: ArrayLike,
    weights: ArrayLike,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """As `correlate`, with the weights reversed and not conjugated, and `origin` reversed with them.

    >>> convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0, 1, 2, 3, 0])
    """
    x = arguments.samples(input)
    return linear_filter(x, weights, True, mode, cval, origin, axes, saturate, nan_policy).apply(x, output)


def correlate1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """`correlate` along one axis.

    >>> correlate1d([2, 8, 0, 4], [1, 3])
    array([ 8, 26,  8, 12])
    """
    x = arguments.samples(input)
    return linear_filter(x, weights, False, mode, cval, origin, operator.index(axis), saturate, nan_policy).apply(
        x, output
    )


def convolve1d(
    input: ArrayLike,
    weights: ArrayLike,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """`convolve` along one axis.

    >>> convolve1d([2, 8, 0, 4], [1, 3])
    array([14, 24,  4, 16])
    """
    x = arguments.samples(input)
    return linear_filter(x, weights, True, mode, cval, origin, operator.index(axis), saturate, nan_policy).apply(
        x, output
    )


@remembered
def linear_filter(
    x: ArrayLike,
    weights: Any,
    flip: bool,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    saturate: bool,
    nan_policy: str,
) -> ArrayFilter:
    """Plan a convolution if `flip`, and else a correlation."""
    weights = as_numbers(weights, "weights")
    axes = arguments.parse_axes(axes, x.ndim)
    if weights.ndim != len(axes) or not weights.size:
        raise FilterError(f"weights has shape {weights.shape} but needs {len(axes)} axes, none of them empty")
    mode, cval = arguments.parse_mode(mode), arguments.parse_cval(cval, x)
    weights = arguments.spread(weights, axes, x.ndim)
    padding = arguments.footprint_padding(origin, axes, weights.shape)
    if flip:
        weights, padding = (
            weights[(..., *[slice(None, None, -1)] * weights.ndim)],
            tuple(pair[::-1] for pair in padding),
        )
    # A copy, since later calls and lazy results read it.
    weights = np.array(weights.conj() if weights.dtype.kind == "c" and not flip else weights)
    spec = FilterSpec(padding, mode, per_element=True)
    function, passes = partial(_correlate, weights, spec), None
    if omits(nan_policy, x, [weights]):
        function = partial(without_nan, function, float(weights.sum(dtype=float)))
    else:
        passes = passes_for_type(x.dtype, weights, spec._replace(fill=cval, saturate=bool(saturate)))
    reaches = [AxisHalo(*pair, mode) for pair in padding]
    return ArrayFilter(partial(function, cval, bool(saturate)), reaches, weights.dtype.kind == "c", passes)


def _correlate(weights: ArrayLike, spec: FilterSpec, cval: Any, saturate: bool, out: ArrayLike, x: ArrayLike) -> None:
    correlate_into(out, x, weights, spec._replace(fill=cval, saturate=saturate))
