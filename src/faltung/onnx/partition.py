"""Cuts a model into as few pieces as its convolutions and its foreign operators allow.

The runners take turns, and a node's turn is the first that follows all of its inputs and that has a runner for it.
Arithmetic on shapes has no turn: each piece repeats what it needs of it, so only tensors and their shapes cross.
"""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from faltung.onnx.model import Node
from faltung.onnx.roles import Role


class Runner(enum.IntEnum):
    RUNTIME, GRAPH, NUMPY = range(3)


class Piece(NamedTuple):
    runner: Runner
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]


_FORCED = {Role.FOREIGN: Runner.RUNTIME, Role.CONVOLUTION: Runner.GRAPH, Role.LONE_CONVOLUTION: Runner.NUMPY}
_ON_SHAPES = (Role.MEASURE, Role.ARITHMETIC)
_BEFORE_ALL = -1


def partition(roles: Mapping[Node, Role], outputs: Sequence[str], constants: Iterable[str]) -> list[Piece]:
    """`roles` has the nodes in order. A piece reads only what is given and what earlier pieces return."""
    starts = [Runner.GRAPH, Runner.RUNTIME] if Role.FOREIGN in roles.values() else [Runner.GRAPH]
    choices = [_postponed(roles, _earliest(roles, start)) for start in starts]
    turns = min(choices, key=lambda turns: len({turn for node, turn in turns.items() if roles[node] not in _ON_SHAPES}))
    return _pieces(roles, turns, outputs, set(constants))


def _runner(turn: int) -> Runner:
    return Runner(turn % len(Runner))


def _earliest(roles: Mapping[Node, Role], start: int) -> dict[Node, int]:
    turns: dict[Node, int] = {}
    ready: dict[str, int] = {}
    for node, role in roles.items():
        turn = max((ready.get(name, start) for name in node.reads), default=start)
        if role in _FORCED or (role not in _ON_SHAPES and _runner(turn) is Runner.NUMPY):
            turn += (_FORCED.get(role, Runner.GRAPH) - turn) % len(Runner)
        turns[node] = turn
        ready.update(dict.fromkeys(node.outputs, turn))
    return turns


def _postponed(roles: Mapping[Node, Role], turns: dict[Node, int]) -> dict[Node, int]:
    """A view joins its first reader, and so does work that ONNX Runtime would do only for a graph."""
    needed: dict[str, float] = {}
    for node, role in reversed(list(roles.items())):
        first = min(needed.get(name, math.inf) for name in node.outputs)
        if role in (Role.VIEW, Role.WORK) and first < math.inf:
            here, there = _runner(turns[node]), _runner(int(first))
            if there is not Runner.NUMPY if role is Role.VIEW else (here, there) == (Runner.RUNTIME, Runner.GRAPH):
                turns[node] = int(first)
        deadline = first if role in _ON_SHAPES else turns[node]
        for name in node.reads:
            needed[name] = min(needed.get(name, math.inf), deadline)
    return turns


def _pieces(
    roles: Mapping[Node, Role], turns: dict[Node, int], outputs: Sequence[str], constants: set[str]
) -> list[Piece]:
    """Going backwards, each piece returns what later ones lack."""
    place = {node: number for number, node in enumerate(roles)}
    makers = {name: node for node in roles for name in node.outputs if name}
    members: dict[int, list[Node]] = {_BEFORE_ALL: []}
    for node, role in roles.items():
        if role not in _ON_SHAPES:
            members.setdefault(turns[node], []).append(node)
    members[max(members) + 1 + (Runner.NUMPY - max(members) - 1) % len(Runner)] = []
    wanted, pieces = dict.fromkeys(outputs), []
    for turn in sorted(members, reverse=True):
        nodes = set(members[turn])
        made = {name for node in nodes for name in node.outputs}
        at_hand = made | {name for node in nodes for name in node.reads}
        # Only the last piece can be asked for arithmetic: the others' readers have repeated it.
        results = [name for name in wanted if name in makers and _returns(makers[name], roles, made, makers, turn)]
        pending = [*results, *at_hand]
        while pending:
            maker = makers.get(pending.pop())
            if maker is None or maker in nodes or roles[maker] not in _ON_SHAPES:
                continue
            if roles[maker] is Role.ARITHMETIC or maker.inputs[0] in at_hand or maker.outputs[0] in results:
                nodes.add(maker)
                pending += maker.reads
        ordered = sorted(nodes, key=place.__getitem__)
        known = constants.union(*(node.outputs for node in nodes))
        inputs = list(dict.fromkeys(name for node in ordered for name in node.reads if name not in known))
        if results:
            pieces.append(Piece(_runner(turn), ordered, inputs, results))
            wanted = dict.fromkeys([*(name for name in wanted if name not in results), *inputs])
    return pieces[::-1]


def _returns(maker: Node, roles: Mapping[Node, Role], made: set[str], makers: Mapping[str, Node], turn: int) -> bool:
    """A shape is taken where its tensor is made, so that the tensor need not cross."""
    if roles[maker] is Role.MEASURE:
        return maker.inputs[0] in made or (turn == _BEFORE_ALL and maker.inputs[0] not in makers)
    return roles[maker] is Role.ARITHMETIC or not made.isdisjoint(filter(None, maker.outputs))
