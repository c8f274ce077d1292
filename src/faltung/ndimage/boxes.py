"""The mean, the maximum and the minimum over a box. They cost the same at any size."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits, new_array
from faltung.core.arrays import Array
from faltung.core.dtypes import FLOAT64, UINT8
from faltung.core.errors import DTypeError, ShapeError
from faltung.filters.passes import FilterBorder, PassKernel, run_pass
from faltung.ndimage import arguments
from faltung.ndimage.arguments import AxisHalo, FilterError, per_axis
from faltung.ndimage.separable import AxisPass, separable


def uniform_filter(
    input: Array,
    size: int | Sequence[int] = 3,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> Array:
    """The mean of a box of `size`. Each is summed from its own samples, so nothing drifts, and no NaN spreads.

    >>> uniform_filter([3.0, np.nan, 6.0, 0.0], 3, nan_policy="omit")
    array([3. , 4.5, 3. , 2. ])
    """
    x = arguments.samples(input)
    return separable(x, [_boxes("add", x, size, mode, origin, axes)], output, cval, saturate, nan_policy)


def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> Array:
    """`uniform_filter` along one axis."""
    return uniform_filter(
        input, [_positive(size)], output, [mode], cval, [origin], axes=[axis], saturate=saturate, nan_policy=nan_policy
    )


def maximum_filter(
    input: Array,
    size: int | Sequence[int] | None = None,
    footprint: Array = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """The maximum over a box of `size`, or over the true elements of `footprint`. NaN wins over every number.

    >>> maximum_filter([1, 5, 2, 0, 3], 3)
    array([5, 5, 5, 3, 3])
    """
    return _extreme("maximum", input, size, footprint, output, mode, cval, origin, axes)


def maximum_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """`maximum_filter` along one axis."""
    return _extreme("maximum", input, [_positive(size)], None, output, [mode], cval, [origin], [axis])


def minimum_filter(
    input: Array,
    size: int | Sequence[int] | None = None,
    footprint: Array = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """As `maximum_filter`."""
    return _extreme("minimum", input, size, footprint, output, mode, cval, origin, axes)


def minimum_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """`minimum_filter` along one axis."""
    return _extreme("minimum", input, [_positive(size)], None, output, [mode], cval, [origin], [axis])


def _positive(size: Any) -> int:
    if size < 1:
        raise FilterError(f"size is {size!r} but must be at least 1")
    return size


def _boxes(kind: Any, x: Array, size: Any, mode: Any, origin: Any, axes: Any) -> list[AxisPass]:
    axes = arguments.parse_axes(axes, x.ndim)
    options = (
        per_axis(value, len(axes), name) for name, value in {"size": size, "mode": mode, "origin": origin}.items()
    )
    lines = []
    for axis, taps, border, shift in zip(axes, *options, strict=True):
        if taps > 1:
            check_fits("a window", [int(taps), 512], FLOAT64)
            before = arguments.samples_before(shift, axis, int(taps))
            lines.append(AxisPass(axis, kind, int(taps), before, arguments.parse_mode(border)))
    return lines


def _extreme(
    kind: Any, input: Any, size: Any, footprint: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Array:
    x = arguments.samples(input)
    if x.dtype.kind == "c":
        raise DTypeError(f"input is complex, and so has no {kind}")
    if footprint is None and size is None:
        raise FilterError("give a size or a footprint")
    if footprint is not None:
        if size is not None:
            warnings.warn("size is ignored, since there is a footprint", stacklevel=3)
        if not (footprint := np.array(footprint, bool)).any():
            raise ShapeError("footprint has no true element")
        size = footprint.shape
    if footprint is None or footprint.all():
        return separable(x, [_boxes(kind, x, size, mode, origin, axes)], output, cval)
    axes, mode = arguments.parse_axes(axes, x.ndim), arguments.parse_mode(mode)
    if footprint.ndim != len(axes):
        raise FilterError(f"footprint has shape {footprint.shape} but needs {len(axes)} axes")
    footprint = arguments.spread(footprint, axes, x.ndim)
    padding = arguments.footprint_padding(origin, axes, footprint.shape)
    border = FilterBorder(tuple(before for before, _ in padding), (mode,) * x.ndim, arguments.parse_cval(cval, x))
    return arguments.apply(
        partial(_over_footprint, PassKernel(kind, footprint), border),
        x,
        output,
        [AxisHalo(*pair, mode) for pair in padding],
    )


def _over_footprint(kernel: PassKernel, border: FilterBorder, out: Array, x: Array) -> None:
    target = new_array(out.shape, UINT8) if out.dtype.kind == "b" else out.real
    run_pass(target, x.view(UINT8) if x.dtype.kind == "b" else x, kernel, border)
    if out.dtype.kind in "bc":
        out[...] = target
