"""Cuts a model into as few subgraphs as the placements of its nodes allow.

Subgraphs are numbered in the order in which they run, and their executors take turns. A node gets the first index
that follows all of its inputs and that has its executor. Arithmetic on shapes belongs to no one subgraph: each graph
repeats what it needs of it, so that sizes stay symbolic.
"""

import enum
import math
from collections.abc import Collection, Container, Iterator, Sequence
from typing import NamedTuple

from faltung.onnx.model import OnnxNode
from faltung.onnx.placement import IN_GRAPH, Placement, Placements


class Executor(enum.IntEnum):
    GRAPH, RUNTIME, PYTHON = range(3)


class Subgraph(NamedTuple):
    executor: Executor
    nodes: list[OnnxNode]
    """In Python, each node is a subgraph of its own."""
    inputs: list[str]
    outputs: list[str]


_CYCLE = len(Executor)
_ON_SHAPES = (Placement.MEASURE, Placement.ARITHMETIC)


def partition(placements: Placements, outputs: Sequence[str], constants: Container[str]) -> list[Subgraph]:
    """Return subgraphs of which each reads only what is given and what earlier ones return."""
    placed = placements.nodes
    starts = [Executor.GRAPH, Executor.RUNTIME] if Placement.DELEGATE in placed.values() else [Executor.GRAPH]
    choices = [_postpone_views(placements, _earliest(placements, start)) for start in starts]
    indices = min(choices, key=lambda each: len({each[node] for node in placed if placed[node] not in _ON_SHAPES}))
    return list(_Cutter(placements, indices, constants).subgraphs(outputs))[::-1]


def _executor(placement: Placement) -> Executor:
    if placement in IN_GRAPH:
        return Executor.GRAPH
    return Executor.RUNTIME if placement is Placement.DELEGATE else Executor.PYTHON


def _earliest(placements: Placements, start: int) -> dict[OnnxNode, int]:
    indices: dict[OnnxNode, int] = {}
    ready: dict[str, int] = {}
    for node, placement in placements.nodes.items():
        index = max([ready.get(name, start) for name in node.reads], default=start)
        if placements.by_value and placement in IN_GRAPH:
            for name in placements.by_value.intersection(placements.awaited(node)):
                index = max(index, ready[name] + 1) if name in ready else index
        indices[node] = index + (_executor(placement) - index) % _CYCLE
        ready.update(dict.fromkeys(node.outputs, indices[node]))
    return indices


def _postpone_views(placements: Placements, indices: dict[OnnxNode, int]) -> dict[OnnxNode, int]:
    """Move each view to the last graph that is in time for its first reader."""
    needed: dict[str, float] = {}
    for node, placement in reversed(placements.nodes.items()):
        first = min([needed.get(name, math.inf) for name in node.outputs], default=math.inf)
        if placement is Placement.VIEW and first < math.inf and placements.by_value.isdisjoint(node.outputs):
            indices[node] = int(first) // _CYCLE * _CYCLE
        deadline = first if placement in _ON_SHAPES else indices[node]
        for name in node.reads:
            needed[name] = min(needed.get(name, math.inf), deadline)
    return indices


class _Cutter:
    """Makes subgraphs from the last to the first, each of which returns what later ones lack."""

    def __init__(self, placements: Placements, indices: dict[OnnxNode, int], constants: Container[str]) -> None:
        self._placed, self._indices, self._constants = placements.nodes, indices, constants
        self._positions = {node: number for number, node in enumerate(self._placed)}
        self._makers = {name: node for node in self._placed for name in node.outputs if name}

    def subgraphs(self, outputs: Sequence[str]) -> Iterator[Subgraph]:
        members: dict[int, list[OnnxNode]] = {}
        for node, placement in self._placed.items():
            if placement not in _ON_SHAPES:
                members.setdefault(self._indices[node], []).append(node)
        wanted = dict.fromkeys(name for name in outputs if name in self._makers)
        for index in reversed(range(max(self._indices.values(), default=0) + 1)):
            executor, nodes = Executor(index % _CYCLE), members.get(index, [])
            for group in [[node] for node in reversed(nodes)] if executor is Executor.PYTHON else [nodes]:
                if results := [name for name in wanted if self._is_returned(name, index, group)]:
                    yield (subgraph := self._subgraph(executor, group, results))
                    for name in results:
                        del wanted[name]
                    wanted.update(dict.fromkeys(name for name in subgraph.inputs if name in self._makers))

    def _is_returned(self, name: str, index: int, group: Collection[OnnxNode]) -> bool:
        maker = self._makers[name]
        if self._placed[maker] not in _ON_SHAPES:
            return self._indices[maker] == index and (index % _CYCLE != Executor.PYTHON or maker in group)
        if source := self._measured_in_graph(maker):
            return self._indices[source] == index
        return index % _CYCLE == Executor.GRAPH and (bool(group) or self._indices[maker] == index)

    def _measured_in_graph(self, node: OnnxNode) -> OnnxNode | None:
        """Return the node of a graph whose result `node` measures. That graph returns the shape, and not the tensor."""
        source = self._makers.get(node.inputs[0]) if self._placed[node] is Placement.MEASURE else None
        return source if source and self._placed[source] in (Placement.KERNEL, Placement.VIEW) else None

    def _subgraph(self, executor: Executor, group: Sequence[OnnxNode], results: list[str]) -> Subgraph:
        nodes = set(group)
        at_hand = {name for node in group for name in (*node.reads, *node.outputs)}
        pending = [*results, *at_hand] if executor is Executor.GRAPH else []
        while pending:
            maker = self._makers.get(pending.pop())
            if maker is None or maker in nodes or self._placed[maker] not in _ON_SHAPES:
                continue
            if not self._measured_in_graph(maker) or maker.inputs[0] in at_hand:
                nodes.add(maker)
                pending += maker.reads
        ordered = sorted(nodes, key=self._positions.__getitem__)
        made = {name for node in nodes for name in node.outputs}
        reads = dict.fromkeys(name for node in ordered for name in node.reads)
        return Subgraph(executor, ordered, [n for n in reads if n not in made and n not in self._constants], results)
