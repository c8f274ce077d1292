"""Convolutions, matrix products, pools, reductions and norms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index
from faltung.graph import Graph
from faltung.graph import shapes as graph_shapes
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import Converter
from faltung.onnx.shapes import NodeCall, axis_set
from faltung.onnx.windows import convolution_options, pool_options, skipped_samples
from faltung.ops.arguments import MAX_RANK


def windowed(graph: Graph, node: OnnxNode, x: Any, taps: Sequence[Index]) -> Any:
    """Return x from the start of the node's first window on."""
    for axis, skipped in enumerate(skipped_samples(node, x.shape[2:], taps), 2):
        x = graph.narrow(x, axis, skipped, x.shape[axis] - skipped)
    return x


def convolution(graph: Graph, node: OnnxNode, x: Any, weight: Any, bias: Any = None) -> Any:
    convolve = graph.conv_transpose if node.operator == "ConvTranspose" else graph.conv
    options = convolution_options(node, x.shape, weight.shape)
    return convolve(windowed(graph, node, x, weight.shape[2:]), weight, bias, **options)


def _convolution(graph: Graph, call: NodeCall) -> Any:
    return convolution(graph, call.node, *call.values[:3])


def has_constant_matrix(node: OnnxNode, model: Model, position: int = 1) -> bool:
    matrix = model.constants.get(model.quantized_weights.get(node.inputs[position], node.inputs[position]))
    return matrix is not None and matrix.ndim == 2 and matrix.size > 0


def _matmul(graph: Graph, call: NodeCall) -> Any:
    return graph.linear(call.values[0], graph.permute(call.values[1], (1, 0)))


def _gemm(graph: Graph, call: NodeCall) -> Any:
    (a, b), c, attributes = call.values[:2], call.input(2), call.node.attributes
    if attributes["transA"] and a.ndim > 1:
        a = graph.permute(a, (*range(a.ndim - 2), -1, -2))
    y = _scaled(graph, graph.linear(a, b if attributes["transB"] else graph.permute(b, (1, 0))), attributes["alpha"])
    if c is None or not attributes["beta"]:
        return y
    return _onto(graph, "add", y, _scaled(graph, c, attributes["beta"]))


def _scaled(graph: Graph, x: Any, factor: float) -> Any:
    return x if factor == 1 else graph.apply("multiply", x, factor)


def _onto(graph: Graph, function: str, x: Any, operand: Any) -> Any:
    """With an operand that may be left out, and that may only broadcast to the shape of x."""
    y = x if operand is None else graph.apply(function, x, operand)
    if not graph_shapes.same(x.shape, y.shape):
        raise ShapeError(f"an operand of shape {operand.shape} does not broadcast to {x.shape}")
    return y


def _pool(kind: Any, graph: Graph, call: NodeCall) -> Any:
    x, taps = _filled(call.values[0]), call.node.attributes["kernel_shape"]
    if x.ndim > MAX_RANK + 2:
        raise UnsupportedError(f"x has more than {MAX_RANK} spatial axes")
    x = windowed(graph, call.node, x, taps)
    options = pool_options(call.node, x.shape[2:])
    try:
        return graph.pool(kind, x, taps, **options)
    except ShapeError as error:
        # ONNX Runtime takes some inputs that are shorter than a window, and windows that step over all samples.
        raise UnsupportedError(f"a window does not fit: {error}") from error


def _filled(x: Any) -> Any:
    if not all(x.shape[1:]):
        raise UnsupportedError("x is empty")
    return x


def _global_pool(kind: Any, graph: Graph, call: NodeCall) -> Any:
    return graph.reduce(kind, _filled(call.values[0]), range(2, call.values[0].ndim))


