"""The filters of `ndimage` that make their own weights, and the extremes, against SciPy's."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import faltung
from faltung import ndimage
from support.guarded import Guarded

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
SHAPES = [(150,), (37, 70), (33, 41, 3), (9, 12, 21), (3, 5, 8, 9)]


def draw(seed, dtypes):
    """An array in some memory order, its filtered axes, and their borders."""
    rng = np.random.default_rng(seed)
    shape, dtype = SHAPES[seed % len(SHAPES)], np.dtype(rng.choice(dtypes))
    x = (rng.random(shape) * 200 - 100 * (dtype.kind != "u")).astype(dtype)
    x = [x, np.asfortranarray(x), x[::-1], np.repeat(x, 2, -1)[..., ::2]][rng.integers(4)]
    axes = tuple(rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist())
    return rng, x, {"axes": axes, "mode": rng.choice(MODES, len(axes)).tolist(), "cval": float(rng.choice([0, 7]))}


def assert_like_scipy(name, x, *arguments, within=0, **options):
    result, expected = (getattr(module, name)(x, *arguments, **options) for module in (ndimage, scipy.ndimage))
    assert result.dtype == expected.dtype
    rounding = {"float32": 1e-3, "float64": 1e-10}.get(result.dtype.name, within)
    np.testing.assert_allclose(result.astype(float), expected.astype(float), rtol=0, atol=rounding, strict=True)


@pytest.mark.parametrize("seed", range(10))
def test_gaussian(seed):
    rng, x, options = draw(seed, ["float32", "float64", "uint8", "int16"])
    count = len(options["axes"])
    order = rng.integers(0, 3, count).tolist() if x.dtype.kind == "f" else 0
    assert_like_scipy("gaussian_filter", x, rng.uniform(0.6, 3, count), order, within=count, **options)


@pytest.mark.parametrize("seed", range(10, 20))
def test_box(seed):
    rng, x, options = draw(seed, ["float32", "float64", "uint8", "uint16", "int32"])
    size = rng.choice([2, 3, 7, 19], len(options["axes"]))
    assert_like_scipy("uniform_filter", x, size, origin=-(size // 2), within=len(size), **options)


@pytest.mark.parametrize("seed", range(20, 35))
def test_extremes(seed):
    rng, x, options = draw(seed, ["float32", "uint8", "int16", "int64"])
    name, size = ["maximum_filter", "minimum_filter"][seed % 2], rng.choice([2, 3, 5, 17, 40], len(options["axes"]))
    if seed % 3:
        assert_like_scipy(name, x, size, **options)
    else:
        footprint = rng.random([3] * len(size)) < 0.6
        footprint.flat[0] = True
        assert_like_scipy(name, x, None, footprint, **options | {"mode": options["mode"][0]})


@pytest.mark.parametrize("seed", range(35, 41))
def test_derivatives(seed):
    _, x, options = draw(seed, ["float32", "float64", "int16", "uint8"])
    assert_like_scipy("laplace", x, **options)
    for name in ("sobel", "prewitt"):
        assert_like_scipy(name, x, options["axes"][0], mode=options["mode"][0], cval=options["cval"])
    for name in ("gaussian_laplace", "gaussian_gradient_magnitude"):
        assert_like_scipy(name, x.astype(np.float32), 1.2, **options)


@pytest.mark.parametrize("name", ["gaussian_filter1d", "uniform_filter1d", "maximum_filter1d", "minimum_filter1d"])
def test_one_axis_with_a_window_longer_than_it(name):
    assert_like_scipy(name, np.random.default_rng(0).random((6, 50)), 9, axis=0)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_a_flat_image_stays_flat(dtype):
    flat = np.full((40, 50), np.iinfo(dtype).max, dtype)
    assert (ndimage.gaussian_filter(flat, 2.3) == flat).all()
    assert (ndimage.uniform_filter(flat, 7) == flat).all()


def test_a_box_keeps_a_nan_and_a_bright_region_to_their_windows():
    x = np.zeros((60, 400), np.float32)
    x[20:30, 50:90], x[45, 300] = 1e12 * np.random.default_rng(0).random((10, 40)), np.nan
    result = ndimage.uniform_filter(x, 21)
    np.testing.assert_array_equal(np.isnan(result), scipy.ndimage.maximum_filter(np.isnan(x), 21))
    np.testing.assert_array_equal(result != 0, scipy.ndimage.maximum_filter(x != 0, 21))


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_extremes_keep_all_64_bits(dtype):
    x = np.iinfo(dtype).max - np.random.default_rng(0).integers(0, 99, 200).astype(dtype)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 12, "edge"), 25)
    np.testing.assert_array_equal(ndimage.minimum_filter(x, 25, mode="nearest"), windows.min(-1))


def test_saturate_rounds_and_clips():
    x = np.random.default_rng(0).integers(0, 256, (30, 70), np.uint8)
    np.testing.assert_array_equal(ndimage.sobel(x, saturate=True), scipy.ndimage.sobel(x, output=int).clip(0, 255))
    blurred = scipy.ndimage.gaussian_filter(x, 1.5, output=float)
    assert abs(ndimage.gaussian_filter(x, 1.5, saturate=True) - blurred).max() < 0.501


def test_omitted_samples_leave_their_weight_to_the_others():
    x = np.random.default_rng(0).random((40, 50))
    x[5:25, 10:30] = np.nan
    total, weight = (scipy.ndimage.gaussian_filter(each, 1.0) for each in (np.nan_to_num(x), 1.0 - np.isnan(x)))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(ndimage.gaussian_filter(x, 1.0, nan_policy="omit"), total / weight, rtol=1e-9)
    with pytest.raises(faltung.ShapeError, match="not negative"):
        ndimage.gaussian_filter(x, 1.0, order=1, nan_policy="omit")


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "maximum_filter"])
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_outside_the_arrays_is_touched(name, at_end):
    for shape in (5, 3), (33, 63), (20, 130):
        x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        source, target = Guarded(x, at_end=at_end), Guarded(x, at_end=at_end, writable=True)
        getattr(ndimage, name)(source.array, 9, output=target.array)
        assert abs(target.array.astype(int) - getattr(scipy.ndimage, name)(x, 9)).max() <= 2


def test_the_output_may_be_the_input():
    x = np.random.default_rng(0).random((200, 300))
    expected = scipy.ndimage.gaussian_filter(x, 2)
    assert ndimage.gaussian_filter(x, 2, output=x) is x
    np.testing.assert_allclose(x, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["gaussian_filter", "uniform_filter", "maximum_filter", "gaussian_gradient_magnitude"])
def test_dask_arrays_stay_lazy(name):
    x = np.random.default_rng(0).random((50, 60))
    lazy = getattr(ndimage, name)(chunked := da.from_array(x, (20, 25)), 3, mode="wrap")
    assert lazy.chunks == chunked.chunks
    np.testing.assert_allclose(lazy.compute(), getattr(scipy.ndimage, name)(x, 3, mode="wrap"), atol=1e-12)


def test_an_image_that_is_half_nan():
    rng = np.random.default_rng(0)
    x, weights = rng.random((90, 120)), rng.random((17, 17))
    x[:, 60:] = np.nan
    assert_like_scipy("correlate", x, weights)


def test_other_names_are_scipys():
    assert ndimage.label is scipy.ndimage.label
    with pytest.raises(AttributeError, match="no_such_filter"):
        _ = ndimage.no_such_filter


def test_one_axis_is_filtered_however_narrow_the_gaussian():
    x = np.arange(9.0)
    np.testing.assert_array_equal(ndimage.gaussian_filter1d(x, 1e-16, order=1), 0)
    np.testing.assert_array_equal(ndimage.gaussian_filter(x, 1e-16, order=1), x)


@pytest.mark.parametrize("cval", [300, -1, 2.5])
@pytest.mark.parametrize("name", ["maximum_filter", "minimum_filter"])
def test_a_constant_beyond_the_type_is_cast_as_scipy_casts_it(name, cval):
    x = np.random.default_rng(0).integers(0, 256, (9, 20), np.uint8)
    for footprint in np.eye(3), np.ones((3, 3)):
        assert_like_scipy(name, x, footprint=footprint, mode="constant", cval=cval)


def test_extremes_wrap_between_passes_into_a_narrower_result():
    assert_like_scipy("maximum_filter", np.random.default_rng(0).integers(0, 999, (9, 20), np.int16), 3, output="u1")


def test_uint64_keeps_its_upper_half():
    """SciPy's own edge filters overflow here, since they pass a wrapped difference through float64."""
    x = np.random.default_rng(0).integers(0, 99, (9, 20))
    for name in "sobel", "prewitt":
        exact = getattr(scipy.ndimage, name)(x, mode="constant", cval=3).view(np.uint64)
        np.testing.assert_array_equal(getattr(ndimage, name)(x.view(np.uint64), mode="constant", cval=3), exact)
    large = x.view(np.uint64) + np.uint64(3 << 62)
    np.testing.assert_allclose(ndimage.gaussian_filter(large, 1), large, rtol=1e-14)
    np.testing.assert_array_equal(ndimage.correlate1d(np.uint64([4, 4]) << np.uint64(60), [2.5, -0.5]), 1 << 63)


@pytest.mark.parametrize(("shape", "size"), [((90_000,), 40_001), ((5000, 20), (3001, 1))])
def test_a_long_mean_of_float32_keeps_its_digits(shape, size):
    np.testing.assert_allclose(ndimage.uniform_filter(np.full(shape, 0.1, np.float32), size), 0.1, rtol=1e-6)
