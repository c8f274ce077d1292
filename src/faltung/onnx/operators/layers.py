"""Convolutions, pools and reductions."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from faltung.core.dtypes import BYTES
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index
from faltung.graph import Graph, shapes
from faltung.onnx.model import OnnxNode
from faltung.onnx.operators.converter import FLOATS, NUMBERS, PLAIN_TYPES, Converter, NodeCall
from faltung.onnx.operators.elementwise import ACTIVATIONS
from faltung.onnx.operators.shapes import axis_set
from faltung.onnx.windows import convolution_options, pool_options, skipped_samples
from faltung.ops.arguments import MAX_RANK


def onto(graph: Graph, function: str, x: Any, operand: Any) -> Any:
    """Combine x with an operand that may be left out, and that may only broadcast to the shape of x."""
    y = x if operand is None else graph.apply(function, x, operand)
    if not shapes.same(x.shape, y.shape):
        raise ShapeError(f"an operand of shape {operand.shape} does not broadcast to {x.shape}")
    return y


def filled(x: Any) -> Any:
    """Return x, of which only the batch may be empty."""
    if not all(x.shape[1:]):
        raise UnsupportedError("x is empty")
    return x


def fused_activation(node: OnnxNode) -> Callable[[Any, Any], Any] | None:
    """Return a fused layer's activation as a function of `Graph.apply` and x, or None if it is unknown."""
    attributes, name = node.attributes, node.attributes["activation"]
    named = {key.removeprefix("activation_"): each for key, each in attributes.items() if key.startswith("activation_")}
    listed = named.pop("params", ())
    formula = ACTIVATIONS.get(name) if name else lambda f, x: x
    try:
        inspect.signature(formula).bind(None, None, *listed, **named)  # type: ignore[arg-type]
    except TypeError:
        return None
    return formula and (lambda f, x: formula(f, x, *listed, **named))


def fusing(build: Callable[[Graph, NodeCall], Any]) -> Converter:
    """Return the converter of a layer that is followed by the activation that it names."""

    def build_fused(graph: Graph, call: NodeCall) -> Any:
        activation = fused_activation(call.node)
        assert activation
        return activation(graph.apply, build(graph, call))

    return Converter(build_fused, supports=lambda node, model: fused_activation(node) is not None)


def convolution(graph: Graph, node: OnnxNode, x: Any, weight: Any, bias: Any = None) -> Any:
    convolve = graph.conv_transpose if node.operator == "ConvTranspose" else graph.conv
    options = convolution_options(node, x.shape, weight.shape)
    return convolve(_from_first_window(graph, node, x, weight.shape[2:]), weight, bias, **options)


def _from_first_window(graph: Graph, node: OnnxNode, x: Any, taps: Sequence[Index]) -> Any:
    """Drop the samples before the first window, as ONNX Runtime does where `auto_pad` comes out negative."""
    for axis, skipped in enumerate(skipped_samples(node, x.shape[2:], taps), 2):
        x = graph.narrow(x, axis, skipped, x.shape[axis] - skipped)
    return x


def _convolution(graph: Graph, call: NodeCall) -> Any:
    """Convert a `Conv` or its kin. ONNX Runtime's `FusedConv` may have a fourth input, which is added."""
    return onto(graph, "add", convolution(graph, call.node, *call.inputs(3)), call.input(3))


def _pool(kind: Any, graph: Graph, call: NodeCall) -> Any:
    x, taps = filled(call.values[0]), call.node.attributes["kernel_shape"]
    if x.ndim > MAX_RANK + 2:
        raise UnsupportedError(f"x has more than {MAX_RANK} spatial axes")
    x = _from_first_window(graph, call.node, x, taps)
    options = pool_options(call.node, x.shape[2:])
    try:
        return graph.pool(kind, x, taps, **options)
    except ShapeError as error:
        # ONNX Runtime takes some inputs that are shorter than a window, and windows that step over all samples.
        raise UnsupportedError(f"a window does not fit: {error}") from error


def _global_pool(kind: Any, graph: Graph, call: NodeCall) -> Any:
    return graph.reduce(kind, filled(call.values[0]), range(2, call.values[0].ndim))


def _reduction(formula: Callable[..., Any], types: Any = FLOATS) -> Converter:
    """`formula` takes `Graph.apply`, a function that reduces by a kind and keeps the axes, and x."""

    def build(graph: Graph, call: NodeCall) -> Any:
        x, attributes = call.values[0], call.node.attributes
        given = call.numbers(1, "axes") or ([] if attributes.get("noop_with_empty_axes") else range(x.ndim))
        axes = axis_set(given, x.ndim) if x.ndim else []  # ONNX Runtime ignores the axes of a scalar.
        y = formula(graph.apply, lambda kind, terms: graph.reduce(kind, terms, axes), x)
        return y if attributes["keepdims"] else graph.reshape(y, [n for a, n in enumerate(y.shape) if a not in axes])

    return Converter(build, (1,), types=types)


def _log_sum_exp(f: Callable[..., Any], fold: Callable[..., Any], x: Any) -> Any:
    largest = fold("max", x)
    shift = f("select", f("isinf", largest), 0.0, largest)
    return f("add", f("log", fold("sum", f("exp", f("subtract", x, shift)))), shift)


CONVERTERS = {
    "Conv": Converter(_convolution),
    "ConvTranspose": Converter(_convolution),
    "microsoft.FusedConv": fusing(_convolution),
    "MaxPool": Converter(partial(_pool, "max"), types={*FLOATS, *BYTES}),
    "AveragePool": Converter(partial(_pool, "average")),
    "GlobalMaxPool": Converter(partial(_global_pool, "max")),
    "GlobalAveragePool": Converter(partial(_global_pool, "mean")),
    "ReduceSum": _reduction(lambda f, fold, x: fold("sum", x), NUMBERS),
    "ReduceProd": _reduction(lambda f, fold, x: fold("prod", x), NUMBERS),
    "ReduceMax": _reduction(lambda f, fold, x: fold("max", x), PLAIN_TYPES),
    "ReduceMin": _reduction(lambda f, fold, x: fold("min", x), PLAIN_TYPES),
    # In ONNX Runtime the mean of nothing is 0.
    "ReduceMean": _reduction(lambda f, fold, x: fold("mean" if all(x.shape) else "sum", x), NUMBERS),
    "ReduceL1": _reduction(lambda f, fold, x: fold("sum", f("abs", x)), NUMBERS),
    "ReduceL2": _reduction(lambda f, fold, x: f("sqrt", fold("sum", f("multiply", x, x)))),
    "ReduceSumSquare": _reduction(lambda f, fold, x: fold("sum", f("multiply", x, x)), NUMBERS),
    "ReduceLogSum": _reduction(lambda f, fold, x: f("log", fold("sum", x))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
}
