"""Shapes that are rewritten before they run, and the depthwise tile that reads its input where it lies."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import faltung
from faltung.graph import Network
from support.accuracy import assert_close
from support.cases import Case
from support.generator import random_case
from support.guarded import Guarded, view_strides
from support.onnx_models import normal


def guarded(values, view, at_end):
    return Guarded(values, view_strides(values.shape, view, np.random.default_rng(0)), at_end=at_end).array


def by_pytorch(name, x, w, bias=None, **options):
    tensors = (each if each is None else torch.from_numpy(each.astype(float)) for each in (x, w, bias))
    return getattr(F, f"{name}{x.ndim - 2}d")(*tensors, **options).numpy()


@pytest.mark.parametrize(
    ("name", "x", "w", "options"),
    [
        ("conv", (2, 5, 6, 9), (4, 5, 3, 3), {"padding": 6, "dilation": 6}),
        ("conv", (2, 5, 4), (4, 5, 7), {"padding": 12, "dilation": 4, "stride": 2}),
        ("conv_transpose", (2, 5, 6, 9), (5, 4, 3, 3), {"padding": 6, "dilation": 6}),
        ("conv_transpose", (2, 5, 9), (5, 1, 64), {"stride": 16, "padding": 24}),
        ("conv_transpose", (2, 5, 9), (5, 1, 32), {"stride": 32, "output_padding": 3}),
        ("conv_transpose", (2, 5, 7, 1), (5, 1, 2, 40), {}),
        ("conv_transpose", (2, 5, 7, 1), (5, 3, 2, 9), {"dilation": 2, "padding": 1}),
        ("conv_transpose", (2, 5, 7, 3), (5, 1, 2, 40), {}),
        ("conv_transpose", (2, 4, 2, 7), (4, 2, 17, 2), {"stride": 2, "groups": 2}),
        ("conv_transpose", (3, 20, 2, 2), (20, 18, 4, 4), {}),
        ("conv_transpose", (3, 20, 1, 1), (20, 9, 5, 5), {"groups": 2, "padding": 1}),
    ],
)
@pytest.mark.parametrize(("fused", "view"), [(False, "contiguous"), (True, "contiguous"), (True, "channels_last")])
def test_an_odd_shape_gives_the_defining_sum(name, x, w, options, fused, view):
    x, w = guarded(normal(*x), view, True), guarded(normal(*w), view, False)
    exact = by_pytorch(name, x, w, **options)
    if fused:
        bias, residual = normal(exact.shape[1]), normal(*exact.shape)
        options = options | {"bias": bias, "residual": residual, "activation": "relu"}
        exact = np.maximum(exact + bias.reshape(-1, *[1] * (x.ndim - 2)) + residual, 0)
    assert_close(getattr(faltung, name)(x, w, **options), exact)


@pytest.mark.parametrize(("taps", "stride"), [(64, 16), (32, 32), (20, 50)])
def test_samples_after_the_last_window_have_no_gradient(taps, stride):
    for length in taps + 1, taps + 19, taps + 5 * stride, taps + 5 * stride + 7, taps + 9 * stride - 1:
        Case("conv_grad_input", (2, 1, length), (6, 1, taps), {"stride": stride}).check()


@pytest.mark.parametrize("seed", [pytest.param(n, marks=pytest.mark.slow if n else ()) for n in range(20)])
def test_random_odd_shapes(seed):
    source = random.Random(seed)
    for _ in range(60):
        random_case(source, "odd").check()


@pytest.mark.parametrize("sizes", [(3,), (2, 7), (9, 21), (4, 3, 10)])
@pytest.mark.parametrize(("taps", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (5, 1, 4), (7, 3, 3), (2, 1, 1)])
def test_depthwise_rows_stay_inside_their_array(sizes, taps, stride, padding):
    w, bias, options = (
        normal(32, 1, *[taps] * len(sizes)),
        normal(32),
        {"stride": stride, "padding": padding, "groups": 32},
    )
    for at_end in (False, True):
        x = guarded(normal(2, 32, *sizes), "channels_last", at_end)
        assert_close(
            faltung.conv(x, w, bias, activation="tanh", **options), np.tanh(by_pytorch("conv", x, w, bias, **options))
        )


@pytest.mark.parametrize("outputs", [4, 8, 12, 24, 40])
def test_channels_that_end_in_half_a_vector_touch_nothing_beyond(outputs):
    x, w = guarded(normal(1, 32, 9, 11), "channels_last", True), normal(outputs, 32, 1, 1)
    residual = guarded(normal(1, outputs, 9, 11), "channels_last", True)
    strides = view_strides(residual.shape, "channels_last", np.random.default_rng(0))
    out = Guarded(np.zeros(residual.shape, "f4"), strides, at_end=True, writable=True).array
    faltung.Conv(w, normal(outputs))(x, residual=residual, out=out)
    assert_close(out, by_pytorch("conv", x, w, normal(outputs)) + residual)


def test_a_graph_flushes_subnormal_numbers_only_where_that_is_harmless():
    x, w = np.full((1, 16, 9), 1e-40, "f4"), np.eye(16, dtype="f4")[..., None]
    (logarithm,) = Network(lambda g, x: [g.apply("log", g.conv(x, w))], [None]).run([x])
    (exact,), _ = (Network(lambda g, x: [g.conv(x, w)], [None], each).run([x]) for each in ("exact", "auto"))
    assert np.isfinite(logarithm).all() and (exact == x).all() and (x * np.float32(0.5)).all()
