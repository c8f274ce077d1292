"""Softmax, log-softmax, layer norm and RMS norm, each over some axes together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.dense import LONGEST_ROW, RowKind, RowProblem, UndefinedRows
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.derivatives import Term
from faltung.graph.ops.kinds import EpilogueOp, functions_of
from faltung.graph.ops.matmul import floats
from faltung.graph.ops.reduce import ProductSums, count_terms

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand


@dataclass(frozen=True)
class RowNorm(EpilogueOp):
    """Normalises each row of its input, which is the elements that differ only on `axes`."""

    kind: RowKind
    axes: tuple[int, ...]
    epsilon: float = 0.0
    undefined: UndefinedRows = UndefinedRows.NAN

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(inputs[0].shape, self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x = inputs[0].astype(np.float64)
        if self.kind == "softmax":
            y = evaluate_softmax(x, self.axes, self.undefined)
        elif self.kind == "log_softmax":
            lowered = x - x.max(self.axes, keepdims=True)
            y = lowered - np.log(np.exp(lowered).sum(self.axes, keepdims=True))
        else:
            centred = x - x.mean(self.axes, keepdims=True) if self.kind == "layer_norm" else x
            y = centred / np.sqrt(np.square(centred).mean(self.axes, keepdims=True) + self.epsilon)
        return [self.evaluate_epilogue(y, inputs)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        name = "a softmax" if "softmax" in self.kind else "a norm"
        return Reduced(f"{name} needs the whole input") if position == 0 and axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders[:1]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (result,) = outputs
        epilogue, _ = self.fused_epilogue(inputs, result)
        problem = RowProblem(self.kind, inputs[0].desc, result.desc, self.axes, self.epsilon, self.undefined, epilogue)
        return BoundProblem(problem, (*inputs, result))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return self.kind, functions_of(self.epilogue)

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        (x,), g, y = node.inputs, Term(graph, given[0]), Term(graph, node.output)
        if self.kind == "log_softmax":
            return [(g - y.apply("exp") * graph.reduce("sum", g.value, self.axes)).value]
        total, along = (Term(graph, each) for each in graph.add(ProductSums(self.axes), g.value, y.value).node.outputs)
        if self.kind == "softmax":
            return [(y * (g - along)).value]
        count, (mean, spread) = count_terms(x, self.axes), (Term(graph, each) for each in graph.moments(x, self.axes))
        if self.kind == "layer_norm":
            g = g - total / count
        else:
            spread = spread + mean * mean
        return [((g - y * (along / count)) * graph.inverse_root(spread.value, self.epsilon)).value]


def evaluate_softmax(x: np.ndarray, axes: tuple[int, ...], undefined: UndefinedRows) -> np.ndarray:
    """Softmax in NumPy."""
    largest = x.max(axes, keepdims=True, initial=-np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(x - largest)
    y: np.ndarray = powers / powers.sum(axes, keepdims=True)
    if undefined is UndefinedRows.NAN:
        return y
    return np.where(np.isnan(y) if undefined is UndefinedRows.ZERO else largest == -np.inf, 0, y)


def fits_kernel(op: RowNorm, x: Value) -> bool:
    """Whether a row stays in the cache."""
    return bool(math.prod(x.shape[axis] for axis in op.axes) <= LONGEST_ROW)


def normalise(graph: "Graph", op: RowNorm, x: Value) -> Value:
    """Apply `op`. Rows that outgrow the cache take reductions instead, which also share one row among threads."""
    if fits_kernel(op, x):
        return graph.add(op, x)
    apply = graph.apply
    if op.kind == "layer_norm":
        mean, variance = graph.moments(x, op.axes)
        return apply("multiply", apply("subtract", x, mean), graph.inverse_root(variance, op.epsilon))
    if op.kind == "rms_norm":
        mean, variance = graph.moments(x, op.axes)
        return apply("multiply", x, graph.inverse_root(apply("add", apply("power", mean, 2), variance), op.epsilon))
    lowered = apply("subtract", x, largest := graph.reduce("max", x, op.axes))
    total = graph.reduce("sum", powers := apply("exp", lowered), op.axes)
    if op.kind == "log_softmax":
        return apply("subtract", lowered, apply("log", total))
    y = apply("divide", powers, total)
    if op.undefined is UndefinedRows.ZERO_IF_MASKED:
        return apply("select", apply("equal", largest, -math.inf), 0.0, y)
    return apply("select", apply("greater", total, 0.0), y, 0.0) if op.undefined is UndefinedRows.ZERO else y


def _over(graph: "Graph", kind: RowKind, x: "Operand", axes: Sequence[int], epsilon: float = 0.0) -> Value:
    x = floats(graph, x)
    return normalise(graph, RowNorm(kind, shapes.sorted_axes(axes, x.ndim), float(epsilon)), x)


def softmax(graph: "Graph", x: "Operand", axes: Sequence[int], logarithmic: bool = False) -> Value:
    """Softmax over `axes` together, or its logarithm."""
    return _over(graph, "log_softmax" if logarithmic else "softmax", x, axes)


def layer_norm(graph: "Graph", x: "Operand", axes: Sequence[int], epsilon: float) -> Value:
    """Layer norm over `axes` together, without its scale and shift."""
    return _over(graph, "layer_norm", x, axes, epsilon)


def rms_norm(graph: "Graph", x: "Operand", axes: Sequence[int], epsilon: float) -> Value:
    """RMS norm over `axes` together, without its scale."""
    return _over(graph, "rms_norm", x, axes, epsilon)
