"""The loop nest that computes outputs a block at a time: pack, tile, store.

An algorithm supplies the tile step, as a `Scheme`. This module chooses the blocks and lays out the scratch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from faltung.cpu.jit import Index, Kernel, Value, ceil_div, maximum, minimum, round_up, routine
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.runtime.program import Program, Stage
from faltung.cpu.steps.activation import CHEAP
from faltung.cpu.steps.blocking import Cut, Estimate, choose_extents, locate, traffic
from faltung.cpu.steps.copy import View
from faltung.cpu.steps.correlation import Correlation, is_channels_last
from faltung.cpu.steps.offsets import Offsets, Positions
from faltung.cpu.steps.pack import Patch, Runs, pack, plan_patch
from faltung.cpu.steps.store import Store, by_group, plan_store
from faltung.cpu.steps.weights import Packer, Weights

# Sums for about this many outputs are finished and stored before the next begin, while they are still in the cache.
_SUMS_BYTES = 64 << 10


class Block(NamedTuple):
    """What a tile step works on. Its sums have the axes (group, output, ...), and its patch (channel, ...)."""

    patch: View
    weights: View
    bias: View | None
    sums: View
    groups: Index
    outputs: Index
    channels: Index
    positions: Offsets
    """Into the patch and into the sums."""
    add: Index
    """As in a `Product`; None if the sums are the result itself."""


class Job(NamedTuple):
    cuts: tuple[Cut, ...]
    """Of the groups, a group's outputs, and each axis of positions."""
    output_step: Index
    chunks: Cut
    """Of a group's inputs."""
    walks: tuple[tuple[Index, Index, Index], ...]
    """Up, down and the lowest shift, for each axis."""
    source: Patch | View
    weights: Weights
    bias: View | None
    target: Store | View
    positions: Positions
    tile: Any
    """A tree that can be called with the kernel and a `Block`."""


@routine
def sweep(k: Kernel, task: Value, job: Job) -> None:
    (group, first_output, *starts), (groups, all_outputs, *counts) = locate(task, job.cuts)
    if job.positions.inside:
        # A block smaller than a tile grows backwards, and computes some of its neighbour's outputs to the same bits.
        for axis, (cut, grain) in enumerate(zip(job.cuts[2:], job.positions.grains, strict=True)):
            starts[axis], counts[axis] = minimum(starts[axis], cut.size - grain), maximum(counts[axis], grain)
    positions = job.positions.of_box(k, counts)
    origins = [start * down + low for start, (_, down, low) in zip(starts, job.walks, strict=True)]
    starts, counts = ([n * up for n, (up, _, _) in zip(values, job.walks, strict=True)] for values in (starts, counts))
    last_output = first_output + all_outputs
    for output in k.range(first_output, last_output, job.output_step, nonempty=True):
        outputs = minimum(job.output_step, last_output - output)
        sums = job.target.sums if isinstance(job.target, Store) else job.target.at(group, output, *starts)
        for chunk in k.range(job.chunks.blocks, nonempty=True):
            channel, channels = job.chunks.block(chunk)
            if isinstance(job.source, Patch):
                with k.when((output == first_output) | (job.chunks.blocks > 1)):
                    pack(k, job.source, group * job.chunks.size + channel, groups * channels, origins)
                patch = job.source.view
            else:
                patch = job.source.at(group * job.chunks.size + channel, *origins)
            weights = View(job.weights.at(group, output, channel), job.weights.view.strides)
            add = minimum(chunk, 1) if isinstance(job.target, Store) else None
            bias = job.bias and job.bias.at(group, output)
            job.tile(k, Block(patch, weights, bias, sums, groups, outputs, channels, positions, add))
        if isinstance(job.target, Store):
            job.target(k, (group, output, *starts), (groups, outputs, *counts))


class Taps(NamedTuple):
    """Some taps of one axis, with an array of their offsets in the weights and one of those in the patch."""

    numbers: range
    in_weights: Any
    in_patch: Any


class Layout(NamedTuple):
    """Where a tile step finds things, for planning its tables."""

    source: Patch | View
    weights: Weights
    sums: View
    phase_strides: tuple[int, ...]
    position_strides: tuple[tuple[int, int], ...]
    outputs: int
    channels: int
    arena: Arena

    def phases(self, c: Correlation) -> Iterator[tuple[int, Sequence[Taps]]]:
        """For each phase: its offset in the sums, and its taps along each axis."""
        strides = self.weights.view.strides[3:]
        axes = [
            [
                (phase * self.phase_strides[axis], tap_offsets(c, self.source, strides, axis, walk.phase_taps(phase)))
                for phase in range(walk.up)
            ]
            for axis, walk in enumerate(c.walks)
        ]
        for choice in itertools.product(*axes):
            yield sum(offset for offset, _ in choice), [taps for _, taps in choice]


