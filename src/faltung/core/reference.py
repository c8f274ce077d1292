"""The meaning of a chain in NumPy, by which a graph computes its constants ahead and the tests judge the kernels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung.core.chain import Chain, Ref, Step, Table
from faltung.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT32, UINT64, DType, is_float, promote
from faltung.core.functions import result_type


def evaluate_chain(chain: Chain, inputs: Sequence[np.ndarray], working_type: DType = FLOAT32) -> np.ndarray:
    """Apply a chain to arrays that broadcast against each other."""
    values = list(inputs)
    with np.errstate(all="ignore"):
        for step in chain.steps:
            values.append(cast(_evaluate_step(step, values, working_type), result_type(step, working_type)))
    return values[chain.result.number]


def cast(x: np.ndarray, dtype: DType) -> np.ndarray:
    """Convert an array by the rules that `FUNCTIONS` states."""
    x = np.asarray(x)
    if not is_float(x.dtype) or is_float(dtype) or dtype == BOOL:
        return x.astype(dtype, copy=False)
    x, signed = x.astype(FLOAT64), INT64 if dtype in (INT64, UINT32, UINT64) else INT32
    least = float(np.iinfo(signed).min)
    if dtype == UINT64:
        x = np.where((x >= -least) & (x < -2 * least), x + 2 * least, x)
    return np.where(np.abs(x) < -least, x, least).astype(signed).astype(dtype)


def _evaluate_step(step: Step, values: Sequence[np.ndarray], working_type: DType) -> Any:
    dtype = step.compute_type(working_type)
    wide = promote(dtype, FLOAT32) if is_float(dtype) else dtype

    def argument(position: int, each: Ref | float | Table) -> np.ndarray:
        if isinstance(each, Table):
            return np.frombuffer(each.entries, step.dtype)
        if step.function == "select" and position == 0:
            return cast(values[each.number] if isinstance(each, Ref) else np.array(each), BOOL)
        return cast(cast(values[each.number], dtype), wide) if isinstance(each, Ref) else np.array(each, wide)

    return _FUNCTIONS[step.function](*(argument(*each) for each in enumerate(step.arguments)))


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: function(*(each.astype(FLOAT64) for each in arguments))


def _rounding(function: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray], Any]:
    return lambda x: function(x) if is_float(x.dtype) else x


def _trunc_divide(x: np.ndarray, y: np.ndarray) -> Any:
    return np.trunc(x / y) if is_float(x.dtype) else np.floor_divide(x - np.fmod(x, y), y)


def _power(x: np.ndarray, y: np.ndarray) -> Any:
    if is_float(x.dtype):
        return np.power(x.astype(FLOAT64), y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0))


def _clip(x: np.ndarray, low: Any, high: Any) -> Any:
    raised = np.where(x < low, low, x)
    return np.where(raised > high, high, raised)


def _sigmoid(x: np.ndarray) -> Any:
    return 1 / (1 + np.exp(-x))


def _quantize(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, low: np.ndarray, high: np.ndarray) -> Any:
    return np.fmin(np.fmax(np.rint(x / scale) + zero_point, low), high)


_erf, _erfc = (np.vectorize(function, otypes=[FLOAT64]) for function in (math.erf, math.erfc))
_NUMPY_NAMES = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "fmod", "remainder", "minimum", "maximum", "abs"),
    *("sign", "reciprocal", "sqrt", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "isnan"),
    *("isinf", "logical_and", "logical_or", "logical_xor", "logical_not", "bitwise_and", "bitwise_or", "bitwise_xor"),
)
_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "tan", "tanh")},
    "atan": np.arctan,
    "erf": _erf,
    "elu": lambda x, alpha=1.0: np.where(x < 0, np.expm1(x) * alpha, x),
    "gelu": lambda x: x * (_erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _NUMPY_NAMES},
    **{name: _in_float64(function) for name, function in _TRANSCENDENTAL.items()},
    **{name: _rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc", "round")},
    "identity": lambda x: x,
    "negate": np.negative,
    "trunc_divide": _trunc_divide,
    "power": _power,
    "clip": _clip,
    "bitwise_not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: _clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "hardswish": lambda x: x * (_clip(x + 3, 0, 6) / 6),
    "hardsigmoid": lambda x, alpha, beta: _clip(x * alpha + beta, 0, 1),
    "snap": lambda x, tolerance: np.where(np.abs(x - np.rint(x)) <= tolerance, np.rint(x), x),
    "quantize": _quantize,
    "dequantize": lambda x, scale, zero_point: (x - zero_point) * scale,
    "lookup": lambda byte, entries: entries[cast(byte, UINT8)],
}
