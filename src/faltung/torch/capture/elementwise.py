"""Rules for arithmetic and activations. On sizes, arithmetic is Python's."""

import math
import operator
from collections.abc import Callable
from typing import Any

from faltung.core.errors import UnsupportedError
from faltung.core.symbolic import maximum, minimum
from faltung.graph import Graph, Value

_SAME_NAME = "abs reciprocal sqrt exp log erf sin cos floor ceil sigmoid tanh relu relu6 silu hardswish mish"


def require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"a graph takes only {what}")


def _apply(function: str, graph: Graph, *operands: Any) -> Value:
    return graph.apply(function, *(each if isinstance(each, Value) else float(each) for each in operands))


def _unary(function: str) -> Callable[..., Value]:
    return lambda graph, input, inplace=False: graph.apply(function, input)


def _binary(function: str, on_sizes: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def rule(graph: Graph, input: Any, other: Any, *, alpha: float = 1) -> Any:
        if not (isinstance(input, Value) or isinstance(other, Value)):
            return on_sizes(input, other)
        return _apply(function, graph, input, other if alpha == 1 else _apply("multiply", graph, other, alpha))

    return rule


def _on_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(graph: Graph, *operands: Any) -> Any:
        require(not any(isinstance(each, Value) for each in operands), "sizes here")
        return function(*operands)

    return rule


def _clamp(graph: Graph, input: Value, min: Any = None, max: Any = None) -> Value:
    require(all(bound == bound and not isinstance(bound, Value) for bound in (min, max)), "numbers as bounds")
    return _apply("clip", graph, input, -math.inf if min is None else min, math.inf if max is None else max)


def _softplus(graph: Graph, input: Value, beta: float = 1, threshold: float = 20) -> Value:
    """From 20 on, float32 cannot tell it from its argument."""
    require(beta == 1 and threshold >= 20, "the usual softplus")
    return graph.apply("softplus", input)


def _prelu(graph: Graph, input: Value, weight: Value) -> Value:
    return graph.apply("leaky_relu", input, graph.reshape(weight, (-1, *[1] * (input.ndim - 2))))


_ARITHMETIC = {
    "add": _binary("add", operator.add),
    "sub": _binary("subtract", operator.sub),
    "mul": _binary("multiply", operator.mul),
    "truediv": _binary("divide", operator.truediv),
    "pow": _binary("power", operator.pow),
}
RULES: dict[str, Callable[..., Any]] = {
    **{name: _unary(name) for name in _SAME_NAME.split()},
    **_ARITHMETIC,
    **{f"i{name}": rule for name, rule in _ARITHMETIC.items()},
    "div": _ARITHMETIC["truediv"],
    "maximum": _binary("maximum", maximum),
    "minimum": _binary("minimum", minimum),
    "neg": lambda graph, input: graph.apply("negate", input) if isinstance(input, Value) else -input,
    "square": lambda graph, input: graph.apply("power", input, 2),
    "rsqrt": lambda graph, input: graph.apply("reciprocal", graph.apply("sqrt", input)),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "hardtanh": lambda graph, input, min_val=-1, max_val=1, inplace=False: _clamp(graph, input, min_val, max_val),
    "hardsigmoid": _unary("hardsigmoid"),
    "leaky_relu": lambda graph, input, negative_slope=0.01, inplace=False: _apply(
        "leaky_relu", graph, input, negative_slope
    ),
    "elu": lambda graph, input, alpha=1, inplace=False: _apply("elu", graph, input, alpha),
    "gelu": lambda graph, input, approximate="none": graph.apply("gelu" + "_tanh" * (approximate == "tanh"), input),
    "softplus": _softplus,
    "prelu": _prelu,
    "floordiv": _on_sizes(operator.floordiv),
    "mod": _on_sizes(operator.mod),
    "sym_max": _on_sizes(maximum),
    "sym_min": _on_sizes(minimum),
    "sym_sum": _on_sizes(lambda *terms: sum(terms[0] if isinstance(terms[0], (list, tuple)) else terms)),
}
