"""Giving every value of a graph its place in memory, so that as few elements as possible are ever copied.

Three walks do it. The first chooses the order of each value's axes in memory. The second runs backward, and hands each
producer the destination that its value must reach: a result, or a part of a concatenation. The third makes the views,
and a copy wherever a value did not come to lie in its destination.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

from faltung.core.buffers import BufferView, TemporaryBuffer, Views
from faltung.core.chain import Chain
from faltung.core.symbolic import identical
from faltung.graph import shapes
from faltung.graph.constants import LazyArray
from faltung.graph.ir import Node, Order, Value, in_order
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import KernelOp, ViewOp
from faltung.graph.ops.sources import Argument, Constant, SourceOp


class KernelCall(NamedTuple):
    """A node to compute, and where its inputs and outputs lie."""

    node: Node[KernelOp]
    inputs: Views
    outputs: Views


class MemoryLayout:
    """The kernel calls of a graph, in order. The results go to a run's arrays from position `first_result` on."""

    def __init__(self, results: Sequence[Value], first_result: int, passes: Container[str]) -> None:
        self.calls: list[KernelCall] = []
        self.constants: list[LazyArray] = []
        """The constants that the calls read, which must outlive them."""
        self._passes = passes
        self._orders: dict[Value, Order] = {}
        self._destinations: dict[Value, BufferView] = {}
        self._views: dict[Value, BufferView] = {}
        self._written_through: set[Value] = set()
        """The views that reach their destination because their input does."""
        nodes = list(in_order(results))
        for node in nodes:
            self._orders.update(zip(node.outputs, self._choose_orders(node), strict=True))
        arguments = [
            BufferView.of_argument(position, value.shape, value.dtype, range(value.ndim))
            for position, value in enumerate(results, first_result)
        ]
        for value, argument in zip(results, arguments, strict=True):
            self._offer(value, argument)
        for node in reversed(nodes):
            if not _is_idle(node):
                self._pass_destination_on(node)
        for node in nodes:
            views = map(self._temporary, node.outputs) if _is_idle(node) else self._place(node)
            self._views.update(zip(node.outputs, views, strict=True))
        for value, argument in zip(results, arguments, strict=True):
            self._deliver(value, argument)

    def lines(self) -> Iterator[list[KernelCall]]:
        """Group the calls into lines, in which only the next call reads each output, whole and as its first input."""
        uses = Counter(view.buffer for call in self.calls for view in (*call.inputs, *call.outputs))

        def hands_on(earlier: KernelCall, later: KernelCall) -> bool:
            output = earlier.outputs[0]
            is_private = isinstance(output.buffer, TemporaryBuffer) and uses[output.buffer] == 2
            return is_private and any(
                identical(output.shape, x.shape) and output.coincides(x) for x in later.inputs[:1]
            )

        line: list[KernelCall] = []
        for call in self.calls:
            if line and not ("depth first" in self._passes and hands_on(line[-1], call)):
                yield line
                line = []
            line.append(call)
        if line:
            yield line

    def _choose_orders(self, node: Node[Any]) -> Sequence[Order]:
        is_plain = "layout" not in self._passes or _is_idle(node)
        is_fixed = isinstance(node.op, Argument) or (isinstance(node.op, KernelOp) and not node.op.writes_any_strides)
        if is_plain and not is_fixed:
            return [tuple(range(each.ndim)) for each in node.outputs]
        orders: Sequence[Order] = node.op.memory_order(node, [self._orders[each] for each in node.inputs])
        return orders

    def _temporary(self, value: Value) -> BufferView:
        return BufferView.of_temporary(value.shape, value.dtype, self._orders[value])

    def _offer(self, value: Value, destination: BufferView) -> bool:
        """A value takes the first destination that it is offered, which is that of its last reader."""
        if "placement" not in self._passes or value.dtype != destination.dtype:
            return False
        if isinstance(value.op, KernelOp) and not value.op.writes_any_strides:
            return False
        return self._destinations.setdefault(value, destination) is destination

    def _pass_destination_on(self, node: Node[Any]) -> None:
        value = node.output
        destination = self._destinations.get(value)
        if isinstance(node.op, Concat):
            destination = self._destinations[value] = destination or self._adjoining(node) or self._temporary(value)
            for part, slot in _slots(node, destination):
                self._offer(part, slot)
        elif destination and isinstance(node.op, ViewOp):
            source = node.op.source_view(node, destination)
            if source and self._offer(node.inputs[0], source):
                self._written_through.add(value)

    def _adjoining(self, node: Node[Concat]) -> BufferView | None:
        """Where the parts already lie side by side, as those of a dense block do in its last concatenation."""
        if not all(part in self._destinations and not shapes.is_empty(part) for part in node.inputs):
            return None
        whole = self._destinations[node.inputs[0]]._replace(shape=node.output.shape)
        return whole if all(slot.coincides(self._destinations[part]) for part, slot in _slots(node, whole)) else None

    def _place(self, node: Node[Any]) -> Views:
        """Add the calls that compute a node, and return the views from which its outputs are read."""
        if isinstance(node.op, KernelOp):
            outputs = [self._destinations.get(each) or self._temporary(each) for each in node.outputs]
            self.calls.append(KernelCall(node, [self._views[each] for each in node.inputs], outputs))
            return outputs
        destination = self._destinations.get(node.output)
        if destination and isinstance(node.op, Concat):
            for part, slot in _slots(node, destination):
                self._deliver(part, slot, node.names)
            return [destination]
        if destination and node.output in self._written_through:
            return [destination]
        if isinstance(node.op, Constant):
            self.constants.append(node.op.value)
        view = node.op.view() if isinstance(node.op, SourceOp) else self._view_or_copy(node)
        if destination:
            self._copy(node.output, view, destination, node.names)
        return [view]

    def _view_or_copy(self, node: Node[ViewOp]) -> BufferView:
        """Only a reshape can be no view. In the plain order, every shape is a view of every other."""
        (x,), value = node.inputs, node.output
        if view := node.op.view(self._views[x]):
            return view
        for order in (self._orders[value], range(value.ndim)):
            target = BufferView.of_temporary(value.shape, value.dtype, order)
            if source := node.op.source_view(node, target):
                self._copy(x, self._views[x], source, node.names)
                return target
        raise AssertionError

    def _deliver(self, value: Value, target: BufferView, names: tuple[str, ...] = ()) -> None:
        destination = self._destinations.get(value)
        if not shapes.is_empty(value) and not (destination and destination.coincides(target)):
            self._copy(value, self._views[value], target, names or value.node.names)

    def _copy(self, value: Value, source: BufferView, target: BufferView, names: tuple[str, ...]) -> None:
        if not source.coincides(target):
            self.calls.append(KernelCall(Node(Elementwise(Chain(), target.dtype), [value], names), [source], [target]))


def _is_idle(node: Node[Any]) -> bool:
    """Whether there is nothing to compute, since all outputs are empty."""
    return not any(all(shape) for shape, _ in node.types)


def _slots(node: Node[Concat], whole: BufferView) -> Iterator[tuple[Value, BufferView]]:
    start, axis = 0, node.op.axis
    for part in node.inputs:
        yield part, whole.sliced(axis, start, part.shape[axis])
        start += part.shape[axis]
