"""`nan_policy="omit"`: a filter of the samples that are there, over the same filter of where they are."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import FLOAT32, FLOAT64, UINT8, is_float
from faltung.core.errors import DTypeError, ShapeError
from faltung.filters.correlation import correlate_into
from faltung.filters.layout import FilterSpec
from faltung.ops.arguments import one_of


def omits(nan_policy: str, x: ArrayLike, weights: Iterable[ArrayLike]) -> bool:
    if one_of(nan_policy, "nan_policy", ("propagate", "omit")) == "propagate":
        return False
    kernels = list(weights)
    if "c" in (x.dtype.kind, *(kernel.dtype.kind for kernel in kernels)):
        raise DTypeError('nan_policy="omit" takes only real samples and weights')
    if not all((kernel >= 0).all() for kernel in kernels):
        raise ShapeError('nan_policy="omit" needs weights that are not negative, to scale them to the same total')
    return True


def without_nan(
    function: Callable[..., None], total: float, cval: Any, saturate: bool, out: ArrayLike, x: ArrayLike
) -> None:
    """Run the filter `function(cval, saturate, out, x)`, whose weights sum to `total`, with NaN samples left out."""
    holes, is_blank = np.isnan(x) if is_float(x.dtype) else np.zeros(x.shape, bool), math.isnan(cval)
    if not (is_blank or holes.any()):
        function(cval, saturate, out, x)
        return
    dtype = FLOAT32 if is_float(out.dtype) and max(out.itemsize, x.itemsize) <= 4 else FLOAT64
    sums, weights = new_array(x.shape, dtype), new_array(x.shape, dtype)
    function(0 if is_blank else cval, False, sums, np.where(holes, x.dtype.type(0), x))
    function(int(not is_blank), False, weights, (~holes).view(UINT8))
    with np.errstate(all="ignore"):
        sums /= weights
    whole = FilterSpec(((0, 0),) * x.ndim, per_element=True, saturate=saturate)
    correlate_into(out, sums, np.full((1,) * x.ndim, total), whole)
