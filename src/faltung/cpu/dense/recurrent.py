"""LSTM, GRU and plain recurrent layers: a task takes a few sequences of one direction through all time steps.

A step multiplies the hidden state by the packed weight, and then computes the gates element by element.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.dense import GATES, RecurrentCell, RecurrentProblem
from faltung.core.dtypes import FLOAT32, INT64, UINT32
from faltung.core.symbolic import SymInt
from faltung.cpu.blocks.blocking import EvenSplit, Split, unravel
from faltung.cpu.dense.panel import float_tile, multiply_panel
from faltung.cpu.dense.staging import clear, inner_axes, smallest_fitting
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Value,
    ceil_div,
    clamp,
    convert,
    current_target,
    maximum,
    minimum,
    round_up,
    routine,
    where,
)
from faltung.cpu.micro.copy import Route, View, copy, unguarded_route
from faltung.cpu.micro.functions import evaluate
from faltung.cpu.runtime.builder import Builder, Packing, Stage
from faltung.cpu.runtime.memory import Arena, Region

# One row of this many vectors multiplies as fast as the second-level cache delivers weights.
_PANEL_VECTORS = 4
_MOST_SEQUENCES, _WANTED_TASKS = 24, 4
_CYCLES_PER_GATE_VECTOR = 25


class _PackedWeight(NamedTuple):
    """Some gates' rows of the weight, transposed and in panels."""

    panels: View
    """Along the directions and the panels."""
    columns: Split
    first_column: Index
    hidden: Index


class _CopiedArray(NamedTuple):
    """One of the caller's arrays, and the route of a copy between its last two axes and scratch."""

    view: View
    route: Route

    def load(self, k: Kernel, target: View, corner: Sequence[Index], counts: Sequence[Index]) -> None:
        copy(k, self.route, counts, target, inner_axes(self.view, corner))

    def store(self, k: Kernel, source: View, corner: Sequence[Index], counts: Sequence[Index]) -> None:
        copy(k, self.route, counts, inner_axes(self.view, corner), source)


@routine
def _pack_panel(k: Kernel, task: Value, job: tuple[_PackedWeight, _CopiedArray]) -> None:
    k.is_glue()
    packed, weight = job
    direction, panel = unravel(task, (0, packed.columns.blocks))
    column, columns = packed.columns.block(panel)
    target = View(packed.panels.at(direction, panel).pointer, (packed.columns.extent, 1))
    clear(k, target.pointer, packed.panels.strides[1])
    weight.load(k, target, (direction, 0, packed.first_column + column), (packed.hidden, columns))


class _TimeStep(NamedTuple):
    """The scratch of a time step. Each array has a row for each sequence, `pitch` apart."""

    inputs: Pointer
    products: Pointer
    """Of the hidden state and the weight."""
    output: Pointer
    """Before that, it holds a GRU's state after its reset gate."""
    states: tuple[Pointer, ...]
    bias: Pointer
    """One row."""
    pitch: Index
    hidden: Index


class _Gates:
    """Emits the sums and activations for one vector of hidden units of one sequence."""

    def __init__(self, cell: RecurrentCell, step: _TimeStep, row: Value, unit: Value) -> None:
        self.cell, self.step, self.unit, self.at = cell, step, unit, row * step.pitch + unit

    @staticmethod
    def each(k: Kernel, cell: RecurrentCell, step: _TimeStep, row: Value) -> Iterator["_Gates"]:
        for unit in k.range(0, step.hidden, k.lanes(FLOAT32), nonempty=True):
            yield _Gates(cell, step, row, unit)

    def activation(self, number: int, x: Value) -> Value:
        return evaluate(self.cell.activations[number], [x], FLOAT32)

    def gate(self, gate: int, activation: int, reset: Value | None = None) -> Value:
        step, offset = self.step, self.step.hidden * gate
        recurrent = step.products.vector(self.at + offset) + step.bias.vector(self.unit + offset)
        total = step.inputs.vector(self.at + offset) + (recurrent if reset is None else recurrent * reset)
        bound = self.cell.clip
        return self.activation(activation, total if bound is None else clamp(total, -bound, bound))

    def next_states(self) -> list[Value]:
        states = [state.vector(self.at) for state in self.step.states]
        if self.cell.kind == "lstm":
            memory = self.gate(2, 0) * states[1] + self.gate(0, 0) * self.gate(3, 1)
            return [self.gate(1, 0) * self.activation(2, memory), memory]
        if self.cell.kind == "gru":
            kept = self.gate(0, 0)
            candidate = self.gate(2, 1, self.gate(1, 0) if self.cell.linear_before_reset else None)
            return [(1 - kept) * candidate + kept * states[0]]
        return [self.gate(0, 0)]


