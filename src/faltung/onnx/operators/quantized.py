"""Quantised operators, each spelt as its definition: dequantise, compute, quantise. The graph finds the integers."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from faltung.core.dtypes import BYTES, FLOAT32, INT16, UINT8
from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.graph.integers import in_integers
from faltung.graph.ops.sources import constant_array, is_constant
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import attention, elementwise, layers, moves, norms, products, recurrent
from faltung.onnx.operators.converter import QUANTIZED_TYPES, Converter, NodeCall

_QLINEAR = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_PLAIN = elementwise.CONVERTERS | layers.CONVERTERS | moves.CONVERTERS | norms.CONVERTERS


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


def _bytes(graph: Graph, call: NodeCall, x: Any, scale: Any, zero_point: Any, axis: int | None = None) -> Any:
    """Quantise x to the type of the node's result."""
    return graph.quantize(x, *_parameters(graph, x, scale, zero_point, axis), call.dtype)


def _quantize(graph: Graph, call: NodeCall) -> Any:
    x, scale, zero_point = call.inputs(3)
    return _bytes(graph, call, x, scale, zero_point, call.node.attributes.get("axis"))


def _dequantize(graph: Graph, call: NodeCall) -> Any:
    x, scale, zero_point = call.inputs(3)
    return _real(graph, x, scale, zero_point, call.node.attributes.get("axis"))


def _is_plain(node: OnnxNode, model: Model) -> bool:
    """Whether a node has no blocks, computes in float32, and gives floats or bytes."""
    is_single = node.attributes.get("precision", 0) in (0, TensorProto.FLOAT)
    return is_single and not node.attributes.get("block_size") and model.dtype(node.outputs[0]) in (FLOAT32, *BYTES)


def _quantized_dynamically(graph: Graph, x: Any) -> list[Any]:
    """Return x as uint8 over its own range, with the scale and the zero point."""
    f = graph.apply
    low, high = (f(f"{kind}imum", graph.reduce(kind, x, range(x.ndim), False), 0) for kind in ("min", "max"))
    scale = f("select", f("equal", low, high), 1.0, f("divide", f("subtract", high, low), 255))
    zero_point = graph.quantize(f("negate", low), scale, 0, UINT8)
    return [graph.quantize(x, scale, zero_point, UINT8), scale, zero_point]


def _convolution(graph: Graph, call: NodeCall) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = call.inputs(9)
    real = _real(graph, x, x_scale, x_zero), _real(graph, weight, weight_scale, weight_zero, 0)
    bias = bias and _real(graph, bias, graph.apply("multiply", x_scale, weight_scale), None, 0)
    return _bytes(graph, call, layers.convolution(graph, call.node, *real, bias), scale, zero)


def _matmul(graph: Graph, call: NodeCall) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.values
    a, b = _real(graph, a, a_scale, a_zero), _real(graph, b, b_scale, b_zero, 1)
    return _bytes(graph, call, graph.matmul(a, b), scale, zero)


def _gemm(graph: Graph, call: NodeCall) -> Any:
    (a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero), attributes = call.inputs(9), call.node.attributes
    a, b = _real(graph, a, a_scale, a_zero), _real(graph, b, b_scale, b_zero, int(not attributes["transB"]))
    if bias:
        unit = graph.apply("multiply", graph.apply("multiply", a_scale, b_scale), attributes["alpha"])
        bias = graph.apply("dequantize", bias, unit, 0)
    y = products.gemm(graph, call.with_values(a, b, bias))
    return y if call.dtype == FLOAT32 else _bytes(graph, call, y, scale, zero)


