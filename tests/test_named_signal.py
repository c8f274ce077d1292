"""The functions of `signal` beside `convolve` and `correlate`, against SciPy's."""

import dask.array as da
import numpy as np
import pytest
import scipy.signal

from faltung import signal


def assert_like_scipy(name, *arguments, **options):
    result, expected = (getattr(module, name)(*arguments, **options) for module in (signal, scipy.signal))
    rounding = 2e-5 if expected.real.dtype == np.float32 else 1e-11
    np.testing.assert_allclose(result, expected, rtol=0, atol=rounding * abs(expected).max(), strict=True)


def values(shape, dtype, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 40).astype(dtype)


@pytest.mark.parametrize("name", ["fftconvolve", "oaconvolve"])
@pytest.mark.parametrize(("mode", "dtype"), [("full", "float32"), ("same", "int8"), ("valid", "complex128")])
def test_transforms_give_floats_and_broadcast(name, mode, dtype):
    assert_like_scipy(name, values(900, dtype), values(70, dtype, 1), mode)
    assert_like_scipy(name, values((3, 300), dtype), values((3, 20), dtype, 1), mode, axes=1)


@pytest.mark.parametrize("name", ["convolve2d", "correlate2d"])
@pytest.mark.parametrize(
    ("mode", "boundary"), [("full", "symm"), ("same", "wrap"), ("same", "fill"), ("valid", "fill")]
)
def test_planes(name, mode, boundary):
    assert_like_scipy(name, values((20, 31), "float64"), values((4, 5), "float64", 1), mode, boundary, 3)


@pytest.mark.parametrize(
    ("up", "down", "mode"), [(1, 1, "constant"), (3, 2, "reflect"), (1, 7, "wrap"), (5, 1, "line"), (4, 6, "smooth")]
)
def test_upfirdn(up, down, mode):
    assert_like_scipy("upfirdn", values(23, "float64", 1), values((200, 3), "float64"), up, down, 0, mode)


@pytest.mark.parametrize(
    ("up", "down", "dtype", "padtype"),
    [(160, 441, "float32", "constant"), (1, 3, "float64", "mean"), (2, 1, "int16", "edge"), (3, 3, "float32", "line")],
)
def test_resample_poly(up, down, dtype, padtype):
    assert_like_scipy("resample_poly", values((2, 3000), dtype), up, down, axis=1, padtype=padtype)


def test_resampling_stays_lazy():
    x = values((4, 500), "float64")
    lazy = signal.resample_poly(da.from_array(x, (2, 100)), 2, 3, axis=1)
    np.testing.assert_allclose(lazy.compute(), scipy.signal.resample_poly(x, 2, 3, axis=1), atol=1e-10)


@pytest.mark.parametrize("bits", [15, 24, 62])
def test_long_integer_correlations_are_exact(bits):
    rng = np.random.default_rng(bits)
    x, weights = (rng.integers(-(2**bits), 2**bits, size) for size in (12_000, 7000))
    np.testing.assert_array_equal(signal.correlate(x, weights), np.correlate(x, weights, "full"))


@pytest.mark.parametrize("scale", [1, 1e15])
def test_a_wide_range_keeps_its_faint_part(scale):
    x, weights = values(30_000, "float32") * scale, values(500, "float32", 1)
    x[15_000:] *= 1e-4
    result, expected = signal.convolve(x, weights), np.convolve(x.astype(float), weights.astype(float))
    for part in slice(15_000), slice(15_500, None):
        assert np.linalg.norm(result[part] - expected[part]) < 1e-5 * np.linalg.norm(expected[part])


def test_numbers_may_be_arrays_without_axes():
    x, (two, three) = np.arange(40.0), map(np.array, (2, 3))
    expected = scipy.signal.resample_poly(x, 3, 2, window=("kaiser", 3))
    np.testing.assert_allclose(
        signal.resample_poly(x, three, two, np.array(0), ("kaiser", three)), expected, atol=1e-12
    )
    np.testing.assert_array_equal(signal.upfirdn([1, 1], x, three, two), scipy.signal.upfirdn([1, 1], x, 3, 2))
    np.testing.assert_allclose(signal.savgol_filter(x, three, two), x, atol=1e-12)


def test_scipys_submodules_can_be_imported_from():
    from faltung.signal.windows import hann

    assert hann is scipy.signal.windows.hann
