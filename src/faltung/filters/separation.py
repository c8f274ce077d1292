"""Noticing that a kernel is an outer product."""

import math
from functools import reduce

import numpy as np

from faltung.core.dtypes import FLOAT64, INT64
from faltung.filters.passes import are_whole

# Another pass costs about as much as this many taps.
_PASS_TAPS = 6


def factors(weights: np.ndarray, tolerance: float) -> list[np.ndarray]:
    """Split a kernel into one for each axis, if that is cheaper and their product is within `tolerance` of it.

    Whole weights have whole factors. Else the result is `[weights]`.
    """
    axes = [axis for axis, taps in enumerate(weights.shape) if taps > 1]
    if (
        len(axes) < 2
        or np.count_nonzero(weights) <= sum(weights.shape[axis] + _PASS_TAPS for axis in axes) - _PASS_TAPS
    ):
        return [weights]
    wide = weights.astype(FLOAT64)
    peak = np.unravel_index(np.argmax(np.abs(wide)), wide.shape)
    if not 1e-30 < abs(wide[peak]) < 2**53:
        return [weights]
    lines = [wide[tuple(slice(None) if n == axis else slice(at, at + 1) for n, at in enumerate(peak))] for axis in axes]
    is_whole = are_whole(wide)
    # All but one sum to 1 in magnitude, so that nothing overflows between passes that would not in the result.
    units = [np.gcd.reduce(line.astype(INT64), None) if is_whole else np.abs(line).sum() for line in lines[:-1]]
    found = [line / unit for line, unit in zip(lines, units, strict=False)]
    found.append(lines[-1] / math.prod(wide[peak] / unit for unit in units))
    error = np.abs(reduce(np.multiply, found) - wide)
    return found if (error <= (0 if is_whole else tolerance) * np.abs(wide)).all() else [weights]
