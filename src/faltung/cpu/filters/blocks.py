"""Planning a filter's blocks, and the task that takes one through all passes.

A block is packed with its halo. Then a band of a few rows at a time goes through every pass and on to the result, so
that what lies between passes stays in the first- or second-level cache.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.algorithm import Sole
from faltung.core.dtypes import INT64
from faltung.core.filters import FilterPass, FilterProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit, count_blocks, locate
from faltung.cpu.filters import passes
from faltung.cpu.filters.passes import FEW_TAPS, TILE
from faltung.cpu.filters.patch import RowPacking, pack_rows
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Value,
    ceil_div,
    clamp,
    dot,
    known_if_one,
    maximum,
    minimum,
    round_up,
    routine,
)
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, fill, padded_pitch, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# An unfiltered innermost axis up to this long is colour, say, and a filtered one this short would leave rows empty.
_MOST_CHANNELS, _SHORT_ROW = 16, 8
# A block is this many times as long as its halo, or at least this long.
_PER_HALO, _LEAST_ROWS, _LEAST_ROW = 4, 32, 256
_LEAST_BLOCKS = 16


class _Axis(NamedTuple):
    """Number None is one that the arrays lack."""

    number: int | None = None
    size: Index = 1
    outputs: Index = 1
    halo: int = 0
    before: int = 0
    mode: str = "replicate"
    strides: tuple[Index, Index] = (0, 0)


class _Step(NamedTuple):
    run: Any
    target: Pointer
    source: Pointer | None
    """None for the patch."""
    axis: int
    halos: tuple[Index, ...]
    """What later passes still need along each axis."""


class _Job(NamedTuple):
    batch: tuple[EvenSplit, ...]
    batch_strides: tuple[tuple[Index, ...], tuple[Index, ...]]
    splits: tuple[EvenSplit, ...]
    reaches: tuple[tuple[Index, Index], ...]
    """The padding before, and the halo."""
    rows: RowPacking
    band: Index
    steps: tuple[_Step, ...]
    inputs: tuple[View, ...]
    """The epilogue's."""
    result: View
    route: Route
    epilogue: Epilogue | None
    scratch: tuple[Pointer, Index]
    """Whether this thread has cleared the patch and what follows it, and the length of all that."""


@routine
def _filter_block(k: Kernel, task: Value, job: _Job) -> None:
    k.is_glue()
    (starts, counts), items, patch = locate(task, job.batch + job.splits), len(job.batch), job.rows.target
    source, result = (
        view.pointer + dot(starts[:items], strides)
        for view, strides in zip((job.rows.source, job.result), job.batch_strides, strict=True)
    )
    starts, counts, (is_clear, length) = starts[items:], counts[items:], job.scratch
    # Passes also run over the gaps, where stale subnormal numbers would slow them down.
    with k.when(is_clear[0] == 0):
        fill(k, patch.pointer, length, k.constant(0, patch.pointer.dtype))
        is_clear[0] = 1
    origins = tuple(start - before for start, (before, _) in zip(starts, job.reaches, strict=True))
    spans = tuple(count + halo for count, (_, halo) in zip(counts, job.reaches, strict=True))
    pack_rows(k, job.rows._replace(source=View(source, job.rows.source.strides)), origins, spans)
    for row in k.range(0, counts[0], job.band, nonempty=True):
        box = [minimum(job.band, counts[0] - row), *counts[1:]]
        for step in job.steps:
            _run_step(k, step, step.source or patch.at(row).pointer, box, patch.strides)
        target = View(result, job.result.strides).at(starts[0] + row, *starts[1:])
        copy(k, job.route, (*box, job.rows.channels), target, *job.inputs, epilogue=job.epilogue)


def _run_step(k: Kernel, step: _Step, source: Pointer, box: Sequence[Index], strides: Sequence[Index]) -> None:
    """Along the last axis, a plane's rows are one flat run."""
    counts, is_last = [n + halo for n, halo in zip(box, step.halos, strict=True)], step.axis == len(box) - 1
    outer = step.axis - is_last
    flat = outer + (not is_last)
    length = dot([n - 1 for n in counts[flat:]], strides[flat:-1]) + strides[-2]
    for indices in k.grid(counts[:outer]):
        offset = dot(indices, strides[:outer])
        step.run(k, step.target + offset, source + offset, 1 if is_last else counts[step.axis], length)


