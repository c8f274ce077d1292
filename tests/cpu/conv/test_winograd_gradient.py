"""The weight gradient by transforms, on data that would spoil it."""

import numpy as np
import pytest

import faltung
from support.accuracy import assert_close
from support.cases import Case

GEOMETRIES = {
    "3x3": Case("conv_grad_weight", (3, 19, 41, 42), (24, 19, 3, 3), {"padding": 1}),
    "strided": Case("conv_grad_weight", (1, 16, 3000), (24, 16, 7), {"stride": 2, "padding": 3}),
    "dilated-groups": Case("conv_grad_weight", (2, 32, 4000), (48, 16, 11), {"dilation": 3, "groups": 2}),
}


@pytest.fixture(params=GEOMETRIES)
def case(request):
    return GEOMETRIES[request.param]


def operands(case):
    return [value.copy() for value in case.values[:2]]


def gradient_of(case, gradient, x):
    return faltung.conv_grad_weight(gradient, x, case.w, algorithm="winograd", **case.options)


def sums(case, gradient, x):
    return case.sums(gradient.astype(float), x.astype(float), None, None)


@pytest.mark.parametrize("sparse", ["one-channel", "all"])
def test_a_weight_whose_terms_are_all_zero_gets_exactly_zero(case, sparse):
    gradient, x = operands(case)
    rng = np.random.default_rng(0)
    x[:, : 1 if sparse == "one-channel" else None] *= rng.random(x.shape[2:]) < 8 / x[0, 0].size
    gradient *= rng.random(gradient.shape) < 0.1 / len(x)
    result, magnitudes = gradient_of(case, gradient, x), sums(case, abs(gradient), abs(x))
    assert (magnitudes == 0).any()
    assert not result[magnitudes == 0].any()
    assert np.linalg.norm(result - sums(case, gradient, x)) <= 1e-5 * np.linalg.norm(magnitudes)


@pytest.mark.parametrize("outlier", [1e20, 3e38, np.inf, np.nan])
def test_an_outlier_reaches_only_the_taps_that_meet_it(case, outlier):
    gradient, x = operands(case)
    marks = np.zeros_like(x)
    marks[0, 2].flat[0] = 1
    spared = sums(case, np.ones_like(gradient), marks) == 0
    result = gradient_of(case, gradient, np.where(marks, np.float32(outlier), x))
    assert_close(result[spared], sums(case, gradient, x)[spared])
    with np.errstate(over="ignore"):
        met = (sums(case, gradient, marks)[~spared] * outlier).astype(np.float32)
    np.testing.assert_allclose(result[~spared], met, rtol=1e-3)


@pytest.mark.parametrize("no_data", [-300, -9999, -1e6])
@pytest.mark.parametrize("channels", [1, None])
def test_no_data_values_under_a_masked_loss_spoil_nothing(case, channels, no_data):
    gradient, x = map(abs, operands(case))
    holes = np.broadcast_to(np.arange(x.shape[-1]) % 37 == 20, x.shape[2:])
    x[:, :channels, holes] = no_data
    marks = np.broadcast_to(holes, x.shape).astype(np.float32)
    gradient *= faltung.conv(marks, np.ones(case.w, np.float32), algorithm="exact", **case.options) == 0
    assert_close(gradient_of(case, gradient, x), sums(case, gradient, x))


@pytest.mark.parametrize("scales", [(1e-25, 1), (1e20, 1e-41), (1e18, 1e18), (1e-36, 1e36)])
def test_the_ends_of_the_range_are_as_accurate_as_its_middle(case, scales):
    gradient, x = (value * np.float32(scale) for value, scale in zip(operands(case), scales, strict=True))
    exact = sums(case, gradient, x)
    assert np.linalg.norm(gradient_of(case, gradient, x) - exact) <= 1e-5 * np.linalg.norm(exact)


def test_constant_data_keeps_the_bound(case):
    gradient, x = (np.full_like(value, 0.7) for value in operands(case))
    assert_close(gradient_of(case, gradient, x), sums(case, gradient, x))


@pytest.mark.parametrize("kind", ["relu", "sparse", "uneven", "dead", "heavy-tailed"])
def test_real_activations_and_gradients_keep_the_transforms(kind):
    """Direct summation of sixteenths is exact, and that of the transforms seldom is."""
    case, rng = GEOMETRIES["3x3"], np.random.default_rng(0)
    x, gradient = np.maximum(rng.integers(-40, 40, case.x), 0), rng.integers(-9, 10, case.y)
    if kind == "sparse":
        x, gradient = (each * (rng.random(each.shape) < 0.2) for each in (x, gradient))
    elif kind == "uneven":
        x = x << rng.integers(0, 20, (case.x[1], 1, 1))
    elif kind == "dead":
        x[:, 0] = gradient[:, 0] = 0
    elif kind == "heavy-tailed":
        gradient = rng.standard_t(2, case.y).round()
    gradient, x = gradient.astype(np.float32) / 16, x.astype(np.float32)
    assert (gradient_of(case, gradient, x) != sums(case, gradient, x))[1:, 1:].mean() > 0.6
