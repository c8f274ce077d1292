"""Giving every node of a graph its place, so that as few elements as possible are ever copied.

Three walks do it. The first chooses the order of each node's axes in memory. The second runs backward, and hands each
producer the home that its value must reach: an output, or a part of a concatenation. The third makes the views, and
a copy wherever a value did not come to lie in its home.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.chain import Chain
from faltung.core.symbolic import identical
from faltung.cpu.runtime.memory import Arena
from faltung.graph import shapes
from faltung.graph.constants import Constants, Known
from faltung.graph.nodes import (
    Concat,
    Constant,
    Convolution,
    Expand,
    Input,
    Map,
    Node,
    Permute,
    Reduce,
    Reshape,
    Slice,
    View,
    in_order,
)
from faltung.graph.places import Place


class Task(NamedTuple):
    """A node to compute. A copy is a map without steps."""

    node: Node
    sources: tuple[Place, ...]
    target: Place


class Layout:
    """The results go to the call's arrays from `first_output` on."""

    def __init__(self, results: Sequence[Node], first_output: int, known: Constants, passes: Container[str]) -> None:
        self.tasks: list[Task] = []
        self.constants: list[Known] = []
        """What the tasks read, which must outlive them."""
        self._known, self._passes = known, passes
        self._orders: dict[Node, tuple[int, ...]] = {}
        self._homes: dict[Node, Place] = {}
        self._places: dict[Node, Place] = {}
        self._written_through: set[Node] = set()
        """Views that reach their home because their source does."""
        nodes = list(in_order(results))
        for node in nodes:
            self._orders[node] = self._order(node)
        outputs = [
            Place.of_call(position, node.shape, node.dtype) for position, node in enumerate(results, first_output)
        ]
        for node, output in zip(results, outputs, strict=True):
            self._offer(node, output)
        for node in reversed(nodes):
            if not shapes.is_empty(node):
                self._pass_home_on(node)
        for node in nodes:
            self._places[node] = (
                Place.temporary(node.shape, node.dtype, range(node.ndim)) if shapes.is_empty(node) else self._make(node)
            )
        for node, output in zip(results, outputs, strict=True):
            self._deliver(node, output)

    def lines(self) -> Iterator[list[Task]]:
        """The tasks, in runs in which only the next reads each one's result, as a whole and as its first source."""
        uses = Counter(id(place.buffer.base) for task in self.tasks for place in (*task.sources, task.target))
        line: list[Task] = []
        for task in self.tasks:
            if line and not ("depth first" in self._passes and _hands_on(line[-1].target, task.sources[0], uses)):
                yield line
                line = []
            line.append(task)
        if line:
            yield line

    def _order(self, node: Node) -> tuple[int, ...]:
        plain = tuple(range(node.ndim))
        if isinstance(node, Input):
            return node.order
        if "layout" not in self._passes or not node.inputs or shapes.is_empty(node):
            return plain
        first = self._orders[node.inputs[0]]
        match node:
            case Convolution():
                return shapes.image_order(node)
            case Reduce(kind="moments"):
                return (0, *(axis + 1 for axis in first))
            case Permute():
                return tuple(node.order.index(axis) for axis in first)
            case Reshape():
                return _reshaped_order(node, first) or shapes.image_order(node)
            case Map() | Concat():
                # The operand that is least broadcast leads, and among equals one that a convolution has laid out.
                ranks = {
                    each: (-sum(map(shapes.is_one, each.shape)), self._orders[each] != plain) for each in node.inputs
                }
                return self._orders[max(ranks, key=ranks.__getitem__)]
        return first

    def _offer(self, node: Node, home: Place) -> bool:
        """A node takes the first home that it is offered, which is that of its last reader."""
        return "placement" in self._passes and self._homes.setdefault(node, home) is home

    def _pass_home_on(self, node: Node) -> None:
        home = self._homes.get(node)
        if isinstance(node, Concat):
            home = self._homes[node] = (
                home or self._adjoining(node) or Place.temporary(node.shape, node.dtype, self._orders[node])
            )
            for part, slot in _slots(node, home):
                self._offer(part, slot)
        elif home and isinstance(node, (Permute, Reshape)):
            source = node.inputs[0]
            back = (
                home.permuted(shapes.inverse(node.order)) if isinstance(node, Permute) else home.reshaped(source.shape)
            )
            if back and self._offer(source, back):
                self._written_through.add(node)

    def _adjoining(self, node: Concat) -> Place | None:
        """Where the parts already lie side by side, as those of a dense block do in its last concatenation."""
        if not all(part in self._homes and not shapes.is_empty(part) for part in node.inputs):
            return None
        whole = self._homes[node.inputs[0]]._replace(shape=node.shape)
        return whole if all(slot.coincides(self._homes[part]) for part, slot in _slots(node, whole)) else None

    def _make(self, node: Node) -> Place:
        """Return the place from which the node's readers take it."""
        home = self._homes.get(node)
        if home and node in self._written_through:
            return home
        if isinstance(node, Concat):
            for part, slot in _slots(node, self._homes[node]):
                self._deliver(part, slot, node.names)
            return self._homes[node]
        if isinstance(node, (Input, Constant, View)):
            place = self._view(node)
            if home:
                self._copy(place, home, node.names)
            return place
        target = home or Place.temporary(node.shape, node.dtype, self._orders[node])
        self.tasks.append(Task(node, tuple(self._places[each] for each in node.inputs), target))
        return target

    def _view(self, node: Node) -> Place:
        if isinstance(node, Input):
            return Place.of_call(node.position, node.shape, node.dtype, node.order)
        if isinstance(node, Constant):
            return self._constant(node)
        source = self._places[node.inputs[0]]
        match node:
            case Permute():
                return source.permuted(node.order)
            case Slice():
                return source.sliced(node.axis, node.start, node.shape[node.axis], node.step)
            case Expand():
                return source.expanded(node.shape)
        return source.reshaped(node.shape) or self._gather(node, source)

    def _constant(self, node: Constant) -> Place:
        known = node.value
        while (place := Place.of_array(known.array)) is None:
            self.constants.append(known)
            known = self._known.derive(node.shape, node.dtype, np.copy, known)
        self.constants.append(known)
        return place

    def _gather(self, node: Node, source: Place) -> Place:
        """Copy a reshape that is no view. In the plain order, every shape is a view of every other."""
        for order in (self._orders[node], range(node.ndim)):
            target = Place.temporary(node.shape, node.dtype, order)
            if back := target.reshaped(source.shape):
                self._copy(source, back, node.names)
                return target
        raise AssertionError

    def _deliver(self, node: Node, target: Place, names: tuple[str, ...] = ()) -> None:
        if not shapes.is_empty(node) and not (node in self._homes and self._homes[node].coincides(target)):
            self._copy(self._places[node], target, names or node.names)

    def _copy(self, source: Place, target: Place, names: tuple[str, ...]) -> None:
        if not source.coincides(target):
            copy = Map((), target.shape, Chain(), names=names, dtype=target.buffer.dtype)
            self.tasks.append(Task(copy, (source,), target))


def _hands_on(target: Place, source: Place, uses: Counter[int]) -> bool:
    is_private = isinstance(target.buffer.base, Arena) and uses[id(target.buffer.base)] == 2
    return is_private and identical(target.shape, source.shape) and target.coincides(source)


def _slots(node: Concat, whole: Place) -> Iterator[tuple[Node, Place]]:
    start = 0
    for part in node.inputs:
        yield part, whole.sliced(node.axis, start, part.shape[node.axis])
        start += part.shape[node.axis]


def _reshaped_order(node: Reshape, order: tuple[int, ...]) -> tuple[int, ...] | None:
    """That of the view, if the axes that it joins lie together in `order`."""
    runs = shapes.matching_axes(node.inputs[0].shape, node.shape)
    runs.sort(key=lambda run: order.index(run[0][0]))
    olds, news = ([axis for run in runs for axis in run[side]] for side in range(2))
    if olds != [axis for axis in order if axis in olds]:
        return None
    if news == sorted(news):
        return tuple(range(node.ndim))
    return (*(axis for axis in range(node.ndim) if axis not in news), *news)
