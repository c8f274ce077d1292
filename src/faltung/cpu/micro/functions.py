"""The functions of a chain, on vectors and scalars alike. NaN passes through all activations."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import BOOL, BYTES, INT32, UINT8, DType, is_float
from faltung.core.functions import is_plain_power
from faltung.cpu.jit import Pointer, Value, clamp, convert, maximum, minimum, where, working_type
from faltung.cpu.jit.narrow import look_up, saturated
from faltung.cpu.micro import arithmetic, elementary
from faltung.cpu.micro.elementary import copysign, decay, decay_less_one, whole

# Adding it leaves a small number's nearest whole one in the low bits of a float32.
_SHIFTER = 1.5 * 2**23


@dataclass(frozen=True)
class Parameter:
    """In place of a number or a table: where that lies among a chain's `numbers`."""

    offset: int


def evaluate(chain: Chain, inputs: Sequence[Value], dtype: DType, numbers: Pointer | None = None) -> Value:
    """Emit a chain whose working type is `dtype`.

    A byte that "quantize" gives stays 32 bits wide until it is looked up or stored.
    """
    values, lanes = list(inputs), max(value.lanes for value in inputs)
    for step in chain.steps:
        if step.function == "lookup":
            values.append(_looked_up(chain, step, values, numbers))  # type: ignore[arg-type]
            continue
        compute_type = step.compute_type(dtype)
        types = [compute_type] * len(step.arguments)
        if step.function == "select":
            types[0] = BOOL
        arguments = [_argument(*each, values, numbers) for each in zip(step.arguments, types, strict=True)]
        result = _apply(step, [argument.broadcast(lanes) for argument in arguments])
        values.append(convert(result, compute_type) if is_float(result.dtype) else result)
    return values[chain.result.number]


def _argument(given: Any, dtype: DType, values: Sequence[Value], numbers: Pointer | None) -> Value:
    """Return a step's argument as `dtype`. A 16-bit float is then widened, since no arithmetic takes it."""
    held_as = working_type(dtype) if is_float(dtype) else dtype
    if isinstance(given, Ref):
        return convert(arithmetic.cast(values[given.number], dtype), held_as)
    if isinstance(given, Parameter):
        return arithmetic.cast(numbers.fixed(given.offset), held_as)  # type: ignore[union-attr]
    return values[0].k.constant(bool(given) if dtype == BOOL else given, held_as)


def _apply(step: Step, arguments: Sequence[Value]) -> Value:
    if is_plain_power(step):
        return _plain_power(arguments[0], step.arguments[1])  # type: ignore[arg-type]
    if step.function == "quantize":
        x, scale, *others = arguments
        return _quantized(x if step.arguments[1] == 1 else x / scale, *others)
    return _FUNCTIONS[step.function](*arguments)


def _quantized(steps: Value, zero_point: Value, low: Value, high: Value) -> Value:
    """Quantise, rounding before the zero point is added, which decides the ties."""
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
    "abs": arithmetic.absolute,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "reciprocal": lambda x: 1 / x,
    **{name: getattr(elementary, name) for name in ("sqrt", "exp", "log", "erf", "sin", "cos", "atan")},
    "tan": lambda x: elementary.sin(x) / elementary.cos(x),
    **{name: getattr(arithmetic, name) for name in ("trunc_divide", "floor_divide", "fmod", "remainder", "power")},
    **{name: partial(arithmetic.rounded, direction=name) for name in ("floor", "ceil", "trunc")},
    "round": partial(arithmetic.rounded, direction="rint"),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "isnan": lambda x: x != x,
    "isinf": arithmetic.is_infinite,
    **dict.fromkeys(("logical_and", "bitwise_and"), operator.and_),
    **dict.fromkeys(("logical_or", "bitwise_or"), operator.or_),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), operator.xor),
    **dict.fromkeys(("logical_not", "bitwise_not"), operator.invert),
    "shift_left": arithmetic.shift_left,
    "shift_right": arithmetic.shift_right,
    "select": where,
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
