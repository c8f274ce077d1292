"""Nearest-neighbour resampling, and its gradient. Element i of y shows element `i * size // count` of x."""

import math
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType, accumulator_type
from faltung.cuda.language import Fixed, ceil_div, index_type, jit
from faltung.cuda.program import Buffer, Program
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import View, element, read, unravel, write


class ResampleJob(NamedTuple):
    tiling: Tiling
    source: View
    result: View
    sources: tuple[int, ...]
    """The source's sizes."""
    repeats: tuple[int, ...]
    """The most sources that one result has along each axis."""
    terms: int
    index_type: Fixed[DType]
    summation: Summation


@jit
def pick_nearest(x: tl.tensor, y: tl.tensor, job: ResampleJob) -> None:
    tile = own_tile(job.tiling)
    nearest = ()  # type: tl.tuple
    for axis in tl.static_range(len(job.sources)):
        nearest = nearest + (tile.positions[axis].to(job.index_type) * job.sources[axis] // job.tiling.sizes[axis],)
    values = read(element(x, job.source, tile.item, tile.channel, nearest), tile.live)
    write(element(y, job.result, tile.item, tile.channel, tile.positions), values, tile.live)


@jit
def sum_copies(y: tl.tensor, x: tl.tensor, job: ResampleJob) -> None:
    tile = own_tile(job.tiling)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for term in range(job.terms):
        _beyond, steps = unravel(term, job.repeats)
        copies, real = (), tile.live  # type: tl.tuple, tl.tensor
        for axis in tl.static_range(len(job.sources)):
            start = tile.positions[axis].to(job.index_type) * job.sources[axis]
            copy = tl.cdiv(start, job.tiling.sizes[axis]) + steps[axis]
            copies, real = copies + (copy,), real & (copy * job.tiling.sizes[axis] < start + job.sources[axis])
        subtotal += read(element(y, job.source, tile.item, tile.channel, copies), real).to(total.dtype)
        total, subtotal = carry(total, subtotal, term, job.summation)
    total = settle(total, subtotal, job.summation)
    write(element(x, job.result, tile.item, tile.channel, tile.positions), total, tile.live)


def resample(program: Program, source: Buffer, result: Buffer, forward: bool) -> None:
    tiling, sources = Tiling.of(result), source.shape[2:]
    repeats = tuple(map(ceil_div, sources, tiling.sizes))
    terms = math.prod(repeats)
    index = index_type(*((have + 1) * (want + 1) for have, want in zip(sources, tiling.sizes, strict=True)))
    summation = Summation.of(accumulator_type(result.dtype), result.dtype, terms)
    job = ResampleJob(tiling, View.of(source), View.of(result), sources, repeats, terms, index, summation)
    program.launch(pick_nearest if forward else sum_copies, tiling.programs, (source, result), job)
