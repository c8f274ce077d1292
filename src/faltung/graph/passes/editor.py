"""Applying rules to a graph. A rule looks at one node, and returns another of the same value or None."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from faltung.core.chain import Ref
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.constants import Constants
from faltung.graph.nodes import Map, Node, in_order


class Rule(NamedTuple):
    name: str | None
    """Of the pass that it belongs to. Without one it cannot be switched off."""
    kinds: type[Node] | tuple[type[Node], ...]
    apply: Callable[["Editor", Any], Node | None]


class Editor(Graph):
    """A graph that knows who reads each node. Being a result counts as being read."""

    def __init__(self, constants: Constants, results: Sequence[Node]) -> None:
        super().__init__(constants)
        self._root = Node(tuple(results), ())
        self.readers: dict[Node, dict[Node, None]] = {}
        self._enter(self._root)

    @property
    def results(self) -> tuple[Node, ...]:
        return self._root.inputs

    def is_private(self, node: Node) -> bool:
        """Whether it has one reader, so that no other needs its value."""
        return len(self.readers[node]) == 1

    def sweep(self, rules: Sequence[Rule]) -> None:
        """Visit each node after its inputs, and the nodes that a rule makes before any later one."""
        pending = list(in_order(self.results))[::-1]
        while pending:
            node = pending.pop()
            if node not in self.readers:
                continue
            self.names = node.names
            for rule in rules:
                if isinstance(node, rule.kinds) and (new := rule.apply(self, node)) is not None:
                    pending += reversed(self._replace(node, new))
                    break

    def _replace(self, old: Node, new: Node) -> list[Node]:
        assert old.ndim == new.ndim
        fresh = self._enter(new)
        for reader in self.readers[old]:
            reader.inputs = tuple(new if each is old else each for each in reader.inputs)
            self.readers[new][reader] = None
        unread = [old]
        while unread:
            node = unread.pop()
            del self.readers[node]
            for each in dict.fromkeys(node.inputs):
                del self.readers[each][node]
                if not self.readers[each]:
                    unread.append(each)
        return fresh

    def _enter(self, node: Node) -> list[Node]:
        """Return the nodes that were not yet in the graph."""
        fresh = list(in_order([node], self.readers))
        for each in fresh:
            self.readers[each] = {}
            for source in each.inputs:
                self.readers[source][each] = None
        return fresh


def operands(node: Node | float, function: str) -> tuple[Any, ...]:
    """The nodes and numbers that `node` applies `function` to, if it does just that and nothing more. Else ()."""
    if not isinstance(node, Map) or len(node.chain.steps) != 1 or node.chain.steps[0].function != function:
        return ()
    return tuple(node.inputs[each.number] if isinstance(each, Ref) else each for each in node.chain.steps[0].arguments)


def fills(source: Node | float, node: Node) -> bool:
    """Whether `source` is an operand that `node` does not broadcast."""
    if not isinstance(source, Node) or any(
        shapes.is_one(mine) and not shapes.is_one(whole) for mine, whole in zip(source.shape, node.shape, strict=True)
    ):
        return False
    return shapes.same(source.shape, node.shape)
