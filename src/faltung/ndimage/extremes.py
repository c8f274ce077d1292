"""The maximum and the minimum over a box or a footprint."""

import operator
from collections.abc import Sequence
from typing import Any

from faltung.core.arrays import ArrayLike
from faltung.core.filters import PassKind
from faltung.filters.passes import PassKernel
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, FilterError, remembered
from faltung.ndimage.boxes import box_passes, positive_size
from faltung.ndimage.footprints import over_footprint, parse_footprint, warn_of_unused_size
from faltung.ndimage.separable import separable


def maximum_filter(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The maximum over a box of `size`, or over the true elements of `footprint`. NaN wins over every number.

    >>> maximum_filter([1, 5, 2, 0, 3], 3)
    array([5, 5, 5, 3, 3])
    """
    x = arguments.samples(input)
    warn_of_unused_size(size, footprint)
    return extreme(x, "maximum", size, footprint, mode, cval, origin, axes).apply(x, output)


def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> ArrayLike:
    """`maximum_filter` along one axis."""
    x = arguments.samples(input)
    return extreme(x, "maximum", positive_size(size), None, mode, cval, origin, operator.index(axis)).apply(x, output)


def minimum_filter(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The minimum over a box or a footprint. The arguments are those of `maximum_filter`."""
    x = arguments.samples(input)
    warn_of_unused_size(size, footprint)
    return extreme(x, "minimum", size, footprint, mode, cval, origin, axes).apply(x, output)


def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> ArrayLike:
    """`minimum_filter` along one axis."""
    x = arguments.samples(input)
    return extreme(x, "minimum", positive_size(size), None, mode, cval, origin, operator.index(axis)).apply(x, output)


@remembered
def extreme(
    x: ArrayLike, kind: PassKind, size: Any, footprint: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> ArrayFilter:
    arguments.check_real(x, kind)
    if footprint is not None:
        footprint = parse_footprint(footprint)
        if not footprint.all():
            return over_footprint(x, PassKernel(kind, footprint), mode, cval, origin, axes)
        size = footprint.shape
    if size is None:
        raise FilterError("give a size or a footprint")
    return separable(x, [box_passes(kind, x, size, mode, origin, axes)], cval)
