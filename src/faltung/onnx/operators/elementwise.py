"""Arithmetic, activations and comparisons. Inside a graph, true and false are 1 and 0."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from faltung.core.dtypes import BOOL, BYTES, FLOAT32
from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import Converter
from faltung.onnx.shapes import NodeCall

_SAME_NAME = (
    *("Add", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round"),
    *("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Mish", "Equal", "Less", "Greater"),
)
_FUNCTIONS = {name: name.lower() for name in _SAME_NAME} | {
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Pow": "power",
    "Neg": "negate",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "And": "minimum",
    "Or": "maximum",
    "Where": "select",
}
_LARGEST = float(np.finfo(np.float32).max)


def _function(name: str, *attributes: str) -> Converter:
    return Converter(
        lambda graph, call: graph.apply(name, *call.values, *map(call.node.attributes.__getitem__, attributes))
    )


def _formula(formula: Callable[..., Any]) -> Converter:
    """`formula` takes `Graph.apply`, the inputs, and the attributes by name."""
    return Converter(lambda graph, call: formula(graph.apply, *call.values, **call.node.attributes))


def _variadic(name: str) -> Converter:
    return _formula(lambda f, *inputs: reduce(partial(f, name), inputs))


def _clip(graph: Graph, call: NodeCall) -> Any:
    low, high = (
        call.node.attributes.get(name, default)
        if call.input(position) is None
        else graph.reshape(call.input(position), ())
        for position, name, default in ((1, "min", -_LARGEST), (2, "max", _LARGEST))
    )
    return graph.apply("clip", call.values[0], low, high)


def _swish(f: Callable[..., Any], x: Any, alpha: float) -> Any:
    return f("silu", x) if alpha == 1 else f("multiply", x, f("sigmoid", f("multiply", x, alpha)))


def _keeps_values(node: OnnxNode, model: Model) -> bool:
    source, target = model.dtype(node.inputs[0]), model.dtype(node.outputs[0])
    return target in (FLOAT32, source) or (source == BOOL and target not in BYTES)


def _cast(graph: Graph, call: NodeCall) -> Any:
    x, like = call.values[0], call.input(1)
    is_to_float = call.node.attributes["to"] == TensorProto.FLOAT if like is None else like.dtype == FLOAT32
    return graph.apply("identity", x) if is_to_float and x.dtype != FLOAT32 else x


CONVERTERS = {name: _function(function) for name, function in _FUNCTIONS.items()} | {
    "LeakyRelu": _function("leaky_relu", "alpha"),
    "Elu": _function("elu", "alpha"),
    "HardSigmoid": _function("hardsigmoid", "alpha", "beta"),
    "Sum": _variadic("add"),
    "Min": _variadic("minimum"),
    "Max": _variadic("maximum"),
    "Mean": _formula(lambda f, *inputs: f("divide", reduce(partial(f, "add"), inputs), len(inputs))),
    "Not": _formula(lambda f, x: f("subtract", 1, x)),
    "Gelu": _formula(lambda f, x, approximate: f("gelu_tanh" if approximate == "tanh" else "gelu", x)),
    "Selu": _formula(lambda f, x, alpha, gamma: f("multiply", f("elu", x, alpha), gamma)),
    "Celu": _formula(lambda f, x, alpha: f("multiply", f("elu", f("divide", x, alpha)), alpha))._replace(
        supports=lambda node, model: node.attributes["alpha"] > 0
    ),
    "Softsign": _formula(lambda f, x: f("divide", x, f("add", f("abs", x), 1))),
    "ThresholdedRelu": _formula(lambda f, x, alpha: f("select", f("greater", x, alpha), x, 0)),
    "Swish": _formula(_swish),
    "Clip": Converter(_clip),
    "PRelu": _function("leaky_relu"),
    **dict.fromkeys(("Cast", "CastLike"), Converter(_cast, (), _keeps_values, is_view=True, integers=True)),
}
