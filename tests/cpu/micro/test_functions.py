"""Every function of a chain against float64, from tiny to huge arguments and at the special values."""

import numpy as np
import pytest
from scipy import special

from faltung.core.functions import FUNCTIONS, Domain
from faltung.graph import Network

SIZES = np.concatenate([np.linspace(0, 30, 3001), np.geomspace(1e-30, 1e30, 601), [np.inf, np.nan]])
WIDE = np.concatenate([SIZES, -SIZES]).astype(np.float32)
FEW = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, -3, 7.25, 1e-20, 1e20, np.inf, -np.inf, np.nan])
NUMPY_NAMES = (
    *("add", "subtract", "multiply", "divide", "minimum", "maximum", "abs", "sign", "reciprocal", "sqrt", "exp", "log"),
    *(
        "sin",
        "cos",
        "power",
        "floor",
        "ceil",
        "round",
        "equal",
        "less",
        "less_equal",
        "greater",
        "greater_equal",
        "tanh",
    ),
)
EXACT = {name: getattr(np, name) for name in NUMPY_NAMES} | {
    **{name: getattr(np, name) for name in ("tan", "trunc", "fmod", "remainder", "not_equal", "isnan", "isinf")},
    "atan": np.arctan,
    "floor_divide": lambda x, y: np.floor_divide(x.astype(np.float32), y.astype(np.float32)),
    "trunc_divide": lambda x, y: np.trunc((x / y).astype(np.float32)),
    "identity": np.positive,
    "negate": np.negative,
    "erf": special.erf,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu_tanh": lambda x: x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
    "gelu": lambda x: x * special.ndtr(x),
    "silu": lambda x: x * special.expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "select": lambda condition, a, b: np.where(condition != 0, a, b),
    "clip": lambda x, low, high: np.where(np.where(x < low, low, x) > high, high, np.where(x < low, low, x)),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "snap": lambda x, tolerance: np.where(abs(x - np.rint(x)) <= tolerance, np.rint(x), x),
}
# Their tails are held to the error that rounding the argument of their exponential alone would cause.
DECAYING = ("gelu", "gelu_tanh")
# The tests of quantised models hold these to the bits of their definitions.
OF_BYTES = ("quantize", "dequantize", "lookup")
OF_FLOATS = [name for name in FUNCTIONS if FUNCTIONS[name].domain in (Domain.FLOATS, Domain.NUMBERS, Domain.ALL)]


def check(name, arrays, *numbers):
    network = Network(lambda graph, *inputs: [graph.apply(name, *inputs, *numbers)], [None] * len(arrays))
    with np.errstate(all="ignore"):
        exact = EXACT[name](*(array.astype(float) for array in arrays), *numbers).astype(np.float32)
        slack = 1 + np.clip(-arrays[0], 0, 30) ** 2 if name in DECAYING else 1
        (result,) = network.run(arrays)
        result = result.astype(np.float32)
        right = (result == exact) | (np.isnan(result) & np.isnan(exact))
        right |= np.isfinite(exact) & (
            abs(result - exact) <= 1e-6 * slack * abs(exact) + 1e-30 * abs(arrays[0]).clip(1, 1e30)
        )
    assert right.all(), [(*(array[~right][:3] for array in arrays), result[~right][:3], exact[~right][:3])]


@pytest.mark.parametrize("name", [name for name in OF_FLOATS if name not in OF_BYTES])
def test_a_function_is_accurate_and_follows_ieee(name):
    count = FUNCTIONS[name].arguments
    check(name, [WIDE] if count == 1 else [grid.ravel() for grid in np.meshgrid(*[FEW] * count)])


@pytest.mark.parametrize("exponent", [-2, -1, -0.5, 0, 0.5, 2, 3, 4, 1.5])
def test_a_constant_exponent_gives_the_same_power(exponent):
    check("power", [np.float32([0, 1, -1, 0.3, -2.5, 1e5, 1e-5, np.inf, np.nan] * 3)], exponent)