def _axes(problem: FilterProblem) -> tuple[list[_Axis], list[_Axis], _Axis]:
    """Those of the batch, those of a block, and that of a pixel's channels."""
    x, result, axes = problem.x, problem.result, list[_Axis]()
    for n in sorted(range(len(x.shape)), key=lambda n: -abs(x.strides[n])):
        halo, strides = sum(each.taps[n] - 1 for each in problem.terms[0]), (x.strides[n], result.strides[n])
        axis = _Axis(n, x.shape[n], result.shape[n], halo, problem.before[n], problem.modes[n], strides)
        if not halo and axes and not axes[-1].halo and axes[-1].strides == tuple(step * axis.size for step in strides):
            axis = axis._replace(size=(size := axes.pop().size * axis.size), outputs=size)
        axes += [axis] * bool(halo or axis.size > 1)
    pixel = _Axis(strides=(1, 1))
    if len(axes) > 1 and not axes[-1].halo and axes[-1].size <= _MOST_CHANNELS:
        pixel = axes.pop()
    if len(axes) > 1 and axes[-1].size < _SHORT_ROW <= axes[-2].size:
        axes[-2:] = axes[-1], axes[-2]
    *outer, row = axes or [_Axis()]
    box = [axis for axis in outer if axis.halo] or outer[-1:] or [_Axis()]
    return [axis for axis in outer if not any(axis is each for each in box)], [*box, row], pixel


