"""Median filters with zeros beyond the edges."""

import warnings
from collections.abc import Sequence

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.errors import ShapeError
from faltung.ndimage import median_filter
from faltung.signal.convolution import samples


def medfilt(volume: ArrayLike, kernel_size: int | Sequence[int] | None = None) -> ArrayLike:
    """The median of a box of odd `kernel_size`, by default 3 along each axis. NaN sorts last.

    >>> medfilt([4, 9, 2, 3, 8])
    array([4, 4, 3, 3, 3])
    """
    x = samples(volume, "volume")
    x = x if x.ndim else x[None]
    sizes = _checked_sizes(x, kernel_size)
    if any(taps > length for taps, length in zip(sizes, x.shape, strict=True)):
        warnings.warn("kernel_size exceeds volume extent: the volume will be zero-padded.", stacklevel=2)
    return median_filter(x, sizes, mode="constant")


def medfilt2d(input: ArrayLike, kernel_size: int | Sequence[int] | None = 3) -> ArrayLike:
    """`medfilt` of a matrix."""
    x = samples(input, "input")
    if x.dtype.char not in "Bfd":
        return medfilt(x, kernel_size)
    if x.ndim != 2:
        raise ShapeError(f"input has shape {x.shape} but must be a matrix")
    if type(kernel_size) is int and kernel_size > 0 and kernel_size % 2:
        return median_filter(x, kernel_size, mode="constant")
    return median_filter(x, _checked_sizes(x, kernel_size), mode="constant")


def _checked_sizes(x: ArrayLike, kernel_size: int | Sequence[int] | None) -> tuple[int, ...]:
    if x.dtype.kind not in "iu" and x.dtype.char not in "fd":
        raise ShapeError(f"dtype={x.dtype} is not supported by medfilt; use an integer type, float32 or float64")
    given = np.asarray(3 if kernel_size is None else kernel_size).tolist()
    sizes = given if isinstance(given, list) else [given] * x.ndim
    if len(sizes) != x.ndim or any(taps % 2 != 1 or taps < 0 for taps in sizes):
        raise ShapeError(f"kernel_size is {kernel_size!r} but must be one odd length, or one for each of {x.ndim} axes")
    return tuple(map(int, sizes))
