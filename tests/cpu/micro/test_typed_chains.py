"""Chains of integers, bool and 16-bit floats give the very bits of their meaning in NumPy."""

import itertools

import numpy as np
import pytest

from faltung import cpu
from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import BFLOAT16, BY_NAME, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8, is_float
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.functions import FUNCTIONS
from faltung.core.reference import evaluate_chain
from faltung.core.tensor import TensorDesc

INTEGERS = [
    0,
    1,
    -1,
    2,
    -2,
    3,
    7,
    -7,
    8,
    31,
    63,
    64,
    127,
    -128,
    255,
    2**24 + 1,
    2**31 - 1,
    -(2**31),
    2**53 + 1,
    -(2**63),
]
FLOATS = [0, -0.0, 0.3, -1.7, 2.5, 300, -300, 65519, 65520, 3e9, -3e9, 1e19, 1e30, 1e-8, np.inf, -np.inf, np.nan]
# These are one instruction or none, so only the slow tests try them.
PLAIN = {"add", "subtract", "multiply", "negate", "identity", "floor", "ceil", "trunc", "round", "select", "isnan"}


def samples(dtype):
    with np.errstate(all="ignore"):
        return np.array(FLOATS if is_float(dtype) else INTEGERS).astype(dtype)


def check(chain, *inputs):
    expected = evaluate_chain(chain, inputs)
    result = np.empty_like(expected)
    *descriptions, target = (TensorDesc.dense(each.shape, each.dtype) for each in (*inputs, result))
    plan, _ = cpu.plan(ElementwiseProblem(chain, tuple(descriptions), target), "auto", "cpu", None, ())
    plan.sized().run((*inputs, result), None)
    wide = np.float64 if is_float(result.dtype) else result.dtype
    np.testing.assert_array_equal(result.astype(wide), expected.astype(wide))
    return result


def check_function(name, dtype):
    count = FUNCTIONS[name].arguments
    inputs = [grid.ravel() for grid in np.meshgrid(*[samples(dtype)] * count)]
    check(Chain(count, (Step(name, tuple(map(Ref, range(count))), dtype),)), *inputs)


def cases(*dtypes):
    return [
        (name, dtype) for name, dtype in itertools.product(FUNCTIONS, dtypes) if FUNCTIONS[name].domain.holds(dtype)
    ]


@pytest.mark.parametrize("name,dtype", [case for case in cases(INT64) if case[0] not in PLAIN])
def test_a_function_of_integers_is_exact_and_never_traps(name, dtype):
    check_function(name, dtype)


@pytest.mark.parametrize("dtype", [INT8, UINT8, INT32, np.dtype(np.uint32), np.dtype(np.uint64)])
@pytest.mark.parametrize("name", ["floor_divide", "shift_right"])
def test_division_is_exact_in_each_width(name, dtype):
    check_function(name, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name,dtype", cases(*(dtype for dtype in BY_NAME.values() if not is_float(dtype))))
def test_every_function_in_every_integer_type(name, dtype):
    check_function(name, dtype)


def check_cast(source, target):
    check(Chain(1, (Step("identity", (Ref(0),), target),)), samples(source))


@pytest.mark.parametrize("dtype", BY_NAME.values())
def test_a_cast_from_and_to_float32(dtype):
    check_cast(FLOAT32, dtype)
    check_cast(dtype, FLOAT32)


@pytest.mark.slow
@pytest.mark.parametrize("source,target", list(itertools.permutations(BY_NAME.values(), 2)))
def test_a_cast_between_any_types(source, target):
    check_cast(source, target)


@pytest.mark.parametrize("dtype,step", [(FLOAT16, 2.0**-10), (BFLOAT16, 2.0**-7)])
def test_a_16_bit_float_is_rounded_after_each_step(dtype, step):
    chain = Chain(2, (Step("add", (Ref(0), Ref(1)), dtype), Step("subtract", (Ref(2), 1.0))))
    assert check(chain, np.ones(3, dtype), np.array([0.25, 0.75, 1], dtype) * dtype.type(step)).tolist() == [
        0,
        step,
        step,
    ]


def test_large_integers_and_floats_share_a_chain():
    steps = Step("add", (Ref(0), 2**60 + 1), INT64), Step("equal", (Ref(2), 2**60 + 2), INT64)
    chain = Chain(2, (*steps, Step("select", (Ref(3), Ref(1), -1.0))))
    assert check(chain, np.arange(3), np.float32([5, 6, 7])).tolist() == [-1, 6, -1]
