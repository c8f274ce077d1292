"""The FIR filters and medians of `signal` against SciPy's."""

import dask.array as da
import numpy as np
import pytest
import scipy.signal

import faltung
from faltung import signal

RNG = np.random.default_rng(0)
X, TAPS = RNG.standard_normal((3, 90)), RNG.standard_normal(8)
RECURSIVE = scipy.signal.butter(2, 0.3)
CALLS = [
    ("lfilter", (TAPS, 2), {}),
    ("lfilter", (TAPS * 1j, [1.0]), {"axis": 0}),
    ("lfilter", RECURSIVE, {}),
    ("filtfilt", (TAPS, 1), {}),
    ("filtfilt", (TAPS, 3.0), {"padtype": "even", "padlen": 3}),
    ("filtfilt", (TAPS, 1), {"padtype": "constant", "padlen": 7}),
    ("filtfilt", (TAPS, 1), {"padtype": None, "axis": 0}),
    ("filtfilt", (TAPS, 1), {"method": "gust"}),
    ("filtfilt", (TAPS, 1), {"method": "gust", "irlen": 50}),
    ("filtfilt", RECURSIVE, {}),
    ("decimate", (), {"q": 4, "ftype": "fir"}),
    ("decimate", (), {"q": 4, "n": 7, "ftype": "fir"}),
    ("decimate", (), {"q": 4, "n": 7, "ftype": "fir", "zero_phase": False}),
    ("decimate", (), {"q": 4, "ftype": scipy.signal.dlti(TAPS, 2)}),
    ("decimate", (), {"q": 4}),
    ("savgol_filter", (), {"window_length": 9, "polyorder": 3}),
    ("savgol_filter", (), {"window_length": 8, "polyorder": 4, "deriv": 2, "delta": 0.5}),
    ("savgol_filter", (), {"window_length": 8, "polyorder": 2, "deriv": 1, "mode": "mirror"}),
    ("savgol_filter", (), {"window_length": 3, "polyorder": 1, "deriv": 2, "axis": 0}),
    ("medfilt", (), {"kernel_size": (1, 5)}),
    ("medfilt2d", (), {}),
]


@pytest.mark.parametrize(("name", "coefficients", "options"), CALLS)
def test_results_are_scipys_also_for_dask_arrays(name, coefficients, options):
    expected = getattr(scipy.signal, name)(*coefficients, X, **options)
    result, lazy = (getattr(signal, name)(*coefficients, x, **options) for x in (X, da.from_array(X, (2, 40))))
    assert lazy.dtype == expected.dtype
    assert lazy.shape != X.shape or lazy.chunks == ((2, 1), (40, 40, 10))
    for each in result, lazy.compute():
        np.testing.assert_allclose(each, expected, 1e-9, 1e-10, strict=True)


@pytest.mark.parametrize("name", ["lfilter", "filtfilt"])
@pytest.mark.parametrize("types", ["fff", "flf", "ffh", "ddf", "lld", "ffF"])
def test_result_types_are_scipys(name, types):
    b, a, x = (np.asarray(each).astype(dtype) for each, dtype in zip(([1, 2, 3], [1], X[0]), types, strict=True))
    result, expected = (getattr(module, name)(b, a, x) for module in (signal, scipy.signal))
    np.testing.assert_allclose(result, expected, 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("length", [3, 40])
def test_lfilter_carries_its_state_from_piece_to_piece(length):
    head, state = signal.lfilter(TAPS, 1, X[:, :length], zi=np.zeros((1, 7)))
    middle, state = signal.lfilter(TAPS, 1, X[:, length : 2 * length], zi=state)
    tail, _ = signal.lfilter(TAPS, 1, X[:, 2 * length :], zi=state)
    np.testing.assert_allclose(np.hstack([head, middle, tail]), scipy.signal.lfilter(TAPS, 1, X), atol=1e-12)


def test_a_nan_in_a_piece_shorter_than_the_filter_reaches_no_earlier_output():
    x = np.array([[1, 2, np.nan], [4, 5, 6]])
    np.testing.assert_allclose(signal.lfilter(TAPS, 1, x), scipy.signal.lfilter(TAPS, 1, x))


def test_a_long_savitzky_golay_window_keeps_a_polynomial():
    x = np.linspace(-1, 1, 1500) ** 7
    np.testing.assert_allclose(signal.savgol_filter(x, 1001, 8), x, atol=1e-12)


def test_bad_arguments_are_named():
    with pytest.raises(faltung.ShapeError, match="more than padlen, 24"):
        signal.filtfilt(TAPS, 1, X[:, :24])
    with pytest.raises(faltung.ShapeError, match="zi has shape"):
        signal.lfilter(TAPS, 1, X, zi=np.zeros((3, 8)))
    with pytest.raises(faltung.ShapeError, match="odd length"):
        signal.medfilt(X, 4)
    with pytest.raises(faltung.ShapeError, match="less than window_length"):
        signal.savgol_filter(X, 3, 3)
