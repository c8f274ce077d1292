"""The linear filters of `scipy.ndimage`, with its signatures, centring, border names and result types."""

import importlib
import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import Array
from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError
from faltung.ops.filter_layout import Window
from faltung.ops.filters import as_numbers, check_type, correlate_into
from faltung.ops.fronts import is_lazy

__all__ = ["convolve", "convolve1d", "correlate", "correlate1d"]

_PADDING_MODES = {
    "reflect": "symmetric",
    "grid-mirror": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-wrap": "circular",
    "constant": "zeros",
    "grid-constant": "zeros",
}


class FilterError(ShapeError, RuntimeError):
    """Raised where SciPy raises a RuntimeError, so that handlers written for it go on working."""


def correlate(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Slide `weights`, conjugated if complex, over the `axes` of `input`, by default all.

    `output` is an array to write to or the result's type, by default that of `input`. `mode` says what lies beyond
    the edges: "reflect", "mirror", "nearest", "wrap", or "constant" for `cval`. A positive `origin` moves the window
    toward lower indices.

    >>> correlate([[1, 2, 3], [4, 5, 6]], [[1, 0, -1]], mode="nearest")
    array([[-1, -2, -1],
           [-1, -2, -1]])
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flip=False)


def convolve(
    input: Array,
    weights: Array,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int | Sequence[int] = 0,
    *,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """As `correlate`, with the weights reversed and not conjugated, and `origin` reversed with them.

    >>> convolve([0, 0, 1, 0, 0], [1, 2, 3])
    array([0, 1, 2, 3, 0])
    """
    return _filter(input, weights, output, mode, cval, origin, axes, flip=True)


def correlate1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`correlate` along one axis.

    >>> correlate1d([2, 8, 0, 4], [1, 3])
    array([ 8, 26,  8, 12])
    """
    return _filter(input, weights, output, mode, cval, origin, (axis,), flip=False)


def convolve1d(
    input: Array,
    weights: Array,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
) -> Array:
    """`convolve` along one axis.

    >>> convolve1d([2, 8, 0, 4], [1, 3])
    array([14, 24,  4, 16])
    """
    return _filter(input, weights, output, mode, cval, origin, (axis,), flip=True)


def _parse_axes(axes: Any, rank: int) -> list[int]:
    given = range(rank) if axes is None else list(map(operator.index, axes if np.iterable(axes) else [axes]))
    for axis in given:
        if not -rank <= axis < rank:
            raise np.exceptions.AxisError(axis, rank)
    found = [axis % rank for axis in given]
    if len(set(found)) < len(found):
        raise ShapeError(f"axes is {axes!r} but must name each axis at most once")
    return found


def _padding(origin: Any, axes: Sequence[int], taps: Sequence[int], flip: bool) -> tuple[tuple[int, int], ...]:
    origins = list(origin) if np.iterable(origin) else [origin] * len(axes)
    if len(origins) != len(axes):
        raise FilterError(f"origin is {origin!r} but must be one integer, or one for each of {len(axes)} axes")
    padding = [(0, 0)] * len(taps)
    # As in SciPy, a full set of axes is taken in the array's order, whichever order names them.
    for axis, shift in zip(sorted(axes) if len(axes) == len(taps) else axes, origins, strict=True):
        before = taps[axis] // 2 + operator.index(shift)
        after = taps[axis] - 1 - before
        if min(before, after) < 0:
            raise ShapeError(
                f"origin is {shift} on axis {axis}, but with {taps[axis]} weights there it must be from "
                f"{-(taps[axis] // 2)} to {(taps[axis] - 1) // 2}"
            )
        padding[axis] = (after, before) if flip else (before, after)
    return tuple(padding)


def _result_type(output: Any, x: Array, is_complex: bool) -> DType:
    if isinstance(output, np.ndarray):
        if output.shape != x.shape:
            raise FilterError(f"output has shape {output.shape} but must have the input's shape, {x.shape}")
        if not output.flags.writeable:
            raise ShapeError("output is read-only; pass a writable array")
        dtype: DType = output.dtype
    elif output is None or isinstance(output, (type, np.dtype, str)):
        dtype = check_type(x.dtype, "input") if output is None else np.dtype(output)
        if is_complex and dtype.kind != "c" and not isinstance(output, str):
            if output is not None:
                warnings.warn(f"output is {dtype}, which is promoted to hold a complex result", stacklevel=4)
            dtype = np.promote_types(dtype, np.complex64)
    else:
        raise DTypeError(f"output is a {type(output).__name__} but must be a NumPy array or a type")
    check_type(dtype, "output")
    if is_complex and dtype.kind != "c":
        raise FilterError(f"output has type {dtype} but the result is complex; pass a complex one")
    return dtype


def _filter(x: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, flip: bool) -> Array:
    lazy = is_lazy(x)
    x, weights = x if lazy else as_numbers(x, "input"), as_numbers(weights, "weights")
    axes = _parse_axes(axes, x.ndim)
    if weights.ndim != len(axes) or not weights.size:
        raise FilterError(f"weights has shape {weights.shape} but needs {len(axes)} axes, none of them empty")
    if not (isinstance(mode, str) and mode in _PADDING_MODES):
        raise FilterError(f"mode is {mode!r} but must be one of {', '.join(map(repr, _PADDING_MODES))}")
    cval = np.asarray(cval).item()
    if not isinstance(cval, numbers.Complex if x.dtype.kind == "c" else numbers.Real):
        raise ShapeError(f"cval is {cval!r} but must be a number, and real unless the input is complex")
    lengths = iter(weights.shape)
    weights = weights.reshape([next(lengths) if axis in axes else 1 for axis in range(x.ndim)])
    window = Window(_padding(origin, axes, weights.shape, flip), _PADDING_MODES[mode], cval, per_element=True)
    if flip:
        weights = weights[(..., *[slice(None, None, -1)] * weights.ndim)]
    elif weights.dtype.kind == "c":
        weights = np.asarray(weights.conj())
    dtype = _result_type(output, x, "c" in (x.dtype.kind, weights.dtype.kind))
    if lazy:
        front = importlib.import_module("faltung.dask")
        front.check(x, output if isinstance(output, np.ndarray) else None, "an output array")
        return front.correlate(x, weights, window, dtype, like=x)
    result = output if isinstance(output, np.ndarray) else new_array(x.shape, dtype)
    correlate_into(np.asarray(result), x, weights, window)
    return result
