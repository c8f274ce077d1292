"""`direct`: an implicit matrix product, whose loads gather the windows.

The terms of a sum are numbered tap by tap, and within a tap channel by channel. Channels come in whole 16-byte
vectors, so a load is either all samples or all padding, and can go to shared memory asynchronously. A factor is loaded
the way round that it is multiplied: on sm_80, Triton 3.6 does not pipeline a load that is then transposed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import triton.language as tl

from faltung.core.dtypes import INT8, DType
from faltung.core.problem import ConvProblem, Pass
from faltung.cuda.device import LAUNCH_CYCLES
from faltung.cuda.kernels.blocks import BlockShape, DotArithmetic, blocks_for
from faltung.cuda.kernels.convolution import CudaConvolution, Work
from faltung.cuda.language import NARROW_LIMIT, Fixed, ceil_div, index_type, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import channels_last, copy, vectorised
from faltung.cuda.steps.epilogue import CudaEpilogue, Output, finish
from faltung.cuda.steps.pieces import Pieces, add_pieces, partial_sums
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, in_item, row_lanes, rows_at, span, tile_at
from faltung.cuda.steps.views import DeviceView, Radix, element, lies_along_channels, read, split, unravel, write
from faltung.cuda.steps.walks import follow, most_taps, phases_of, steps_of, tap_of, taps_of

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
def _multiply(
    left: tl.tensor, right: tl.tensor, sums: tl.tensor, dtype: tl.constexpr, precision: tl.constexpr
) -> tl.tensor:
    return tl.dot(left.to(dtype), right.to(dtype), sums, input_precision=precision, out_dtype=sums.dtype)


class ProductJob(NamedTuple):
    tiling: Tiling
    walks: tl.tuple
    source: DeviceView
    weights: DeviceView
    pieces: Radix
    steps: int
    """Of a piece."""
    is_split: Fixed[bool]
    channels: Fixed[int]
    """Of a group of the source, in whole vectors."""
    weight_rows: Fixed[int]
    """Of a group."""
    weight_columns: Fixed[int]
    transposed: Fixed[bool]
    depth: Fixed[int]
    dtype: Fixed[DType]
    precision: Fixed[str]
    summation: Summation
    epilogue: CudaEpilogue


@jit
def multiply_windows(
    source: tl.tensor, weights: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: ProductJob
) -> None:
    """(positions by terms) times (terms by the result's channels)."""
    program, piece = tl.program_id(0), 0
    if job.is_split:
        program, indices = split(program, (job.pieces,))
        piece = indices[0]
    tile = tile_at(job.tiling, program, True)
    taps = taps_of(job.walks, tile.places, tile.phases)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    # Unless it knows that a loop runs, Triton 3.6 makes each of its products wait for the one before.
    count = (
        job.steps
        if job.is_split or not job.transposed
        else tl.maximum(tl.cdiv(taps.total * job.channels, job.depth), 1)
    )
    tl.assume(count > 0)
    for step in range(count):
        number, channel = _terms(piece * job.steps + step, job.depth, job.channels, True)
        positions, real = follow(job.walks, taps, number, tile.live_rows & (number < taps.total))
        windows = read(element(source, job.source, tile.item, tile.group * job.channels + channel, positions), real)
        number, channel = _terms(piece * job.steps + step, job.depth, job.channels, False)
        tap = tap_of(job.walks, taps, steps_of(job.walks, taps, number))
        row, column = (channel, tile.channel) if job.transposed else (tile.channel, channel)
        pointers = element(weights, job.weights, tile.group * job.weight_rows + row, column, tap)
        factors = read(pointers, (number < taps.total) & (row < job.weight_rows) & (column < job.weight_columns))
        subtotal = _multiply(windows, factors, subtotal, job.dtype, job.precision)
        total, subtotal = carry(total, subtotal, step, job.summation)
    total = settle(total, subtotal, job.summation)
    if not job.tiling.along_channels:
        total = tl.trans(total)
    tile = tile_at(job.tiling, program, job.tiling.along_channels)
    if job.is_split:
        tile = in_item(tile, tile.item + piece * job.tiling.batch)
    finish(total, tile, tile.group * job.tiling.channels + tile.channel, bias, residual, result, job.epilogue)


class DirectGradientJob(NamedTuple):
    tiling: Tiling
    """Of the output's gradient. A piece is a run of its tiles."""
    walks: tl.tuple
    source: DeviceView
    gradient: DeviceView
    """As a matrix of rows by channels."""
    partials: DeviceView
    rows: int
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
    precision: Fixed[str]
    summation: Summation


@jit
def multiply_positions(source: tl.tensor, gradient: tl.tensor, partials: tl.tensor, job: DirectGradientJob) -> None:
    """(terms by positions) times (positions by the gradient's channels), over one piece of the positions."""
    blocks = job.tiling.groups * ((job.tiling.channels + job.tiling.tile_channels - 1) // job.tiling.tile_channels)
    piece, task = unravel(tl.program_id(0).to(job.tiling.index_type), (blocks, job.term_blocks))
    head = tile_at(job.tiling, task[0], True)
    number, channel = _terms(task[1], job.terms, job.channels, False)
    total = tl.zeros((job.terms, job.tiling.tile_channels), job.summation.dtype)
    subtotal = total
    tl.assume(job.steps > 0)
    for step in range(job.steps):
        block = piece * job.steps + step
        item, places = rows_at(job.tiling, block, True)
        taps = taps_of(job.walks, places, head.phases)
        positions, real = follow(job.walks, taps, number, item < job.tiling.batch)
        windows = read(element(source, job.source, item, head.group * job.channels + channel, positions), real)
        row = span(block, job.tiling.tile_rows, False)
        pointers = element(gradient, job.gradient, row, head.group * job.tiling.channels + head.channel, ())
        factors = read(pointers, (row < job.rows) & head.live_channels)
        subtotal = _multiply(windows, factors, subtotal, job.dtype, job.precision)
        total, subtotal = carry(total, subtotal, step, job.summation)
    beyond, tap = unravel(number, job.kernel)
    output = (piece * job.tiling.groups + head.group) * job.group_results + head.channel
    wanted = (head.channel < job.group_results) & (channel < job.group_sources) & (beyond == 0)
    write(element(partials, job.partials, output, channel, tap), settle(total, subtotal, job.summation), wanted)


@dataclass(frozen=True)
class CudaDirect(CudaConvolution):
    name: ClassVar[str] = "direct"
    block: BlockShape | None = None
    """Overrides the choice by estimated cost."""

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        arithmetic = DotArithmetic.of(
            problem.first.dtype, problem.second.dtype, problem.precision.accumulator, problem.precision.allows_tf32
        )
        terms = problem.w.size // (problem.w.shape[0] if problem.kind is Pass.FORWARD else problem.x.shape[1])
        if arithmetic is None or problem.precision.is_quantized:
            return f"the GPU has no matrix product for these sums of type {problem.precision.accumulator}"
        if problem.fill != 0:
            return "it pads with zeros only"
        if problem.kind is Pass.GRAD_WEIGHT:
            terms = problem.y.size // problem.y.shape[1]
        if terms >= (_MOST_BYTE_TERMS if arithmetic.dtype == INT8 else NARROW_LIMIT // 16):
            return f"its sums of {terms} terms are too long"
        return None

    def arithmetic(self, work: Work) -> DotArithmetic:
        arithmetic = DotArithmetic.of(work.source.dtype, work.factor.dtype, work.output.accumulator, work.tf32)
        assert arithmetic is not None
        return arithmetic

    def _best(
        self, work: Work, terms: int, tiles: Callable[[BlockShape], int], programs: int
    ) -> tuple[BlockShape, Pieces, float]:
        """With the cycles of one program. The sums are split where that makes up to so many `programs`."""
        arithmetic, result, options = self.arithmetic(work), work.output.result, []
        in_vectors = lies_along_channels(result) and result.shape[1] % 4 == 0
        is_wide = index_type(*(each.operand.size for each in (work.source, work.factor, result))).itemsize == 8
        blocks = blocks_for(self.gpu, arithmetic, result.dtype, terms, in_vectors, is_wide)
        for block in [self.block] if self.block else blocks:
            for wanted in (1, programs):
                pieces = Pieces.of(ceil_div(terms, block.depth), max(tiles(block), 1), wanted)
                cycles = block.cycles(self.gpu, arithmetic, pieces.steps)
                partials = 2 * pieces.number * result.operand.size * work.output.accumulator.itemsize
                adding = (LAUNCH_CYCLES + self.gpu.memory_cycles(partials)) * (pieces.number > 1)
                options.append(
                    (self.gpu.compute_cycles(tiles(block) * pieces.number, cycles) + adding, block, pieces, cycles)
                )
        return min(options)[1:]

    def slide(self, program: CudaProgram, work: Work) -> None:
        output, walks, groups, result = work.output, work.walks, work.groups, work.output.result
        arithmetic, phases = self.arithmetic(work), phases_of(walks, result.shape[2:])
        source, weights = (
            vectorised(program, work.source, arithmetic.dtype, groups),
            _weights(program, work, arithmetic),
        )
        channels = source.shape[1] // groups

        def tiling_of(block: BlockShape, target: DeviceBuffer = result) -> Tiling:
            lanes = row_lanes(target) if max(phases) == 1 else 1
            return Tiling.of(target, phases, (block.rows, block.columns), groups, lanes=lanes)

        choice = self._best(
            work, channels * most_taps(walks), lambda block: tiling_of(block).programs, self.gpu.processors
        )
        block, pieces, cycles = choice
        summation = block.summation(arithmetic, output.accumulator, result.dtype, pieces.steps)
        partials = partial_sums(program, result, pieces, summation.dtype)
        first = output if partials is result else Output(partials, summation.dtype)
        tiling = tiling_of(block, partials.items(0, result.shape[0]))
        views = DeviceView.of(source), DeviceView.of(weights), Radix.of(pieces.number), pieces.steps, pieces.number > 1
        layer = channels, weights.shape[0] // groups, weights.shape[1], work.transposed, block.depth
        job = ProductJob(tiling, walks, *views, *layer, *_dot(arithmetic), summation, first.epilogue(tiling.lanes))
        buffers = source, weights, *first.buffers
        program.launch(
            multiply_windows, tiling.programs * pieces.number, buffers, job, cycles, block.warps, block.stages
        )
        add_pieces(program, partials, output)

    def weight_gradient(self, program: CudaProgram, work: Work) -> None:
        output, groups, arithmetic = work.output, work.groups, self.arithmetic(work)
        source, gradient = (vectorised(program, each, arithmetic.dtype, groups) for each in (work.source, work.factor))
        order = (0, *range(2, len(gradient.shape)), 1)
        if not gradient.permuted(order).operand.is_contiguous:
            gradient = copy(program, gradient, program.scratch(channels_last(gradient.shape, gradient.dtype)))
        outputs, sources, *taps = output.result.shape
        channels, rows = source.shape[1] // groups, gradient.operand.size // gradient.shape[1]

        def tiles(block: BlockShape) -> int:
            term_blocks = ceil_div(channels * math.prod(taps), block.rows)
            return groups * ceil_div(gradient.shape[1] // groups, block.columns) * term_blocks

        block, pieces, cycles = self._best(work, rows, tiles, 2 * self.gpu.processors)
        tiling = Tiling.of(gradient, tile=(block.depth, block.columns), groups=groups)
        summation = block.summation(arithmetic, output.accumulator, output.result.dtype, pieces.steps)
        partials = partial_sums(program, output.result, pieces, summation.dtype)
        views = (
            DeviceView.of(source),
            DeviceView.of(gradient.viewed((rows, gradient.shape[1]), (gradient.shape[1], 1))),
            DeviceView.of(partials),
            rows,
        )
        layer = channels, sources, outputs // groups, tuple(taps), ceil_div(channels * math.prod(taps), block.rows)
        job = DirectGradientJob._make(
            (tiling, work.walks, *views, pieces.steps, *layer, block.rows, *_dot(arithmetic), summation)
        )
        buffers = source, gradient, partials
        program.launch(
            multiply_positions, tiles(block) * pieces.number, buffers, job, cycles, block.warps, block.stages
        )
        add_pieces(program, partials, Output(output.result, summation.dtype))


def _dot(arithmetic: DotArithmetic) -> tuple[DType, str]:
    return arithmetic.dtype, "tf32" if arithmetic.tf32 else "ieee"


def _weights(program: CudaProgram, work: Work, arithmetic: DotArithmetic) -> DeviceBuffer:
    """Tensor cores read half precision either way round, and other types along the terms.

    On the ordinary cores neighbouring threads take neighbouring results, which must then lie in different banks.
    """
    weights, dtype = work.factor, arithmetic.dtype
    if dtype.itemsize == 2 or arithmetic.on_tensor_cores != work.transposed:
        return vectorised(program, weights, dtype)
    exchange = (1, 0, *range(2, len(weights.shape)))
    return vectorised(program, weights.permuted(exchange), dtype, work.groups).permuted(exchange)
