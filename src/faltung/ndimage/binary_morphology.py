"""Morphology of masks, by minimum and maximum filters of bytes."""

import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import BOOL, UINT8
from faltung.core.errors import DTypeError
from faltung.core.filters import PassKind
from faltung.cpu.filters.propagation import reached
from faltung.filters.inputs import as_numbers
from faltung.ndimage import arguments
from faltung.ndimage.arguments import ArrayFilter, AxisHalo, FilterError, remembered
from faltung.ndimage.extremes import extreme
from faltung.ndimage.footprints import reflected_origin
from faltung.ops.front_ends import is_lazy

# Visiting one neighbour of a changed element costs about as much as filtering this many elements.
_VISIT_COST = 16
# Counting what has changed costs as much as an iteration, so only every so many are checked.
_CHECK_EVERY = 8


def binary_erosion(
    input: ArrayLike,
    structure: ArrayLike = None,
    iterations: int = 1,
    mask: ArrayLike = None,
    output: Any = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """Keep the nonzero elements around which `structure`, by default a cross, meets only nonzero ones.

    It is repeated `iterations` times, or if that is below 1, until nothing changes. Only elements where `mask` is true
    may change. `border_value` lies beyond the edges. `brute_force` has no effect on the result, and is ignored.

    >>> binary_erosion([0, 1, 1, 1, 1])
    array([False, False,  True,  True, False])
    """
    return _repeated("minimum", input, output, structure, iterations, mask, border_value, origin, axes)


def binary_dilation(
    input: ArrayLike,
    structure: ArrayLike = None,
    iterations: int = 1,
    mask: ArrayLike = None,
    output: Any = None,
    border_value: int = 0,
    origin: int | Sequence[int] = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """Set the elements that `structure` covers around any nonzero one. The arguments are those of `binary_erosion`."""
    return _repeated("maximum", input, output, structure, iterations, mask, border_value, origin, axes)


def binary_opening(
    input: ArrayLike,
    structure: ArrayLike = None,
    iterations: int = 1,
    output: Any = None,
    origin: int | Sequence[int] = 0,
    mask: ArrayLike = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """`binary_dilation` of the `binary_erosion`, which removes the objects that `structure` does not fit into."""
    options = structure, iterations, mask, border_value, origin, axes
    return _repeated("maximum", _repeated("minimum", input, None, *options), output, *options)


def binary_closing(
    input: ArrayLike,
    structure: ArrayLike = None,
    iterations: int = 1,
    output: Any = None,
    origin: int | Sequence[int] = 0,
    mask: ArrayLike = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: int | Sequence[int] | None = None,
) -> ArrayLike:
    """`binary_erosion` of the `binary_dilation`, which fills the holes that `structure` does not fit into."""
    options = structure, iterations, mask, border_value, origin, axes
    return _repeated("minimum", _repeated("maximum", input, None, *options), output, *options)


def _truths(array: Any, name: str) -> ArrayLike:
    array = array if is_lazy(array) else as_numbers(array, name)
    if array.dtype.kind == "c":
        raise DTypeError(f"{name} is complex; pass {name} != 0")
    return array.astype(BOOL, copy=False)


def _repeated(
    kind: PassKind,
    input: Any,
    output: Any,
    structure: Any,
    iterations: Any,
    mask: Any,
    border_value: Any,
    origin: Any,
    axes: Any,
) -> ArrayLike:
    x, count = _truths(input, "input"), operator.index(iterations)
    output = output if isinstance(output, np.ndarray) else None
    if output is not None and output.dtype.kind == "c":
        raise DTypeError("output is complex, but must have a real type")
    step = _plan_step(x, kind, structure, bool(operator.index(border_value)), origin, axes)
    if mask is not None and (mask := _truths(mask, "mask")).shape != x.shape:
        raise FilterError(f"mask has shape {mask.shape} but must have the input's shape, {x.shape}")
    if count == 1 and mask is None:
        return step.once.apply(x, output)
    if not (is_lazy(x) or is_lazy(mask)):
        return ArrayFilter(partial(_iterate, step, count, mask), step.once.halos).apply(x, output)
    # A change travels one halo in each iteration. The mask goes to the chunks as a second bit of the input.
    distance = count if count > 0 else x.size
    halos = [
        AxisHalo(min(halo.before * distance, size), min(halo.after * distance, size))
        for halo, size in zip(step.once.halos, x.shape, strict=True)
    ]
    both = x.astype(UINT8) | (2 if mask is None else mask.astype(UINT8) << 1)
    return ArrayFilter(partial(_iterate_chunk, step, count), halos).apply(both, BOOL if output is None else output)


class _BinaryStep(NamedTuple):
    """One iteration without a mask."""

    once: ArrayFilter
    spreading: bool
    """The value that spreads: true in a dilation, false in an erosion."""
    moves: ArrayLike | None
    """From a changed element to each that it changes next. None if a change can be undone, for lack of a centre."""


@remembered
def _plan_step(x: ArrayLike, kind: PassKind, structure: Any, border: bool, origin: Any, axes: Any) -> _BinaryStep:
    axes, dilates = arguments.parse_axes(axes, x.ndim), kind == "maximum"
    structure = np.abs(np.indices([3] * len(axes)) - 1).sum(0) <= 1 if structure is None else structure
    structure = np.array(structure, bool)
    if structure.ndim != len(axes) or not structure.size:
        raise FilterError(f"structure has shape {structure.shape} but needs {len(axes)} axes, none of them empty")
    if dilates:
        structure, origin = np.asarray(np.flip(structure)), reflected_origin(origin, structure.shape)
    structure = arguments.spread(structure, axes, x.ndim)
    centre = tuple(before for before, _ in arguments.footprint_padding(origin, axes, structure.shape))
    if not structure.any():
        return _BinaryStep(ArrayFilter(partial(_fill, not dilates), [AxisHalo()] * x.ndim), dilates, None)
    origins = [before - taps // 2 for before, taps in zip(centre, structure.shape, strict=True)]
    once = extreme(x, kind, None, structure, "constant", border, origins, None)
    return _BinaryStep(once, dilates, centre - np.argwhere(structure) if structure[centre] else None)


def _fill(value: bool, out: ArrayLike, x: ArrayLike) -> None:
    out[...] = value


def _iterate_chunk(step: _BinaryStep, count: int, out: ArrayLike, both: ArrayLike) -> None:
    _iterate(step, count, both > 1, out, (both & 1).view(BOOL))


def _iterate(step: _BinaryStep, count: int, mask: ArrayLike | None, out: ArrayLike, x: ArrayLike) -> None:
    buffers = [new_array(x.shape, BOOL) for _ in range(2)]
    for done in range(1, count + 1) if count > 0 else itertools.count(1):
        previous, x = x, buffers[done % 2]
        step.once.run(x, previous)
        if mask is not None:
            x ^= previous
            x &= mask
            x ^= previous
        left = min(count - done, x.size) if count > 0 else x.size
        if done % _CHECK_EVERY != 1 or 0 < count < done + _CHECK_EVERY:
            continue
        changes = np.count_nonzero(frontier := x != previous)
        if not changes:
            break
        if step.moves is not None and changes * len(step.moves) * _VISIT_COST < x.size:
            passable = ~x if step.spreading else x
            x ^= reached(frontier, passable if mask is None else passable & mask, step.moves, left)
            break
    out[...] = x
