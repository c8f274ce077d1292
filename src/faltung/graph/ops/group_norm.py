"""Group and instance normalisation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.kinds import CompositeOp

if TYPE_CHECKING:
    from faltung.graph.build import Graph


@dataclass(frozen=True)
class GroupNorm(CompositeOp):
    """Normalises each group of channels of each item. Its inputs are x, and a scale and a bias for each channel."""

    groups: int
    epsilon: float

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [inputs[0].type]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, (weight, bias) = inputs[0], (each.reshape(-1, *[1] * (inputs[0].ndim - 2)) for each in inputs[1:])
        grouped = x.reshape(len(x), self.groups, -1).astype(np.float64)
        normal = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + self.epsilon)
        return [(normal.reshape(x.shape) * weight + bias).astype(x.dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(0) if position == axis == 0 else Reduced("a norm needs the whole input")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders[:1]

    def decompose(self, graph: "Graph", node: Node[Any]) -> Value:
        """One pass finds each channel's moments. Applying them is element-wise, so a convolution can absorb that."""
        x, weight, bias = node.inputs
        apply, (batch, channels), ones = graph.apply, x.shape[:2], [1] * (x.ndim - 2)
        mean, variance = graph.moments(x, range(2, x.ndim))
        if channels != self.groups:
            grouped, shape = (batch, self.groups, channels // self.groups), mean.shape
            own, variance = graph.reshape(mean, grouped), graph.reshape(variance, grouped)
            mean = graph.reduce("mean", own, [2])
            spread = apply("power", apply("subtract", own, mean), 2)
            variance = graph.reduce("mean", apply("add", variance, spread), [2])
            mean, variance = (graph.reshape(graph.expand(each, grouped), shape) for each in (mean, variance))
        weight, bias = (graph.reshape(each, (1, channels, *ones)) for each in (weight, bias))
        scale = apply("multiply", graph.inverse_root(variance, self.epsilon), weight)
        return apply("add", apply("multiply", apply("subtract", x, mean), scale), bias)
