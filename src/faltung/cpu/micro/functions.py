"""The functions of a chain, on vectors and scalars alike. NaN passes through all activations."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from faltung.core.chain import Chain, Ref
from faltung.core.dtypes import FLOAT32, INT32, INT64
from faltung.cpu.jit import Value, clamp, maximum, minimum, where

# ln 2, split so that the first part times an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4


def evaluate(chain: Chain, inputs: Sequence[Value]) -> Value:
    """All inputs have the type in which the chain computes."""
    values, (dtype, lanes) = list(inputs), (inputs[0].dtype, max(value.lanes for value in inputs))
    for step in chain.steps:
        arguments = (
            values[each.number].broadcast(lanes) if isinstance(each, Ref) else values[0].k.constant(each, dtype, lanes)
            for each in step.arguments
        )
        values.append(_apply(step.function, *arguments))
    return values[chain.result.number]


def _apply(function: str, x: Value, *others: Value) -> Value:
    y: Value
    match function:
        case "add":
            y = x + others[0]
        case "multiply":
            y = x * others[0]
        case "relu":
            y = maximum(x, 0)
        case "relu6":
            y = clamp(x, 0, 6)
        case "leaky_relu":
            y = where(x < 0, x * others[0], x)
        case "hardswish":
            y = x * (clamp(x + 3, 0, 6) * (1 / 6))
        case "snap":
            whole = x.k.intrinsic("rint", x)
            y = where(abs(x - whole) <= others[0], whole, x)
        case "elu":
            y = where(x < 0, _expm1(x), x)
        case "sigmoid":
            y = _sigmoid(x)
        case "silu":
            y = x * _sigmoid(x)
        case "tanh":
            decay = _expm1(-2 * abs(x))
            y = x.k.intrinsic("copysign", decay / (decay + 2), x)
        case "gelu":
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
    return where(x < 0, decay, 1) / (decay + 1)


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
