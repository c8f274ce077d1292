from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung.cpu.conv.fft import blocks
from support import definition
from support.accuracy import assert_close
from support.cases import Case

SHAPES = [((1, 1, 5000), (1, 1, 300)), ((1, 2, 70, 90), (3, 2, 9, 13)), ((1, 1, 20, 22, 24), (1, 1, 5, 4, 6))]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def fft(x, w, **options):
    return faltung.conv(x, w, algorithm="fft", **options)


def assert_same_where_not_finite(result, exact):
    finite = np.isfinite(exact)
    assert not finite.all()
    np.testing.assert_array_equal(np.where(finite, 0, result), np.where(finite, 0, exact))
    assert_close(result[finite], exact[finite])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("taps", [2, 33, 200, 700, 3000, 9000, 40_000])
def test_every_depth_of_transform_is_accurate(taps, dtype):
    x, w = normal(1, 1, 3 * taps + 50, dtype=dtype), normal(1, 1, taps, dtype=dtype)
    length = x.size + taps
    spectrum = np.fft.rfft(x.astype(float), length) * np.fft.rfft(w[..., ::-1].astype(float), length)
    assert_close(fft(x, w, padding="full"), np.fft.irfft(spectrum, length)[..., :-1])


@pytest.mark.parametrize(
    "case",
    [
        Case("conv", (2, 4, 40, 45), (4, 1, 31, 31), {"padding": "same", "groups": 4}, bias="vector", prepared=True),
        Case("conv", (1, 3, 900), (5, 3, 101), {"padding": 50, "padding_mode": "reflect"}, activation="relu"),
        Case("conv", (1, 2, 900), (2, 2, 64), {"stride": 6, "dilation": 4}, residual="out", out="contiguous"),
        Case("conv_transpose", (2, 4, 300), (4, 3, 50), {"stride": 4, "padding": 7, "output_padding": 3, "groups": 2}),
        Case("conv_transpose", (1, 1, 30, 31), (1, 2, 2, 9), {"stride": (3, 4), "dilation": (1, 2)}, bias="vector"),
        Case("conv_grad_input", (1, 2, 17, 18, 19), (2, 2, 5, 6, 7), {"padding": (6, 0, 3)}),
    ],
    ids=repr,
)
def test_geometry_and_fusion_match_the_defining_sum(case):
    assert case.check("fft")


@pytest.mark.parametrize(
    "case",
    [
        Case("conv", (1, 2, 3001), (2, 2, 1500), {"padding": "same", "stride": 2}),
        Case("conv", (1, 1, 50, 60), (1, 1, 30, 40), {"padding": "same"}),
        Case("conv_transpose", (1, 1, 700), (1, 2, 1300), {"stride": 2, "dilation": 3, "padding": 11}),
    ],
    ids=repr,
)
def test_a_kernel_longer_than_a_block_goes_in_parts(case, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_BLOCK_BYTES", 2048)
    assert replace(case, seed=1).check("fft")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("x_shape", "w_shape"), [((1, 1, 10**8), (1, 1, 10**7)), ((1, 64, 10**6), (64, 64, 10**5))])
def test_scratch_is_bounded(x_shape, w_shape, dtype):
    x, w = (np.broadcast_to(np.ones((), dtype), shape) for shape in (x_shape, w_shape))

    def workspace(threads):
        faltung.set_num_threads(threads)
        return faltung.explain(x, w, algorithm="fft").workspace_bytes

    assert workspace(2) - workspace(1) <= 16 << 20


