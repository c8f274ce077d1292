"""Mistakes that a fusing engine invites, each with the result that ONNX specifies."""

import numpy as np
import pytest

from support.onnx_models import by_runtime, check, normal, parse

X = {"x": normal(1, 8, 7, 7)}
W = normal(8, 8, 3, 3)
NORM = {"s": normal(8), "b": normal(8, seed=1), "m": normal(8, seed=2), "v": abs(normal(8, seed=3)) + 1}


def model(body, inputs="float[n, 8, h, w] x", outputs="float[a, b, c, d] y", **constants):
    return parse(f"case ({inputs}) => ({outputs}) {{ {body} }}", **constants)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_zeros_before_a_pool_count_as_samples(pool):
    body = f"p = Pad(x, pads) y = {pool} <kernel_shape = [3, 3], pads = [1, 0, 0, 1]> (p)"
    check(model(body, pads=[0, 0, 1, 1, 0, 0, 1, 1]), {"x": -abs(X["x"])})


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_negative_padding_crops_before_a_convolution_pads(mode):
    body = f'p = Pad <mode = "{mode}"> (x, pads) y = Conv <pads = [1, 1, 1, 1]> (p, k)'
    check(model(body, pads=[0, 0, -1, 2, 0, 0, 1, -2], k=W), X, oracle=by_runtime)


def test_a_norm_scales_the_outputs_of_a_grouped_transposed_layer():
    body = "c = ConvTranspose <group = 2, strides = [2, 2]> (x, k) y = BatchNormalization(c, s, b, m, v)"
    check(model(body, k=normal(8, 4, 3, 3), **NORM), X, oracle=by_runtime)


def test_a_shared_weight_takes_each_norm_once():
    body = "c = Conv(x, k) n = BatchNormalization(c, s, b, m, v) d = Conv(n, k) y = BatchNormalization(d, b, s, m, v)"
    check(model(body, k=W, **NORM), X)


def test_a_fused_value_can_be_returned_and_used_twice():
    body = "c = Conv <pads = [1, 1, 1, 1]> (x, k) r = Relu(c) t = Mul(c, r) y = Concat <axis = 1> (r, t, r)"
    check(model(body, outputs="float[a, b, c, d] y, float[a, 8, c, d] c, float[a, 8, c, d] r", k=W), X)


@pytest.mark.parametrize("shape", [(8,), (8, 1), (8, 1, 1), (8, 1, 1, 1)])
@pytest.mark.parametrize("operator", ["Add", "Mul"])
def test_only_a_constant_along_the_channels_is_a_bias(operator, shape):
    check(model(f"c = Conv(x, k) y = {operator}(c, o)", k=W, o=normal(*shape)), {"x": normal(1, 8, 10, 10)})


@pytest.mark.parametrize("bounds", ["low", '"", high', "low, high", "high, low"])
def test_clip_keeps_each_bound(bounds):
    body = f"c = Conv(x, k) r = Relu(c) y = Clip(r, {bounds})"
    check(model(body, k=W, low=np.float32(0.5), high=np.float32(6)), X)


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil", None])
def test_resize_has_every_mode(coordinates, rounding):
    mode = f'nearest_mode = "{rounding}"' if rounding else 'mode = "linear"'
    body = f'y = Resize <coordinate_transformation_mode = "{coordinates}", {mode}> (x, "", scales)'
    feeds = {"x": normal(1, 8, 2, 6)}, {"x": normal(1, 8, 10, 8)}
    check(model(body, scales=np.float32([1, 1, 0.5, 2])), *feeds, oracle=by_runtime)


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("node", ["Conv {} (x, k)", "MaxPool {} (x)", "ConvTranspose {} (x, k)"])
def test_named_padding_follows_the_size(node, padding):
    body = "y = " + node.format(f'<auto_pad = "{padding}", strides = [2, 3], kernel_shape = [3, 3]>')
    feeds = [{"x": normal(1, 8, size, size + 1)} for size in (8, 9, 10)]
    check(model(body, k=W), *feeds, oracle=by_runtime)


def test_no_step_overwrites_an_input_or_a_value_that_is_still_needed():
    body = "r = Relu(x) c = Conv <pads = [1, 1, 1, 1]> (r, k) s = Add(r, c) t = Add(s, x) y = Mul(t, r)"
    x = X["x"].copy()
    x.flags.writeable = False
    check(model(body, k=W), {"x": x}, {"x": x})
    assert (x == X["x"]).all()


def test_a_residual_may_broadcast_in_some_calls():
    inputs, body = "float[n, 8, h, w] x, float[e, f, g, i] r", "c = Conv(x, k) y = Add(c, r)"
    shapes = (1, 8, 5, 5), (1, 8, 1, 5), (1, 1, 5, 1), (3, 8, 5, 5), (1, 8, 5, 5)
    check(model(body, inputs, k=W), *({**X, "r": normal(*shape)} for shape in shapes))
