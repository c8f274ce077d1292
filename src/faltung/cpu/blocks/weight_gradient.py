"""Planning a weight gradient: its tile, its blocks and pieces, and the layout of its scratch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.dtypes import FLOAT64, INT64, is_float
from faltung.core.operand import Operand
from faltung.cpu.blocks.blocking import (
    CORES,
    IMPOSSIBLE,
    MAX_SCRATCH_BYTES,
    Cut,
    Estimate,
    choose_extents,
    effective_blocks,
    traffic,
)
from faltung.cpu.blocks.correlation import Correlation, Walk, is_channels_last
from faltung.cpu.blocks.pack import Runs
from faltung.cpu.blocks.pieces import Job, Output, Totals, add_pieces, sum_piece
from faltung.cpu.blocks.source import pack_cycles, plan_source, position_strides, tap_offsets
from faltung.cpu.jit import Known, ceil_div, round_up
from faltung.cpu.micro.copy import View, padded_pitch, plan_route
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.micro.product import DEPTH, Lanes, Stride, choose_tile
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.runtime.builder import PARALLEL_FROM_CYCLES, Builder, Stage

# Additions to the sums, after which they move into totals of double width.
_MAX_ADDITIONS = 96
# Ctrl-C waits for the end of a task.
_ROUND_CYCLES = 300_000_000


class WeightGradient:
    """One way to compute a weight gradient: `lanes` run over output channels, positions, or groups."""

    def __init__(self, c: Correlation, lanes: Lanes, unfold: bool | None = None) -> None:
        self.c, self.lanes, self.unfold = c, lanes, unfold
        self.tile = choose_tile(c.inputs * c.taps, self._columns(c.outputs), DEPTH, lanes)
        self.grains = [*[1] * (len(c.walks) - 1), c.lanes if lanes is Lanes.STEPS else 1]
        # An entry of the list of positions is a vector of them, or a few that are unrolled.
        row = c.positions[-1]
        unroll = 4 if c.is_stream else min((4, 7), key=lambda steps: row % steps)
        self.entry = [*self.grains[:-1], c.lanes if lanes is Lanes.STEPS else unroll]
        self.x_channels_last = lanes is Lanes.PRODUCTS or (lanes is Lanes.COLUMNS and is_channels_last(c.source))
        # The output's gradient is packed as the input of a layer with one tap would be.
        walks = tuple(Walk(size, size) for size in c.positions)
        plain = c.arrays._replace(problem=replace(c.problem, padding_mode="zeros"))
        self.gradient = replace(c, walks=walks, source=c.result, inputs=c.outputs, arrays=plain)
        self.sizes = [c.groups, c.outputs, c.inputs, *c.positions]
        least = [c.lanes if lanes is Lanes.PRODUCTS else 1, c.lanes if lanes is Lanes.COLUMNS else 1, 1, *self.grains]
        self.smallest = list(map(min, self.sizes, least))

    def _columns(self, outputs: int) -> int:
        return int(ceil_div(outputs, self.c.lanes)) if self.lanes is Lanes.COLUMNS else outputs

    def _widening(self, outputs: int) -> float:
        return self.c.lanes * self._columns(outputs) / outputs if self.lanes is Lanes.COLUMNS else 1

    def _runs(self, extents: Sequence[int]) -> tuple[list[Runs], list[Runs]]:
        axes = zip(self.c.walks, extents, self.grains, strict=True)
        x_runs = [walk.runs(extent, contiguous=grain > 1, unfold=self.unfold) for walk, extent, grain in axes]
        return x_runs, [Runs(1, 1, extent, 1) for extent in extents]

    def _pieces(self, blocks: int, boxes: int, cycles: float) -> int:
        """Enough for every core to have a few tasks, unless the blocks of weights see to that."""
        if cycles < PARALLEL_FROM_CYCLES or blocks % CORES == 0:
            return 1
        affordable = max(MAX_SCRATCH_BYTES * CORES // 2 // (FLOAT64.itemsize * self.c.problem.w.size), 1)
        return int(min(boxes, ceil_div(4 * CORES, blocks), affordable))

    def estimate(self, block: Sequence[int]) -> Estimate:
        c, itemsize = self.c, self.c.dtype.itemsize
        groups, outputs, channels, *extents = block
        if groups > 1 and (channels < c.inputs or outputs < c.outputs):
            return IMPOSSIBLE
        x_runs, gradient_runs = self._runs(extents)
        steps, weights = math.prod(map(ceil_div, extents, self.grains)), groups * outputs * channels * c.taps
        products = ceil_div(groups, c.lanes) if self.lanes is Lanes.PRODUCTS else groups
        cycles = 400 + products * (40 + self.tile.cycles(channels * c.taps, self._columns(outputs), steps))
        cycles += pack_cycles(c, groups * channels, x_runs, self.x_channels_last)
        cycles += pack_cycles(self.gradient, groups * outputs, gradient_runs, self.lanes is not Lanes.STEPS)
        counts = list(map(ceil_div, self.sizes, block))
        blocks, boxes = math.prod(counts[:3]), math.prod(counts[3:])
        cycles *= effective_blocks(self.sizes, block)
        pieces = self._pieces(blocks, boxes, cycles)
        taps = [walk.taps for walk in c.walks]
        storing = traffic([groups, outputs, channels, *taps], c.weights.strides, itemsize) + weights * 0.3
        cycles += blocks * (storing + (pieces > 1) * pieces * weights * 1.2)
        samples = channels * math.prod(axis.samples for axis in x_runs) + outputs * math.prod(extents)
        footprint = (groups * samples + weights * self._widening(outputs)) * itemsize + 16 * steps
        return Estimate(cycles, footprint, blocks * pieces)

    @cached_property
    def cost(self) -> float:
        return self.estimate(self.sizes).cycles + 2000

    def _sums(self, arena: Arena, groups: int, outputs: int, channels: int) -> tuple[View, int]:
        """With the axes (group, output, input, *taps), and their size."""
        c = self.c
        row = round_up(groups, c.lanes) if self.lanes is Lanes.PRODUCTS else outputs
        if self.lanes is Lanes.COLUMNS:
            row = round_up(row, c.lanes) if row <= 2 * c.lanes else padded_pitch(row, c.dtype)
        taps = Operand.dense([walk.taps for walk in c.walks], c.dtype).strides
        group, size = channels * c.taps * row, channels * c.taps * row * groups
        if self.lanes is Lanes.PRODUCTS:
            group, size = 1, group
        size = round_up(size, c.lanes)
        return View(arena.take(size, c.dtype), (group, 1, c.taps * row, *(stride * row for stride in taps))), size

    def lower(self, builder: Builder) -> None:
        c, scratch, shared = self.c, Arena(Region.SCRATCH), Arena(Region.SHARED)
        width = c.lanes if self.lanes is Lanes.COLUMNS else 1
        grains = [
            c.lanes if self.lanes is Lanes.PRODUCTS else 1,
            self.tile.columns * width,
            self.tile.rows // math.gcd(self.tile.rows, c.taps),
        ]
        block, estimate = choose_extents(self.sizes, [*grains, *self.entry], self.smallest, self.estimate)
        groups, outputs, channels, *extents = block
        cuts, taps = tuple(map(Cut.of, self.sizes, block)), tuple(walk.taps for walk in c.walks)
        blocks, boxes = (math.prod(cut.blocks for cut in part) for part in (cuts[:3], cuts[3:]))
        x_runs, gradient_runs = self._runs(extents)
        x = plan_source(scratch, c, groups * channels, x_runs, extents, self.x_channels_last)
        gradient = plan_source(
            scratch, self.gradient, groups * outputs, gradient_runs, extents, self.lanes is not Lanes.STEPS
        )
        sums, size = self._sums(scratch, groups, outputs, channels)
        whole = [*(cut.size % cut.extent == 0 for cut in cuts[:3]), *[True] * len(taps)]
        output = Output(
            cuts[:3], taps, sums, c.weights, plan_route((*block[:3], *taps), (c.weights.strides, sums.strides), whole)
        )

        strides = list(zip(position_strides(c, x), gradient.view.strides[1:], strict=True))
        positions = Positions.plan(scratch, extents, self.entry, strides)
        row_ends = Positions.plan(scratch, [*extents[:-1], self.entry[-1]], self.grains, strides)
        stride = Stride()
        if self.lanes is not Lanes.STEPS:
            stride = Stride(Known(self.entry[-1]), *map(Known, strides[-1]))
        _, in_sums, in_x = zip(
            *(tap_offsets(c, x, sums.strides[3:], axis, range(n)) for axis, n in enumerate(taps)), strict=True
        )
        each_channel, each_column = np.arange(channels), np.arange(0, outputs, width)
        rows = Offsets.of(
            outer_sum([each_channel * x.view.strides[0], *in_x]), outer_sum([each_channel * sums.strides[2], *in_sums])
        )
        columns = Offsets.of(each_column * gradient.view.strides[0], each_column)

        pieces = estimate.tasks // blocks
        boxes_per_total = max(1, _MAX_ADDITIONS // ceil_div(math.prod(map(ceil_div, extents, self.grains)), DEPTH))
        totals = None
        rounds = min(boxes // pieces, math.ceil(estimate.cycles / estimate.tasks / _ROUND_CYCLES))
        if pieces > 1 or rounds > 1 or boxes > boxes_per_total:
            wide, private = FLOAT64 if is_float(c.dtype) else INT64, pieces == rounds == 1
            totals = Totals(
                scratch.take(size, wide) if private else shared.take(blocks * pieces * size, wide),
                size,
                pieces,
                private,
            )
        walks = tuple((walk.down, walk.low) for walk in c.walks)
        job = Job(
            output,
            totals,
            cuts[3:],
            (0, boxes),
            boxes_per_total,
            walks,
            x,
            gradient,
            positions,
            row_ends,
            self.tile,
            stride,
            rows,
            columns,
        )
        firsts = [boxes * number // rounds for number in range(rounds + 1)]
        jobs = (job._replace(round=(first, last - first)) for first, last in itertools.pairwise(firsts))
        stages = [Stage(sum_piece, each, estimate.tasks, estimate.cycles / rounds) for each in jobs]
        if totals and not totals.private:
            stages.append(Stage(add_pieces, (totals, output), blocks, blocks * pieces * size))
        builder.add(*stages)