def _cuts(box: Sequence[_Axis], channels: int, room: int, band: int) -> list[EvenSplit]:
    """`room` is the elements that a patch should have."""
    lengths = [max(_PER_HALO * axis.halo // max(len(box) - 1 - n, 1), _LEAST_ROWS) for n, axis in enumerate(box[:-1])]
    lengths[0] = round_up(lengths[0], band) if box[0].halo else 1
    spans = [minimum(n, axis.outputs) + axis.halo for n, axis in zip(lengths, box, strict=False)]
    row = maximum(room // (math.prod(spans) * channels) - box[-1].halo, max(_PER_HALO * box[-1].halo, _LEAST_ROW))
    row = minimum(row, max(room // (TILE * channels), _PER_HALO * box[-1].halo))
    inner = [
        EvenSplit.of(a.outputs, ceil_div(a.outputs, n), 16 if a is box[-1] else TILE)
        for a, n in zip(box[1:], [*lengths[1:], row], strict=True)
    ]
    slab = math.prod(split.extent + axis.halo for split, axis in zip(inner, box[1:], strict=True)) * channels
    rows = clamp(ceil_div(box[0].outputs, _LEAST_BLOCKS), lengths[0], maximum(room // slab - box[0].halo, lengths[0]))
    return [
        EvenSplit.of(box[0].outputs, ceil_div(box[0].outputs, maximum(rows, 4096 // slab)), band if box[0].halo else 1),
        *inner,
    ]


def _slides(sweep: FilterPass) -> bool:
    return sweep.footprint is None and max(sweep.taps) > FEW_TAPS


class Filtering(Sole):
    name = "filter"

    def lower(self, problem: FilterProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        (x, numbers, scale, result), arithmetic, machine = pointers, problem.arithmetic, current_machine()
        (batch, box, pixel), dtype, scratch = _axes(problem), arithmetic.dtype, Arena(Region.SCRATCH)
        channels, lanes = int(pixel.size), machine.target.lanes(dtype)
        terms = [
            sorted((_in_box(each, box) for each in term), key=lambda each: _first_axis(each[0]))
            for term in problem.terms
        ]
        window = terms[0][0][0].taps[0]
        band = window * ceil_div(TILE, window) if _slides(terms[0][0][0]) else TILE
        splits = _cuts(box, channels, machine.second_level_bytes * 3 // 8 // dtype.itemsize, band)
        spans = [split.extent + axis.halo for split, axis in zip(splits, box, strict=True)]
        *strides, _ = TensorDesc.dense([*spans[:-1], padded_pitch(spans[-1] * channels, dtype)], dtype).strides
        strides.append(channels)
        band = minimum(band, splits[0].extent)
        # Tiles reach beyond a box, along any axis that they run down.
        slack = TILE * (strides[0] if box[0].halo else 0) + (TILE + 2) * lanes + 32 * channels
        pitch, size = (round_up(rows * strides[0] + slack, lanes) for rows in (band, spans[0]))
        buffers = max(map(len, terms)) - 1 + len(terms) + 3 * any(_slides(term[-1][0]) for term in terms)
        patch = scratch.take(size + buffers * pitch, dtype)
        plan = _Planner(patch + size, pitch, strides, numbers, lanes, len(terms))
        steps = tuple(step for number, term in enumerate(terms) for step in plan.steps(term, number, box))

        source, target = (tuple(axis.strides[side] for axis in (*box, pixel)) for side in range(2))
        prologue = Epilogue.of(arithmetic.prologue, dtype)
        sides = [(channels, 1), source[-2:], *[(0, 0)] * (prologue is not None)]
        rows = RowPacking(
            View(x, source),
            View(patch, (*strides, 1)),
            tuple(axis.size for axis in box),
            tuple(axis.mode for axis in box),
            known_if_one(channels),
            plan_route([spans[-1], channels], sides, [False, True], follow=1),
            prologue,
            numbers,
            scratch.take(2 * spans[-1], INT64),
        )
        inputs = [View(plan.buffer(number), (*strides, 1)) for number in range(len(terms))]
        inputs += [View(scale, (0,) * len(target))] * (arithmetic.epilogue.inputs - len(terms))
        limits = [band, *(split.extent for split in splits[1:]), channels]
        job = _Job(
            tuple(EvenSplit.fixed(axis.size, 1) for axis in batch),
            (tuple(axis.strides[0] for axis in batch), tuple(axis.strides[1] for axis in batch)),
            tuple(splits),
            tuple((axis.before, axis.halo) for axis in box),
            rows,
            band,
            steps,
            tuple(inputs),
            View(result, target),
            plan_route(limits, [target, *(view.strides for view in inputs)], [*[False] * len(box), True]),
            Epilogue(arithmetic.epilogue, arithmetic.finishing or dtype, arithmetic.bounded)
            if arithmetic.epilogue.steps
            else None,
            (scratch.take_state(1), size + buffers * pitch),
        )
        taps = sum(12 if _slides(each) else math.prod(each.taps) for term in terms for each, _ in term)
        builder.add(
            Stage(_filter_block, job, count_blocks(job.batch + job.splits), problem.result.size * (taps + 16) // lanes)
        )


def _in_box(sweep: FilterPass, box: Sequence[_Axis]) -> tuple[FilterPass, np.ndarray]:
    """With the axes of a block; and the place among the weights of each of its taps."""
    taps = tuple(1 if axis.number is None else sweep.taps[axis.number] for axis in box)
    order = [axis.number for axis in box if axis.number is not None]
    places = np.moveaxis(np.arange(math.prod(taps)).reshape(sweep.taps), order, range(len(order))).reshape(taps)
    footprint = sweep.footprint and np.frombuffer(sweep.footprint, bool)[places].tobytes()
    return sweep._replace(taps=taps, footprint=footprint), places


def _first_axis(sweep: FilterPass) -> int:
    return next((axis for axis, taps in enumerate(sweep.taps) if taps > 1), len(sweep.taps) - 1)


class _Planner(NamedTuple):
    """Its buffers each hold a band: the terms' results, then what lies between passes, then partial windows."""

    start: Pointer
    pitch: Index
    strides: Sequence[Index]
    numbers: Pointer
    lanes: int
    terms: int

    def buffer(self, number: int) -> Pointer:
        return self.start + number * self.pitch

    def steps(
        self, term: Sequence[tuple[FilterPass, np.ndarray]], result: int, box: Sequence[_Axis]
    ) -> Iterator[_Step]:
        halos, source = [axis.halo for axis in box], None
        for number, (sweep, places) in enumerate(term):
            halos = [halo - (taps - 1) for halo, taps in zip(halos, sweep.taps, strict=True)]
            target, axis = self.buffer(result if number == len(term) - 1 else self.terms + number), _first_axis(sweep)
            run: Any
            if sweep.kind == "weighted":
                run = passes.weighted(sweep, self.numbers + sweep.first_weight, places, self.strides, axis, self.lanes)
            elif not _slides(sweep):
                run = passes.joined(sweep, self.strides, axis)
            elif axis < len(box) - 1:
                run = passes.Slid(sweep.kind, Known(self.lanes), sweep.taps[axis], self.strides[axis])
            else:
                run = passes.stacked(
                    sweep, self.strides[-1], self.lanes, self.buffer(self.terms + len(term) - 1), self.pitch
                )
            yield _Step(run, target, source, Known(axis), tuple(halos))
            source = target
