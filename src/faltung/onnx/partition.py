"""Cuts a model into as few subgraphs as its convolutions and its foreign operators allow.

The runners take turns, and a node's turn is the first that follows all of its inputs and that has a runner for it.
Arithmetic on shapes has no turn: each subgraph repeats what it needs of it, so only tensors and their shapes cross.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from faltung.onnx.model import OnnxNode
from faltung.onnx.placement import Placement


class Executor(enum.IntEnum):
    RUNTIME, GRAPH, NUMPY = range(3)


class Subgraph(NamedTuple):
    executor: Executor
    nodes: list[OnnxNode]
    inputs: list[str]
    outputs: list[str]


_FORCED = {
    Placement.FOREIGN: Executor.RUNTIME,
    Placement.CONVOLUTION: Executor.GRAPH,
    Placement.LONE_CONVOLUTION: Executor.NUMPY,
}
_ON_SHAPES = (Placement.MEASURE, Placement.ARITHMETIC)
_BEFORE_ALL = -1


def partition(
    placements: Mapping[OnnxNode, Placement], outputs: Sequence[str], constants: Iterable[str]
) -> list[Subgraph]:
    """`placements` has the nodes in order. A subgraph reads only what is given and what earlier subgraphs return."""
    starts = [Executor.GRAPH, Executor.RUNTIME] if Placement.FOREIGN in placements.values() else [Executor.GRAPH]
    choices = [_postponed(placements, _earliest(placements, start)) for start in starts]
    turns = min(
        choices, key=lambda turns: len({turn for node, turn in turns.items() if placements[node] not in _ON_SHAPES})
    )
    return _subgraphs(placements, turns, outputs, set(constants))


def _runner(turn: int) -> Executor:
    return Executor(turn % len(Executor))


def _earliest(placements: Mapping[OnnxNode, Placement], start: int) -> dict[OnnxNode, int]:
    turns: dict[OnnxNode, int] = {}
    ready: dict[str, int] = {}
    for node, placement in placements.items():
        turn = max((ready.get(name, start) for name in node.reads), default=start)
        if placement in _FORCED or (placement not in _ON_SHAPES and _runner(turn) is Executor.NUMPY):
            turn += (_FORCED.get(placement, Executor.GRAPH) - turn) % len(Executor)
        turns[node] = turn
        ready.update(dict.fromkeys(node.outputs, turn))
    return turns


def _postponed(placements: Mapping[OnnxNode, Placement], turns: dict[OnnxNode, int]) -> dict[OnnxNode, int]:
    """A view joins its first reader, and so does work that ONNX Runtime would do only for a graph."""
    needed: dict[str, float] = {}
    for node, placement in reversed(list(placements.items())):
        first = min(needed.get(name, math.inf) for name in node.outputs)
        if placement in (Placement.VIEW, Placement.WORK) and first < math.inf:
            here, there = _runner(turns[node]), _runner(int(first))
            if (
                there is not Executor.NUMPY
                if placement is Placement.VIEW
                else (here, there) == (Executor.RUNTIME, Executor.GRAPH)
            ):
                turns[node] = int(first)
        deadline = first if placement in _ON_SHAPES else turns[node]
        for name in node.reads:
            needed[name] = min(needed.get(name, math.inf), deadline)
    return turns


def _subgraphs(
    placements: Mapping[OnnxNode, Placement], turns: dict[OnnxNode, int], outputs: Sequence[str], constants: set[str]
) -> list[Subgraph]:
    """Going backwards, each subgraph returns what later ones lack."""
    place = {node: number for number, node in enumerate(placements)}
    makers = {name: node for node in placements for name in node.outputs if name}
    members: dict[int, list[OnnxNode]] = {_BEFORE_ALL: []}
    for node, placement in placements.items():
        if placement not in _ON_SHAPES:
            members.setdefault(turns[node], []).append(node)
    members[max(members) + 1 + (Executor.NUMPY - max(members) - 1) % len(Executor)] = []
    wanted, subgraphs = dict.fromkeys(outputs), []
    for turn in sorted(members, reverse=True):
        nodes = set(members[turn])
        made = {name for node in nodes for name in node.outputs}
        at_hand = made | {name for node in nodes for name in node.reads}
        # Only the last subgraph can be asked for arithmetic: the others' readers have repeated it.
        results = [name for name in wanted if name in makers and _returns(makers[name], placements, made, makers, turn)]
        pending = [*results, *at_hand]
        while pending:
            maker = makers.get(pending.pop())
            if maker is None or maker in nodes or placements[maker] not in _ON_SHAPES:
                continue
            if placements[maker] is Placement.ARITHMETIC or maker.inputs[0] in at_hand or maker.outputs[0] in results:
                nodes.add(maker)
                pending += maker.reads
        ordered = sorted(nodes, key=place.__getitem__)
        known = constants.union(*(node.outputs for node in nodes))
        inputs = list(dict.fromkeys(name for node in ordered for name in node.reads if name not in known))
        if results:
            subgraphs.append(Subgraph(_runner(turn), ordered, inputs, results))
            wanted = dict.fromkeys([*(name for name in wanted if name not in results), *inputs])
    return subgraphs[::-1]


def _returns(
    maker: OnnxNode, placements: Mapping[OnnxNode, Placement], made: set[str], makers: Mapping[str, OnnxNode], turn: int
) -> bool:
    """A shape is taken where its tensor is made, so that the tensor need not cross."""
    if placements[maker] is Placement.MEASURE:
        return maker.inputs[0] in made or (turn == _BEFORE_ALL and maker.inputs[0] not in makers)
    return placements[maker] is Placement.ARITHMETIC or not made.isdisjoint(filter(None, maker.outputs))
