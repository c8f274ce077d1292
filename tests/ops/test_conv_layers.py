import copy
import pickle

import numpy as np
import pytest
import torch

import faltung
from support import definition
from support.accuracy import assert_close

RNG = np.random.default_rng(0)
W, BIAS = RNG.standard_normal((8, 8, 3), np.float32), RNG.standard_normal(8, np.float32)
X = RNG.standard_normal((3, 8, 700), np.float32)

pytestmark = pytest.mark.parametrize(
    ("kind", "exact"), [(faltung.Conv, definition.conv), (faltung.ConvTranspose, definition.conv_transpose)]
)


def test_a_layer_snapshots_its_weights_and_options(kind, exact):
    w, bias, stride = W.copy(), BIAS.copy(), [2]
    layer = kind(w, bias, stride=stride)
    w[...], bias[...], stride[0] = 0, 0, 3
    assert_close(layer(X), exact(X, W, BIAS, stride=2))


def test_a_layer_takes_any_batch_length_layout_and_type_in_turn(kind, exact):
    layer = kind(W, BIAS, stride=2)
    last = X.swapaxes(1, 2).copy().swapaxes(1, 2)
    for x in (X, X[:1, :, :3], last, X[:0], X.astype(float), X[:, :, ::-1], X) * 2:
        assert_close(layer(x), exact(x, W, BIAS, stride=2))


def test_layers_of_one_shape_keep_their_own_weights(kind, exact):
    for w, layer in [(w, kind(w, stride=2)) for w in (W, -2 * W)] * 2:
        assert_close(layer(X), exact(X, w, stride=2))


def test_weights_that_require_a_gradient_are_constants(kind, exact):
    result = kind(torch.tensor(W, requires_grad=True), stride=2)(torch.from_numpy(X))
    assert not result.requires_grad
    assert_close(result.numpy(), exact(X, W, stride=2))


def test_a_pickle_holds_the_weights_and_options_alone(kind, exact):
    layer = kind(W, BIAS, stride=2)
    layer(X)
    stored = pickle.dumps(layer)
    assert len(stored) < W.nbytes + BIAS.nbytes + 600
    for clone in (pickle.loads(stored), copy.deepcopy(layer)):
        assert_close(clone(X), exact(X, W, BIAS, stride=2))


def test_bad_options_are_refused_when_the_layer_is_made(kind, exact):
    for options in ({"groups": 3}, {"stride": 0}, {"bias": np.ones(3)}, {"activation": "swish"}, {"layout": "NHWC"}):
        with pytest.raises(faltung.ShapeError):
            kind(W, **options)
    with pytest.raises(TypeError, match="no option 'strides'"):
        kind(W, strides=2)


def test_a_huge_stride_is_judged_by_the_real_input(kind, exact):
    x = X[:1, :, : 3 if kind is faltung.Conv else 1]
    assert_close(kind(W, stride=100_000)(x), exact(x, W, stride=100_000))


def test_a_repeated_shape_still_tracks_gradients_and_keeps_the_array_kind(kind, exact):
    layer, tensor = kind(W), torch.from_numpy(X)
    for x in (X, X, X, tensor, tensor, tensor, X):
        assert type(layer(x)) is type(x)
    assert layer(tensor.clone().requires_grad_()).requires_grad
    assert_close(layer(tensor.neg()._neg_view()).numpy(), exact(X, W))
