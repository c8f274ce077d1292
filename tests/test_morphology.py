"""Grey and binary morphology against SciPy's."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import faltung
from faltung import ndimage
from support.guarded import Guarded

GREY = ["grey_erosion", "grey_dilation", "grey_opening", "grey_closing"]
GREY += ["white_tophat", "black_tophat", "morphological_gradient"]
BINARY = ["binary_erosion", "binary_dilation", "binary_opening", "binary_closing"]
RNG = np.random.default_rng(0)
IMAGE = RNG.integers(0, 256, (40, 75), np.uint8)
BLOBS = scipy.ndimage.uniform_filter(IMAGE, 5) > 125
LOPSIDED = np.array([[1, 1, 0, 1], [0, 1, 1, 0], [0, 0, 1, 1]], bool)


def assert_like_scipy(name, x, *arguments, **options):
    result, expected = (getattr(module, name)(x, *arguments, **options) for module in (ndimage, scipy.ndimage))
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", GREY)
@pytest.mark.parametrize(
    "options",
    [
        {"size": (2, 5), "origin": (0, -1)},
        {"footprint": LOPSIDED, "origin": (1, -2), "mode": "constant", "cval": 300},
        {"footprint": LOPSIDED, "structure": 9.5 * np.arange(12).reshape(3, 4) - 20},
        {"size": 4, "axes": 0, "mode": "wrap"},
    ],
)
def test_grey_morphology(name, options):
    assert_like_scipy(name, IMAGE, **options)


def test_a_structure_raises_floats_and_bools_as_scipys_does():
    assert_like_scipy("grey_opening", IMAGE / 8, structure=RNG.integers(-9, 9, (3, 2)) / 4)
    assert_like_scipy("white_tophat", BLOBS, structure=np.ones((3, 3)))


@pytest.mark.parametrize(("radius", "channels"), [(3, 1), (10, 1), (40, 1), (6, 3)])
def test_a_disc_is_covered_by_its_chords(radius, channels):
    distances = np.square(np.indices([2 * radius + 1] * 2) - radius).sum(0)[..., None]
    x = np.random.default_rng(radius).integers(0, 2**16, (90, 100, channels), np.uint16)
    footprint = (distances <= radius**2)[:: 1 + radius // 20]
    footprint[radius // 2, radius] = False
    result = ndimage.grey_dilation(Guarded(x, at_end=True).array, footprint=footprint)
    np.testing.assert_array_equal(result, scipy.ndimage.grey_dilation(x, footprint=footprint))


@pytest.mark.parametrize("options", [{"size": (3, 5)}, {"footprint": LOPSIDED}])
def test_small_elements_on_a_large_image_keep_nan(options):
    x = np.random.default_rng(0).standard_normal((301, 450), np.float32)
    assert_like_scipy("morphological_gradient", x, **options)
    x[7, 9] = np.nan
    result = ndimage.grey_erosion(x, **options)
    np.testing.assert_array_equal(np.isnan(result), scipy.ndimage.maximum_filter(np.isnan(x), **options))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"structure": LOPSIDED, "iterations": 2, "border_value": 1, "origin": (0, 1), "brute_force": True},
        {"structure": np.ones(4), "axes": 1, "iterations": 3, "mask": IMAGE > 40},
        {"iterations": 0, "mask": IMAGE > 80},
        {"structure": np.zeros((2, 2))},
    ],
)
def test_binary_morphology(name, options):
    assert_like_scipy(name, BLOBS, **options)


@pytest.mark.parametrize("iterations", [-1, 10, 333])
def test_a_thin_front_is_followed_through_a_maze(iterations):
    maze, seed = np.ones((41, 60), bool), np.zeros((41, 60), bool)
    maze[1::4, 1:], maze[3::4, :-1], seed[0, -1] = False, False, True
    assert_like_scipy("binary_dilation", seed, iterations=iterations, mask=maze)
    assert_like_scipy("binary_erosion", ~seed, LOPSIDED, iterations, maze, border_value=1)


def test_a_mask_of_any_bytes_gives_proper_bools():
    mask = (BLOBS * np.uint8(255)).view(bool)
    assert ndimage.binary_dilation(mask).view(np.uint8).max() == 1
    assert_like_scipy("binary_erosion", BLOBS * 0.25)


def test_the_output_may_be_the_input():
    x = IMAGE.copy()
    assert ndimage.white_tophat(x, 3, output=x) is x
    np.testing.assert_array_equal(x, scipy.ndimage.white_tophat(IMAGE, 3))


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("black_tophat", IMAGE, {"footprint": LOPSIDED}),
        ("morphological_gradient", IMAGE, {"size": 3, "mode": "wrap"}),
        ("binary_opening", BLOBS, {"iterations": 2, "mask": IMAGE > 40}),
        ("binary_dilation", BLOBS, {"iterations": -1, "mask": IMAGE > 80}),
        ("binary_closing", BLOBS, {"structure": LOPSIDED, "border_value": 1}),
    ],
)
def test_a_dask_array_stays_lazy(name, x, options):
    lazy = getattr(ndimage, name)(chunked := da.from_array(x, (20, 30)), **options)
    assert lazy.chunks == chunked.chunks
    np.testing.assert_array_equal(lazy.compute(), getattr(scipy.ndimage, name)(x, **options), strict=True)


def test_a_changed_footprint_is_seen():
    footprint = LOPSIDED.copy()
    ndimage.grey_erosion(IMAGE, footprint=footprint)
    footprint[0, 0] = False
    assert_like_scipy("grey_erosion", IMAGE, footprint=footprint)
    assert_like_scipy("grey_erosion", IMAGE, footprint=LOPSIDED)


def test_bad_arguments_are_named():
    with pytest.raises(faltung.ShapeError, match="a size, a footprint or a structure"):
        ndimage.grey_opening(IMAGE)
    with pytest.raises(faltung.ShapeError, match="mask has shape"):
        ndimage.binary_erosion(BLOBS, mask=BLOBS.T)
    with pytest.raises(faltung.ShapeError, match="structure has shape"):
        ndimage.grey_erosion(IMAGE, footprint=LOPSIDED, structure=np.ones((2, 2)))


@pytest.mark.parametrize("name", ["white_tophat", "black_tophat", "morphological_gradient"])
def test_an_output_that_cannot_hold_the_difference_is_left_as_it_was(name):
    output = np.full(9, 7)
    with pytest.raises(TypeError, match="cannot hold"):
        getattr(ndimage, name)(np.arange(9.0), 3, output=output)
    assert (output == 7).all()