def tap_offsets(c: Correlation, source: Patch | View, tap_strides: Sequence[int], axis: int, taps: range) -> Taps:
    walk, numbers = c.walks[axis], np.arange(taps.start, taps.stop, taps.step)
    shifts = walk.shift(numbers) - walk.low
    in_patch = source.offsets(axis, shifts) if isinstance(source, Patch) else shifts * source.strides[axis + 1]
    return Taps(taps, numbers * tap_strides[axis], in_patch)


def position_strides(c: Correlation, source: Patch | View) -> list[int]:
    """How far apart neighbouring positions lie in the patch, along each axis."""
    if isinstance(source, View):
        return [stride * walk.down for stride, walk in zip(source.strides[1:], c.walks, strict=True)]
    steps = (walk.down // runs.step for walk, runs in zip(c.walks, source.runs, strict=True))
    return [stride * step for stride, step in zip(source.view.strides[1:], steps, strict=True)]


def plan_source(
    arena: Arena, c: Correlation, channels: int, runs: Sequence[Runs], extents: Sequence[int], channels_last: bool
) -> Patch:
    whole = [not walk.is_padded and extent == walk.positions for walk, extent in zip(c.walks, extents, strict=True)]
    return plan_patch(
        arena,
        c.source,
        [walk.inputs for walk in c.walks],
        channels,
        runs,
        c.dtype,
        channels_last=channels_last,
        whole=[channels == c.groups * c.inputs, *whole],
        padded=c.is_padded,
        mode=c.problem.padding_mode,
        fill_value=c.problem.fill,
    )


def pack_cycles(c: Correlation, channels: int, runs: Sequence[Runs], channels_last: bool) -> float:
    samples = channels * math.prod(axis.samples for axis in runs)
    spans = [min(axis.samples, walk.inputs) for axis, walk in zip(runs, c.walks, strict=True)]
    gathers = channels_last != is_channels_last(c.source) or (not channels_last and runs[-1].step > 1)
    rows = samples / (channels if channels_last else runs[-1].length)
    moving = traffic([channels, *spans], c.source.strides, c.source.pointer.dtype.itemsize)
    return float(
        moving + samples / c.lanes * (2.5 if gathers else 0.6) + 4 * rows + 60 * math.prod(axis.number for axis in runs)
    )


class Scheme:
    """One way to do the tile step of a correlation. Subclasses set the attributes and add the last three methods."""

    along_channels: bool
    """Whether vectors run along output channels, or along the last axis of positions."""
    grains: Sequence[int]
    """The positions, along each axis, that one entry of the list of positions stands for."""
    group_grain = 1
    output_grain = 1
    run_grain = 1
    """The entries of that list that a tile takes."""
    unfold: Sequence[bool | None]
    can_finish = True
    """Whether one pass makes whole sums, in whole vectors."""
    patch_channels_last = False
    reads_in_place = False

    def __init__(self, c: Correlation) -> None:
        self.c = c
        self.unfold = [None] * len(c.walks)

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether tiles write to the result itself, with no store step."""
        c, epilogue = self.c, self.c.epilogue
        plain = c.residual is None and (epilogue is None or epilogue.activation.name in CHEAP)
        contiguous = c.result.strides[0] == 1 if self.along_channels else c.result.strides[-1] == c.walks[-1].up == 1
        fits = all(
            w.outputs % w.up == 0 and w.positions >= grain for w, grain in zip(c.walks, self.grains, strict=True)
        )
        return self.can_finish and plain and contiguous and fits and c.result.pointer.dtype == c.dtype

    def runs(self, extents: Sequence[int]) -> list[Runs]:
        last = len(extents) - 1
        return [
            walk.runs(extent, contiguous=axis == last and not self.along_channels, unfold=unfold)
            for axis, (walk, extent, unfold) in enumerate(zip(self.c.walks, extents, self.unfold, strict=True))
        ]

    def _rounded(self, extents: Sequence[int]) -> list[int]:
        return list(extents if self.writes_in_place else map(round_up, extents, self.grains))

    def _output_step(self, groups: int, outputs: int, channels: int, positions: int) -> int:
        if channels < self.c.inputs and not self.reads_in_place:
            return outputs
        fitting = _SUMS_BYTES // (groups * positions * self.c.phases * self.c.dtype.itemsize)
        # Channels-last results are written in whole cache lines.
        grain = math.lcm(self.output_grain, 16) if is_channels_last(self.c.result) else self.output_grain
        return min(outputs, max(fitting // grain, 1) * grain)

    def estimate(self, block: Sequence[int]) -> Estimate:
        """For blocks of (groups, outputs, channels, *positions)."""
        c = self.c
        groups, outputs, channels, *extents = block
        if channels < c.inputs and (groups > 1 or self.writes_in_place):
            return Estimate(math.inf, math.inf, 1)
        rounded, itemsize = self._rounded(extents), c.dtype.itemsize
        runs, positions = self.runs(rounded), math.prod(rounded)
        step = self._output_step(groups, outputs, channels, positions)
        chunks = c.inputs / channels
        entries = math.prod(map(ceil_div, extents, self.grains))
        cycles = chunks * self.cycles(groups, outputs, channels, entries, runs)
        footprint = 16 * entries + self.scratch_bytes(step, runs)
        if self.reads_in_place:
            spans = [axis.samples for axis in runs]
            cycles += traffic([groups * c.inputs, *spans], c.source.strides, itemsize) / 2
        else:
            cycles += chunks * pack_cycles(c, groups * channels, runs, self.patch_channels_last)
        footprint += groups * channels * math.prod(axis.samples for axis in runs) * itemsize
        stored = [groups * outputs, *(extent * walk.up for extent, walk in zip(extents, c.walks, strict=True))]
        storing = traffic(stored, c.result.strides, c.result.pointer.dtype.itemsize)
        if self.writes_in_place:
            cycles += storing / 2
        else:
            shuffles = self.along_channels != is_channels_last(c.result) or (
                not self.along_channels and c.walks[-1].up > 1
            )
            cycles += storing + math.prod(stored) / c.lanes * (2 if shuffles else 0.5) + 80 * outputs / step
            footprint += groups * step * positions * c.phases * itemsize * (1 + c.problem.in_place)
        # Each block streams its weights in again; that mostly hides behind the arithmetic.
        cycles += groups * outputs * c.inputs * c.taps * itemsize / 24
        sizes, cut = (c.groups, c.outputs, *c.positions), (groups, outputs, *extents)
        # A short last block costs less than a whole one, but more than its share.
        blocks = math.prod(
            (ceil_div(size, extent) + 2 * size / extent) / 3 for size, extent in zip(sizes, cut, strict=True)
        )
        return Estimate(cycles * blocks, footprint, math.prod(map(ceil_div, sizes, cut)))

    @property
    def sizes(self) -> list[int]:
        return [self.c.groups, self.c.outputs, self.c.inputs, *self.c.positions]

    @cached_property
    def cost(self) -> float:
        """As if all were one block, which is quick to work out and ranks schemes well enough."""
        return self.estimate(self.sizes).cycles + self.packing_cycles() + 1500

    def plan(self) -> Program:
        c, scratch, packer = self.c, Arena(Region.SCRATCH), Packer(self.c)
        grains = [self.group_grain, self.output_grain, 1 if c.inputs < 32 else 16, *self.grains]
        grains[-1] *= self.run_grain if len(c.walks) == 2 else 1
        (groups, outputs, channels, *extents), estimate = choose_extents(self.sizes, grains, self.estimate)
        rounded = self._rounded(extents)
        step = self._output_step(groups, outputs, channels, math.prod(rounded))
        source: Patch | View = c.source
        if not self.reads_in_place:
            source = plan_source(scratch, c, groups * channels, self.runs(rounded), rounded, self.patch_channels_last)
        target: Store | View
        if self.writes_in_place:
            sums = target = by_group(c.result, c.outputs)
        else:
            spans = [extent * walk.up for extent, walk in zip(rounded, c.walks, strict=True)]
            target = plan_store(scratch, c, groups, step, spans, self.along_channels, step == c.outputs)
            sums = target.sums
        phase_strides, output_strides = (
            list(sums.strides[2:-1]),
            [s * w.up for s, w in zip(sums.strides[2:], c.walks, strict=False)],
        )
        if isinstance(target, Store) and target.period > 1:
            output_strides[-1], phase_strides[-1] = sums.strides[-2:]
        positions = Positions.plan(
            scratch, extents, self.grains, position_strides(c, source), output_strides, self.writes_in_place
        )
        weights = self.weights(packer)
        tile = self.tile_step(
            Layout(source, weights, sums, tuple(phase_strides), positions.strides, step, channels, scratch)
        )
        cuts = tuple(map(Cut.of, (c.groups, c.outputs, *c.positions), (groups, outputs, *extents)))
        walks = tuple((walk.up, walk.down, walk.low) for walk in c.walks)
        bias = packer.bias(self.along_channels)
        job = Job(cuts, step, Cut.of(c.inputs, channels), walks, source, weights, bias, target, positions, tile)
        return Program([Stage(sweep, job, estimate.tasks, estimate.cycles)], scratch, packing=packer.packing())

    def scratch_bytes(self, outputs: int, runs: Sequence[Runs]) -> int:
        """What the tile step takes for itself."""
        return 0

    def packing_cycles(self) -> float:
        return 0

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Of the tile step on one block, whose list of positions has `entries` entries."""
        raise NotImplementedError

    def weights(self, packer: Packer) -> Weights:
        raise NotImplementedError

    def tile_step(self, layout: Layout) -> Any:
        raise NotImplementedError
