"""Rules for arithmetic on sizes, whether Python does it on numbers or PyTorch on tensors of one element.

A rule takes the type of the result if that is a tensor, then the graph, and then the call's arguments.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index, SymInt, maximum, minimum
from faltung.graph import Graph
from faltung.torch.capture.trace import expect

# Up to here, a product of a size and a fraction such as 1.5 is exact in float64.
_GREATEST_TERM = 1 << 20
_FLOATS = torch.float32, torch.float64


def require(condition: Any, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"a graph takes only {what}")


def check(condition: Any, what: str) -> None:
    """For sizes that PyTorch refuses, and a graph would not."""
    if not condition:
        raise ShapeError(f"PyTorch takes only {what}")


@dataclass(frozen=True, eq=False)
class Quotient:
    """A float that comes from sizes. It stays an exact fraction until it is rounded, so that it fixes no size."""

    numerator: Index
    denominator: Index
    """Above zero."""
    is_exact: bool
    """Whether the float has just this value. If not, it has the same whole numbers below and above it."""
    as_float: Callable[[], float]
    """The float itself, for which a plan serves only the sizes at hand."""

    def __float__(self) -> float:
        return self.as_float()

    def __eq__(self, other: object) -> bool:
        return float(self) == other

    __hash__ = None  # type: ignore[assignment]


def is_integer(number: Any) -> bool:
    return isinstance(number, int) or type(number) is SymInt


def _plain(number: Any) -> Any:
    require(is_integer(number) or isinstance(number, (float, Quotient)), "numbers here")
    return float(number) if type(number) is Quotient else int(number) if type(number) is SymInt else number


def _fraction(number: Any) -> Quotient | None:
    if is_integer(number):
        return Quotient(number, 1, True, lambda: float(number))
    if (
        isinstance(number, float)
        and math.isfinite(number)
        and max(map(abs, number.as_integer_ratio())) < _GREATEST_TERM
    ):
        return Quotient(*number.as_integer_ratio(), True, lambda: number)
    return number if type(number) is Quotient else None


def _is_power_of_two(number: Index) -> bool:
    return type(number) is int and number.bit_count() == 1


def _combined(function: Callable[..., Any], a: Quotient, b: Quotient, as_float: Callable[[], float]) -> Quotient | None:
    """The fraction for an operation on floats, or None where its rounding could cross a whole number."""
    is_exact = a.is_exact and b.is_exact
    if function in (operator.add, operator.sub):
        if is_exact or any(
            each.is_exact and type(each.denominator) is int and each.denominator == 1 for each in (a, b)
        ):
            numerator = function(a.numerator * b.denominator, b.numerator * a.denominator)
            return Quotient(numerator, a.denominator * b.denominator, is_exact, as_float)
    elif is_exact and function is operator.mul:
        return Quotient(a.numerator * b.numerator, a.denominator * b.denominator, True, as_float)
    elif is_exact and function is operator.truediv and b.numerator > 0:
        denominator = a.denominator * b.numerator
        return Quotient(a.numerator * b.denominator, denominator, _is_power_of_two(denominator), as_float)
    return None


def _binary(function: Callable[..., Any], on_integers: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def rule(dtype: torch.dtype | None, graph: Graph, a: Any, b: Any) -> Any:
        require(dtype in (None, torch.bool, torch.int64, *_FLOATS), "sizes in int64 and in wide floats")
        if is_integer(a) and is_integer(b) and on_integers:
            return on_integers(a, b)

        def computed() -> Any:
            value = function(*(_rounded(_plain(each), dtype) for each in (a, b)))
            return _rounded(value, dtype)

        first, second = _fraction(a), _fraction(b)
        fraction = _combined(function, first, second, computed) if first and second else None
        if fraction is None or (dtype is torch.float32 and abs(fraction.numerator) >= 1 << 24):
            return computed()
        return fraction

    return rule


def _rounded(number: Any, dtype: torch.dtype | None) -> Any:
    return torch.tensor(number, dtype=dtype).item() if dtype is torch.float32 else number


def _floor(number: Any) -> Index:
    if type(number) is Quotient:
        return number.numerator // number.denominator
    return number if is_integer(number) else math.floor(number)


def _negated(number: Any) -> Any:
    if type(number) is Quotient:
        return replace(number, numerator=-number.numerator, as_float=lambda: -float(number))
    return -number


def _ceil(number: Any) -> Index:
    return -_floor(_negated(number))


def _truncated(number: Any) -> Index:
    return maximum(_floor(number), 0) + minimum(_ceil(number), 0) if not is_integer(number) else number


def _unary(function: Callable[[Any], Any]) -> Callable[..., Any]:
    """In a tensor of floats, a whole number is still a float."""
    return lambda dtype, graph, number: _converted(dtype, graph, function(number))


def _converted(dtype: torch.dtype | None, graph: Graph, number: Any, *_: Any, **options: Any) -> Any:
    require(is_integer(number) or isinstance(number, (float, Quotient)), "numbers here")
    if dtype in _FLOATS:
        return _binary(operator.mul)(dtype, graph, number, 1.0)
    require(dtype in (None, torch.int64, torch.int32), "sizes in integers and float32")
    return number if dtype is None else _truncated(number)


def _as_integer(dtype: torch.dtype | None, graph: Graph, number: Any) -> Index:
    return _converted(dtype or torch.int64, graph, number)


def _truth(dtype: torch.dtype | None, graph: Graph, number: Any) -> Index:
    return number != 0 if is_integer(number) else bool(float(number))


def _divided(dtype: torch.dtype | None, graph: Graph, a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return _binary(operator.truediv)(dtype, graph, a, b)
    require(is_integer(a) and is_integer(b) and (rounding_mode == "floor" or (a >= 0 and b > 0)), "floor division")
    return a // b


def _reflected(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda dtype, graph, a, b: rule(dtype, graph, b, a)


_ON_INTEGERS = "add", "sub", "mul", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"
RULES: dict[str, Callable[..., Any]] = {
    **{name: _binary(getattr(operator, name), getattr(operator, name)) for name in _ON_INTEGERS},
    **{name: _binary(getattr(operator, f"__{name}__")) for name in ("pow", "lshift", "rshift", "and", "or", "xor")},
    **dict.fromkeys(("truediv", "div"), _divided),
    **dict.fromkeys(("to", "long", "item", "tensor", "as_tensor", "pos"), _converted),
    **dict.fromkeys(("int", "index"), _as_integer),
    "float": lambda dtype, graph, number: _converted(dtype or torch.float64, graph, number),
    "rsub": _reflected(_binary(operator.sub, operator.sub)),
    "maximum": _binary(max, maximum),
    "minimum": _binary(min, minimum),
    "neg": _unary(_negated),
    "abs": _unary(lambda number: abs(number if is_integer(number) else float(number))),
    "floor": _unary(_floor),
    "ceil": _unary(_ceil),
    "trunc": _unary(_truncated),
    "bool": _truth,
    "expect": lambda dtype, graph, found, expected: expect(found, expected),
}
