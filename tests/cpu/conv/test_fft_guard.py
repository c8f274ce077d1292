"""What the transforms must keep: exact zeros, each element of `ndimage`, memory in proportion, and short tasks."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import faltung
from faltung import ndimage
from faltung.cpu.conv import fft
from faltung.cpu.conv.fft.weights import gain
from faltung.cpu.lowering import lower
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import array_buffer
from faltung.ops import calls
from support import definition
from support.accuracy import assert_close
from support.cases import Case
from support.filters import FilterCase
from support.layers import problem_of
from support.realistic import KINDS

GEOMETRIES = [
    ("conv", (1, 1, 3000), (1, 1, 129), {"padding": 200}),
    ("conv", (2, 3, 60, 70), (2, 3, 9, 8), {"padding": "same", "stride": (2, 1), "dilation": (1, 2)}),
    ("conv_transpose", (1, 2, 700), (2, 3, 40), {"stride": 3}),
    ("conv_grad_input", (1, 2, 50, 60), (2, 2, 7, 7), {}),
]


@pytest.mark.parametrize("algorithm", ["fft", "winograd"])
@pytest.mark.parametrize("data", ["mask", "holes", "sparse", "rectified"])
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=lambda geometry: geometry[0])
def test_a_window_of_zeros_gives_exactly_zero(geometry, data, algorithm):
    for seed in range(3):
        assert Case(*geometry, data=data, seed=seed).check(algorithm)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("corner", [(0, 0), (0, -1), (-1, 0), (-1, -1)])
def test_the_fewest_zeros_that_blank_a_window_with_the_padding(corner, stride):
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((1, 2, 41, 45), np.float32), rng.standard_normal((3, 2, 9, 11), np.float32)
    x[0, :, slice(-5, None) if corner[0] else slice(5), slice(-6, None) if corner[1] else slice(6)] = 0
    y = faltung.conv(x, w, padding=(4, 5), stride=stride, algorithm="fft")
    assert (y[0, :, *corner] == 0).all()
    assert (y == 0).sum() == 3


def test_every_output_channel_of_a_half_blank_block_keeps_its_zeros():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((16, 2, 900), np.float32), rng.standard_normal((8, 2, 100), np.float32)
    x[..., 200:700] = 0
    assert (faltung.conv(x, w, algorithm="fft")[..., 200:601] == 0).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("kernel", ["disk", "bell", "edge"])
@pytest.mark.parametrize("data", KINDS)
def test_each_element_of_a_filter_is_accurate_by_itself(data, kernel, dtype):
    assert faltung.explain(np.ones((1, 1, 120, 130), dtype), np.ones((1, 1, 21, 19), dtype)).algorithm == "fft"
    FilterCase((120, 130), (21, 19), data, kernel, dtype).check()


@pytest.mark.parametrize("scale", [1e-36, 1e-20, 1e15, 1e30])
def test_each_element_is_accurate_at_the_ends_of_the_range(scale):
    rng = np.random.default_rng(0)
    x, w = (rng.random((90, 90)) * scale).astype(np.float32), rng.random((19, 19)).astype(np.float32) / 99
    np.testing.assert_allclose(ndimage.correlate(x, w), scipy.ndimage.correlate(x, w), rtol=1e-4)


@pytest.mark.parametrize("taps", [33, 9000])
def test_the_bound_on_the_rounding_error_holds_with_room_to_spare(taps):
    rng, n = np.random.default_rng(0), np.arange(6 * taps + 3000)
    waves = [
        np.full(n.size, 0.7371),
        (-0.9999) ** n,
        np.cos(n * np.pi / 8),
        rng.random(n.size),
        rng.random(n.size) < 0.02,
    ]
    for x in np.float32(waves):
        for w in (*np.float32(waves)[:, :taps], np.eye(1, taps, 5, np.float32)[0]):
            result = faltung.conv(x[None], w[None, None], algorithm="fft")[0]
            error = abs(result - scipy.signal.correlate(x.astype(float), w.astype(float), "valid")).max()
            assert error <= 0.7 * abs(x).max() * gain(abs(w).sum(dtype=float), np.linalg.norm(w), 1.0, w.dtype)


@pytest.fixture
def short_tasks(monkeypatch):
    monkeypatch.setattr(fft, "_TERMS_PER_TASK", 20_000)
    calls.forget()
    yield
    calls.forget()


@pytest.mark.usefixtures("short_tasks")
class TestWorkThatIsLeftToShorterTasks:
    @pytest.mark.parametrize(("x_shape", "w_shape"), [((1, 2, 3000), (3, 2, 200)), ((2, 1, 50, 60), (2, 1, 11, 9))])
    def test_outliers_are_added_once_to_a_residual_in_place(self, x_shape, w_shape):
        rng = np.random.default_rng(0)
        x, w = rng.standard_normal(x_shape, np.float32), rng.standard_normal(w_shape, np.float32)
        x[0, 0, 20:40] = 1e20
        out = rng.standard_normal(definition.conv(x, w).shape, np.float32)
        exact = definition.conv(x, w, residual=out)
        faltung.conv(x, w, residual=out, out=out, algorithm="fft")
        for part in (abs(exact) < 1e9, abs(exact) >= 1e9):
            assert_close(out[part], exact[part])

    @pytest.mark.parametrize("data", ["faint region", "wide range", "no data"])
    def test_doubtful_elements_get_their_sums(self, data):
        FilterCase((120, 130), (21, 19), data, "bell", "float64", seed=3).check()


def test_no_task_can_have_more_than_a_few_billion_terms():
    problem, builder = problem_of(Case("conv", (1, 1, 3000, 3000), (1, 1, 301, 301))), Builder()
    lower(problem, [each and array_buffer(0, each.dtype) for each in problem.arrays], builder, "fft")
    assert problem.flops / 2 / builder.stages[-1].tasks < 2**31


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((1, 256, 128, 128), (256, 256, 15, 15)), ((1, 500, 4000), (500, 500, 65))]
)
def test_packed_weights_stay_in_proportion_to_the_operands(x_shape, w_shape):
    x, w = np.zeros(x_shape, np.float32), np.zeros(w_shape, np.float32)
    assert faltung.Conv(w, padding="same").explain(x).workspace_bytes < 6 * (2 * x.nbytes + w.nbytes)


def test_rounds_of_blocks_give_the_bits_of_one(monkeypatch):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((3, 2, 40_000), np.float32), rng.standard_normal((3, 2, 65), np.float32)
    x[1, :, 5000:9000] = 0
    whole = faltung.conv(x, weight, algorithm="fft")
    monkeypatch.setattr("faltung.cpu.conv.fft._MOST_MARKS", 7)
    calls.forget()
    assert (faltung.conv(x, weight, algorithm="fft") == whole).all()
    calls.forget()
