"""The task that all filters share: pack a block with its halo, compute it band by band, and store each band."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from faltung.core.dtypes import INT64
from faltung.core.filters import FilterPass, FilterProblem
from faltung.cpu.blocks.blocking import EvenSplit, count_blocks, locate
from faltung.cpu.filters.patch import RowPacking, pack_rows
from faltung.cpu.jit import Index, Kernel, Pointer, Value, dot, known_if_one, minimum, routine
from faltung.cpu.micro.copy import Route, View, copy, fill, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.builder import Stage
from faltung.cpu.runtime.memory import Arena


class Preparation(Protocol):
    """Work on a whole patch before its bands. It is a named tuple, as all parts of a job are."""

    def __call__(self, k: Kernel, patch: Pointer, length: Index) -> None: ...


class BandStep(Protocol):
    """Work on a band, given the patch from the band's first row on, and the band's outputs along each axis."""

    def __call__(self, k: Kernel, patch: View, box: Sequence[Index]) -> None: ...


class FilterAxis(NamedTuple):
    """An axis of the input and the result, or one of length 1 that a schedule adds, whose `number` is None."""

    number: int | None = None
    size: Index = 1
    outputs: Index = 1
    halo: Index = 0
    before: Index = 0
    mode: str = "replicate"
    strides: tuple[Index, Index] = (0, 0)
    """In the input and in the result."""


ONE_CHANNEL = FilterAxis(strides=(1, 1))


class FilterSchedule(NamedTuple):
    """How a filter is split into blocks, and what is done to each."""

    batch: Sequence[FilterAxis]
    """The axes of which a block has one element."""
    box: Sequence[FilterAxis]
    """The axes of a block, at least two. Bands split the first, and rows lie along the last."""
    channels: FilterAxis
    """An unfiltered axis that stays interleaved with the pixels of a row."""
    splits: Sequence[EvenSplit]
    band: Index
    patch: View
    cleared: Index
    """How many elements from the patch's start on a thread sets to zero before its first block."""
    preparations: tuple[Preparation, ...]
    steps: tuple[BandStep, ...]
    terms: Sequence[Pointer]
    """Where the steps leave each term's band, with the strides of the patch."""
    cycles: Index


def filter_axes(problem: FilterProblem) -> list[FilterAxis]:
    """Return the axes in the input's memory order, without idle ones, and with adjoining unfiltered ones merged."""
    x, result, axes = problem.x, problem.result, list[FilterAxis]()
    for n in sorted(range(len(x.shape)), key=lambda n: -abs(x.strides[n])):
        halo, strides = sum(each.taps[n] - 1 for each in problem.terms[0]), (x.strides[n], result.strides[n])
        axis = FilterAxis(n, x.shape[n], result.shape[n], halo, problem.before[n], problem.modes[n], strides)
        if not halo and axes and not axes[-1].halo and axes[-1].strides == tuple(step * axis.size for step in strides):
            size = axes.pop().size * axis.size
            axis = axis._replace(size=size, outputs=size)
        if halo or axis.size > 1:
            axes.append(axis)
    return axes


def in_box(filter_pass: FilterPass, box: Sequence[FilterAxis]) -> tuple[FilterPass, np.ndarray]:
    """Return the pass with the axes of a block, and the index of each of its taps among its weights."""
    taps = tuple(1 if axis.number is None else filter_pass.taps[axis.number] for axis in box)
    if filter_pass.footprint is None:
        return filter_pass._replace(taps=taps), np.empty(0, int)
    order = [axis.number for axis in box if axis.number is not None]
    indices = np.arange(np.prod(taps)).reshape(filter_pass.taps)
    indices = np.moveaxis(indices, order, range(len(order))).reshape(taps)
    footprint = np.frombuffer(filter_pass.footprint, bool)[indices].tobytes()
    return filter_pass._replace(taps=taps, footprint=footprint), indices


def footprint_of(filter_pass: FilterPass) -> np.ndarray:
    if filter_pass.footprint is None:
        return np.ones(filter_pass.taps, bool)
    return np.frombuffer(filter_pass.footprint, bool).reshape(filter_pass.taps)


