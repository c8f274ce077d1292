import numpy as np
import pytest
import scipy.signal

import faltung
from faltung import signal
from support.accuracy import assert_close

PAIRS = ["f4 f4", "f8 f4", "i2 f4", "i2 i2", "u1 i8", "c8 f4", "f8 c16", "c16 c16", "i8 u8", "u1 u1"]


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(-99 * (dtype.kind == "i"), 100, shape).astype(dtype)
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("seed", range(40))
def test_random_arrays_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    rank, mode = rng.integers(1, 4), ("full", "same", "valid")[seed % 3]
    shapes = rng.integers(1, (60, 12, 6)[rank - 1], (2, rank))
    if mode == "valid":
        shapes = np.sort(shapes, 0)[:: rng.choice([1, -1])]
    a, b = (values(rng, shape, dtype) for shape, dtype in zip(shapes, PAIRS[seed % len(PAIRS)].split(), strict=True))
    name, dtype = rng.choice(["convolve", "correlate"]), np.result_type(a, b)
    result = getattr(signal, name)(a, b, mode, str(rng.choice(["auto", "direct", "fft"])))
    exact = getattr(scipy.signal, name)(a.astype(complex), b.astype(complex), mode, "direct")
    assert result.dtype == dtype
    if dtype.kind in "iu":
        assert_close(result, exact.real.astype(np.int64))
    else:
        assert_close(result.real, exact.real, np.full(exact.shape, abs(exact).max()))
        assert_close(result.imag, exact.imag, np.full(exact.shape, abs(exact).max()))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_either_argument_may_be_the_longer(mode):
    for m, n in [(3, 8), (4, 8), (4, 9), (8, 4), (1, 5), (6, 6)]:
        a, b = np.arange(m) ** 2, np.arange(n) + 3
        np.testing.assert_array_equal(signal.convolve(a, b, mode), scipy.signal.convolve(a, b, mode))
        np.testing.assert_array_equal(signal.correlate(a, b, mode), scipy.signal.correlate(a, b, mode))


def test_long_integer_kernels_are_exact_and_wrap():
    rng = np.random.default_rng(0)
    audio, response = (rng.integers(-(2**15), 2**15, n, np.int16) for n in (20_000, 3000))
    exact = np.convolve(audio.astype(np.int64), response)
    np.testing.assert_array_equal(signal.convolve(audio, response), exact.astype(np.int16))
    np.testing.assert_array_equal(signal.convolve(audio, response.astype(np.int64)), exact)
    np.testing.assert_array_equal(signal.convolve(audio, response.astype(np.int64) << 30), exact << 30)


def test_a_bool_result_is_true_if_any_term_is():
    result = signal.convolve(np.ones(300, bool), np.arange(258) < 256)
    assert result.dtype == bool
    np.testing.assert_array_equal(result, np.arange(557) < 555)


def test_a_nan_stays_in_its_windows_with_the_fft_method():
    x = np.ones(20_000)
    x[5000] = np.nan
    assert np.flatnonzero(np.isnan(signal.convolve(x, np.ones(999), method="fft"))).tolist() == [*range(5000, 5999)]


def test_scalars_multiply_and_an_empty_input_keeps_its_shape():
    assert signal.correlate(2, 3j) == -6j
    assert signal.convolve(np.ones((0, 3)), np.ones((2, 2)), "same").shape == (0, 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1], [[1]]), "same number of axes"),
        (([1], [1], "causal"), "'valid'"),
        (([1], [1], "full", "quick"), "'direct'"),
        ((np.ones((2, 3)), np.ones((3, 2)), "valid"), "cover the other"),
        (([1], []), "needs samples"),
    ],
)
def test_errors_say_what_to_change(arguments, words):
    with pytest.raises(faltung.ShapeError, match=words):
        signal.convolve(*arguments)
