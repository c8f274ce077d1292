"""How far a node's outputs have come when its input has some samples: one rule for each kind of axis map.

Counts are ints, `SymInt`s, or arrays of them. A pulse's attributes are ints, and the same for any length of input.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from faltung.core.coordinates import Coordinates, periodic
from faltung.core.errors import UnsupportedError
from faltung.core.geometry import Axis
from faltung.core.streaming import ScatterCounts, WindowCounts
from faltung.core.symbolic import Index, ceil_div, clamp, maximum, minimum
from faltung.core.tensor import with_size
from faltung.graph import axes
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Op, Value
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.views import Expand, Reshape


class Part(NamedTuple):
    """The outputs of a node that one push computes, along the streamed axis."""

    first_sample: Index
    samples: Index
    """Where the samples at hand start within the whole input, and their number."""
    first_output: Index
    outputs: Index
    ended: bool


@dataclass(frozen=True)
class Pulse:
    """One output for each sample."""

    axis: int
    """The streamed axis of the outputs."""

    @property
    def rate(self) -> Fraction:
        """The outputs for each sample, in the long run."""
        return Fraction(1)

    @property
    def least(self) -> int:
        """The samples that a whole input must have."""
        return 1

    def total(self, samples: Index) -> Index:
        """The outputs of an input that ends here."""
        return samples

    def final(self, samples: Index) -> Index:
        """The outputs that no later sample changes. There is at least one sample."""
        return self.total(samples)

    def first(self, output: Index, samples: Index) -> Index:
        """The first sample that is needed from this output on. It is negative in the padding."""
        return output

    def unsized(self, op: Op) -> Op | None:
        """The operator without the length of its input. None if its output's shape says all that is left."""
        return None if isinstance(op, (Reshape, Expand)) else op

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        """Compute a part of the node's outputs from the `inputs` at hand."""
        if isinstance(node.op, (Reshape, Expand)):
            return graph.add(replace(node.op, shape=with_size(node.op.shape, self.axis, part.outputs)), *inputs)
        return graph.add(node.op, *inputs)


@dataclass(frozen=True)
class Recurring(Pulse):
    """One output for each sample, from a state that goes from push to push."""

    states: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Sliding(WindowCounts, Pulse):
    """A convolution, a pool, a padding or a slice."""

    map: axes.Windowed = field(compare=False, kw_only=True)

    def unsized(self, op: Op) -> Op:
        return self.map.with_window(replace(self.map.window, size=0, count=0))

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        before, after = (
            (part.first_sample + self.before - part.first_output * self.stride) or 0,
            self.after * part.ended,
        )
        window = replace(self.map.window, size=part.samples, count=part.outputs, before=before, after=after)
        if not isinstance(node.op, Pad):
            return graph.add(self.map.with_window(window), *inputs)
        padded = graph.add(self.map.with_window(replace(window, before=maximum(before, 0))), *inputs)
        return graph.narrow(padded, self.axis, maximum(-before, 0), part.outputs)


@dataclass(frozen=True)
class Joining(WindowCounts, Pulse):
    """A concatenation, whose parts before and after input number `position` have fixed lengths."""

    position: int = field(kw_only=True)

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        start, is_begun = part.first_output - part.first_sample, part.first_output >= self.before
        parts = inputs[self.position if is_begun else 0 : None if part.ended else self.position + 1]
        return graph.narrow(
            graph.concat(parts, self.axis), self.axis, start - self.before * bool(is_begun), part.outputs
        )


@dataclass(frozen=True)
class Spreading(ScatterCounts, Pulse):
    """A transposed convolution."""

    map: axes.Scattered = field(compare=False, kw_only=True)

    def unsized(self, op: Op) -> Op:
        return self.map.with_window(replace(self.map.window, size=0, count=0))

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        before, after = self.crop(part.first_sample, part.samples, part.first_output, part.outputs)
        before, after = int(before), int(after if part.ended else before)
        window = replace(self.map.window, size=part.outputs, count=part.samples, before=before, after=after)
        return graph.add(self.map.with_window(window), *inputs)


