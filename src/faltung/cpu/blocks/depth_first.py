"""Choosing the layers that run depth first, and their bands. In a *line* of layers, only the next reads each result."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from faltung.core.functions import chain_cost
from faltung.core.problem import ConvProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.bands import band_macrokernel
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.blocking import (
    MAX_SCRATCH_BYTES,
    Estimate,
    Split,
    choose_extents,
    count_blocks,
    effective_blocks,
    scaled,
)
from faltung.cpu.blocks.correlation import Arrangement, Correlation, correlation_of
from faltung.cpu.blocks.macrokernel import MacrokernelJob, Written
from faltung.cpu.blocks.schedule import Schedule
from faltung.cpu.blocks.sizing import most_parts, plan_job
from faltung.cpu.jit import Index, ceil_div, maximum, minimum, round_up
from faltung.cpu.machine import Machine, current_machine
from faltung.cpu.micro.copy import View, padded_pitch
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# With these, the layers' notes fit a thread's STATE_WORDS.
_MOST_LAYERS, _MOST_AXES = 4, 3
# Cycles that a byte costs on its way from one layer to the next: through the last-level cache, and through memory.
_FROM_CACHE, _FROM_MEMORY = 0.2, 0.8
# Arithmetic that takes this many times as long hides all of that.
_HIDING = 8
# Small blocks run this much slower than their estimates say, by the clock.
_PREMIUM = 1.1
_SHORTEST_ROW = 14


class BlockedLayer(NamedTuple):
    """A layer's algorithm, and the representative of its bucket of sizes."""

    algorithm: BlockedAlgorithm
    problem: ConvProblem

    @property
    def schedule(self) -> Schedule:
        """The schedule that the layer has when it runs alone."""
        schedule = self.algorithm.schedule(self.problem)
        assert isinstance(schedule, Schedule)
        return schedule


class Bands(NamedTuple):
    """How some layers run depth first, and the cycles that this saves."""

    schedules: Sequence[Schedule]
    extents: Sequence[int]
    """A band's extents, in positions of the last layer."""
    estimate: Estimate
    saving: float


def _block(schedule: Schedule, extents: Sequence[int]) -> list[int]:
    return [1 if schedule.whole_patches else schedule.c.groups, schedule.c.outputs, schedule.c.inputs, *extents]


def _reads(schedule: Schedule, extents: Sequence[Index], representative: Sequence[int]) -> list[Index]:
    """The samples that a block spans, along each axis."""
    runs = schedule.runs(
        schedule.rounded(list(map(maximum, extents, schedule.multiples))), schedule.rounded(representative)
    )
    return [axis.last + 1 for axis in runs]


def _extents(schedules: Sequence[Schedule], last: Sequence[int]) -> list[list[int]]:
    """Return each layer's extents for one band, at the representative sizes."""
    found = [list(last)]
    for reader, writer in zip(schedules[:0:-1], schedules[-2::-1], strict=True):
        wanted = map(max, _reads(reader, found[0], found[0]), writer.multiples)
        found.insert(0, list(map(min, wanted, writer.c.positions)))
    return found


def _finishing(c: Correlation) -> float:
    """Estimate the epilogue at one position. A schedule leaves it out, since it is the same for all its blocks."""
    vectors = c.groups * c.outputs / c.lanes
    return vectors * chain_cost(c.problem.epilogue.chain) / 2 * current_machine().vector_cycles


def _passing_cycles(writer: Schedule, reader: Schedule) -> float:
    """What it costs that a result leaves the core between two layers."""
    machine, result = current_machine(), writer.c.problem.result
    size = result.size * result.dtype.itemsize
    in_memory = min(max(2 * size / machine.shared_bytes - 0.5, 0), 1)
    cycles = size * (_FROM_CACHE + (_FROM_MEMORY - _FROM_CACHE) * in_memory)
    hidden = min((writer.cost + reader.cost) / (_HIDING * cycles), 1) ** 2
    return cycles * (1 - hidden)


def _arrangement(line: Sequence[BlockedLayer]) -> Arrangement | None:
    """Return the axes that any of the layers has, unmerged, or None if the layers order them differently."""
    orders = [[axis for axes in layer.schedule.c.arrangement for axis in axes] for layer in line]
    axes = sorted({axis for order in orders for axis in order})
    is_plain = len(axes) <= _MOST_AXES and all(order == sorted(order) for order in orders)
    return tuple((axis,) for axis in axes) if is_plain else None


