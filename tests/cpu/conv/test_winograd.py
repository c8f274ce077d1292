"""What is particular to `winograd`. Its results are checked with the other algorithms' in test_convolutions.py."""

from fractions import Fraction

import numpy as np
import pytest

import faltung
from faltung.cpu.micro.cook_toom import MAX_PRODUCTS, CookToom
from support.accuracy import assert_close
from support.cases import Case

rng = np.random.default_rng(0)


@pytest.mark.parametrize("products", range(3, MAX_PRODUCTS + 1))
def test_the_matrices_give_the_correlation_exactly(products):
    for taps in range(2, products):
        samples, weights, collect = (np.array(m, object) for m in CookToom(products - taps + 1, taps).matrices()[:3])
        x, w = (np.array([Fraction(int(n)) for n in rng.integers(-99, 99, size)]) for size in (products, taps))
        expected = [x[start : start + taps] @ w for start in range(products - taps + 1)]
        assert list(collect @ ((weights @ w) * (samples @ x))) == expected


@pytest.mark.parametrize("products", range(3, MAX_PRODUCTS + 1))
def test_the_stated_magnification_is_that_of_the_matrices(products):
    for taps in range(2, products):
        schedule = CookToom(products - taps + 1, taps)
        samples, weights, collect = (np.array(matrix, float) for matrix in schedule.matrices()[:3])
        terms = collect * np.linalg.norm(samples, axis=1) * np.linalg.norm(weights, axis=1)
        assert 0.85 <= np.linalg.norm(terms) / np.sqrt(schedule.results * taps) / schedule.magnification <= 1.02


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("inputs,outputs,groups", [(16, 88, 1), (16, 40, 1), (16, 16, 16)])
def test_a_short_last_panel_reads_no_bias_beyond_its_own(inputs, outputs, groups, seed):
    options = {"padding": 1, "groups": groups}
    case = Case("conv", (1, inputs, 12, 12), (outputs, inputs // groups, 3, 3), options, bias="vector", seed=seed)
    case.check("winograd")


def test_a_layer_keeps_apart_the_packings_for_axes_in_another_order():
    weight, options = rng.standard_normal((16, 16, 5, 2, 1), np.float32), {"stride": (1, 2, 2)}
    layer = faltung.ConvTranspose(weight, algorithm="winograd", **options)
    for sizes in [(24, 8, 8), (24, 32, 2)]:
        x = rng.standard_normal((1, 16, *sizes), np.float32)
        expected = faltung.conv_transpose(x, weight, dtype=np.float64, algorithm="direct", **options)
        np.testing.assert_allclose(layer(x), expected, atol=1e-3)


def test_a_kernel_that_only_shifts_ignores_the_other_samples():
    x, weight = np.zeros((1, 32, 28, 28), np.float32), np.zeros((32, 32, 3, 3), np.float32)
    x[..., -1], weight[..., 0, 0] = rng.standard_normal((32, 28)), 0.3
    assert not faltung.conv(x, weight, algorithm="winograd").any()


@pytest.mark.parametrize("function", ["conv", "conv_transpose"])
@pytest.mark.parametrize("taps,stride", [(3, 2), (5, 2), (7, 3), (13, 1)])
def test_only_the_products_of_padded_taps_are_skipped(function, taps, stride):
    assert Case(function, (1, 32, 300), (32, 32, taps), {"stride": stride}).check("winograd")


GEOMETRIES = {
    "3x3": Case("conv", (2, 19, 21, 22), (24, 19, 3, 3), {"padding": 1}),
    "stem": Case("conv", (1, 3, 40, 41), (24, 3, 7, 7), {"stride": 2, "padding": 3}),
    "dilated-groups": Case("conv", (1, 32, 300), (48, 16, 7), {"dilation": 3, "groups": 2}),
    "phases": Case("conv_transpose", (1, 16, 20, 21), (16, 24, 5, 2), {"stride": (2, 3), "padding": (1, 0)}),
}


def winograd(case, x, weight, bias=None):
    return getattr(faltung, case.function)(x, weight, bias, algorithm="winograd", **case.options)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_a_window_of_zeros_gives_exactly_the_bias(name):
    case, rng = GEOMETRIES[name], np.random.default_rng(0)
    x, weight = case.values[:2]
    x = x * (rng.random(x.shape[2:]) < 1 / weight[0, 0].size)
    bias = rng.standard_normal(case.y[1], np.float32)
    result, blank = winograd(case, x, weight, bias), case.sums(abs(x), abs(weight), None, None) == 0
    assert 0.1 < blank.mean() < 0.95
    assert (result.swapaxes(1, -1) == bias)[blank.swapaxes(1, -1)].all()
    assert_close(result, case.sums(x, weight, bias, None))


@pytest.mark.parametrize("outlier", [-9999, 1e20, 3e38, np.nan])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_an_outlier_is_judged_by_what_it_contributes(name, outlier):
    """The weights undo each channel's unit, so -9999 is no larger than the samples of the other channels."""
    case = GEOMETRIES[name]
    x, weight = (value.copy() for value in case.values[:2])
    x[:, 1:] *= 1e4
    (weight[1:] if case.transposed else weight[:, 1:])[...] /= 1e4
    marks = np.zeros_like(x)
    marks[0, 0].flat[[37, 200]] = 1
    spared = case.sums(marks, np.ones_like(weight), None, None) == 0
    result = winograd(case, np.where(marks, np.float32(outlier), x), weight)
    for group in np.split(np.arange(case.y[1]), case.options.get("groups", 1)):
        assert_close(result[:, group][spared[:, group]], case.sums(x, weight, None, None)[:, group][spared[:, group]])


def test_a_loud_sample_under_a_tap_that_ignores_its_channel_drowns_nothing():
    case = GEOMETRIES["3x3"]
    x, weight = (value.copy() for value in case.values[:2])
    x[:, 0, :, -1], weight[:, 0, :, 1:] = 1e6, 0
    assert_close(winograd(case, x, weight), case.sums(x, weight, None, None))


@pytest.mark.parametrize("kind", ["relu", "sparse", "holes", "loud", "uneven", "dead"])
def test_real_activations_keep_the_transforms(kind):
    """Direct summation of sixteenths is exact, and that of the transforms seldom is."""
    rng = np.random.default_rng(0)
    x = np.maximum(rng.integers(-40, 40, (1, 64, 24, 24)), 0).astype(np.float32)
    weight = rng.integers(-9, 10, (32, 64, 3, 3)).astype(np.float32) / 16
    if kind in ("sparse", "holes"):
        x *= rng.random(x.shape) < 0.05 if kind == "sparse" else rng.random(x.shape[2:]) < 0.6
    elif kind == "loud":
        x[:, 0] *= 1000
    elif kind == "uneven":
        units = 2.0 ** rng.integers(-12, 12, (64, 1, 1))
        x, weight = (x * units).astype(np.float32), (weight / units).astype(np.float32)
    elif kind == "dead":
        x[:, :32], weight[:, :32], weight[:, 40] = 0, weight[:, :32] * 1e-30, 0
    result = faltung.conv(x, weight, padding=1, algorithm="winograd")
    assert (result * 16 % 1 != 0).any(axis=1).mean() > 0.97


@pytest.mark.parametrize("with_residual", [False, True])
def test_outputs_that_get_the_defining_sum_pass_the_epilogue_once(with_residual):
    x, weight = rng.standard_normal((1, 20, 20, 32), np.float32), rng.standard_normal((32, 32, 3, 3), np.float32)
    x[0, 9, 9, 0] = 1e6
    options = {"layout": "NHWC", "activation": ("leaky_relu", 0.5), "residual": x[:, 2:, 2:].clip(-1, 1)}
    options["residual"] = options["residual"] if with_residual else None
    result, exact = (faltung.conv(x, weight, algorithm=name, **options) for name in ("winograd", "generic"))
    np.testing.assert_allclose(result, exact, rtol=1e-4, atol=2e-2)