class _FilterJob(NamedTuple):
    batch: tuple[EvenSplit, ...]
    batch_strides: tuple[tuple[Index, ...], tuple[Index, ...]]
    splits: tuple[EvenSplit, ...]
    halos: tuple[tuple[Index, Index], ...]
    """The part of each axis's halo that comes before the block, and the whole of it."""
    rows: RowPacking
    band: Index
    preparations: tuple[Preparation, ...]
    steps: tuple[BandStep, ...]
    epilogue_inputs: tuple[View, ...]
    result: View
    route: Route
    epilogue: Epilogue | None
    is_cleared: Pointer
    cleared: Index


@routine
def _filter_block(k: Kernel, task: Value, job: _FilterJob) -> None:
    k.is_glue()
    (starts, counts), items, patch = locate(task, job.batch + job.splits), len(job.batch), job.rows.target
    source, result = (
        view.pointer + dot(starts[:items], strides)
        for view, strides in zip((job.rows.source, job.result), job.batch_strides, strict=True)
    )
    starts, counts = starts[items:], counts[items:]
    # Passes also run over the gaps, where stale subnormal numbers would slow them down.
    with k.when(job.is_cleared[0] == 0):
        fill(k, patch.pointer, job.cleared, k.constant(0, patch.pointer.dtype))
        job.is_cleared[0] = 1
    origins = tuple(start - before for start, (before, _) in zip(starts, job.halos, strict=True))
    spans = tuple(count + halo for count, (_, halo) in zip(counts, job.halos, strict=True))
    pack_rows(k, job.rows._replace(source=View(source, job.rows.source.strides)), origins, spans)
    for prepare in job.preparations:
        prepare(k, patch.pointer, spans[0] * patch.strides[0])
    for row in k.range(0, counts[0], job.band, nonempty=True):
        box = [minimum(job.band, counts[0] - row), *counts[1:]]
        for step in job.steps:
            step(k, patch.at(row), box)
        target = View(result, job.result.strides).at(starts[0] + row, *starts[1:])
        copy(k, job.route, (*box, job.rows.channels), target, *job.epilogue_inputs, epilogue=job.epilogue)


def filter_stage(
    problem: FilterProblem, pointers: Sequence[Pointer], schedule: FilterSchedule, scratch: Arena
) -> Stage:
    (x, numbers, scale, result), arithmetic = pointers, problem.arithmetic
    box, patch, channels = schedule.box, schedule.patch, int(schedule.channels.size)
    source, target = (tuple(axis.strides[side] for axis in (*box, schedule.channels)) for side in range(2))
    row, prologue = schedule.splits[-1].extent + box[-1].halo, Epilogue.of(arithmetic.prologue, arithmetic.dtype)
    sides = [(channels, 1), source[-2:], *[(0, 0)] * (prologue is not None)]
    rows = RowPacking(
        View(x, source),
        patch,
        tuple(axis.size for axis in box),
        tuple(axis.mode for axis in box),
        known_if_one(channels),
        plan_route([row, channels], sides, [False, True], follow=1),
        prologue,
        numbers,
        scratch.take(2 * row, INT64),
    )
    inputs = [View(term, patch.strides) for term in schedule.terms]
    inputs += [View(scale, (0,) * len(target))] * (arithmetic.epilogue.inputs - len(inputs))
    limits = [schedule.band, *(split.extent for split in schedule.splits[1:]), channels]
    epilogue = Epilogue(arithmetic.epilogue, arithmetic.finishing or arithmetic.dtype, arithmetic.bounded)
    job = _FilterJob(
        tuple(EvenSplit.fixed(axis.size, 1) for axis in schedule.batch),
        (tuple(axis.strides[0] for axis in schedule.batch), tuple(axis.strides[1] for axis in schedule.batch)),
        tuple(schedule.splits),
        tuple((axis.before, axis.halo) for axis in box),
        rows,
        schedule.band,
        schedule.preparations,
        schedule.steps,
        tuple(inputs),
        View(result, target),
        plan_route(limits, [target, *(view.strides for view in inputs)], [*[False] * len(box), True]),
        epilogue if arithmetic.epilogue.steps else None,
        scratch.take_state(1),
        schedule.cleared,
    )
    return Stage(_filter_block, job, count_blocks(job.batch + job.splits), schedule.cycles)
