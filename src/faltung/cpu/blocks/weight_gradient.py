"""The schedule of a weight gradient: its register tile, its blocks, its split of K, and the layout of its scratch."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.chain import Fused
from faltung.core.dtypes import FLOAT64
from faltung.core.symbolic import SymInt
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import (
    IMPOSSIBLE,
    LARGEST_TEAM,
    MAX_SCRATCH_BYTES,
    Estimate,
    EvenSplit,
    Split,
    choose_extents,
    count_blocks,
    effective_blocks,
    fit_blocks,
    scaled,
    traffic,
)
from faltung.cpu.blocks.correlation import Correlation, Dim, is_channels_last
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.source import pack_cycles, plan_source, position_strides, tap_offsets, view_of
from faltung.cpu.blocks.split_k import (
    DirectSummation,
    GradientOutput,
    Partials,
    WeightGradientJob,
    add_pieces,
    double_width,
    store_total,
    sum_piece,
)
from faltung.cpu.jit import Index, Known, ceil_div, clamp, maximum, minimum, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View, padded_pitch, plan_route
from faltung.cpu.micro.dot import BFLOAT16_PAIRS
from faltung.cpu.micro.gemm import KC, Lanes, Unroll, choose_tile
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# Additions to the sums, after which they move into totals of double width.
_MAX_ADDITIONS = 96
# Ctrl-C waits for the end of a task.
_ROUND_CYCLES = 300_000_000
_LONG_TASK = 2_000_000
# From this many cycles on, a layer has work for the largest team.
_LARGE_LAYER = LARGEST_TEAM * _LONG_TASK // 2
# The sums that one task adds over all pieces. They stay in the first-level cache.
_SLICE = 2048
# Positions that lie further apart cross too many pages for the prefetchers, and are quicker packed (on Zen 5).
_MOST_BYTES_APART = 1024
# With lanes along K, both operands are vectors. If each is a whole cache line, their loads set the pace (on Zen 5).
_LINE_BYTES, _LINE_PREMIUM = 64, 1.33


class StepCosts(NamedTuple):
    """The microkernel's cycles for each box and for each range of boxes, and its bytes of scratch."""

    box: float
    span: float
    footprint: float


def _sides(c: Correlation, exchanged: bool) -> tuple[Correlation, Correlation]:
    """Return a correlation whose input is the product's left operand, and one whose input is its right.

    Those are x and the result's gradient, unless they are `exchanged`. That gives the transposed weights' gradient.
    """
    dims = tuple(Dim(size, size) for size in c.positions)
    plain = c.arrays._replace(problem=replace(c.problem, padding_mode="zeros", prologue=Fused()))
    gradient = replace(c, dims=dims, source=c.result, inputs=c.outputs, arrays=plain, prologue_operands=())
    if not exchanged:
        return c, gradient
    group, output, channel, *taps = c.weights.strides
    return replace(gradient, outputs=c.inputs, weights=View(c.weights.pointer, (group, channel, output, *taps))), c


def _with_idle_cores(estimate: Estimate) -> Estimate:
    """Make a large layer count as slower for each halving of the largest team that its few tasks would force."""
    halvings = math.log2(max(LARGEST_TEAM / estimate.tasks, 1)) if estimate.cycles > _LARGE_LAYER else 0
    return estimate._replace(cycles=estimate.cycles * 1.12**halvings)


