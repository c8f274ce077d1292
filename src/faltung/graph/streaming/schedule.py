"""Which outputs each node of a network owes after any number of samples, and what it must keep for the next ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index, ShapeEnv, SymInt, hint, maximum, minimum, where
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.constants import Constants
from faltung.graph.nodes import Convolution, Input, Node, in_order
from faltung.graph.passes import PASSES, allowed, optimise
from faltung.graph.streaming.paces import Pace, Regrouping, pace_of

# The network is described for this length, which the usual strides divide, and must be the same for these others.
_LONG = 2**8 * 3**2 * 5**2 * 7
_OTHER_LENGTHS = [_LONG + more for more in (*range(1, 8), *(2**n for n in range(3, 11)), 160, 320, _LONG)]


class _Counts(np.ndarray):
    """A count for each number of samples, which `minimum` and its kin take."""

    def select(self, a: Any, b: Any) -> Any:
        return np.where(self, a, b).view(_Counts)


class Feed(NamedTuple):
    """A streamed input of a node."""

    source: Node
    pace: Pace


@dataclass
class Member:
    """A node that streams."""

    axis: int
    feeds: dict[int, Feed]
    """By position among its inputs."""
    halo: int = 0
    """The latest outputs that it keeps for its readers."""


class Schedule:
    """`nodes` are the network's after its passes, in order, with the sizes of a long input."""

    def __init__(self, build: Callable[..., Sequence[Any]], shape: Sequence[int], axis: int, algorithm: str) -> None:
        def described(length: Index) -> list[Node]:
            graph = Graph(Constants())
            x = Input((), shapes.with_size(tuple(shape), axis, length), 0, tuple(range(len(shape))))
            (result,) = build(graph, x)
            results = optimise([graph.constant(result)], graph.constants, allowed(PASSES, algorithm), pads=True)
            return list(in_order(results))

        shape_env = ShapeEnv([_LONG])
        traced = described(shape_env.inputs[0])
        self.nodes = _with_numbers(traced, hint)
        self.members = _members(self.nodes, axis)
        if self.nodes[-1] not in self.members:
            raise UnsupportedError("this network cannot stream: its result does not follow the streamed axis")
        replays = {length: shape_env.replayed([length]) for length in _OTHER_LENGTHS}
        for value in filter(None, replays.values()):
            self._check_alike(_with_numbers(traced, value), axis)
        # A length that fails a guard must be one that the network refuses.
        for length in [length for length, value in replays.items() if value is None][-2:]:
            try:
                nodes = described(length)
            except ShapeError:
                if length % _LONG:
                    continue
                raise UnsupportedError("this network cannot stream: it takes only one length") from None
            self._check_alike(nodes, axis)
        self.period = math.lcm(*(rate.denominator for rate in self._rates()))
        self.ramp = self._measure_halos()
        """From this many samples on, everything repeats with the period."""

    def _check_alike(self, nodes: Sequence[Node], axis: int) -> None:
        others = _members(nodes, axis)
        for node, other in zip(self.nodes, nodes if len(nodes) == len(self.nodes) else [None], strict=False):
            if other is None or _outline(node, self.members.get(node)) != _outline(other, others.get(other)):
                raise _refusal(node, "what it does depends on the input's whole length")

    def _rates(self) -> Iterator[Fraction]:
        short, long = (self.counts(samples, ended=True) for samples in (_LONG * 2**20, _LONG * 2**21))
        return (Fraction(long[node] - short[node], _LONG * 2**20).limit_denominator(_LONG) for node in self.members)

    def counts(self, samples: Index, ended: bool = False) -> dict[Node, Index]:
        """The outputs of each node that are final after this many samples."""
        counts: dict[Node, Index] = {}
        for node, member in self.members.items():
            counts[node] = samples
            for number, (source, pace) in enumerate(member.feeds.values()):
                had = counts[source]
                count = had if type(pace) is Pace else maximum(pace.total(had) if ended else pace.final(had), 0)
                count = count if type(pace) is Pace else where(had > 0, count, 0)
                counts[node] = minimum(counts[node], count) if number else count
        return counts

    def check_whole(self, samples: int) -> None:
        """Raise what the network would for a whole input of this length, if it has any outputs."""
        counts = self.counts(samples, ended=True)
        for node, member in self.members.items() if counts[self.nodes[-1]] else ():
            for source, pace in member.feeds.values():
                had = counts[source]
                is_cut = isinstance(pace, Regrouping) and had * pace.per_sample % pace.per_output
                if is_cut or had < pace.least or pace.total(had) != counts[node]:
                    raise ShapeError(f"{_name(node)} does not fit a whole input of {samples} samples")

    def _measure_halos(self) -> int:
        ramp, reach = 0, 64
        while True:
            counts = self.counts(np.arange(reach).view(_Counts))
            for node, member in self.members.items():
                for source, pace in member.feeds.values():
                    first = pace.first(counts[node], counts[source])
                    kept = self.members[source]
                    kept.halo = max(kept.halo, int((counts[source] - maximum(first, 0)).max()))
                    is_early = (first < 0) | (counts[node] == 0) | (counts[source] < pace.least)
                    ramp = max(ramp, int(is_early.sum()))
            if ramp + 2 * self.period < reach:
                return ramp
            reach *= 4


def _name(node: Node) -> str:
    return ", ".join(node.names[:3]) or type(node).__name__


def _refusal(node: Node, reason: object) -> UnsupportedError:
    return UnsupportedError(f"{_name(node)} cannot stream: {reason}")


def _members(nodes: Sequence[Node], input_axis: int) -> dict[Node, Member]:
    members: dict[Node, Member] = {}
    for node in nodes:
        if isinstance(node, Input):
            members[node] = Member(input_axis, {})
        feeds = {}
        for position, source in enumerate(node.inputs):
            if source not in members:
                continue
            axis = members[source].axis
            if isinstance(node, Convolution) and position in (1, 2):
                raise _refusal(node, "its weights follow the streamed axis")
            try:
                is_operand = position and isinstance(node, Convolution)
                feeds[position] = Feed(source, pace := Pace(axis) if is_operand else pace_of(node, axis))
            except UnsupportedError as reason:
                raise _refusal(node, reason) from None
            member = members.setdefault(node, Member(pace.axis, feeds))
            if pace.axis != member.axis or pace.total(source.shape[axis]) != node.shape[pace.axis]:
                raise _refusal(node, "its outputs do not keep pace with the samples")
        if feeds and isinstance(node, Convolution) and 0 not in feeds:
            raise _refusal(node, "its input does not follow the streamed axis")
    return members


def _outline(node: Node, member: Member | None) -> Any:
    """All that must not depend on the length."""
    if member is None:
        return type(node), node.shape
    return type(node), shapes.with_size(node.shape, member.axis, 0), [feed.pace for feed in member.feeds.values()]


def _with_numbers(nodes: Sequence[Node], value: Callable[[Index], int]) -> list[Node]:
    """Copies with an int for each `SymInt`."""
    copies: dict[Node, Node] = {}

    def copied(thing: Any) -> Any:
        if isinstance(thing, Node) and thing in copies:
            return copies[thing]
        if isinstance(thing, tuple):
            return tuple.__new__(type(thing), map(copied, thing))
        if is_dataclass(thing) and not isinstance(thing, type):
            return replace(thing, **{field.name: copied(getattr(thing, field.name)) for field in fields(thing)})
        return value(thing) if type(thing) is SymInt else thing

    for node in nodes:
        copies[node] = copied(node)
    return list(copies.values())
