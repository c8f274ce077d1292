"""Softmax, log-softmax, layer norm and RMS norm, on blocks of rows that stay in the cache.

A row is the elements that are normalised together. Where they are neighbours in memory, vectors run along a row.
Otherwise, and for short rows, each lane holds another row.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from faltung.core.algorithm import Sole
from faltung.core.dense import RowKind, RowProblem, UndefinedRows
from faltung.core.dtypes import FLOAT32, INT32
from faltung.core.functions import chain_cost
from faltung.core.symbolic import surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit
from faltung.cpu.dense.staging import ResultWriter, WorkItems, clear
from faltung.cpu.elementwise.loops import Loop, loops_over
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    ceil_div,
    convert,
    current_target,
    dot,
    join,
    maximum,
    minimum,
    round_up,
    routine,
    where,
)
from faltung.cpu.micro.copy import Route, View, copy, strided, unguarded_route
from faltung.cpu.micro.elementary import decay, log, sqrt
from faltung.cpu.micro.gemm import KC
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

LOWEST_SCORE = float(np.finfo(np.float32).min)
"""A running maximum starts here and not at -inf, so that masked scores give exp(-inf) and not exp(NaN)."""
# Half of a first-level cache.
_BLOCK_ELEMENTS = 4096
# This many vectors of different rows are in flight, which hides the latency of their sums.
_STREAMS = 4
# Up to this many vectors, transposing a row costs less than waiting for the sums of its lanes.
_SHORT_VECTORS = 2
_CYCLES_PER_VECTOR = {"softmax": 20, "log_softmax": 20, "layer_norm": 10, "rms_norm": 9}


def reciprocal_total(total: Value, undefined: UndefinedRows) -> Value:
    """Return the factor that turns exponentials with this `total` into probabilities."""
    return 1 / total if undefined is UndefinedRows.NAN else where(total == 0, 0, 1 / total)


def normalised(value: Value, reciprocal: Value, undefined: UndefinedRows) -> Value:
    scaled = value * reciprocal
    return where(reciprocal == reciprocal, scaled, 0) if undefined is UndefinedRows.ZERO else scaled


@dataclass(frozen=True)
class _RowForm:
    """All that the code of a row kernel depends on."""

    kind: RowKind
    epsilon: float
    undefined: UndefinedRows
    across: bool
    """Whether each lane holds another row."""
    streams: int
    ragged: bool
    """Whether a row may end within a vector."""


class _RowGroup:
    """Emits passes over the rows that are in flight together. A statistic is a vector for each of their streams."""

    def __init__(self, k: Kernel, form: _RowForm, first: Pointer, pitch: Index, length: Index) -> None:
        self.k, self.form, self.lanes = k, form, k.lanes(FLOAT32)
        self.starts = strided(first, self.lanes if form.across else pitch, form.streams)
        self.step, self.end = (pitch, length * pitch) if form.across else (self.lanes, length)

    def _vectors(self, first: Index, stop: Index) -> Iterator[tuple[int, Pointer, Value | bool]]:
        """Loop over each stream's number, its vectors, and which of their lanes belong to the row."""
        for at in self.k.range(first, stop, self.step, nonempty=True):
            inside = self.k.constant(range(self.lanes), INT32) < convert(stop - at, INT32) if self.form.ragged else True
            yield from ((stream, start + at, inside) for stream, start in enumerate(self.starts))

    def largest(self) -> list[Value]:
        found = [self.k.variable(self.k.constant(LOWEST_SCORE, FLOAT32, self.lanes)) for _ in self.starts]
        for stream, place, inside in self._vectors(0, self.end):
            found[stream].value = maximum(found[stream].value, where(inside, place.vector(), -math.inf))
        return [self._over_lanes(each.value, maximum) for each in found]

    def total(self, term: Callable[[Value], Value], shifts: Sequence[Value] = (), stores: bool = False) -> list[Value]:
        """Sum `term(x - shift)` in two levels, which keeps float32's accuracy in long rows."""
        totals = self.k.zeros(self.form.streams, 1, FLOAT32)
        for first in self.k.range(0, self.end, KC * self.step, nonempty=True):
            parts = self.k.zeros(self.form.streams, 1, FLOAT32)
            for stream, place, inside in self._vectors(first, minimum(first + KC * self.step, self.end)):
                value = term(place.vector() - shifts[stream] if shifts else place.vector())
                parts[stream, 0] += where(inside, value, 0)
                if stores:
                    place[0] = value
            for cell in totals:
                totals[cell] += parts[cell]
        return [self._over_lanes(totals[cell], operator.add) for cell in totals]

    def _over_lanes(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for bit in range(0 if self.form.across else self.lanes.bit_length() - 1):
            value = combine(value, value.shuffle([lane ^ (1 << bit) for lane in range(self.lanes)]))
        return value

    def once_per_row(self, function: Callable[[Value], Value], statistics: Sequence[Value]) -> list[Value]:
        """Apply a costly function to each stream's statistic."""
        if self.form.across:
            return list(map(function, statistics))
        together = function(join([each[0] for each in statistics]))
        return [together[stream].broadcast(self.lanes) for stream in range(self.form.streams)]

    def update(self, function: Callable[..., Value], *statistics: Sequence[Value]) -> None:
        """Replace each x by `function(x, *statistics)`."""
        for stream, place, _ in self._vectors(0, self.end):
            place[0] = function(place.vector(), *(each[stream] for each in statistics))


@routine
def _normalise(k: Kernel, form: _RowForm, block: Pointer, pitch: Index, rows: Index, length: Index) -> None:
    """In place. The block has room for whole groups of rows."""
    share = 1 / convert(length, FLOAT32)

    def inverse_deviation(squares: Value) -> Value:
        return 1 / sqrt(squares * share + form.epsilon)

    for row in k.range(0, rows, form.streams * (k.lanes(FLOAT32) if form.across else 1), nonempty=True):
        group = _RowGroup(k, form, block + (row if form.across else row * pitch), pitch, length)
        if form.kind == "softmax":
            totals = group.total(decay, group.largest(), stores=True)
            factors = group.once_per_row(lambda total: reciprocal_total(total, form.undefined), totals)
            group.update(lambda x, factor: normalised(x, factor, form.undefined), factors)
        elif form.kind == "log_softmax":
            largest = group.largest()
            logarithms = group.once_per_row(log, group.total(decay, largest))
            group.update(lambda x, high, logarithm: x - high - logarithm, largest, logarithms)
        elif form.kind == "layer_norm":
            # A second mean, of what the first leaves, keeps a large mean's rounding error out of the result.
            rough = [total * share for total in group.total(lambda x: x)]
            means = [total * share for total in group.total(lambda x: x, rough, stores=True)]
            factors = group.once_per_row(inverse_deviation, group.total(lambda x: x * x, means))
            group.update(lambda x, mean, factor: (x - mean) * factor, means, factors)
        else:
            group.update(operator.mul, group.once_per_row(inverse_deviation, group.total(lambda x: x * x)))


class _RowJob(NamedTuple):
    items: WorkItems
    splits: tuple[EvenSplit, ...]
    """Of the loops over rows."""
    row_numbers: tuple[Index, ...]
    """How far each of those loops moves among the rows of a block."""
    lengths: tuple[Index, ...]
    """Of the loops within a row."""
    form: _RowForm
    x: View
    packing: Route
    block: View
    pitch: Index
    size: Index
    is_cleared: Pointer
    store: ResultWriter


@routine
def _rows(k: Kernel, task: Value, job: _RowJob) -> None:
    k.is_glue()
    # The gaps of a block are never stored, but stale subnormal numbers in them would be slow.
    with k.when(job.is_cleared[0] == 0):
        clear(k, job.block.pointer, job.size)
        job.is_cleared[0] = 1
    for numbers in job.items.of_task(k, task):
        corner, counts = zip(*map(EvenSplit.block, job.splits, numbers), strict=True)
        copy(k, job.packing, (*counts, *job.lengths), job.block, job.x.at(*corner))
        rows = dot([count - 1 for count in counts], job.row_numbers) + 1
        _normalise(k, job.form, job.block.pointer, job.pitch, rows, math.prod(job.lengths))
        job.store(k, job.block, corner, (*counts, *job.lengths))


def _split_rows(loops: Sequence[Loop], most: Index, multiple: int) -> tuple[EvenSplit, ...]:
    """Split into boxes of up to `most` rows. A box takes several turns of a loop only if the inner ones are whole."""
    splits: list[EvenSplit] = []
    for length, _ in reversed(loops):
        splits.insert(0, EvenSplit.of(length, ceil_div(length, maximum(most, 1)), 1 if splits else multiple))
        most //= length
    return tuple(splits)


def _choose_form(problem: RowProblem, kept: Sequence[Loop], within: Sequence[Loop]) -> _RowForm:
    lanes = current_target().lanes(FLOAT32)
    rows, length = (math.prod(loop.length for loop in loops) for loops in (kept, within))
    is_strided = 0 < abs(kept[-1].strides[0]) < abs(within[-1].strides[0])
    across = bool(is_strided or surely(length <= _SHORT_VECTORS * lanes)) and not surely(rows < lanes // 2)
    streams = 1 if length > _BLOCK_ELEMENTS or surely(rows <= (lanes if across else 1)) else _STREAMS
    ragged = not (across or surely(length % lanes == 0))
    return _RowForm(problem.kind, problem.epsilon, problem.undefined, across, streams, ragged)


class RowKernel(Sole):
    name = "rows"

    def lower(self, problem: RowProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        lanes, arrays = current_target().lanes(FLOAT32), problem.arrays
        kept = loops_over((axis for axis in range(len(problem.x.shape)) if axis not in problem.axes), arrays)
        within = loops_over(problem.axes, arrays)
        x, *outputs = map(View, pointers, zip(*(loop.strides for loop in (*kept, *within)), strict=True))
        form, lengths = _choose_form(problem, kept, within), tuple(loop.length for loop in within)
        length, group = math.prod(lengths), form.streams * (lanes if form.across else 1)
        splits = _split_rows(kept, maximum(_BLOCK_ELEMENTS // (length * group), 1) * group, group)
        extents = [split.extent for split in splits]
        rows = round_up(math.prod(extents), group)
        pitch = rows if form.across else round_up(length, lanes)
        # Copies run their vectors along the loop that is innermost in the block, so that must not be a short one.
        order = sorted(range(len(kept)), key=lambda loop: not (form.across and surely(kept[loop].length < lanes)))
        of_rows = TensorDesc.dense(extents, FLOAT32, order).strides
        of_elements = TensorDesc.dense(lengths, FLOAT32).strides
        if form.across:
            size, strides = length * pitch, (*of_rows, *(stride * pitch for stride in of_elements))
        else:
            size, strides = rows * pitch, (*(stride * pitch for stride in of_rows), *of_elements)
        scratch, limits = Arena(Region.SCRATCH), [loop.length for loop in (*kept, *within)]
        block, packing = View(scratch.take(size, FLOAT32), strides), unguarded_route(limits, (strides, x.strides))
        store = ResultWriter.of(problem.epilogue.chain, outputs, limits, strides)
        cycles = problem.x.size * (_CYCLES_PER_VECTOR[problem.kind] + chain_cost(problem.epilogue.chain) // 2) // lanes
        items = WorkItems.of([split.blocks for split in splits], cycles)
        job = _RowJob(
            items, splits, of_rows, lengths, form, x, packing, block, pitch, size, scratch.take_state(1), store
        )
        builder.add(Stage(_rows, job, items.tasks.blocks, cycles))
