"""Planning a sweep: the size of its blocks, and the layout of its scratch."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from faltung.core.cache import cached_property
from faltung.cpu.blocks.blocking import (
    CACHE_BYTES,
    CORES,
    IMPOSSIBLE,
    Cut,
    Estimate,
    choose_extents,
    effective_blocks,
    traffic,
    weight_traffic,
)
from faltung.cpu.blocks.border import Border, Ends
from faltung.cpu.blocks.correlation import Correlation, is_channels_last
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.source import Taps, pack_cycles, plan_source, position_strides, tap_offsets
from faltung.cpu.blocks.store import Store, by_group, plan_store
from faltung.cpu.blocks.sweep import Destination, Job, sweep
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import ceil_div, known_if_one, round_up
from faltung.core.functions import chain_cost
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.offsets import Positions
from faltung.cpu.micro.product import DEPTH
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.runtime.builder import Builder, Stage

# Sums of about this size are finished and stored before the next begin, while they are still in the cache.
_SUMS_BYTES = 64 << 10
# An epilogue is repeated for each register of a tile, so only a short one runs there.
_MOST_COST_IN_TILE = 6


class Layout(NamedTuple):
    """Where a tile step finds things, and the largest block, for planning its tables."""

    source: Patch | View
    weights: Weights
    sums: View
    phase_strides: tuple[int, ...]
    position_strides: tuple[tuple[int, int], ...]
    outputs: int
    channels: int
    extents: Sequence[int]
    arena: Arena

    def phases(self, c: Correlation) -> Iterator[tuple[int, Sequence[Taps]]]:
        """For each phase: its offset in the sums, and its taps along each axis."""
        axes = []
        for axis, walk in enumerate(c.walks):
            taps = (
                tap_offsets(c, self.source, self.weights.view.strides[3:], axis, walk.phase_taps(n))
                for n in range(walk.up)
            )
            axes.append([(phase * self.phase_strides[axis], each) for phase, each in enumerate(taps)])
        for choice in itertools.product(*axes):
            yield sum(offset for offset, _ in choice), [taps for _, taps in choice]


def _alike(c: Correlation, a: View, b: View) -> bool:
    sizes = c.groups * c.outputs, *(walk.results for walk in c.walks)
    return all(size == 1 or x == y for size, x, y in zip(sizes, a.strides, b.strides, strict=True))


class Scheme:
    """One way to do the tile step of a correlation. Subclasses set the attributes and add the first three methods."""

    along_channels: bool
    """Whether vectors run along output channels, or along the last axis of positions."""
    across_groups = False
    """Whether those channels belong to different groups, of one output each."""
    grains: Sequence[int]
    """The positions, along each axis, that one entry of the list of positions stands for."""
    group_grain = 1
    output_grain = 1
    channel_grain = 1
    run_grain = 1
    """The entries of that list that a tile takes."""
    can_finish = True
    """Whether one pass makes whole sums, in whole vectors."""
    takes_operands = False
    patch_channels_last = False
    reads_in_place = False
    steady_rows = False
    """Whether the tile compiles in the distance between the patch's rows."""
    whole_patches = False
    """Whether a patch holds all inputs of one group, and all of it is read."""
    cache_bytes = CACHE_BYTES

    def __init__(self, c: Correlation) -> None:
        self.c = c
        self.unfold: Sequence[bool | None] = [None] * len(c.walks)
        self.sizes = [c.groups, c.outputs, c.inputs, *c.positions]

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Of the tile step on one block, whose list of positions has `entries` entries."""
        raise NotImplementedError

    def weights(self, packer: Packer) -> Weights:
        raise NotImplementedError

    def tile_step(self, layout: Layout) -> Any:
        raise NotImplementedError

    def scratch_bytes(self, outputs: int, entries: int, runs: Sequence[Runs]) -> int:
        """What the tile step takes for itself."""
        return 0

    def patch_cycles(self, groups: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Of all that is done once for a patch, whichever outputs it serves."""
        return pack_cycles(self.c, groups * channels, runs, self.patch_channels_last)

    def packing_cycles(self) -> float:
        return 0

    @property
    def weight_bytes(self) -> int:
        """As tiles read them."""
        return self.c.problem.w.size * self.c.dtype.itemsize

    def runs(self, extents: Sequence[int]) -> list[Runs]:
        last = len(extents) - 1
        return [
            walk.runs(extent, contiguous=axis == last and not self.along_channels, unfold=unfold)
            for axis, (walk, extent, unfold) in enumerate(zip(self.c.walks, extents, self.unfold, strict=True))
        ]

    def output_step(self, groups: int, outputs: int, channels: int, positions: int) -> int:
        if (channels < self.c.inputs or self.c.has_border) and not self.reads_in_place:
            return outputs
        fitting = _SUMS_BYTES // (groups * positions * self.c.phases * self.c.dtype.itemsize)
        # Channels-last results are written in whole cache lines.
        grain = math.lcm(self.output_grain, 16) if is_channels_last(self.c.result) else self.output_grain
        return min(outputs, max(fitting // grain, 1) * grain)

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether tiles write to the result itself, with no store step."""
        c = self.c
        plain = chain_cost(c.problem.epilogue.chain) <= _MOST_COST_IN_TILE
        for operand in c.operands:
            plain &= self.takes_operands and operand.pointer.dtype == c.dtype and _alike(c, operand, c.result)
        contiguous = c.result.strides[0] == 1 if self.along_channels else c.result.strides[-1] == c.walks[-1].up == 1
        axes = zip(c.walks, self.grains, strict=True)
        fits = all(walk.results % walk.up == 0 and walk.positions >= grain for walk, grain in axes)
        return self.can_finish and plain and contiguous and fits and not c.has_border

    def _rounded(self, extents: Sequence[int]) -> list[int]:
        return list(extents if self.writes_in_place else map(round_up, extents, self.grains))

    def estimate(self, block: Sequence[int]) -> Estimate:
        """For blocks of (groups, outputs, channels, *positions)."""
        c, itemsize = self.c, self.c.dtype.itemsize
        groups, outputs, channels, *extents = block
        if channels < c.inputs and (groups > 1 or self.writes_in_place or self.whole_patches):
            return IMPOSSIBLE
        rounded, entries = self._rounded(extents), math.prod(map(ceil_div, extents, self.grains))
        runs, positions, chunks = self.runs(rounded), math.prod(rounded), c.inputs / channels
        step, samples = self.output_step(groups, outputs, channels, positions), [axis.samples for axis in runs]
        sizes, cut = (c.groups, c.outputs, *c.positions), (groups, outputs, *extents)
        tasks = math.prod(map(ceil_div, sizes, cut))
        cycles = chunks * self.cycles(groups, outputs, channels, entries, runs)
        if self.reads_in_place:
            cycles += traffic([groups * c.inputs, *samples], c.source.strides, itemsize) / 2
        else:
            # A thread keeps a whole patch for its next task. It packs anew where its share begins, or where it helps.
            share = 1 if chunks > 1 or c.has_border else min(outputs / c.outputs + CORES / tasks, 1)
            cycles += chunks * share * self.patch_cycles(groups, channels, entries, runs)
        cycles += self._store_cycles(groups * outputs, extents) + 80 * outputs / step
        footprint = groups * channels * math.prod(samples) * itemsize
        footprint += 16 * entries + self.scratch_bytes(step, entries, runs)
        if not self.writes_in_place:
            footprint += groups * step * positions * c.phases * itemsize * (1 + c.problem.in_place + c.has_border)
        whole_tasks = effective_blocks(sizes, cut)
        cycles *= whole_tasks
        cycles += weight_traffic(self.weight_bytes, math.prod(map(ceil_div, c.positions, extents)))
        return Estimate(cycles, footprint, tasks, whole_tasks)

    def _store_cycles(self, channels: int, extents: Sequence[int]) -> float:
        c = self.c
        counts = [channels, *(extent * walk.up for extent, walk in zip(extents, c.walks, strict=True))]
        itemsize = c.result.pointer.dtype.itemsize
        moving = traffic(counts, c.result.strides, itemsize, c.problem.result.size * itemsize)
        if self.writes_in_place:
            return moving / 2
        weaves = not self.along_channels and c.walks[-1].up > 1
        shuffles = weaves or self.along_channels != is_channels_last(c.result)
        return moving + math.prod(counts) / c.lanes * (2 if shuffles else 0.5)

    @cached_property
    def cost(self) -> float:
        """As if all were one block, which is quick to work out and ranks schemes well enough."""
        return self.estimate(self.sizes).cycles + self.packing_cycles() + 1500

    @property
    def smallest(self) -> list[int]:
        channels = self.c.inputs if self.whole_patches or self.writes_in_place else self.channel_grain
        return list(map(min, self.sizes, [self.group_grain, self.output_grain, channels, *self.grains]))

    def choose_block(self) -> tuple[list[int], Estimate]:
        c = self.c
        channel_grain = math.lcm(self.channel_grain, 16 if c.inputs >= 32 and c.taps <= DEPTH else 1)
        grains = [self.group_grain, self.output_grain, channel_grain, *self.grains]
        grains[-1] *= self.run_grain if len(c.walks) == 2 else 1
        largest = [1 if self.whole_patches else c.groups, *self.sizes[1:]]
        return choose_extents(largest, grains, self.smallest, self.estimate, self.cache_bytes)

    def _source(self, arena: Arena, channels: int, extents: Sequence[int]) -> Patch | View:
        if self.reads_in_place:
            return self.c.source
        form = self.patch_channels_last, self.whole_patches, self.steady_rows
        return plan_source(arena, self.c, channels, self.runs(extents), extents, *form)

    def _target(self, arena: Arena, groups: int, outputs: int, extents: Sequence[int]) -> Store | Destination:
        c = self.c
        if self.writes_in_place:
            return Destination(by_group(c.result, c.outputs), tuple(by_group(each, c.outputs) for each in c.operands))
        spans = [extent * walk.up for extent, walk in zip(extents, c.walks, strict=True)]
        return plan_store(arena, c, groups, outputs, spans, self.along_channels, self.across_groups)

    def _border(self, target: Store | Destination) -> Border | None:
        if not (self.c.has_border and isinstance(target, Store)):
            return None
        ends = tuple(Ends(walk.lead, walk.border[0], walk.size, walk.border[1], walk.up) for walk in self.c.walks)
        return Border(self.c.problem.padding_mode, ends, target.size, target.period)

    def lower(self, builder: Builder) -> None:
        c, scratch = self.c, Arena(Region.SCRATCH)
        (groups, outputs, channels, *extents), estimate = self.choose_block()
        rounded, packer = self._rounded(extents), Packer(c, scratch)
        step = self.output_step(groups, outputs, channels, math.prod(rounded))
        source, target = self._source(scratch, groups * channels, rounded), self._target(scratch, groups, step, rounded)
        phase_strides = list(target.sums.strides[2:-1])
        in_sums = [stride * walk.up for stride, walk in zip(phase_strides, c.walks, strict=True)]
        if isinstance(target, Store) and target.period > 1:
            in_sums[-1], phase_strides[-1] = target.sums.strides[-2:]
        strides = tuple(zip(position_strides(c, source), in_sums, strict=True))
        weights = self.weights(packer)
        layout = Layout(source, weights, target.sums, tuple(phase_strides), strides, step, channels, extents, scratch)
        job = Job(
            cuts=tuple(map(Cut.of, (c.groups, *c.positions, c.outputs), (groups, *extents, outputs))),
            last_patch=scratch.take_state(1),
            output_step=step,
            chunks=Cut.of(c.inputs, channels),
            walks=tuple((known_if_one(walk.up), known_if_one(walk.down), walk.low) for walk in c.walks),
            source=source,
            weights=weights,
            bias=packer.bias(self.along_channels, self.across_groups),
            target=target,
            border=self._border(target),
            positions=Positions.plan(scratch, extents, self.grains, strides, self.writes_in_place),
            tile=self.tile_step(layout),
        )
        c.arrays.pack(builder, packer.packing())
        builder.add(Stage(sweep, job, estimate.tasks, estimate.cycles))
