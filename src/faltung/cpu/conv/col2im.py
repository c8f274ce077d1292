"""`col2im`: a transposed convolution as a GEMM over the channels alone, whose columns are then summed.

Each block makes the columns that reach its outputs, and each output gathers its own: no two tasks add to one place. The
GEMM has a row for every output channel and tap, so its tiles are full even with a single output channel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.problem import Pass
from faltung.core.symbolic import concatenate
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div
from faltung.cpu.micro.copy import padded_pitch
from faltung.cpu.micro.dot import PLAIN
from faltung.cpu.micro.gemm import GemmArgs, Tile, choose_tile, gemm_microkernel
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.runtime.memory import table


def _gathering(dtype: DType) -> Tile:
    """Return the tile that sums the columns, as a GEMM whose A is the number 1."""
    return Tile(PLAIN[dtype], 1, 8, channels_in_rows=True)


class Col2imCall(NamedTuple):
    """The two calls of the GEMM microkernel for one block: one makes the columns, and one sums them."""

    tile: Tile
    taps: Index
    rows: Offsets
    """For each output channel and tap, its offsets in the weights and in the columns."""
    samples: Positions
    sample_count: Index
    channels: Offsets
    columns: Pointer
    output_stride: Index
    one: Pointer
    origin: Offsets
    terms: Offsets
    phases: Pointer
    """Three numbers for each phase: its first entry of `terms`, its taps, and its offset in the sums."""
    phase_count: Index

    def __call__(self, k: Kernel, block: Block) -> None:
        rows, channels = self.rows.part(0, block.outputs * self.taps), self.channels.part(0, block.channels)
        samples = self.samples.of_box(k, [self.sample_count])
        for group in k.range(block.groups, nonempty=True):
            patch, weights = block.patch.at(group * block.channels).pointer, block.weights.at(group).pointer
            gemm_microkernel(k, self.tile, GemmArgs(weights, patch, self.columns, rows, samples, channels, beta=0))
            for output, number in k.grid([block.outputs, self.phase_count]):
                phase, columns = self.phases + 3 * number, self.columns + output * self.output_stride
                sums, terms = block.sums.at(group, output).pointer + phase[2], self.terms.part(phase[0], phase[1])
                bias = block.bias and block.bias.at(group, output).pointer
                args = GemmArgs(self.one, columns, sums, self.origin, block.positions, terms)
                gemm_microkernel(k, _gathering(sums.dtype), args._replace(bias=bias, beta=block.beta))


class Col2imSchedule(Schedule):
    along_channels = False
    can_finish = False

    def __init__(self, c: Correlation) -> None:
        super().__init__(c)
        self.multiples, self.unfold = [*[1] * (len(c.dims) - 1), c.lanes], [False] * len(c.dims)
        self.tile = choose_tile(c.dot, c.outputs * c.taps, 1000, c.inputs, channels_in_rows=True)

    def scratch_bytes(self, outputs: int, entries: int, runs: Sequence[Runs]) -> int:
        return int(outputs * self.c.taps * (math.prod(axis.samples for axis in runs) + 32) * self.c.dtype.itemsize)

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        c, vectors = self.c, ceil_div(math.prod(axis.samples for axis in runs), self.c.lanes)
        gathering = outputs * c.phases * (40 + _gathering(c.dtype).cycles(1, entries, c.taps / c.phases))
        # The columns pass through the second-level cache, and the blocks' overlap is multiplied twice.
        return groups * float(
            1.15 * self.tile.cycles(outputs * c.taps, vectors, channels) + gathering + 2 * outputs * c.taps * vectors
        )

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, Col2imCall]:
        c, patch, weights = self.c, layout.source, packer.in_rows()
        assert isinstance(patch, Patch)
        samples = math.prod(axis.samples for axis in patch.runs)
        pitch = padded_pitch(samples, c.dtype)
        taps = [np.arange(dim.taps) * stride for dim, stride in zip(c.dims, weights.view.strides[3:], strict=True)]
        in_weights = outer_sum([weights.output_offset(np.arange(layout.outputs)), *taps])
        column_strides = [pitch * math.prod(dim.taps for dim in c.dims[axis + 1 :]) for axis in range(len(c.dims))]
        terms, phases, first = [], list[Index](), 0
        for phase, axes in layout.phases(weights):
            pairs = zip(axes, column_strides, strict=True)
            terms.append(outer_sum([np.array(axis.numbers, int) * stride + axis.in_patch for axis, stride in pairs]))
            phases += first, len(terms[-1]), phase
            first += len(terms[-1])
        channels = np.arange(layout.channels)
        return weights, Col2imCall(
            self.tile,
            c.taps,
            Offsets.of(in_weights, np.arange(len(in_weights)) * pitch),
            Positions.plan(layout.arena, [samples], [c.lanes], [(1, 1)]),
            samples,
            Offsets.of(channels * weights.view.strides[2], channels * patch.view.strides[0]),
            layout.arena.take(len(in_weights) * pitch, c.dtype),
            c.taps * pitch,
            table([1], c.dtype),
            Offsets.of([0], [0]),
            Offsets.of([0] * first, concatenate(terms)),
            table(phases),
            c.phases,
        )


class Col2im(BlockedAlgorithm):
    name = "col2im"

    def why_unsuitable(self, c: Correlation) -> str | None:
        if c.problem.kind is not Pass.GRAD_INPUT:
            return "it is for transposed convolutions and input gradients"
        return None

    def output_schedules(self, c: Correlation) -> Sequence[Schedule]:
        return [Col2imSchedule(c)]