def _reduction(kind: Any, before: Callable[..., Any] | None = None, after: str = "") -> Converter:
    def build(graph: Graph, call: NodeCall) -> Any:
        x, attributes = call.values[0], call.node.attributes
        axes = call.numbers(1, "axes") or ([] if attributes.get("noop_with_empty_axes") else range(x.ndim))
        terms = before(graph.apply, x) if before else x
        # In ONNX Runtime the mean of nothing is 0.
        fold = "sum" if kind == "mean" and not all(x.shape) else kind
        y = graph.reduce(fold, terms, axis_set(axes, x.ndim), bool(attributes["keepdims"]))
        return graph.apply(after, y) if after else y

    return Converter(build, (1,), lambda node, model: all(str(model.dtype(name)) != "bool" for name in node.outputs))


def _squared(apply: Callable[..., Any], x: Any) -> Any:
    return apply("multiply", x, x)


def _softmax(logarithmic: bool, graph: Graph, call: NodeCall) -> Any:
    """Before opset 13 it runs over all axes from `axis` on."""
    x = call.values[0]
    axis = graph_shapes.axis(call.node.attributes["axis"], x.ndim)
    return graph.softmax(x, [axis] if call.node.version >= 13 else range(axis, x.ndim), logarithmic)


def _layer_norm(graph: Graph, call: NodeCall) -> Any:
    x, attributes = call.values[0], call.node.attributes
    y = graph.layer_norm(x, range(graph_shapes.axis(attributes["axis"], x.ndim), x.ndim), attributes["epsilon"])
    return _onto(graph, "add", _onto(graph, "multiply", y, call.input(1)), call.input(2))


def _instance_norm(graph: Graph, call: NodeCall) -> Any:
    x, scale, bias = call.values
    return graph.group_norm(_filled(x), int(x.shape[1]), scale, bias, call.node.attributes["epsilon"])


def _group_norm(graph: Graph, call: NodeCall) -> Any:
    """Before opset 21 the scale and the bias have one value for each group."""
    (x, *affine), groups = call.values, call.node.attributes["num_groups"]
    if call.node.version < 21:
        spread = (groups, _filled(x).shape[1] // groups)
        affine = [graph.reshape(graph.expand(graph.reshape(each, (groups, 1)), spread), (-1,)) for each in affine]
    return graph.group_norm(_filled(x), groups, affine[0], affine[1], call.node.attributes["epsilon"])


def _batch_norm(graph: Graph, call: NodeCall) -> Any:
    x, scale, bias, mean, variance = call.values
    channels = x if x.ndim > 1 else graph.reshape(x, (*x.shape, 1))
    return graph.reshape(
        graph.batch_norm(channels, scale, bias, mean, variance, call.node.attributes["epsilon"]), x.shape
    )


def _uses_given_statistics(node: OnnxNode, model: Model) -> bool:
    return len(node.outputs) == 1 and not node.attributes.get("training_mode") and node.attributes.get("spatial", 1)


CONVERTERS = {
    "Conv": Converter(_convolution),
    "ConvTranspose": Converter(_convolution),
    "MatMul": Converter(_matmul, supports=has_constant_matrix),
    "Gemm": Converter(_gemm, supports=has_constant_matrix),
    "MaxPool": Converter(partial(_pool, "max"), integers=True),
    "AveragePool": Converter(partial(_pool, "average")),
    "GlobalMaxPool": Converter(partial(_global_pool, "max")),
    "GlobalAveragePool": Converter(partial(_global_pool, "mean")),
    "ReduceSum": _reduction("sum"),
    "ReduceMean": _reduction("mean"),
    "ReduceMax": _reduction("max"),
    "ReduceMin": _reduction("min"),
    "ReduceL1": _reduction("sum", lambda apply, x: apply("abs", x)),
    "ReduceL2": _reduction("sum", _squared, "sqrt"),
    "ReduceSumSquare": _reduction("sum", _squared),
    "Softmax": Converter(partial(_softmax, False)),
    "LogSoftmax": Converter(partial(_softmax, True)),
    "LayerNormalization": Converter(_layer_norm),
    "InstanceNormalization": Converter(_instance_norm),
    "GroupNormalization": Converter(_group_norm),
    "BatchNormalization": Converter(_batch_norm, supports=_uses_given_statistics),
}
