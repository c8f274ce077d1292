"""The functions that the steps of a chain may name, with what each costs."""

from typing import NamedTuple

from faltung.core.chain import Chain, Step


class Function(NamedTuple):
    arguments: int
    cost: int
    """About how many vector instructions it takes in float32. A division or a root counts as six."""
    defaults: tuple[float, ...] = ()
    """For its last arguments, where a step leaves them out."""


FUNCTIONS = {
    "identity": Function(1, 0),
    "add": Function(2, 1),
    "subtract": Function(2, 1),
    "multiply": Function(2, 1),
    "divide": Function(2, 6),
    "minimum": Function(2, 3),
    "maximum": Function(2, 3),
    "clip": Function(3, 2),  # (x, low, high); `high` wins where they cross
    "negate": Function(1, 1),
    "abs": Function(1, 1),
    "sign": Function(1, 4),
    "reciprocal": Function(1, 6),
    "sqrt": Function(1, 6),
    "exp": Function(1, 18),
    "log": Function(1, 32),
    "erf": Function(1, 30),
    "sin": Function(1, 26),
    "cos": Function(1, 26),
    "power": Function(2, 130),
    "floor": Function(1, 1),
    "ceil": Function(1, 1),
    "round": Function(1, 1),  # halves go to the even neighbour
    # A comparison gives 1 or 0, in the type of the other values.
    "equal": Function(2, 2),
    "less": Function(2, 2),
    "less_equal": Function(2, 2),
    "greater": Function(2, 2),
    "greater_equal": Function(2, 2),
    "select": Function(3, 2),  # (condition, where it is not 0, where it is 0)
    "relu": Function(1, 1),
    "relu6": Function(1, 2),
    "leaky_relu": Function(2, 3, (0.01,)),  # (x, slope); with a `Ref` for its slope it is PReLU
    "elu": Function(2, 18, (1.0,)),  # (x, alpha)
    "gelu": Function(1, 32),
    "gelu_tanh": Function(1, 26),
    "silu": Function(1, 22),
    "sigmoid": Function(1, 22),
    "tanh": Function(1, 24),
    "hardswish": Function(1, 4),
    "hardsigmoid": Function(3, 3, (1 / 6, 0.5)),  # (x, alpha, beta) is clip(alpha * x + beta, 0, 1)
    "softplus": Function(1, 34),
    "mish": Function(1, 28),
    "snap": Function(2, 5),  # (x, tolerance) is the whole number within the tolerance, if there is one
    # (x, scale, zero point, low, high) is clip(round(x / scale) + zero point, low, high), and `low` for NaN.
    "quantize": Function(5, 8),
    "dequantize": Function(3, 3),  # (x, scale, zero point) is (x - zero point) * scale
    "lookup": Function(2, 12),  # (byte, table)
}
"""Floats follow IEEE 754 and NumPy at NaN, infinity and signed zero. Any argument may be a `Ref` or a number."""

_PLAIN_EXPONENTS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0)


def is_plain_power(step: Step) -> bool:
    """Whether its exponent is a constant that makes it a product, a root or their reciprocal."""
    return step.function == "power" and step.arguments[1] in _PLAIN_EXPONENTS


def chain_cost(chain: Chain) -> int:
    """In vector instructions, for one vector of its result."""
    return sum(6 if is_plain_power(step) else FUNCTIONS[step.function].cost for step in chain.steps)
