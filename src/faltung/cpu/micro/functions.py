"""The functions of a chain, on vectors and scalars alike. NaN passes through all activations."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from faltung.core.chain import Chain, Ref
from faltung.core.functions import is_plain_power
from faltung.cpu.jit import Value, clamp, maximum, minimum, where
from faltung.cpu.micro import elementary
from faltung.cpu.micro.elementary import copysign, decay, decay_less_one, whole


def evaluate(chain: Chain, inputs: Sequence[Value]) -> Value:
    """All inputs have the type in which the chain computes."""
    values, (dtype, lanes) = list(inputs), (inputs[0].dtype, max(value.lanes for value in inputs))
    for step in chain.steps:
        arguments = [
            values[each.number].broadcast(lanes) if isinstance(each, Ref) else values[0].k.constant(each, dtype, lanes)
            for each in step.arguments
        ]
        if is_plain_power(step):
            values.append(_plain_power(arguments[0], step.arguments[1]))  # type: ignore[arg-type]
        else:
            values.append(_FUNCTIONS[step.function](*arguments))
    return values[chain.result.number]


def _plain_power(x: Value, exponent: float) -> Value:
    if exponent < 0:
        return _plain_power(1 / x, -exponent) if exponent % 1 == 0 else 1 / _plain_power(x, -exponent)
    if exponent == 0.5:
        return where(x == -math.inf, math.inf, abs(elementary.sqrt(x)))
    return math.prod([x] * int(exponent - 1), start=x) if exponent else x.k.constant(1, x.dtype, x.lanes)


def _choice(choose: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(b != b, b, choose(a, b))


def _truth(compare: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(compare(a, b), a.k.constant(1, a.dtype, a.lanes), 0)


def _snap(x: Value, tolerance: Value) -> Value:
    return where(abs(x - whole(x)) <= tolerance, whole(x), x)


def _gated(x: Value | float, gate: Value) -> Value:
    """`x * sigmoid(gate)`."""
    limit = elementary.exponent_limit(gate.dtype)
    return x / (elementary.exp_normal(clamp(gate, -limit - math.log(2), limit), -1.0) + 1)


def _tanh(x: Value) -> Value:
    less = decay_less_one(abs(x), -2.0)
    return copysign(less / (less + 2), x)


def _gelu(x: Value) -> Value:
    tail = elementary.normal_tail(abs(x))
    return x * where(x < 0, tail, 1 - tail)


def _gelu_tanh(x: Value) -> Value:
    rate = 2 * math.sqrt(2 / math.pi)
    return _gated(x, x * (x * x * (0.044715 * rate) + rate))


def _mish(x: Value) -> Value:
    """With `e = exp(x)`, `tanh(log(1 + e))` is `n / (n + 2)` for `n = e * (e + 2)`."""
    grown = elementary.exp_normal(clamp(x, -elementary.exponent_limit(x.dtype), 40))
    numerator = grown * (grown + 2)
    return x * (numerator / (numerator + 2))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "identity": lambda x: x,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "minimum": partial(_choice, minimum),
    "maximum": partial(_choice, maximum),
    "clip": clamp,
    "negate": operator.neg,
    "abs": abs,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "reciprocal": lambda x: 1 / x,
    **{name: getattr(elementary, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "power")},
    "floor": partial(whole, direction="floor"),
    "ceil": partial(whole, direction="ceil"),
    "round": whole,
    "equal": partial(_truth, operator.eq),
    "less": partial(_truth, operator.lt),
    "less_equal": partial(_truth, operator.le),
    "greater": partial(_truth, operator.gt),
    "greater_equal": partial(_truth, operator.ge),
    "select": lambda condition, a, b: where(condition != 0, a, b),
    "relu": lambda x: maximum(x, 0),
    "relu6": lambda x: clamp(x, 0, 6),
    "leaky_relu": lambda x, slope: where(x < 0, x * slope, x),
    "elu": lambda x, alpha=1.0: where(x < 0, decay_less_one(x) * alpha, x),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": lambda x: _gated(x, x),
    "sigmoid": partial(_gated, 1.0),
    "tanh": _tanh,
    "hardswish": lambda x: x * (clamp(x + 3, 0, 6) * (1 / 6)),
    "hardsigmoid": lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1),
    "softplus": lambda x: maximum(x, 0) + elementary.log1p(decay(-abs(x))),
    "mish": _mish,
    "snap": _snap,
}