@routine
def _reset(k: Kernel, cell: RecurrentCell, step: _TimeStep, rows: Index) -> None:
    for row in k.range(rows, nonempty=True):
        for gates in _Gates.each(k, cell, step, row):
            step.output[gates.at] = gates.gate(1, 0) * step.states[0].vector(gates.at)


@routine
def _advance(k: Kernel, cell: RecurrentCell, step: _TimeStep, rows: Index, lengths: View | None, time: Index) -> None:
    """Compute the new states and the output."""
    for row in k.range(rows, nonempty=True):
        has_ended = False if lengths is None else convert(lengths.at(row).pointer[0], INT64) <= time
        for is_running in k.cases(has_ended, True):
            for gates in _Gates.each(k, cell, step, row):
                if is_running:
                    states = gates.next_states()
                    for pointer, value in zip((step.output, *step.states), (states[0], *states), strict=True):
                        pointer[gates.at] = value
                else:
                    step.output[gates.at] = k.constant(0, FLOAT32, k.lanes(FLOAT32))


class _RecurrentJob(NamedTuple):
    cell: RecurrentCell
    sequences: EvenSplit
    tile_rows: tuple[Known, ...]
    times: Index
    first_reversed: Index
    """The directions from this one on run backward in time."""
    weights: tuple[_PackedWeight, ...]
    """Of all gates, or of those before a GRU's reset and the one after it."""
    inputs: _CopiedArray
    """Along the directions, time, the batch and the gates, as the result is."""
    bias: _CopiedArray
    initial: tuple[_CopiedArray, ...]
    lengths: View | None
    result: _CopiedArray
    final: tuple[_CopiedArray, ...]
    step: _TimeStep
    scratch_size: Index
    control: Pointer | None
    """Room for the processor's control word, if subnormal numbers are flushed."""


@routine
def _recur(k: Kernel, task: Value, job: _RecurrentJob) -> None:
    k.is_glue()
    direction, block = unravel(task, (0, job.sequences.blocks))
    first, rows = job.sequences.block(block)
    step, lengths = job.step, job.lengths and job.lengths.at(first)
    gates, units = (rows, step.hidden * GATES[job.cell.kind]), (rows, step.hidden)

    def matrix(pointer: Pointer) -> View:
        return View(pointer, (step.pitch, 1))

    clear(k, step.inputs, job.scratch_size)
    job.bias.load(k, matrix(step.bias), (direction,), (1, gates[1]))
    for initial, state in zip(job.initial, step.states, strict=True):
        initial.load(k, matrix(state), (direction, first), units)
    with k.flushing(job.control) if job.control else nullcontext():
        for turn in k.range(job.times):
            time = where(direction < job.first_reversed, turn, job.times - 1 - turn)
            job.inputs.load(k, matrix(step.inputs), (direction, time, first), gates)
            _multiply(k, job, job.weights[0], matrix(step.states[0]), direction, rows, turn)
            for after_reset in job.weights[1:]:
                _reset(k, job.cell, step, rows)
                _multiply(k, job, after_reset, matrix(step.output), direction, rows, turn)
            _advance(k, job.cell, step, rows, lengths, time)
            job.result.store(k, matrix(step.output), (direction, time, first), units)
    for final, state in zip(job.final, step.states, strict=True):
        if lengths:
            for row in k.range(rows, nonempty=True):
                with k.when(lengths.at(row).pointer[0] <= 0):
                    clear(k, state + row * step.pitch, step.hidden)
        final.store(k, matrix(state), (direction, first), units)


def _multiply(
    k: Kernel, job: _RecurrentJob, weight: _PackedWeight, state: View, direction: Index, rows: Index, turn: Value
) -> None:
    """Every other step takes the panels backward, and so starts with those that are still in the cache."""
    count, width = weight.columns.blocks, weight.columns.extent
    for number in k.range(count, nonempty=True):
        panel = where((turn & 1) == 0, number, count - 1 - number)
        right = View(weight.panels.at(direction, panel).pointer, (width, 1))
        products = View(job.step.products + weight.first_column + panel * width, (job.step.pitch, 1))
        for tile_rows in smallest_fitting(k, rows, job.tile_rows):
            multiply_panel(
                k, float_tile(int(tile_rows), _PANEL_VECTORS), state, right, products, rows, weight.hidden, 0
            )


