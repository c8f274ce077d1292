"""The ways that `signal` takes for small arrays, new kernel lengths, large kernels and paired axes."""

from functools import partial

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from faltung import ndimage, signal
from faltung.filters import large_kernels, passes
from faltung.filters.layout import FilterSpec
from faltung.ops import calls
from support.guarded import Guarded


def noise(*shape, dtype=np.float64):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def assert_close(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    bound = 1e-12 if np.finfo(result.dtype).bits == 64 else 1e-5
    assert np.linalg.norm(result - expected) <= bound * np.linalg.norm(expected)


@pytest.fixture
def plans(monkeypatch):
    """The problems that are planned during a test."""
    planned, plan = [], calls._plan
    calls.forget()
    monkeypatch.setattr(calls, "_plan", lambda request, *rest: planned.append(request.problem) or plan(request, *rest))
    return planned


@pytest.mark.parametrize("at_end", [False, True])
def test_small_arrays_need_no_plan_and_stay_within_bounds(plans, at_end):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rank, mode = rng.integers(1, 4), rng.choice(["reflect", "constant"])
        x, w = noise(*rng.integers(2, 20, rank)), noise(*rng.integers(1, 5, rank))
        source, target = Guarded(x, at_end=at_end), Guarded(x, at_end=at_end, writable=True)
        ndimage.convolve(source.array, w, target.array, mode, 2)
        assert_close(target.array, scipy.ndimage.convolve(x, w, None, mode, 2))
        assert_close(signal.convolve(source.array.T, w.T), scipy.signal.convolve(x.T, w.T))
    assert not plans


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16"])
def test_a_new_sigma_on_a_small_integer_image_needs_no_plan(plans, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (23, 70), dtype, endpoint=True)
    for sigma in 0.6, 1.3, 4, 9:
        result, flat = ndimage.gaussian_filter(x, sigma), np.full_like(x, limits.min or limits.max)
        assert np.abs(result.astype(int) - scipy.ndimage.gaussian_filter(x, sigma)).max() <= 2
        np.testing.assert_array_equal(ndimage.gaussian_filter(flat, sigma), flat, strict=True)
    assert not plans


def test_bytes_are_smoothed_alike_with_and_without_a_plan(monkeypatch):
    x = np.random.default_rng(0).integers(0, 256, (23, 70), np.uint8)
    filters = [
        partial(ndimage.gaussian_filter, x, 2),
        partial(ndimage.gaussian_filter1d, x, 2, 0, 0, None, "constant", 99),
    ]
    unplanned = [each() for each in filters]
    monkeypatch.setattr(passes, "is_small", lambda *_: False)
    np.testing.assert_array_equal(unplanned, [each() for each in filters])


@pytest.mark.parametrize("name", ["uniform_filter", "maximum_filter", "minimum_filter"])
def test_short_boxes_on_small_floats_need_no_plan_and_agree_with_one(plans, monkeypatch, name):
    x = np.rint(noise(9, 40, dtype=np.float32) * 100)
    x[2, 3], x[6, 30] = np.nan, np.inf
    function, source = getattr(ndimage, name), Guarded(x, at_end=True).array
    filters = [partial(function, source, (3, 4), origin=1), partial(function, source, (1, 20), mode="constant", cval=7)]
    unplanned = [each() for each in filters]
    assert not plans
    monkeypatch.setattr(passes, "is_small", lambda *_: False)
    np.testing.assert_allclose(unplanned, [each() for each in filters], atol=1e-4)


def test_resampling_a_short_signal_needs_no_plan(plans):
    rng = np.random.default_rng(0)
    for _ in range(60):
        (up, down), x, h = rng.integers(1, 7, 2).tolist(), noise(rng.integers(1, 50)), noise(rng.integers(1, 12))
        assert_close(signal.upfirdn(h, x, up, down), scipy.signal.upfirdn(h, x, up, down))
        assert_close(signal.resample_poly(x, up, down), scipy.signal.resample_poly(x, up, down))
    assert not plans


def test_an_infinite_weight_meets_no_inserted_zero():
    np.testing.assert_array_equal(signal.upfirdn([np.inf, 1], [1.0, 2], 2), [np.inf, 1, np.inf, 2])


def test_a_small_array_whose_strides_split_elements():
    x = np.zeros(30, [("flag", "u1"), ("value", "f8")])["value"]
    x[:] = noise(30)
    assert_close(signal.convolve(x, x[:4]), np.convolve(x, x[:4]))


def test_kernels_of_near_lengths_share_a_plan(plans):
    x = noise(60_000)
    for taps in range(49, 57):
        assert_close(signal.convolve(x, noise(taps)), np.convolve(x, noise(taps)))
    assert len(plans) == 1


@pytest.mark.parametrize("name", ["uniform_filter", "minimum_filter"])
def test_boxes_of_all_long_sizes_take_a_few_plans(plans, name):
    x = noise(70, 150)
    for size in range(7, 170, 3):
        assert_close(getattr(ndimage, name)(x, size, origin=1), getattr(scipy.ndimage, name)(x, size, origin=1))
    assert len(plans) <= 5


def test_a_lengthened_kernel_keeps_nan_to_its_own_windows():
    x, w = noise(60_000), noise(50)
    for place in 0, 777, -1:
        holed = x.copy()
        holed[place] = np.nan
        np.testing.assert_allclose(signal.convolve(holed, w), np.convolve(holed, w), atol=1e-12)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        ((500, 200), (500, 5), 1),
        ((3000, 3), (4000, 3), 0),
        ((2, 30, 3), (2, 4, 3), 1),
        ((1, 90), (4, 5), 1),
        ((2, 5, 30), (2, 1, 4), 2),
    ],
)
def test_paired_axes_are_one_convolution(plans, a, b, axes, mode):
    a, b = noise(*a), noise(*b)
    assert_close(signal.fftconvolve(a, b, mode, axes), scipy.signal.fftconvolve(a, b, mode, axes))
    assert len(plans) <= 1


