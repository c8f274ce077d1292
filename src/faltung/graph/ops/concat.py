"""Concatenation. It has no kernel: the layout has each part written into its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.tensor import with_size
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Joined, Pointwise
from faltung.graph.ir import Gradients, Node, Op, Order, TensorType, Value

if TYPE_CHECKING:
    from faltung.graph.build import Graph


@dataclass(frozen=True)
class Concat(Op):
    """Joins its inputs along `axis`."""

    axis: int

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        shape = with_size(inputs[0].shape, self.axis, sum(each.shape[self.axis] for each in inputs))
        return [TensorType(shape, reduce(np.promote_types, {each.dtype for each in inputs}))]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.concatenate(inputs, self.axis)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Joined(axis) if axis == self.axis else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [shapes.leading_order(node.inputs, orders)]

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        counts = [each.shape[self.axis] for each in node.inputs]
        spans = zip(accumulate(counts, initial=0), counts, strict=False)
        return [graph.narrow(given[0], self.axis, start, count) for start, count in spans]
