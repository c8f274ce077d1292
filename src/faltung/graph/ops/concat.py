"""Concatenation. It has no kernel: the layout has each part written into its place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from faltung.core.tensor import with_size
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Joined, Pointwise
from faltung.graph.ir import Node, Op, Order, TensorType, Value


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
