"""`depthwise`: layers with one input channel in each group, which have no sum over channels."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.dtypes import BYTES, INT64
from faltung.core.problem import Pass
from faltung.core.symbolic import concatenate
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.correlation import Correlation, Dim, is_channels_last
from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.blocks.pack import Runs
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.weight_gradient import WeightGradient
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import Index, Kernel, Known, Pointer, ceil_div, current_target, known_if_one, maximum
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.micro.gemm import KC, Lanes
from faltung.cpu.micro.offsets import Offsets, outer_sum
from faltung.cpu.micro.rows import OuterAxis, RowArgs, RowTile, row_microkernel
from faltung.cpu.micro.stencil import StencilArgs, StencilTile, stencil_microkernel
from faltung.cpu.runtime.memory import table

_LINE_VECTORS = (12, 10, 8, 7, 4, 1)
_ROW_OUTPUTS = (8, 7, 4)
_MAX_CHAIN = 7
# With several outputs to an input `direct` is a rival. Beside it the estimate is this hopeful, by the clock.
_MULTIPLIER_PREMIUM = 1.3
# A block that is transposed on its way in and out is a tenth quicker near the first-level cache (on Zen 5).
_TRANSPOSED_BYTES = 80 << 10


class StencilCall(NamedTuple):
    """The calls of `stencil_microkernel` for one block: one for each output of a group and each phase."""

    tile: StencilTile
    spacing: tuple[Index, Index]
    tap_stride: Index
    chains: Offsets
    phases: Pointer
    """For each phase, its offset in the sums, and then the first chain and the number of chains of each length."""
    phase_count: Index
    epilogue: Epilogue | None

    def __call__(self, k: Kernel, block: Block) -> None:
        views = block.patch, block.weights, block.bias or block.weights, block.sums
        strides = views[0].strides[0], views[1].strides[0], views[2].strides[0], views[3].strides[0]
        for output, number in k.grid([block.outputs, self.phase_count]):
            phase = self.phases + number * (1 + 2 * len(self.tile.chains))
            chains = tuple(self.chains.part(phase[1 + 2 * n], phase[2 + 2 * n]) for n in range(len(self.tile.chains)))
            weights, bias = block.weights.at(0, output).pointer, block.bias and block.bias.at(0, output).pointer
            arrays = block.patch.pointer, weights, bias, block.sums.at(0, output).pointer + phase[0]
            stencil = StencilArgs(
                *arrays, block.groups, strides, block.positions, self.spacing, chains, self.tap_stride
            )
            stencil_microkernel(k, self.tile, stencil._replace(epilogue=self.epilogue))


class Chains(NamedTuple):
    """How the taps of one axis fall into chains, for a tile whose outputs are `spacing` positions apart."""

    dim: Dim
    spacing: int
    longest: int

    @property
    def skip(self) -> int:
        """How many of a phase's taps lie between neighbours in a chain, plus one; 0 if none are neighbours."""
        step = abs(self.dim.shift_step) // math.gcd(self.dim.up, self.dim.shift_step)
        return self.spacing * self.dim.down // step if self.spacing * self.dim.down % step == 0 else 0

    def chains_of(self, taps: int) -> list[tuple[range, int]]:
        """Deal `taps` taps, in the order of their samples, into chains. Return their first taps, by length."""
        if not 0 < self.skip < taps:
            return [(range(taps), 1)] if taps else []
        found = []
        for start in range(self.skip):
            count = ceil_div(taps - start, self.skip)
            length, longer = divmod(count, ceil_div(count, self.longest))
            middle = start + longer * (length + 1) * self.skip
            found.append((range(start, middle, (length + 1) * self.skip), length + 1))
            found.append((range(middle, taps, length * self.skip), length))
        return [(firsts, length) for firsts, length in found if firsts]

    def census(self) -> Counter[int]:
        """How many chains of each length all phases have."""
        lengths: Counter[int] = Counter()
        for phase in range(self.dim.up):
            for firsts, length in self.chains_of(len(self.dim.phase_taps(phase))):
                lengths[length] += len(firsts)
        return lengths


