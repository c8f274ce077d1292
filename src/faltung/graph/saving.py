"""Which values a forward pass saves for its backward pass, and which that computes again.

All saved values lie in one flat tensor, each in the order in which its kernel writes it. A cheap element-wise function
of one saved tensor is never saved: each reader gets a copy of its nodes, which fuses into that reader's kernel. One of
a few is computed again just once, since no prologue could take it.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT32
from faltung.core.functions import chain_cost
from faltung.core.symbolic import Index, SymInt
from faltung.graph import shapes
from faltung.graph.autodiff import Backward
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Order, Value, in_order
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import ViewOp
from faltung.graph.ops.reduce import Moments
from faltung.graph.ops.sources import Argument, SourceOp
from faltung.graph.passes.rewriter import fills

# Up to this many instructions, computing a vector again is quicker than writing it to memory and reading it back.
_RECOMPUTED_COST = 48
# With three, every third residual sum is saved. That keeps a ResNet's step within eager PyTorch's memory.
_MOST_BASES = 3
_LINE_ELEMENTS = 16


class _Recipe(NamedTuple):
    bases: list[Value]
    operands: list[Value]
    """Those that are broadcast."""


class SavedValues:
    """The choice for one description. Describing again at the same sizes makes the same choice."""

    def __init__(self, graph: Graph, results: Sequence[Value], backward: Backward) -> None:
        self._graph, self._forward = graph, set(in_order(results))
        self._statistics: dict[Hashable, Node[Any]] = {}
        self._kept: dict[Value, None] = {}
        self._shared: set[Value] = set()
        self.arguments: set[Value] = set()
        """The inputs that the backward pass reads. Only a gradient that needs the input itself does."""
        needed = dict.fromkeys(_viewed(value) for node in self._readers(backward) for value in self._reads(node))
        self._orders: dict[Value, Order] = {}
        for node in in_order([*results, *needed]):
            orders = node.op.memory_order(node, [self._orders[each] for each in node.inputs])
            self._orders.update(zip(node.outputs, orders, strict=True))
        for value in self._orders:
            if value in needed:
                self._provide(value)
        # Those that fill whole cache lines at any size come first, and so stay aligned.
        self._values = sorted(self._kept, key=lambda value: _static_elements(value) % _LINE_ELEMENTS != 0)

    def packed(self) -> Value:
        """The flat tensor that the forward pass returns. The layout has each value written straight into it."""
        graph = self._graph
        parts = [graph.reshape(graph.permute(each, self._orders[each]), (_size(each),)) for each in self._values]
        return graph.concat(parts or [np.zeros(0, np.float32)], 0)

    def redirect(self, backward: Backward, packed: Value) -> None:
        """Make the nodes of a backward pass read `packed` in the place of the forward pass."""
        graph, start, unpacked = self._graph, 0, dict[Value, Value]()
        for value in self._values:
            order, flat = self._orders[value], graph.narrow(packed, 0, start, _size(value))
            in_memory = graph.reshape(flat, [value.shape[axis] for axis in order])
            unpacked[value], start = graph.permute(in_memory, shapes.inverse(order)), start + _size(value)
        assert start == packed.shape[0], "the two passes have described different graphs"
        for group in backward.groups:
            known, read = unpacked.copy(), {_viewed(each) for node in group for each in node.inputs}
            for node in group:
                if not self._is_statistic(node):
                    node.inputs = tuple(self._restored(each, known) for each in node.inputs)
            unpacked |= {value: known[value] for value in self._shared & read & known.keys()}

    def _is_statistic(self, node: Node[Any]) -> bool:
        """Whether a gradient asks for the moments of a forward value, which the forward pass then takes for it."""
        return isinstance(node.op, Moments) and node.inputs[0].node in self._forward

    def _readers(self, backward: Backward) -> Iterator[Node[Any]]:
        made = {node for group in backward.groups for node in group}
        nodes = in_order([each for each in backward.gradients if each], self._forward)
        return (node for node in nodes if node in made and not self._is_statistic(node))

    def _reads(self, node: Node[Any]) -> Iterator[Value]:
        return filter(None, map(self._as_forward, node.inputs))

    def _as_forward(self, value: Value) -> Value | None:
        if value.node in self._forward:
            return value
        if self._is_statistic(value.node):
            return self._statistics.setdefault((value.op, *value.inputs), value.node).outputs[value.index]
        return None

    def _provide(self, value: Value) -> None:
        """See to it that the backward pass can have a value that is no view."""
        if isinstance(value.op, Argument):
            self.arguments.add(value)
        elif recipe := self._recipe(value):
            if len(recipe.bases) > 1:
                self._shared.add(value)
            for operand in recipe.operands:
                self._keep(operand)
        else:
            self._keep(value)

    def _keep(self, value: Value) -> None:
        if isinstance(value.op, SourceOp) and not isinstance(value.op, Argument):
            return
        if value.dtype == FLOAT32:
            self._kept[value] = None
        elif isinstance(value.op, Argument):
            self.arguments.add(value)
        else:
            for each in value.inputs:
                self._provide(_viewed(each))

    def _recipe(self, value: Value) -> _Recipe | None:
        """Return how to compute a value again, if it is a cheap function of a few that are at hand."""
        bases, operands, cost, pending = dict[Value, None](), list[Value](), 0, [value]
        while pending:
            each = _viewed(pending.pop())
            if each in self._kept or each in self.arguments:
                bases[each] = None
            elif isinstance(each.op, Elementwise) and (cost := cost + chain_cost(each.op.chain)) <= _RECOMPUTED_COST:
                pending += (operand for operand in each.inputs if fills(operand, each))
                operands += (_viewed(operand) for operand in each.inputs if not fills(operand, each))
            else:
                return None
        return _Recipe(list(bases), operands) if 0 < len(bases) <= _MOST_BASES else None

    def _restored(self, given: Value, known: dict[Value, Value]) -> Value:
        value = self._as_forward(given)
        if value is None:
            return given
        if value not in known:
            if isinstance(value.op, SourceOp):
                return value
            copy = self._graph.revised(value.node, [self._restored(each, known) for each in value.inputs])
            known[value] = copy.node.outputs[value.index]
        return known[value]


def _viewed(value: Value) -> Value:
    """The value that a chain of views shows."""
    while isinstance(value.op, ViewOp):
        (value,) = value.inputs
    return value


def _size(value: Value) -> Index:
    return math.prod(value.shape)


def _static_elements(value: Value) -> int:
    return math.prod(size for size in value.shape if type(size) is not SymInt)
