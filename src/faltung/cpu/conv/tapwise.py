"""A schedule of `direct` that multiplies no padding: one GEMM for each tap, on the positions where it meets samples.

A 3x3 window meets padding with a fifth of its taps on a 7x7 image, and with most of them under a large dilation.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from faltung.core.symbolic import concatenate
from faltung.cpu.blocks.correlation import Correlation, Dim, is_channels_last
from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.blocks.pack import Runs, samples_of
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.source import view_of
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, dot, known_if_one
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.gemm import LONG_SIDE, GemmArgs, Tile, Unroll, choose_tile, gemm_microkernel, unrolled
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.runtime.memory import table

# Beyond these limits it saves too little to be worth an estimate.
_MOST_TAPS, _MOST_LIVE_SHARE = 128, 0.93


class TapwiseCall(NamedTuple):
    """The calls of the GEMM microkernel for one block: in each phase, one to start the sums and one for each tap."""

    tile: Tile
    outputs: Offsets
    channels: Offsets
    unroll: Unroll
    phases: Pointer
    """Three numbers for each phase: its first entry of `taps`, their number, and its offset in the sums."""
    phase_count: Index
    taps: Offsets
    """For each tap, its offsets in the patch and in the weights."""
    shifts: Pointer
    """For each tap and axis, how far its sample lies after the block's first."""
    axes: tuple[tuple[Index, Index], ...]
    """For each axis, its stride and its samples."""
    live: Positions

    def __call__(self, k: Kernel, block: Block) -> None:
        columns = self.outputs.part(0, ceil_div(block.outputs, k.lanes(self.tile.dot.total)))
        steps = self.channels.part(0, block.channels // (self.tile.dot.k_pack * self.unroll.factor))
        for group, number in k.grid([block.groups, self.phase_count]):
            first_tap, taps, place = (self.phases[3 * number + n] for n in range(3))
            arrays = block.patch.at(group * block.channels), block.weights.at(group), block.sums.at(group)
            patch, weights, sums = (view.pointer for view in arrays)
            bias = block.bias and block.bias.at(group).pointer
            args = GemmArgs(patch, weights, sums + place, block.positions, columns, steps, self.unroll, bias, beta=1)
            with k.when(block.beta == 0):
                gemm_microkernel(k, self.tile, args._replace(steps=steps.part(0, 0), beta=0))
            for tap in k.range(first_tap, first_tap + taps):
                firsts, counts = self._live_box(block, tap)
                in_patch, in_sums = (dot(firsts, strides) for strides in zip(*self.live.strides, strict=True))
                in_window, in_weights = self.taps.pair(tap)
                with k.when(math.prod(counts) > 0):
                    shifted = args._replace(left=patch + (in_patch + in_window), right=weights + in_weights)
                    rows = self.live.of_box(k, counts)
                    gemm_microkernel(k, self.tile, shifted._replace(sums=args.sums + in_sums, rows=rows))

    def _live_box(self, block: Block, tap: Index) -> tuple[list[Index], list[Index]]:
        """Return the first positions and the counts of the part of a block where a tap meets samples."""
        shifts, axes = self.shifts + tap * len(self.axes), zip(block.origins, block.counts, self.axes, strict=True)
        ranges = [
            samples_of(origin + shifts[axis], Runs(1, 1, count, down), samples)
            for axis, (origin, count, (down, samples)) in enumerate(axes)
        ]
        return [first for first, _ in ranges], [last - first for first, last in ranges]


def _live_share(dim: Dim) -> float:
    """Return the share of an axis's pairs of a position and a tap that meet a sample."""
    starts = dim.low + dim.offset(np.arange(dim.taps))
    first, last = (np.clip(-((starts - end) // dim.down), 0, dim.positions) for end in (0, dim.samples))
    return float(np.mean(last - first)) / dim.positions


class TapwiseSchedule(Schedule):
    along_channels = patch_channels_last = divides_positions = True
    can_finish = False

    def __init__(self, c: Correlation) -> None:
        super().__init__(c)
        tile = choose_tile(c.dot, LONG_SIDE, ceil_div(c.outputs, c.lanes), c.input_packs)
        self.tile, self.multiples = replace(tile, shortens=True, in_panels=True), [1] * len(c.dims)
        self.output_multiple, self.channel_multiple = tile.columns * c.lanes, c.dot.k_pack * math.gcd(c.input_packs, 4)
        self.shares = list(map(_live_share, c.dims))

    @staticmethod
    def suits(c: Correlation) -> bool:
        """Whether the padding is zeros, and much of the work. Raw bytes count on meeting their zero point there."""
        has_zeros = c.problem.padding_mode == "zeros" and not c.problem.fill and not c.dot.takes_bytes
        is_deep = c.input_packs >= 2 * c.lanes and c.inputs % c.dot.k_pack == 0 and c.taps <= _MOST_TAPS
        return has_zeros and is_deep and 0 < math.prod(map(_live_share, c.dims)) <= _MOST_LIVE_SHARE

    def can_read_in_place(self, c: Correlation, writes_in_place: bool) -> bool:
        # Under a dilation, a patch would be mostly padding.
        is_dilated = c.dot.k_pack == 1 and any(abs(dim.shift_step) > 1 for dim in c.dims)
        return (
            c.source.pointer.dtype == c.dot.operands and not c.prologue and (is_dilated or is_channels_last(c.source))
        )

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        c, share = self.c, math.prod(self.shares)
        # A block that is shorter than an axis may lie clear of the padding or inside it, but the mean holds.
        vectors, live = ceil_div(outputs, c.lanes), share * entries
        each = self.tile.cycles(LONG_SIDE, vectors, channels // c.dot.k_pack) * (live + 1) / LONG_SIDE
        return float(groups * (c.taps * (each + 150 + 4 * live) + c.phases * self.tile.cycles(entries, vectors, 0)))

    def packing_cycles(self) -> float:
        return 0 if self.c.problem.prepared else 300 + current_machine().costs.packed_weight * self.c.problem.w.size

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, TapwiseCall]:
        c, weights = layout.c, packer.in_panels(self.output_multiple, by_tap=True)
        phases, in_patch, in_weights, shifts = list[Index](), [], [], list[tuple[int, ...]]()
        for place, axes in layout.phases(weights):
            in_patch.append(outer_sum([axis.in_patch for axis in axes]))
            in_weights.append(outer_sum([axis.in_weights for axis in axes]))
            phases += len(shifts), len(in_patch[-1]), place
            shifts += itertools.product(
                *(map(dim.offset, axis.numbers) for dim, axis in zip(c.dims, axes, strict=True))
            )
        channels, outputs = np.arange(0, layout.channels, c.dot.k_pack), np.arange(0, layout.outputs, c.lanes)
        left, right = channels * view_of(layout.source).strides[0], channels * weights.view.strides[2]
        unroll = unrolled(left, right, (False, True), [n for n in (4, 2) if n * c.dot.k_pack == self.channel_multiple])
        return weights, TapwiseCall(
            replace(self.tile, streams=True),
            Offsets.of(weights.output_offset(outputs), outputs * layout.sums.strides[1]),
            Offsets.of(left[:: unroll.factor], right[:: unroll.factor]),
            unroll,
            table(phases),
            c.phases,
            Offsets.of(concatenate(in_patch), concatenate(in_weights)),
            table(shifts),
            tuple((known_if_one(dim.down), dim.samples) for dim in c.dims),
            Positions.plan(layout.arena, layout.extents, self.multiples, layout.position_strides),
        )
