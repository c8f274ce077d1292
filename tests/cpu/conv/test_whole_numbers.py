"""Sums of whole numbers are exact with Winograd and FFT too."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import faltung
from faltung import ndimage, signal
from faltung.cpu.conv import fft
from faltung.cpu.conv.winograd import tiling
from faltung.ops import calls
from support import definition

# The peaks of samples and weights. They reach rounding, digits of one side and of both, and direct summation.
PEAKS = [(1, 1), (255, 3), (60_000, 1), (1, 60_000), (300, 200)]


def whole(shape, peak, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-peak, peak + 1, shape).astype(dtype)


def assert_exact(function, first, second, *others, algorithm, **options):
    reference = getattr(definition, function)
    assert reference(abs(first), abs(second), *others, **options).max() < 2 ** (np.finfo(first.dtype).nmant + 1)
    result = getattr(faltung, function)(first, second, *others, algorithm=algorithm, **options)
    np.testing.assert_array_equal(result, reference(first, second, *others, **options))


@pytest.mark.parametrize("peaks", PEAKS)
def test_winograd_is_exact_in_all_three_passes(peaks):
    x, gradient = (whole((1, 32, 20, 20), peak, seed=seed) for seed, peak in enumerate(peaks))
    weight, options = whole((32, 32, 3, 3), peaks[1]), {"padding": 1, "algorithm": "winograd"}
    assert_exact("conv", x, weight, **options)
    assert_exact("conv_grad_input", x, weight, x.shape, **options)
    assert_exact("conv_grad_weight", gradient, x, weight.shape, **options)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
@pytest.mark.parametrize("peaks", PEAKS)
def test_the_phases_of_a_transposed_layer_are_exact(algorithm, peaks):
    x, weight = whole((2, 6, 900), peaks[0]), whole((6, 3, 40), peaks[1])
    assert_exact("conv_transpose", x, weight, stride=3, algorithm=algorithm)


@pytest.mark.parametrize("dtype,shift", [(np.float32, 0), (np.float64, 29)])
@pytest.mark.parametrize("peaks", PEAKS)
def test_fft_is_exact_up_to_the_last_bit_of_the_type(dtype, shift, peaks):
    x, weight = whole((1, 1, 3000), peaks[0] << shift, dtype), whole((1, 1, 257), peaks[1], dtype)
    assert_exact("conv", x, weight, padding=200, algorithm="fft")
    assert_exact("conv", abs(x), abs(weight), padding=200, algorithm="fft")


@pytest.fixture
def new_plans():
    calls.forget()
    yield
    calls.forget()


@pytest.mark.usefixtures("new_plans")
def test_large_whole_numbers_are_exact_in_short_tasks(monkeypatch):
    monkeypatch.setattr(fft, "_TERMS_PER_TASK", 1 << 14)
    assert_exact("conv", whole((1, 1, 3001), 60_000), whole((1, 1, 259), 1), padding=200, algorithm="fft")


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_a_prepared_layer_adds_its_bias_to_the_exact_sum(algorithm):
    x, weight, bias = whole((1, 32, 20, 20), 1), whole((32, 32, 3, 3), 1), np.linspace(-1, 1, 32, dtype=np.float32)
    result = faltung.Conv(weight, bias, padding=1, algorithm=algorithm)(x)
    np.testing.assert_array_equal(result, definition.conv(x, weight, bias, padding=1).astype(np.float32))


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("place", [0, 5000, -1])
def test_one_fraction_anywhere_is_not_rounded_away(algorithm, side, place):
    operands = whole((1, 32, 20, 20), 1), whole((32, 32, 3, 3), 1)
    operands[side].flat[place] = 0.25
    result = faltung.conv(*operands, padding=1, algorithm=algorithm)
    np.testing.assert_allclose(result, definition.conv(*operands, padding=1), atol=1e-3)


@pytest.mark.parametrize("peak", [1, 60_000])
@pytest.mark.parametrize("hole", [np.nan, np.inf, 1e20])
def test_fft_counts_exactly_beside_a_hole(peak, hole):
    x, weight = abs(whole((1, 1, 3000), peak)), np.ones((1, 1, 257), np.float32)
    x[..., 1500] = hole
    result = faltung.conv(x, weight, padding=200, algorithm="fft")
    np.testing.assert_array_equal(result, definition.conv(x, weight, padding=200).astype(np.float32))


@pytest.mark.usefixtures("new_plans")
def test_winograd_stays_well_within_the_error_bound_by_which_it_rounds(monkeypatch):
    """Equal channels make the errors of a sum lean one way. A scale of 2**-20 keeps the results from being rounded."""
    bounds, bound = [], tiling.Nest.worst_error.fget
    monkeypatch.setattr(tiling.Nest, "worst_error", property(lambda nest: bounds.append(bound(nest)) or bounds[-1]))
    for seed in range(20):
        x = np.tile(np.sign(whole((1, 1, 20, 20), 9, seed=seed)), (1, 32, 1, 1)) * np.float32((77 + seed) * 2**-20)
        weight = np.tile(np.sign(whole((32, 1, 3, 3), 9, seed=seed)), (1, 32, 1, 1))
        error = faltung.conv(x, weight, padding=1, algorithm="winograd") - definition.conv(x, weight, padding=1)
        assert abs(error).max() <= bounds[0] * x.max() / 3


@pytest.mark.parametrize("peak", [1, 20_000])
def test_filters_count_exactly(peak):
    image, disc = abs(whole((70, 90), peak)), (np.hypot(*np.ogrid[-15:16, -15:16]) <= 15).astype(np.float32)
    exact = scipy.signal.convolve2d(image.astype(np.float64), disc, "same")
    np.testing.assert_array_equal(signal.convolve2d(image, disc, "same"), exact)
    np.testing.assert_array_equal(signal.fftconvolve(image, disc, "same"), exact)
    np.testing.assert_array_equal(ndimage.convolve(image, disc), scipy.ndimage.convolve(image, disc))
