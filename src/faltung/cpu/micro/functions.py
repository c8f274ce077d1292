"""The functions of a chain, on vectors and scalars alike. NaN passes through all activations."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import BYTES, INT32, UINT8, DType
from faltung.core.functions import is_plain_power
from faltung.cpu.jit import Pointer, Value, clamp, convert, maximum, minimum, where
from faltung.cpu.jit.narrow import look_up, saturated
from faltung.cpu.micro import elementary
from faltung.cpu.micro.elementary import copysign, decay, decay_less_one, whole

# Adding it leaves a small number's nearest whole one in the low bits of a float32.
_SHIFTER = 1.5 * 2**23


@dataclass(frozen=True)
class Parameter:
    """In place of a number or a table: where that lies among a chain's `numbers`."""

    offset: int


def evaluate(chain: Chain, inputs: Sequence[Value], dtype: DType, numbers: Pointer | None = None) -> Value:
    """It computes in `dtype`. A byte that "quantize" gives stays 32 bits wide until it is looked up or stored."""
    values, lanes, k = list(inputs), max(value.lanes for value in inputs), inputs[0].k

    def argument(each: Any) -> Value:
        if isinstance(each, Ref):
            return convert(values[each.number], dtype).broadcast(lanes)
        if isinstance(each, Parameter):
            return numbers.fixed(each.offset).broadcast(lanes)  # type: ignore[union-attr]
        return k.constant(each, dtype, lanes)

    for step in chain.steps:
        if step.function == "lookup":
            values.append(_looked_up(chain, step, values, numbers))  # type: ignore[arg-type]
        elif is_plain_power(step):
            values.append(_plain_power(argument(step.arguments[0]), step.arguments[1]))  # type: ignore[arg-type]
        elif step.function == "quantize":
            x, scale, *grid = map(argument, step.arguments)
            values.append(_quantized(x if step.arguments[1] == 1 else x / scale, *grid))
        else:
            values.append(_FUNCTIONS[step.function](*map(argument, step.arguments)))
    return values[chain.result.number]


def _quantized(steps: Value, zero_point: Value, low: Value, high: Value) -> Value:
    """It rounds before the zero point is added, which decides the ties."""
    within = minimum(maximum(low - zero_point, steps), high - zero_point)
    return (within + _SHIFTER).bits(INT32) - (_SHIFTER - zero_point).bits(INT32)


def _looked_up(chain: Chain, step: Step, values: Sequence[Value], numbers: Pointer) -> Value:
    source, entries = cast(tuple[Ref, Parameter], step.arguments)
    byte = values[source.number]
    if byte.dtype not in BYTES:
        byte = saturated(byte, cast(DType, chain.steps[source.number - chain.inputs].dtype))
    return look_up(byte.bits(UINT8), (numbers + entries.offset).cast(UINT8)).bits(cast(DType, step.dtype))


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
    "dequantize": lambda x, scale, zero_point: (x - zero_point) * scale,
}
