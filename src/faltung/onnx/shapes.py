"""What the specification says of axes, slices and new shapes. Sizes are ints or `SymInt`s."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index, ceil_div, maximum, minimum
from faltung.graph import shapes as graph_shapes
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.model import OnnxNode

RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")

# Exporters write "to the end" as the largest integer, or as one near it.
_ENDLESS = 2**62
# To ONNX Runtime these mean "to the end" even in a backward slice.
_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)


class NodeCall(NamedTuple):
    """A node with the values of its inputs."""

    node: OnnxNode
    values: Sequence[Any]

    def input(self, position: int) -> Any:
        return self.values[position] if position < len(self.values) else None

    def numbers(self, position: int, attribute: str = "") -> list[Any] | None:
        """The elements of an input, or of the attribute that it was in earlier opsets."""
        if (given := self.input(position)) is not None:
            return given.ravel().tolist()
        given = self.node.attributes.get(attribute)
        return given if given is None or isinstance(given, list) else [given]


class Span(NamedTuple):
    """The elements of one axis that a slice keeps."""

    axis: int
    start: Index
    length: Index
    step: int = 1


def axes_of(axes: Sequence[Index], rank: int) -> list[int]:
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {list(axes)} name an axis twice")
    return found


def axis_set(axes: Sequence[Index], rank: int) -> list[int]:
    """Return the axes of a reduction or a `Squeeze`, for which ONNX Runtime lets one be named twice."""
    return sorted({axis_of(axis, rank) for axis in axes})


def permutation(node: OnnxNode, rank: int) -> list[int]:
    order = axes_of(node.attributes.get("perm", range(rank)[::-1]), rank)
    if len(order) != rank:
        raise ShapeError(f"perm {order} does not name each of the {rank} axes")
    return order


def reshaped(call: NodeCall, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The result's shape under one of `RESHAPING`."""
    rank, attributes = len(shape), call.node.attributes
    match call.node.operator:
        case "Reshape":
            copied = 0 if attributes.get("allowzero") else rank
            target = [shape[axis] if axis < copied and n == 0 else n for axis, n in enumerate(call.numbers(1) or [])]
            return graph_shapes.reshaped(tuple(shape), target)
        case "Flatten":
            axis = rank if attributes["axis"] == rank else axis_of(attributes["axis"], rank)
            return math.prod(shape[:axis]), math.prod(shape[axis:])
        case "Squeeze":
            axes = axis_set(call.numbers(1, "axes") or [axis for axis in range(rank) if shape[axis] == 1], rank)
            if any(shape[axis] != 1 for axis in axes):
                raise ShapeError(f"axes {axes} of shape {tuple(shape)} are not all of length 1")
            return tuple(size for axis, size in enumerate(shape) if axis not in axes)
        case "Unsqueeze":
            given, sizes = call.numbers(1, "axes") or [], iter(shape)
            axes = axes_of(given, rank + len(given))
            return tuple(1 if axis in axes else next(sizes) for axis in range(rank + len(axes)))
    return tuple(shape)


def sliced(call: NodeCall, shape: Sequence[Index]) -> list[Span]:
    starts, ends = call.numbers(1, "starts") or [], call.numbers(2, "ends") or []
    axes, steps = call.numbers(3, "axes") or range(len(starts)), call.numbers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or not all(steps):
        raise ShapeError(f"starts {starts}, ends {ends}, axes {list(axes)} and steps {steps} do not make a slice")
    spans = []
    for axis, start, end, step in zip(axes_of(axes, len(shape)), starts, ends, map(int, steps), strict=True):
        size = shape[axis]
        if type(end) is int and end in _LARGEST_INTEGERS:
            end = _ENDLESS if step > 0 else -_ENDLESS
        if step > 0:
            start, end = _bound(start, size, 0, size), _bound(end, size, 0, size)
        else:
            start, end = _bound(start, size, 0, size - 1), _bound(end, size, -1, size - 1)
        distance, stride = end - start if step > 0 else start - end, min(abs(step), _ENDLESS)
        length = size if distance is size and stride == 1 else ceil_div(maximum(distance, 0), stride)
        spans.append(Span(axis, start, length, step if stride < _ENDLESS else 1))
    return spans


def _bound(index: Index, size: Index, low: int, high: Index) -> Index:
    if isinstance(index, int) and abs(index) >= _ENDLESS:
        return high if index > 0 else minimum(low, high)
    if isinstance(index, int) and index == 0 and high is size:
        return 0
    return minimum(maximum(index + size, low) if index < 0 else index, high)


def parts(call: NodeCall, shape: Sequence[Index]) -> list[Span]:
    """Those of a `Split`. Where they are not given, all but the last have the same length."""
    axis, count = axis_of(call.node.attributes.get("axis", 0), len(shape)), len(call.node.outputs)
    size, lengths = shape[axis], call.numbers(1, "split")
    if not lengths:
        each = ceil_div(size, count) if "num_outputs" in call.node.attributes else size // count
        lengths = [each] * (count - 1) + [size - each * (count - 1) if "num_outputs" in call.node.attributes else each]
    if len(lengths) != count or any(length < 0 for length in lengths) or sum(lengths) != size:
        raise ShapeError(f"cannot split axis {axis} of {tuple(shape)} into {count} parts of lengths {lengths}")
    return [Span(axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]
