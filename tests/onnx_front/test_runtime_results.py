"""Results that the specification leaves open, or in which ONNX Runtime departs from it. They must be ONNX Runtime's."""

import itertools
import operator

import numpy as np
import onnx
import pytest
from onnx import helper

import faltung
from faltung.core.coordinates import COORDINATE_MODES, ROUNDING_MODES
from faltung.core.dtypes import FLOAT32
from faltung.core.symbolic import ShapeEnv
from faltung.onnx import floats
from support.onnx_models import assert_same, by_runtime, check, normal, parse, session_of

each = pytest.mark.parametrize


def on_a_row(body, opset=19, domains="", **constants):
    return parse(f"m (float[1, 1, n] x) => (y) {{ {body} }}", opset, domains=domains, **constants)


def rows(*lengths):
    return [{"x": normal(1, 1, length)} for length in lengths]


RESIZINGS = [*(f'mode = "nearest", nearest_mode = "{rounding}"' for rounding in ROUNDING_MODES), 'mode = "linear"']


@each(("kind", "coordinates"), list(itertools.product(RESIZINGS, COORDINATE_MODES)))
def test_resizing_to_a_size_picks_the_samples_of_float32_coordinates(kind, coordinates):
    text = f"""m (float[1, 1, n] x, float[1, 1, m] like) => (y) {{
        size = Shape(like)
        y = Resize <{kind}, coordinate_transformation_mode = "{coordinates}"> (x, , , size)
    }}"""
    sizes = [(14, 46), (26, 22), (21, 63), (60, 20), (50, 60), (30, 100), (20, 6), (3000, 7001)]
    check(parse(text), *({"x": normal(1, 1, n), "like": normal(1, 1, m)} for n, m in sizes), oracle=by_runtime)


@each("scale", [1 / 3, 0.2, 0.7, 1.01, 1.2, 1.5, 3])
@each("kind", ['nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"', 'mode = "linear"'])
def test_resizing_by_a_scale(kind, scale):
    model = on_a_row(f"y = Resize <{kind}> (x, , scales)", scales=np.float32([1, 1, scale]))
    check(model, *rows(60, 70, 99), oracle=by_runtime)


def test_resizing_of_opset_10_rounds_up_when_it_shrinks():
    check(on_a_row("y = Resize(x, scales)", 10, scales=np.float32([1, 1, 0.6])), *rows(60), oracle=by_runtime)


@each("kind", ['mode = "cubic"', 'mode = "linear", antialias = 1'])
def test_a_resizing_that_is_delegated_takes_a_computed_size(kind):
    text = f"""m (float[1, 4, h, w] x) => (y) {{
        low = Conv <strides = [2, 2]> (x, weight)
        size = Shape(x)
        y = Resize <{kind}> (low, , , size)
    }}"""
    check(parse(text, weight=normal(4, 4, 1, 1)), {"x": normal(1, 4, 12, 10)}, oracle=by_runtime, delegated=None)


@each("function", [operator.add, operator.sub, operator.mul, operator.truediv])
@each("operand", [0.7, 1 / 3, 3, 32, 1.1, 1000.5])
def test_a_float_that_follows_from_a_size_is_rounded_as_float32_at_every_size(function, operand):
    shape_env = ShapeEnv([100])
    result = floats.combine(function, floats.as_float(shape_env.inputs[0], FLOAT32), np.float32(operand), FLOAT32)
    served = 0
    for size in range(5, 4000, 5):
        if value := shape_env.replayed([size]):
            served += 1
            assert value(result.top) / value(result.bottom) == float(function(np.float32(size), np.float32(operand)))
    assert served > 750


SAME = ("SAME_UPPER", "SAME_LOWER")
WINDOWS = [
    'MaxPool <kernel_shape = [3], strides = [2], auto_pad = "VALID", ceil_mode = 1> (x)',
    'MaxPool <kernel_shape = [3], dilations = [2], auto_pad = "SAME_UPPER"> (x)',
    'AveragePool <kernel_shape = [2], dilations = [2], strides = [2], auto_pad = "SAME_LOWER", ceil_mode = 1> (x)',
    *(f'AveragePool <kernel_shape = [2], strides = [5], auto_pad = "{same}"> (x)' for same in SAME),
    *(f'Conv <strides = [5], auto_pad = "{same}"> (x, w)' for same in SAME),
    'ConvTranspose <strides = [4], auto_pad = "SAME_UPPER"> (x, w)',
]


@each("layer", WINDOWS)
def test_named_padding(layer):
    check(on_a_row(f"y = {layer}", w=normal(1, 1, 1)), *rows(*range(26, 31)), oracle=by_runtime)


@each("opset", [17, 19])
@each("pool", ["MaxPool <", "AveragePool <count_include_pad = 1, "])
def test_a_pool_takes_an_input_that_is_shorter_than_its_window(pool, opset):
    model = on_a_row(f"y = {pool} kernel_shape = [3], strides = [2]> (x)", opset)
    check(model, *rows(2, 1), oracle=by_runtime, delegated=None)


EDGES = {
    "a slope of higher rank": ("y = PRelu(x, a)", {"a": normal(2, 1, 1, 1)}),
    "the mean of nothing": ("e = Slice(x, a, a, b) y = ReduceMean(e, b)", {"a": [0], "b": [2]}),
    "an axis reduced twice": ("y = ReduceSum(x, a)", {"a": [2, -1]}),
    "an axis squeezed twice": ("y = Squeeze(x, a)", {"a": [0, -3]}),
    "backward to the largest int64": ("y = Slice(x, a, b, c, d)", {"a": [3], "b": [2**63 - 1], "c": [2], "d": [-2]}),
    "backward to the largest int32": ("y = Slice(x, a, b, c, d)", {"a": [3], "b": [2**31 - 1], "c": [2], "d": [-2]}),
    "a clip without a bound": ("i = Div(x, a) y = Clip(i, a)", {"a": np.float32(0)}),
}


