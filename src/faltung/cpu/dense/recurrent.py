"""LSTM, GRU and plain recurrent layers: a loop over time, which multiplies the hidden state by the packed weight.

Directions and blocks of sequences are independent *groups*. A weight that outgrows a core's cache is also cut into
*slices* of hidden units, which the workers of a group share out anew in each step. A worker takes any slice that no
other has claimed, and leaves if it has to wait long, so one thread can finish a group alone and none is needed.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.dense import GATES, RecurrentCell, RecurrentProblem
from faltung.core.dtypes import FLOAT32, INT64, UINT32
from faltung.core.errors import ShapeError
from faltung.core.symbolic import SymInt
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit, Split, unravel
from faltung.cpu.dense.gates import TimeStep, advance, apply_reset, round_to_bytes
from faltung.cpu.dense.panel import float_tile, multiply_panel
from faltung.cpu.dense.staging import clear, inner_axes, smallest_fitting
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Value,
    ceil_div,
    convert,
    current_target,
    known_if_one,
    maximum,
    minimum,
    round_up,
    routine,
    where,
)
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, unguarded_route
from faltung.cpu.runtime.builder import Builder, Failure, Packing, Stage
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.runtime.records import LINE_WORDS

# One row of this many vectors multiplies as fast as the second-level cache delivers weights.
_PANEL_VECTORS = 4
_MOST_SEQUENCES, _WANTED_GROUPS, _MOST_SLICES = 24, 4, 16
_CYCLES_PER_GATE_VECTOR = 25
# A worker leaves after waiting this long for a step to end: the other's thread has then lost its core.
_PATIENCE_PER_SECOND = 2000


class _CopiedArray(NamedTuple):
    """One of the caller's arrays, and the route of a copy between its last axes and the workspace."""

    view: View
    route: Route

    @staticmethod
    def of(pointer: Pointer, array: TensorDesc, other: Sequence[Index], stores: bool = False) -> "_CopiedArray":
        """`other` is the strides in the workspace."""
        sides = [other, array.strides[-len(other) :]]
        route = unguarded_route(array.shape[-len(other) :], sides[::-1] if stores else sides)
        return _CopiedArray(View(pointer, array.strides), route)

    def load(self, k: Kernel, target: View, corner: Sequence[Index], counts: Sequence[Index]) -> None:
        copy(k, self.route, counts, target, inner_axes(self.view, corner, len(counts)))

    def store(self, k: Kernel, source: View, corner: Sequence[Index], counts: Sequence[Index]) -> None:
        copy(k, self.route, counts, inner_axes(self.view, corner, len(counts)), source)


def _by_gate(array: TensorDesc, axis: int, hidden: int) -> TensorDesc:
    """Split an axis of gates * hidden into those two."""
    shape, strides = list(array.shape), list(array.strides)
    shape[axis : axis + 1] = shape[axis] // hidden, hidden
    strides[axis : axis + 1] = strides[axis] * hidden, strides[axis]
    return TensorDesc(tuple(shape), tuple(strides), array.dtype)


class _PackedWeight(NamedTuple):
    """Some gates' rows of the weight, transposed and in panels. A slice's columns are its units, gate after gate."""

    panels: View
    """Along the directions, the slices and the panels."""
    columns: Split
    first_gate: Index


@routine
def _pack_panel(k: Kernel, task: Value, job: tuple[_PackedWeight, Split, _CopiedArray]) -> None:
    k.is_glue()
    packed, slices, weight = job
    direction, number, panel = unravel(task, (0, slices.blocks, packed.columns.blocks))
    first, columns = packed.columns.block(panel)
    target = View(packed.panels.at(direction, number, panel).pointer, (packed.columns.extent, 1))
    clear(k, target.pointer, packed.panels.strides[-1])
    for column in k.range(0, columns, k.lanes(FLOAT32), nonempty=True):
        gate, within = unravel(first + column, (0, slices.extent))
        unit = number * slices.extent + within
        with k.when(unit < slices.size):
            counts = slices.size, minimum(slices.size - unit, k.lanes(FLOAT32))
            weight.load(k, target.at(0, column), (direction, packed.first_gate + gate, 0, unit), counts)


