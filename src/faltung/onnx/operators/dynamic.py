"""Dynamic quantisation: each run finds the range of an activation, and layers give the exact sums of its bytes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.core.chain import Ref
from faltung.core.dtypes import BYTES, FLOAT32, INT16, INT32, UINT8
from faltung.core.errors import UnsupportedError
from faltung.graph import Graph
from faltung.graph.integers import in_integers
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import ViewOp
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.pool import Pool
from faltung.graph.ops.sources import constant_array, is_constant
from faltung.graph.ops.views import Reshape
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import attention, layers, recurrent
from faltung.onnx.operators.converter import Converter, NodeCall
from faltung.onnx.operators.quantized import along_axis, has_few_parameters, quantized_converter
from faltung.onnx.windows import convolution_options

_EXACT_FLOATS = 2**24


def _quantized_dynamically(graph: Graph, x: Any) -> list[Any]:
    """Return x as uint8 over its own range, with the scale and the zero point."""
    f, every_axis, samples = graph.apply, range(x.ndim), x.inputs[0] if _pads_zeros(x) else x
    # The convolution that writes an image can reduce each of its channels as it goes.
    first_axes = range(2, x.ndim) if x.ndim > 3 else every_axis
    if is_rectified := _is_rectified(samples):
        low, most = graph.constant(0.0), graph.reduce("max", samples, first_axes)
    else:
        least, most = graph.extremes(samples, first_axes)
        low = f("minimum", graph.reduce("min", least, every_axis, keepdims=False), 0)
    high = f("maximum", graph.reduce("max", most, every_axis, keepdims=False), 0)
    scale = f("select", f("equal", low, high), 1.0, f("divide", f("subtract", high, low), 255))
    zero_point = (
        graph.constant(np.zeros((), UINT8)) if is_rectified else graph.quantize(f("negate", low), scale, 0, UINT8)
    )
    return [graph.quantize(x, scale, zero_point, UINT8), scale, zero_point]


def _pads_zeros(x: Any) -> bool:
    return isinstance(x.op, Pad) and x.op.mode == "constant" and x.op.value == 0


def _is_rectified(x: Any) -> bool:
    """Whether x is known to hold no negative number, which makes its zero point a constant."""
    while isinstance(x.op, (ViewOp, Pool)):
        x = x.inputs[0]
    if not isinstance(x.op, Elementwise) or not x.op.chain.steps:
        return False
    last = x.op.chain.steps[-1]
    is_clipped = last.function == "clip" and all(isinstance(each, float) and each >= 0 for each in last.arguments[1:])
    return is_clipped or last.function in ("relu", "relu6")


def _integer_sums(graph: Graph, layer: Any, x_zero: Any, weight_zero: Any) -> Any:
    """Make a convolution of bytes and constant weights one that gives its exact sums."""
    x, weight = layer.inputs[:2]
    zero, zeros = (
        along_axis(graph, x_zero, "zero point", x, None),
        along_axis(graph, weight_zero, "zero point", weight, 0),
    )
    per_filter = constant_array(weight_zero).reshape(-1, *[1] * (weight.ndim - 1)) if zeros else np.zeros(1)
    known = constant_array(x_zero).item() if is_constant(x_zero) else zero
    return in_integers(graph, layer.node, x, known, weight, per_filter.astype(INT16))[0]


def _convolve_integers(graph: Graph, call: NodeCall) -> Any:
    x, weight, x_zero, weight_zero = call.inputs(4)
    layer = layers.convolution(graph, call.node, x, weight)
    if layer.inputs[0] is x and _is_padded_with(x, x_zero):
        # As in exports from TensorFlow. The layer can pad with its zero point at no cost.
        (padded, *parameters), axes = x.inputs, layer.op.axes
        inner = graph.revised(x.node, [padded.inputs[0], *parameters])
        padding = [
            (a.before + before, a.after + after) for a, (before, after) in zip(axes, padded.op.amounts[2:], strict=True)
        ]
        options: dict[str, Any] = convolution_options(call.node, x.shape, weight.shape) | {"padding": padding}
        layer = graph.conv(inner, weight, **options)
    return _integer_sums(graph, layer, x_zero, weight_zero)


def _is_padded_with(x: Any, zero_point: Any) -> bool:
    """Whether x was quantised as a whole with this zero point, after zeros had padded its spatial axes."""
    if not (isinstance(x.op, Elementwise) and x.op.chain.steps[-1].function == "quantize" and _pads_zeros(x.inputs[0])):
        return False
    (padded, *parameters), own = x.inputs, x.op.chain.steps[-1].arguments[2]
    if isinstance(own, Ref):
        is_same = isinstance(x.inputs[own.number].op, Reshape) and x.inputs[own.number].inputs[0] is zero_point
    else:
        is_same = is_constant(zero_point) and constant_array(zero_point).ravel().tolist() == [own]
    is_spatial = not any(amount for pair in padded.op.amounts[:2] for amount in pair) and all(padded.inputs[0].shape)
    return is_same and is_spatial and all(math.prod(each.shape) == 1 for each in parameters)


def _multiply_integers(graph: Graph, a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    """Return the exact product of matrices of bytes, less their zero points."""
    if not (is_constant(b) and b.ndim == 2 and all(b.shape) and (b_zero is None or is_constant(b_zero))):
        return _multiply_in_floats(graph, a, b, a_zero, b_zero)

    def layer(x: Any, weight: Any, bias: None) -> Any:
        filters = graph.constant(constant_array(b).T.reshape(weight.shape))
        return _integer_sums(graph, graph.conv(x, filters), a_zero, b_zero)

    return graph.linear(a, graph.permute(b, (1, 0)), conv=layer)


def _multiply_in_floats(graph: Graph, a: Any, b: Any, a_zero: Any, b_zero: Any) -> Any:
    """Sums of whole numbers are exact in float32 below 2**24. Long ones get there by taking four bits at a time."""
    f = graph.apply
    a = f("dequantize", a, 1.0, along_axis(graph, a_zero, "zero point", a, None))
    b = f("dequantize", b, 1.0, along_axis(graph, b_zero, "zero point", b, -1))
    terms = a.shape[-1] if a.ndim else 0
    if terms * 255 * 255 < _EXACT_FLOATS:
        return graph.cast(graph.matmul(a, b), INT32)
    if terms * 255 * 16 >= _EXACT_FLOATS:
        raise UnsupportedError(f"sums of {terms} products of bytes are not exact in float32")
    high = f("floor", f("multiply", a, 1 / 16))
    low = f("subtract", a, f("multiply", high, 16.0))
    high, low = (graph.cast(graph.matmul(each, b), INT32) for each in (high, low))
    return f("add", f("multiply", high, 16), low)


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


def _has_integer_weights(node: OnnxNode, model: Model) -> bool:
    """Whether a convolution's weights and their zero point are constants."""
    return all(name in model.constants for name in (node.inputs[1], node.input(3)) if name)


