"""The derivative of each function of a chain, as a formula. At a kink it is the one that PyTorch takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from faltung.core.symbolic import Index
from faltung.graph.ir import Value

if TYPE_CHECKING:
    from faltung.graph.build import Graph


def _operator(function: str, reflected: bool = False) -> Callable[[Term, Term | Value | float], Term]:
    def method(self: Term, other: Term | Value | float) -> Term:
        return Term(self.graph, other).apply(function, self) if reflected else self.apply(function, other)

    return method


@dataclass(frozen=True, eq=False)
class Term:
    """A value or a number, with Python's operators for element-wise arithmetic in a graph."""

    graph: Graph
    value: Any

    def apply(self, function: str, *others: Term | Value | Index | float) -> Term:
        operands = (each.value if isinstance(each, Term) else each for each in (self, *others))
        return Term(self.graph, self.graph.apply(function, *operands))

    def select(self, if_true: Term | float, if_false: Term | float) -> Term:
        return self.apply("select", if_true, if_false)

    def __neg__(self) -> Term:
        return self.apply("negate")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __truediv__ = _operator("divide")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __and__ = _operator("logical_and")


def _of_base(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    if isinstance(exponent.value, Value):
        return exponent.apply("equal", 0.0).select(0.0, g * exponent * x.apply("power", exponent - 1.0))
    return g * exponent * x.apply("power", exponent.value - 1.0) if exponent.value else Term(g.graph, 0.0)


def _of_exponent(g: Term, y: Term, x: Term, exponent: Term) -> Term:
    return (x.apply("equal", 0.0) & (exponent >= 0.0)).select(0.0, g * y * x.apply("log"))


def _shared_at_ties(g: Term, mine: Term, other: Term, loses: Term) -> Term:
    return loses.select(0.0, mine.apply("equal", other).select(g * 0.5, g))


def _silu(g: Term, y: Term, x: Term) -> Term:
    gate = x.apply("sigmoid")
    return g * gate * (x * (1.0 - gate) + 1.0)


def _gelu(g: Term, y: Term, x: Term) -> Term:
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return g * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5 + x * density)


def _gelu_tanh(g: Term, y: Term, x: Term) -> Term:
    rate, square = 2 * math.sqrt(2 / math.pi), x * x
    gate = (x * (square * (0.044715 * rate) + rate)).apply("sigmoid")
    return g * gate * (x * (1.0 - gate) * (square * (3 * 0.044715 * rate) + rate) + 1.0)


def _mish(g: Term, y: Term, x: Term) -> Term:
    gate = x.apply("softplus").apply("tanh")
    return g * (gate + x * x.apply("sigmoid") * (1.0 - gate * gate))


def _flat(g: Term, *_: Term) -> Term:
    return Term(g.graph, 0.0)


DERIVATIVES: dict[str, tuple[Callable[..., Term] | None, ...]] = {
    "identity": (lambda g, y, x: g,),
    "add": (lambda g, y, a, b: g,) * 2,
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (a / b / b)),
    "power": (_of_base, _of_exponent),
    "minimum": (lambda g, y, a, b: _shared_at_ties(g, a, b, a > b), lambda g, y, a, b: _shared_at_ties(g, b, a, b > a)),
    "maximum": (lambda g, y, a, b: _shared_at_ties(g, a, b, a < b), lambda g, y, a, b: _shared_at_ties(g, b, a, b < a)),
    "clip": (lambda g, y, x, low, high: ((x >= low) & (x <= high)).select(g, 0.0), None, None),
    "select": (None, lambda g, y, c, a, b: c.select(g, 0.0), lambda g, y, c, a, b: c.select(0.0, g)),
    "negate": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * x.apply("sign"),),
    "reciprocal": (lambda g, y, x: -g * (y * y),),
    "sqrt": (lambda g, y, x: g / (y * 2.0),),
    "exp": (lambda g, y, x: g * y,),
    "log": (lambda g, y, x: g / x,),
    "erf": (lambda g, y, x: g * (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi)),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "tan": (lambda g, y, x: g * (y * y + 1.0),),
    "atan": (lambda g, y, x: g / (x * x + 1.0),),
    **dict.fromkeys(("sign", "floor", "ceil", "trunc", "round"), (_flat,)),
    "relu": (lambda g, y, x: (y <= 0.0).select(0.0, g),),
    "relu6": (lambda g, y, x: ((y > 0.0) & (y < 6.0)).select(g, 0.0),),
    "leaky_relu": (
        lambda g, y, x, slope: (x > 0.0).select(g, g * slope),
        lambda g, y, x, slope: (x > 0.0).select(0.0, g * x),
    ),
    "elu": (lambda g, y, x, alpha: (x > 0.0).select(g, g * x.apply("exp") * alpha), None),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "silu": (_silu,),
    "sigmoid": (lambda g, y, x: g * (y * (1.0 - y)),),
    "tanh": (lambda g, y, x: g * (1.0 - y * y),),
    "hardswish": (lambda g, y, x: (x <= -3.0).select(0.0, (x >= 3.0).select(g, g * (x * (1 / 3) + 0.5))),),
    "hardsigmoid": (lambda g, y, x, alpha, beta: ((y > 0.0) & (y < 1.0)).select(g * alpha, 0.0), None, None),
    "softplus": (lambda g, y, x: g * x.apply("sigmoid"),),
    "mish": (_mish,),
}
"""For each argument of a function, its gradient, given the result's gradient `g`, the result `y` and the arguments."""