@pytest.mark.parametrize(("x_shape", "w_shape"), SHAPES)
@pytest.mark.parametrize("dilation", [1, 2])
def test_nan_and_infinity_reach_just_their_windows(x_shape, w_shape, dilation):
    x, w = normal(*x_shape), normal(*w_shape)
    x.flat[[7, x.size // 3, x.size // 3 + 5, x.size - 1]] = np.nan, np.inf, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        exact = definition.conv(x, w, padding="same", dilation=dilation)
    assert_same_where_not_finite(fft(x, w, padding="same", dilation=dilation), exact)


def test_a_weight_that_is_not_finite_reaches_just_its_terms():
    x, w = normal(1, 2, 200), normal(2, 2, 40)
    w[0, 1, 3], w[1, 1, 30] = np.inf, np.nan
    result = faltung.conv_transpose(x, w, stride=2, algorithm="fft")
    assert_same_where_not_finite(result, definition.conv_transpose(x, w, stride=2))


@pytest.mark.parametrize(("x_shape", "w_shape"), SHAPES)
@pytest.mark.parametrize("spikes", [[1e5], [1e20], [-3e37], [1e11, 3e9, 3e9, 1e8, 2e6], [-9999] * 2000], ids=len)
def test_huge_samples_do_not_spoil_other_windows(x_shape, w_shape, spikes):
    x, w = normal(*x_shape), normal(*w_shape) / 4
    marks = np.zeros_like(x)
    x.flat[100 : 100 + len(spikes)], marks.flat[100 : 100 + len(spikes)] = spikes, 1
    spared = definition.conv(marks, np.ones_like(w)) == 0
    result, exact = fft(x, w), definition.conv(x, w)
    assert_close(result[spared], exact[spared])
    assert_close(result[~spared], exact[~spared])


def test_an_impulse_gives_the_kernel_and_exact_zeros():
    x, w = np.zeros((1, 1, 4000), np.float32), normal(1, 1, 300)
    x[0, 0, 2000] = 1
    np.testing.assert_array_equal(fft(x, w), definition.conv(x, w))


def test_large_samples_that_meet_only_small_weights_do_not_drown_the_result():
    ramp = np.exp(np.linspace(0, 12, 2100, dtype=np.float32))
    x, w = normal(1, 1, 2100) * ramp, normal(1, 1, 2000) / ramp[:2000]
    scale = definition.conv(abs(x), abs(w))
    assert_close(fft(x, w), definition.conv(x, w), scale)


def test_a_residual_in_place_is_added_once_when_a_block_is_done_again():
    ramp = np.exp(np.linspace(0, 12, 2100, dtype=np.float32))
    x, w, out = normal(1, 1, 2100) * ramp, normal(8, 1, 2000), normal(1, 8, 101) * 1000
    w[::2] /= ramp[:2000]
    w[1::2] /= 1000
    exact = definition.conv(x, w, residual=out)
    assert_close(fft(x, w, residual=out, out=out), exact)


def test_new_lengths_compile_nothing():
    layer = faltung.Conv(normal(1, 1, 500), algorithm="fft")
    layer(normal(1, 1, 600))
    before = faltung.cache_info()
    for length in (777, 5000, 30_001, 200_000):
        x = normal(1, 1, length)
        assert layer(x).shape == (1, 1, length - 499)
    after = faltung.cache_info()
    assert (after.compiled, after.loaded_from_disk) == (before.compiled, before.loaded_from_disk)


def test_bits_do_not_depend_on_threads():
    x, w, results = normal(1, 1, 300, 300), normal(1, 1, 15, 15), set()
    x[0, 0, 0, 0] = 1e20
    for threads in (1, 2, 5):
        faltung.set_num_threads(threads)
        results.add(fft(x, w, padding="same").tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((1, 1, 480_000), (1, 1, 2000), 1),
        ((1, 1, 1024, 1024), (1, 1, 63, 63), 1),
        ((1, 64, 56, 56), (64, 1, 31, 31), 64),
    ],
)
def test_auto_takes_it_for_long_kernels(x_shape, w_shape, groups):
    x, w = np.empty(x_shape, np.float32), np.empty(w_shape, np.float32)
    assert faltung.explain(x, w, padding="same", groups=groups).algorithm == "fft"


def test_the_longest_sum_over_channels_is_accurate_and_longer_ones_are_declined():
    x, w = np.full((1, 513, 40), 0.7, np.float32), np.full((1, 513, 30), 1.1, np.float32)
    assert_close(fft(x[:, 1:], w[:, 1:]), definition.conv(x[:, 1:], w[:, 1:]))
    with pytest.raises(faltung.UnsupportedError, match="more than 512"):
        fft(x, w)


def test_integers_are_declined():
    with pytest.raises(faltung.UnsupportedError, match="only floats"):
        fft(np.ones((1, 1, 99), int), np.ones((1, 1, 50), int))