def _around(operator: str, graph: Graph, call: NodeCall) -> Any:
    """Its inputs come in threes. The result's scale and zero point are last, or for a concatenation first."""
    given = call.inputs(len(call.values) // 3 * 3 + 2)
    (scale, zero), threes = (given[:2], given[2:]) if operator == "Concat" else (given[-2:], given[:-2])
    operands = [_real(graph, *threes[first : first + 3]) for first in range(0, len(threes), 3)]
    return _bytes(graph, call, _PLAIN[operator].build(graph, call.with_values(*operands)), scale, zero)


def _in_either_layout(build: Callable[[Graph, NodeCall], Any], default: bool = False) -> Callable[..., Any]:
    """Let a layer take and give channels-last tensors if its node says so."""

    def build_permuted(graph: Graph, call: NodeCall) -> Any:
        if not call.node.attributes.get("channels_last", default):
            return build(graph, call)
        x, *others = call.values
        y = build(graph, call.with_values(graph.permute(x, (0, -1, *range(1, x.ndim - 1))), *others))
        return graph.permute(y, (0, *range(2, y.ndim), 1))

    return build_permuted


def _integer_sums(graph: Graph, layer: Any, x_zero: Any, weight_zero: Any) -> Any:
    """Make a convolution of bytes and constant weights one that gives its exact sums."""
    x, weight = layer.inputs[:2]
    zero, zeros = _along(graph, x_zero, "zero point", x, None), _along(graph, weight_zero, "zero point", weight, 0)
    per_filter = constant_array(weight_zero).reshape(-1, *[1] * (weight.ndim - 1)) if zeros else np.zeros(1)
    known = constant_array(x_zero).item() if is_constant(x_zero) else zero
    return in_integers(graph, layer.node, x, known, weight, per_filter.astype(INT16))[0]


def _convolve_integers(graph: Graph, call: NodeCall) -> Any:
    x, weight, x_zero, weight_zero = call.inputs(4)
    return _integer_sums(graph, layers.convolution(graph, call.node, x, weight), x_zero, weight_zero)


def _multiply_integers(graph: Graph, a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    def layer(x: Any, weight: Any, bias: None) -> Any:
        filters = graph.constant(constant_array(b).T.reshape(weight.shape))
        return _integer_sums(graph, graph.conv(x, filters), a_zero, b_zero)

    return graph.linear(a, graph.permute(b, (1, 0)), conv=layer)


def _scaled_product(
    graph: Graph, a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any, b_zero: Any, bias: Any
) -> Any:
    """Multiply matrices of bytes exactly, and return the result as floats."""
    sums = graph.cast(_multiply_integers(graph, a, b, a_zero, b_zero), FLOAT32)
    y = layers.onto(graph, "multiply", sums, graph.apply("multiply", a_scale, b_scale))
    return layers.onto(graph, "add", y, bias)


def _dynamic_matmul(graph: Graph, call: NodeCall) -> Any:
    x, b, b_scale, b_zero, bias = call.inputs(5)
    a, a_scale, a_zero = _quantized_dynamically(graph, x)
    return _scaled_product(graph, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _attention(graph: Graph, call: NodeCall) -> Any:
    x, weight, bias, x_scale, weight_scale, mask, x_zero, weight_zero, past = call.inputs(9)
    projected = _scaled_product(graph, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return attention.packed_attention(graph, call.node, projected, mask, past, None)


def _dynamic_lstm(graph: Graph, call: NodeCall) -> Any:
    """Its weights are (directions, inputs, gates), with a scale for each direction or for each of its gates too."""

    def weights(given: Any, *parameters: Any) -> Any:
        scale, zero = (graph.reshape(each, (given.shape[0], 1, -1)) for each in parameters)
        return graph.permute(graph.apply("dequantize", given, scale, zero), (0, 2, 1))

    x, w, r, *others, _, w_scale, w_zero, r_scale, r_zero = call.inputs(12)
    x = graph.apply("dequantize", *_quantized_dynamically(graph, x))
    plain = call.with_values(x, weights(w, w_scale, w_zero), weights(r, r_scale, r_zero), *others)
    return recurrent.recurrence(graph, plain, quantize_hidden=True)


def _has_constant_matrix(node: OnnxNode, model: Model, position: int = 1) -> bool:
    matrix = model.constants.get(node.inputs[position])
    return matrix is not None and matrix.ndim == 2 and matrix.size > 0


def _has_few_parameters(node: OnnxNode, model: Model, per_tensor: Iterable[int], per_column: Iterable[int]) -> bool:
    """Whether some scales and zero points are known to be one number, and others a vector at most."""
    singles, vectors = (
        [model.shape(name) for n in each if (name := node.input(n))] for each in (per_tensor, per_column)
    )
    are_singles = all(shape is not None and set(shape) <= {1} for shape in singles)
    return are_singles and all(len(shape or ()) <= 1 for shape in vectors)


def _is_quantized_layer(node: OnnxNode, model: Model) -> bool:
    has_matrix = _has_constant_matrix(node, model, 3)
    return has_matrix and _is_plain(node, model) and _has_few_parameters(node, model, (1, 2), (4, 5))


def _has_integer_weights(node: OnnxNode, model: Model, zero_point: int = 3) -> bool:
    """Whether the second input is constant bytes, whose zero point is constant too."""
    is_constant = all(name in model.constants for name in (node.inputs[1], node.input(zero_point)) if name)
    return is_constant and model.dtype(node.inputs[1]) in BYTES


def _integer_product(build: Callable[..., Any], a_zero: int | None, b_zero: int, **more: Any) -> Converter:
    """Return the converter of a product with a constant matrix, given the positions of its zero points."""

    def supports(node: OnnxNode, model: Model) -> bool:
        has_matrix = _has_integer_weights(node, model, b_zero) and _has_constant_matrix(node, model)
        takes_bytes = a_zero is None or model.dtype(node.inputs[0]) in BYTES
        return has_matrix and takes_bytes and _has_few_parameters(node, model, [a_zero] if a_zero else [], [b_zero])

    return _converter(build, supports, **more)


def _converter(build: Callable[..., Any], supports: Callable[..., bool] = _is_plain, **more: Any) -> Converter:
    return Converter(build, (), supports, QUANTIZED_TYPES, **more)


CONVERTERS = {
    **{f"microsoft.QLinear{name}": _converter(_in_either_layout(partial(_around, name))) for name in _QLINEAR},
    "QuantizeLinear": _converter(_quantize),
    "DequantizeLinear": _converter(_dequantize, is_view=True),
    "DynamicQuantizeLinear": _converter(lambda graph, call: _quantized_dynamically(graph, *call.values), outputs=None),
    "QLinearConv": _converter(_convolution),
    "QLinearMatMul": _converter(_matmul, _is_quantized_layer),
    "ConvInteger": _converter(_convolve_integers, _has_integer_weights),
    "MatMulInteger": _integer_product(lambda graph, call: _multiply_integers(graph, *call.inputs(4)), 2, 3),
    "microsoft.QLinearConv": _converter(_in_either_layout(_convolution)),
    "microsoft.NhwcMaxPool": _converter(_in_either_layout(_PLAIN["MaxPool"].build, default=True)),
    "microsoft.QGemm": _converter(_gemm, _is_quantized_layer),
    "microsoft.MatMulIntegerToFloat": _integer_product(
        lambda graph, call: _scaled_product(graph, *call.inputs(7)), 4, 5
    ),
    "microsoft.DynamicQuantizeMatMul": _integer_product(_dynamic_matmul, None, 3),
    "microsoft.QAttention": _integer_product(_attention, 6, 7, outputs=None),
    "microsoft.DynamicQuantizeLSTM": _converter(_dynamic_lstm, recurrent.supports, outputs=None),
}
