"""Each convolution kernel against direct summation. Run with the plug-in `relay`."""

import random
from dataclasses import replace

import numpy as np
import pytest
from relay import cuda

import faltung
from faltung.core.dtypes import BY_NAME, FLOAT16
from faltung.core.spec import ConvSpec
from faltung.cuda.kernels import blocks, columns, direct
from support import definition, generator
from support.accuracy import assert_close
from support.cases import Case
from support.guarded import Guarded
from support.quantized import ONE_PER_TILE

each = pytest.mark.parametrize
rng = np.random.default_rng(0)

PASSES = ("conv", "conv_grad_input", "conv_grad_weight")
KERNELS = [
    *((algorithm, function) for algorithm in ("generic", "direct", "depthwise") for function in PASSES),
    ("im2col", "conv"),
    ("col2im", "conv_grad_input"),
]
LAST = ("channels_last", "channels_last")


def small(algorithm, function, **fields):
    w, groups = ((6, 1, 2, 3), 3) if algorithm == "depthwise" else ((6, 2, 2, 3), 2)
    options = {"stride": (1, 2), "padding": 1, "groups": groups} | fields.pop("options", {})
    return Case(function, (2, w[1] * groups, 4, 7), w, options, **{"views": LAST} | fields)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


@each("dtype", ["float16", "bfloat16", "float32", "float64", "uint8", "uint32"])
@each("algorithm,function", KERNELS)
def test_each_kernel_and_type(algorithm, function, dtype):
    has_product = dtype != "uint32" or algorithm in ("generic", "depthwise")
    assert small(algorithm, function, types=(dtype, dtype)).check(algorithm, may_decline=True) == has_product


@each("algorithm,function", KERNELS)
def test_scattered_operands_and_results(algorithm, function):
    assert small(algorithm, function, views=("scattered", "reversed"), out="scattered").check(algorithm)


@each(
    "first,second,dtype",
    [
        ("uint8", "float16", None),
        ("uint8", "float32", None),
        ("float16", "float16", "float32"),
        ("bfloat16", "float16", None),
        ("float32", "float32", "bfloat16"),
        ("int8", "int8", "int32"),
        ("uint8", "int8", "int32"),
        ("uint64", "uint64", None),
    ],
)
def test_mixed_types(first, second, dtype):
    small("direct", "conv", types=(first, second), dtype=dtype, bias="vector", activation="relu").check()


@each("function", ["conv", "conv_grad_weight"])
@each("block", blocks.blocks_for(cuda.gpu_named("cuda"), blocks.DotArithmetic(FLOAT16), FLOAT16), ids=str)
def test_each_block_shape_past_its_edges(block, function, monkeypatch, replanned):
    monkeypatch.setattr(direct, "blocks_for", lambda *_: [block])
    shapes = (1, block.depth, block.rows + 3), (block.columns + 8, block.depth, 3)
    assert Case(function, *shapes, {"padding": 1}, ("float16", "float16"), views=LAST).check("direct")


@each("algorithm", ["generic", "direct", "col2im"])
@each("taps,stride,dilation", [(16, 8, 1), (3, 2, 1), (2, 3, 1), (3, 4, 2), (4, 3, 2)])
def test_transposed_phases(algorithm, taps, stride, dilation):
    options = {"stride": stride, "dilation": dilation, "padding": 1, "output_padding": 1}
    assert Case("conv_transpose", (2, 3, 9), (3, 2, taps), options, bias="vector", views=LAST).check(algorithm)


@each("rank,groups", [(1, 6), (2, 2), (3, 1)])
def test_grouped_transposed(rank, groups):
    options = {"stride": 2, "padding": 1, "output_padding": 1, "dilation": 2, "groups": groups}
    Case("conv_transpose", (1, 6, *[2] * rank), (6, 3, *[3] * rank), options, bias="vector", views=LAST).check()


