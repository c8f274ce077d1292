"""The kernels of `direct`: implicit matrix products, whose loads gather the windows.

The terms of a sum are numbered tap by tap, and within a tap channel by channel. Where there are several taps,
channels come in whole 16-byte vectors, so a load is either all samples or all padding, and can go to shared memory
asynchronously. Channel counts are run-time arguments, so layers that differ only in those share their code.
"""

import math
from typing import NamedTuple

import triton.language as tl

from faltung.cuda.language import Fixed, jit
from faltung.cuda.steps.dims import follow, steps_of, tap_of, taps_of
from faltung.cuda.steps.epilogue import CudaEpilogue, finish
from faltung.cuda.steps.factors import Factor, load_factor
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, array_channel, in_item, rows_at, span, tile_at
from faltung.cuda.steps.views import DeviceView, Multiple, Radix, element, size_of, split, unravel, write


class Terms(NamedTuple):
    """How the terms of a sum divide into blocks, and into taps and channels."""

    channels: Multiple
    """The channels of one group of the source."""
    runs: Radix
    """The runs in one tap."""
    run: Fixed[int]
    """So many neighbouring terms always share their tap. It is 0 if there is only one tap."""
    block: Fixed[int]

    @staticmethod
    def of(channels: int, taps: int, block: int) -> "Terms":
        run = 0 if taps == 1 else block if channels % block == 0 else math.gcd(channels, 16)
        return Terms(Multiple.of(channels), Radix.of(channels // run if run else 1), run, block)


@jit
def _terms_at(terms: Terms, block: tl.tensor, taps: tl.tensor, across: tl.constexpr) -> tl.tuple:
    """The tap and the channel of each term of a block, and whether it exists. A tap that all share is a scalar."""
    if terms.run == 0:
        tap, channel = tl.cast(0, tl.int32), span(block, terms.block, across)
        exists = (channel < size_of(terms.channels)) & (taps > 0)
    elif terms.run == terms.block:
        tap, run = split(block, (terms.runs,))
        channel, exists = span(run[0], terms.block, across), tap < taps
    else:
        numbers = span(block, terms.block, across)
        tap, run = split(numbers // terms.run, (terms.runs,))
        channel, exists = run[0] * terms.run + numbers % terms.run, tap < taps
    return tap, channel, exists


class ProductJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    terms: Terms
    source: Factor
    weights: Factor
    weight_rows: Multiple
    """The length of the weights' first axis, for one group."""
    weight_columns: Multiple
    pieces: Radix
    steps: int
    """The blocks of terms in one piece."""
    is_split: Fixed[bool]
    transposed: Fixed[bool]
    precision: Fixed[str]
    summation: Summation
    epilogue: CudaEpilogue


@jit
def multiply_windows(
    source: tl.tensor, weights: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: ProductJob
) -> None:
    """Multiply (positions by terms) with (terms by the result's channels)."""
    program, piece = tl.program_id(0), 0
    if job.is_split:
        program, indices = split(program, (job.pieces,))
        piece = indices[0]
    tile = tile_at(job.tiling, program, True)
    taps = taps_of(job.dims, tile.places, tile.phases)
    channels, rows, columns = size_of(job.terms.channels), size_of(job.weight_rows), size_of(job.weight_columns)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    count = job.steps
    if job.transposed and not job.is_split:
        count = tl.maximum(tl.cdiv(taps.total * channels, job.terms.block), 1)
    # Unless it knows that a loop runs, Triton 3.6 makes each of its products wait for the one before.
    tl.assume(count > 0)
    for step in range(count):
        number, channel, exists = _terms_at(job.terms, piece * job.steps + step, taps.total, True)
        positions, real = follow(job.dims, taps, number, tile.live_rows & exists)
        pointers = element(source, job.source.view, tile.item, tile.group * channels + channel, positions)
        windows = load_factor(pointers, real, job.source)
        number, channel, exists = _terms_at(job.terms, piece * job.steps + step, taps.total, False)
        tap = tap_of(job.dims, taps, steps_of(job.dims, taps, number))
        row, column = (channel, tile.channel) if job.transposed else (tile.channel, channel)
        pointers = element(weights, job.weights.view, tile.group * rows + row, column, tap)
        factors = load_factor(pointers, exists & (row < rows) & (column < columns), job.weights)
        subtotal = tl.dot(windows, factors, subtotal, input_precision=job.precision, out_dtype=subtotal.dtype)
        total, subtotal = carry(total, subtotal, step, job.summation)
    total = settle(total, subtotal, job.summation)
    if not job.tiling.along_channels:
        total = tl.trans(total)
    tile = tile_at(job.tiling, program, job.tiling.along_channels)
    if job.is_split:
        tile = in_item(tile, tile.item + piece * job.tiling.batch)
    finish(total, tile, array_channel(job.tiling, tile), bias, residual, result, job.epilogue)


class GradientProductJob(NamedTuple):
    tiling: Tiling
    """The tiling of the output's gradient. A piece is a run of its tiles."""
    dims: tl.tuple
    terms: Terms
    term_blocks: Radix
    source: Factor
    gradient: Factor
    """If it is dense and channels-last, it is viewed as a matrix of rows by channels."""
    partials: DeviceView
    rows: int
    steps: int
    group_sources: Multiple
    group_results: Multiple
    kernel: Fixed[tuple[int, ...]]
    precision: Fixed[str]
    summation: Summation


@jit
def multiply_positions(source: tl.tensor, gradient: tl.tensor, partials: tl.tensor, job: GradientProductJob) -> None:
    """Multiply (terms by positions) with (positions by the gradient's channels), over one piece of the positions."""
    program, term_block = split(tl.program_id(0).to(job.tiling.index_type), (job.term_blocks,))
    head = tile_at(job.tiling, program, True)
    piece = split(program, (job.tiling.channel_blocks,))[0] // job.tiling.groups
    number, channel, exists = _terms_at(
        job.terms, term_block[0], taps_of(job.dims, head.places, head.phases).total, False
    )
    source_channel = head.group * size_of(job.terms.channels) + channel
    total = tl.zeros((job.terms.block, job.tiling.tile_channels), job.summation.dtype)
    subtotal = total
    tl.assume(job.steps > 0)
    for step in range(job.steps):
        block = piece * job.steps + step
        item, places = rows_at(job.tiling, block, True)
        taps = taps_of(job.dims, places, head.phases)
        positions, real = follow(job.dims, taps, number, (item < job.tiling.batch) & exists)
        windows = load_factor(element(source, job.source.view, item, source_channel, positions), real, job.source)
        if len(job.gradient.view.strides) == 2:
            outer, inner = span(block, job.tiling.tile_rows, False), ()
            live_rows = outer < job.rows
        else:
            outer, inner = rows_at(job.tiling, block, False)
            live_rows = outer < job.tiling.batch
        pointers = element(gradient, job.gradient.view, outer, array_channel(job.tiling, head), inner)
        factors = load_factor(pointers, live_rows & head.live_channels, job.gradient)
        subtotal = tl.dot(windows, factors, subtotal, input_precision=job.precision, out_dtype=subtotal.dtype)
        total, subtotal = carry(total, subtotal, step, job.summation)
    _beyond, tap = unravel(number, job.kernel)
    results = size_of(job.group_results)
    output = (piece * job.tiling.groups + head.group) * results + head.channel
    wanted = (head.channel < results) & (channel < size_of(job.group_sources)) & exists
    write(element(partials, job.partials, output, channel, tap), settle(total, subtotal, job.summation), wanted)