class StencilSchedule(Schedule):
    """The stencil microkernel, whose tile is `vectors` vectors in a line along `axis`."""

    divides_positions = True

    def __init__(self, c: Correlation, along_channels: bool, axis: int, vectors: int) -> None:
        super().__init__(c)
        self.along_channels = self.across_groups = self.patch_channels_last = along_channels
        self.axis, self.vectors = axis, vectors
        multiples = [*[1] * (len(c.dims) - 1), 1 if along_channels else c.lanes]
        self.chains = Chains(
            c.dims[axis], multiples[axis], min(_MAX_CHAIN, current_target().registers - vectors - 1 - c.dot.by_halves)
        )
        self.census = self.chains.census()
        multiples[axis] *= vectors
        self.multiples, self.group_multiple = multiples, c.lanes if along_channels else 1
        self.unfold = [False if number == axis and max(self.census) > 1 else None for number in range(len(multiples))]
        self.can_finish = not (along_channels and c.groups % c.lanes)
        self.tile_cycles = c.phases * (8 + 1.2 * vectors) + c.taps / c.dims[axis].taps * sum(
            count * self._chain_cycles(length) for length, count in self.census.items()
        )

    def _chain_cycles(self, length: int) -> float:
        """Estimate a chain, as limited by the multiply-adds, their latency, the loads, or the width of issue."""
        products, loads = self.vectors * length, self.vectors + 2 * length - 1
        straddling = 1 if self.along_channels else 1.4
        return max(products / 2, 4 * length, loads * straddling / 2, (products + 2 * loads + 6) / 5)

    @property
    def cache_bytes(self) -> int:
        transposes = self.along_channels and not is_channels_last(self.c.source)
        return _TRANSPOSED_BYTES if transposes else super().cache_bytes

    @property
    def rank(self) -> float:
        """The cycles for each channel, by which the tiles of one layer are compared."""
        return self.c.tiles(self.multiples) * self.tile_cycles

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        each = 50 * self.c.phases + ceil_div(groups, self.group_multiple) * (entries * self.tile_cycles + 8)
        return float(outputs * each * (_MULTIPLIER_PREMIUM if self.c.outputs > 1 else 1))

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, StencilCall]:
        weights = packer.across_groups() if self.along_channels else packer.in_rows()
        c, lengths = self.c, tuple(sorted(self.census, reverse=True))
        direction = 1 if c.dims[self.axis].shift_step > 0 else -1
        in_weights, in_patch, phases, first = [], [], [], 0
        for offset, taps in layout.phases(weights):
            phases.append(offset)
            along, others = taps[self.axis], [*taps[: self.axis], *taps[self.axis + 1 :]]
            found = self.chains.chains_of(len(along.numbers))
            for length in lengths:
                heads = [head for firsts, size in found if size == length for head in firsts]
                in_weights.append(
                    outer_sum([along.in_weights[::direction][heads], *(axis.in_weights for axis in others)])
                )
                in_patch.append(outer_sum([along.in_patch[::direction][heads], *(axis.in_patch for axis in others)]))
                phases += [first, len(in_patch[-1])]
                first += len(in_patch[-1])
        epilogue = c.epilogue if self.writes_in_place else None
        tile = StencilTile(c.dot, self.vectors, lengths, self.along_channels, c.phase_taps > 2 * KC)
        in_source, in_sums = (stride * self.chains.spacing for stride in layout.position_strides[self.axis])
        tap_step = direction * self.chains.skip * c.dims[self.axis].phase_taps(0).step
        tap_stride = tap_step * weights.view.strides[3 + self.axis]
        chains = Offsets.of(concatenate(in_weights), concatenate(in_patch))
        # The distance between rows follows the input's size, and would compile a tile for each.
        spacing = Known(in_source) if self.axis == len(c.dims) - 1 else in_source, in_sums
        return weights, StencilCall(tile, spacing, Known(tap_stride), chains, table(phases), c.phases, epilogue)


class RowCall(NamedTuple):
    """The call of `row_microkernel` for one block. The fields after `tile` are the last ones of `RowArgs`."""

    tile: RowTile
    outer: tuple[OuterAxis, ...]
    row_samples: Index
    room: Pointer
    blank: Pointer
    zero_point: Pointer | None
    epilogue: Epilogue | None

    def __call__(self, k: Kernel, block: Block) -> None:
        source, weights = View(block.patch.pointer, block.patch.strides[1:]), block.weights
        targets = tuple(View(view.pointer, view.strides[2:-1]) for view in (block.sums, *block.operands))
        arrays = source, View(weights.pointer, weights.strides[3:]), block.bias and block.bias.pointer, targets
        box = block.groups, tuple(block.origins), tuple(block.counts)
        row_microkernel(k, self.tile, RowArgs._make((*arrays, *box, *self[1:])))


