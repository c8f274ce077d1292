"""Half-precision types, through a convolution that multiplies by one."""

import numpy as np
import pytest

import faltung
from faltung.core.chain import ACTIVATIONS
from faltung.core.dtypes import BFLOAT16, FLOAT16
from support.cases import Case

pytestmark = [pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str), pytest.mark.filterwarnings("ignore")]
ALGORITHMS = pytest.mark.parametrize("algorithm", ["generic", "exact"])


def converted(x, dtype, algorithm):
    return faltung.conv(x[None], np.ones((1, 1, 1), x.dtype), dtype=dtype, algorithm=algorithm)[0]


def neighbours(dtype):
    """All finite values from zero on, and the one above each."""
    values = np.arange(np.array(np.inf, dtype).view(np.uint16), dtype=np.uint16).view(dtype).astype(float)
    return values[:-1], values[1:]


@ALGORITHMS
def test_every_half_value_widens_exactly(dtype, algorithm):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    np.testing.assert_array_equal(converted(x, np.float32, algorithm), x.astype(np.float32))


@ALGORITHMS
def test_float32_rounds_to_nearest_with_ties_to_even(dtype, algorithm):
    ties = (sum(neighbours(dtype)) / 2).astype(np.float32)
    special = np.array([np.nan, np.inf, 65519.99, 65520, 3.4e38, 1e-45], np.float32)
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), special])
    x = np.concatenate([x, -x])
    np.testing.assert_array_equal(converted(x, dtype, algorithm).astype(float), x.astype(dtype).astype(float))


@ALGORITHMS
def test_float64_rounds_once(dtype, algorithm):
    """Going by way of float32 would land on the tie, and then round half of these the wrong way."""
    low, high = neighbours(dtype)
    ties = (low + high) / 2
    result = converted(np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, np.inf)]), dtype, algorithm)
    np.testing.assert_array_equal(result.astype(float), np.concatenate([low, high]))


def test_sums_and_addends_are_not_rounded_on_the_way(dtype):
    x, w = np.ones((1, 4097, 9), dtype), np.ones((1, 4097, 1), dtype)
    assert (faltung.conv(x, w, np.array([-4096], dtype)) == 1).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_between_float64_and_a_half_type_needs_no_library_call(dtype, activation):
    assert Case("conv", (1, 2, 9), (3, 2, 2), types=(dtype.name,) * 2, activation=activation).check("generic")
