"""Rules for arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung.core.dtypes import FLOAT32
from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.torch.capture.rules.sizes import Quotient, is_integer, require

_SAME_NAME = (
    *(
        "abs",
        "reciprocal",
        "sqrt",
        "exp",
        "log",
        "erf",
        "sin",
        "cos",
        "floor",
        "ceil",
        "round",
        "trunc",
        "isnan",
        "isinf",
    ),
    *("sigmoid", "tanh", "relu", "relu6", "silu", "hardswish", "hardsigmoid", "mish", "logical_not"),
)
_BINARY = {
    **{name: name for name in ("maximum", "minimum", "logical_and", "logical_or", "logical_xor", "remainder", "fmod")},
    **{"mul": "multiply", "multiply": "multiply", "pow": "power", "mod": "remainder"},
    **{"floordiv": "floor_divide", "floor_divide": "floor_divide"},
    **{"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"},
}


def operand(graph: Graph, thing: Any) -> Any:
    """A value, or a number as the graph takes one."""
    if type(thing) is Quotient:
        return graph.apply("divide", graph.from_sizes(thing.numerator), thing.denominator)
    if isinstance(thing, np.number):
        return thing.item()
    require(isinstance(thing, (Value, float)) or is_integer(thing), "real numbers")
    return thing


def apply(function: str, graph: Graph, *operands: Any) -> Value:
    require(any(isinstance(each, Value) for each in operands), "a tensor among the operands")
    return graph.apply(function, *(operand(graph, each) for each in operands))


def _unary(function: str) -> Callable[..., Value]:
    return lambda graph, input: apply(function, graph, input)


def _binary(function: str) -> Callable[..., Value]:
    def rule(graph: Graph, input: Any, other: Any) -> Value:
        # The graph gives 0 for an integer divided by 0, where PyTorch raises.
        if function in ("remainder", "fmod", "floor_divide") and getattr(input, "dtype", None) != FLOAT32:
            require(not isinstance(other, Value) and other != 0, "integers divided by a number")
        return apply(function, graph, input, other)

    return rule


def _reflected(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda graph, input, other: rule(graph, other, input)


def _scaled(function: str) -> Callable[..., Value]:
    def rule(graph: Graph, input: Any, other: Any, *, alpha: float = 1) -> Value:
        require(getattr(input, "dtype", None) != np.bool_ or getattr(other, "dtype", None) != np.bool_, "numbers here")
        if alpha != 1:
            other = apply("multiply", graph, other, alpha) if isinstance(other, Value) else other * alpha
        return apply(function, graph, input, other)

    return rule


def _divide(graph: Graph, input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    require(rounding_mode != "trunc", "true division and floor division")
    return _binary("floor_divide" if rounding_mode else "divide")(graph, input, other)


def _bitwise(name: str) -> Callable[..., Value]:
    return lambda graph, x, *others: apply(
        f"{'logical' if x.dtype == np.bool_ else 'bitwise'}_{name}", graph, x, *others
    )


def _clamp(graph: Graph, input: Value, min: Any = None, max: Any = None) -> Value:
    if input.dtype == FLOAT32 and all(
        isinstance(bound, (int, float, type(None))) and bound == bound for bound in (min, max)
    ):
        return graph.apply(
            "clip", input, -math.inf if min is None else float(min), math.inf if max is None else float(max)
        )
    input = input if min is None else apply("maximum", graph, input, min)
    return input if max is None else apply("minimum", graph, input, max)


def _hardtanh(graph: Graph, input: Value, min_val: Any = -1, max_val: Any = 1) -> Value:
    is_relu6 = input.dtype == FLOAT32 and (min_val, max_val) == (0, 6)
    return graph.apply("relu6", input) if is_relu6 else _clamp(graph, input, min_val, max_val)


def _softplus(graph: Graph, input: Value, beta: float = 1, threshold: float = 20) -> Value:
    """From 20 on, float32 cannot tell it from its argument."""
    require(beta == 1 and threshold >= 20, "the usual softplus")
    return graph.apply("softplus", input)


def _elu(graph: Graph, input: Value, alpha: float = 1, scale: float = 1) -> Value:
    y = graph.apply("elu", input, float(alpha))
    return y if scale == 1 else graph.apply("multiply", y, float(scale))


def _prelu(graph: Graph, input: Value, weight: Value) -> Value:
    return graph.apply("leaky_relu", input, graph.reshape(weight, (-1, *[1] * (input.ndim - 2))))


def _glu(graph: Graph, input: Value, dim: int = -1) -> Value:
    half, axis = input.shape[dim] // 2, axis_of(dim, input.ndim)
    require(input.shape[axis] == 2 * half, "an even size")
    value, gate = (graph.narrow(input, axis, start, half) for start in (0, half))
    return graph.apply("multiply", value, graph.apply("sigmoid", gate))


def _add_product(function: str) -> Callable[..., Value]:
    return lambda graph, input, tensor1, tensor2, *, value=1: _scaled("add")(
        graph, input, apply(function, graph, tensor1, tensor2), alpha=value
    )


RULES: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _SAME_NAME},
    **{name: _binary(function) for name, function in _BINARY.items()},
    **{name: _bitwise(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("div", "truediv", "true_divide", "divide"), _divide),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "add": _scaled("add"),
    "sub": _scaled("subtract"),
    "rsub": _reflected(_scaled("subtract")),
    "rdiv": _reflected(_divide),
    "rpow": _reflected(_binary("power")),
    "addcmul": _add_product("multiply"),
    "addcdiv": _add_product("divide"),
    "invert": _bitwise("not"),
    "neg": _unary("negate"),
    "square": lambda graph, input: graph.apply("multiply", input, input),
    "rsqrt": lambda graph, input: graph.apply("reciprocal", graph.apply("sqrt", input)),
    "clamp_max": lambda graph, input, max: _clamp(graph, input, None, max),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda graph, input, negative_slope=0.01: graph.apply("leaky_relu", input, float(negative_slope)),
    "elu": _elu,
    "selu": lambda graph, input: _elu(graph, input, 1.6732632423543772, 1.0507009873554805),
    "gelu": lambda graph, input, approximate="none": graph.apply("gelu" + "_tanh" * (approximate == "tanh"), input),
    "softplus": _softplus,
    "prelu": _prelu,
    "glu": _glu,
    "where": lambda graph, condition, input, other: apply("select", graph, condition, input, other),
    "masked_fill": lambda graph, input, mask, value: apply("select", graph, mask, value, input),
}