class RowSchedule(Schedule):
    """The row microkernel: a channels-last forward pass with no pack and no store."""

    divides_positions = True
    along_channels = across_groups = True
    most_cost_in_tile = math.inf

    def __init__(self, c: Correlation) -> None:
        super().__init__(c)
        row, self.multiples, self.group_multiple = c.dims[-1], [1] * len(c.dims), c.lanes
        most = current_target().registers - row.taps - 1 - c.dot.by_halves - c.precision.is_quantized
        self.width = min((n for n in _ROW_OUTPUTS if n <= most), key=self._row_cycles)
        self.entry_multiple = self.width

    @staticmethod
    def suits(c: Correlation) -> bool:
        row, plain = c.dims[-1], c.problem.padding_mode == "zeros" and not c.problem.fill
        is_ready = c.precision.is_quantized or (c.source.pointer.dtype in (c.dtype, *BYTES) and not c.prologue)
        is_dense = is_ready and c.source.strides[0] == 1 and c.groups % c.lanes == 0
        is_short = row.shift_step == 1 and row.down <= row.taps <= _MAX_CHAIN and c.taps <= KC
        return bool(c.problem.kind is Pass.FORWARD and plain and is_dense and is_short and not c.problem.in_place)

    def can_read_in_place(self, c: Correlation, writes_in_place: bool) -> bool:
        return writes_in_place and self.suits(c)

    def takes_operand(self, c: Correlation, operand: View) -> bool:
        return bool(operand.strides[0] == 1)

    def allowed_by(self, c: Correlation) -> Schedule:
        return self if super().allowed_by(c) is self else _best_line(self.c, along_channels=True).allowed_by(c)

    def _row_cycles(self, width: int) -> float:
        """Estimate one row of outputs for one vector of channels, with tiles of `width` outputs."""
        c, row = self.c, self.c.dims[-1]
        if row.positions < width:
            return math.inf if width > min(_ROW_OUTPUTS) else row.positions * c.taps * 4.0
        loads = (width - 1) * row.down + 2 * row.taps
        return row.tiles(width) * (c.taps / row.taps * (max(width * row.taps, 1.5 * loads) / 2 + 2) + 1.5 * width + 6)

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        # Neighbouring layers share out rows, so a block of only some channels reads what other cores have written.
        premium = 1 if groups == self.c.groups else 1.25
        return premium * groups / self.c.lanes * self._row_cycles(self.width) * entries / self.c.positions[-1]

    @property
    def block_multiples(self) -> list[int]:
        return [*super().block_multiples[:-1], 8 * self.width]

    @property
    def cache_bytes(self) -> int:
        """A block may outgrow the cache, since only a few of its rows are in use at a time."""
        return 4 * current_machine().second_level_bytes

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, RowCall]:
        c, (*outer, row) = layout.c, layout.c.dims
        lacking = maximum(-row.low, (row.positions - 1) * row.down + row.low + row.reach - row.samples)
        padding = row.taps // 2 if lacking <= row.taps // 2 else self.width * row.down + row.taps
        tile = RowTile(c.dot, self.width, row.taps, row.down, padding)
        reaches = tuple(OuterAxis(known_if_one(w.taps), w.down, known_if_one(w.shift_step), w.samples) for w in outer)
        room, blank = layout.arena.take(2 * c.taps, INT64), layout.arena.take(c.lanes, c.source.pointer.dtype)
        return packer.across_groups(), RowCall(tile, reaches, row.samples, room, blank, c.zero_point, c.epilogue)


class Depthwise(BlockedAlgorithm):
    name = "depthwise"

    def why_unsuitable(self, c: Correlation) -> str | None:
        if c.inputs == 1:
            return None
        side = "output" if c.problem.kind is Pass.GRAD_INPUT else "input"
        return f"each group sums over {c.inputs} channels, and it takes one ({side} channels / groups)"

    def output_schedules(self, c: Correlation) -> Sequence[Schedule]:
        if c.outputs == 1 and RowSchedule.suits(c) and (schedule := RowSchedule(c)).reads_in_place:
            return [schedule]
        return [_best_line(c, along_channels) for along_channels in (False, True)[: 1 + _fills_lanes(c)]]

    def weight_schedules(self, c: Correlation) -> Sequence[WeightGradient]:
        return [WeightGradient(c, lanes) for lanes in (Lanes.K, Lanes.BATCH if _fills_lanes(c) else Lanes.COLUMNS)]


def _best_line(c: Correlation, along_channels: bool) -> StencilSchedule:
    """Choose a tile down the columns or along the rows. Strided layers wait for memory, which delivers rows best."""
    last, row = len(c.dims) - 1, c.dims[-1]
    axes = [last] if last == 1 or (along_channels and row.up * row.down > 1) else [last - 1, last]
    schedules = (StencilSchedule(c, along_channels, axis, vectors) for axis in axes for vectors in _LINE_VECTORS)
    return min(schedules, key=lambda schedule: schedule.rank)


def _fills_lanes(c: Correlation) -> bool:
    """Whether vectors can run along the groups."""
    return c.outputs == 1 and 2 * c.groups >= c.lanes
