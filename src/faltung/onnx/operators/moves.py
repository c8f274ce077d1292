"""Operators that move, repeat or drop elements."""

from collections.abc import Sequence
from typing import Any

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.graph import Graph
from faltung.graph.shapes import axis as axis_of
from faltung.onnx import shapes
from faltung.onnx.arithmetic import fill_value
from faltung.onnx.floats import pin
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import Converter
from faltung.onnx.shapes import NodeCall, Span

_PADDING_MODES = ("constant", "reflect", "edge", "wrap")


def _reshape(graph: Graph, call: NodeCall) -> Any:
    return graph.reshape(call.values[0], shapes.reshaped(call, call.values[0].shape))


def _narrowed(graph: Graph, x: Any, spans: Sequence[Span]) -> Any:
    for span in spans:
        x = graph.narrow(x, *span)
    return x


def _slice(graph: Graph, call: NodeCall) -> Any:
    return _narrowed(graph, call.values[0], shapes.sliced(call, call.values[0].shape))


def _split(graph: Graph, call: NodeCall) -> Any:
    return [_narrowed(graph, call.values[0], [span]) for span in shapes.parts(call, call.values[0].shape)]


def _gather(graph: Graph, call: NodeCall) -> Any:
    x, indices = call.values
    axis, index = axis_of(call.node.attributes["axis"], x.ndim), indices.item()
    if not -x.shape[axis] <= index < x.shape[axis]:
        raise ShapeError(f"index {index} is out of range for axis {axis} of shape {x.shape}")
    chosen = graph.narrow(x, axis, index + x.shape[axis] if index < 0 else index, 1)
    return graph.reshape(chosen, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _has_one_index(node: OnnxNode, model: Model) -> bool:
    return node.inputs[1] in model.constants and model.constants[node.inputs[1]].size == 1


def _tile(graph: Graph, call: NodeCall) -> Any:
    x, repeats = call.values[0], call.numbers(1) or []
    if len(repeats) != x.ndim:
        raise ShapeError(f"repeats {repeats} must have a number for each axis of {x.shape}")
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if count != 1:
            copies = graph.expand(graph.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after))
            x = graph.reshape(copies, (*before, count * size, *after))
    return x


def _pad(graph: Graph, call: NodeCall) -> Any:
    x, pads = call.values[0], call.numbers(1, "pads") or []
    axes = shapes.axes_of(range(x.ndim) if call.input(3) is None else call.numbers(3) or [], x.ndim)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"pads {pads} must have two numbers for each of {len(axes)} axes")
    given = {axis: (pads[number], pads[number + len(axes)]) for number, axis in enumerate(axes)}
    if any(
        (before < 0 or after < 0) and -min(before, after) > x.shape[axis] for axis, (before, after) in given.items()
    ):
        raise UnsupportedError("it crops into its own padding")
    value, *_ = call.numbers(2, "value") or [0.0]
    amounts = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    return graph.pad(x, amounts, call.node.attributes["mode"], float(pin(value)))


def _blocks(call: NodeCall) -> tuple[Any, int, bool]:
    """The input, the side of a block, and whether the block's position varies more slowly than the channel."""
    x, side, mode = call.values[0], call.node.attributes["blocksize"], call.node.attributes.get("mode", "DCR")
    if x.ndim != 4 or side < 1 or mode not in ("DCR", "CRD"):
        raise ShapeError(f"x of shape {x.shape} has no blocks of size {side} in mode {mode!r}")
    return x, side, mode == "DCR"


def _depth_to_space(graph: Graph, call: NodeCall) -> Any:
    x, side, blocks_first = _blocks(call)
    batch, channels, height, width = x.shape
    channels //= side * side
    depth = (side, side, channels) if blocks_first else (channels, side, side)
    order = (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3)
    y = graph.permute(graph.reshape(x, (batch, *depth, height, width)), order)
    return graph.reshape(y, (batch, channels, height * side, width * side))


def _space_to_depth(graph: Graph, call: NodeCall) -> Any:
    x, side, blocks_first = _blocks(call)
    (batch, channels), (height, width) = x.shape[:2], (size // side for size in x.shape[2:])
    order = (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4)
    y = graph.permute(graph.reshape(x, (batch, channels, height, side, width, side)), order)
    return graph.reshape(y, (batch, channels * side * side, height, width))


def _is_not_training(node: OnnxNode, model: Model) -> bool:
    return not node.input(2) or (node.input(2) in model.constants and not model.constants[node.input(2)].any())


def _view(build: Any, *parameters: int, **more: Any) -> Converter:
    return Converter(build, parameters, is_view=True, integers=True, **more)


CONVERTERS = {
    **dict.fromkeys(shapes.RESHAPING, _view(_reshape, 1)),
    "Dropout": _view(lambda graph, call: call.values[0], supports=_is_not_training),
    "Transpose": _view(
        lambda graph, call: graph.permute(call.values[0], shapes.permutation(call.node, call.values[0].ndim))
    ),
    "Slice": _view(_slice, 1, 2, 3, 4),
    "Split": _view(_split, 1, all_outputs=True),
    "Gather": _view(_gather, 1, supports=_has_one_index),
    "Expand": _view(lambda graph, call: graph.expand(call.values[0], call.numbers(1) or []), 1),
    "ConstantOfShape": _view(lambda graph, call: graph.expand(fill_value(call.node), call.numbers(0) or []), 0),
    "Concat": Converter(lambda graph, call: graph.concat(call.values, call.node.attributes["axis"]), integers=True),
    "Tile": Converter(_tile, (1,), integers=True),
    "Pad": Converter(_pad, (1, 2, 3), lambda node, _: node.attributes["mode"] in _PADDING_MODES, integers=True),
    "DepthToSpace": Converter(_depth_to_space, integers=True),
    "SpaceToDepth": Converter(_space_to_depth, integers=True),
}
