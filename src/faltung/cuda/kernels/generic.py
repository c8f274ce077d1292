"""`generic`: one sum for each element of the result, for any rank, type and strides."""

import math
from typing import ClassVar, NamedTuple

import triton.language as tl

from faltung.core.dtypes import is_float
from faltung.cuda.kernels.convolution import Convolution, Work
from faltung.cuda.language import Fixed, ceil_div, jit
from faltung.cuda.program import Program
from faltung.cuda.steps.epilogue import Epilogue, finish
from faltung.cuda.steps.pieces import Pieces, add_pieces, partial_sums
from faltung.cuda.steps.sums import Summation, carry, settle, sum_rows
from faltung.cuda.steps.tiling import Tiling, own_tile, tile_at
from faltung.cuda.steps.views import View, element, read, unravel, write
from faltung.cuda.steps.walks import follow, most_taps, phases_of, tap_of, taps_of

# Each term has an address and a mask of its own, and its weight is a gather.
_INSTRUCTIONS_PER_TERM = 16
_PROGRAMS_PER_PROCESSOR = 8


class SlideJob(NamedTuple):
    tiling: Tiling
    walks: tl.tuple
    source: View
    weights: View
    group_sources: Fixed[int]
    group_results: Fixed[int]
    transposed: Fixed[bool]
    fill: Fixed[float]
    unroll: Fixed[int]
    summation: Summation
    epilogue: Epilogue


@jit
def _divide(channel: tl.tensor, divisor: tl.constexpr) -> tl.tuple:
    """Quotient and remainder. Dividing by 1 would hide from the compiler that the channels are adjacent."""
    remainder = 0
    if divisor > 1:
        channel, remainder = channel // divisor, channel % divisor
    return channel, remainder