@each("function", ["conv_transpose_grad_input", "conv_grad_input", "conv_transpose_grad_weight"])
def test_axes_with_different_stride_remainders(function):
    options = {"stride": (4, 3), "padding": (0, 2), "dilation": (1, 2), "groups": 2}
    Case(function, (1, 4, 7, 6), (4, 2, 4, 3), options, views=LAST).check("direct")


def test_a_stride_beyond_the_result():
    Case("conv_grad_input", (1, 2, 3), (2, 2, 2), {"stride": 1000}).check("direct")


@each("function", PASSES)
@each(
    "mode,algorithm",
    [("reflect", "direct"), ("replicate", "depthwise"), ("circular", "direct"), ("symmetric", "generic")],
)
def test_padding_modes(mode, algorithm, function):
    assert small(algorithm, function, options={"padding_mode": mode, "padding": ((0, 2), (3, 1))}).check(algorithm)


@each("dtype,fill", [("float32", 2.5), ("float64", 0.1), ("uint32", 4_000_000_000)])
def test_a_fill_other_than_zero(dtype, fill):
    x, w = np.arange(1, 6, dtype=dtype)[None, None], np.array([[[1, 2, 3]]], dtype)
    result = faltung.ops.dispatch.invoke(
        faltung.ops.conv.CONV, (x, w, None, None), None, ConvSpec(padding=2, fill=fill)
    )
    assert_close(result, definition.conv(np.pad(x, [(0, 0), (0, 0), (2, 2)], constant_values=fill), w))


@each("dtype", ["float32", "float64"])
@each("activation", [*definition.ACTIVATIONS, ("leaky_relu", -0.3)], ids=str)
def test_activations_are_accurate_at_every_scale_and_keep_nan(activation, dtype):
    x = (np.logspace(-6, 2, 9)[:, None] * np.linspace(-3, 3, 30)).astype(dtype)[:, None]
    x[0, 0, 0] = np.nan
    result = faltung.conv(x, np.ones((1, 1, 1), dtype), activation=activation)
    assert np.isnan(result[0, 0, 0])
    for row, exact in zip(result[..., 1:], definition.activate(x[..., 1:].astype(float), activation), strict=True):
        assert_close(row, exact)


@each("algorithm", ["generic", "direct", "depthwise", "im2col"])
def test_a_prepared_layer_adds_into_its_residual(algorithm):
    fused = {"bias": "strided", "residual": "out", "out": "sliced", "activation": "relu6", "prepared": True}
    assert small(algorithm, "conv", **fused).check(algorithm)


def test_rank_four_with_a_scalar_bias():
    assert Case("conv", (1, 2, 3, 3, 2, 4), (3, 2, 2, 2, 1, 2), bias="scalar", views=LAST).check("generic")


def test_a_photo_with_a_float_filter():
    options = {"groups": 3, "padding": "same", "padding_mode": "reflect"}
    Case("conv", (1, 3, 9, 11), (3, 1, 5, 5), options, ("uint8", "float32"), layout="HWC", weight_layout="HWIO").check()


@each("function", PASSES)
def test_an_empty_batch(function):
    Case(function, (0, 3, 5), (2, 3, 3), {"padding": 1, "padding_mode": "reflect"}, out="sliced").check()


@each("special", [np.nan, np.inf, 1e20])
@each("algorithm,function", KERNELS)
def test_a_special_value_reaches_only_the_sums_that_hold_it(algorithm, function, special):
    case = small(algorithm, function, options={"padding": 0})
    first, second, *_ = case.values
    first[0, 0, 1, 2] = special
    result, exact = case.run(algorithm), case.sums(first.astype(float), second.astype(float), None, None)
    ordinary = np.abs(exact) < 1e9
    assert_close(result[ordinary], exact[ordinary])
    np.testing.assert_allclose(result[~ordinary], exact[~ordinary], rtol=1e-5)


