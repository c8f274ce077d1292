"""`generic`: sums on the ordinary cores, for any rank, type and strides. Narrow groups share loads along a strip."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import triton.language as tl

from faltung.core.dtypes import is_float
from faltung.cuda.kernels.convolution import ConvWork, CudaConvolution
from faltung.cuda.language import Fixed, ceil_div, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import vectorised
from faltung.cuda.steps.dims import CudaDim, phases_of, tap_of, taps_of
from faltung.cuda.steps.epilogue import CudaEpilogue, Output, finish
from faltung.cuda.steps.split_k import Pieces, add_pieces, partial_sums
from faltung.cuda.steps.strips import Strip, first_steps, read_run
from faltung.cuda.steps.sums import Summation, carry, settle, sum_rows
from faltung.cuda.steps.tiling import Tiling, moved, neighbour, own_tile, tile_at, tile_of
from faltung.cuda.steps.views import DeviceView, element, lies_along_channels, read, size_of, split, unravel, write

# Up to this many channels in a group, a matrix product's tiles would be mostly empty. Filling them with other groups
# would multiply those by zeros, and so spread their NaN.
_NARROW_GROUP = 8
_SHORT_STRIP, _LONGEST_RUN = 4, 8
# A weight gradient keeps a set of sums for each tap of a task.
_MOST_TAPS_HELD = 9
_UNROLLED_PRODUCTS = 80
# A load with its address and its mask, where a thread moves one element at a time, and where a vector of them.
_LOAD_INSTRUCTIONS = {False: 6, True: 2}
_PROGRAMS_PER_PROCESSOR = 8


class SlideJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    strip: Strip
    source: DeviceView
    weights: DeviceView
    terms: Fixed[int]
    """The length of the loop: the runs of taps, times a group's input channels."""
    group_sources: Fixed[int]
    group_results: Fixed[int]
    transposed: Fixed[bool]
    fill: Fixed[float]
    unroll: Fixed[int]
    summation: Summation
    epilogue: CudaEpilogue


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
    taps = taps_of(job.dims, tile.places, tile.phases)
    group, member = _divide(tile.channel, job.group_results)
    totals = (tl.zeros(tile.live.shape, job.summation.dtype),) * job.strip.results
    subtotals = totals
    for term in tl.range(job.terms, loop_unroll_factor=job.unroll):
        _beyond, runs = unravel(term // job.group_sources, job.strip.runs)
        steps, channel, exists = first_steps(job.strip, runs), group, taps.total > 0
        if job.group_sources > 1:
            channel = group * job.group_sources + term % job.group_sources
        for axis in tl.static_range(len(steps)):
            exists = exists & (steps[axis] < taps.counts[axis])
        samples = read_run(
            source, job.source, job.dims, job.strip, tile, taps, steps, channel,
            tile.live_rows & exists, job.fill, job.summation.dtype,
        )  # fmt: skip
        for tap in tl.static_range(job.strip.run):
            indices = tap_of(job.dims, taps, moved(steps, job.strip.axis, tap))
            is_tap = exists & (steps[job.strip.axis] + tap < taps.counts[job.strip.axis])
            if job.transposed:
                pointers = element(weights, job.weights, channel, member, indices)
            else:
                pointers = element(weights, job.weights, tile.channel, term % job.group_sources, indices)
            factor, grown = read(pointers, tile.live_channels & is_tap).to(job.summation.dtype), ()  # type: tl.tensor, tl.tuple
            for number in tl.static_range(job.strip.results):
                subtotal = subtotals[number] + samples[job.strip.uses[number * job.strip.run + tap]] * factor
                grown = grown + (tl.where(is_tap, subtotal, subtotals[number]) if job.strip.ragged else subtotal,)
            subtotals = grown
        totals, subtotals = _carry_each(totals, subtotals, term, job.summation)
    for number in tl.static_range(job.strip.results):
        total, own = (
            settle(totals[number], subtotals[number], job.summation),
            neighbour(job.tiling, tile, job.strip.axis, number),
        )
        finish(total, own, tile.channel, bias, residual, result, job.epilogue)


@jit
def _carry_each(totals: tl.tuple, subtotals: tl.tuple, step: tl.tensor, summation: Summation) -> tl.tuple:
    next_totals, next_subtotals = (), ()  # type: tl.tuple, tl.tuple
    for number in tl.static_range(len(totals)):
        total, subtotal = carry(totals[number], subtotals[number], step, summation)
        next_totals, next_subtotals = next_totals + (total,), next_subtotals + (subtotal,)
    return next_totals, next_subtotals


def _is_narrow(work: ConvWork, result: DeviceBuffer) -> bool:
    return work.groups > 1 and max(work.source.shape[1], result.shape[1]) <= _NARROW_GROUP * work.groups


def _strip(dims: Sequence[CudaDim], like: DeviceBuffer, wide: bool) -> tuple[Strip, int]:
    """Choose a strip and a tile size. A thread takes several channels, or else one position and a long strip."""
    strip, along_channels = Strip.of(dims, like, _SHORT_STRIP, _LONGEST_RUN), lies_along_channels(like)
    if like.shape[2 + strip.axis] > _SHORT_STRIP and (
        not along_channels or (strip.run > 3 and len(strip.offsets) <= 11)
    ):
        strip = Strip.of(dims, like, 2 * _SHORT_STRIP, _LONGEST_RUN)
    return strip, 512 if along_channels and not wide else 256


def _instructions(strip: Strip, like: DeviceBuffer) -> float:
    """Estimate the instructions that one product takes, loads included."""
    return 1 + (strip.loads + 1 / strip.results) * _LOAD_INSTRUCTIONS[lies_along_channels(like)]


def launch_sum_taps(program: CudaProgram, work: ConvWork, in_strips: bool) -> None:
    source, weights, output, dims, groups, transposed, fill, _ = work
    result, wide = output.result, output.accumulator.itemsize > 4
    sources, results = source.shape[1] // groups, result.shape[1] // groups
    if in_strips and lies_along_channels(result) and is_float(weights.dtype) and (results == 1 or not transposed):
        exchange = (1, 0, *range(2, len(weights.shape)))
        weights = vectorised(program, weights.permuted(exchange), output.accumulator).permuted(exchange)
    strip, elements = _strip(dims, result, wide) if in_strips else (Strip.of(dims, result, 1, 1), 512)
    # Short strips of unmixed channels leave registers for whole vectors of half precision.
    if in_strips and lies_along_channels(result) and len(strip.offsets) <= 6 and sources == results == 1:
        elements *= 2
    phases, terms = phases_of(dims, result.shape[2:]), sources * strip.steps
    tiling = Tiling.of(result, phases, elements=elements, strips=strip.lengths)
    summation = Summation.of(output.accumulator, result.dtype, terms, strip.run)
    if not is_float(summation.dtype):
        half = 1 << 8 * summation.dtype.itemsize - 1
        fill = (int(fill) + half) % (2 * half) - half
    unroll = terms if in_strips and terms * len(strip.uses) <= _UNROLLED_PRODUCTS else 1
    layer = terms, sources, results, transposed, fill, unroll, summation, output.epilogue()
    job = SlideJob(tiling, strip.guarded(dims), strip, DeviceView.of(source), DeviceView.of(weights), *layer)
    cycles = tiling.cycles(_instructions(strip, result) * terms * strip.run)
    program.launch(sum_taps, tiling.programs, (source, weights, *output.buffers), job, cycles=cycles)


class GenericGradientJob(NamedTuple):
    tiling: Tiling
    """The tiling of the output's gradient. A piece is a run of its tiles."""
    dims: tl.tuple
    strip: Strip
    source: DeviceView
    gradient: DeviceView
    partials: DeviceView
    steps: int
    group_sources: Fixed[int]
    group_results: Fixed[int]
    bundles: Fixed[int]
    bundle: Fixed[int]
    """A program sums this many runs of taps, and reads the gradient once for all of them."""
    summation: Summation


@jit
def sum_positions(source: tl.tensor, gradient: tl.tensor, partials: tl.tensor, job: GenericGradientJob) -> None:
    rest, bundle = unravel(tl.program_id(0).to(job.tiling.index_type), (job.bundles,))
    rest, channel_block = split(rest, (job.tiling.channel_blocks,))
    piece, members = unravel(rest, (job.group_sources,))
    member, first_run = members[0], bundle[0] * job.bundle
    head = tile_at(job.tiling, channel_block[0], job.tiling.along_channels)
    channel, _ = _divide(head.channel, job.group_results)
    if job.group_sources > 1:
        channel = channel * job.group_sources + member
    totals = (tl.zeros(head.live.shape, job.summation.dtype),) * (job.bundle * job.strip.run)
    subtotals = totals
    for step in range(job.steps):
        block = piece * job.steps + step
        tile = tile_of(job.tiling, block, (0, channel_block[0]), head.phases, job.tiling.along_channels)
        taps = taps_of(job.dims, tile.places, tile.phases)
        factors, lives, grown = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
        for number in tl.static_range(job.strip.results):
            own = neighbour(job.tiling, tile, job.strip.axis, number)
            factor = read(element(gradient, job.gradient, own.item, head.channel, own.positions), own.live)
            factors, lives = factors + (factor.to(job.summation.dtype),), lives + (own.live_rows,)
        for line in tl.static_range(job.bundle):
            _beyond, runs = unravel(first_run + line, job.strip.runs)
            samples = read_run(
                source, job.source, job.dims, job.strip, tile, taps, first_steps(job.strip, runs), channel,
                tile.live_rows, 0, job.summation.dtype,
            )  # fmt: skip
            for tap in tl.static_range(job.strip.run):
                subtotal = subtotals[line * job.strip.run + tap]
                for number in tl.static_range(job.strip.results):
                    more = subtotal + factors[number] * samples[job.strip.uses[number * job.strip.run + tap]]
                    subtotal = tl.where(lives[number], more, subtotal) if number > 0 else more
                grown = grown + (subtotal,)
        totals, subtotals = _carry_each(totals, grown, step, job.summation)
    row = piece * size_of(job.tiling.channels) + head.channel
    for index in tl.static_range(job.bundle * job.strip.run):
        sums = sum_rows(settle(totals[index], subtotals[index], job.summation), job.tiling.along_channels)
        beyond, runs = unravel(first_run + index // job.strip.run, job.strip.runs)
        indices = moved(first_steps(job.strip, runs), job.strip.axis, index % job.strip.run)
        is_tap = (beyond == 0) & (indices[job.strip.axis] < job.dims[job.strip.axis].taps)
        write(element(partials, job.partials, row, member, indices), sums, head.live_channels & is_tap)


def launch_sum_positions(program: CudaProgram, work: ConvWork, in_strips: bool) -> None:
    source, gradient, output, dims, groups, *_ = work
    (outputs, sources, *_), wide = output.result.shape, output.accumulator.itemsize > 4
    strip, elements = _strip(dims, gradient, wide) if in_strips else (Strip.of(dims, gradient, 1, 1), 512)
    tiling = Tiling.of(gradient, elements=elements, strips=strip.lengths)
    bundles = ceil_div(strip.steps, _MOST_TAPS_HELD // strip.run if in_strips else 1)
    bundle, tiles = ceil_div(strip.steps, bundles), sources * ceil_div(outputs, tiling.tile_channels) * bundles
    pieces = Pieces.of(ceil_div(tiling.rows, tiling.tile_rows), tiles, _PROGRAMS_PER_PROCESSOR * program.gpu.processors)
    summation = Summation.of(output.accumulator, output.result.dtype, pieces.steps, strip.results)
    partials = partial_sums(program, output.result, pieces, summation.dtype)
    views = DeviceView.of(source), DeviceView.of(gradient), DeviceView.of(partials)
    layer = sources, outputs // groups, bundles, bundle, summation
    job = GenericGradientJob._make((tiling, strip.guarded(dims), strip, *views, pieces.steps, *layer))
    cycles = tiling.cycles(pieces.steps * (bundle * strip.run * _instructions(strip, gradient) + 4))
    program.launch(sum_positions, pieces.number * tiles, (source, gradient, partials), job, cycles=cycles)
    add_pieces(program, partials, Output(output.result, summation.dtype))


class CudaGeneric(CudaConvolution):
    name: ClassVar[str] = "generic"

    def slide(self, program: CudaProgram, work: ConvWork) -> None:
        launch_sum_taps(program, work, _is_narrow(work, work.output.result))

    def weight_gradient(self, program: CudaProgram, work: ConvWork) -> None:
        launch_sum_positions(program, work, _is_narrow(work, work.factor))
