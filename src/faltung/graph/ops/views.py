"""Operators that show their input's elements in another order, shape or number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.buffers import BufferView
from faltung.core.geometry import Axis
from faltung.core.symbolic import Index
from faltung.core.tensor import matching_axes, with_size
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced, Regrouped, Windowed
from faltung.graph.ir import Gradients, Node, Order, Shape, TensorType, Value
from faltung.graph.ops.kinds import ViewOp
from faltung.graph.ops.reduce import sum_to

if TYPE_CHECKING:
    from faltung.graph.build import Graph


@dataclass(frozen=True)
class Permute(ViewOp):
    """Axis i of the output is axis `order[i]` of the input."""

    order: tuple[int, ...]

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(tuple(inputs[0].shape[axis] for axis in self.order), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [inputs[0].transpose(self.order)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(self.order.index(axis))

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [tuple(self.order.index(axis) for axis in orders[0])]

    def view(self, source: BufferView) -> BufferView:
        return source.permuted(self.order)

    def source_view(self, node: Node[Any], destination: BufferView) -> BufferView:
        return destination.permuted(shapes.inverse(self.order))

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        return [graph.permute(given[0], shapes.inverse(self.order))]


@dataclass(frozen=True)
class Slice(ViewOp):
    """`count` elements of one axis from `start` on, all of which the input has."""

    axis: int
    start: Index
    count: Index
    step: int

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(with_size(inputs[0].shape, self.axis, self.count), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        leading = np.moveaxis(inputs[0], self.axis, 0)
        return [np.moveaxis(leading[self.start :: self.step][: self.count], 0, self.axis)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        if axis != self.axis:
            return Pointwise(axis)
        if self.step < 0:
            return Reduced("it reverses the streamed axis")
        size, last = node.inputs[0].shape[axis], self.start + (self.count - 1) * self.step
        window = Axis(size, self.count, 1, self.step, 1, -self.start, -((size - 1 - last) // self.step) * self.step)
        return Windowed(axis, window, "zeros", lambda new: replace(self, start=-new.before, count=new.count))

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def view(self, source: BufferView) -> BufferView:
        return source.sliced(self.axis, self.start, self.count, self.step)

    def source_view(self, node: Node[Any], destination: BufferView) -> None:
        return None

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        (gradient,), axis, step = given, self.axis, abs(self.step)
        span, first = (self.count - 1) * step + 1, self.start

        def padded(x: Value, axis: int, before: Index, after: Index) -> Value:
            return graph.pad(x, [(before, after) if each == axis else (0, 0) for each in range(x.ndim)])

        if self.step < 0:
            gradient, first = graph.slice(gradient, axis, step=-1), self.start - span + 1
        if step > 1:
            outer, inner = gradient.shape[:axis], gradient.shape[axis + 1 :]
            spaced = padded(graph.reshape(gradient, (*outer, self.count, 1, *inner)), axis + 1, 0, step - 1)
            gradient = graph.narrow(graph.reshape(spaced, (*outer, self.count * step, *inner)), axis, 0, span)
        return [padded(gradient, axis, first, node.inputs[0].shape[axis] - first - span)]


@dataclass(frozen=True)
class Reshape(ViewOp):
    """The input's elements, in the order of their indices, in another shape."""

    shape: Shape

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(self.shape, inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [inputs[0].reshape(self.shape)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        old = node.inputs[0].shape
        before, after = next((run for run in matching_axes(old, self.shape) if axis in run[0]), ([-1], []))
        if before[0] != axis:
            return Reduced("it puts another axis outside the streamed one")
        if len(before) == len(after) == 1:
            return Pointwise(after[0])
        per_input, per_output = math.prod(old[n] for n in before[1:]), math.prod(self.shape[n] for n in after[1:])
        return Regrouped(after[0], int(per_input), int(per_output), after[-1] - after[0])

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        """The order under which it is a view, if the axes that it joins lie together."""
        (order,), rank = orders, len(self.shape)
        runs = sorted(matching_axes(node.inputs[0].shape, self.shape), key=lambda run: order.index(run[0][0]))
        olds, news = ([axis for run in runs for axis in run[side]] for side in range(2))
        if olds != [axis for axis in order if axis in olds]:
            # A copy is cheapest if it keeps a last axis that lies innermost, as the features of tokens do.
            keeps_rows = runs[-1] == ([len(order) - 1], [rank - 1])
            return [tuple(range(rank)) if keeps_rows else shapes.image_order(self.shape)]
        if news == sorted(news):
            return [tuple(range(rank))]
        return [(*(axis for axis in range(rank) if axis not in news), *news)]

    def view(self, source: BufferView) -> BufferView | None:
        return source.reshaped(self.shape)

    def source_view(self, node: Node[Any], destination: BufferView) -> BufferView | None:
        return destination.reshaped(node.inputs[0].shape)

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        return [graph.reshape(given[0], node.inputs[0].shape)]


@dataclass(frozen=True)
class Expand(ViewOp):
    """Repeats the input's axes of length 1, up to a shape of the same rank."""

    shape: Shape

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [TensorType(self.shape, inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [np.broadcast_to(inputs[0], self.shape)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def view(self, source: BufferView) -> BufferView:
        return source.expanded(self.shape)

    def source_view(self, node: Node[Any], destination: BufferView) -> None:
        return None

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        return [sum_to(graph, given[0], node.inputs[0].shape)]
