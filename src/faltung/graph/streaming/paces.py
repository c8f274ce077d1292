"""How each kind of node moves along the streamed axis.

A pace relates a node's outputs to the samples of its first input. Counts are ints, `SymInt`s, or arrays of them.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from faltung.core.coordinates import Coordinates, periodic
from faltung.core.errors import UnsupportedError
from faltung.core.geometry import Axis
from faltung.core.symbolic import Index, ceil_div, maximum, minimum, where
from faltung.core.windows import WindowPass
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.nodes import Concat, Convolution, Node, Pad, Permute, Reduce, Reshape, Slice, Window


@dataclass(frozen=True)
class Pace:
    """One output for each sample."""

    axis: int
    """Of the node's own result."""

    @property
    def least(self) -> int:
        """The samples that a whole input must have."""
        return 1

    def total(self, samples: Index) -> Index:
        """The outputs of an input that ends here."""
        return samples

    def final(self, samples: Index) -> Index:
        """The outputs that no later sample changes. There is at least one sample."""
        return samples

    def first(self, output: Index, samples: Index) -> Index:
        """The first sample that is needed from this output on. It is negative in the padding."""
        return output

    def remade(self, graph: Graph, node: Any, first: Index, output: Index, ended: bool) -> Node:
        """`node` has the shape of the outputs from `output` on, and its input has the samples from `first` on."""
        return node


@dataclass(frozen=True)
class Sliding(Pace):
    """A convolution, a pool, a padding or a slice."""

    extent: int
    stride: int
    before: int
    after: int
    reflects: bool = False

    @property
    def least(self) -> int:
        return max(self.before, self.after) + 1 if self.reflects else 1

    def total(self, samples: Index) -> Index:
        return (samples + self.before + self.after - self.extent) // self.stride + 1

    def final(self, samples: Index) -> Index:
        count = self.total(samples - max(self.after, 0))
        return where(samples > self.before, count, 0) if self.reflects else count

    def first(self, output: Index, samples: Index) -> Index:
        return minimum(output * self.stride - self.before, samples - 1 - self.after * self.reflects)

    def remade(self, graph: Graph, node: Any, first: Index, output: Index, ended: bool) -> Node:
        x, count, after = node.inputs[0], node.shape[self.axis], self.after * ended
        before = (first + self.before - output * self.stride) or 0
        if isinstance(node, Slice):
            return replace(node, start=-before)
        if isinstance(node, Pad):
            amounts = shapes.with_size(node.amounts, self.axis, (maximum(before, 0), after))
            return graph.narrow(graph.pad(x, amounts, node.mode, node.value), self.axis, maximum(-before, 0), count)
        axis = replace(node.axes[self.axis - 2], size=x.shape[self.axis], count=count, before=before, after=after)
        return replace(node, axes=shapes.with_size(node.axes, self.axis - 2, axis))


