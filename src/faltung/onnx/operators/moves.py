"""Operators that move, repeat or drop elements."""

from collections.abc import Callable
from typing import Any

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index, ceil_div, maximum
from faltung.graph import Graph
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.floats import pin
from faltung.onnx.operators.converter import PLAIN_TYPES, Converter, NodeCall
from faltung.onnx.operators.shapes import axes_of, view

_PADDING_MODES = ("constant", "reflect", "edge", "wrap")
# To ONNX Runtime these mean "to the end" even in a backward slice.
_LARGEST_INTEGERS = (2**31 - 1, 2**63 - 1)


def _transpose(graph: Graph, call: NodeCall) -> Any:
    (x,) = call.values
    return graph.permute(x, call.node.attributes.get("perm", range(x.ndim)[::-1]))


def _slice(graph: Graph, call: NodeCall) -> Any:
    x, starts, ends = call.values[0], call.numbers(1, "starts"), call.numbers(2, "ends")
    axes, steps = call.numbers(3, "axes") or range(len(starts)), call.numbers(4) or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError(f"starts {starts}, ends {ends}, axes {list(axes)} and steps {steps} do not make a slice")
    for axis, start, end, step in zip(axes_of(axes, x.ndim), starts, ends, map(int, steps), strict=True):
        first: Index | None = None if step > 0 and type(start) is int and start == 0 else start
        if step < 0 and start < -1:
            first = maximum(start, -x.shape[axis])  # Unlike Python, it then takes the first element.
        last = None if type(end) is int and end in _LARGEST_INTEGERS else end
        if first is not None or last is not None or step != 1:
            x = graph.slice(x, axis, first, last, step)
    return x


def _split(graph: Graph, call: NodeCall) -> Any:
    """Where the lengths are not given, all but the last are equal."""
    x, lengths, count = call.values[0], call.numbers(1, "split"), len(call.node.outputs)
    axis = axis_of(call.node.attributes.get("axis", 0), x.ndim)
    size = x.shape[axis]
    if not lengths and "num_outputs" in call.node.attributes:
        lengths = [ceil_div(size, count)] * (count - 1) + [size - ceil_div(size, count) * (count - 1)]
    lengths = lengths or [size // count] * count
    if len(lengths) != count or any(length < 0 for length in lengths) or sum(lengths) != size:
        raise ShapeError(f"cannot split axis {axis} of {x.shape} into {count} parts of lengths {lengths}")
    return [graph.narrow(x, axis, sum(lengths[:number]), length) for number, length in enumerate(lengths)]


def _concat(graph: Graph, call: NodeCall) -> Any:
    """ONNX Runtime skips empty parts, whatever their other sizes are."""
    parts = [each for each in call.values if all(each.shape)]
    return graph.concat(parts or call.values, call.node.attributes["axis"])


def _tile(graph: Graph, call: NodeCall) -> Any:
    x, repeats = call.values[0], call.numbers(1)
    if len(repeats) != x.ndim:
        raise ShapeError(f"repeats {repeats} must have a number for each axis of {x.shape}")
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            copies = graph.expand(graph.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
            x = graph.reshape(copies, (*before, count * size, *after))
    return x


def _pad(graph: Graph, call: NodeCall) -> Any:
    x, pads = call.values[0], call.numbers(1, "pads")
    axes = axes_of(range(x.ndim) if call.input(3) is None else call.numbers(3), x.ndim)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"pads {pads} must have two numbers for each of {len(axes)} axes")
    given = {axis: (pads[number], pads[number + len(axes)]) for number, axis in enumerate(axes)}
    if any(
        (before < 0 or after < 0) and -min(before, after) > x.shape[axis] for axis, (before, after) in given.items()
    ):
        raise UnsupportedError("it crops into its own padding")
    value, *_ = call.numbers(2, "value") or [0.0]
    amounts = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    return graph.pad(x, amounts, call.node.attributes["mode"], pin(value))


def _shuffle(move: Callable[[Graph, Any, int, bool], Any]) -> Converter:
    def build(graph: Graph, call: NodeCall) -> Any:
        (x,), mode = call.values, call.node.attributes.get("mode", "DCR")
        if x.ndim != 4 or mode not in ("DCR", "CRD"):
            raise ShapeError(f"x has shape {x.shape} and mode is {mode!r}, but it needs four axes, and DCR or CRD")
        return move(graph, x, call.node.attributes["blocksize"], mode == "DCR")

    return Converter(build, types=PLAIN_TYPES)


CONVERTERS = {
    "Transpose": view(_transpose),
    "Slice": view(_slice, 1, 2, 3, 4),
    "Split": view(_split, 1, outputs=None),
    "Concat": Converter(_concat, types=PLAIN_TYPES),
    "Tile": Converter(_tile, (1,), types=PLAIN_TYPES),
    "Pad": Converter(_pad, (1, 2, 3), lambda node, _: node.attributes["mode"] in _PADDING_MODES, PLAIN_TYPES),
    "DepthToSpace": _shuffle(Graph.pixel_shuffle),
    "SpaceToDepth": _shuffle(Graph.pixel_unshuffle),
}
