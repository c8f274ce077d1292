"""The mean over a box, which costs the same at any size, and the passes of any filter over a box."""

import operator
from collections.abc import Sequence
from typing import Any

from faltung.core.allocation import check_fits
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT64
from faltung.core.filters import PassKind
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, FilterError, per_axis, remembered
from faltung.ndimage.separable import AxisPass, separable


def uniform_filter(
    input: ArrayLike,
    size: int | Sequence[int] = 3,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """The mean of a box of `size`. Each is summed from its own samples, so nothing drifts, and no NaN spreads.

    >>> uniform_filter([3.0, float("nan"), 6.0, 0.0], 3, nan_policy="omit")
    array([3. , 4.5, 3. , 2. ])
    """
    x = arguments.samples(input)
    return _mean(x, size, mode, cval, origin, axes, saturate, nan_policy).apply(x, output)


def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    saturate: bool = False,
    nan_policy: str = "propagate",
) -> ArrayLike:
    """`uniform_filter` along one axis."""
    x = arguments.samples(input)
    return _mean(x, positive_size(size), mode, cval, origin, operator.index(axis), saturate, nan_policy).apply(
        x, output
    )


@remembered
def _mean(x: ArrayLike, size: Any, mode: Any, cval: Any, origin: Any, axes: Any, *options: Any) -> ArrayFilter:
    return separable(x, [box_passes("add", x, size, mode, origin, axes)], cval, *options)


def positive_size(size: Any) -> int:
    if size < 1:
        raise FilterError(f"size is {size!r} but must be at least 1")
    return size


def box_passes(kind: PassKind, x: ArrayLike, size: Any, mode: Any, origin: Any, axes: Any) -> list[AxisPass]:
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