@jit
def sum_taps(
    source: tl.tensor, weights: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: SlideJob
) -> None:
    tile = own_tile(job.tiling)
    taps = taps_of(job.walks, tile.places, tile.phases)
    group, member = _divide(tile.channel, job.group_results)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for term in tl.range(job.group_sources * taps.total, loop_unroll_factor=job.unroll):
        tap = tap_of(job.walks, taps, term // job.group_sources)
        positions, real = follow(job.walks, taps, term // job.group_sources, tile.live_rows)
        channel = group
        if job.group_sources > 1:
            channel = group * job.group_sources + term % job.group_sources
        samples = read(element(source, job.source, tile.item, channel, positions), real & tile.live_channels)
        samples = samples.to(total.dtype)
        if job.fill != 0:
            samples = tl.where(real, samples, tl.full((1, 1), job.fill, total.dtype))
        if job.transposed:
            factors = element(weights, job.weights, channel, member, tap)
        else:
            factors = element(weights, job.weights, tile.channel, term % job.group_sources, tap)
        subtotal += samples * read(factors, tile.live_channels).to(total.dtype)
        total, subtotal = carry(total, subtotal, term, job.summation)
    finish(settle(total, subtotal, job.summation), tile, tile.channel, bias, residual, result, job.epilogue)


def launch_sum_taps(program: Program, work: Work, unroll: int, elements: int, instructions: float) -> None:
    source, weights, output, walks, groups, transposed, fill = work
    result = output.result
    tiling = Tiling.of(result, phases_of(walks, result.shape[2:]), elements=elements)
    sources, results = source.shape[1] // groups, result.shape[1] // groups
    terms = sources * most_taps(walks)
    summation = Summation.of(output.accumulator, result.dtype, terms)
    if not is_float(summation.dtype):
        half = 1 << 8 * summation.dtype.itemsize - 1
        fill = (int(fill) + half) % (2 * half) - half
    views = View.of(source), View.of(weights)
    job = SlideJob(tiling, walks, *views, sources, results, transposed, fill, unroll, summation, output.epilogue)
    buffers = source, weights, *output.buffers
    program.launch(sum_taps, tiling.programs, buffers, job, cycles=tiling.cycles(instructions * terms))


class GradientJob(NamedTuple):
    tiling: Tiling
    """Of the output's gradient. A piece is a run of its tiles."""
    walks: tl.tuple
    source: View
    gradient: View
    partials: View
    steps: int
    group_sources: Fixed[int]
    group_results: Fixed[int]
    kernel: Fixed[tuple[int, ...]]
    runs: Fixed[int]
    run: Fixed[int]
    """A program sums this many taps, and reads the gradient once for all of them."""
    summation: Summation


@jit
def sum_positions(source: tl.tensor, gradient: tl.tensor, partials: tl.tensor, job: GradientJob) -> None:
    blocks = (job.tiling.channels + job.tiling.tile_channels - 1) // job.tiling.tile_channels
    piece, task = unravel(tl.program_id(0).to(job.tiling.index_type), (job.group_sources, blocks, job.runs))
    member, block, first_tap = task[0], task[1], task[2] * job.run
    head = tile_at(job.tiling, block, job.tiling.along_channels)
    channel, _ = _divide(head.channel, job.group_results)
    if job.group_sources > 1:
        channel = channel * job.group_sources + member
    totals = (tl.zeros(head.live.shape, job.summation.dtype),) * job.run
    subtotals = totals
    for step in range(job.steps):
        tile = tile_at(job.tiling, (piece * job.steps + step).to(tl.int64) * blocks + block, job.tiling.along_channels)
        taps = taps_of(job.walks, tile.places, tile.phases)
        factors = read(element(gradient, job.gradient, tile.item, head.channel, tile.positions), tile.live)
        factors = factors.to(job.summation.dtype)
        next_totals, next_subtotals = (), ()  # type: tl.tuple, tl.tuple
        for index in tl.static_range(job.run):
            positions, real = follow(job.walks, taps, first_tap + index, tile.live_rows)
            samples = read(element(source, job.source, tile.item, channel, positions), real & tile.live_channels)
            subtotal = subtotals[index] + factors * samples.to(factors.dtype)
            total, subtotal = carry(totals[index], subtotal, step, job.summation)
            next_totals, next_subtotals = next_totals + (total,), next_subtotals + (subtotal,)
        totals, subtotals = next_totals, next_subtotals
    for index in tl.static_range(job.run):
        sums = sum_rows(settle(totals[index], subtotals[index], job.summation), job.tiling.along_channels)
        beyond, tap = unravel(first_tap + index, job.kernel)
        pointers = element(partials, job.partials, piece * job.tiling.channels + head.channel, member, tap)
        write(pointers, sums, head.live_channels & (beyond == 0))


def launch_sum_positions(program: Program, work: Work, longest_run: int, instructions: float) -> None:
    source, gradient, output, walks, groups, *_ = work
    outputs, sources, *kernel = output.result.shape
    tiling = Tiling.of(gradient, elements=512)
    runs = ceil_div(math.prod(kernel), longest_run)
    run = ceil_div(math.prod(kernel), runs)
    tiles = sources * ceil_div(outputs, tiling.tile_channels) * runs
    pieces = Pieces.of(ceil_div(tiling.rows, tiling.tile_rows), tiles, _PROGRAMS_PER_PROCESSOR * program.gpu.processors)
    summation = Summation.of(output.accumulator, output.result.dtype, pieces.steps)
    partials = partial_sums(program, output.result, pieces, summation.dtype)
    views = View.of(source), View.of(gradient), View.of(partials)
    job = GradientJob(
        tiling, walks, *views, pieces.steps, sources, outputs // groups, tuple(kernel), runs, run, summation
    )
    cycles = tiling.cycles(pieces.steps * (run + 2) * instructions)
    program.launch(sum_positions, pieces.number * tiles, (source, gradient, partials), job, cycles=cycles)
    add_pieces(program, partials, output.result)


class Generic(Convolution):
    name: ClassVar[str] = "generic"

    def slide(self, program: Program, work: Work) -> None:
        launch_sum_taps(program, work, unroll=1, elements=512, instructions=_INSTRUCTIONS_PER_TERM)

    def weight_gradient(self, program: Program, work: Work) -> None:
        launch_sum_positions(program, work, longest_run=1, instructions=_INSTRUCTIONS_PER_TERM)