class WeightGradient:
    """One way to compute a weight gradient: `lanes` run over output channels, positions, or groups."""

    whole_patches = False
    """Whether a patch holds channels of one group, and all of it is read."""

    def __init__(
        self,
        c: Correlation,
        lanes: Lanes,
        unfold: bool | None = None,
        pairs_items: bool = False,
        exchanged: bool = False,
    ) -> None:
        """With `pairs_items` it multiplies bfloat16, and a K-pack is one position in two items of the batch.

        A pointwise layer can have x and the gradient `exchanged`, so that vectors run along its input channels.
        """
        c, self.gradient = _sides(c, exchanged)
        self.c, self.lanes, self.unfold, self.pairs_items, self.exchanged = c, lanes, unfold, pairs_items, exchanged
        dot = BFLOAT16_PAIRS if pairs_items else c.dot
        self.tile = choose_tile(dot, c.inputs * c.taps, self._columns(c.outputs), KC, lanes)
        self.multiples = [*[1] * (len(c.dims) - 1), c.lanes if lanes is Lanes.K else 1]
        # An entry of the list of positions is a vector of them, or a few that are unrolled.
        row = c.positions[-1]
        unroll = 4 if c.dims[-1].loose else min((4, 7), key=lambda steps: row % steps)
        self.run = c.lanes if lanes is Lanes.K else unroll
        self.box_multiples = [1 + pairs_items, *self.multiples[1:-1], self.run]
        self.x_channels_last = lanes is Lanes.BATCH or (lanes is Lanes.COLUMNS and is_channels_last(c.source))
        self.sizes = [c.groups, c.outputs, c.inputs, *c.positions]
        least = [c.lanes if lanes is Lanes.BATCH else 1, c.lanes if lanes is Lanes.COLUMNS else 1, 1, *self.multiples]
        self.smallest = list(map(min, self.sizes, least))
        self.smallest[3] += pairs_items

    def _columns(self, outputs: int) -> int:
        return int(ceil_div(outputs, self.c.lanes)) if self.lanes is Lanes.COLUMNS else outputs

    def _widening(self, outputs: int) -> float:
        return self.c.lanes * self._columns(outputs) / outputs if self.lanes is Lanes.COLUMNS else 1

    def _runs(self, extents: Sequence[Index], representative: Sequence[int]) -> tuple[list[Runs], list[Runs]]:
        axes = zip(self.c.dims, extents, representative, self.multiples, strict=True)
        x_runs = [dim.runs(n, usual, contiguous=multiple > 1, unfold=self.unfold) for dim, n, usual, multiple in axes]
        return x_runs, [Runs(1, 1, extent, 1) for extent in extents]

    def _reads_in_place(self, side: Correlation, is_left: bool) -> bool:
        """Whether the microkernel reads an operand as it lies. Its vectors must not pass the last channel."""
        if self.whole_patches or self.pairs_items or self.lanes is Lanes.K or side.prologue or side.is_padded:
            return False
        source, pitch = side.source, side.source.strides[-1] * side.dims[-1].down
        in_vectors = side.groups if self.lanes is Lanes.BATCH else 0 if is_left else side.inputs
        is_dense = source.pointer.dtype == side.dtype and in_vectors % side.lanes == 0 and is_channels_last(source)
        return is_dense and bool(abs(pitch) * side.dtype.itemsize <= _MOST_BYTES_APART)

    def _reading_cycles(self, side: Correlation, is_left: bool, channels: int, runs: Sequence[Runs]) -> float:
        if self._reads_in_place(side, is_left):
            return traffic([channels, *(axis.samples for axis in runs)], side.source.strides, side.dtype.itemsize) / 2
        return pack_cycles(side, channels, runs, self.x_channels_last if is_left else self.lanes is not Lanes.K)

    def _in_pieces(self, whole: Estimate, boxes: int, ending: float) -> Estimate:
        """Double the pieces for as long as more tasks repay the cycles of `ending` each one."""
        problem = self.c.problem
        room = max(MAX_SCRATCH_BYTES, (problem.x.size + problem.y.size) * self.c.dtype.itemsize // 2)
        best, affordable = whole, room // (FLOAT64.itemsize * problem.w.size)
        for pieces in (1 << power for power in range(1, min(boxes, affordable).bit_length())):
            option = Estimate(whole.cycles + whole.tasks * pieces * ending, whole.footprint, whole.tasks * pieces)
            # The largest team is unlikely, but worth a little, and more where it would otherwise wait for long tasks.
            price = 0 if best.tasks >= LARGEST_TEAM else 0.04 if best.cycles > _LONG_TASK * best.tasks else 0.005
            before, after = (_with_idle_cores(each).elapsed for each in (best, option))
            if best.tasks > LARGEST_TEAM or after >= before * (1 + price):
                break
            best = option
        return best

    def _step_costs(self, groups: int, outputs: int, channels: int, extents: Sequence[int]) -> StepCosts:
        c, steps = self.c, math.prod(map(ceil_div, extents, self.multiples))
        steps = steps // extents[0] * ceil_div(extents[0], 1 + self.pairs_items)
        products = ceil_div(groups, c.lanes) if self.lanes is Lanes.BATCH else groups
        each = self.tile.cycles(channels * c.taps, self._columns(outputs), steps) * current_machine().vector_cycles
        if self.lanes is Lanes.K and current_machine().target.vector_bytes >= _LINE_BYTES:
            each *= _LINE_PREMIUM
        sums = groups * outputs * channels * c.taps * self._widening(outputs)
        return StepCosts(products * (40 + each), 0, sums * c.dtype.itemsize + 16 * steps)

    def estimate(self, block: Sequence[int]) -> Estimate:
        c, itemsize = self.c, self.c.dtype.itemsize
        groups, outputs, channels, *extents = block
        if groups > 1 and (channels < c.inputs or outputs < c.outputs):
            return IMPOSSIBLE
        x_runs, gradient_runs = self._runs(extents, extents)
        step, weights = self._step_costs(groups, outputs, channels, extents), groups * outputs * channels * c.taps
        cycles = 400 + step.box + self._reading_cycles(c, True, groups * channels, x_runs)
        cycles += self._reading_cycles(self.gradient, False, groups * outputs, gradient_runs)
        samples = channels * math.prod(axis.samples for axis in x_runs) + outputs * math.prod(extents)
        cycles += self.pairs_items * 1.5 * groups * samples / c.lanes
        counts = list(map(ceil_div, self.sizes, block))
        blocks, boxes = math.prod(counts[:3]), math.prod(counts[3:])
        cycles *= effective_blocks(self.sizes, block)
        taps = [dim.taps for dim in c.dims]
        storing = traffic([groups, outputs, channels, *taps], c.weights.strides, itemsize)
        storing += weights * (0.1 if c.weights.strides[1] == 1 else 0.3)
        cycles += blocks * (storing + step.span)
        whole = Estimate(cycles, groups * samples * itemsize + step.footprint, blocks)
        return self._in_pieces(whole, boxes, weights * 2.5 + step.span)

    @cached_property
    def cost(self) -> float:
        rounding = self.c.tiles(self.multiples) / math.prod(map(ceil_div, self.c.positions, self.multiples))
        return float(self.estimate(self.sizes).cycles * rounding + 2000)

    def _sums(self, arena: Arena, groups: int, outputs: int, channels: int) -> tuple[View, int]:
        """Take scratch for a block's sums, with the axes (group, output, input, *taps). Return it and its size."""
        c = self.c
        row = round_up(groups, c.lanes) if self.lanes is Lanes.BATCH else outputs
        if self.lanes is Lanes.COLUMNS:
            row = round_up(row, c.lanes) if row <= 2 * c.lanes else padded_pitch(row, c.dtype)
        taps = TensorDesc.dense([dim.taps for dim in c.dims], c.dtype).strides
        group, size = channels * c.taps * row, channels * c.taps * row * groups
        if self.lanes is Lanes.BATCH:
            group, size = 1, group
        size = round_up(size, c.lanes)
        return View(arena.take(size, c.dtype), (group, 1, c.taps * row, *(stride * row for stride in taps))), size

    @property
    def cache_bytes(self) -> int:
        return current_machine().block_bytes

    @cached_property
    def block(self) -> tuple[list[int], Estimate]:
        c, tile = self.c, self.tile
        groups, width = (c.lanes if self.lanes is lanes else 1 for lanes in (Lanes.BATCH, Lanes.COLUMNS))
        multiples = [groups, tile.columns * width, tile.rows // math.gcd(tile.rows, c.taps), *self.box_multiples]
        largest = [1 if self.whole_patches else c.groups, *self.sizes[1:]]
        block, _ = choose_extents(
            largest, multiples, self.smallest, lambda block: _with_idle_cores(self.estimate(block)), self.cache_bytes
        )
        return block, self.estimate(block)

    def _step(
        self,
        c: Correlation,
        arena: Arena,
        x: Patch | View,
        gradient: Patch | View,
        sums: View,
        extents: Sequence[Index],
    ) -> Any:
        """Plan the calls of the microkernel, which here sum directly."""
        _, outputs, channels, *_ = self.block[0]
        strides = list(zip(position_strides(c, x), view_of(gradient).strides[1:], strict=True))
        by_axis = [tap_offsets(c, x, sums.strides[3:], axis, range(dim.taps)) for axis, dim in enumerate(c.dims)]
        each_channel = np.arange(channels)
        each_column = np.arange(0, outputs, c.lanes if self.lanes is Lanes.COLUMNS else 1)
        entry, unrolls = [*self.multiples[:-1], self.run], self.run > 1 and self.lanes is not Lanes.K
        apart = (stride if type(stride) is SymInt else Known(stride) for stride in strides[-1])
        return DirectSummation(
            self.tile,
            Positions.plan(arena, extents, entry, strides),
            Positions.plan(arena, [*extents[:-1], self.run], self.multiples, strides) if self.run > 1 else None,
            Unroll(Known(self.run), *apart) if unrolls else Unroll(),
            rows=Offsets.of(
                outer_sum([each_channel * view_of(x).strides[0], *(axis.in_patch for axis in by_axis)]),
                outer_sum([each_channel * sums.strides[2], *(axis.in_weights for axis in by_axis)]),
            ),
            columns=Offsets.of(each_column * view_of(gradient).strides[0], each_column),
        )

    def _job(
        self, c: Correlation, right: Correlation, scratch: Arena, boxes: tuple[EvenSplit, ...]
    ) -> WeightGradientJob:
        """Return the job that sums all boxes in one piece. `c` and `right` are the product's sides."""
        groups, outputs, channels, *usual = self.block[0]
        extents = [split.extent for split in boxes]
        x_runs, gradient_runs = self._runs(extents, usual)
        x: Patch | View = c.source
        gradient: Patch | View = right.source
        if not self._reads_in_place(c, is_left=True):
            x = plan_source(scratch, c, groups * channels, x_runs, extents, self.x_channels_last, self.whole_patches)
        if not self._reads_in_place(right, is_left=False):
            form = self.lanes is not Lanes.K, self.whole_patches
            gradient = plan_source(scratch, right, groups * outputs, gradient_runs, extents, *form)
        (sums, size), taps = self._sums(scratch, groups, outputs, channels), tuple(dim.taps for dim in c.dims)
        splits = tuple(map(Split.of, self.sizes, (groups, outputs, channels)))
        whole = [*(split.size % split.extent == 0 for split in splits), *[True] * len(taps)]
        route = plan_route((groups, outputs, channels, *taps), (c.weights.strides, sums.strides), whole)
        steps = math.prod(map(ceil_div, extents, self.multiples))
        return WeightGradientJob(
            output=GradientOutput(splits, taps, sums, c.weights, route),
            size=size,
            totals=scratch.take(size, double_width(c.dtype)),
            partials=None,
            boxes=boxes,
            round=(0, count_blocks(boxes)),
            boxes_per_total=maximum(_MAX_ADDITIONS // ceil_div(steps, KC), 1),
            dims=tuple((dim.down, dim.low) for dim in c.dims),
            x=x,
            gradient=gradient,
            packed=scratch.take_state(2),
            step=self._step(c, scratch, x, gradient, sums, extents),
            pairs_items=self.pairs_items,
        )

    def lower(self, c: Correlation, builder: Builder) -> None:
        scratch, (block, estimate) = Arena(Region.SCRATCH), self.block
        representative = list(map(Split.of, self.c.positions, block[3:]))
        alone = estimate._replace(tasks=count_blocks(representative))
        splits = fit_blocks(c.positions, representative, self.box_multiples, alone, self.cache_bytes)
        job = self._job(*_sides(c, self.exchanged), scratch, tuple(splits))
        blocks, boxes = count_blocks(job.output.splits), count_blocks(job.boxes)
        cycles, most = scaled(estimate.cycles, c.positions, self.c.positions), estimate.tasks // blocks
        pieces = minimum(most, boxes) if most > 1 else 1
        rounds = int(clamp(ceil_div(cycles // (blocks * pieces), _ROUND_CYCLES), 1, boxes // pieces))
        if most > 1 or rounds > 1:
            # Each round adds to the partial sums.
            dtype = double_width(c.dtype) if rounds > 1 else c.dtype
            room = Arena(Region.SHARED).take(blocks * pieces * job.size, dtype)
            job = job._replace(partials=Partials(room, job.size, pieces))
        for first, last in itertools.pairwise(boxes * number // rounds for number in range(rounds + 1)):
            builder.add(Stage(sum_piece, job._replace(round=(first, last - first)), blocks * pieces, cycles // rounds))
        if job.partials:
            slices, sums = Split.of(job.size, _SLICE), blocks * job.size
            builder.add(Stage(add_pieces, (job.partials, slices), blocks * slices.blocks, pieces * sums // 2))
            builder.add(Stage(store_total, (job.partials, job.output), blocks, sums))
