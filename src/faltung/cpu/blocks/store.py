"""The store after a microkernel: from a block of sums in scratch to the result, with the epilogue and the rounding."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.symbolic import surely
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.jit import Index, Kernel, ceil_div, maximum, minimum, round_up, where
from faltung.cpu.micro.copy import Route, View, any_strides_route, copy, padded_pitch, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.memory import Arena


class Store(NamedTuple):
    """The copy of a block's sums to the result. Its views have the axes (group, output, batch, *spatial, phase).

    Where vectors run along positions, the phases of the last axis have sums of their own, and the store interleaves
    them: there are `period` of them. Otherwise `period` is 1, and the last axis counts outputs as the others do.
    """

    sums: View
    result: View
    operands: tuple[View, ...]
    size: Index
    """The number of elements of `sums`. With a border, a second set follows them."""
    held: View | None
    """Scratch for a first operand that is also the result: a copy may write an element before it has last read it."""
    ranges: tuple[tuple[Index | None, Index], ...]
    """For each axis: the outputs to drop in front, or None, and the result's size."""
    period: Index
    route: Route
    holding_route: Route | None
    remainder_route: Route | None
    epilogue: Epilogue | None

    def __call__(self, k: Kernel, starts: Sequence[Index], counts: Sequence[Index]) -> None:
        """Store `counts` outputs from `starts` on along each axis but the phase's, as far as the result has them."""
        starts, counts, skipped = list(starts), list(counts), [0] * len(starts)
        for axis, (lead, size) in enumerate(self.ranges, 2):
            if lead is not None:
                skipped[axis] = maximum(lead - starts[axis], 0)
                starts[axis], counts[axis] = starts[axis] + skipped[axis] - lead, counts[axis] - skipped[axis]
            counts[axis] = minimum(counts[axis], size - starts[axis])
        *outer, last = counts
        if self.remainder_route is None:
            self._copy(k, self.route, self.holding_route, self.sums.at(*skipped), starts, (*outer, last, 1))
            return
        starts[-1], periods = starts[-1] // self.period, last // self.period
        skipped[-1] = k.index(skipped[-1]) // self.period
        with k.when(periods > 0):
            self._copy(
                k, self.route, self.holding_route, self.sums.at(*skipped), starts, (*outer, periods, self.period)
            )
        with k.when(last > periods * self.period):
            starts[-1], sums = starts[-1] + periods, self.sums.at(*skipped[:-1], skipped[-1] + periods)
            self._copy(k, self.remainder_route, self.remainder_route, sums, starts, (*outer, 1, last % self.period))

    def _copy(
        self,
        k: Kernel,
        route: Route,
        holding: Route | None,
        sums: View,
        starts: Sequence[Index],
        counts: Sequence[Index],
    ) -> None:
        operands = [operand.at(*starts) for operand in self.operands]
        if self.held and holding:
            copy(k, holding, counts, self.held, operands[0])
            operands[0] = self.held
        copy(k, route, counts, self.result.at(*starts), sums, *operands, epilogue=self.epilogue)


def by_group(view: View, per_group: int, period: int = 1) -> View:
    """View a (channel, batch, *spatial) array with the axes of a `Store`."""
    channel, *axes, last = view.strides
    return View(view.pointer, (channel * per_group, channel, *axes, last * period, last))


def plan_store(
    arena: Arena,
    c: Correlation,
    groups: int,
    outputs: int,
    extents: Sequence[Index],
    along_channels: bool,
    across_groups: bool,
) -> Store:
    """Lay out the sums of blocks of `groups` by `outputs` channels by `extents`, with room for whole vectors."""
    period = 1 if along_channels else c.dims[-1].up
    counts = [groups, outputs, *extents[:-1], ceil_div(extents[-1], period), period]
    strides, size = _sums_layout(c, counts, along_channels, across_groups)
    sums = View(arena.take(size * (1 + c.has_border), c.dtype), strides)
    sizes = [dim.size for dim in c.dims]
    ranges = tuple((dim.lead or None, size) for dim, size in zip(c.dims, sizes, strict=True))
    *outer, last = (
        1 if surely(extent == 1) else minimum(extent, size) for extent, size in zip(extents, sizes, strict=True)
    )
    limits = [groups, outputs, *outer, last if period == 1 else maximum(last // period, 1), period]
    spanned = (surely(extent >= dim.results) for extent, dim in zip(extents, c.dims, strict=True))
    whole = [c.groups % groups == 0, outputs == c.outputs, *spanned, True]
    result = by_group(c.result, c.outputs, period)
    operands = tuple(by_group(operand, c.outputs, period) for operand in c.operands)
    held = View(arena.take(size, c.dtype), strides) if c.problem.in_place else None
    sides = [view.strides for view in (result, sums, *([held, *operands[1:]] if held else operands))]
    holding_route = plan_route(limits, (strides, result.strides), whole, follow=1) if held else None
    remainder_route = any_strides_route([*limits[:-2], 1, period], len(sides)) if period > 1 else None
    route = plan_route(limits, sides, whole)
    return Store(sums, result, operands, size, held, ranges, period, route, holding_route, remainder_route, c.epilogue)


def _sums_layout(
    c: Correlation, counts: Sequence[Index], along_channels: bool, across_groups: bool
) -> tuple[tuple[Index, ...], Index]:
    """Return the strides and the size of a block's sums."""
    group, output, *axes, last, phase = range(len(counts))
    if not along_channels:
        order = [last, phase, *axes[::-1], output, group]
    else:
        order = [*([group, output] if across_groups else [output, group]), phase, last, *axes[::-1]]
    strides, step = [0] * len(counts), 1
    for axis in order:
        if axis == (phase if along_channels else output):
            step = where(step > 2 * c.lanes, padded_pitch(step, c.dtype), step)
        strides[axis] = step
        step *= round_up(counts[axis], c.lanes) if axis == order[0] else counts[axis]
    return tuple(strides), step
