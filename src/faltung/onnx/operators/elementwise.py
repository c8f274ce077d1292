"""Arithmetic, activations, comparisons, logic and casts."""

from collections.abc import Callable, Collection
from functools import partial, reduce
from typing import Any

import numpy as np

from faltung.core.dtypes import DType, is_float
from faltung.graph import Graph, shapes
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import FLOATS, INTEGERS, PLAIN_TYPES, Converter, NodeCall, held_as

_FLOAT_FUNCTIONS = ("Exp", "Log", "Erf", "Sin", "Cos", "Tan", "Atan")
_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Abs", "Sign", "Reciprocal", "Sqrt", "Floor", "Ceil", "Round")},
    **{name: name.lower() for name in ("Equal", "Less", "Greater", "IsNaN")},
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negate",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "Where": "select",
    "PRelu": "leaky_relu",
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
}


def _swish(f: Callable[..., Any], x: Any, alpha: float = 1.0) -> Any:
    return f("silu", x) if alpha == 1 else f("multiply", x, f("sigmoid", f("multiply", x, alpha)))


def _shrink(f: Callable[..., Any], x: Any, bias: float, lambd: float) -> Any:
    upper = f("select", f("greater", x, lambd), f("subtract", x, bias), 0.0)
    return f("select", f("less", x, -lambd), f("add", x, bias), upper)


ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "Relu": lambda f, x: f("relu", x),
    "Sigmoid": lambda f, x: f("sigmoid", x),
    "Tanh": lambda f, x: f("tanh", x),
    "HardSwish": lambda f, x: f("hardswish", x),
    "Softplus": lambda f, x: f("softplus", x),
    "Mish": lambda f, x: f("mish", x),
    "LeakyRelu": lambda f, x, alpha=0.01: f("leaky_relu", x, alpha),
    "Elu": lambda f, x, alpha=1.0: f("elu", x, alpha),
    "HardSigmoid": lambda f, x, alpha=0.2, beta=0.5: f("hardsigmoid", x, alpha, beta),
    "Selu": lambda f, x, alpha=1.6732632, gamma=1.050701: f("multiply", f("elu", x, alpha), gamma),
    "Softsign": lambda f, x: f("divide", x, f("add", f("abs", x), 1)),
    "ThresholdedRelu": lambda f, x, alpha=1.0: f("select", f("greater", x, alpha), x, 0.0),
    "Clip": lambda f, x, low, high: f("clip", x, low, high),
    "Swish": _swish,
}
"""Each takes `Graph.apply`, x and the operator's attributes. ONNX Runtime's fused layers name them too."""


def _function(name: str, types: Collection[DType]) -> Converter:
    return Converter(lambda graph, call: graph.apply(name, *call.values), types=types)


def _formula(formula: Callable[..., Any], types: Collection[DType] = FLOATS, **more: Any) -> Converter:
    """`formula` takes `Graph.apply`, the inputs, and the attributes by name."""
    return Converter(
        lambda graph, call: formula(graph.apply, *call.values, **call.node.attributes), types=types, **more
    )


def _variadic(name: str) -> Converter:
    return _formula(lambda f, *inputs: reduce(partial(f, name), inputs), PLAIN_TYPES)


def _clip(graph: Graph, call: NodeCall) -> Any:
    x, attributes = call.values[0], call.node.attributes
    limits = np.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    low, high = (
        call.translator.tensor(np.array(attributes.get(name, default), x.dtype))
        if bound is None
        else graph.reshape(bound, ())
        for bound, name, default in ((call.input(1), "min", limits.min), (call.input(2), "max", limits.max))
    )
    return graph.apply("clip", x, low, high)


def _divide(graph: Graph, call: NodeCall) -> Any:
    return _division(graph, "divide" if is_float(call.values[0].dtype) else "trunc_divide", *call.values)


def _modulo(graph: Graph, call: NodeCall) -> Any:
    return _division(graph, "fmod" if call.node.attributes["fmod"] else "remainder", *call.values)


def _division(graph: Graph, function: str, dividend: Any, divisor: Any) -> Any:
    is_defined = is_float(divisor.dtype) or shapes.is_empty(dividend)
    return graph.apply(function, dividend, divisor if is_defined else graph.checked_divisor(divisor))


def _power(graph: Graph, call: NodeCall) -> Any:
    base, exponent = call.values
    return graph.apply("power", base, graph.cast(exponent, base.dtype))


def _has_exact_exponent(node: OnnxNode, model: Model) -> bool:
    """Whether the exponent can take the type of the base. An integer's fractional power is computed in float64."""
    if model.dtype(node.inputs[0]) not in INTEGERS or model.dtype(node.inputs[1]) in INTEGERS:
        return True
    return node.inputs[1] in model.constants and not np.any(model.constants[node.inputs[1]] % 1)


def _is_infinite(f: Callable[..., Any], x: Any, detect_negative: int, detect_positive: int) -> Any:
    if detect_negative and detect_positive:
        return f("isinf", x)
    return f("equal", x, -np.inf if detect_negative else np.inf if detect_positive else np.nan)


def _cast(graph: Graph, call: NodeCall) -> Any:
    return graph.cast(graph.cast(call.values[0], call.dtype), held_as(call.dtype))


def _biased(function: str, f: Callable[..., Any], x: Any, bias: Any = None) -> Any:
    return f(function, x if bias is None else f("add", x, bias))


_GELU = _formula(lambda f, x, approximate: f("gelu_tanh" if approximate == "tanh" else "gelu", x))

CONVERTERS = {
    **{name: _function(name.lower(), FLOATS) for name in _FLOAT_FUNCTIONS},
    **{name: _function(function, PLAIN_TYPES) for name, function in _FUNCTIONS.items()},
    **{name: _formula(formula) for name, formula in ACTIVATIONS.items()},
    "Relu": _function("relu", PLAIN_TYPES),
    "Clip": Converter(_clip, types=PLAIN_TYPES),
    "Div": Converter(_divide, types=PLAIN_TYPES),
    "Mod": Converter(_modulo, types=PLAIN_TYPES),
    "Pow": Converter(_power, (), _has_exact_exponent, PLAIN_TYPES),
    "BitShift": _formula(
        lambda f, a, b, direction: f(f"shift_{direction.lower()}", a, b),
        PLAIN_TYPES,
        supports=lambda node, model: node.attributes["direction"] in ("LEFT", "RIGHT"),
    ),
    "IsInf": _formula(_is_infinite, PLAIN_TYPES),
    "Sum": _variadic("add"),
    "Min": _variadic("minimum"),
    "Max": _variadic("maximum"),
    "Mean": _formula(lambda f, *inputs: f("divide", reduce(partial(f, "add"), inputs), len(inputs))),
    "Celu": _formula(
        lambda f, x, alpha: f("multiply", f("elu", f("divide", x, alpha)), alpha),
        supports=lambda node, model: node.attributes["alpha"] > 0,
    ),
    "Shrink": _formula(_shrink),
    "Gelu": _GELU,
    "microsoft.Gelu": _GELU,
    "microsoft.BiasGelu": _formula(partial(_biased, "gelu")),
    "microsoft.FastGelu": _formula(partial(_biased, "gelu_tanh")),
    "microsoft.QuickGelu": _formula(_swish),
    **dict.fromkeys(("Cast", "CastLike"), Converter(_cast, types=PLAIN_TYPES)),
}