def _integer_product(build: Callable[..., Any], a_zero: int | None, b_zero: int, **more: Any) -> Converter:
    """Return the converter of a product of bytes, given the positions of its zero points."""

    def supports(node: OnnxNode, model: Model) -> bool:
        operands = node.inputs[1:2] if a_zero is None else node.inputs[:2]
        takes_bytes = all(model.dtype(name) in BYTES for name in operands)
        return takes_bytes and has_few_parameters(node, model, [a_zero] if a_zero else [], [b_zero])

    return quantized_converter(build, supports, **more)


CONVERTERS = {
    "DynamicQuantizeLinear": quantized_converter(
        lambda graph, call: _quantized_dynamically(graph, *call.values), outputs=None
    ),
    "ConvInteger": quantized_converter(_convolve_integers, _has_integer_weights),
    "MatMulInteger": _integer_product(lambda graph, call: _multiply_integers(graph, *call.inputs(4)), 2, 3),
    "microsoft.MatMulIntegerToFloat": _integer_product(
        lambda graph, call: _scaled_product(graph, *call.inputs(7)), 4, 5
    ),
    "microsoft.DynamicQuantizeMatMul": _integer_product(_dynamic_matmul, None, 3),
    "microsoft.QAttention": _integer_product(_attention, 6, 7, outputs=None),
    "microsoft.DynamicQuantizeLSTM": quantized_converter(_dynamic_lstm, recurrent.supports, outputs=None),
}
