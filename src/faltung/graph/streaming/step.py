"""One push as a graph: from a chunk and the stream's state to the new outputs and the new state."""

import math
from collections.abc import Sequence

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.symbolic import Index, maximum
from faltung.core.tensor import with_size
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.ir import Shape, Value
from faltung.graph.streaming.members import Member
from faltung.graph.streaming.pulses import Part, Pulse, Recurring
from faltung.graph.streaming.schedule import StreamSchedule


class StreamState:
    """Where the halos and the recurrent states lie: in one flat array for each element type."""

    def __init__(self, schedule: StreamSchedule) -> None:
        self.slots: dict[Value, tuple[int, Shape]] = {}
        self.sizes: dict[DType, int] = {}
        for value, member in schedule.members.items():
            if member.halo:
                self._reserve(value, with_size(value.shape, member.axis, member.halo))
            for _, index in _states(member):
                self._reserve(state := value.node.outputs[index], state.shape)

    def _reserve(self, value: Value, shape: Shape) -> None:
        self.slots[value] = self.sizes.get(value.dtype, 0), shape
        self.sizes[value.dtype] = self.slots[value][0] + math.prod(shape)

    def initial(self) -> list[np.ndarray]:
        """The arrays before the first sample, of which nothing is read."""
        return [np.zeros(size, dtype) for dtype, size in self.sizes.items()]

    def read(self, graph: Graph, arrays: Sequence[Value]) -> dict[Value, Value]:
        """A view of each slot of the flat arrays."""
        flat, views = dict(zip(self.sizes, arrays, strict=True)), {}
        for value, (offset, shape) in self.slots.items():
            order, slot = shapes.image_order(shape), graph.narrow(flat[value.dtype], 0, offset, math.prod(shape))
            views[value] = graph.permute(graph.reshape(slot, [shape[axis] for axis in order]), shapes.inverse(order))
        return views

    def write(self, graph: Graph, contents: dict[Value, Value]) -> list[Value]:
        """New flat arrays, with these contents for the slots."""
        flat = {
            value: graph.reshape(graph.permute(contents[value], shapes.image_order(shape)), [math.prod(shape)])
            for value, (_, shape) in self.slots.items()
        }
        return [graph.concat([part for part in flat.values() if part.dtype == dtype], 0) for dtype in self.sizes]


class Push:
    """Describes the push of `chunk`, which follows that many `samples`. If it has `ended`, it is the last."""

    def __init__(
        self,
        graph: Graph,
        schedule: StreamSchedule,
        chunk: Value,
        state: dict[Value, Value],
        samples: Index,
        ended: bool,
    ) -> None:
        self._graph, self._members, self._ended = graph, schedule.members, ended
        self.state = state
        """The contents of each slot: before the push, and once this is made, after it."""
        self._held: dict[Value, Value] = {}
        """Each streaming value's halo and new outputs, and all of any other value that needs an excerpt."""
        time = next(iter(self._members.values())).axis
        self._done, self._due = schedule.counts(samples), schedule.counts(samples + chunk.shape[time], ended)
        for node in schedule.graph.nodes:
            graph.names = node.names
            if member := self._members.get(node.output):
                outputs = self._outputs(node.output, member) if member.inputs else [chunk]
                for value, new in zip(node.outputs, outputs, strict=False):
                    self._keep(value, new)
                self.outputs = outputs[schedule.graph.result.index if node is schedule.graph.result.node else 0]
            elif schedule.graph.excerpts[node]:
                copy = graph.add(node.op, *(self._held.get(each, each) for each in node.inputs))
                self._held.update(zip(node.outputs, copy.node.outputs, strict=True))

    def _keep(self, value: Value, new: Value) -> None:
        if (member := self._members.get(value)) is None:
            return
        self._held[value] = new
        if member.halo:
            self._held[value] = self._graph.concat([self.state[value], new], member.axis)
            self.state[value] = self._graph.narrow(self._held[value], member.axis, new.shape[member.axis], member.halo)
        if member.is_excerpt:
            self._held[value] = self.state[value]

    def _outputs(self, value: Value, member: Member) -> list[Value]:
        node, done, count = value.node, self._done[value], self._due[value] - self._done[value]
        if not count:
            empty = (with_size(shape, member.axis, 0) for shape, _ in node.types[: 1 if _states(member) else None])
            return [
                self._graph.expand(np.zeros((), each.dtype), shape)
                for each, shape in zip(node.outputs, empty, strict=False)
            ]
        inputs, parts = [self._held.get(each, each) for each in node.inputs], []
        for position, source, pulse in member.inputs:
            first = maximum(pulse.first(done, self._due[source]), 0)
            length = count if type(pulse) in (Pulse, Recurring) else self._due[source] - first
            parts.append(Part(first, length, done, count, self._ended))
            if position is not None:
                start, axis = first - self._done[source] + self._members[source].halo, self._members[source].axis
                inputs[position] = self._graph.narrow(self._held[source], axis, start, length)
        for position, index in _states(member) if _states(member) and done else ():
            inputs[position] = self.state[node.outputs[index]]
        new = member.inputs[0].pulse.apply(self._graph, node, inputs, parts[0])
        outputs = new.node.outputs if len(node.types) > 1 else [new]
        self.state.update((node.outputs[index], outputs[index]) for _, index in _states(member))
        return outputs


def _states(member: Member) -> tuple[tuple[int, int], ...]:
    return next((pulse.states for _, _, pulse in member.inputs if isinstance(pulse, Recurring)), ())
