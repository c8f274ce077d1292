import pickle
import random
from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung.cpu.conv.direct import AmxSchedule
from support import definition
from support.cases import Case
from support.quantized import ONE_PER_TILE, QuantizedCase, quantize, random_quantized_case

each = pytest.mark.parametrize
X, W = np.full((1, 2, 5), 7, np.uint8), np.ones((3, 2, 2), np.int8)
PLAIN = {"x_scale": 0.5, "x_zero_point": 3, "weight_scale": 0.25, "out_scale": 0.5, "out_zero_point": 9}


@each("algorithm,case", [*ONE_PER_TILE, ("generic", ONE_PER_TILE[3][1]), ("im2col", ONE_PER_TILE[2][1])], ids=str)
def test_each_tile_gives_the_bits_of_the_definition(algorithm, case):
    assert case.check(algorithm)


@each(
    "case",
    [
        QuantizedCase((1, 64, 20, 37), (80, 64, 3, 3), {"padding": 1}, extreme=True),
        QuantizedCase((3, 23, 7, 7), (9, 23, 1, 1), types=("int8", "int8", "int8"), prepared=False),
        QuantizedCase((2, 96, 61), (34, 48, 5), {"groups": 2, "stride": 2, "dilation": 3}, views=("contiguous",) * 3),
        QuantizedCase((1, 6144, 3, 50), (32, 6144, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
    ],
    ids=str,
)
def test_layers_that_suit_matrix_registers(case, monkeypatch):
    """Where the processor has none, the vector tiles must give the same."""
    monkeypatch.setattr(AmxSchedule, "cost", 0)
    assert case.check("direct")


@each("seed", range(8))
def test_random_geometry_types_and_strides(seed):
    assert random_quantized_case(random.Random(seed)).check()


@each("channels,stride,extreme", [(16, 1, False), (64, 1, True), (512, 1, True), (32, 2, True)])
def test_winograd_is_exact_up_to_the_largest_sums(channels, stride, extreme):
    case = QuantizedCase((1, channels, 14, 13), (16, channels, 3, 3), {"padding": 1, "stride": stride}, extreme=extreme)
    is_x86 = faltung.cpu.jit.current_target().is_x86 if case.check() else None
    for seed in range(3):
        assert replace(case, seed=seed, symmetric=seed < 2).check("winograd", may_decline=True) == is_x86


@each("types", [("uint8", "int8"), ("int8", "int8"), ("int16", "uint8")])
@each("function", ["conv", "conv_transpose"])
def test_plain_bytes_take_the_same_tiles(function, types):
    options = {"padding": 1, "stride": 1 + (function != "conv")}
    case = Case(function, (1, 18, 9, 9), (18, 18, 3, 3), options, types, "int32", ("channels_last",) * 2, "vector")
    assert case.check("direct")


def test_ties_round_to_even_before_the_zero_point_is_added():
    x, scales = np.array([[1, 3, 5, 7]], np.uint8), PLAIN | {"x_zero_point": 0, "weight_scale": 0.5}
    assert faltung.conv_quantized(x, np.ones((1, 1, 1), np.int8), **scales).tolist() == [[9, 11, 11, 13]]


@each("activation", ["silu", "sigmoid", "hardswish", ("leaky_relu", 0.25)], ids=str)
def test_an_activation_sees_the_real_sum(activation):
    x = np.arange(256, dtype=np.uint8)[None]
    scales = {"x_scale": 1 / 16, "x_zero_point": 128, "weight_scale": 1, "out_scale": 0.0371, "out_zero_point": 40}
    result = faltung.conv_quantized(x, np.ones((1, 1, 1), np.int8), activation=activation, **scales)
    exact = definition.activate((x - 128.0) / 16, activation) / 0.0371
    np.testing.assert_array_equal(result, quantize(exact, 40, np.uint8))


def test_layouts_place_the_scales_of_the_output_channels():
    x, w, bias, scales, exact = QuantizedCase((2, 5, 6, 7), (4, 5, 3, 2), symmetric=False).operands_and_result()
    layouts = {"layout": "NHWC", "weight_layout": "HWIO"}
    result = faltung.conv_quantized(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0), bias, **scales, **layouts)
    np.testing.assert_array_equal(result.transpose(0, 3, 1, 2), exact)


def test_a_layer_keeps_a_snapshot_and_pickles():
    x, w, bias, scales, exact = QuantizedCase((1, 8, 30), (8, 8, 3)).operands_and_result()
    layer = faltung.QuantizedConv(w, bias, **scales)
    w[:], bias[:], scales["weight_scale"][:] = 0, 0, 1
    for each_layer in (layer, pickle.loads(pickle.dumps(layer))):
        np.testing.assert_array_equal(each_layer(x), exact)
    assert layer.explain(x).flops == 2 * w.size * 28


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    result = faltung.conv_quantized(torch.from_numpy(X), torch.from_numpy(W), **PLAIN | {"x_scale": torch.tensor(0.5)})
    assert result.dtype == torch.uint8 and (result == 13).all()


@each(
    "change,message",
    [
        ({"x_scale": 0}, "x_scale holds 0.0"),
        ({"out_scale": np.inf}, "out_scale holds inf"),
        ({"weight_scale": [1, np.nan, 1]}, "weight_scale holds nan"),
        ({"weight_scale": [1, 1]}, r"shape \(3,\), one for each output channel"),
        ({"x_scale": [1, 1]}, "must be a scalar"),
        ({"x_scale": 1e30, "out_scale": 1e-30}, "too large for float32"),
        ({"x_zero_point": -1}, "uint8 runs from 0 to 255"),
        ({"out_zero_point": 200, "dtype": np.int8}, "int8 runs from -128 to 127"),
        ({"weight_zero_point": 0.5}, "must be of integers"),
        ({"dtype": np.int32}, "must be int8 or uint8"),
        ({"bias": np.ones(3)}, "bias has type float64"),
        ({"bias": 2**31 - 100}, "int32 does not hold"),
        ({"x": X.astype(np.float32)}, "x has type float32"),
        ({"weight": W.astype(np.int16)}, "weight has type int16"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_named(change, message):
    with pytest.raises(faltung.FaltungError, match=message):
        faltung.conv_quantized(**{"x": X, "weight": W} | PLAIN | change)


def test_a_long_sum_is_refused_only_if_its_weights_could_overflow():
    x, scales = np.full((1, 70_000, 1), 255, np.uint8), PLAIN | {"x_zero_point": 0, "weight_scale": 2.0**-20}
    assert faltung.conv_quantized(x, np.full((1, 70_000, 1), 10, np.int8), **scales).item() == 9 + 170
    with pytest.raises(faltung.ShapeError, match="int32 does not hold"):
        faltung.conv_quantized(x, np.full((1, 70_000, 1), 127, np.int8), **scales)