@dataclass(frozen=True)
class Resampling(Pulse):
    """A resizing by a fixed ratio."""

    coordinates: Coordinates
    map: axes.Resampled = field(compare=False)

    @property
    def rate(self) -> Fraction:
        return Fraction(self.coordinates.divisor, self.coordinates.step)

    def total(self, samples: Index) -> Index:
        return samples * self.coordinates.divisor // self.coordinates.step

    def final(self, samples: Index) -> Index:
        step, offset, divisor = self.coordinates
        return minimum(ceil_div((samples - self.map.interpolates) * divisor - offset, step), self.total(samples))

    def first(self, output: Index, samples: Index) -> Index:
        step, offset, divisor = self.coordinates
        return minimum((output * step + offset) // divisor, samples - 1)

    def unsized(self, op: Op) -> Op:
        return self.map.with_coordinates(Axis(0, 0), self.coordinates)

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        step, offset, divisor = self.coordinates
        moved = Coordinates(step, int(offset + part.first_output * step - part.first_sample * divisor), divisor)
        return graph.add(self.map.with_coordinates(Axis(part.samples, part.outputs), moved), *inputs)


@dataclass(frozen=True)
class Regrouping(Pulse):
    """A reshape that joins inner axes to the streamed one, or cuts it into frames."""

    per_sample: int
    per_output: int
    inner_axes: int

    @property
    def rate(self) -> Fraction:
        return Fraction(self.per_sample, self.per_output)

    def total(self, samples: Index) -> Index:
        return samples * self.per_sample // self.per_output

    def first(self, output: Index, samples: Index) -> Index:
        return output * self.per_output // self.per_sample

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        shape = with_size(node.output.shape, self.axis, part.outputs)
        flat = graph.reshape(inputs[0], (*shape[: self.axis], -1, *shape[self.axis + 1 + self.inner_axes :]))
        start = part.first_output * self.per_output - part.first_sample * self.per_sample
        return graph.reshape(graph.narrow(flat, self.axis, start, part.outputs * self.per_output), shape)


@dataclass(frozen=True)
class Excerpt(Pulse):
    """A slice of `count` samples, `step` apart, within the `span` that begins at `start`. It comes all at once.

    A negative `start` counts from the end of the input.
    """

    start: int
    span: int
    count: int
    step: int

    @property
    def rate(self) -> Fraction:
        return Fraction(0)

    @property
    def least(self) -> int:
        return self.start + self.span if self.start >= 0 else -self.start

    def total(self, samples: Index) -> Index:
        return self.count * clamp(samples - self.least + 1, 0, 1)

    def final(self, samples: Index) -> Index:
        return self.total(samples) * int(self.start >= 0)

    def first(self, output: Index, samples: Index) -> Index:
        pending = minimum(self.start, samples) if self.start >= 0 else samples + self.start
        return pending + (samples - pending) * minimum(output, 1)

    def unsized(self, op: Op) -> None:
        return None

    def apply(self, graph: Graph, node: Node[Any], inputs: Sequence[Value], part: Part) -> Value:
        return graph.narrow(inputs[0], self.axis, 0 if self.step > 0 else self.span - 1, self.count, self.step)


def pulse_of(node: Node[Any], position: int, axis: int) -> Pulse:
    """The pulse of a node whose input number `position` streams along `axis`. All its sizes are ints."""
    match mapped := node.op.axis_map(node, position, axis):
        case axes.Pointwise():
            return Pulse(mapped.axis)
        case axes.Sequential():
            return Recurring(mapped.axis, mapped.states)
        case axes.Windowed(window=window):
            if mapped.padding_mode == "circular" and (window.before or window.after):
                raise UnsupportedError("with circular padding the first outputs need the last samples")
            geometry = window.extent, window.stride, window.before, window.after
            return Sliding(mapped.axis, *geometry, mapped.padding_mode == "reflect", map=mapped)
        case axes.Scattered(window=window):
            return Spreading(mapped.axis, window.extent, window.stride, window.before, window.after, map=mapped)
        case axes.Resampled():
            step, offset, divisor = periodic(mapped.coordinates, mapped.interpolates)
            # Where only the floor counts, the offset may be rounded down to the others' common unit.
            unit = math.gcd(step, divisor, offset * mapped.interpolates)
            return Resampling(mapped.axis, Coordinates(max(step // unit, 1), offset // unit, divisor // unit), mapped)
        case axes.Regrouped():
            return Regrouping(mapped.axis, mapped.per_input, mapped.per_output, mapped.inner_axes)
        case axes.Joined():
            lengths = [each.shape[axis] for each in node.inputs]
            return Joining(axis, 1, 1, sum(lengths[:position]), sum(lengths[position + 1 :]), False, position=position)
    raise UnsupportedError(mapped.reason)
