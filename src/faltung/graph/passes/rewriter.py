"""Applying rewrite rules to a graph. A rule looks at one node, and returns other values for its outputs, or None."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from faltung.core.chain import Ref
from faltung.core.dtypes import FLOAT32
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Op, Value, in_order
from faltung.graph.ops.elementwise import Elementwise


class RewriteRule(NamedTuple):
    name: str | None
    """The pass that it belongs to. Without one it cannot be switched off."""
    operators: type[Op] | tuple[type[Op], ...]
    apply: Callable[["Rewriter", Node[Any]], Value | Sequence[Value] | None]


class Rewriter(Graph):
    """A graph that knows which nodes read each value. A result counts as read by None."""

    def __init__(self, graph: Graph, results: Sequence[Value]) -> None:
        super().__init__(graph.constants, graph.shape_env)
        self.results = tuple(results)
        self.readers: dict[Value, dict[Node[Any] | None, None]] = {}
        self._nodes: set[Node[Any]] = set()
        self._enter(results)
        for value in results:
            self.readers[value][None] = None

    def is_private(self, value: Value) -> bool:
        """Whether a value has one reader, so that no other needs it."""
        return len(self.readers[value]) == 1

    def sweep(self, rules: Sequence[RewriteRule]) -> None:
        """Visit each node after its inputs, and the nodes that a rule makes before any later one."""
        pending, by_operator = list(in_order(self.results))[::-1], dict[type, list[RewriteRule]]()
        while pending:
            node = pending.pop()
            if node not in self._nodes:
                continue
            if (kind := type(node.op)) not in by_operator:
                by_operator[kind] = [rule for rule in rules if issubclass(kind, rule.operators)]
            for rule in by_operator[kind]:
                self.names = node.names
                if (new := rule.apply(self, node)) is not None:
                    pending += reversed(self._replace(node, [new] if isinstance(new, Value) else new))
                    break

    def _replace(self, node: Node[Any], values: Sequence[Value]) -> list[Node[Any]]:
        pairs = [(old, new) for old, new in zip(node.outputs, values, strict=True) if self.readers[old]]
        fresh = self._enter([new for _, new in pairs])
        for old, new in pairs:
            assert (old.ndim, old.dtype) == (new.ndim, new.dtype), f"{node} is replaced by a value of another type"
            for reader in self.readers[old]:
                if reader is None:
                    self.results = tuple(new if each is old else each for each in self.results)
                else:
                    reader.inputs = tuple(new if each is old else each for each in reader.inputs)
                self.readers[new][reader] = None
        self._remove(node)
        return fresh

    def _enter(self, values: Sequence[Value]) -> list[Node[Any]]:
        """Register the nodes that `values` need and the graph lacks, and return them in order."""
        fresh = list(in_order(values, self._nodes))
        for node in fresh:
            self._nodes.add(node)
            self.readers.update((each, {}) for each in node.outputs)
            for each in node.inputs:
                self.readers[each][node] = None
        return fresh

    def _remove(self, node: Node[Any]) -> None:
        """Forget a node, and all that only it needed."""
        unread = [node]
        while unread:
            node = unread.pop()
            self._nodes.remove(node)
            for each in node.outputs:
                del self.readers[each]
            for each in dict.fromkeys(node.inputs):
                del self.readers[each][node]
                if not any(self.readers[output] for output in each.node.outputs):
                    unread.append(each.node)


def operands(value: Value | float | None, function: str) -> tuple[Any, ...]:
    """The values and numbers that `function` is applied to, if just that, in float32, gives `value`. Else ()."""
    if not (isinstance(value, Value) and isinstance(value.op, Elementwise)):
        return ()
    steps = value.op.chain.steps
    if len(steps) != 1 or steps[0].function != function or steps[0].compute_type(FLOAT32) != FLOAT32:
        return ()
    return tuple(value.inputs[each.number] if isinstance(each, Ref) else each for each in steps[0].arguments)


def fills(operand: Value | float, whole: Value) -> bool:
    """Whether an operand has the whole shape, and so is not broadcast."""
    if not isinstance(operand, Value):
        return False
    axes = zip(operand.shape, whole.shape, strict=True)
    is_broadcast = any(shapes.is_one(mine) and not shapes.is_one(size) for mine, size in axes)
    return not is_broadcast and shapes.same(operand.shape, whole.shape)
