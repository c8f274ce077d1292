"""Networks whose products may round their factors to bfloat16."""

import numpy as np
import pytest

from faltung.core.dtypes import BFLOAT16
from faltung.core.precision import Operands
from faltung.cpu.machine import current_machine, gains_by_bfloat16
from faltung.graph import Network
from faltung.graph.ops.conv import ConvWeightGradient
from support.accuracy import assert_close
from support.onnx_models import normal

needs_vectors = pytest.mark.skipif(not current_machine().has_bfloat16_vectors, reason="no fast vdpbf16ps")


def rounded(array):
    return array.astype(BFLOAT16).astype(np.float32)


def run(body, *arrays, operands=Operands.BFLOAT16, declared=None):
    """Return the result of `body(graph, *inputs)`, and the steps that computed it."""

    def build(graph, *inputs):
        graph.operands = operands
        return [body(graph, *inputs)]

    network = Network(build, declared or [array.shape for array in arrays])
    return *network.run(list(arrays)), network.steps()


def defined(body, *arrays):
    return run(body, *arrays, operands=Operands.STRICT)[0].astype(np.float64)


def channels_last(*shape):
    return np.moveaxis(normal(shape[0], *shape[2:], shape[1]), -1, 1)


@needs_vectors
@pytest.mark.parametrize(
    ("method", "weight", "options"),
    [
        ("conv", (72, 70, 1, 1), {}),
        ("conv", (64, 70, 3, 3), {"stride": 2, "padding": (1, 1)}),
        ("conv_transpose", (70, 64, 2, 2), {"stride": 2}),
    ],
)
def test_factors_are_rounded_to_nearest_even_and_summed_in_float32(method, weight, options):
    x, weight = channels_last(1, 70, 13, 15), normal(*weight)
    x[0, :2, 0, 0] = 1 + 2.0**-8, 1 + 3 * 2.0**-8
    options = options | ({"padding": [options["padding"]] * 2} if "padding" in options else {})
    y, _ = run(lambda g, x: getattr(g, method)(x, weight, **options), x)
    assert_close(y, defined(lambda g, x: getattr(g, method)(x, rounded(weight), **options), rounded(x)))


@needs_vectors
@pytest.mark.parametrize(("batch", "taps", "make"), [(5, 1, channels_last), (8, 3, channels_last), (3, 3, normal)])
def test_a_weight_gradient_pairs_the_items_of_any_batch(batch, taps, make):
    x, gradient = make(batch, 97, 25, 29), make(batch, 128, 13, 15)

    def body(g, x, gradient):
        layer = g.conv(x, np.zeros((128, 97, taps, taps), "f4"), stride=2, padding="same").op
        return g.add(ConvWeightGradient(layer.axes, 1, operands=g.operands), x, gradient)

    y, _ = run(body, x, gradient, declared=[(None, 97, None, None), (None, 128, None, None)])
    assert_close(y, defined(body, rounded(x), rounded(gradient)))


@pytest.mark.parametrize("channels", [64, 65])
def test_nan_and_zeros_stay_in_their_windows(channels):
    x, weight = channels_last(1, channels, 12, 12), normal(64, channels, 1, 1)
    x[0, 0, 3, 4], x[0, :, 5, 5] = np.nan, 0
    y, _ = run(lambda g, x: g.conv(x, weight), x)
    assert np.isnan(y[0, :, 3, 4]).all()
    assert np.isnan(y).sum() == 64
    assert not y[0, :, 5, 5].any()


def test_an_activation_is_narrow_only_if_all_its_readers_round_it():
    x, weights = normal(1, 50, 64), [normal(64, 64) / 8 for _ in range(3)]

    def body(g, x):
        kept = g.apply("relu", g.linear(g.layer_norm(x, (-1,), 1e-5), weights[0]))
        return g.apply("add", g.linear(g.apply("relu", g.linear(kept, weights[1])), weights[2]), kept)

    y, steps = run(body, x)
    narrow = ["float32 to bfloat16", "bfloat16 to float32"] * 2
    assert [step.dtype for step in steps] == (narrow if gains_by_bfloat16() else ["float32"] * 4)
    expected = defined(body, x)
    assert np.linalg.norm(y - expected) < (1e-2 if gains_by_bfloat16() else 1e-5) * np.linalg.norm(expected)


@needs_vectors
@pytest.mark.parametrize(("rows", "depth", "columns"), [(9, 1, 17), (37, 131, 50), (20, 300, 200)])
def test_matmul_rounds_both_operands_at_any_size(rows, depth, columns):
    a, b = normal(2, rows, depth), normal(2, depth, columns)
    y, _ = run(lambda g, a, b: g.matmul(a, b), a, b, declared=[None, None])
    assert_close(y, rounded(a).astype(float) @ rounded(b))


@needs_vectors
@pytest.mark.parametrize(("keys", "causal"), [(131, None), (60, 0)])
def test_attention_rounds_its_weights_too(keys, causal):
    q, k, v = rounded(normal(2, 60, 21)), rounded(normal(2, keys, 21)), rounded(normal(2, keys, 24))

    def body(g, *inputs):
        return g.attention(*inputs, causal=causal)

    y, expected = run(body, q, k, v)[0], defined(body, q, k, v)
    assert 1e-5 < np.linalg.norm(y - expected) / np.linalg.norm(expected) < 2.0**-8
