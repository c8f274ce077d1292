"""Softmax and normalisations."""

import math
from functools import partial
from typing import Any

import numpy as np

from faltung.core.dtypes import INT32
from faltung.core.errors import ShapeError
from faltung.graph import Graph
from faltung.graph.shapes import axis as axis_of
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import FLOATS, Converter, NodeCall
from faltung.onnx.operators.layers import filled, onto


def _softmax(logarithmic: bool, graph: Graph, call: NodeCall) -> Any:
    """Before opset 13 it runs over all axes from `axis` on."""
    x = call.values[0]
    axis = axis_of(call.node.attributes["axis"], x.ndim)
    return graph.softmax(x, [axis] if call.node.version >= 13 else range(axis, x.ndim), logarithmic)


def _normalized(graph: Graph, node: OnnxNode, x: Any, scale: Any, bias: Any, is_centred: bool = True) -> Any:
    axes = range(axis_of(node.attributes.get("axis", -1), x.ndim), x.ndim)
    y = (graph.layer_norm if is_centred else graph.rms_norm)(x, axes, node.attributes["epsilon"])
    return onto(graph, "add", onto(graph, "multiply", y, scale), bias)


def _layer_norm(graph: Graph, call: NodeCall) -> Any:
    """The further outputs are the mean and the inverse of the standard deviation."""
    (x, scale, bias), attributes = call.inputs(3), call.node.attributes
    y = _normalized(graph, call.node, x, scale, bias)
    if len(call.node.outputs) == 1:
        return y
    mean, variance = graph.moments(x, range(axis_of(attributes["axis"], x.ndim), x.ndim))
    return [y, mean, graph.inverse_root(variance, attributes["epsilon"])]


def _rms_norm(graph: Graph, call: NodeCall) -> Any:
    return _normalized(graph, call.node, call.values[0], call.values[1], None, is_centred=False)


def _skip_norm(is_centred: bool, graph: Graph, call: NodeCall) -> Any:
    """The fourth output is the sum that is normalised."""
    x, skip, scale = call.values[:3]
    shift, bias = (call.input(3), call.input(4)) if is_centred else (None, call.input(3))
    total = onto(graph, "add", onto(graph, "add", x, bias), skip)
    return [_normalized(graph, call.node, total, scale, shift, is_centred), None, None, total]


def _embedding_norm(graph: Graph, call: NodeCall) -> Any:
    """The second output counts the tokens of each sequence that are not masked."""
    tokens, segments, words, places, kinds, scale, bias, mask, positions = call.inputs(9)
    if tokens.ndim != 2 or (segments is None) != (kinds is None):
        raise ShapeError(f"input_ids of shape {tokens.shape} must have two axes, and segments need their embedding")
    lookups = [(places, graph.arange(tokens.shape[1]) if positions is None else positions), (kinds, segments)]
    total = graph.take(words, tokens, 0, negative=False)
    for table, indices in lookups:
        total = onto(graph, "add", total, table and graph.take(table, indices, 0, negative=False))
    if mask is None:
        lengths = graph.expand(np.zeros((), INT32), tokens.shape[:1])
    else:
        lengths = graph.reduce("sum", graph.cast(graph.apply("equal", mask, 1), INT32), [1], keepdims=False)
    return [_normalized(graph, call.node, total, scale, bias), lengths, total]


def _instance_norm(graph: Graph, call: NodeCall) -> Any:
    x, scale, bias = call.values
    return graph.group_norm(filled(x), int(x.shape[1]), scale, bias, call.node.attributes["epsilon"])


def _group_norm(graph: Graph, call: NodeCall) -> Any:
    """Before opset 21 the scale and the bias have one value for each group."""
    (x, *affine), groups = call.values, call.node.attributes["num_groups"]
    if call.node.version < 21:
        spread = (groups, filled(x).shape[1] // groups)
        affine = [graph.reshape(graph.expand(graph.reshape(each, (groups, 1)), spread), (-1,)) for each in affine]
    return graph.group_norm(filled(x), groups, affine[0], affine[1], call.node.attributes["epsilon"])


def _batch_norm(graph: Graph, call: NodeCall) -> Any:
    x, scale, bias, mean, variance = call.values
    channels = x if x.ndim > 1 else graph.reshape(x, (*x.shape, 1))
    y = graph.batch_norm(channels, scale, bias, mean, variance, call.node.attributes["epsilon"])
    return graph.reshape(y, x.shape)


def _uses_given_statistics(node: OnnxNode, model: Model) -> bool:
    return bool(
        len(node.outputs) == 1 and not node.attributes.get("training_mode") and node.attributes.get("spatial", 1)
    )


def _lp_norm(graph: Graph, call: NodeCall) -> Any:
    """A vector of zeros stays as it is."""
    (x,), f, axes = call.values, graph.apply, [call.node.attributes["axis"]]
    if call.node.attributes["p"] == 1:
        norm = graph.reduce("sum", f("abs", x), axes)
    else:
        norm = f("sqrt", graph.reduce("sum", f("multiply", x, x), axes))
    return f("select", f("equal", norm, 0.0), 0.0, f("divide", x, norm))


def _local_response_norm(graph: Graph, call: NodeCall) -> Any:
    x, f, attributes = filled(call.values[0]), graph.apply, call.node.attributes
    size, squares = attributes["size"], f("multiply", x, x)
    rows = graph.reshape(squares, (x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    means = graph.reshape(
        graph.pool("average", rows, (size, 1), padding=[((size - 1) // 2, size // 2), (0, 0)]), x.shape
    )
    scale = f("add", f("multiply", means, attributes["alpha"]), attributes["bias"])
    return f("multiply", x, f("power", scale, -attributes["beta"]))


CONVERTERS = {
    "Softmax": Converter(partial(_softmax, False)),
    "LogSoftmax": Converter(partial(_softmax, True)),
    "LayerNormalization": Converter(_layer_norm, outputs=None),
    "RMSNormalization": Converter(_rms_norm),
    "SimplifiedLayerNormalization": Converter(_rms_norm),
    "microsoft.SkipLayerNormalization": Converter(partial(_skip_norm, True), outputs=(0, 3)),
    "microsoft.SkipSimplifiedLayerNormalization": Converter(partial(_skip_norm, False), outputs=(0, 3)),
    "microsoft.EmbedLayerNormalization": Converter(_embedding_norm, types={*FLOATS, INT32}, outputs=None),
    "InstanceNormalization": Converter(_instance_norm),
    "GroupNormalization": Converter(_group_norm),
    "BatchNormalization": Converter(_batch_norm, supports=_uses_given_statistics),
    "LpNormalization": Converter(_lp_norm, supports=lambda node, model: node.attributes["p"] in (1, 2)),
    "LRN": Converter(_local_response_norm),
}
