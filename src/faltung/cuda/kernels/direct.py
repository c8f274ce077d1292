"""`direct`: an implicit matrix product, whose loads gather the windows.

The terms of a sum are numbered tap by tap, and within a tap channel by channel. Channels come in whole 16-byte
vectors, so a load is either all samples or all padding, and can go to shared memory asynchronously. A factor is loaded
the way round that it is multiplied: on sm_80, Triton 3.6 does not pipeline a load that is then transposed.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.problem import ConvProblem, Pass
from faltung.cuda.kernels.blocks import INT8, Block, blocks_for, factor_type
from faltung.cuda.kernels.convolution import Convolution, Work
from faltung.cuda.language import NARROW_LIMIT, Fixed, ceil_div, jit
from faltung.cuda.program import Program
from faltung.cuda.steps.copy import vectorised
from faltung.cuda.steps.epilogue import Epilogue, finish
from faltung.cuda.steps.pieces import Pieces, add_pieces, partial_sums
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, own_tile, span, tile_at
from faltung.cuda.steps.views import View, element, read, unravel, write
from faltung.cuda.steps.walks import follow, most_taps, phases_of, tap_of, taps_of

# The tensor cores' integer sums saturate instead of wrapping, which fewer products of bytes cannot reach.
_MOST_BYTE_TERMS = 1 << 17


@jit
def _terms(block: tl.tensor, size: tl.constexpr, channels: tl.constexpr, across: tl.constexpr) -> tl.tuple:
    """The tap and the channel of a block of terms. If they all share the tap, it is a scalar."""
    if channels % size == 0:
        tap, channel = block // (channels // size), span(block % (channels // size), size, across)
    else:
        terms = span(block, size, across)
        tap, channel = terms // channels, terms % channels
    return tap, channel


@jit
def _multiply(left: tl.tensor, right: tl.tensor, sums: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), sums, input_precision="ieee", out_dtype=sums.dtype)


class ProductJob(NamedTuple):
    tiling: Tiling
    walks: tl.tuple
    source: View
    weights: View
    channels: Fixed[int]
    """Of a group of the source, in whole vectors."""
    weight_rows: Fixed[int]
    """Of a group."""
    weight_columns: Fixed[int]
    transposed: Fixed[bool]
    depth: Fixed[int]
    dtype: Fixed[DType]
    summation: Summation
    epilogue: Epilogue


@jit
def multiply_windows(
    source: tl.tensor, weights: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: ProductJob
) -> None:
    """(positions by terms) times (terms by the result's channels)."""
    tile = tile_at(job.tiling, tl.program_id(0), True)
    taps = taps_of(job.walks, tile.places, tile.phases)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for step in range(tl.cdiv(taps.total * job.channels, job.depth)):
        number, channel = _terms(step, job.depth, job.channels, True)
        positions, real = follow(job.walks, taps, number, tile.live_rows & (number < taps.total))
        windows = read(element(source, job.source, tile.item, tile.group * job.channels + channel, positions), real)
        number, channel = _terms(step, job.depth, job.channels, False)
        tap = tap_of(job.walks, taps, number)
        row, column = (channel, tile.channel) if job.transposed else (tile.channel, channel)
        pointers = element(weights, job.weights, tile.group * job.weight_rows + row, column, tap)
        factors = read(pointers, (number < taps.total) & (row < job.weight_rows) & (column < job.weight_columns))
        subtotal = _multiply(windows, factors, subtotal, job.dtype)
        total, subtotal = carry(total, subtotal, step, job.summation)
    total = settle(total, subtotal, job.summation)
    if not job.tiling.along_channels:
        total = tl.trans(total)
    tile = own_tile(job.tiling)
    finish(total, tile, tile.group * job.tiling.channels + tile.channel, bias, residual, result, job.epilogue)


class GradientJob(NamedTuple):
    tiling: Tiling
    """Of the output's gradient. A piece is a run of its tiles."""
    walks: tl.tuple
    source: View
    gradient: View
    partials: View
    steps: int
    channels: Fixed[int]
    """Of a group of the source, in whole vectors."""
    group_sources: Fixed[int]
    group_results: Fixed[int]
    kernel: Fixed[tuple[int, ...]]
    term_blocks: Fixed[int]
    terms: Fixed[int]
    """In a block."""
    dtype: Fixed[DType]
    summation: Summation


@jit
def multiply_positions(source: tl.tensor, gradient: tl.tensor, partials: tl.tensor, job: GradientJob) -> None:
    """(terms by positions) times (positions by the gradient's channels), over one piece of the positions."""
    blocks = job.tiling.groups * ((job.tiling.channels + job.tiling.tile_channels - 1) // job.tiling.tile_channels)
    piece, task = unravel(tl.program_id(0).to(job.tiling.index_type), (blocks, job.term_blocks))
    head = tile_at(job.tiling, task[0], True)
    number, channel = _terms(task[1], job.terms, job.channels, False)
    total = tl.zeros((job.terms, job.tiling.tile_channels), job.summation.dtype)
    subtotal = total
    for step in range(job.steps):
        block = piece * job.steps + step
        item, places = unravel(span(block, job.tiling.tile_rows, True), job.tiling.sizes)
        taps = taps_of(job.walks, places, head.phases)
        positions, real = follow(job.walks, taps, number, item < job.tiling.batch)
        windows = read(element(source, job.source, item, head.group * job.channels + channel, positions), real)
        item, places = unravel(span(block, job.tiling.tile_rows, False), job.tiling.sizes)
        pointers = element(gradient, job.gradient, item, head.group * job.tiling.channels + head.channel, places)
        subtotal = _multiply(
            windows, read(pointers, (item < job.tiling.batch) & head.live_channels), subtotal, job.dtype
        )
        total, subtotal = carry(total, subtotal, step, job.summation)
    beyond, tap = unravel(number, job.kernel)
    row = (piece * job.tiling.groups + head.group) * job.group_results + head.channel
    wanted = (head.channel < job.group_results) & (channel < job.group_sources) & (beyond == 0)
    write(element(partials, job.partials, row, channel, tap), settle(total, subtotal, job.summation), wanted)


@dataclass(frozen=True)
class Direct(Convolution):
    name: ClassVar[str] = "direct"
    block: Block | None = None
    """Overrides the choice by estimated cost."""

    def declines(self, problem: ConvProblem) -> str | None:
        dtype = factor_type(problem.first.dtype, problem.second.dtype, problem.accumulator)
        terms = problem.w.size // (problem.w.shape[0] if problem.kind is Pass.FORWARD else problem.x.shape[1])
        if dtype is None:
            return f"the GPU has no matrix product for sums of type {problem.accumulator}"
        if problem.fill != 0:
            return "it pads with zeros only"
        if problem.kind is Pass.GRAD_WEIGHT:
            terms = problem.y.size // problem.y.shape[1]
        if terms >= (_MOST_BYTE_TERMS if dtype == INT8 else NARROW_LIMIT // 16):
            return f"its sums of {terms} terms are too long"
        return None

    def multiplies_in(self, work: Work) -> DType:
        dtype = factor_type(work.source.dtype, work.factor.dtype, work.output.accumulator)
        assert dtype is not None
        return dtype

    def _choices(self, work: Work) -> tuple[DType, list[Block]]:
        dtype = self.multiplies_in(work)
        return dtype, [self.block] if self.block else blocks_for(self.gpu, dtype, work.output.result.dtype)

    def slide(self, program: Program, work: Work) -> None:
        output, walks, groups, result = work.output, work.walks, work.groups, work.output.result
        dtype, blocks = self._choices(work)
        source, weights = vectorised(program, work.source, dtype, groups), vectorised(program, work.factor, dtype)
        channels = source.shape[1] // groups
        terms = channels * most_taps(walks)

        def tiling_of(block: Block) -> Tiling:
            return Tiling.of(result, phases_of(walks, result.shape[2:]), (block.rows, block.columns), groups)

        def cycles(block: Block) -> float:
            # Terms of several taps in one step cost an address and a mask for each vector.
            return block.cycles(self.gpu, dtype, terms) * (1.2 if channels % block.depth else 1)

        block = min(blocks, key=lambda block: self.gpu.compute_cycles(tiling_of(block).programs, cycles(block)))
        tiling = tiling_of(block)
        summation = block.summation(dtype, output.accumulator, result.dtype, ceil_div(terms, block.depth))
        layer = channels, weights.shape[0] // groups, weights.shape[1], work.transposed, block.depth, dtype
        job = ProductJob(tiling, walks, View.of(source), View.of(weights), *layer, summation, output.epilogue)
        buffers = source, weights, *output.buffers
        program.launch(multiply_windows, tiling.programs, buffers, job, cycles(block), block.warps, block.stages)

    def weight_gradient(self, program: Program, work: Work) -> None:
        output, groups = work.output, work.groups
        dtype, blocks = self._choices(work)
        source, gradient = (vectorised(program, buffer, dtype, groups) for buffer in (work.source, work.factor))
        outputs, sources, *kernel = output.result.shape
        channels, rows = source.shape[1] // groups, gradient.operand.size // gradient.shape[1]

        def split(block: Block) -> tuple[float, int, int, Pieces]:
            term_blocks = ceil_div(channels * math.prod(kernel), block.rows)
            tiles = groups * ceil_div(gradient.shape[1] // groups, block.columns) * term_blocks
            pieces = Pieces.of(ceil_div(rows, block.depth), tiles, 2 * self.gpu.processors)
            return block.cycles(self.gpu, dtype, pieces.steps * block.depth), tiles * pieces.number, term_blocks, pieces

        block = min(blocks, key=lambda block: self.gpu.compute_cycles(split(block)[1], split(block)[0]))
        cycles, programs, term_blocks, pieces = split(block)
        tiling = Tiling.of(gradient, tile=(block.depth, block.columns), groups=groups)
        summation = block.summation(dtype, output.accumulator, output.result.dtype, pieces.steps)
        partials = partial_sums(program, output.result, pieces, summation.dtype)
        views = View.of(source), View.of(gradient), View.of(partials)
        layer = channels, sources, outputs // groups, tuple(kernel), term_blocks, block.rows, dtype
        job = GradientJob(tiling, work.walks, *views, pieces.steps, *layer, summation)  # type: ignore[arg-type]
        buffers = source, gradient, partials
        program.launch(multiply_positions, programs, buffers, job, cycles, block.warps, block.stages)
        add_pieces(program, partials, output.result)