@each("name", EDGES)
def test_an_edge_of_an_operator(name):
    body, constants = EDGES[name]
    check(on_a_row(body, **constants), *rows(5), oracle=by_runtime)


def test_a_transposed_output_shape_may_start_with_the_batch_and_the_channels():
    long, short = (
        on_a_row(f"y = ConvTranspose <strides = [3], output_shape = {shape}> (x, w)", w=normal(1, 2, 3))
        for shape in ([1, 2, 15], [15])
    )
    assert_same(session_of(long).run(None, *rows(5)), by_runtime(short, *rows(5)))


def test_a_constant_output_keeps_its_type_whatever_is_declared():
    model = parse("m (float[2] x) => (float[1] version) { version = Constant <value = int64[1] {4}> () }")
    assert_same(session_of(model).run(None, {"x": normal(2)}), [np.int64([4])])


class TestFunctions:
    TEXT = """m (float[1, 1, n] x) => (y) { a = mine.Outer(x) b = mine.Outer <s = 0.25> (a) y = mine.Inner(b) }
        <domain: "mine", opset_import: ["": 19, "mine": 1]>
        Outer <s> (a) => (b) { t = mine.Inner <slope: float = @s> (a) b = Add(t, t) }
        <domain: "mine", opset_import: ["": 19]>
        Inner <slope: float = 0.5> (a) => (b) { t = Identity(a) b = LeakyRelu <alpha: float = @slope> (t) }
    """

    def test_an_attribute_that_no_caller_gives_has_its_default(self):
        (feed,) = rows(9)
        expected = np.where(feed["x"] > 0, 4, np.float32(1 / 4)) * feed["x"]
        assert_same(session_of(parse(self.TEXT, domains=', "mine": 1')).run(None, feed), [expected.astype("f")])

    def test_one_that_calls_itself_is_refused(self):
        with pytest.raises(faltung.onnx.ModelError, match="call themselves"):
            session_of(parse(self.TEXT.replace("Identity", "mine.Outer"), domains=', "mine": 1'))

    def test_one_may_import_a_domain_that_the_model_does_not(self):
        model = on_a_row("y = mine.Act(x)", domains=', "mine": 1')
        body, opset = (
            helper.make_node("Gelu", "a", "b", domain="com.microsoft"),
            helper.make_opsetid("com.microsoft", 1),
        )
        model.functions.append(onnx.helper.make_function("mine", "Act", "a", "b", [body], [opset]))
        check(model, *rows(9), oracle=by_runtime, delegated=None)


def test_an_operator_of_onnx_runtime_needs_no_import():
    check(on_a_row("y = com.microsoft.Gelu(x)"), *rows(9), oracle=by_runtime, delegated=None)


def test_an_output_that_is_listed_twice_is_returned_twice():
    check(parse("m (float[1, 1, n] x) => (y, y) { y = Relu(x) }"), *rows(9), oracle=by_runtime)


@each("operator", ["Div", "Mod", "Mod <fmod = 1>"])
def test_an_integer_divided_by_zero_is_an_error_that_names_the_node(operator):
    model = parse(f"m (int32[2, n] x, int32[n] d) => (y) {{ [ratio] y = {operator} (x, d) }}")
    feed = {"x": np.int32([[7, -8, 9], [1, 0, -5]]), "d": np.int32([2, -3, 4])}
    session = check(model, feed, oracle=by_runtime)
    with pytest.raises(faltung.OutOfRangeError, match=r"ratio.*divided by zero"):
        session.run(None, feed | {"d": np.int32([2, 0, 4])})
    assert_same(session.run(None, feed), by_runtime(model, feed))


def test_a_divisor_that_is_known_is_checked_while_planning():
    text, feed = "m (int32[n] x) => (y) { [ratio] y = Div(x, d) }", {"x": np.int32([7, -8])}
    assert len(check(parse(text, d=np.int32([2, 3])), feed, oracle=by_runtime).report().steps) == 1
    with pytest.raises(faltung.OutOfRangeError, match=r"ratio.*divided by zero"):
        session_of(parse(text, d=np.int32([2, 0]))).run(None, feed)


def test_a_size_may_be_a_divisor_at_any_length():
    body = """s = Shape <start = 2> (x) n = Cast <to = 6> (s) q = Div(total, n)
        end = Cast <to = 7> (q) y = Slice(x, start, end, axis)"""
    model = on_a_row(body, total=np.int32([999]), start=[0], axis=[2])
    assert check(model, *rows(40, 41, 47), oracle=by_runtime).report().plans == 1


def check_stream(model, *feeds):
    stream = session_of(model).stream()
    for feed in feeds:
        parts = [*map(stream.push, np.split(feed["x"], [1, 17], 2)), stream.flush()]
        assert_same([np.concatenate(parts, 2)], by_runtime(model, feed))


@each(("mode", "scale"), [("linear", 1 / 3), ("linear", 0.7), ("linear", 1.5), ("nearest", 1 / 3)])
def test_resizing_streams_by_the_fraction_that_its_scale_stands_for(mode, scale):
    check_stream(on_a_row(f'y = Resize <mode = "{mode}"> (x, , scales)', scales=np.float32([1, 1, scale])), *rows(61))


def test_a_stream_pads_an_input_that_is_cropped_to_nothing():
    check_stream(on_a_row("y = Pad(x, pads, fill)", pads=[0, 0, 2, 0, 0, -1], fill=np.float32(1.5)), *rows(1, 2))