@each("algorithm", ["generic", "direct"])
def test_long_sums_of_equal_terms_stay_accurate_and_keep_infinity(algorithm):
    terms = 600 if algorithm == "generic" else 6000
    x = np.full((2, terms, 1), 0.1, np.float32)
    x[1, 0] = np.inf
    result = faltung.conv(x, np.ones((1, terms, 1), np.float32), algorithm=algorithm).ravel()
    np.testing.assert_allclose(result, x.sum(1, float).ravel(), rtol=3e-6)


@each("algorithm", ["generic", "direct", "depthwise"])
def test_a_weight_gradient_in_several_pieces(algorithm):
    assert Case(
        "conv_grad_weight", (3, 2, 1700 if algorithm != "direct" else 170), (2, 1, 2), {"groups": 2}, views=LAST
    ).check(algorithm)


@each("algorithm,function", [("im2col", "conv"), ("col2im", "conv_transpose")])
def test_columns_go_through_in_bounded_parts(algorithm, function, monkeypatch, replanned):
    monkeypatch.setattr(columns, "MOST_COLUMN_BYTES", 700)
    case = Case(function, (5, 2, 9), (2, 2, 3), bias="vector", residual="sliced", out="reversed")
    assert case.check(algorithm)
    assert not replace(case, x=(1, 2, 99)).check(algorithm, may_decline=True)


# The input's shape, taps, stride, dilation, padding and the channel multiplier.
DEPTHWISE = [
    ((1, 1, 1, 1), (1, 1), 1, 1, ((0, 0), (0, 0)), 1),
    ((2, 5, 7, 9), (3, 3), 1, 1, ((1, 1), (1, 1)), 1),
    ((3, 3, 9, 11), (2, 3), (2, 1), (2, 1), ((0, 1), (2, 0)), 2),
    ((2, 4, 5, 7), (3, 2), 2, 2, ((3, 0), (0, 2)), 1),
    ((2, 3, 32, 64), (3, 3), 1, 1, ((1, 1), (1, 1)), 1),
    ((1, 35, 6, 7), (5, 2), 1, 1, ((1, 1), (1, 1)), 1),
]
FIRST_ORDER, LAST_ORDER = (0, 1, 2, 3), (0, 2, 3, 1)


def laid_out(values, order, gap):
    strides = faltung.core.tensor.TensorDesc.dense(values.shape, BY_NAME["float32"], order).strides
    return Guarded(values.astype(np.float32), [stride * gap for stride in strides], writable=True)


@each("x_order,y_order,gap", [(LAST_ORDER, LAST_ORDER, 1), (FIRST_ORDER, FIRST_ORDER, 1), (LAST_ORDER, FIRST_ORDER, 2)])
@each("shape,taps,stride,dilation,padding,multiplier", DEPTHWISE)
def test_the_depthwise_weight_gradient_is_exact(
    shape, taps, stride, dilation, padding, multiplier, x_order, y_order, gap
):
    """Sums of products of eighths are exact in float32."""
    options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": shape[1]}
    w_shape = (shape[1] * multiplier, 1, *taps)
    x, y = (
        rng.integers(-8, 9, each) / 8 for each in (shape, definition.output_shape(False, shape, w_shape, **options))
    )
    out = laid_out(np.full(w_shape, 99), (2, 3, 0, 1), gap)
    operands = laid_out(y, y_order, gap).array, laid_out(x, x_order, gap).array
    faltung.conv_grad_weight(*operands, w_shape, algorithm="depthwise", out=out.array, **options)
    np.testing.assert_array_equal(out.array, definition.conv_grad_weight(y, x, w_shape, **options))
    out.assert_gaps_untouched()


def test_depthwise_declines_a_dense_layer():
    assert not small("direct", "conv_grad_weight").check("depthwise", may_decline=True)


@each("transposed", [False, True])
def test_a_stream_equals_the_whole(transposed):
    x, w, bias, options = normal(1, 2, 31), normal(2, 2, 5), normal(2), {"stride": 3, "padding": 2, "dilation": 2}
    stream = (faltung.ConvTranspose if transposed else faltung.Conv)(w, bias, **options).stream()
    parts = [stream.push(chunk) for chunk in np.split(x, [1, 1, 14], axis=2)] + [stream.flush()]
    exact = (definition.conv_transpose if transposed else definition.conv)(x, w, bias, **options)
    assert_close(np.concatenate(parts, axis=2), exact)


