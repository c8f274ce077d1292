"""Padding. Unless a convolution absorbs it, it runs as concatenations, so its input is written straight into place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from faltung.core.geometry import Axis
from faltung.core.symbolic import Index, identical
from faltung.core.tensor import with_size
from faltung.graph.axes import AxisMap, Pointwise, Windowed
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.kinds import CompositeOp

if TYPE_CHECKING:
    from faltung.graph.build import Graph

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]
PADDING_MODES: dict[PadMode, str] = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
"""What a convolution calls each of NumPy's modes."""


@dataclass(frozen=True)
class Pad(CompositeOp):
    """`numpy.pad`, with the amounts before and after each axis. None is negative."""

    amounts: tuple[tuple[Index, Index], ...]
    mode: PadMode
    value: float

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        axes = zip(inputs[0].shape, self.amounts, strict=True)
        return [TensorType(tuple(size + before + after for size, (before, after) in axes), inputs[0].dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        options: dict[str, Any] = {"constant_values": self.value} if self.mode == "constant" else {}
        return [np.pad(inputs[0], self.amounts, self.mode, **options)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        if not any(self.amounts[axis]):
            return Pointwise(axis)

        def with_window(new: Axis) -> Pad:
            return replace(self, amounts=with_size(self.amounts, axis, (new.before, new.after)))

        window = Axis(node.inputs[0].shape[axis], node.output.shape[axis], 1, 1, 1, *self.amounts[axis])
        return Windowed(axis, window, PADDING_MODES[self.mode], with_window)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def decompose(self, graph: "Graph", node: Node[Any]) -> Value:
        (x,) = node.inputs
        for axis, (before, after) in enumerate(self.amounts):
            if not identical((before, after), (0, 0)):
                x = self._pad_axis(graph, x, axis, before, after)
        return x

    def _pad_axis(self, graph: "Graph", x: Value, axis: int, before: Index, after: Index) -> Value:
        size = x.shape[axis]
        if self.mode == "constant":
            first = last = graph.constant(np.array(self.value), x.dtype)
        elif self.mode == "edge" or size <= 1:
            first, last = (graph.narrow(x, axis, at, min(size, 1)) for at in (0, size - 1))
        elif before < size and after < size:
            (head, tail), step = ((before, size - 2), -1) if self.mode == "reflect" else ((size - before, 0), 1)
            parts = graph.narrow(x, axis, head, before, step), x, graph.narrow(x, axis, tail, after, step)
            return graph.concat(parts, axis)
        else:
            return self._repeat_periods(graph, x, axis, before, after)
        ends = (
            graph.expand(first, with_size(x.shape, axis, before)),
            graph.expand(last, with_size(x.shape, axis, after)),
        )
        return graph.concat([ends[0], x, ends[1]], axis)

    def _repeat_periods(self, graph: "Graph", x: Value, axis: int, before: Index, after: Index) -> Value:
        """Reflect or wrap by more than the axis has."""
        size = x.shape[axis]
        period = x if self.mode == "wrap" else graph.concat([x, graph.narrow(x, axis, size - 2, size - 2, -1)], axis)
        outer, length, inner = x.shape[:axis], period.shape[axis], x.shape[axis + 1 :]
        start, count = -before % length, before + size + after
        turns = (start + count) // length + 1
        repeated = graph.expand(graph.reshape(period, (*outer, 1, length, *inner)), (*outer, turns, length, *inner))
        return graph.narrow(graph.reshape(repeated, (*outer, turns * length, *inner)), axis, start, count)
