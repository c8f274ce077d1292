"""One real convolution, in a form whose plan also serves other kernels of about its length."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from faltung.core.dtypes import is_float
from faltung.filters.large_kernels import correlate_large
from faltung.filters.layout import FilterSpec, run_filter

# Up to these lengths, a kernel along one axis, and a side of any other, has a plan of its own.
_MOST_EXACT_LINE, _MOST_EXACT_SIDE = 8, 32
# An image from this size on takes longer than its plan.
_LARGE_IMAGE = 1 << 18
# On an input of that size, a line of more taps than this also takes longer to apply than to plan.
_LONG_KERNEL = 1 << 13


@lru_cache(256)
def spare_taps(taps: tuple[int, ...]) -> dict[int, int]:
    """Return, for each long axis, the zero taps that round a kernel up to one of four or eight lengths in an octave."""
    longest, bits = (_MOST_EXACT_LINE, 3) if math.prod(taps) == max(taps) else (_MOST_EXACT_SIDE, 4)
    steps = {axis: 1 << (count - 1).bit_length() - bits for axis, count in enumerate(taps) if count > longest}
    return {axis: -taps[axis] % max(step, 4) for axis, step in steps.items()}


def is_free_of_nan_windows(out: np.ndarray, taps: Sequence[int]) -> bool:
    """Whether `out` is finite. A sample that is not spoils a box of the kernel's shape, so one slice of each tells."""
    axis = next((axis for axis, count in enumerate(taps) if count > 1), 0)
    slices = out.swapaxes(0, axis)
    return bool(np.isfinite(slices[:: taps[axis]]).all() and np.isfinite(slices[-1]).all())


def _run_lengthened(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> bool:
    """Correlate with zeros added to the kernel, and return whether they have carried no NaN beyond its windows."""
    spare = spare_taps(weights.shape)
    is_heavy = weights.size > min(max(weights.shape), _LONG_KERNEL) and x.size >= _LARGE_IMAGE
    if not spare or spec.paired or is_heavy:
        return False
    if not is_float(out.dtype) and (is_float(x.dtype) or not math.isfinite(spec.fill)):
        return False
    lengthened = np.zeros([count + spare.get(axis, 0) for axis, count in enumerate(weights.shape)], weights.dtype)
    lengthened[tuple(map(slice, weights.shape))] = weights
    padding = tuple((before, after + spare.get(axis, 0)) for axis, (before, after) in enumerate(spec.padding))
    run_filter(out, x, lengthened, spec._replace(padding=padding), list(spare))
    return lengthened.size == weights.size or not is_float(out.dtype) or is_free_of_nan_windows(out, weights.shape)


def run_convolution(out: np.ndarray, x: np.ndarray, weights: np.ndarray, spec: FilterSpec) -> None:
    """Correlate real arrays, with sums in the type of the weights."""
    if spec.fill != spec.fill:  # A NaN equals no other, so only this one finds its plan again.
        spec = spec._replace(fill=math.nan)
    if not (correlate_large(out, x, weights, spec) or _run_lengthened(out, x, weights, spec)):
        run_filter(out, x, weights, spec)
