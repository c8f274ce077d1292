"""The activations, on vectors and scalars alike. NaN passes through all of them."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from faltung.core.dtypes import FLOAT32, INT32, INT64
from faltung.core.problem import Activation
from faltung.cpu.jit import Value, clamp, maximum, minimum, where

CHEAP = ("relu", "relu6", "leaky_relu")
"""Those short enough to be repeated for each register of a tile."""

# ln 2, split so that the first part times an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def activate(x: Value, activation: Activation | None) -> Value:
    if activation is None:
        return x
    y: Value
    match activation.name:
        case "relu":
            y = maximum(x, 0)
        case "relu6":
            y = clamp(x, 0, 6)
        case "leaky_relu":
            y = where(x < 0, x * activation.slope, x)
        case "hardswish":
            y = x * (clamp(x + 3, 0, 6) * (1 / 6))
        case "snap":
            # Private to the filters: a sum within `slope` of a whole number is that number, before it is truncated.
            whole = x.k.intrinsic("rint", x)
            y = where(abs(x - whole) <= activation.slope, whole, x)
        case "elu":
            y = where(x < 0, _expm1(x), x)
        case "sigmoid":
            y = _sigmoid(x)
        case "silu":
            y = x * _sigmoid(x)
        case "tanh":
            decay = _expm1(-2 * abs(x))
            y = x.k.intrinsic("copysign", decay / (decay + 2), x)
        case _:
            tail = _normal_tail(abs(x))
            y = x * where(x < 0, tail, 1 - tail)
    return y


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule; the constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """A power of two `scale` and a `rest` with exp(x) = scale * (1 + rest), for x up to 0. Tiny results are 0."""
    integer, mantissa, bias, terms = (INT32, 23, 127, 7) if x.dtype == FLOAT32 else (INT64, 52, 1023, 13)
    x = maximum(x, -bias * math.log(2))
    # Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
    shifter = 1.5 * 2.0**mantissa + bias
    shifted = x * (1 / math.log(2)) + shifter
    exponent = shifted - shifter
    reduced = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    rest = reduced * _polynomial(reduced, [1 / math.factorial(n + 1) for n in range(terms)])
    return (shifted.bits(integer) << mantissa).bits(x.dtype), rest


def _exp(x: Value) -> Value:
    scale, rest = _exp_parts(x)
    return scale * rest + scale


def _expm1(x: Value) -> Value:
    scale, rest = _exp_parts(x)
    return scale * rest + (scale - 1)


def _sigmoid(x: Value) -> Value:
    decay = _exp(-abs(x))
    return where(x < 0, decay, 1) / (decay + 1)  # type: ignore[no-any-return]


@cache
def _tail_fit(degree: int, reach: float) -> tuple[float, list[float]]:
    """Fit P(X > x) exp(x² / 2), for x up to `reach`, as a polynomial in `1 - span * x / (x + 4)` on [-1, 1]."""
    span = 2 * (reach + 4) / reach

    def scaled_tail(t: float) -> float:
        x = 4 * (1 - t) / (span - 1 + t)
        return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2)

    chebyshev = np.polynomial.chebyshev
    return span, chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(scaled_tail), degree)).tolist()


def _normal_tail(x: Value) -> Value:
    """P(X > x) of the standard normal distribution, for x from 0 on."""
    degree, reach = (9, 13.0) if x.dtype == FLOAT32 else (22, 36.0)
    span, coefficients = _tail_fit(degree, reach)
    near = minimum(x, reach)
    return _exp(x * x * -0.5) * _polynomial(1 - span * near / (near + 4), coefficients)
