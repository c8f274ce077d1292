"""Nearest and linear resampling, and their gradients. The nearest to element i of y is `i * size // count` of x."""

import math
from typing import NamedTuple

import triton.language as tl

from faltung.core.coordinates import Coordinates
from faltung.core.dtypes import DType, accumulator_type
from faltung.cuda.language import Fixed, ceil_div, index_type, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, Radix, element, read, split, write


class ResampleJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView
    sources: tuple[int, ...]
    """The source's sizes."""
    repeats: tuple[Radix, ...]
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
        _beyond, steps = split(tl.cast(term, job.index_type), job.repeats)
        copies, real = (), tile.live  # type: tl.tuple, tl.tensor
        for axis in tl.static_range(len(job.sources)):
            start = tile.positions[axis].to(job.index_type) * job.sources[axis]
            copy = tl.cdiv(start, job.tiling.sizes[axis]) + steps[axis]
            copies, real = copies + (copy,), real & (copy * job.tiling.sizes[axis] < start + job.sources[axis])
        subtotal += read(element(y, job.source, tile.item, tile.channel, copies), real).to(total.dtype)
        total, subtotal = carry(total, subtotal, term, job.summation)
    total = settle(total, subtotal, job.summation)
    write(element(x, job.result, tile.item, tile.channel, tile.positions), total, tile.live)


def resample(program: CudaProgram, source: DeviceBuffer, result: DeviceBuffer, forward: bool) -> None:
    tiling, sources = Tiling.of(result), source.shape[2:]
    repeats = tuple(map(ceil_div, sources, tiling.sizes))
    terms = math.prod(repeats)
    index = index_type(*((have + 1) * (want + 1) for have, want in zip(sources, tiling.sizes, strict=True)))
    summation = Summation.of(accumulator_type(result.dtype), result.dtype, terms)
    job = ResampleJob(
        tiling,
        DeviceView.of(source),
        DeviceView.of(result),
        sources,
        tuple(map(Radix.of, repeats)),
        terms,
        index,
        summation,
    )
    program.launch(pick_nearest if forward else sum_copies, tiling.programs, (source, result), job)


class LinearJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView
    coordinates: tuple[Coordinates, ...]
    samples: tuple[int, ...]
    """The sizes of x."""
    sources: tuple[int, ...]
    repeats: tuple[Radix, ...]
    """The most sources that one result has along each axis."""
    terms: int
    forward: Fixed[bool]
    index_type: Fixed[DType]
    summation: Summation


@jit
def _place(job: LinearJob, axis: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """The coordinate of an element of y among the samples, times the divisor."""
    place = index * job.coordinates[axis].step + job.coordinates[axis].offset
    return tl.minimum(
        tl.maximum(place, 0), tl.cast(job.samples[axis] - 1, job.index_type) * job.coordinates[axis].divisor
    )


@jit
def sum_neighbours(source: tl.tensor, result: tl.tensor, job: LinearJob) -> None:
    """A sample and an element of y that lie less than one sample apart weigh 1 less their distance, in either pass."""
    tile = own_tile(job.tiling)
    firsts = ()  # type: tl.tuple
    for axis in tl.static_range(len(job.sources)):
        own = tile.positions[axis].to(job.index_type)
        if job.forward:
            firsts = firsts + (_place(job, axis, own) // job.coordinates[axis].divisor,)
        else:
            beyond = tl.maximum((own - 1) * job.coordinates[axis].divisor - job.coordinates[axis].offset, 0)
            firsts = firsts + (tl.where(own > 0, beyond // tl.maximum(job.coordinates[axis].step, 1), 0),)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for term in range(job.terms):
        _beyond, steps = split(tl.cast(term, job.index_type), job.repeats)
        others, real, weight = (), tile.live_rows, tl.full((1, 1), 1, total.dtype)  # type: tl.tuple, tl.tensor, tl.tensor
        for axis in tl.static_range(len(job.sources)):
            own, other = tile.positions[axis].to(job.index_type), firsts[axis] + steps[axis]
            sample, index = (other, own) if job.forward else (own, other)
            divisor = tl.cast(job.coordinates[axis].divisor, job.index_type)
            nearness = divisor - tl.abs(_place(job, axis, index) - sample * divisor)
            others, real = others + (other,), real & (nearness > 0) & (other < job.sources[axis])
            weight = weight * (nearness.to(total.dtype) / divisor.to(total.dtype))
        values = read(element(source, job.source, tile.item, tile.channel, others), real & tile.live_channels)
        total, subtotal = carry(total, subtotal + values.to(total.dtype) * weight, term, job.summation)
    total = settle(total, subtotal, job.summation)
    write(element(result, job.result, tile.item, tile.channel, tile.positions), total, tile.live)


def interpolate(
    program: CudaProgram, source: DeviceBuffer, result: DeviceBuffer, places: tuple[Coordinates, ...], forward: bool
) -> None:
    tiling, sources = Tiling.of(result), source.shape[2:]
    axes = list(zip(places, sources, tiling.sizes, strict=True))
    repeats = [
        2 if forward else min(2 * each.divisor // max(each.step, 1) + 2 if each.step else n, n) for each, n, _ in axes
    ]
    index = index_type(*(2 * (max(a, b) + 2) * max(each.step, each.divisor) for each, a, b in axes))
    summation = Summation.of(accumulator_type(result.dtype), result.dtype, terms := math.prod(repeats))
    shape = places, sources if forward else tiling.sizes, sources, tuple(map(Radix.of, repeats)), terms
    job = LinearJob(tiling, DeviceView.of(source), DeviceView.of(result), *shape, forward, index, summation)
    program.launch(sum_neighbours, tiling.programs, (source, result), job)
