"""Counting along an axis, and what is made from that: ranges and triangles."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.dtypes import FLOAT64, INT64, DType, is_float
from faltung.core.errors import ShapeError
from faltung.core.indexing import IotaProblem
from faltung.core.symbolic import Index
from faltung.graph.axes import AxisMap
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand


@dataclass(frozen=True)
class Iota(KernelOp):
    """The int64 numbers from 0 to `count - 1`. It has no inputs."""

    count: Index

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType((self.count,), INT64)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.arange(self.count, dtype=INT64)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        raise IndexError(f"{node} has no input {position}")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [(0,)]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(IotaProblem(outputs[0].desc), outputs)

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "iota", ()


def arange(graph: "Graph", count: Index, start: "Operand" = 0, step: "Operand" = 1, dtype: DType = INT64) -> Value:
    """Return `start + step * i` for each i below `count`. Floats are computed in float64, and rounded once."""
    if count < 0:
        raise ShapeError(f"a range cannot have {count} elements")
    numbers, wide = graph.move(Iota(count)), FLOAT64 if is_float(dtype) else INT64
    for function, operand, neutral in ("multiply", step, 1), ("add", start, 0):
        if not (isinstance(operand, (int, float)) and operand == neutral):
            numbers = graph.apply(function, numbers, operand, dtype=wide)
    return graph.cast(numbers, dtype)


def triangle(graph: "Graph", x: "Operand", diagonal: "Operand" = 0, upper: bool = True) -> Value:
    """Keep the upper or the lower triangle of the last two axes, as `numpy.triu` and `numpy.tril` do."""
    x = graph.constant(x)
    if x.ndim < 2:
        raise ShapeError(f"x has shape {x.shape}, but needs rows and columns")
    rows, columns = (arange(graph, size) for size in x.shape[-2:])
    offsets = graph.apply("subtract", columns, graph.reshape(rows, (x.shape[-2], 1)))
    return graph.apply("select", graph.apply("greater_equal" if upper else "less_equal", offsets, diagonal), x, False)