@lru_cache(maxsize=256)
def _best_bands(line: tuple[BlockedLayer, ...], machine: Machine) -> Bands | None:
    alone = [layer.schedule for layer in line]
    passing = list(map(_passing_cycles, alone, alone[1:]))
    if not (all(passing) and (arrangement := _arrangement(line))):
        return None
    schedules = []
    for algorithm, problem in line:
        options = algorithm.output_schedules(correlation_of(Arrays.of(problem), arrangement))
        if not options:
            return None
        schedules.append(min(options, key=lambda schedule: schedule.cost))
    sizes, room = schedules[-1].c.positions, machine.linear_block_bytes

    def estimate(last: Sequence[int]) -> Estimate:
        cycles = footprint = 0.0
        for schedule, extents in zip(schedules, _extents(schedules, last), strict=True):
            c, whole = schedule.c, schedule.estimate(_block(schedule, extents))
            cycles += whole.cycles / effective_blocks(c.positions, extents) + _finishing(c) * math.prod(extents)
            footprint += whole.footprint
            if schedule is not schedules[0] and not schedule.reads_in_place:
                window = _window(c, _reads(schedule, extents, extents))
                footprint += window.size * window.dtype.itemsize
        bands, spilt = effective_blocks(sizes, last), max(1 - room / footprint, 0)
        cycles = (cycles + machine.costs.task * len(schedules)) * bands + spilt * sum(passing)
        return Estimate(cycles, footprint, math.prod(map(ceil_div, sizes, last)), bands)

    multiples = [*schedules[-1].multiples[:-1], round_up(_SHORTEST_ROW, schedules[-1].multiples[-1])]
    extents, best = choose_extents(sizes, multiples, list(map(min, sizes, multiples)), estimate, room)
    apart = sum(each.block[1].elapsed + _finishing(each.c) * math.prod(each.c.positions) for each in alone)
    saving = apart + sum(passing) - _PREMIUM * best.elapsed
    return Bands(schedules, extents, best, saving) if saving > 0 and best.footprint <= MAX_SCRATCH_BYTES / 2 else None


def _may_join(writer: BlockedLayer | None, reader: BlockedLayer | None) -> bool:
    """Whether two layers can share a window. With a padding mode, a mirrored sample could lie outside it."""
    if not (writer and reader and reader.problem.padding_mode == "zeros"):
        return False
    result = writer.problem.result
    return result.is_channels_last and 4 * result.size * result.dtype.itemsize >= current_machine().second_level_bytes


def divide(line: Sequence[BlockedLayer | None]) -> list[tuple[range, Bands | None]]:
    """Divide a line into the runs of layers that save most by going depth first. A layer that is None runs alone."""
    best: list[tuple[float, list[tuple[range, Bands | None]]]] = [(0, [])]
    for end in range(1, len(line) + 1):
        options = [(best[-1][0], [*best[-1][1], (range(end - 1, end), None)])]
        for start in reversed(range(max(end - _MOST_LAYERS, 0), end - 1)):
            if not _may_join(line[start], line[start + 1]):
                break
            if bands := _best_bands(tuple(line[start:end]), current_machine()):
                options.append((best[start][0] + bands.saving, [*best[start][1], (range(start, end), bands)]))
        best.append(max(options, key=lambda option: option[0]))
    return best[-1][1]


def _window(c: Correlation, extents: Sequence[int]) -> TensorDesc:
    """Describe the window that a layer reads, with the axes (channel, batch, *spatial)."""
    channels, dtype = c.groups * c.inputs, c.source.pointer.dtype
    pitch = padded_pitch(channels, dtype) if channels * dtype.itemsize % 1024 == 0 else channels
    return TensorDesc.dense([pitch, *extents], dtype, [*range(1, len(extents) + 1), 0])


def _divide_alike(jobs: Sequence[MacrokernelJob]) -> bool:
    """Whether all layers can take any part of a band along one and the same axis of positions."""
    axis, *others = {job.subdivision and job.subdivision.axis for job in jobs}
    if others or axis is None:
        return False
    return all(job.positions.multiples[axis] == 1 and job.subdivision and not job.subdivision.vetoes for job in jobs)


def _even_bands(size: Index, most: int, multiple: int) -> Split:
    """Split an axis into equal bands of up to `most` positions. Each has room for a tile, to which it may grow."""
    extent = round_up(ceil_div(size, ceil_div(size, most)), math.gcd(most, multiple))
    return Split.of(size, maximum(extent, min(most, multiple)))


def lower_bands(bands: Bands, layers: Sequence[Arrays], builder: Builder) -> None:
    """Add one stage for all `layers`. A window has room for the chosen band, and no band is larger."""
    scratch, jobs = Arena(Region.SCRATCH), list[MacrokernelJob]()
    arrangement = bands.schedules[0].c.arrangement
    most, target = list(bands.extents), None
    last = correlation_of(layers[-1], arrangement)
    sizes = last.positions
    splits = list(map(_even_bands, sizes, most, bands.schedules[-1].multiples))
    for number, usual in reversed(list(enumerate(_extents(bands.schedules, most)))):
        schedule = bands.schedules[number]
        c = schedule.adapt(correlation_of(layers[number], arrangement))
        c = replace(c, result=target or c.result)
        schedule, own_splits = schedule.allowed_by(c), splits
        if number:
            multiples = bands.schedules[number - 1].multiples
            most, extents = (
                list(map(maximum, _reads(schedule, each, usual), multiples))
                for each in (most, [split.extent for split in splits])
            )
            most = [
                n if type(dim.samples) is not int else min(n, dim.samples) for n, dim in zip(most, c.dims, strict=True)
            ]
            splits = [Split.of(dim.samples, minimum(n, dim.samples)) for n, dim in zip(extents, c.dims, strict=True)]
            window = _window(c, most)
            target = View(scratch.take(window.size, window.dtype), window.strides)
            c = replace(c, source=target)
        jobs.insert(0, plan_job(schedule, c, builder, scratch, _block(schedule, usual), own_splits, is_band=True))
    if not _divide_alike(jobs):
        jobs = [job._replace(subdivision=None) for job in jobs]
    cycles = scaled(bands.estimate.cycles, sizes, bands.schedules[-1].c.positions)
    writes = Written.of(last, (Split.of(last.groups, last.groups), *jobs[-1].splits[1:]))
    builder.add(Stage(band_macrokernel, tuple(jobs), count_blocks(writes.splits), cycles, writes, most_parts(jobs[-1])))
