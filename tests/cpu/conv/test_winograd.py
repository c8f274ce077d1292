"""What is particular to `winograd`. Its results are checked with the other algorithms' in test_convolutions.py."""

from fractions import Fraction

import numpy as np
import pytest

import faltung
from faltung.cpu.micro.cook_toom import MAX_PRODUCTS, CookToom
from support.cases import Case

rng = np.random.default_rng(0)


@pytest.mark.parametrize("products", range(3, MAX_PRODUCTS + 1))
def test_the_matrices_give_the_correlation_exactly(products):
    for taps in range(2, products):
        samples, weights, collect = (np.array(m, object) for m in CookToom(products - taps + 1, taps).matrices())
        x, w = (np.array([Fraction(int(n)) for n in rng.integers(-99, 99, size)]) for size in (products, taps))
        expected = [x[start : start + taps] @ w for start in range(products - taps + 1)]
        assert list(collect @ ((weights @ w) * (samples @ x))) == expected


@pytest.mark.parametrize("products", range(3, MAX_PRODUCTS + 1))
def test_the_stated_magnification_is_that_of_the_matrices(products):
    for taps in range(2, products):
        scheme = CookToom(products - taps + 1, taps)
        samples, weights, collect = (np.array(matrix, float) for matrix in scheme.matrices())
        terms = collect * np.linalg.norm(samples, axis=1) * np.linalg.norm(weights, axis=1)
        assert 0.85 <= np.linalg.norm(terms) / np.sqrt(scheme.results * taps) / scheme.magnification <= 1.02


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
