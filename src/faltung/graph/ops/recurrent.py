"""LSTM, GRU and plain recurrent layers. The input's share of every gate is one linear layer ahead of the loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.chain import Chain
from faltung.core.dense import GATES, CellKind, Direction, RecurrentCell, RecurrentProblem
from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.errors import ShapeError
from faltung.core.reference import evaluate_chain
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced, Sequential
from faltung.graph.ir import Node, Order, Shape, TensorType, Value
from faltung.graph.ops.kinds import KernelOp
from faltung.graph.ops.matmul import floats
from faltung.graph.ops.sources import is_constant

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

_ACTIVATIONS = {"lstm": ("sigmoid", "tanh", "tanh"), "gru": ("sigmoid", "tanh"), "rnn": ("tanh",)}
_FIRST_STATE = 3


@dataclass(frozen=True)
class Recurrence(KernelOp):
    """Its inputs are a `RecurrentProblem`'s: the gates' inputs, weight, bias, initial states and perhaps lengths.

    Its outputs are the hidden state at every time, and the final states.
    """

    cell: RecurrentCell
    direction: Direction

    writes_any_strides = True

    @property
    def _states(self) -> range:
        """The positions of the initial states among the inputs."""
        return range(_FIRST_STATE, _FIRST_STATE + self.cell.states)

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        result = TensorType((*inputs[0].shape[:3], inputs[1].shape[2]), FLOAT32)
        return [result, *(TensorType(inputs[position].shape, FLOAT32) for position in self._states)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        gates, weight, bias = inputs[:_FIRST_STATE]
        final = np.array([inputs[position] for position in self._states], np.float64)
        result, lengths = np.zeros((*gates.shape[:3], weight.shape[2])), inputs[self._states.stop :]
        ends = lengths[0][:, None] if lengths else np.full((gates.shape[1], 1), len(gates))
        for way in range(len(weight)):
            for time in range(len(gates))[:: -1 if way or self.direction == "reverse" else 1]:
                states = self._step(gates[time, :, way], weight[way], bias[way], final[:, way])
                final[:, way] = np.where(time < ends, states, final[:, way])
                result[time, :, way] = np.where(time < ends, states[0], 0)
        return [each.astype(FLOAT32) for each in (result, *(np.where(ends > 0, final, 0) if lengths else final))]

    def _step(self, given: np.ndarray, weight: np.ndarray, bias: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
        cell, bound = self.cell, np.inf if self.cell.clip is None else self.cell.clip
        inputs, weights, biases = (np.split(each, GATES[cell.kind], -1) for each in (given, weight.T, bias))
        multiplied = _rounded_to_bytes(states[0].astype(FLOAT32)) if cell.quantizes_state else states[0]

        def activation(number: int, x: np.ndarray) -> np.ndarray:
            return evaluate_chain(cell.activations[number], [x], FLOAT64)

        def gate(number: int, function: int, hidden: np.ndarray = multiplied, reset: Any = 1) -> np.ndarray:
            total = inputs[number] + reset * (hidden @ weights[number] + biases[number])
            return activation(function, np.clip(total, -bound, bound))

        if cell.kind == "lstm":
            memory = gate(2, 0) * states[1] + gate(0, 0) * gate(3, 1)
            return [gate(1, 0) * activation(2, memory), memory]
        if cell.kind == "gru":
            kept, reset = gate(0, 0), gate(1, 0)
            candidate = gate(2, 1, reset=reset) if cell.linear_before_reset else gate(2, 1, reset * states[0])
            return [(1 - kept) * candidate + kept * states[0]]
        return [gate(0, 0)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        if position == self._states.stop or (axis == 1 and (position == 0 or position in self._states)):
            return Pointwise(1)
        if position or axis:
            return Reduced("a recurrent layer streams only along time or its batch")
        if self.direction != "forward" or len(node.inputs) > self._states.stop:
            return Reduced("a recurrent layer that runs backward, or is told its lengths, needs the whole input")
        return Sequential(0, tuple((initial, final) for final, initial in enumerate(self._states, 1)))

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [tuple(range(each.ndim)) for each in node.outputs]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        gates, weight, bias, *initial = (each.desc for each in inputs[: self._states.stop])
        lengths = inputs[self._states.stop] if len(inputs) > self._states.stop else None
        result, *final = (each.desc for each in outputs)
        arrays = gates, weight, bias, tuple(initial), lengths and lengths.desc, result, tuple(final)
        problem = RecurrentProblem(
            self.cell, self.direction, *arrays, is_constant(node.inputs[1]), not exact, str(node)
        )
        return BoundProblem(problem, (*inputs[: self._states.stop], lengths, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return self.cell.kind if self.direction == "forward" else f"{self.direction} {self.cell.kind}", ()


def _rounded_to_bytes(x: np.ndarray) -> np.ndarray:
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or 1
    zero_point = np.rint(-low / scale)
    return np.asarray((np.clip(np.rint(x / scale) + zero_point, 0, 255) - zero_point) * scale)


def recurrent(
    graph: "Graph",
    kind: CellKind,
    x: "Operand",
    w: "Operand",
    r: "Operand",
    input_bias: "Operand | None" = None,
    hidden_bias: "Operand | None" = None,
    *,
    direction: Direction = "forward",
    h: "Operand | None" = None,
    c: "Operand | None" = None,
    lengths: "Operand | None" = None,
    linear_before_reset: bool = False,
    activations: Sequence[Chain] | None = None,
    clip: float | None = None,
    quantize_hidden: bool = False,
) -> tuple[Value, ...]:
    """Run a recurrent layer over x (T, B, I), and return y (T, B, D, H), the final h (D, B, H) and an LSTM's final c.

    There are D directions. `w` is (D, gates * H, I), `r` is (D, gates * H, H), and the biases are (D, gates * H), with
    the gates in the order of a `RecurrentCell`. `h` and `c` are the initial states, and `lengths` has B integers.
    With `quantize_hidden`, `r` multiplies the hidden state as DynamicQuantizeLinear rounds it.
    """
    x, r = floats(graph, x), floats(graph, r)
    if x.ndim != 3 or r.ndim != 3 or shapes.is_empty(r) or not x.shape[2]:
        raise ShapeError(f"a recurrent layer cannot take an input of shape {x.shape} with a weight of shape {r.shape}")
    (times, batch, features), hidden = x.shape, int(r.shape[2])
    ways, gates = 2 if direction == "bidirectional" else 1, GATES[kind] * hidden

    def checked(name: str, operand: "Operand | None", shape: Shape) -> Value:
        value = graph.expand(0.0, shape) if operand is None else floats(graph, operand)
        if not shapes.same(value.shape, shape):
            raise ShapeError(f"{name} has shape {value.shape} but must have shape {shape}")
        return value

    weight = graph.reshape(checked("the input's weight", w, (ways, gates, features)), (ways * gates, features))
    bias = graph.reshape(checked("the input's bias", input_bias, (ways, gates)), (ways * gates,))
    projected = graph.permute(graph.linear(graph.permute(x, (1, 0, 2)), weight, bias), (1, 0, 2))
    inputs = [
        graph.reshape(projected, (times, batch, ways, gates)),
        checked("the recurrent weight", r, (ways, gates, hidden)),
        checked("the recurrent bias", hidden_bias, (ways, gates)),
        checked("the initial hidden state", h, (ways, batch, hidden)),
    ]
    if kind == "lstm":
        inputs.append(checked("the initial cell state", c, (ways, batch, hidden)))
    if lengths is not None:
        inputs.append(lengths := graph.constant(lengths))
        if lengths.dtype.kind != "i" or not shapes.same(lengths.shape, (batch,)):
            raise ShapeError(f"the sequence lengths are {lengths.dtype}{lengths.shape} but must be {batch} integers")
    usual = [Chain().then(name) for name in _ACTIVATIONS[kind]]
    functions = usual if activations is None else activations
    if len(functions) != len(usual):
        raise ShapeError(f"{len(functions)} activations are given, but this kind of layer takes {len(usual)}")
    cell = RecurrentCell(kind, tuple(functions), bool(linear_before_reset), clip, quantize_hidden)
    return tuple(graph.add(Recurrence(cell, direction), *inputs).node.outputs)
