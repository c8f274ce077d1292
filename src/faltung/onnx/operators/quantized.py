"""Quantised operators, each spelt as its definition: dequantise, compute, quantise. The graph finds the integers."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from onnx import TensorProto

from faltung.core.dtypes import BYTES, FLOAT32
from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import elementwise, layers, moves, norms, products
from faltung.onnx.operators.converter import QUANTIZED_TYPES, Converter, NodeCall

_QLINEAR = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
_PLAIN = elementwise.CONVERTERS | layers.CONVERTERS | moves.CONVERTERS | norms.CONVERTERS


def along_axis(graph: Graph, parameter: Any, name: str, x: Any, axis: int | None) -> Any:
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
    return along_axis(graph, scale, "scale", x, axis), along_axis(graph, zero_point, "zero point", x, axis)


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


def _convolution(graph: Graph, call: NodeCall) -> Any:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, bias = call.inputs(9)
    real = _real(graph, x, x_scale, x_zero), _real(graph, weight, weight_scale, weight_zero, 0)
    bias = bias and _real(graph, bias, graph.apply("multiply", x_scale, weight_scale), None, 0)
    return _bytes(graph, call, layers.convolution(graph, call.node, *real, bias), scale, zero)


def _matmul(graph: Graph, call: NodeCall) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.values
    a, b = _real(graph, a, a_scale, a_zero), _real(graph, b, b_scale, b_zero, -1)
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


def has_few_parameters(node: OnnxNode, model: Model, per_tensor: Iterable[int], per_column: Iterable[int]) -> bool:
    """Whether some scales and zero points are known to be one number, and others a vector at most."""
    singles, vectors = (
        [model.shape(name) for n in each if (name := node.input(n))] for each in (per_tensor, per_column)
    )
    are_singles = all(shape is not None and set(shape) <= {1} for shape in singles)
    return are_singles and all(len(shape or ()) <= 1 for shape in vectors)


def _is_quantized_product(node: OnnxNode, model: Model) -> bool:
    return _is_plain(node, model) and has_few_parameters(node, model, (1, 2), (4, 5))


def quantized_converter(build: Callable[..., Any], supports: Callable[..., bool] = _is_plain, **more: Any) -> Converter:
    return Converter(build, (), supports, QUANTIZED_TYPES, **more)


CONVERTERS = {
    **{f"microsoft.QLinear{name}": quantized_converter(_in_either_layout(partial(_around, name))) for name in _QLINEAR},
    **dict.fromkeys(("QuantizeLinear", "microsoft.QuantizeLinear"), quantized_converter(_quantize)),
    **dict.fromkeys(("DequantizeLinear", "microsoft.DequantizeLinear"), quantized_converter(_dequantize, is_view=True)),
    "QLinearConv": quantized_converter(_convolution),
    "QLinearMatMul": quantized_converter(_matmul, _is_quantized_product),
    "microsoft.QLinearConv": quantized_converter(_in_either_layout(_convolution)),
    "microsoft.NhwcMaxPool": quantized_converter(_in_either_layout(_PLAIN["MaxPool"].build, default=True)),
    "microsoft.QGemm": quantized_converter(_gemm, _is_quantized_product),
}
