"""Quantised operators, each spelt as its definition: dequantise, compute, quantise. The graph finds the integers."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from faltung.core.dtypes import BYTES, FLOAT32, INT8, INT16, INT32, UINT8
from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.graph.integers import in_integers
from faltung.graph.ops.sources import constant_array, is_constant
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import elementwise, layers, moves
from faltung.onnx.operators.converter import Converter
from faltung.onnx.shapes import NodeCall

_QLINEAR = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_PLAIN = elementwise.CONVERTERS | layers.CONVERTERS | moves.CONVERTERS


def _along(graph: Graph, parameter: Any, name: str, x: Any, axis: int | None) -> Any:
    """A scale or a zero point, ready to broadcast against x. Only with an `axis` may there be several."""
    if parameter is None:
        return 0
    if math.prod(parameter.shape) == 1:
        return parameter if parameter.ndim <= x.ndim else graph.reshape(parameter, ())
    if axis is None or parameter.shape != (x.shape[axis := axis_of(axis, x.ndim)],):
        each = "" if axis is None else f", or one for each index of axis {axis} of an array of shape {x.shape}"
        raise ShapeError(f"a {name} has shape {parameter.shape} but must be one number{each}")
    return graph.reshape(parameter, (*[1] * axis, -1, *[1] * (x.ndim - axis - 1)))


def _parameters(graph: Graph, x: Any, scale: Any, zero_point: Any, axis: int | None) -> tuple[Any, Any]:
    if scale is None:
        raise ShapeError("a scale is missing")
    return _along(graph, scale, "scale", x, axis), _along(graph, zero_point, "zero point", x, axis)


def _real(graph: Graph, x: Any, scale: Any, zero_point: Any = None, axis: int | None = None) -> Any:
    return graph.apply("dequantize", x, *_parameters(graph, x, scale, zero_point, axis))


def _bytes(graph: Graph, x: Any, scale: Any, zero_point: Any, default: Any, axis: int | None = None) -> Any:
    dtype = default if zero_point is None else zero_point.dtype
    return graph.quantize(x, *_parameters(graph, x, scale, zero_point, axis), dtype)


def _quantize(graph: Graph, call: NodeCall) -> Any:
    default = INT8 if call.node.attributes.get("output_dtype") == TensorProto.INT8 else UINT8
    return _bytes(graph, call.values[0], call.values[1], call.input(2), default, call.node.attributes.get("axis"))


def _dequantize(graph: Graph, call: NodeCall) -> Any:
    return _real(graph, call.values[0], call.values[1], call.input(2), call.node.attributes.get("axis"))


def _is_plain(node: OnnxNode, model: Model) -> bool:
    """It has no blocks, and its floats are float32."""
    types = {model.dtype(name) for name in (*node.inputs, *node.outputs) if name}
    is_single = node.attributes.get("precision", 0) in (0, TensorProto.FLOAT)
    return is_single and types <= {FLOAT32, INT32, *BYTES} and not node.attributes.get("block_size")


def _quantize_dynamically(graph: Graph, call: NodeCall) -> Any:
    (x,), f = call.values, graph.apply
    low, high = (f(f"{kind}imum", graph.reduce(kind, x, range(x.ndim), False), 0) for kind in ("min", "max"))
    scale = f("select", f("equal", low, high), 1, f("divide", f("subtract", high, low), 255))
    zero_point = graph.quantize(f("negate", low), scale, 0, UINT8)
    return [graph.quantize(x, scale, zero_point, UINT8), scale, zero_point]


def _convolution(graph: Graph, call: NodeCall) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero = call.values[:8]
    real = _real(graph, x, x_scale, x_zero), _real(graph, weight, weight_scale, weight_zero, 0)
    bias = call.input(8) and _real(graph, call.input(8), graph.apply("multiply", x_scale, weight_scale), None, 0)
    y = layers.convolution(graph, call.node, *real, bias)
    return _bytes(graph, y, scale, zero, x.dtype)


def _matmul(graph: Graph, call: NodeCall) -> Any:
    a, b = _real(graph, *call.values[:3]), _real(graph, *[*call.values[3:6], 1])
    return _bytes(graph, graph.linear(a, graph.permute(b, (1, 0))), call.values[6], call.values[7], UINT8)


def _gemm(graph: Graph, call: NodeCall) -> Any:
    (a, a_scale, _, _, b_scale, _), attributes = call.values[:6], call.node.attributes
    operands = [_real(graph, *call.values[:3]), _real(graph, *[*call.values[3:6], int(not attributes["transB"])])]
    if bias := call.input(6):
        scale = graph.apply("multiply", graph.apply("multiply", a_scale, b_scale), attributes["alpha"])
        operands.append(graph.apply("dequantize", bias, scale, 0))
    y = _PLAIN["Gemm"].build(graph, NodeCall(call.node, operands))
    return _bytes(graph, y, call.input(7), call.input(8), a.dtype) if call.input(7) else y


def _around(operator: str, graph: Graph, call: NodeCall) -> Any:
    """Its inputs come in threes. The result's scale and zero point are last, or for a concatenation first."""
    given = [call.input(position) for position in range(len(call.values) // 3 * 3 + 2)]
    (scale, zero), coded = (given[:2], given[2:]) if operator == "Concat" else (given[-2:], given[:-2])
    operands = [_real(graph, *coded[first : first + 3]) for first in range(0, len(coded), 3)]
    return _bytes(graph, _PLAIN[operator].build(graph, NodeCall(call.node, operands)), scale, zero, coded[0].dtype)


def _sums(graph: Graph, call: NodeCall, weight: np.ndarray, layer: Any) -> Any:
    """`weight` has a row for each output, as `layer` takes it."""
    zero, zeros = (
        _along(graph, call.input(2), "zero point", layer, None),
        _along(graph, call.input(3), "zero point", weight, 0),
    )
    zeros = constant_array(call.input(3)).reshape(-1, *[1] * (layer.ndim - 1)) if zeros else np.zeros(1)
    known = constant_array(zero).item() if is_constant(zero) else zero
    return in_integers(graph, layer.node, layer.inputs[0], known, graph.constant(weight), zeros.astype(INT16))[0]


def _convolve_integers(graph: Graph, call: NodeCall) -> Any:
    x, weight = call.values[:2]
    layer = layers.convolution(graph, call.node, x, weight)
    return _sums(graph, call, constant_array(weight), layer)


def _multiply_integers(graph: Graph, call: NodeCall) -> Any:
    a, b = call.values[:2]

    def layer(x: Any, weight: Any, bias: None) -> Any:
        return _sums(graph, call, constant_array(b).T.reshape(weight.shape), graph.conv(x, weight))

    return graph.linear(a, graph.permute(b, (1, 0)), conv=layer)


def _is_per_tensor(node: OnnxNode, model: Model, position: int) -> bool:
    shape = model.shape(node.input(position)) if node.input(position) else ()
    return shape is not None and all(size == 1 for size in shape)


def _takes_matrix(position: int) -> Callable[[OnnxNode, Model], bool]:
    def takes(node: OnnxNode, model: Model) -> bool:
        is_plain = all(_is_per_tensor(node, model, each) for each in {*range(1, position), 2} - {position})
        is_flat = all(len(model.shape(name) or ()) <= 1 for name in node.inputs[position + 1 : position + 3] if name)
        return is_plain and is_flat and _is_plain(node, model) and layers.has_constant_matrix(node, model, position)

    return takes


def _has_constant_weight(node: OnnxNode, model: Model) -> bool:
    return all(name in model.constants for name in (node.inputs[1], node.input(3)) if name)


def _rule(
    build: Callable[[Graph, NodeCall], Any], supports: Callable[[OnnxNode, Model], bool] = _is_plain, **more: Any
) -> Converter:
    return Converter(build, supports=supports, integers=True, **more)


CONVERTERS = {
    f"microsoft.QLinear{operator}": _rule(
        partial(_around, operator), lambda node, model: not node.attributes.get("channels_last")
    )
    for operator in _QLINEAR
} | {
    "QuantizeLinear": _rule(_quantize),
    "DequantizeLinear": _rule(_dequantize, is_view=True),
    "DynamicQuantizeLinear": _rule(_quantize_dynamically, all_outputs=True),
    "QLinearConv": _rule(_convolution),
    "QLinearMatMul": _rule(_matmul, _takes_matrix(3)),
    "microsoft.QGemm": _rule(_gemm, _takes_matrix(3)),
    "ConvInteger": _rule(_convolve_integers, _has_constant_weight),
    "MatMulInteger": _rule(
        _multiply_integers, lambda node, model: _takes_matrix(1)(node, model) and _has_constant_weight(node, model)
    ),
}
