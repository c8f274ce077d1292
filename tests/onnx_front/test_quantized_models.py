"""Scales are powers of two wherever bits are compared, so that the float definition has no rounding of its own."""

import logging

import numpy as np
import onnx
import pytest

import faltung
from support.onnx_models import by_reference, by_runtime, check, normal, parse, session_of

each = pytest.mark.parametrize
rng = np.random.default_rng(0)
HALF, EIGHTH, ONE = np.float32(0.5), np.float32(0.125), np.float32(1)


def draw(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def powers(count):
    return np.float32(2.0 ** rng.integers(-11, -8, count))


def types_of(session):
    return {step.dtype for step in session.report().steps}


@each("dtype,zero", [("uint8", 101), ("int8", -125)])
@each(
    "layer,shape,axis,channels",
    [
        ("Conv <pads = [1, 2, 0, 1]>", (16, 8, 3, 3), 0, 16),
        ("Conv <pads = [1, 1, 1, 1], group = 8>", (8, 1, 3, 3), 0, 8),
        ("ConvTranspose <strides = [2, 2], pads = [1, 1, 0, 0]>", (8, 8, 3, 3), 1, 8),
        ("ConvTranspose <group = 2>", (8, 6, 2, 2), 1, 12),
    ],
)
def test_a_layer_runs_in_integers(layer, shape, axis, channels, dtype, zero):
    text = f"""layer ({dtype}[n, 8, h, w] x) => ({dtype}[n, c, a, b] y) {{
        real = DequantizeLinear(x, half, zero)
        weight = DequantizeLinear <axis = {axis}> (w, scales, zeros)
        bias = DequantizeLinear <axis = 0> (b, bias_scales)
        sums = {layer} (real, weight, bias)
        clipped = Clip(sums, low, high)
        y = QuantizeLinear(clipped, half, zero)
    }}"""
    scales, zero = powers(shape[axis]), np.array(zero, dtype)
    numbers = {"w": draw("int8", *shape), "zeros": draw("int8", shape[axis]) // 8, "low": -3 * HALF, "high": 71 * HALF}
    bias = {"b": rng.integers(-9999, 9999, channels, np.int32), "bias_scales": np.resize(scales, channels) * HALF}
    model = parse(text, half=HALF, zero=zero, scales=scales, **numbers, **bias)
    session = check(model, {"x": draw(dtype, 1, 8, 9, 11)}, {"x": draw(dtype, 2, 8, 5, 4)}, oracle=by_runtime)
    assert types_of(session) == {dtype} and len(session.report().steps) == 1


@each("axis,scales", [(1, powers(4)), (0, np.float32([0, 1, -1, 2**-9]))], ids=["input channels", "zero and negative"])
def test_other_scales_run_as_the_float_definition(axis, scales):
    text = f"""layer (uint8[1, 4, 9] x) => (uint8[1, 4, 8] y) {{
        real = DequantizeLinear(x, half, zero)
        weight = DequantizeLinear <axis = {axis}> (w, scales)
        sums = Conv(real, weight)
        y = QuantizeLinear(sums, half, zero)
    }}"""
    check(
        parse(text, half=HALF, zero=np.uint8(77), scales=scales, w=draw("int8", 4, 4, 2)), {"x": draw("uint8", 1, 4, 9)}
    )


def test_a_scale_of_the_wrong_length_names_its_node():
    text = "model (uint8[1, 4, 9] x) => (float[1, 4, 9] y) { [culprit] y = DequantizeLinear(x, scales) }"
    with pytest.raises(faltung.FaltungError, match=r"culprit.*one for each index of axis 1"):
        session_of(parse(text, scales=powers(3))).run(None, {"x": draw("uint8", 1, 4, 9)})


def test_sums_that_could_pass_32_bits_are_right():
    text = """layer (uint8[1, 70000, 1] x) => (float[1, 1, 1] y) {
        real = DequantizeLinear(x, one)
        weight = DequantizeLinear(w, one)
        y = Conv(real, weight)
    }"""
    session = session_of(parse(text, one=ONE, w=np.full((1, 70000, 1), 127, np.int8)))
    (y,) = session.run(None, {"x": np.full((1, 70000, 1), 255, np.uint8)})
    assert y.item() == pytest.approx(70000 * 127 * 255, rel=1e-5)


@each(
    "body",
    [
        "r = Identity(a)",
        "r = Relu(a)",
        "s = Sigmoid(a) q = QuantizeLinear(s, fine, zero) g = DequantizeLinear(q, fine, zero) r = Mul(a, g)",
        "q = QuantizeLinear(a, coarse, other) r = DequantizeLinear(q, coarse, other)",
        "r = Add(a, b)",
        "r = Concat <axis = 1> (a, b)",
        "r = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (a)",
        "r = Resize(a, , twice)",
        "r = Pad(a, pads)",
        "r = Transpose <perm = [0, 2, 3, 1]> (b)",
    ],
)
def test_activations_stay_bytes(body):
    text = f"""model (uint8[1, 20, 7, 9] x, int8[1, 20, 7, 9] z) => (uint8[] y) {{
        a = DequantizeLinear(x, eighth, zero)
        b = DequantizeLinear(z, half, other)
        {body}
        y = QuantizeLinear(r, quarter, zero)
    }}"""
    scales = {"eighth": EIGHTH, "half": HALF, "quarter": HALF / 2, "fine": HALF / 64, "coarse": ONE}
    others = {"twice": np.float32([1, 1, 2, 2]), "pads": np.array([0, 0, 1, 2, 0, 0, 2, 1])}
    model = parse(text, zero=np.uint8(101), other=np.int8(-3), **scales, **others)
    feed = {"x": draw("uint8", 1, 20, 7, 9), "z": draw("int8", 1, 20, 7, 9)}
    assert "float" not in str(types_of(check(model, feed, oracle=by_runtime)))


def test_the_operator_form_gives_the_bits_of_the_function():
    text = """layer (int8[1, 8, 9, 9] x) => (uint8[1, 16, 9, 9] y) {
        y = QLinearConv <pads = [1, 1, 1, 1]> (x, x_scale, x_zero_point, w, weight_scale, weight_zero_point,
                                              out_scale, out_zero_point, b)
    }"""
    scales = {"x_scale": np.float32(0.0371), "weight_scale": powers(16) * 1.13, "out_scale": np.float32(0.0713)}
    scales |= {"x_zero_point": np.int8(-9), "weight_zero_point": draw("uint8", 16), "out_zero_point": np.uint8(131)}
    x, w, b = draw("int8", 1, 8, 9, 9), draw("uint8", 16, 8, 3, 3), rng.integers(-9999, 9999, 16, np.int32)
    (y,) = session_of(parse(text, w=w, b=b, **scales)).run(None, {"x": x})
    np.testing.assert_array_equal(y, faltung.conv_quantized(x, w, b, padding=1, dtype=np.uint8, **scales))


@each("operator,w", [("ConvInteger <pads = [1, 1]>", (16, 600, 3)), ("MatMulInteger", (600, 16))])
def test_integer_products_keep_all_32_bits_under_a_zero_point_that_is_fed(operator, w):
    text = f"layer (uint8[2, 600, 600] x, uint8 zero) => (int32[] y) {{ y = {operator} (x, w, zero, low) }}"
    model = parse(text, w=draw("uint8", *w) | 192, low=np.uint8(3))
    feeds = [{"x": draw("uint8", 2, 600, 600) | 192, "zero": np.array(zero, np.uint8)} for zero in (1, 250)]
    assert check(model, *feeds).run(None, feeds[0])[0].max() > 2**24


NETWORK = """network (float[1, 3, h, w] x) => (float[1, 10] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem, shift)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1], group = 16> (b, depthwise)
    gate = Sigmoid(c)
    d = Mul(c, gate)
    e = Add(b, d)
    f = LeakyRelu(e)
    g = Concat <axis = 1> (f, b)
    h = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (g)
    i = AveragePool <kernel_shape = [2, 2]> (h)
    j = GlobalAveragePool(i)
    k = Flatten(j)
    l = Gemm <transB = 1> (k, head, last)
    m = MatMul(l, mix)
    y = Softmax(m)
}"""


@each("form", ["QDQ", "QOperator", "dynamic"])
def test_what_the_runtime_s_quantiser_writes_is_all_ours(form, tmp_path, caplog):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([{"x": normal(1, 3, 12, 12)}])

        def get_next(self):
            return next(self.feeds, None)

    caplog.set_level(logging.ERROR)
    shapes = {"stem": (16, 3, 3, 3), "shift": (16,), "depthwise": (16, 1, 3, 3), "head": (12, 32), "last": (12,)}
    weights = {name: normal(*shape) / 4 for name, shape in (shapes | {"mix": (12, 10)}).items()}
    onnx.save(parse(NETWORK, **weights), file := tmp_path / "model.onnx")
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(file, file, weight_type=unsigned)
    else:
        # With 7-bit weights the runtime's own sums do not saturate, so it can be the oracle.
        options = {"per_channel": True, "activation_type": unsigned, "reduce_range": True}
        quantization.quantize_static(file, file, Samples(), quantization.QuantFormat[form], **options)
    feeds = {"x": normal(1, 3, 12, 12)}, {"x": normal(1, 3, 9, 14)}
    session = check(onnx.load(file), *feeds, oracle=by_runtime, tolerance=0.03)
    assert all("int8" in step.dtype for step in session.report().steps if step.operation.startswith("conv"))


def test_a_quantised_network_streams():
    text = """model (uint8[1, 8, t] x) => (float[1, 8, u] y) {
        a = DequantizeLinear(x, half, zero)
        weight = DequantizeLinear <axis = 0> (w, scales)
        b = Conv <pads = [2, 1]> (a, weight)
        c = QuantizeLinear(b, half, zero)
        d = DequantizeLinear(c, half, zero)
        y = Conv <pads = [1, 1], dilations = [2]> (d, weight)
    }"""
    model, x = (
        parse(text, half=HALF, zero=np.uint8(99), scales=powers(8), w=draw("int8", 8, 8, 3)),
        draw("uint8", 1, 8, 40),
    )
    stream = session_of(model).stream()
    parts = [*(stream.push(chunk) for chunk in np.split(x, [1, 17], 2)), stream.flush()]
    np.testing.assert_array_equal(np.concatenate(parts, 2), by_reference(model, {"x": x})[0])


@pytest.mark.parametrize("activation", ["Relu", "Neg"])
def test_dynamic_quantisation_takes_its_range_in_one_pass_and_leaves_padding_to_the_layer(activation):
    text = f"""m (float[1, 16, h, w] x) => (y) {{
        a = {activation}(x)
        p = Pad(a, pads)
        q, scale, zero = DynamicQuantizeLinear(p)
        y = ConvInteger <pads = [1, 0, 0, 0]> (q, w, zero)
    }}"""
    model = parse(text, pads=[0, 0, 0, 1, 0, 0, 2, 1], w=(normal(4, 16, 3, 3) * 20 + 99).astype(np.uint8))
    steps = check(model, {"x": normal(1, 16, 7, 9)}, oracle=by_runtime).report().steps
    operations = [step.operation for step in steps]
    assert "copy" not in operations and ("extremes" in operations) == (activation == "Neg")


@each("terms", [20, 1000])
def test_a_product_of_two_activations_of_bytes_is_exact(terms):
    text = "m (uint8[2, 3, k] a, int8[2, k, 4] b, uint8 zero) => (y) { y = MatMulInteger(a, b, zero, b_zero) }"
    feed = {"a": rng.integers(240, 256, (2, 3, terms), np.uint8), "b": rng.integers(100, 128, (2, terms, 4), np.int8)}
    check(parse(text, b_zero=np.int8(-128)), feed | {"zero": np.array(1, np.uint8)})