@each("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 300))])
def test_random_geometry_types_and_strides(seed, monkeypatch):
    monkeypatch.setitem(generator.PRODUCTS, "small", 3000)
    generator.random_case(random.Random(seed)).check()


@each("function", PASSES)
def test_float32_drops_to_tf32_only_when_asked(function):
    case = small("direct", function)
    first, second, *_ = case.values
    rest = () if function == "conv" else (getattr(case, case.roles[2]),)
    results = (
        getattr(faltung, function)(first, second, *rest, **case.options, algorithm="direct", tf32=tf32)
        for tf32 in (False, True)
    )
    errors = [np.linalg.norm(result - case.expected[0]) / np.linalg.norm(result) for result in results]
    assert errors[0] < 1e-6 and 1e-4 < errors[1] < 2e-3


@each("function", PASSES)
@each(
    "dtype,x,w,options",
    [
        ("float16", (2, 10, 2, 4), (6, 5, 1, 1), {"groups": 2}),
        ("float32", (3, 40, 2, 6), (12, 40, 1, 1), {}),
        ("float32", (2, 6, 3, 5), (10, 3, 1, 1), {"groups": 2}),
        ("float32", (2, 8, 5, 4), (4, 8, 1, 1), {"stride": 2, "padding": 1}),
        ("float32", (2, 64, 3, 4), (5, 64, 2, 2), {"padding": 1, "padding_mode": "reflect"}),
    ],
)
def test_channels_first_operands_that_are_read_where_they_lie(dtype, x, w, options, function):
    """Small whole numbers are exact in half precision and in TF32."""
    case = Case(function, x, w, options)
    first, second = (rng.integers(-3, 4, each.shape).astype(dtype) for each in case.values[:2])
    rest = () if function == "conv" else (getattr(case, case.roles[2]),)
    result = getattr(faltung, function)(first, second, *rest, **options, algorithm="direct", tf32=True)
    np.testing.assert_array_equal(result, case.sums(first.astype(float), second.astype(float), None, None))


@each("function", ["conv", "conv_transpose"])
def test_a_few_long_sums_are_split_and_still_fused(function, monkeypatch, replanned):
    monkeypatch.setattr(direct, "LAUNCH_CYCLES", 0)
    case = Case(function, (1, 520, 5), (8, 520, 3), {"padding": 1}, views=LAST)
    case = replace(case, w=(520, 8, 3)) if case.transposed else case
    assert replace(case, bias="vector", residual="sliced", activation="silu").check("direct")
    assert (
        faltung.explain(*case.values[:2], transposed=case.transposed, padding=1, algorithm="direct").workspace_bytes > 0
    )


@each("views", [LAST, ("contiguous",) * 2])
@each("function", PASSES)
@each("taps,stride,dilation", [(11, 1, 1), (5, 2, 1), (9, 3, 2)])
def test_a_nan_stays_out_of_the_other_sums_of_its_strip(taps, stride, dilation, function, views):
    case = Case(function, (1, 4, 38), (4, 1, taps), {"stride": stride, "dilation": dilation, "groups": 4}, views=views)
    first, second, *_ = case.values
    (second if function == "conv_grad_weight" else first)[0, np.arange(4), [0, 5, -3, -1]] = np.nan
    exact = case.sums(first.astype(float), second.astype(float), None, None)
    np.testing.assert_allclose(case.run("depthwise"), exact, atol=1e-5)


@each("number", [0, 3, 4])
def test_quantised_layers_give_the_bits_of_the_definition(number):
    case = ONE_PER_TILE[number][1]
    assert replace(case, x=(1, case.x[1], *[4] * (len(case.x) - 2)), activation="relu6").check()
