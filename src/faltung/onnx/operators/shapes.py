"""Operators that read a shape, give a tensor another, or make a tensor of one. Sizes are ints or `SymInt`s."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from onnx import numpy_helper

from faltung.core.dtypes import is_float
from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index, maximum
from faltung.graph import Graph
from faltung.graph.shapes import axis as axis_of
from faltung.onnx import floats
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import PLAIN_TYPES, Converter, NodeCall, held_as

MEASURING = ("Shape", "Size")
"""These operators read only the shape of their input."""


def axes_of(axes: Iterable[Index], rank: int) -> list[int]:
    """Return the axes in their order, counted from the front."""
    found = [axis_of(axis, rank) for axis in axes]
    if len(set(found)) < len(found):
        raise ShapeError(f"axes {found} name an axis twice")
    return found


def axis_set(axes: Iterable[Index], rank: int) -> list[int]:
    """Return the axes of a reduction or a `Squeeze`, for which ONNX Runtime lets one be named twice."""
    return sorted({axis_of(axis, rank) for axis in axes})


def view(build: Callable[[Graph, NodeCall], Any], *parameters: int, **more: Any) -> Converter:
    return Converter(build, parameters, types=PLAIN_TYPES, is_view=True, **more)


def _shape(graph: Graph, call: NodeCall) -> Any:
    attributes = call.node.attributes
    return graph.from_sizes(call.values[0].shape[attributes.get("start", 0) : attributes.get("end")])


def _reshape(graph: Graph, call: NodeCall) -> Any:
    x, wanted = call.values[0], call.numbers(1)
    copied = 0 if call.node.attributes.get("allowzero") else x.ndim
    return graph.reshape(x, [x.shape[axis] if axis < copied and n == 0 else n for axis, n in enumerate(wanted)])


def _flatten(graph: Graph, call: NodeCall) -> Any:
    x, given = call.values[0], call.node.attributes["axis"]
    axis = given if given == x.ndim else axis_of(given, x.ndim)
    return graph.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(graph: Graph, call: NodeCall) -> Any:
    x = call.values[0]
    axes = axis_set(call.numbers(1, "axes") or [axis for axis, size in enumerate(x.shape) if size == 1], x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ShapeError(f"axes {axes} of shape {x.shape} are not all of length 1")
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(graph: Graph, call: NodeCall) -> Any:
    x, given = call.values[0], call.numbers(1, "axes")
    axes, sizes = axes_of(given, x.ndim + len(given)), iter(x.shape)
    return graph.reshape(x, [1 if axis in axes else next(sizes) for axis in range(x.ndim + len(axes))])


def _constant_of_shape(graph: Graph, call: NodeCall) -> Any:
    given = call.node.attributes.get("value")
    value = np.zeros((), np.float32) if given is None else numpy_helper.to_array(given).reshape(())
    return graph.expand(call.translator.tensor(value), call.numbers(0))


def _range(graph: Graph, call: NodeCall) -> Any:
    (start,), (limit,), (delta,) = map(call.numbers, range(3))
    dtype, delta = held_as(call.dtype), floats.pin(delta)
    if delta == 0:
        raise ShapeError("delta is 0")
    if is_float(dtype):
        distance = floats.combine(operator.sub, limit, start, dtype)
        top, bottom = floats.terms(floats.pin(limit) - floats.pin(start) if distance is None else distance)
        step_top, step_bottom = floats.terms(delta)
        top, bottom = top * step_bottom, bottom * step_top
    else:
        top, bottom = limit - start, delta
    count = -(-top // bottom) if delta > 0 else -(top // -bottom)
    return graph.arange(maximum(count, 0), call.translator.tensor(call.values[0]), delta, dtype)


def _is_not_training(node: OnnxNode, model: Model) -> bool:
    return not node.input(2) or (node.input(2) in model.constants and not model.constants[node.input(2)].any())


CONVERTERS = {
    "Shape": view(_shape),
    "Size": view(lambda graph, call: graph.from_sizes(math.prod(call.values[0].shape))),
    "Identity": view(lambda graph, call: call.values[0]),
    "Dropout": view(lambda graph, call: call.values[0], supports=_is_not_training),
    "Reshape": view(_reshape, 1),
    "Flatten": view(_flatten),
    "Squeeze": view(_squeeze, 1),
    "Unsqueeze": view(_unsqueeze, 1),
    "Expand": view(lambda graph, call: graph.expand(call.values[0], call.numbers(1)), 1),
    "ConstantOfShape": view(_constant_of_shape, 0),
    "Range": view(_range, 0, 1, 2),
}
