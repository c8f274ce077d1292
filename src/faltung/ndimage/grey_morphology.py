"""Morphology of grey values: erosion is a minimum filter, and dilation a maximum filter by the reflected element."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT64, UINT8
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.filters import PassKind
from faltung.filters.passes import PassKernel
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, FilterError, per_axis, remembered
from faltung.ndimage.extremes import extreme
from faltung.ndimage.footprints import over_footprint, parse_footprint, reflected_origin, warn_of_unused_size


def grey_erosion(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The minimum over a box of `size` or a `footprint`, of the samples less the heights in `structure`, if given.

    >>> grey_erosion([5, 4, 9, 8, 7], 3)
    array([4, 4, 4, 7, 7])
    """
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    return _morphology(x, "minimum", *element).apply(x, output)


def grey_dilation(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The maximum over the reflected box or footprint, of the samples plus the heights in `structure`, if given."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    return _morphology(x, "maximum", *element).apply(x, output)


def grey_opening(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The dilation of the erosion, which removes bright details that are smaller than the element."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    return _in_turn(x, "minimum", "maximum", element, output)


def grey_closing(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The erosion of the dilation, which removes dark details that are smaller than the element."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    return _in_turn(x, "maximum", "minimum", element, output)


def white_tophat(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The input less its opening: the bright details that are smaller than the element."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    x, opened = _with_input(x, "minimum", "maximum", element, output)
    return _difference(x, opened, opened)


def black_tophat(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The closing less the input: the dark details that are smaller than the element."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    x, closed = _with_input(x, "maximum", "minimum", element, output)
    return _difference(closed, x, closed)


def morphological_gradient(
    input: ArrayLike,
    size: int | Sequence[int] | None = None,
    footprint: ArrayLike = None,
    structure: ArrayLike = None,
    output: Any = None,
    mode: str | Sequence[str] = "reflect",
    cval: float = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """The dilation less the erosion. As in SciPy, `output` counts only if it is an array."""
    warn_of_unused_size(size, footprint)
    x, element = arguments.samples(input), (size, footprint, structure, mode, cval, origin, axes)
    output = output if isinstance(output, np.ndarray) else None
    _check_difference(x, output)
    dilated = _morphology(x, "maximum", *element).apply(x, None)
    eroded = _morphology(x, "minimum", *element).apply(x, output)
    return _difference(dilated, eroded, eroded)


def _in_turn(x: ArrayLike, first: PassKind, second: PassKind, element: tuple[Any, ...], output: Any) -> ArrayLike:
    """Run two operations. As in SciPy, a bool between them keeps the whole byte that a structure's heights give it."""
    between = _morphology(x, first, *element).apply(x, UINT8 if x.dtype.kind == "b" else None)
    return _morphology(between, second, *element).apply(between, x.dtype if output is None else output)


def _with_input(
    x: ArrayLike, first: PassKind, second: PassKind, element: tuple[Any, ...], output: Any
) -> tuple[ArrayLike, ArrayLike]:
    """Run two operations for a difference. Return x, copied if `output` overwrites it, and their result."""
    _check_difference(x, output)
    is_shared = isinstance(x, np.ndarray) and isinstance(output, np.ndarray) and np.may_share_memory(x, output)
    x = x.copy() if is_shared else x
    return x, _in_turn(x, first, second, element, output)


def _check_difference(x: ArrayLike, output: Any) -> None:
    """Refuse an `output` that cannot hold its difference from `x`, before anything is written to it."""
    if isinstance(output, (np.ndarray, type, np.dtype, str)):
        dtype = output.dtype if isinstance(output, np.ndarray) else np.dtype(output)
        if not np.can_cast(np.result_type(x.dtype, dtype), dtype, "same_kind"):
            raise DTypeError(f"output has type {dtype}, which cannot hold a difference from an input of {x.dtype}")


def _difference(a: ArrayLike, b: ArrayLike, out: ArrayLike) -> ArrayLike:
    """Subtract into `out`, or lazily into its type. Bools differ where just one is true."""
    subtract = np.not_equal if a.dtype.kind == b.dtype.kind == "b" else np.subtract
    return subtract(a, b, out=out) if isinstance(out, np.ndarray) else subtract(a, b).astype(out.dtype)


@remembered
def _morphology(
    x: ArrayLike,
    kind: PassKind,
    size: Any,
    footprint: Any,
    structure: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> ArrayFilter:
    if size is None and footprint is None and structure is None:
        raise ShapeError("give a size, a footprint or a structure")
    heights = None if structure is None else np.array(structure, FLOAT64)
    if footprint is not None or heights is not None:
        footprint = parse_footprint(np.ones(np.shape(structure)) if footprint is None else footprint)
    if heights is not None and heights.shape != footprint.shape:
        raise FilterError(f"structure has shape {heights.shape} but the footprint has {footprint.shape}")
    if kind == "maximum":
        count = len(arguments.parse_axes(axes, x.ndim))
        origin = reflected_origin(origin, per_axis(size if footprint is None else footprint.shape, count, "the shape"))
        footprint, heights = (None if each is None else np.flip(each) for each in (footprint, heights))
    if heights is None:
        return extreme(x, kind, size, footprint, mode, cval, origin, axes)
    arguments.check_real(x, kind)
    kernel = PassKernel(kind, footprint, heights=heights if kind == "maximum" else -heights)
    return over_footprint(x, kernel if heights.any() else PassKernel(kind, footprint), mode, cval, origin, axes)
