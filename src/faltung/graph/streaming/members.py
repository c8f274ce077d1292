"""Which nodes of a network stream, and at what pulse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from faltung.core.errors import UnsupportedError
from faltung.core.tensor import with_size
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.sources import Argument
from faltung.graph.ops.views import Expand, Slice
from faltung.graph.streaming.pulses import Excerpt, Joining, Pulse, Recurring, pulse_of


class StreamedInput(NamedTuple):
    """An input that streams, and how its node follows it."""

    position: int | None
    """None if the node only takes its length from it, as `zeros_like` does."""
    source: Value
    pulse: Pulse


@dataclass
class Member:
    """A value that streams along `axis`."""

    axis: int
    inputs: list[StreamedInput] = field(default_factory=list)
    awaited: set[Value] = field(default_factory=set)
    """The excerpts that it needs whole before it has any output."""
    halo: int = 0
    """The latest outputs that it keeps for its readers."""

    @property
    def is_excerpt(self) -> bool:
        return bool(self.inputs) and isinstance(self.inputs[0].pulse, Excerpt)


def refusal(node: Node[Any], reason: object) -> UnsupportedError:
    return UnsupportedError(f"{node} cannot stream: {reason}")


class Membership:
    """The streaming values of a graph whose sizes are ints.

    `other` is the same network at a far different length, which tells the sizes that follow the length from the rest.
    What is computed from excerpts, such as a reflection of the first samples, does not stream.
    """

    def __init__(self, result: Value, other: Value, axis: int) -> None:
        pending, others = list(in_order([result])), list(in_order([other]))
        self.result, self._twins = result, dict(zip(pending, others, strict=False))
        self.nodes: list[Node[Any]] = []
        """All nodes, each after its inputs and after the value that it takes its length from."""
        self.members: dict[Value, Member] = {}
        self.excerpts: dict[Node[Any], set[Value]] = {}
        """For each node that does not stream, the excerpts that it is computed from."""
        for node in pending:
            if len(others) != len(pending) or type(node.op) is not type(self._twins[node].op):
                raise refusal(node, "what it does depends on the input's whole length")
        while pending:
            waiting = [node for node in pending if not self._add(node, axis)]
            if len(waiting) == len(pending):
                raise refusal(waiting[0], "what it does depends on the input's whole length")
            pending = waiting
        if result not in self.members or self.members[result].is_excerpt:
            raise UnsupportedError("this network cannot stream: its result does not follow the streamed axis")

    def outline(self) -> Iterator[Any]:
        """For each node, all that must not depend on the length."""
        numbers = {node: number for number, node in enumerate(self.nodes)}
        for node in self.nodes:
            wiring = [(numbers[each.node], each.index) for each in node.inputs]
            if (member := self.members.get(node.output)) is None:
                yield wiring, node.op
            else:
                pulses = [each.pulse for each in member.inputs]
                op = pulses[0].unsized(node.op) if pulses else None
                yield wiring, type(node.op), op, pulses, with_size(node.output.shape, member.axis, 0)

    def _add(self, node: Node[Any], input_axis: int) -> bool:
        """Classify a node, unless it must wait for another."""
        if not all(each.node in self.excerpts or each.node.output in self.members for each in node.inputs):
            return False
        try:
            streamed = list(self._streamed_inputs(node))
        except UnsupportedError as reason:
            raise refusal(node, reason) from None
        needs = [self._excerpts_of(each) for each in node.inputs]
        if streamed:
            self._add_members(node, streamed, needs)
        elif isinstance(node.op, Argument):
            self.members[node.output] = Member(input_axis)
        elif node.types != self._twins[node].types:
            return False
        else:
            self.excerpts[node] = set().union(*needs)
        self.nodes.append(node)
        return True

    def _add_members(self, node: Node[Any], streamed: list[StreamedInput], needs: list[set[Value]]) -> None:
        pulse = streamed[0].pulse
        if isinstance(node.op, Concat) and isinstance(pulse, Joining):
            if len(streamed) > 1:
                raise refusal(node, "it concatenates along the streamed axis")
            ending = set().union(*needs[pulse.position + 1 :])
            needs = [*needs[: pulse.position], {each for each in ending if not self._is_at_end(each)}]
        awaited: set[Value] = set().union(*needs)
        if any(map(self._is_at_end, awaited)):
            raise refusal(node, "it needs the last samples")
        for _, source, each in streamed:
            length = source.shape[self.members[source].axis]
            if each.axis != pulse.axis or each.total(length) != node.output.shape[pulse.axis]:
                raise refusal(node, "its outputs do not keep pace with the samples")
        outputs = node.outputs[:1] if isinstance(pulse, Recurring) else node.outputs
        self.members.update((each, Member(pulse.axis, streamed, awaited)) for each in outputs)

    def _streamed_inputs(self, node: Node[Any]) -> Iterator[StreamedInput]:
        twin, found = self._twins[node], False
        for position, source in enumerate(node.inputs):
            if source.node.output in self.members and source not in self.members:
                raise UnsupportedError("it reads a final state, which needs the whole input")
            if (member := self.members.get(source)) is None or member.is_excerpt:
                continue
            found = True
            if isinstance(node.op, Slice) and node.op.axis == member.axis and node.op.count == twin.op.count:
                yield StreamedInput(position, source, _excerpt(node.op, twin.op, source.shape[member.axis]))
            else:
                yield StreamedInput(position, source, pulse_of(node, position, member.axis))
        if isinstance(node.op, Expand) and not found:
            yield from self._clocks(node, node.op.shape, twin.op.shape)

    def _clocks(self, node: Node[Any], shape: Sequence[int], other_shape: Sequence[int]) -> Iterator[StreamedInput]:
        """The first member that is as long as a constant is repeated, if that follows the length."""
        for axis, lengths in enumerate(zip(shape, other_shape, strict=True)):
            for value, member in self.members.items() if lengths[0] != lengths[1] else ():
                if (value.shape[member.axis], self._twins[value.node].output.shape[member.axis]) == lengths:
                    yield StreamedInput(None, value, Pulse(axis))
                    return

    def _excerpts_of(self, value: Value) -> set[Value]:
        is_excerpt = value in self.members and self.members[value].is_excerpt
        return {value} if is_excerpt else self.excerpts.get(value.node, set())

    def _is_at_end(self, excerpt: Value) -> bool:
        pulse = self.members[excerpt].inputs[0].pulse
        return isinstance(pulse, Excerpt) and pulse.start < 0


def _excerpt(op: Slice, twin: Slice, length: int) -> Excerpt:
    span = (op.count - 1) * abs(op.step) + 1
    low = op.start if op.step > 0 else op.start - span + 1
    return Excerpt(op.axis, low if op.start == twin.start else low - length, span, op.count, op.step)
