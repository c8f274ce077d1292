"""Medians and ranks against sorted windows, for each of the three kernels."""

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage

import faltung
from faltung import ndimage
from faltung.core.filters import FilterPass
from faltung.cpu.filters.sorting_network import SelectionNetwork
from support.guarded import Guarded

PADDINGS = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


def disc(radius, rank=2):
    return (np.square(np.indices([2 * radius + 1] * rank) - radius).sum(0)) <= radius**2


def noise(shape, dtype, seed=0):
    """Every bit pattern of an integer type; floats of both signs, with infinities and NaN of both signs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind != "f":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    special = rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0], shape)
    return np.where(rng.random(shape) < 0.2, special, rng.standard_normal(shape)).astype(dtype)


def sorted_windows(x, footprint, mode):
    padded = np.pad(x, [(taps // 2, (taps - 1) // 2) for taps in footprint.shape], PADDINGS[mode])
    return np.sort(np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)[..., footprint], -1)


@pytest.mark.parametrize(
    ("shape", "dtype", "footprint", "rank", "mode"),
    [
        # Networks
        ((70, 131), "uint8", np.ones((5, 5)), 12, "reflect"),
        ((33, 41, 3), "uint8", np.ones((3, 3, 1)), 4, "nearest"),
        ((37, 70), "float32", disc(2), 9, "constant"),
        ((9, 12, 21), "int16", disc(1, 3), 3, "wrap"),
        ((3, 500), "float64", np.ones((1, 6)), 3, "mirror"),
        # Histograms
        ((140, 40), "uint8", np.ones((12, 13)), 78, "reflect"),
        ((20, 300, 2), "int8", np.ones((3, 50, 1)), 7, "constant"),
        ((6, 9), "uint8", np.ones((129, 130)), 8000, "wrap"),
        ((900,), "uint8", np.ones(201), 100, "nearest"),
        # Ordinals
        ((50, 61), "float32", disc(7), 74, "reflect"),
        ((45, 30), "uint8", disc(7), 2, "constant"),
        ((3000,), "float64", np.ones(301), 250, "mirror"),
        ((11, 12, 13), "uint16", disc(3, 3), 61, "nearest"),
        ((40, 2, 9), "int64", np.ones((15, 1, 2)), 15, "wrap"),
        ((9, 8), "uint64", np.ones((3, 3)), 4, "reflect"),
        ((9, 8), "float16", np.ones((3, 3)), 4, "reflect"),
    ],
)
def test_a_rank_is_that_of_the_sorted_window(shape, dtype, footprint, rank, mode):
    x, footprint = noise(shape, dtype), footprint.astype(bool)
    source, target = Guarded(x, at_end=True), Guarded(x, at_end=True, writable=True)
    ndimage.rank_filter(source.array, rank, footprint=footprint, output=target.array, mode=mode)
    np.testing.assert_array_equal(target.array, sorted_windows(x, footprint, mode)[..., rank], strict=True)


@pytest.mark.parametrize("seed", range(30))
def test_a_network_selects_its_rank_under_any_footprint(seed):
    rng = np.random.default_rng(seed)
    footprint, tile = rng.random(rng.integers(2, 8, 2)) < rng.uniform(0.4, 1.3), 2 ** (seed % 3)
    footprint[0, 0] = True
    rank = int(rng.integers(footprint.sum()))
    gates, outputs = SelectionNetwork(
        FilterPass("rank", footprint.shape, footprint.tobytes(), rank=rank), tile, 1
    ).gates()
    x, values = rng.random((len(footprint) + tile - 1, footprint.shape[1], 300)), {}
    for wire, (operation, operands) in gates.items():
        values[wire] = x[operands] if operation == "load" else getattr(np, operation)(*map(values.get, operands))
    for row, wire in enumerate(outputs):
        np.testing.assert_array_equal(values[wire], np.sort(x[row : row + len(footprint)][footprint], 0)[rank])


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("median_filter", [(4, 3)], {"origin": (-2, 1), "mode": "constant", "cval": 300}),
        ("median_filter", [5], {"axes": 0, "output": np.float32}),
        ("percentile_filter", [-20, (2, 5)], {"axes": (1, 0)}),
        ("percentile_filter", [100, 3], {}),
        ("rank_filter", [0, (2, 3)], {"axes": (1, 0), "origin": (0, 1)}),
        ("rank_filter", [-2], {"footprint": disc(2), "mode": "constant", "cval": -1}),
    ],
)
def test_the_arguments_mean_what_scipys_do(name, arguments, options):
    x = noise((14, 15), "uint8").T
    result, expected = (getattr(module, name)(x, *arguments, **options) for module in (ndimage, scipy.ndimage))
    np.testing.assert_array_equal(result, expected, strict=True)


def test_the_median_of_a_mask_is_a_vote():
    x = noise((14, 15), "uint8") > 127
    np.testing.assert_array_equal(ndimage.median_filter(x, 3), scipy.ndimage.median_filter(x, 3), strict=True)


def test_a_dask_array_stays_lazy():
    x = noise((14, 15), "uint8")
    lazy = ndimage.median_filter(chunked := da.from_array(x, (5, 6)), (4, 3), mode="wrap")
    assert lazy.chunks == chunked.chunks
    np.testing.assert_array_equal(lazy.compute(), scipy.ndimage.median_filter(x, (4, 3), mode="wrap"))


@pytest.mark.parametrize(
    ("rank", "options", "message"),
    [(9, {"size": 3}, "9 elements"), (1, {}, "size or a footprint"), (1, {"size": 10**6}, "too large")],
)
def test_bad_arguments_are_named(rank, options, message):
    with pytest.raises(faltung.ShapeError, match=message):
        ndimage.rank_filter(np.zeros((4, 4)), rank, **options)