def _pack(problem: RecurrentProblem, pointer: Pointer, builder: Builder) -> tuple[_PackedWeight, ...]:
    directions, columns, hidden = map(int, problem.weight.shape)
    width, arena = _PANEL_VECTORS * current_target().lanes(FLOAT32), Arena(Region.PACKED)
    weight = problem.weight.fixed().permute((0, 2, 1))
    source = _CopiedArray(
        View(pointer, weight.strides), unguarded_route((hidden, columns), ((width, 1), weight.strides[1:]))
    )
    resets_first = problem.cell.kind == "gru" and not problem.cell.linear_before_reset
    parts, stages = [], []
    for first, count in [(0, 2 * hidden), (2 * hidden, hidden)] if resets_first else [(0, columns)]:
        split = Split.of(count, width)
        size = split.blocks * width * hidden
        panels = View(arena.take(directions * size, FLOAT32), (size, width * hidden))
        parts.append(_PackedWeight(panels, split, first, hidden))
        stages.append(Stage(_pack_panel, (parts[-1], source), directions * split.blocks, directions * size))
    key = "recurrent", weight.shape, weight.strides, width, resets_first
    builder.pack(Packing(key, stages, arena), [pointer] if problem.prepared else None)
    return tuple(parts)


def _tile_rows(extent: Index) -> tuple[Known, ...]:
    """Return the heights of tile that blocks of up to `extent` sequences choose from."""
    heights = (1, 2, 4, 6) if current_target().registers >= 32 else (1, 2, 3)
    if type(extent) is not SymInt:
        return (Known(next((height for height in heights if height >= extent), heights[-1])),)
    return tuple(map(Known, heights))


class TimeLoop(Sole):
    name = "time loop"

    def lower(self, problem: RecurrentProblem, pointers: Sequence[Any], builder: Builder) -> None:
        count, lanes = len(problem.initial), current_target().lanes(FLOAT32)
        inputs, weight, bias, *initial, lengths, result = pointers[:-count]
        times, batch = problem.result.shape[:2]
        directions, columns, hidden = map(int, problem.weight.shape)
        tallest = int(_tile_rows(_MOST_SEQUENCES)[0])
        blocks = minimum(ceil_div(batch, tallest), _WANTED_TASKS // directions)
        sequences = EvenSplit.of(batch, maximum(ceil_div(batch, _MOST_SEQUENCES), blocks), 1)
        # A panel's products may reach beyond the last gate. An odd number of vectors spreads rows over the cache.
        pitch = (ceil_div(columns, lanes) + _PANEL_VECTORS | 1) * lanes
        arena, size = Arena(Region.SCRATCH), round_up(sequences.extent, tallest) * pitch
        scratch_size = (3 + count) * size + pitch
        scratch = arena.take(scratch_size, FLOAT32)
        arrays = [scratch + number * size for number in range(4 + count)]

        def moved(pointer: Pointer, array: Any, order: Sequence[int | None], stores: bool = False) -> _CopiedArray:
            shape, strides, _ = array.permute(order)
            sides = [(pitch, 1), strides[-2:]]
            return _CopiedArray(View(pointer, strides), unguarded_route(shape[-2:], sides[::-1] if stores else sides))

        job = _RecurrentJob(
            problem.cell,
            sequences,
            _tile_rows(sequences.extent),
            times,
            0 if problem.direction == "reverse" else 1,
            _pack(problem, weight, builder),
            moved(inputs, problem.inputs, (2, 0, 1, 3)),
            moved(bias, problem.bias, (0, None, 1)),
            tuple(moved(*state, range(3)) for state in zip(initial, problem.initial, strict=True)),
            problem.lengths and View(lengths, problem.lengths.strides),
            moved(result, problem.result, (2, 0, 1, 3), stores=True),
            tuple(moved(*state, range(3), stores=True) for state in zip(pointers[-count:], problem.final, strict=True)),
            _TimeStep(arrays[0], arrays[1], arrays[2], tuple(arrays[3:-1]), arrays[-1], pitch, hidden),
            scratch_size,
            arena.take(2, UINT32) if problem.flushes else None,
        )
        cycles = directions * times * batch * ceil_div(columns, lanes) * (hidden + _CYCLES_PER_GATE_VECTOR)
        builder.add(Stage(_recur, job, directions * sequences.blocks, cycles))
