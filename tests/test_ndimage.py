import numpy as np
import pytest
import scipy.ndimage

import faltung
from faltung import ndimage
from support.accuracy import assert_close

MODES = ["reflect", "mirror", "nearest", "wrap", "constant", "grid-mirror", "grid-wrap", "grid-constant"]
TYPES = ["float32", "float64", "uint8", "int16", "uint16", "int32", "uint64", "bool", "complex64"]


def values(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(-100 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 100, shape).astype(dtype)
    real = rng.standard_normal(shape)
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def assert_like_scipy(name, x, weights, **options):
    """Integer results must be equal, so the caller keeps sums away from rounding at a whole number."""
    result, expected = (getattr(module, name)(x, weights, **options) for module in (ndimage, scipy.ndimage))
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    if result.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected != 0 if result.dtype == bool else expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(result[~finite], expected[~finite])
    scale = np.full(finite.sum(), np.abs(expected[finite]).max(initial=0))
    for part in (np.real, np.imag):
        assert_close(part(result[finite]), part(expected[finite]), scale)


@pytest.mark.parametrize("seed", range(60))
def test_random_filters_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    rank = rng.choice([1, 2, 2, 3, 4])
    shape = rng.integers(2, (90, 30, 12, 6)[rank - 1], rank)
    axes = tuple(rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()) if seed % 3 == 0 else None
    taps = rng.integers(1, 6, rank if axes is None else len(axes))
    if axes is None or len(axes) == rank:
        origin = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in taps]
    else:
        origin = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in taps[np.argsort(np.argsort(axes))]]
    x = values(shape, TYPES[seed % len(TYPES)], seed)
    weights = values(taps, rng.choice(["float64", "float32", "int8"] + ["complex128"] * (x.dtype.kind in "fc")), seed)
    options = {"mode": str(rng.choice(MODES)), "cval": rng.choice([0, 3, -2.71828]), "origin": origin, "axes": axes}
    if options["mode"] == "grid-constant" or x.dtype == np.uint64:
        options["mode"] = "constant"
        weights, options["cval"] = abs(weights), abs(options["cval"])
    if "c" not in x.dtype.kind + weights.dtype.kind:
        options["output"] = [None, None, np.float32, "float64", np.dtype("int64")][rng.integers(5)]
    assert_like_scipy(("correlate", "convolve")[seed % 2], x, weights, **options)


@pytest.mark.parametrize("name", ["correlate1d", "convolve1d"])
@pytest.mark.parametrize("mode", MODES[:5])
def test_one_axis_agrees_with_scipy_at_every_origin_and_beyond_the_input(name, mode):
    x = values((5, 3), "float64")
    for axis, taps in (0, 4), (-1, 17):
        for origin in range(-(taps // 2), (taps + 1) // 2):
            assert_like_scipy(name, x, values(taps, "float64"), axis=axis, mode=mode, cval=1.5, origin=origin)


def test_grid_constant_is_constant():
    assert ndimage.correlate([1, 2], [1, 1, 1], mode="grid-constant", cval=10).tolist() == [13, 13]


@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_complex_weights_and_cval_agree_with_scipy(name):
    assert_like_scipy(name, values(40, "complex128"), values(4, "complex128", 1), mode="constant", cval=1 - 2j)
    assert_like_scipy(name, values(40, "uint8"), values(4, "complex64"))


def _unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def _field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        _unaligned,
        _field,
        lambda x: x.astype(">u2"),
        lambda x: x[::-1].copy()[::-1],
        np.ndarray.tolist,
    ],
    ids=["fortran", "unaligned", "field", "big-endian", "reversed", "lists"],
)
def test_untidy_arrays_give_the_result_of_clean_ones(arrange):
    photo, weights = values((20, 33, 3), "uint16"), values((3, 3, 1), "int8")
    expected = scipy.ndimage.convolve(photo, weights, np.int32)
    np.testing.assert_array_equal(ndimage.convolve(arrange(photo), weights, np.int32), expected)


def test_a_read_only_big_endian_memory_map_gives_a_native_result(tmp_path):
    image = values((20, 30), "float32")
    (tmp_path / "image").write_bytes(b"abc" + image.astype(">f4").tobytes())
    assert_like_scipy("correlate", np.memmap(tmp_path / "image", ">f4", "r", 3, image.shape), values((3, 3), "float64"))