@dataclass(frozen=True)
class Spreading(Pace):
    """A transposed convolution."""

    extent: int
    stride: int
    before: int
    after: int

    def total(self, samples: Index) -> Index:
        return (samples - 1) * self.stride + self.extent - self.before - self.after

    def final(self, samples: Index) -> Index:
        return minimum(self.total(samples), samples * self.stride - self.before)

    def first(self, output: Index, samples: Index) -> Index:
        place = output + self.before
        return minimum((place - max(self.extent - self.stride, 0)) // self.stride, samples - 1)

    def remade(self, graph: Graph, node: Any, first: Index, output: Index, ended: bool) -> Node:
        size, count = node.shape[self.axis], node.inputs[0].shape[self.axis]
        before = int(output + self.before - first * self.stride)
        after = int((count - 1) * self.stride + self.extent - before - size) if ended else before
        axis = replace(node.axes[self.axis - 2], size=size, count=count, before=before, after=after)
        return replace(node, axes=shapes.with_size(node.axes, self.axis - 2, axis))


@dataclass(frozen=True)
class Resizing(Pace):
    places: Coordinates
    ahead: int
    """1 if an output also needs the sample after its place."""

    def total(self, samples: Index) -> Index:
        return samples * self.places.divisor // self.places.step

    def final(self, samples: Index) -> Index:
        step, offset, divisor = self.places
        return minimum(ceil_div((samples - self.ahead) * divisor - offset, step), self.total(samples))

    def first(self, output: Index, samples: Index) -> Index:
        return minimum((output * self.places.step + self.places.offset) // self.places.divisor, samples - 1)

    def remade(self, graph: Graph, node: Any, first: Index, output: Index, ended: bool) -> Node:
        step, offset, divisor = self.places
        places = Coordinates(step, int(offset + output * step - first * divisor), divisor)
        axis = Axis(node.inputs[0].shape[self.axis], node.shape[self.axis])
        axes, coordinates = (
            shapes.with_size(a, self.axis - 2, b) for a, b in ((node.axes, axis), (node.coordinates, places))
        )
        return replace(node, axes=axes, coordinates=coordinates)


@dataclass(frozen=True)
class Regrouping(Pace):
    """A reshape that joins inner axes to the streamed one, or cuts it into frames."""

    per_sample: int
    per_output: int
    inner_axes: int

    def total(self, samples: Index) -> Index:
        return samples * self.per_sample // self.per_output

    final = total

    def first(self, output: Index, samples: Index) -> Index:
        return output * self.per_output // self.per_sample

    def remade(self, graph: Graph, node: Any, first: Index, output: Index, ended: bool) -> Node:
        outer, inner = node.shape[: self.axis], node.shape[self.axis + 1 + self.inner_axes :]
        flat = graph.reshape(node.inputs[0], (*outer, -1, *inner))
        start, count = output * self.per_output - first * self.per_sample, node.shape[self.axis] * self.per_output
        return graph.reshape(graph.narrow(flat, self.axis, start, count), node.shape)


def pace_of(node: Node, axis: int) -> Pace:
    """For a node whose first input streams along `axis`. All its numbers are ints."""
    match node:
        case Permute():
            return Pace(node.order.index(axis))
        case Reduce() if axis in node.axes:
            raise UnsupportedError(f"a {'norm' if node.kind == 'moments' else node.kind} needs the whole input")
        case Reduce():
            return Pace(axis + (node.kind == "moments"))
        case Concat() if node.axis == axis:
            raise UnsupportedError("it concatenates along the streamed axis")
        case Reshape():
            return _reshape(node, axis)
        case Slice() if node.axis == axis:
            last = node.start + (node.shape[axis] - 1) * node.step
            if node.step < 0:
                raise UnsupportedError("it reverses the streamed axis")
            return Sliding(
                axis, 1, node.step, -node.start, -((node.inputs[0].shape[axis] - 1 - last) // node.step) * node.step
            )
        case Pad() if any(node.amounts[axis]):
            return _sliding(axis, Axis(0, 0, 1, 1, 1, *node.amounts[axis]), node.mode)
        case Convolution() if axis == 1:
            raise UnsupportedError("it sums over the streamed axis")
        case Convolution() | Window() if axis > 1:
            return _layer(node, axis)
    return Pace(axis)


def _sliding(axis: int, walk: Axis, mode: str) -> Sliding:
    if mode in ("wrap", "circular") and (walk.before or walk.after):
        raise UnsupportedError("with circular padding the first outputs need the last samples")
    return Sliding(axis, walk.extent, walk.stride, walk.before, walk.after, mode == "reflect")


def _layer(node: Convolution | Window, axis: int) -> Pace:
    walk = node.axes[axis - 2]
    if isinstance(node, Convolution):
        if node.transposed:
            return Spreading(axis, walk.extent, walk.stride, walk.before, walk.after)
        return _sliding(axis, walk, node.padding_mode)
    if node.adaptive:
        raise UnsupportedError("an adaptive pool needs the whole input")
    if not node.coordinates:
        return _sliding(axis, walk, "zeros")
    is_linear = node.kind is WindowPass.LINEAR
    step, offset, divisor = periodic(node.coordinates[axis - 2], is_linear)
    # Where only the floor counts, the offset may be rounded down to the others' common unit.
    unit = math.gcd(step, divisor, offset * is_linear)
    return Resizing(axis, Coordinates(max(step // unit, 1), offset // unit, divisor // unit), int(is_linear))


def _reshape(node: Reshape, axis: int) -> Pace:
    old = node.inputs[0].shape
    before, after = next(run for run in shapes.matching_axes(old, node.shape) if axis in run[0])
    if before[0] != axis:
        raise UnsupportedError("it puts another axis outside the streamed one")
    if len(before) == len(after) == 1:
        return Pace(after[0])
    inner = math.prod(old[each] for each in before[1:]), math.prod(node.shape[each] for each in after[1:])
    return Regrouping(after[0], *inner, after[-1] - after[0])
