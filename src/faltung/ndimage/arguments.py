"""SciPy's conventions for axes, borders, origins and outputs."""

import importlib
import numbers
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError
from faltung.filters.inputs import as_numbers, check_type
from faltung.filters.passes import PassPlan
from faltung.ops.front_ends import is_lazy

Planned = TypeVar("Planned")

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
_PLAIN_TYPES = {int, float, bool, complex, str, type(None)}
_MOST_REMEMBERED_ITEMS, _MOST_REMEMBERED_FILTERS = 4096, 64


class FilterError(ShapeError, RuntimeError):
    """Raised where SciPy raises a RuntimeError, so that handlers written for it go on working."""


def samples(input: Any) -> ArrayLike:
    return input if type(input) is not np.ndarray and is_lazy(input) else as_numbers(input, "input")


def parse_axes(axes: Any, rank: int) -> list[int]:
    given = range(rank) if axes is None else list(map(operator.index, axes if np.iterable(axes) else [axes]))
    for axis in given:
        if not -rank <= axis < rank:
            raise np.exceptions.AxisError(axis, rank)
    found = [axis % rank for axis in given]
    if len(set(found)) < len(found):
        raise ShapeError(f"axes is {axes!r} but must name each axis at most once")
    return found


def per_axis(value: Any, count: int, name: str) -> list[Any]:
    values = list(value) if np.iterable(value) and not isinstance(value, str) else [value] * count
    if len(values) != count:
        raise FilterError(f"{name} is {value!r} but must be one value, or one for each of {count} axes")
    return values


def parse_mode(mode: Any) -> str:
    if not (isinstance(mode, str) and mode in _PADDING_MODES):
        raise FilterError(f"mode is {mode!r} but must be one of {', '.join(map(repr, _PADDING_MODES))}")
    return _PADDING_MODES[mode]


def check_real(x: ArrayLike, operation: str) -> None:
    if x.dtype.kind == "c":
        raise DTypeError(f"input is complex, and so has no {operation}")


def parse_cval(cval: Any, x: ArrayLike) -> Any:
    cval = np.asarray(cval).item()
    if not isinstance(cval, numbers.Complex if x.dtype.kind == "c" else numbers.Real):
        raise ShapeError(f"cval is {cval!r} but must be a number, and real unless the input is complex")
    return cval


def samples_before(origin: Any, axis: int, taps: int) -> int:
    """Return how many of a window's samples come before the one that it belongs to."""
    before = taps // 2 + operator.index(origin)
    if not 0 <= before < taps:
        raise ShapeError(
            f"origin is {origin} on axis {axis}, but with {taps} weights there it must be from "
            f"{-(taps // 2)} to {(taps - 1) // 2}"
        )
    return before


def footprint_padding(origin: Any, axes: Sequence[int], taps: Sequence[int]) -> tuple[tuple[int, int], ...]:
    padding = [(0, 0)] * len(taps)
    # As in SciPy, a full set of axes is taken in the array's order, whichever order names them.
    for axis, shift in zip(
        sorted(axes) if len(axes) == len(taps) else axes, per_axis(origin, len(axes), "origin"), strict=True
    ):
        before = samples_before(shift, axis, taps[axis])
        padding[axis] = before, taps[axis] - 1 - before
    return tuple(padding)


def spread(kernel: ArrayLike, axes: Sequence[int], rank: int) -> ArrayLike:
    """Give a kernel an axis of length 1 for each that is not among `axes`."""
    lengths = iter(kernel.shape)
    return kernel.reshape([next(lengths) if axis in axes else 1 for axis in range(rank)])


def _result_type(output: Any, x: ArrayLike, is_complex: bool) -> DType:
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
                warnings.warn("promoting specified output dtype to complex", stacklevel=4)
            dtype = np.promote_types(dtype, np.complex64)
    else:
        raise DTypeError(f"output is a {type(output).__name__} but must be a NumPy array or a type")
    check_type(dtype, "output")
    if is_complex and dtype.kind != "c":
        raise FilterError(f"output has type {dtype} but the result is complex; pass a complex one")
    return dtype


class AxisHalo(NamedTuple):
    """The samples that a window has before and after its own along one axis, and the padding mode there."""

    before: int = 0
    after: int = 0
    mode: str = "replicate"


class ArrayFilter(NamedTuple):
    """A filter whose arguments have been checked, for any input of one rank and type."""

    run: Callable[[ArrayLike, ArrayLike], Any]
    """Takes the result and the input, which share no memory."""
    halos: Sequence[AxisHalo]
    is_complex: bool = False
    passes: PassPlan | None = None
    """What `run` comes down to for a result of the input's type, if that is one plan."""

    def apply(self, x: ArrayLike, output: Any) -> ArrayLike:
        """Compute the result now, or for a Dask array chunk by chunk. `output` is an array, a type or None."""
        if output is None and self.passes and type(x) is np.ndarray and x.size:
            self.passes.run(result := new_array(x.shape, x.dtype), x)
            return result
        dtype = _result_type(output, x, self.is_complex or x.dtype.kind == "c")
        if type(x) is not np.ndarray:
            front_end = importlib.import_module("faltung.dask")
            front_end.check(x, output if isinstance(output, np.ndarray) else None, "an output array")
            return front_end.filtered(self.run, x, self.halos, dtype)
        result = output if isinstance(output, np.ndarray) else new_array(x.shape, dtype)
        if x.size:
            self.run(np.asarray(result), x.copy() if result is output and np.may_share_memory(x, output) else x)
        return result


class _NotRemembered(Exception):
    """An argument is too large to be part of a cache's key, or of an unusual kind."""


def _key(value: Any) -> tuple[Any, ...]:
    """Return what tells an argument from every other."""
    if type(value) is np.ndarray and value.size <= _MOST_REMEMBERED_ITEMS and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes()
    if type(value) in (tuple, list) and len(value) <= _MOST_REMEMBERED_ITEMS:
        return tuple, *map(_key, value)
    if type(value) in _PLAIN_TYPES or isinstance(value, np.generic):
        return type(value), value
    raise _NotRemembered


def remembered(plan: Callable[..., Planned]) -> Callable[..., Planned]:
    """Cache `plan(x, *arguments)`, which may use only the rank and the type of `x`, and must copy what it keeps.

    On a small array, checking the arguments would take longer than the filter.
    """
    cache: BoundedCache[Hashable, Planned] = BoundedCache(_MOST_REMEMBERED_FILTERS)

    @wraps(plan)
    def cached(x: ArrayLike, *arguments: Any) -> Planned:
        values, kinds = arguments, tuple(map(type, arguments))
        if not _PLAIN_TYPES.issuperset(kinds):
            try:
                values = tuple([each if type(each) in _PLAIN_TYPES else _key(each) for each in arguments])
            except _NotRemembered:
                return plan(x, *arguments)
        key = x.ndim, x.dtype, values, kinds
        return cache.get(key) or cache.remember(key, plan(x, *arguments), 1)

    return cached