def test_an_outer_product_keeps_dark_regions_dark_and_whole_numbers_whole(plans):
    x, line = np.zeros((150, 160), np.float32), np.float32([1, 2, 3, 5, 8, 13, 8, 5, 3, 2, 1])
    x[60:70, 20:90] = 255
    kernel = np.outer(line, 3 * line)
    np.testing.assert_array_equal(signal.convolve(x, kernel), scipy.signal.convolve2d(x, kernel))
    assert [len(problem.terms[0]) for problem in plans] == [2]


class TestLargeKernels:
    @pytest.fixture(autouse=True)
    def _always_quickest(self, monkeypatch):
        monkeypatch.setattr(large_kernels, "_overlap_save_samples", lambda *_: np.inf)

    @pytest.mark.parametrize("mode", ["full", "same", "valid"])
    @pytest.mark.parametrize(
        ("a", "b"), [((40_000,), (17_000,)), ((140, 150), (130, 131)), ((30, 29, 31), (26, 27, 25))]
    )
    def test_any_rank_and_mode(self, plans, a, b, mode):
        a, b = noise(*a), noise(*b)
        assert_close(signal.correlate(a, b, mode), scipy.signal.correlate(a, b, mode, "fft"))
        assert {type(problem).__name__ for problem in plans} == {"PartitionedProblem"}

    @pytest.mark.parametrize("dtype", ["float32", "int32", "uint8"])
    def test_whole_numbers_are_exact(self, dtype):
        mask = (noise(130, 131) > 0).astype(dtype)
        exact = np.rint(scipy.signal.correlate(mask * 1.0, mask.astype(float), method="fft")).astype(int)
        np.testing.assert_array_equal(signal.correlate(mask, mask), exact.astype(dtype), strict=True)

    def test_wide_whole_numbers_are_split_into_digits(self):
        x = np.random.default_rng(0).integers(-(2**18), 2**18, 17_000)
        np.testing.assert_array_equal(signal.correlate(x * 1.0, x * 1.0)[::1000], np.correlate(x, x, "full")[::1000])

    def test_a_window_of_zeros_gives_zero(self):
        x = np.pad(noise(30, 31), 50)
        support = np.pad(np.ones((59, 61), bool), 100)
        np.testing.assert_array_equal(signal.correlate(x, x) != 0, support)

    @pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
    def test_outliers_are_left_to_the_guarded_transform(self, value):
        x = noise(130, 131)
        x[5, 5] = value
        assert not large_kernels.correlate_large(np.empty((259, 261)), x, x, FilterSpec(((129, 129), (130, 130))))

    def test_a_part_that_the_loud_samples_miss_is_left_to_it_too(self):
        x = np.logspace(0, -30, 20_000) * noise(20_000)
        assert not large_kernels.correlate_large(np.empty(1), x, x[::-1], FilterSpec(((0, 0),)))
