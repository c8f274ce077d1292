"""The median and the other order statistics of a box or a footprint."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.errors import ShapeError
from faltung.filters.passes import PassKernel
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, FilterError, per_axis, remembered
from faltung.ndimage.extremes import extreme
from faltung.ndimage.footprints import over_footprint, warn_of_unused_size

# A block with its halo is sorted with 32-bit indices, and has up to this many samples.
_MOST_SORTED = 1 << 28


def median_filter(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The median of a box of `size`, or of the true elements of `footprint`; of an even number, the upper middle one.

    NaN sorts last, as in `numpy.sort`. The other arguments are those of `correlate`.

    >>> median_filter([1, 9, 2, 3, 0], 3)
    array([1, 2, 3, 2, 0])
    """
    x = arguments.samples(input)
    warn_of_unused_size(size, footprint)
    return _order_statistic(x, "percentile", 50, size, footprint, mode, cval, origin, axes).apply(x, output)


def rank_filter(
    input: ArrayLike,
    rank: int,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The sample at index `rank` of each sorted window. The other arguments are those of `median_filter`.

    The first and the last rank are `minimum_filter` and `maximum_filter`.
    """
    x, rank = arguments.samples(input), operator.index(rank)
    warn_of_unused_size(size, footprint)
    return _order_statistic(x, "rank", rank, size, footprint, mode, cval, origin, axes).apply(x, output)


def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """`rank_filter` with the rank as a percentage of the window's samples. A negative one counts from 100."""
    x = arguments.samples(input)
    warn_of_unused_size(size, footprint)
    return _order_statistic(x, "percentile", percentile, size, footprint, mode, cval, origin, axes).apply(x, output)


def _rank_among(count: int, unit: Literal["rank", "percentile"], which: Any) -> int:
    if unit == "rank":
        if not -count <= which < count:
            raise FilterError(f"rank is {which}, but the footprint has {count} elements")
        return int(which % count)
    if not -100 <= which <= 100:
        raise FilterError(f"percentile is {which!r} but must be from -100 to 100")
    if not count:
        raise FilterError("the footprint has no true element")
    return min(int(float(count) * (which + 100.0 if which < 0 else which) / 100.0), count - 1)


def _check_size(shape: Sequence[int]) -> None:
    if min(shape, default=1) < 0 or math.prod(2 * taps - 1 for taps in shape) > _MOST_SORTED:
        raise ShapeError(f"the window has shape {tuple(shape)}, which is negative or too large to sort")


@remembered
def _order_statistic(
    x: ArrayLike, unit: Any, which: Any, size: Any, footprint: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> ArrayFilter:
    arguments.check_real(x, unit)
    axes = arguments.parse_axes(axes, x.ndim)
    if footprint is None and size is None:
        raise FilterError("give a size or a footprint")
    shape = list(map(operator.index, per_axis(size, len(axes), "size"))) if footprint is None else np.shape(footprint)
    _check_size(shape)
    footprint = np.ones(shape, bool) if footprint is None else np.array(footprint, bool)
    if footprint.ndim != len(axes):
        raise FilterError(f"footprint has shape {footprint.shape} but needs {len(axes)} axes")
    rank = _rank_among(count := int(footprint.sum()), unit, which)
    if 0 < rank < count - 1:
        return over_footprint(x, PassKernel("rank", footprint, rank=rank), mode, cval, origin, axes)
    # Unlike the extremes, a rank takes the axes of even a full footprint in the array's order.
    footprint = arguments.spread(footprint, axes, x.ndim)
    padding = arguments.footprint_padding(origin, axes, footprint.shape)
    origins = [before - taps // 2 for (before, _), taps in zip(padding, footprint.shape, strict=True)]
    if not isinstance(mode, str):
        modes = dict(zip(axes, per_axis(mode, len(axes), "mode"), strict=True))
        mode = [modes.get(axis, "constant") for axis in range(x.ndim)]
    return extreme(x, "maximum" if rank else "minimum", None, footprint, mode, cval, origins, None)
