"""One real convolution, in a form whose plan also serves other kernels of about its length."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import is_float
from faltung.filters.large_kernels import correlate_large
from faltung.filters.layout import FilterSpec, Padding, new_filtered, run_filter

# Up to these lengths, a kernel along one axis, and a side of any other, has a plan of its own.
_MOST_EXACT_LINE, _MOST_EXACT_SIDE = 8, 32
# An image from this size on takes longer than its plan.
_LARGE_IMAGE = 1 << 18
# On an input of that size, a line of more taps than this also takes longer to apply than to plan.
_LONG_KERNEL = 1 << 13


class _Lengthening(NamedTuple):
    """The zero taps that round a kernel up to one of four or eight lengths in an octave."""

    shape: tuple[int, ...]
    """The kernel's shape with the zeros."""
    kernel: tuple[slice, ...]
    """Where the kernel itself lies in that."""
    padding: Padding
    """The input's padding, with room for the zeros."""
    axes: tuple[int, ...]

    def padded(self, weights: np.ndarray) -> np.ndarray:
        lengthened = np.zeros(self.shape, weights.dtype)
        lengthened[self.kernel] = weights
        return lengthened

    def kept_windows(self, out: np.ndarray, taps: tuple[int, ...]) -> bool:
        """Whether the zeros have carried no NaN beyond the windows of the kernel, which has the shape `taps`."""
        return self.shape == taps or not is_float(out.dtype) or is_free_of_nan_windows(out, taps)


@lru_cache(256)
def _lengthening(taps: tuple[int, ...], padding: Padding, is_large_input: bool) -> _Lengthening | None:
    """Return how to lengthen a kernel of this shape, or None if it is to have a plan of its own."""
    size, longest = math.prod(taps), max(taps)
    most_exact, bits = (_MOST_EXACT_LINE, 3) if size == longest else (_MOST_EXACT_SIDE, 4)
    axes = tuple(axis for axis, count in enumerate(taps) if count > most_exact)
    if not axes or (is_large_input and size > min(longest, _LONG_KERNEL)):
        return None
    shape, pads = list(taps), list(padding)
    for axis in axes:
        step = max(1 << (taps[axis] - 1).bit_length() - bits, 4)
        spare = -taps[axis] % step
        shape[axis] += spare
        pads[axis] = padding[axis][0], padding[axis][1] + spare
    return _Lengthening(tuple(shape), tuple(map(slice, taps)), tuple(pads), axes)


def is_free_of_nan_windows(out: np.ndarray, taps: Sequence[int]) -> bool:
    """Whether `out` is finite. A sample that is not spoils a box of the kernel's shape, so one slice of each tells."""
    if out.ndim == 1:
        finite = np.isfinite(out[:: taps[0]])
        return np.count_nonzero(finite) == finite.size and math.isfinite(out[-1])
    axis = next((axis for axis, count in enumerate(taps) if count > 1), 0)
    slices = out.swapaxes(0, axis)
    return bool(np.isfinite(slices[:: taps[axis]]).all() and np.isfinite(slices[-1]).all())


def new_convolution(x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> np.ndarray:
    """Correlate an array with a short kernel of the same float type, into a new one."""
    if longer := _lengthening(weights.shape, spec.padding, x.size >= _LARGE_IMAGE):
        out = new_filtered(x, longer.padded(weights), spec._replace(padding=longer.padding), longer.axes)
        if longer.kept_windows(out, weights.shape):
            return out
    return new_filtered(x, weights, spec)


def run_convolution(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Correlate real arrays, with sums in the type of the weights."""
    if spec.fill != spec.fill:  # A NaN equals no other, so only this one finds its plan again.
        spec = spec._replace(fill=math.nan)
    if correlate_large(out, x, weights, spec):
        return
    # An integer result would not show a NaN that the zeros have spread.
    hides_nan = not is_float(out.dtype) and (is_float(x.dtype) or not math.isfinite(spec.fill))
    longer = None if hides_nan or spec.paired else _lengthening(weights.shape, spec.padding, x.size >= _LARGE_IMAGE)
    if longer:
        run_filter(out, x, longer.padded(weights), spec._replace(padding=longer.padding), longer.axes)
        if longer.kept_windows(out, weights.shape):
            return
    run_filter(out, x, weights, spec)
