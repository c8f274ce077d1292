"""`direct`: an implicit GEMM. The microkernel reads a patch of the input through offsets, with no unfolded copy.

`Direct` offers some `GemmSchedule`s. The chosen one plans a `GemmCall`, with which `blocks/macrokernel.py` calls the
microkernel of `micro/gemm.py` on each block.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.symbolic import concatenate
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.correlation import Correlation, is_channels_last
from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.blocks.pack import Runs
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.source import view_of
from faltung.cpu.blocks.weight_gradient import WeightGradient
from faltung.cpu.blocks.weights import Packer, Weights, reads_rows_in_place
from faltung.cpu.conv.tapwise import TapwiseSchedule
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, current_target
from faltung.cpu.jit.matrix_unit import MOST_ROWS
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.amx import SIDE, AmxConfig, amx_microkernel
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.dot import BFLOAT16_PAIRS, BYTE_PAIRS, DotProduct
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.micro.gemm import (
    KC,
    LONG_SIDE,
    UNROLLINGS,
    GemmArgs,
    Lanes,
    Tile,
    Unroll,
    choose_tile,
    gemm_microkernel,
    unrolled,
)
from faltung.cpu.micro.offsets import Offsets, outer_sum
from faltung.cpu.micro.saturation import StepSorter
from faltung.cpu.runtime.memory import table
from faltung.cpu.target import has_matrices

# With 32 channels in one set of the first-level cache, packing wins (on Zen 3).
_MAX_CHANNELS_PER_SET = 16
# From this many positions on, the tile is the same, and so are the packed weights.
_MANY_POSITIONS = 4
_LEAST_AMX_DEPTH = 3
# A step of `BYTE_PAIRS` takes this many times as long as one of `PAIRS`, which has half as many products (on Zen 3).
_BYTE_PAIR_STEP = 1.6
# Up to this size, prefetching prepared weights takes longer than waiting for them once.
_FEW_WEIGHT_BYTES = 40 << 10


class GemmCall(NamedTuple):
    """The calls of the GEMM microkernel for one block: one for each group and phase."""

    tile: Tile
    outputs: Offsets
    """For each output channel, or vector of them, its offsets in the weights and in the sums."""
    steps: Offsets
    unroll: Unroll
    phases: Pointer
    """Three numbers for each phase: its first step, its taps, and its offset in the sums."""
    phase_count: Index
    epilogue: Epilogue | None
    amx: AmxConfig | None = None
    sorter: StepSorter | None = None

    def __call__(self, k: Kernel, block: Block) -> None:
        order, lanes = (1, 1) if self.tile.channels_in_rows else (-1, k.lanes(self.tile.dot.total))
        rows, columns = (self.outputs.part(0, ceil_div(block.outputs, lanes)), block.positions)[::order]
        for group, number in k.grid([block.groups, self.phase_count]):
            first_step, taps, place = (self.phases[3 * number + n] for n in range(3))
            left, right = (block.weights.at(group).pointer, block.patch.at(group * block.channels).pointer)[::order]
            depth = taps * ceil_div(block.channels, self.tile.dot.k_pack)
            steps = self.steps.part(first_step, depth // self.unroll.factor)
            args = GemmArgs(left, right, block.sums.at(group).pointer + place, rows, columns, steps, self.unroll)
            bias = block.bias and block.bias.at(group).pointer
            operands = tuple(operand.at(group).pointer + place for operand in block.operands)
            args = args._replace(bias=bias, beta=block.beta, epilogue=self.epilogue, operands=operands)
            if self.sorter:
                safe, others = self.sorter(k, left, rows, steps, block.fresh)
                args = args._replace(steps=others, safe_steps=safe)
            if self.amx:
                amx_microkernel(k, self.tile, args, self.amx)
            else:
                gemm_microkernel(k, self.tile, args)


def _is_crowded(c: Correlation) -> bool:
    """Whether the input's channels fall into a few sets of the cache. A bucket of images is taken to be lucky."""
    way = current_machine().way_bytes
    harmful = 1 << (_MAX_CHANNELS_PER_SET * way // c.inputs).bit_length()
    if harmful > way or (len(c.problem.axes) > 1 and any(dim.loose for dim in c.dims)):
        return False
    # A signal's length changes from call to call, and with it the stride. The worst is assumed.
    return len(c.problem.axes) == 1 or bool(c.source.strides[0] * c.dtype.itemsize % harmful == 0)


class GemmSchedule(Schedule):
    """The GEMM microkernel, with vectors along positions and broadcast weights, or along output channels."""

    divides_positions = True
    unrolling: int | None = None
    """The K-packs in an entry of the steps, if not all of a `channel_multiple`."""

    def __init__(self, c: Correlation, along_channels: bool, unfold: bool | None = None) -> None:
        super().__init__(c)
        self.along_channels, self.unfold = along_channels, [unfold] * len(c.dims)
        self.multiples = [*[1] * (len(c.dims) - 1), 1 if along_channels else c.lanes]
        entries, steps = math.prod(map(ceil_div, c.positions, self.multiples)), c.input_packs * c.taps / c.phases
        sides = self._sides(c.outputs, entries if entries < _MANY_POSITIONS else LONG_SIDE)
        tile = choose_tile(c.dot, *sides, steps, channels_in_rows=not along_channels)
        self.tile = replace(tile, shortens=True, in_panels=along_channels)
        fills_half = along_channels and 2 * (c.outputs % c.lanes) == c.lanes > 2 and self.tile.columns == sides[1]
        self.tile = replace(self.tile, ends_in_half=fills_half)
        self.output_multiple = self.tile.columns * c.lanes if along_channels else self.tile.rows
        self.entry_multiple = self.tile.length
        longest = c.input_packs * c.phase_taps
        self.can_finish = longest <= 2 * KC and (fills_half or not (along_channels and c.outputs % c.lanes))
        is_deep = is_channels_last(c.source) or c.inputs >= 2 * c.lanes
        self.patch_channels_last = along_channels and (is_deep or c.dot.k_pack > 1)
        # Unrolled steps are cheapest along what is contiguous in the patch: its channels, or else a row's taps.
        row = c.dims[-1]
        neighbours = row.up == 1 and (along_channels or row.down == 1) and any(row.taps % n == 0 for n in (3, 4, 5, 7))
        self.channel_multiple = c.dot.k_pack
        if (self.patch_channels_last and (c.dot.k_pack == 1 or c.input_packs > 2)) or unfold or not neighbours:
            self.channel_multiple *= next((n for n in UNROLLINGS if c.input_packs % n == 0), 1)

    def takes_operand(self, c: Correlation, operand: View) -> bool:
        # Tiles along positions overlap at the ends of rows, so they could read a residual that they have overwritten.
        if operand.pointer.dtype != c.dtype or (c.problem.in_place and not self.along_channels):
            return False
        sizes = c.groups * c.outputs, *(dim.results for dim in c.dims)
        return all(size == 1 or a == b for size, a, b in zip(sizes, operand.strides, c.result.strides, strict=True))

    @property
    def cache_bytes(self) -> int:
        machine = current_machine()
        return machine.linear_block_bytes if self.patch_channels_last else machine.block_bytes

    def can_read_in_place(self, c: Correlation, writes_in_place: bool) -> bool:
        source, row = c.source, c.dims[-1]
        if source.pointer.dtype != c.dot.operands or any(self.unfold) or c.prologue or c.is_padded:
            return False
        if c.dot.k_pack > 1:
            return is_channels_last(source) and c.inputs % c.dot.k_pack == 0
        if self.along_channels:
            # Broadcasts take any strides, but without a pack to gather them the steps must follow each other in memory.
            return is_channels_last(source) or bool(row.reach == row.taps >= 8 and source.strides[-1] == 1)
        # Vectors must stay inside the rows.
        return bool(writes_in_place and c.taps <= 3 and source.strides[-1] == row.down == 1 and not _is_crowded(c))

    def _sides(self, outputs: int, entries: int) -> tuple[int, int]:
        """Return M and N of the product for a block."""
        return (entries, ceil_div(outputs, self.c.lanes)) if self.along_channels else (outputs, entries)

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        c = self.c
        cycles = self.tile.cycles(*self._sides(outputs, entries), ceil_div(channels, c.dot.k_pack) * c.taps / c.phases)
        return groups * c.phases * (40 + cycles)

    def packing_cycles(self) -> float:
        free = self.c.problem.prepared or (not self.along_channels and reads_rows_in_place(self.c))
        return 0 if free else 300 + current_machine().costs.packed_weight * self.c.problem.w.size

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, GemmCall]:
        weights = packer.in_panels(self.output_multiple) if self.along_channels else packer.in_rows()
        return weights, self.gemm_call(layout, weights)

    def gemm_call(self, layout: BlockLayout, weights: Weights) -> GemmCall:
        """Build the microkernel's tables of offsets."""
        c, order = self.c, -1 if self.along_channels else 1
        patch = view_of(layout.source)
        # A few channels at a time are innermost, to be unrolled. The steps for fewer channels are a prefix of the list.
        outer_channels = np.arange(0, layout.channels, self.channel_multiple)
        inner_channels = np.arange(0, self.channel_multiple, c.dot.k_pack)
        packs, inner = ceil_div(layout.channels, c.dot.k_pack), len(inner_channels)

        def listed(channel_stride: Index, taps: list[Any]) -> Any:
            return outer_sum([outer_channels * channel_stride, *taps, inner_channels * channel_stride])

        places, in_weights, in_patch = [], [], []
        for place, taps in layout.phases(weights):
            places.append(place)
            in_weights.append(listed(weights.view.strides[2], [axis.in_weights for axis in taps]))
            in_patch.append(listed(patch.strides[0], [axis.in_patch for axis in taps]))
        counts = np.array([len(offsets) // packs for offsets in in_patch])
        sizes = [self.unrolling or inner] if inner > 1 else [n for n in UNROLLINGS if not (counts % n).any()]
        left, right = (concatenate(in_weights), concatenate(in_patch))[::order]
        unroll = unrolled(left, right, (not self.along_channels, self.along_channels), sizes)
        firsts = (np.cumsum(counts) - counts) * packs // unroll.factor
        each = np.arange(0, layout.outputs, c.lanes if self.along_channels else 1)
        outputs = Offsets.of(weights.output_offset(each), each * layout.sums.strides[1])
        is_far = self.weight_bytes > (_FEW_WEIGHT_BYTES if c.problem.prepared else current_machine().block_bytes)
        streams = self.along_channels and c.phases == 1 and is_far
        tile, epilogue = replace(self.tile, streams=streams), c.epilogue if self.writes_in_place else None
        steps = Offsets.of(left[:: unroll.factor], right[:: unroll.factor])
        phases = [word for row in zip(firsts.tolist(), counts.tolist(), places, strict=True) for word in row]
        return GemmCall(tile, outputs, steps, unroll, table(phases), c.phases, epilogue)


class BytePairSchedule(GemmSchedule):
    """The GEMM microkernel on `BYTE_PAIRS`, after a scan of the block's samples, a vector of channels at a time."""

    # Longer entries would save instructions, but one large sample slows all of its entry.
    unrolling = 2

    def __init__(self, c: Correlation, along_channels: bool, unfold: bool | None) -> None:
        super().__init__(c, along_channels, unfold)
        self.channel_multiple = math.gcd(c.inputs, 32)

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        steps = channels // self.c.dot.k_pack * self.c.taps
        scan = entries * channels // self.channel_multiple * self.c.taps + 4 * steps
        return 80 + scan + self.tile.cycles(*self._sides(outputs, entries), _BYTE_PAIR_STEP * steps)

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, GemmCall]:
        weights, call = super().plan_microkernel(layout, packer)
        quads = call.unroll.factor
        run = self.channel_multiple // (quads * self.c.dot.k_pack)
        return weights, call._replace(sorter=StepSorter.plan(layout.arena, call.steps.length, quads, run))


def _amx_depth(c: Correlation) -> int:
    """Return how many K-packs one AMX instruction takes, or 0 if AMX cannot be used."""
    depths = (packs for packs in range(MOST_ROWS, _LEAST_AMX_DEPTH - 1, -1) if c.input_packs % packs == 0)
    if c.dot == BFLOAT16_PAIRS:
        return next(depths, 0) if current_machine().has_bfloat16_matrices and c.phases == 1 and not c.has_border else 0
    return next(depths, 0) if c.dot.takes_bytes and has_matrices(current_target()) else 0


def _suits(dot: DotProduct, c: Correlation) -> bool:
    if dot == BFLOAT16_PAIRS:
        return c.inputs % dot.k_pack == 0
    if dot == BYTE_PAIRS and (c.groups > 1 or c.inputs % 16):
        return False
    # With bytes, each phase would need a bias of its own.
    return not (dot.takes_bytes and (c.phases > 1 or c.has_border))


def _fills_vectors(c: Correlation) -> bool:
    """Whether vectors along the output channels are worth trying with the correlation's dot product."""
    is_slow = c.dot == BFLOAT16_PAIRS and not current_machine().has_bfloat16_vectors
    return not is_slow and 2 * c.outputs * c.dot.k_pack >= c.lanes


class AmxSchedule(GemmSchedule):
    """The AMX microkernel, with a run of positions in each tile. A run may pass a row's end, so it needs scratch."""

    def __init__(self, c: Correlation, unfold: bool | None) -> None:
        super().__init__(c, True, unfold)
        row, self.depth = c.dims[-1], _amx_depth(c)
        self.run = MOST_ROWS if row.loose else ceil_div(row.positions, ceil_div(row.positions, MOST_ROWS))
        self.multiples = [*self.multiples[:-1], self.run]
        self.tile = Tile(c.dot, SIDE, min(SIDE, ceil_div(c.outputs, c.lanes)))
        self.output_multiple, self.entry_multiple = self.tile.columns * c.lanes, SIDE
        self.channel_multiple, self.can_finish = self.depth * c.dot.k_pack, False

    def can_read_in_place(self, c: Correlation, writes_in_place: bool) -> bool:
        return False

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Estimate the tiles' loads, which set the pace: most rows come from the second-level cache."""
        steps, columns = ceil_div(channels, self.channel_multiple) * self.c.taps, self.tile.columns
        step = max(1.6 * (SIDE * self.run + columns * self.depth), SIDE * columns * MOST_ROWS)
        tiles = ceil_div(outputs, self.output_multiple) * (entries + entries % SIDE / 2) / SIDE
        return float(groups * (300 + tiles * (steps * step + 3 * SIDE * columns * self.run + 50)))

    def gemm_call(self, layout: BlockLayout, weights: Weights) -> GemmCall:
        amx = AmxConfig.of(self.run, self.depth, *layout.position_strides[-1])
        return super().gemm_call(layout, weights)._replace(amx=amx)


class Direct(BlockedAlgorithm):
    name = "direct"
    unfold: bool | None = None

    def output_schedules(self, c: Correlation) -> Sequence[Schedule]:
        along_channels = [
            (BytePairSchedule if dot == BYTE_PAIRS else GemmSchedule)(c.with_dot(dot), True, self.unfold)
            for dot in c.dots
            if _suits(dot, c)
        ]
        in_vectors = [each for each in along_channels if _fills_vectors(each.c)]
        return [
            GemmSchedule(c, False, self.unfold),
            *in_vectors,
            *(TapwiseSchedule(each.c) for each in in_vectors if not self.unfold and TapwiseSchedule.suits(each.c)),
            *(AmxSchedule(each.c, self.unfold) for each in along_channels if _amx_depth(each.c)),
        ]

    def weight_schedules(self, c: Correlation) -> Sequence[WeightGradient]:
        may_pair = BFLOAT16_PAIRS in c.dots and current_machine().has_bfloat16_vectors and c.positions[0] > 1
        pairings = (False, True) if may_pair else (False,)
        schedules = [
            WeightGradient(c, lanes, self.unfold, pairs) for pairs in pairings for lanes in (Lanes.COLUMNS, Lanes.K)
        ]
        if all(dim.is_pointwise for dim in c.dims):
            schedules += [WeightGradient(c, Lanes.COLUMNS, self.unfold, pairs, exchanged=True) for pairs in pairings]
        return schedules
