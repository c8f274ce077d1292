"""Store: from a block of sums to the result, with the residual, the activation and the rounding."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, ceil_div, minimum, round_up
from faltung.cpu.runtime.memory import Arena
from faltung.cpu.steps.copy import Route, View, any_strides_route, copy, padded_pitch, plan_route
from faltung.cpu.steps.correlation import Correlation
from faltung.cpu.steps.epilogue import Epilogue


class Store(NamedTuple):
    """Its views have the axes (group, output, batch, *spatial, phase).

    Where vectors run along positions, the phases of the last axis have sums of their own, and the store interleaves
    them: there are `period` of them. Otherwise `period` is 1, and the last axis counts outputs as the others do.
    """

    sums: View
    result: View
    residual: View | None
    held: View | None
    """Scratch for a residual that is also the result: a copy may write an element before it has last read it."""
    sizes: tuple[Index, ...]
    period: Index
    route: Route
    holding_route: Route | None
    remainder_route: Route | None
    epilogue: Epilogue | None

    def __call__(self, k: Kernel, starts: Sequence[Index], counts: Sequence[Index]) -> None:
        """Store `counts` outputs from `starts` on along each axis but the phase's, as far as the result reaches."""
        clipped = [
            minimum(count, size - start) for start, count, size in zip(starts[2:], counts[2:], self.sizes, strict=True)
        ]
        *outer, last = *counts[:2], *clipped
        if self.remainder_route is None:
            self._copy(k, self.route, starts, 0, (*outer, last, 1))
            return
        starts, periods = (*starts[:-1], starts[-1] // self.period), last // self.period
        with k.when(periods > 0):
            self._copy(k, self.route, starts, 0, (*outer, periods, self.period))
        with k.when(last > periods * self.period):
            self._copy(k, self.remainder_route, starts, periods, (*outer, 1, last - periods * self.period))

    def _copy(self, k: Kernel, route: Route, starts: Sequence[Index], skip: Index, counts: Sequence[Index]) -> None:
        starts = (*starts[:-1], starts[-1] + skip)
        residual = self.residual and self.residual.at(*starts)
        if residual and self.held:
            copy(
                k,
                self.holding_route if route is self.route and self.holding_route else route,
                counts,
                self.held,
                residual,
            )
            residual = self.held
        sums = View(self.sums.pointer + skip * self.sums.strides[-2], self.sums.strides)
        copy(k, route, counts, self.result.at(*starts), sums, residual, self.epilogue)


def by_group(view: View, per_group: int, period: int = 1) -> View:
    """A (channel, batch, *spatial) view with a store's axes."""
    channel, *axes, last = view.strides
    return View(view.pointer, (channel * per_group, channel, *axes, last * period, last))


def plan_store(
    arena: Arena,
    c: Correlation,
    groups: int,
    outputs: int,
    extents: Sequence[int],
    along_channels: bool,
    whole_channels: bool,
) -> Store:
    """For blocks of `groups` by `outputs` channels and `extents` outputs, in which whole vectors may be written."""
    period = 1 if along_channels else c.walks[-1].up
    counts = [groups, outputs, *extents[:-1], ceil_div(extents[-1], period), period]
    strides, size = _sums_layout(c, counts, along_channels)
    sums = View(arena.take(size, c.dtype), strides)
    sizes = tuple(walk.outputs for walk in c.walks)
    limits = [groups, outputs, *map(min, extents[:-1], sizes), max(min(extents[-1], sizes[-1]) // period, 1), period]
    whole = [
        c.groups % groups == 0,
        whole_channels,
        *(extent >= size for extent, size in zip(extents, sizes, strict=True)),
        True,
    ]
    result = by_group(c.result, c.outputs, period)
    residual = c.residual and by_group(c.residual, c.outputs, period)
    held = View(arena.take(size, c.dtype), strides) if c.problem.in_place else None
    sides = [view.strides for view in (result, sums, held or residual) if view]
    holding_route = plan_route(limits, (strides, result.strides), whole, follow=1) if held else None
    remainder_route = any_strides_route([*limits[:-2], 1, period]) if period > 1 else None
    route = plan_route(limits, sides, whole)
    return Store(sums, result, residual, held, sizes, period, route, holding_route, remainder_route, c.epilogue)


def _sums_layout(c: Correlation, counts: Sequence[int], along_channels: bool) -> tuple[tuple[int, ...], int]:
    """The strides and the size."""
    group, output, *axes, last, phase = range(len(counts))
    if not along_channels:
        order = [last, phase, *axes[::-1], output, group]
    else:
        order = [*([group, output] if c.outputs == c.inputs == 1 else [output, group]), phase, last, *axes[::-1]]
    strides, step = [0] * len(counts), 1
    for axis in order:
        if axis == (phase if along_channels else output) and step > 2 * c.lanes:
            step = padded_pitch(step, c.dtype)
        strides[axis] = step
        step *= round_up(counts[axis], c.lanes) if axis == order[0] else counts[axis]
    return tuple(strides), step
