"""The element-wise part of a recurrent layer's time step."""

from collections.abc import Iterator
from typing import NamedTuple

from faltung.core.dense import RecurrentCell
from faltung.core.dtypes import FLOAT32, INT32, INT64
from faltung.cpu.jit import Index, Kernel, Pointer, Value, clamp, convert, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.elementary import whole
from faltung.cpu.micro.functions import evaluate


class TimeStep(NamedTuple):
    """The arrays of one time step, for some hidden units of some sequences. All have room for whole vectors."""

    inputs: View
    """Along the sequences and the gates, as `products` is."""
    products: View
    """Of the hidden state and the weight."""
    bias: View
    """Along the gates."""
    before: tuple[View, ...]
    """The states, along the sequences."""
    after: tuple[View, ...]
    output: View
    sequences: Index
    units: Index


class _Gates:
    """Emits the sums and activations for one vector of hidden units of one sequence."""

    def __init__(self, cell: RecurrentCell, step: TimeStep, row: Value, unit: Value) -> None:
        self.cell, self.step, self.row, self.unit = cell, step, row, unit

    @staticmethod
    def each(k: Kernel, cell: RecurrentCell, step: TimeStep, row: Value) -> Iterator["_Gates"]:
        for unit in k.range(0, step.units, k.lanes(FLOAT32), nonempty=True):
            yield _Gates(cell, step, row, unit)

    def place(self, array: View, *gate: int) -> Pointer:
        return array.at(self.row, *gate).pointer + self.unit

    def states(self) -> list[Value]:
        return [self.place(state).vector() for state in self.step.before]

    def activation(self, number: int, x: Value) -> Value:
        return evaluate(self.cell.activations[number], [x], FLOAT32)

    def gate(self, gate: int, activation: int, reset: Value | None = None) -> Value:
        step, bound = self.step, self.cell.clip
        recurrent = self.place(step.products, gate).vector() + step.bias.at(gate).pointer.vector(self.unit)
        total = self.place(step.inputs, gate).vector() + (recurrent if reset is None else recurrent * reset)
        return self.activation(activation, total if bound is None else clamp(total, -bound, bound))

    def next_states(self) -> list[Value]:
        states = self.states()
        if self.cell.kind == "lstm":
            memory = self.gate(2, 0) * states[1] + self.gate(0, 0) * self.gate(3, 1)
            return [self.gate(1, 0) * self.activation(2, memory), memory]
        if self.cell.kind == "gru":
            kept = self.gate(0, 0)
            candidate = self.gate(2, 1, self.gate(1, 0) if self.cell.linear_before_reset else None)
            return [(1 - kept) * candidate + kept * states[0]]
        return [self.gate(0, 0)]


@routine
def apply_reset(k: Kernel, cell: RecurrentCell, step: TimeStep, target: View) -> None:
    """Multiply a GRU's state by its reset gate."""
    for row in k.range(step.sequences, nonempty=True):
        for gates in _Gates.each(k, cell, step, row):
            gates.place(target)[0] = gates.gate(1, 0) * gates.states()[0]


@routine
def advance(k: Kernel, cell: RecurrentCell, step: TimeStep, lengths: View | None, time: Index) -> None:
    """Compute the new states and the output. A sequence that has ended keeps its states, and gives zeros."""
    for row in k.range(step.sequences, nonempty=True):
        has_ended = False if lengths is None else convert(lengths.at(row).pointer[0], INT64) <= time
        for is_running in k.cases(has_ended, True):
            for gates in _Gates.each(k, cell, step, row):
                states = gates.next_states() if is_running else gates.states()
                gates.place(step.output)[0] = states[0] if is_running else k.constant(0, FLOAT32, states[0].lanes)
                for array, state in zip(step.after, states, strict=True):
                    gates.place(array)[0] = state


@routine
def round_to_bytes(k: Kernel, state: View, target: View, sequences: Index, hidden: Index) -> None:
    """Round to 256 even levels that span all elements and zero, as ONNX's DynamicQuantizeLinear does."""
    lanes = k.lanes(FLOAT32)
    lowest, highest = (k.variable(k.constant(0, FLOAT32, lanes)) for _ in range(2))
    for row in k.range(sequences, nonempty=True):
        for unit in k.range(0, hidden, lanes, nonempty=True):
            inside = k.constant(range(lanes), INT32) < convert(hidden - unit, INT32)
            value = where(inside, state.at(row).pointer.vector(unit), 0)
            lowest.value, highest.value = minimum(lowest.value, value), maximum(highest.value, value)
    low, high = lowest.value, highest.value
    while low.lanes > 1:
        low, high = minimum(*low.halves()), maximum(*high.halves())
    scale = where(high == low, 1, (high - low) / 255)
    zero_point = whole(-low / scale)
    for row in k.range(sequences, nonempty=True):
        for unit in k.range(0, hidden, lanes, nonempty=True):
            level = clamp(whole(state.at(row).pointer.vector(unit) / scale) + zero_point, 0, 255)
            target.at(row).pointer[unit] = (level - zero_point) * scale
