"""The functions that the steps of a chain may name: their operands, their types and their costs."""

import enum
from typing import NamedTuple

from faltung.core.chain import Chain, Step
from faltung.core.dtypes import BOOL, DType, is_float


class Domain(enum.Enum):
    """The types in which a function can compute."""

    FLOATS = "floats"
    NUMBERS = "floats and integers"
    INTEGERS = "integers"
    BITS = "integers and bool"
    TRUTH = "bool"
    ALL = "any type"

    def holds(self, dtype: DType) -> bool:
        if is_float(dtype):
            return self in (Domain.FLOATS, Domain.NUMBERS, Domain.ALL)
        if dtype == BOOL:
            return self in (Domain.BITS, Domain.TRUTH, Domain.ALL)
        return self not in (Domain.FLOATS, Domain.TRUTH)


class Function(NamedTuple):
    arguments: int
    cost: int
    """About how many vector instructions it takes in float32. A division or a root counts as six."""
    domain: Domain = Domain.FLOATS
    defaults: tuple[float, ...] = ()
    """The values of its last arguments, where a step leaves them out."""
    gives_bool: bool = False
    magnifies: bool = False
    """Whether a subnormal argument and zero have results that are far apart."""


_COMPARISON = Function(2, 2, Domain.ALL, gives_bool=True, magnifies=True)

FUNCTIONS = {
    "identity": Function(1, 0, Domain.ALL),  # in a step of another type than its argument's, it is a cast
    "add": Function(2, 1, Domain.NUMBERS),
    "subtract": Function(2, 1, Domain.NUMBERS),
    "multiply": Function(2, 1, Domain.NUMBERS),
    "divide": Function(2, 6, magnifies=True),
    # An integer divided by zero gives a quotient and a remainder of zero.
    "trunc_divide": Function(2, 7, Domain.NUMBERS, magnifies=True),
    "floor_divide": Function(2, 80, Domain.NUMBERS, magnifies=True),
    "fmod": Function(2, 60, Domain.NUMBERS, magnifies=True),  # has the sign of the dividend
    "remainder": Function(2, 66, Domain.NUMBERS, magnifies=True),  # has the sign of the divisor
    "minimum": Function(2, 3, Domain.ALL),
    "maximum": Function(2, 3, Domain.ALL),
    "clip": Function(3, 2, Domain.NUMBERS),  # (x, low, high); `high` wins where they cross
    "negate": Function(1, 1, Domain.NUMBERS),
    "abs": Function(1, 1, Domain.NUMBERS),
    "sign": Function(1, 4, Domain.NUMBERS, magnifies=True),
    "reciprocal": Function(1, 6, magnifies=True),
    "sqrt": Function(1, 6, magnifies=True),
    "exp": Function(1, 18),
    "log": Function(1, 32, magnifies=True),
    "erf": Function(1, 30),
    "sin": Function(1, 26),
    "cos": Function(1, 26),
    "tan": Function(1, 58),
    "atan": Function(1, 26),
    "power": Function(2, 130, Domain.NUMBERS, magnifies=True),  # an integer's negative power is truncated
    "floor": Function(1, 1, Domain.NUMBERS, magnifies=True),
    "ceil": Function(1, 1, Domain.NUMBERS, magnifies=True),
    "trunc": Function(1, 1, Domain.NUMBERS),
    "round": Function(1, 1, Domain.NUMBERS),  # halves go to the even neighbour
    **dict.fromkeys(("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"), _COMPARISON),
    "isnan": Function(1, 1, Domain.ALL, gives_bool=True),
    "isinf": Function(1, 2, Domain.ALL, gives_bool=True),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), Function(2, 1, Domain.TRUTH, magnifies=True)),
    "logical_not": Function(1, 1, Domain.TRUTH, magnifies=True),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), Function(2, 1, Domain.BITS)),
    "bitwise_not": Function(1, 1, Domain.BITS),
    # A shift by a negative amount, or by the type's width or more, shifts all bits out.
    "shift_left": Function(2, 3, Domain.INTEGERS),
    "shift_right": Function(2, 3, Domain.INTEGERS),
    "select": Function(3, 2, Domain.ALL, magnifies=True),  # (condition, where it is not 0, where it is 0)
    "relu": Function(1, 1, Domain.NUMBERS),
    "relu6": Function(1, 2, Domain.NUMBERS),
    "leaky_relu": Function(2, 3, Domain.NUMBERS, (0.01,)),  # (x, slope); with a `Ref` for its slope it is PReLU
    "elu": Function(2, 18, defaults=(1.0,)),  # (x, alpha)
    "gelu": Function(1, 32),
    "gelu_tanh": Function(1, 26),
    "silu": Function(1, 22),
    "sigmoid": Function(1, 22),
    "tanh": Function(1, 24),
    "hardswish": Function(1, 4),
    "hardsigmoid": Function(3, 3, defaults=(1 / 6, 0.5)),  # (x, alpha, beta) is clip(alpha * x + beta, 0, 1)
    "softplus": Function(1, 34),
    "mish": Function(1, 28),
    "snap": Function(2, 5),  # (x, tolerance) is the whole number within the tolerance, if there is one
    # (x, scale, zero point, low, high) is clip(round(x / scale) + zero point, low, high), and `low` for NaN.
    "quantize": Function(5, 8, magnifies=True),
    "dequantize": Function(3, 3),  # (x, scale, zero point) is (x - zero point) * scale
    "lookup": Function(2, 12),  # (byte, table)
}
"""Floats follow IEEE 754 and NumPy at NaN, infinity and signed zero, and integers wrap.

Any argument may be a `Ref` or a number. It is cast to the type in which its step computes. A float becomes an integer
by truncation to 32 bits (64 for int64, uint32 and uint64) and wrapping; NaN and what does not fit become the least
integer of that width, as on x86.
"""

_PLAIN_EXPONENTS = (-2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 4.0)


def is_plain_power(step: Step) -> bool:
    """Whether a step is a power of floats whose constant exponent makes it a product, a root or their reciprocal."""
    of_floats = step.dtype is None or is_float(step.dtype)
    return step.function == "power" and of_floats and step.arguments[1] in _PLAIN_EXPONENTS


def result_type(step: Step, working_type: DType) -> DType:
    """Return the type of a step's result, in a chain that computes in `working_type`."""
    if FUNCTIONS[step.function].gives_bool:
        return BOOL
    return working_type if step.dtype is None else step.dtype


def chain_cost(chain: Chain) -> int:
    """Estimate the vector instructions that a chain takes for one vector of its result."""
    return sum(6 if is_plain_power(step) else FUNCTIONS[step.function].cost for step in chain.steps)


def magnifies_subnormals(chain: Chain) -> bool:
    """Whether a chain's result could change much if subnormal numbers were taken for zero."""
    return any(FUNCTIONS[step.function].magnifies or step.dtype == BOOL for step in chain.steps)
