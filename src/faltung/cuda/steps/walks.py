"""Which sources each result reads: one description for windows and for their adjoints.

Along an axis, tap t of result i reads the source `(i * stride + t * dilation + origin) / phases`, if that is whole.
A window has one phase. Its adjoint has a phase for each step of the window's stride, and in each phase every
`tap_step`-th tap is whole, so no inserted zero is ever multiplied.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.geometry import Axis
from faltung.cuda.language import Fixed, ceil_div, index_type, jit
from faltung.cuda.steps.views import unravel


class Walk(NamedTuple):
    sources: int
    origin: int
    taps: Fixed[int]
    stride: Fixed[int]
    dilation: Fixed[int]
    phases: Fixed[int]
    tap_step: Fixed[int]
    inverse: Fixed[int]
    """Of the adjoint's reduced dilation, modulo `tap_step`."""
    mode: Fixed[str]
    index_type: Fixed[DType]

    @staticmethod
    def window(axis: Axis, mode: str = "zeros") -> "Walk":
        mode = mode if axis.is_padded else "valid"
        return Walk(axis.size, -axis.before, axis.taps, axis.stride, axis.dilation, 1, 1, 0, mode, _reach(axis))

    @staticmethod
    def adjoint(axis: Axis) -> "Walk":
        common = math.gcd(axis.stride, axis.dilation)
        step = axis.stride // common
        inverse = pow(axis.dilation // common, -1, step)
        return Walk(
            axis.count, axis.before, axis.taps, 1, -axis.dilation, axis.stride, step, inverse, "zeros", _reach(axis)
        )


def _reach(axis: Axis) -> DType:
    return index_type(
        axis.size + abs(axis.before) + (axis.count + axis.stride + axis.dilation) * axis.stride + axis.extent
    )


def phases_of(walks: Sequence[Walk], sizes: Sequence[int]) -> tuple[int, ...]:
    """The phases that hold a result. Where there are fewer results than phases, each has its own."""
    return tuple(min(walk.phases, size) for walk, size in zip(walks, sizes, strict=True))


def most_taps(walks: Sequence[Walk]) -> int:
    """Of any one phase."""
    return math.prod(ceil_div(walk.taps, walk.tap_step) for walk in walks)


class Taps(NamedTuple):
    """The taps of one phase, and for each axis the first of them and the source that it reads."""

    total: tl.tensor
    counts: tl.tuple
    firsts: tl.tuple
    starts: tl.tuple


@jit
def _modulo(value: tl.tensor, period: tl.tensor) -> tl.tensor:
    return (value % period + period) % period


@jit
def _phase_taps(walk: Walk, place: tl.tensor, phase: tl.tensor) -> tl.tuple:
    shift = tl.cast(walk.origin, walk.index_type)
    count, first = tl.cast(walk.taps, walk.index_type), tl.cast(0, walk.index_type)
    if walk.phases > 1:
        common = walk.phases // walk.tap_step
        residue = _modulo(shift + phase, walk.phases)
        first = residue // common * walk.inverse % walk.tap_step
        count = tl.where(residue % common == 0, (count - first + walk.tap_step - 1) // walk.tap_step, 0)
        shift = (shift + phase + first * walk.dilation) // walk.phases
    return count, first, place * tl.cast(walk.stride, walk.index_type) + shift


@jit
def taps_of(walks: tl.tuple, places: tl.tuple, phases: tl.tuple) -> Taps:
    total = 1
    counts, firsts, starts = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
    for axis in tl.static_range(len(places)):
        count, first, start = _phase_taps(walks[axis], places[axis], phases[axis])
        total = total * count
        # A pipelined loop divides by the counts before it knows whether it runs, so none may be 0.
        counts, firsts, starts = counts + (tl.maximum(count, 1),), firsts + (first,), starts + (start,)
    return Taps(total, counts, firsts, starts)


@jit
def resolve(position: tl.tensor, size: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    """The sample that a position shows under a padding mode, at any distance from the samples."""
    if mode == "replicate":
        position = tl.minimum(tl.maximum(position, 0), size - 1)
    elif mode == "circular":
        position = _modulo(position, size)
    elif mode == "symmetric":
        position = _modulo(position, 2 * tl.cast(size, position.dtype))
        position = tl.minimum(position, size - 1 - position + size)
    elif mode == "reflect":
        period = tl.maximum(2 * tl.cast(size, position.dtype) - 2, 1)
        position = _modulo(position, period)
        position = tl.minimum(position, period - position)
    return position


@jit
def _source(walk: Walk, position: tl.tensor, real: tl.tensor) -> tl.tuple:
    if walk.mode == "zeros":
        real = real & (position >= 0) & (position < walk.sources)
    return resolve(position, walk.sources, walk.mode), real


@jit
def tap_of(walks: tl.tuple, taps: Taps, number: tl.tensor) -> tl.tuple:
    """The indices in the kernel of a phase's tap by `number`."""
    _, steps = unravel(number, taps.counts)
    indices = ()  # type: tl.tuple
    for axis in tl.static_range(len(steps)):
        indices = indices + (taps.firsts[axis] + steps[axis] * walks[axis].tap_step,)
    return indices


@jit
def follow(walks: tl.tuple, taps: Taps, number: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The indices of the source that a phase's tap by `number` reads, and whether that is a live sample."""
    _, steps = unravel(number, taps.counts)
    sources = ()  # type: tl.tuple
    for axis in tl.static_range(len(steps)):
        hop = walks[axis].dilation * walks[axis].tap_step // walks[axis].phases
        source, live = _source(walks[axis], taps.starts[axis] + steps[axis] * hop, live)
        sources = sources + (source,)
    return sources, live
