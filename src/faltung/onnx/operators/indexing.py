"""Operators that read or write by indices, or that compute indices."""

import math
from typing import Any

from faltung.core.dtypes import INT64
from faltung.core.errors import OutOfRangeError, ShapeError, UnsupportedError
from faltung.graph import Graph
from faltung.graph.ops.sources import array_of
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.floats import pin
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import NUMBERS, PLAIN_TYPES, Converter, NodeCall

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}


def _gather(graph: Graph, call: NodeCall) -> Any:
    """One index that is known while planning makes a view."""
    x, indices = call.values
    axis, known = axis_of(call.node.attributes["axis"], x.ndim), array_of(indices)
    if known is None or known.size != 1:
        return graph.take(x, indices, axis)
    index, size = known.item(), x.shape[axis]
    if not -size <= index < size:
        raise OutOfRangeError(f"index {index} is out of range for axis {axis} of shape {x.shape}")
    chosen = graph.narrow(x, axis, index + size if index < 0 else index, 1)
    return graph.reshape(chosen, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _scatter_elements(graph: Graph, call: NodeCall) -> Any:
    x, indices, updates = call.values
    return graph.scatter_along(x, indices, updates, call.node.attributes["axis"], _reduction(call.node))


def _scatter_nd(graph: Graph, call: NodeCall) -> Any:
    x, indices, updates = call.values
    return graph.scatter_nd(x, indices, updates, _reduction(call.node))


def _reduction(node: OnnxNode) -> Any:
    return _REDUCTIONS[node.attributes.get("reduction", "none")]


def _has_known_reduction(node: OnnxNode, model: Model) -> bool:
    return len(node.inputs) == 3 and node.attributes.get("reduction", "none") in _REDUCTIONS


def _cumsum(graph: Graph, call: NodeCall) -> Any:
    (axis,), attributes = call.numbers(1), call.node.attributes
    return graph.cumsum(call.values[0], int(axis), bool(attributes["exclusive"]), bool(attributes["reverse"]))


def _arg_reduction(kind: Any) -> Converter:
    def build(graph: Graph, call: NodeCall) -> Any:
        attributes = call.node.attributes
        if sum(size == 0 for size in call.values[0].shape) > 1:
            raise UnsupportedError("both x and the result are empty")
        keepdims, last = bool(attributes["keepdims"]), bool(attributes.get("select_last_index"))
        return graph.arg_reduce(kind, call.values[0], attributes["axis"], keepdims, last)

    return Converter(build, types=NUMBERS)


def _trilu(graph: Graph, call: NodeCall) -> Any:
    diagonal = 0 if call.input(1) is None else graph.reshape(call.input(1), ())
    return graph.triangle(call.values[0], diagonal, bool(call.node.attributes["upper"]))


def _one_hot(graph: Graph, call: NodeCall) -> Any:
    indices, values, (depth,) = graph.cast(call.values[0], INT64), call.values[2], call.numbers(1)
    depth = depth if call.values[1].dtype.kind in "iu" else int(pin(depth))
    if depth < 1 or math.prod(values.shape) != 2:
        raise ShapeError(f"depth is {depth} and values has shape {values.shape}, but must be positive and (2,)")
    axis, f = axis_of(call.node.attributes["axis"], indices.ndim + 1), graph.apply
    indices = f("select", f("less", indices, 0), f("add", indices, depth), indices)
    spread = graph.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = graph.reshape(graph.arange(depth), (depth, *[1] * (indices.ndim - axis)))
    off, on = (graph.narrow(graph.reshape(values, (2,)), 0, position, 1) for position in (0, 1))
    return f("select", f("equal", spread, classes), on, off)


CONVERTERS = {
    "Gather": Converter(_gather, types=PLAIN_TYPES),
    "GatherElements": Converter(
        lambda graph, call: graph.take_along(call.input(0), call.input(1), call.node.attributes["axis"]),
        types=PLAIN_TYPES,
    ),
    "GatherND": Converter(
        lambda graph, call: graph.gather_nd(call.input(0), call.input(1), call.node.attributes.get("batch_dims", 0)),
        types=PLAIN_TYPES,
    ),
    "Scatter": Converter(_scatter_elements, (), _has_known_reduction, PLAIN_TYPES),
    "ScatterElements": Converter(_scatter_elements, (), _has_known_reduction, PLAIN_TYPES),
    "ScatterND": Converter(_scatter_nd, (), _has_known_reduction, PLAIN_TYPES),
    "CumSum": Converter(_cumsum, (1,), types=NUMBERS),
    "ArgMax": _arg_reduction("max"),
    "ArgMin": _arg_reduction("min"),
    "Trilu": Converter(_trilu, types=PLAIN_TYPES),
    "OneHot": Converter(_one_hot, (1,), types=PLAIN_TYPES),
}