def _pack(problem: RecurrentProblem, pointer: Pointer, slices: Split, builder: Builder) -> tuple[_PackedWeight, ...]:
    """Return the packed weight of all gates, or of those before a GRU's reset and of the one after it."""
    width, arena = _PANEL_VECTORS * current_target().lanes(FLOAT32), Arena(Region.PACKED)
    weight = _by_gate(problem.weight.fixed(), 1, slices.size).permute((0, 1, 3, 2))
    source, (directions, gates, hidden, _) = _CopiedArray.of(pointer, weight, (width, 1)), weight.shape
    parts, stages = [], []
    for first, count in [(0, 2), (2, 1)] if problem.cell.resets_first else [(0, gates)]:
        columns = Split.of(count * slices.extent, width)
        panels = TensorDesc.dense((directions, slices.blocks, columns.blocks, hidden * width), FLOAT32)
        parts.append(_PackedWeight(View(arena.take(panels.size, FLOAT32), panels.strides[:-1]), columns, first))
        stages.append(Stage(_pack_panel, (parts[-1], slices, source), panels.size // panels.shape[-1], panels.size))
    key = "recurrent", weight.shape, weight.strides, width, slices, len(parts)
    builder.pack(Packing(key, stages, arena), [pointer] if problem.prepared else None)
    return tuple(parts)


class _Groups(NamedTuple):
    """What the workers of each group share."""

    sequences: EvenSplit
    slices: Split
    times: Index
    states: View
    """Along the states, two copies for even and odd steps, the directions, the sequences and the units."""
    counters: View
    """Along the groups, and then: the slices that are done in all, and for each slice the steps that are claimed."""
    lengths: View | None

    def locate(self, group: Index) -> tuple[Index, Index, Index]:
        """Return a group's direction, its first sequence and its number of sequences."""
        direction, block = unravel(group, (0, self.sequences.blocks))
        return direction, *self.sequences.block(block)

    def state(self, number: int, step: Index, *corner: Index) -> View:
        """Return a state as it is before a step, along the sequences and the units."""
        return inner_axes(self.states, (number, step & 1, *corner))

    def each_length(self, k: Kernel, first: Index, count: Index) -> Iterator[tuple[Value, Value]]:
        if self.lengths:
            for row in k.range(count, nonempty=True):
                yield row, convert(self.lengths.at(first + row).pointer[0], INT64)


@routine
def _begin(k: Kernel, group: Value, job: tuple[_Groups, tuple[_CopiedArray, ...], Failure | None]) -> None:
    k.is_glue()
    groups, initial, bad_length = job
    direction, first, count = groups.locate(group)
    for number, given in enumerate(initial):
        state = groups.state(number, 0, direction, first)
        clear(k, state.pointer, count * state.strides[0])
        given.load(k, state, (direction, first), (count, groups.slices.size))
    for counter in k.range(groups.slices.blocks + 1, nonempty=True):
        groups.counters.at(group, counter).pointer[0] = 0
    for _, length in groups.each_length(k, first, count):
        assert bad_length
        with k.when((length < 0) | (length > groups.times)):
            bad_length.report(k)


@routine
def _end(k: Kernel, group: Value, job: tuple[_Groups, tuple[_CopiedArray, ...]]) -> None:
    k.is_glue()
    groups, final = job
    direction, first, count = groups.locate(group)
    for number, result in enumerate(final):
        state = groups.state(number, groups.times, direction, first)
        for row, length in groups.each_length(k, first, count):
            with k.when(length == 0):
                clear(k, state.at(row).pointer, groups.slices.size)
        result.store(k, state, (direction, first), (count, groups.slices.size))


class _StepScratch(NamedTuple):
    """A worker's arrays for one slice, which lie together in `size` elements."""

    inputs: View
    """Along the sequences, the gates and the units, as `products` is."""
    products: View
    bias: View
    """Along the gates and all units."""
    output: View
    multiplied: View
    """What the weight is multiplied by, if that is not the hidden state itself."""
    size: Index


class _RecurrentJob(NamedTuple):
    cell: RecurrentCell
    groups: _Groups
    first_reversed: Index
    """The directions from this one on run backward in time."""
    tile_rows: tuple[Known, ...]
    weights: tuple[_PackedWeight, ...]
    inputs: _CopiedArray
    """Along the directions, time and the batch, as the result is."""
    bias: _CopiedArray
    result: _CopiedArray
    scratch: _StepScratch
    control: Pointer | None
    """Room for the processor's control word, if subnormal numbers are flushed."""


@routine
def _recur(k: Kernel, task: Value, job: _RecurrentJob) -> None:
    k.is_glue()
    slices = job.groups.slices
    group, worker = unravel(task, (0, slices.blocks))
    place = direction, _, _ = job.groups.locate(group)
    clear(k, job.scratch.inputs.pointer, job.scratch.size)
    job.bias.load(k, job.scratch.bias, (direction,), (GATES[job.cell.kind], slices.size))
    with k.flushing(job.control) if job.control else nullcontext():
        for step, number in _claimed(k, job.groups, group, worker):
            _step(k, job, place, step, number)


def _claimed(k: Kernel, groups: _Groups, group: Index, worker: Index) -> Iterator[tuple[Value, Index]]:
    """Loop over the steps and slices that a worker gets. A step begins when all slices of the last are done.

    A worker goes along neighbouring slices until it meets another's, and in the next step comes back the same way. So
    it keeps to the same weights, and starts with those that are still in its cache.
    """
    count, done = groups.slices.blocks, groups.counters.at(group).pointer
    if isinstance(count, Known):
        yield from ((step, 0) for step in k.range(groups.times))
        return
    last_work, turning_point = k.variable(k.clock()), k.variable(worker)
    for again in k.loop():
        step = done.atomic_load() // count
        start, in_a_row = turning_point.value, k.variable(0)
        for turn in k.range(where(step < groups.times, count, 0)):
            number = (start + where((step & 1) == 0, turn, count - turn)) % count
            claims = groups.counters.at(group, 1 + number).pointer
            with k.when(claims.atomic_load() == step), k.when(claims.compare_and_swap(step, step + 1)):
                yield step, number
                done.atomic("add", 1)
                last_work.value = k.clock()
                with k.when(in_a_row.value == turn):
                    turning_point.value, in_a_row.value = number, turn + 1
        k.pause()
        # A worker that leaves has seen the step unfinished, so the one that finishes it goes on.
        is_patient = k.clock() - last_work.value < k.clock_rate() // _PATIENCE_PER_SECOND
        again.value = (step < groups.times) & (is_patient | (done.atomic_load() // count > step))


def _step(k: Kernel, job: _RecurrentJob, place: tuple[Index, Index, Index], step: Value, number: Index) -> None:
    """Take one slice of a group's hidden units through one step."""
    cell, groups, scratch, (direction, first, rows) = job.cell, job.groups, job.scratch, place
    unit, units = groups.slices.block(number)
    time = where(direction < job.first_reversed, step, groups.times - 1 - step)
    before, after = (
        tuple(groups.state(state, at, direction, first, unit) for state in range(cell.states))
        for at in (step, step + 1)
    )
    arrays = TimeStep(*scratch[:2], scratch.bias.at(0, unit), before, after, scratch.output, rows, units)

    def multiply(weight: _PackedWeight, state: View) -> None:
        """Every other step takes the panels backward, and so starts with those that are still in the cache."""
        count, width = weight.columns.blocks, weight.columns.extent
        for turn in k.range(count, nonempty=True):
            panel = where((step & 1) == 0, turn, count - 1 - turn)
            right = View(weight.panels.at(direction, number, panel).pointer, (width, 1))
            sums = View(scratch.products.at(0, weight.first_gate, panel * width).pointer, scratch.products.strides[::2])
            for height in smallest_fitting(k, rows, job.tile_rows):
                tile = float_tile(int(height), _PANEL_VECTORS)
                multiply_panel(k, tile, state, right, sums, rows, groups.slices.size, 0)

    job.inputs.load(k, scratch.inputs, (direction, time, first, 0, unit), (rows, GATES[cell.kind], units))
    hidden = groups.state(0, step, direction, first)
    if cell.quantizes_state:
        round_to_bytes(k, hidden, scratch.multiplied, rows, groups.slices.size)
    multiply(job.weights[0], scratch.multiplied if cell.quantizes_state else hidden)
    if cell.resets_first:
        apply_reset(k, cell, arrays, scratch.multiplied)
        multiply(job.weights[1], scratch.multiplied)
    advance(k, cell, arrays, groups.lengths and groups.lengths.at(first), time)
    job.result.store(k, scratch.output, (direction, time, first, unit), (rows, units))


def _tile_rows(sequences: Index) -> tuple[Known, ...]:
    """Return the heights of tile that blocks of up to so many sequences choose from."""
    heights = (1, 2, 4, 6) if current_target().registers >= 32 else (1, 2, 3)
    if type(sequences) is not SymInt:
        return (Known(next((height for height in heights if height >= sequences), heights[-1])),)
    return tuple(map(Known, heights))


def _plan_groups(problem: RecurrentProblem, lengths: Pointer | None) -> _Groups:
    cell, lanes, shared = problem.cell, current_target().lanes(FLOAT32), Arena(Region.SHARED)
    (times, batch), (directions, columns, hidden) = problem.result.shape[:2], map(int, problem.weight.shape)
    wanted = minimum(ceil_div(batch, int(_tile_rows(_MOST_SEQUENCES)[0])), _WANTED_GROUPS // directions)
    blocks = 1 if cell.quantizes_state else maximum(ceil_div(batch, _MOST_SEQUENCES), wanted)
    parts = ceil_div(columns * hidden * FLOAT32.itemsize, current_machine().block_bytes)
    parts = 1 if cell.resets_first else min(1 << (parts - 1).bit_length(), _MOST_SLICES)
    sequences, slices = EvenSplit.of(batch, blocks, 1), Split.of(hidden, round_up(ceil_div(hidden, parts), lanes))
    states = TensorDesc.dense((cell.states, 2, directions, batch, _spread(hidden)), FLOAT32)
    counters = TensorDesc.dense((directions * sequences.blocks, slices.blocks + 1, LINE_WORDS), INT64)
    return _Groups(
        sequences,
        slices._replace(blocks=known_if_one(slices.blocks)),
        times,
        View(shared.take(states.size, FLOAT32), states.strides),
        View(shared.take(counters.size, INT64), counters.strides[:2]),
        View(lengths, problem.lengths.strides) if lengths and problem.lengths else None,
    )


def _spread(count: int) -> int:
    """Return room for `count` floats in an odd number of vectors, which spreads rows over the cache's sets."""
    lanes = current_target().lanes(FLOAT32)
    return (ceil_div(count, lanes) | 1) * lanes


def _plan_scratch(groups: _Groups, gates: int, arena: Arena) -> _StepScratch:
    units, hidden = groups.slices.extent, _spread(groups.slices.size)
    rows = round_up(groups.sequences.extent, int(_tile_rows(_MOST_SEQUENCES)[0]))
    # The last panel's products may reach beyond the last gate.
    pitch = _spread(gates * units + _PANEL_VECTORS * current_target().lanes(FLOAT32))
    size = rows * (2 * pitch + units + hidden) + gates * hidden
    inputs = arena.take(size, FLOAT32)
    products = inputs + rows * pitch
    bias = products + rows * pitch
    output = bias + gates * hidden
    return _StepScratch(
        View(inputs, (pitch, units, 1)),
        View(products, (pitch, units, 1)),
        View(bias, (hidden, 1)),
        View(output, (units, 1)),
        View(output + rows * units, (hidden, 1)),
        size,
    )


class TimeLoop(Sole):
    name = "time loop"

    def lower(self, problem: RecurrentProblem, pointers: Sequence[Any], builder: Builder) -> None:
        cell, arena = problem.cell, Arena(Region.SCRATCH)
        (inputs, weight, bias, *initial, lengths, result), final = pointers[: -cell.states], pointers[-cell.states :]
        groups = _plan_groups(problem, lengths)
        scratch, hidden = _plan_scratch(groups, GATES[cell.kind], arena), groups.slices.size
        job = _RecurrentJob(
            cell,
            groups,
            0 if problem.direction == "reverse" else 1,
            _tile_rows(groups.sequences.extent),
            _pack(problem, weight, groups.slices, builder),
            _CopiedArray.of(inputs, _by_gate(problem.inputs.permute((2, 0, 1, 3)), 3, hidden), scratch.inputs.strides),
            _CopiedArray.of(bias, _by_gate(problem.bias, 1, hidden), scratch.bias.strides),
            _CopiedArray.of(result, problem.result.permute((2, 0, 1, 3)), scratch.output.strides, stores=True),
            scratch,
            arena.take(2, UINT32) if problem.flushes else None,
        )

        def states(buffers: Sequence[Pointer], arrays: Sequence[TensorDesc], stores: bool) -> tuple[_CopiedArray, ...]:
            pairs = zip(buffers, arrays, strict=True)
            return tuple(_CopiedArray.of(*pair, groups.states.strides[-2:], stores) for pair in pairs)

        message = f"{problem.name}: a sequence length is negative, or exceeds the number of time steps"
        bad_length = builder.failure(ShapeError, message) if lengths else None
        count, moving = problem.weight.shape[0] * groups.sequences.blocks, problem.initial[0].size // 4
        cycles = problem.inputs.size * (hidden + _CYCLES_PER_GATE_VECTOR) // current_target().lanes(FLOAT32)
        builder.add(
            Stage(_begin, (groups, states(initial, problem.initial, False), bad_length), count, moving),
            Stage(_recur, job, count * groups.slices.blocks, cycles),
            Stage(_end, (groups, states(final, problem.final, True)), count, moving),
        )
