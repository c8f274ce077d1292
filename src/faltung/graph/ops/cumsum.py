"""Cumulative sums along one axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.dtypes import BOOL, FLOAT64, is_float
from faltung.core.elementwise import CumSumProblem
from faltung.core.errors import DTypeError
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Gradients, Node, Order, TensorType, Value
from faltung.graph.ops.kinds import KernelOp

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand


@dataclass(frozen=True)
class CumSum(KernelOp):
    """The running sums along `axis`. If `exclusive`, each leaves out its own element."""

    axis: int
    exclusive: bool

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [inputs[0].type]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        sums = np.cumsum(x.astype(FLOAT64) if is_float(x.dtype) else x, self.axis)
        if self.exclusive:
            sums = np.insert(sums, 0, 0, self.axis).take(np.arange(x.shape[self.axis]), self.axis)
        return [sums.astype(x.dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a cumulative sum needs all the earlier input") if axis == self.axis else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        problem = CumSumProblem(inputs[0].desc, outputs[0].desc, self.axis, self.exclusive)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "cumsum", ()

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        return [graph.cumsum(given[0], self.axis, self.exclusive, reverse=True)]


def cumsum(graph: "Graph", x: "Operand", axis: int, exclusive: bool = False, reverse: bool = False) -> Value:
    """Return the running sums along an axis, from its start or else from its end, in the type of x."""
    x = graph.constant(x)
    if x.dtype == BOOL:
        raise DTypeError("a cumulative sum takes numbers, not bool")
    axis = shapes.axis(axis, x.ndim)

    def oriented(value: Value) -> Value:
        return graph.slice(value, axis, step=-1) if reverse else value

    return oriented(graph.add(CumSum(axis, exclusive), oriented(x)))
