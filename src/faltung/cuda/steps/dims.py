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


class CudaDim(NamedTuple):
    """One spatial dimension of a correlation, or of its adjoint."""

    sources: int
    origin: int
    """If the mode is "adaptive": the number of results, whose windows share out the sources."""
    taps: Fixed[int]
    stride: Fixed[int]
    dilation: Fixed[int]
    phases: Fixed[int]
    tap_step: Fixed[int]
    inverse: Fixed[int]
    """The inverse of the adjoint's reduced dilation, modulo `tap_step`."""
    mode: Fixed[str]
    index_type: Fixed[DType]

    @staticmethod
    def window(axis: Axis, mode: str = "zeros") -> "CudaDim":
        is_near = max(axis.before, axis.after) < axis.size and mode in ("reflect", "symmetric", "circular")
        mode = "valid" if not axis.is_padded else f"{mode} once" if is_near else mode
        return CudaDim(axis.size, -axis.before, axis.taps, axis.stride, axis.dilation, 1, 1, 0, mode, _reach(axis))

    @staticmethod
    def identity(size: int) -> "CudaDim":
        """Each result reads the source of its own index, so that aligned results have aligned sources."""
        return CudaDim(size, 0, 1, 1, 1, 1, 1, 0, "identity", index_type(size))

    @staticmethod
    def adjoint(axis: Axis) -> "CudaDim":
        common = math.gcd(axis.stride, axis.dilation)
        step = axis.stride // common
        inverse = pow(axis.dilation // common, -1, step)
        return CudaDim(
            axis.count, axis.before, axis.taps, 1, -axis.dilation, axis.stride, step, inverse, "zeros", _reach(axis)
        )

    @staticmethod
    def adaptive(sources: int, results: int) -> "CudaDim":
        """The windows of adaptive pooling. Exchanging the two sizes gives their adjoint."""
        longest = sources // results if sources % results == 0 else min(ceil_div(sources, results) + 1, sources)
        return CudaDim(sources, results, longest, 1, 1, 1, 1, 0, "adaptive", index_type((sources + 1) * (results + 1)))

    @property
    def most_taps(self) -> int:
        """The most taps that one phase has."""
        return ceil_div(self.taps, self.tap_step)

    @property
    def hop(self) -> int:
        """How far apart the sources of a phase's neighbouring taps are."""
        return self.dilation * self.tap_step // self.phases


def _reach(axis: Axis) -> DType:
    return index_type(
        axis.size + abs(axis.before) + (axis.count + axis.stride + axis.dilation) * axis.stride + axis.extent
    )


def phases_of(dims: Sequence[CudaDim], sizes: Sequence[int]) -> tuple[int, ...]:
    """The phases that hold a result. Where there are fewer results than phases, each has its own."""
    return tuple(min(dim.phases, size) for dim, size in zip(dims, sizes, strict=True))


def most_taps(dims: Sequence[CudaDim]) -> int:
    return math.prod(dim.most_taps for dim in dims)


class PhaseTaps(NamedTuple):
    """The taps of one phase, and for each axis the first of them and the source that it reads."""

    total: tl.tensor
    counts: tl.tuple
    firsts: tl.tuple
    starts: tl.tuple
    stops: tl.tuple
    """For each axis, the end of the sources that may be read."""


@jit
def _modulo(value: tl.tensor, period: tl.tensor) -> tl.tensor:
    return (value % period + period) % period


@jit
def _phase_taps(dim: CudaDim, place: tl.tensor, phase: tl.tensor) -> tl.tuple:
    shift = tl.cast(dim.origin, dim.index_type)
    count, first = tl.cast(dim.taps, dim.index_type), tl.cast(0, dim.index_type)
    if dim.phases > 1:
        common = dim.phases // dim.tap_step
        residue = _modulo(shift + phase, dim.phases)
        first = residue // common * dim.inverse % dim.tap_step
        count = tl.where(residue % common == 0, (count - first + dim.tap_step - 1) // dim.tap_step, 0)
        shift = (shift + phase + first * dim.dilation) // dim.phases
    if dim.mode == "adaptive":
        whole = place.to(dim.index_type) * dim.sources
        start, stop = whole // dim.origin, tl.minimum(tl.cdiv(whole + dim.sources, dim.origin), dim.sources)
    elif dim.mode == "identity":
        start, stop = place, dim.sources
    else:
        start, stop = place * tl.cast(dim.stride, dim.index_type) + shift, dim.sources
    return count, first, start, stop


@jit
def taps_of(dims: tl.tuple, places: tl.tuple, phases: tl.tuple) -> PhaseTaps:
    total = 1
    counts, firsts, starts, stops = (), (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple, tl.tuple
    for axis in tl.static_range(len(places)):
        count, first, start, stop = _phase_taps(dims[axis], places[axis], phases[axis])
        total = total * count
        counts, firsts, starts, stops = counts + (count,), firsts + (first,), starts + (start,), stops + (stop,)
    return PhaseTaps(total, counts, firsts, starts, stops)


@jit
def resolve(position: tl.tensor, size: tl.tensor, mode: tl.constexpr) -> tl.tensor:
    """The sample that a position shows under a padding mode, at any distance from the samples.

    A mode "once" takes no division. It is right within one length of the samples, and gives some sample beyond that.
    """
    if mode == "reflect once":
        position = size - 1 - tl.abs(size - 1 - tl.abs(position))
    elif mode == "symmetric once":
        position = tl.where(position < 0, -1 - position, tl.minimum(position, size - 1 - position + size))
    elif mode == "circular once":
        position = tl.where(position < 0, position + size, tl.where(position < size, position, position - size))
    if mode == "replicate" or mode == "reflect once" or mode == "symmetric once" or mode == "circular once":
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
def steps_of(dims: tl.tuple, taps: PhaseTaps, number: tl.tensor) -> tl.tuple:
    """Unravel the number of a phase's tap by axis. Phases differ by one tap, so the divisors are constants."""
    steps = ()  # type: tl.tuple
    for axis in tl.static_range(len(taps.counts) - 1, -1, -1):
        rest = number // ((dims[axis].taps + dims[axis].tap_step - 1) // dims[axis].tap_step)
        if dims[axis].taps % dims[axis].tap_step != 0 and dims[axis].taps > dims[axis].tap_step:
            fewest = dims[axis].taps // dims[axis].tap_step
            rest = tl.where(taps.counts[axis] == fewest, number // fewest, rest)
        number, steps = rest, (number - rest * tl.maximum(taps.counts[axis], 1),) + steps
    return steps


@jit
def tap_of(dims: tl.tuple, taps: PhaseTaps, steps: tl.tuple) -> tl.tuple:
    """The indices in the kernel of a phase's tap."""
    indices = ()  # type: tl.tuple
    for axis in tl.static_range(len(steps)):
        indices = indices + (taps.firsts[axis] + steps[axis] * dims[axis].tap_step,)
    return indices


@jit
def source_of(
    dims: tl.tuple, taps: PhaseTaps, steps: tl.tuple, live: tl.tensor, along: tl.constexpr, further: tl.constexpr
) -> tl.tuple:
    """The indices of the source that lies `further` along an axis from a tap's, and whether that is a live sample."""
    sources = ()  # type: tl.tuple
    for axis in tl.static_range(len(steps)):
        position = taps.starts[axis] + steps[axis] * (dims[axis].dilation * dims[axis].tap_step // dims[axis].phases)
        if axis == along:
            position += further
        if dims[axis].mode == "zeros" or dims[axis].mode == "adaptive":
            live = live & (position >= 0) & (position < taps.stops[axis])
        sources = sources + (resolve(position, dims[axis].sources, dims[axis].mode),)
    return sources, live


@jit
def follow(dims: tl.tuple, taps: PhaseTaps, number: tl.tensor, live: tl.tensor) -> tl.tuple:
    """The indices of the source that a phase's tap reads, and whether that is a live sample."""
    return source_of(dims, taps, steps_of(dims, taps, number), live, -1, 0)