@pytest.mark.parametrize("dtype", ["<f8", ">f8", ">u2"])
@pytest.mark.parametrize("scale", [1, 0.25])
def test_output_may_be_a_strided_array(dtype, scale):
    x, weights, memory = values((9, 11), "uint8"), np.full((3, 2), scale), np.zeros((22, 9), dtype)
    output = memory[::2].T
    assert ndimage.correlate(x, weights, output) is output
    np.testing.assert_array_equal(output, scipy.ndimage.correlate(x, weights, output.dtype.newbyteorder("=")))
    assert not memory[1::2].any()


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_output_may_be_the_input(dtype):
    x, weights = values(50, dtype), values(5, dtype, 1)
    expected = scipy.ndimage.convolve(x, weights)
    np.testing.assert_allclose(ndimage.convolve(x, weights, x), expected, atol=1e-12)


@pytest.mark.parametrize("taps", [3, 7, 31])
def test_a_mean_of_equal_integers_is_that_integer(taps):
    image = np.repeat(np.arange(256, dtype=np.uint8), 40 * 40).reshape(256, 40, 40)
    np.testing.assert_array_equal(ndimage.correlate(image, np.full((1, taps, taps), 1 / taps**2)), image)


def test_fractions_truncate_toward_zero_and_wrap():
    x = np.array([-7, -1, 3, 127], np.int8)
    assert ndimage.correlate(x, [2.5]).tolist() == [-17, -2, 7, 61]
    assert ndimage.correlate(x, [2.5], np.uint8).tolist() == [239, 254, 7, 61]
    assert ndimage.correlate(x, [1 - 1e-9]).tolist() == [-6, 0, 2, 126]


def test_whole_weights_are_exact_beyond_float64():
    x = np.array([2**62 + 1, 3], np.uint64)
    assert ndimage.correlate(x, [1, 1], mode="constant").tolist() == [2**62 + 1, 2**62 + 4]


@pytest.mark.parametrize("cval", [0, np.nan, -np.inf])
@pytest.mark.parametrize("place", [(0, 0), (4, 5), (10, 12), (9, 0)])
def test_a_zero_weight_spreads_no_nan(place, cval):
    x, weights = values((11, 13), "float32"), np.array([[0, 1, 0], [2, 0, -1], [0, 1, 0]])
    x[place] = np.nan
    assert_like_scipy("correlate", x, weights, mode="constant", cval=cval)
    x[place], x[2, 2], x[2, 4] = np.inf, np.inf, np.inf
    assert_like_scipy("convolve", x, weights, mode="constant", cval=cval)


def test_a_zero_weight_spreads_no_nan_into_integers():
    result = ndimage.correlate([1.5, 2.5, np.nan, 4.5, 5.5], [1, 0, 1], np.int32)
    assert result[[0, 2, 4]].tolist() == [4, 7, 10]


def test_a_scalar_weight_of_zero_spreads_no_nan():
    assert ndimage.correlate(np.nan, 0.0) == 0


def test_weights_beyond_the_range_of_float32_keep_their_value():
    x = np.array([1e30, 2e30], np.float32)
    assert_close(ndimage.correlate(x, [1e-50]), x.astype(float) * 1e-50)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0), (1, 1), (2,) * 8])
def test_scalars_empty_arrays_and_high_ranks_agree_with_scipy(shape):
    taps = [2 if len(shape) < 3 or axis % 2 else 1 for axis in range(len(shape))]
    assert_like_scipy("convolve", values(shape, "float64"), values(taps, "float64"))


def test_a_long_kernel_agrees_with_scipy():
    assert_like_scipy("convolve", values((90, 100), "float32"), values((31, 30), "float32"), mode="constant", cval=2)
    assert_like_scipy("convolve", values((90, 100), "int16"), values((31, 30), "int16"), mode="wrap")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"weights": [1, 2]}, RuntimeError, "needs 2 axes"),
        ({"weights": np.ones((0, 2))}, RuntimeError, "none of them empty"),
        ({"mode": "zeros"}, RuntimeError, "'constant'"),
        ({"origin": 1}, ValueError, "from -1 to 0"),
        ({"origin": [0]}, RuntimeError, "one for each"),
        ({"axes": (1, -1)}, ValueError, "at most once"),
        ({"output": np.empty(3)}, RuntimeError, "input's shape"),
        ({"output": "U1"}, TypeError, "output has type"),
        ({"cval": 1j}, ValueError, "real unless"),
        ({"input": np.ones((3, 3), complex), "output": np.empty((3, 3))}, RuntimeError, "complex"),
        ({"input": np.ma.ones((3, 3))}, TypeError, "filled"),
    ],
)
def test_errors_are_of_scipys_kind_and_say_what_to_change(arguments, error, words):
    with pytest.raises(error, match=words) as caught:
        ndimage.correlate(**{"input": np.ones((3, 3)), "weights": np.ones((2, 2))} | arguments)
    assert isinstance(caught.value, faltung.FaltungError)
