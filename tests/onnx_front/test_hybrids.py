"""Models that hold more than convolutions: where each node runs, and that new sizes need no new plan."""

import numpy as np
import pytest

import faltung
from faltung.graph.network import Network
from faltung.onnx.contrib import NCHWC
from support.onnx_contrib import CONTRIB, blockable_model, contrib_model, optimised
from support.onnx_models import assert_same, branching, by_runtime, check, normal, parse, session_of

each = pytest.mark.parametrize
f32, i32 = np.float32, np.int32


def on_a_sequence(body, inputs="", opset=19, **constants):
    return parse(f"m (float[1, 4, n] x{inputs}) => (y) {{ {body} }}", opset, **constants)


def sequences(*lengths, **more):
    return [{"x": normal(1, 4, length)} | {name: np.array(each) for name, each in more.items()} for length in lengths]


@pytest.fixture
def plans(monkeypatch):
    """Gets an entry for each plan that a network makes."""
    made, plan = [], Network._plan
    monkeypatch.setattr(Network, "_plan", lambda *arguments: made.append(1) or plan(*arguments))
    return made


LENGTH = "s = Shape(x) n = Gather(s, two) f = Cast <to = 1> (n) "
CROP = " e = Unsqueeze(k, zero) y = Slice(x, zero, e, last)"
SIZE_ARITHMETIC = {
    "a cast to int64": LENGTH + "h = Div(n, two) k = Cast <to = 7> (h)" + CROP,
    "a cast to int32": LENGTH + "h = Cast <to = 6> (n) g = Sub(h, one32) k = Cast <to = 7> (g)" + CROP,
    "a rounded product": LENGTH + "p = Mul(f, ratio) g = Floor(p) k = Cast <to = 7> (g)" + CROP,
    "a rounded quotient": LENGTH + "p = Div(f, three) g = Ceil(p) k = Cast <to = 7> (g)" + CROP,
    "float64": LENGTH + "d = Cast <to = 11> (n) p = Div(d, three64) g = Ceil(p) k = Cast <to = 7> (g)" + CROP,
    "a product of sizes": "s = Shape(x) k = ReduceProd(s) y = Reshape(x, k)",
    "a root of the length": LENGTH + "r = Sqrt(f) y = Div(x, r)",
    "a range": LENGTH + "r = Range(ratio, f, step) c = Pad(r, edges) e = Unsqueeze(n, zero) y = Slice(c, zero, e)",
    "a constant of the input's shape": "s = Shape(x) y = ConstantOfShape <value = float[1] {2}> (s)",
    "a resizing by a ratio": "y = Resize(x, , scales)",
    "a scale of sizes": """s = Shape(x) f = Cast <to = 1> (s) g = Add(f, more) r = Div(g, f) y = Resize(x, , r)""",
    "a small size": "p = MaxPool <kernel_shape = [1], strides = [32]> (x) s = Shape(p) y = Resize(x, , , s)",
}
NUMBERS = {"zero": [0], "last": [2], "two": 2, "one32": i32(1), "ratio": f32(0.7), "three": f32(3), "step": f32(1)}
NUMBERS |= {"more": f32([0, 0, 37]), "three64": 3.0, "edges": [1, 1], "scales": f32([1, 1, 0.7])}


@each("name", SIZE_ARITHMETIC)
def test_arithmetic_on_sizes_needs_no_plan_for_each_size(name, plans):
    check(on_a_sequence(SIZE_ARITHMETIC[name], **NUMBERS), *sequences(*range(200, 211)), oracle=by_runtime)
    assert len(plans) == 1


class TestCuts:
    def test_a_delegated_node_takes_no_neighbour_with_it(self):
        model = on_a_sequence("a = Asinh(x) b = Relu(a) c = Asinh(b) s = Shape(x) y = Reshape(c, s)")
        check(model, *sequences(9), oracle=by_runtime, delegated=["Asinh", "Asinh"])

    def test_a_size_that_depends_on_the_data_is_read_between_two_graphs(self, plans):
        body = """a = Abs(x) t = ReduceSum <keepdims = 0> (a) k = Cast <to = 7> (t)
            r = Range(zero, k, one) y = Cast <to = 1> (r)"""
        check(on_a_sequence(body, zero=0, one=1), *sequences(*range(50, 56)), oracle=by_runtime)
        assert len(plans) == 2

    def test_arithmetic_on_an_integer_input_can_set_a_size(self):
        model = on_a_sequence("k = Add(count, two)" + CROP, ", int64 count", **NUMBERS)
        feeds = [feed for count in (3, 4, -2, 50) for feed in sequences(20, count=count)]
        check(model, *feeds, oracle=by_runtime)

    def test_nonzero_and_the_indexing_after_it_are_not_delegated(self):
        body = (
            "m = Greater(x, ratio) i = NonZero(m) t = Transpose(i) v = GatherND(x, t) w = Neg(v) y = ScatterND(x, t, w)"
        )
        check(on_a_sequence(body, **NUMBERS), *sequences(20), {"x": np.zeros((1, 4, 20), f32)}, oracle=by_runtime)

    def test_a_node_that_repeats_another_runs_once_unless_it_is_random(self):
        body = """a = NonZero(x) i = Identity(x) b = NonZero(i) c = Add(a, b) f = Cast <to = 1> (c)
            r = RandomUniformLike(f) s = RandomUniformLike(f) y = Sub(r, s)"""
        session = session_of(on_a_sequence(body))
        assert session.run(None, *sequences(9))[0].any()
        assert [step.fused for step in session.report().steps].count(("NonZero",)) == 1

    def test_an_index_out_of_range_names_the_node(self):
        session = session_of(on_a_sequence("y = Gather <axis = 2> (x, i)", ", int64[2] i"))
        with pytest.raises(faltung.OutOfRangeError, match=r"\by\b"):
            session.run(None, *sequences(5, i=[1, 5]))


class TestIf:
    CHOICES = (*sequences(9, flag=True), *sequences(9, flag=False))

    def test_branches_are_part_of_the_graph(self):
        body = "c = Conv(x, w) " + branching("flag", "r = Relu(c)", "k = Constant <value_float = 2.0> () r = Mul(c, k)")
        session = check(on_a_sequence(body, ", bool flag", w=normal(4, 4, 1)), *self.CHOICES, oracle=by_runtime)
        assert len(session.report().steps) == 1

    def test_a_condition_may_follow_from_a_size_and_decide_a_rank(self):
        body = LENGTH + "c = Less(n, two) " + branching("c", "r = Squeeze(x, last)", "r = Identity(x)")
        check(on_a_sequence(body, **NUMBERS), *sequences(1, 9), oracle=by_runtime)

    def test_a_condition_may_follow_from_the_data(self):
        body = "t = ReduceMax <keepdims = 0> (x) c = Less(t, ratio) " + branching("c", "r = Neg(x)", "r = Abs(x)")
        check(on_a_sequence(body, **NUMBERS), *sequences(9), {"x": np.full((1, 4, 9), 0.5, f32)}, oracle=by_runtime)

    @each("inputs", ["", ", bool flag"], ids=["a constant condition", "a fed one"])
    def test_a_branch_that_is_not_taken_need_not_be_valid(self, inputs):
        body = branching("flag", "r = Relu(x)", "k = Reshape(last, edges) j = Gather(k, two) r = Reshape(x, j)")
        model = on_a_sequence(body, inputs, **NUMBERS, **{} if inputs else {"flag": True})
        (feed,) = sequences(9, **{"flag": True} if inputs else {})
        assert_same(session_of(model).run(None, feed), [np.maximum(feed["x"], 0)])

    def test_only_the_foreign_nodes_of_a_branch_are_delegated(self):
        inner = branching("flag", "c = Conv(x, w) r = com.microsoft.Inverse(c)", "r = Identity(w)").replace(
            "(r)", "(q)"
        )
        body = branching("flag", inner.replace("r =", "q =").replace("y =", "r ="), "r = Identity(x)")
        feeds = [feed | {"x": normal(1, 4, 4)} for feed in self.CHOICES]
        model = on_a_sequence(body, ", bool flag", domains=', "com.microsoft": 1', w=normal(4, 4, 1))
        check(model, *feeds, oracle=by_runtime, delegated=["Inverse"], tolerance=1e-3)


@each("body", [pytest.param(body, marks=pytest.mark.slow if n % 3 else ()) for n, body in enumerate(CONTRIB)])
def test_an_operator_of_onnx_runtime_is_not_delegated(body):
    check(*contrib_model(body), oracle=by_runtime)


def test_a_cache_counts_even_if_it_is_not_returned():
    """ONNX Runtime's result for such a node changes from run to run."""
    call = "MultiHeadAttention <num_heads = 2> (x, x, x, , , , cache, cache)"
    (pruned, feed), (whole, _) = contrib_model(f"y = {call}"), contrib_model(f"y, k, l = {call}")
    assert_same(session_of(pruned).run(None, feed), by_runtime(whole, feed))


@each("body", ["y = BiasGelu(x, x, v)", "y = QuickGelu(x, v)", "y = FusedMatMul <transB = 1> (x, x, x)"])
def test_an_operator_of_onnx_runtime_with_too_many_inputs_is_refused(body):
    model, feed = contrib_model(body)
    with pytest.raises(faltung.FaltungError, match="input"):
        session_of(model).run(None, feed)


def test_a_branch_whose_result_has_no_name_is_refused():
    model = on_a_sequence(branching("flag", "r = Neg(x)", "r = Abs(x)"), ", bool flag")
    model.graph.node[0].attribute[0].g.output[0].name = ""
    with pytest.raises(faltung.FaltungError):
        session_of(model).run(None, {"x": normal(1, 4, 3), "flag": np.array(True)})


def test_an_empty_batch_of_empty_rows_has_an_empty_argmax():
    model = parse("m (float[b, n] x) => (y) { y = ArgMax <axis = 1> (x) }")
    check(model, {"x": normal(2, 3)}, {"x": normal(0, 0)}, oracle=by_runtime, delegated=None)


@each("equation", ["bij,bkj->bik", "...j,...j", "bij,bkl->lbi", "bij->jb", "bij,bij,bkj->k"])
def test_einsum(equation):
    operands = ", ".join("x" * (equation.count(",") + 1))
    model = parse(f'm (float[2, 5, 8] x) => (y) {{ y = Einsum <equation = "{equation}"> ({operands}) }}')
    check(model, {"x": normal(2, 5, 8)}, oracle=by_runtime)


@each("is_in_a_branch", [False, True])
def test_a_file_that_onnx_runtime_has_optimised_keeps_its_channels_and_is_not_delegated(is_in_a_branch):
    model, feed = blockable_model(is_in_a_branch)
    session = session_of(optimised(model))
    assert_same(session.run(None, feed), by_runtime(model, feed), 1e-4)
    assert not session.report().delegated and {step.shape[1] for step in session.report().steps} <= {3, 20, 12}


@each("block", [8, 16])
def test_trained_weights_tell_the_block_of_the_processor_that_optimised_them(block):
    weight = normal(32, 32, 3, 3) * np.exp(normal(32, 1, 1, 1, seed=1) / 2)
    blocked = weight.reshape(32 // block, block, 32 // block, block, 3, 3).transpose(0, 2, 4, 5, 3, 1)
    layers = f"a = {NCHWC}.ReorderInput(x) b = {NCHWC}.Conv(a, w) y = {NCHWC}.ReorderOutput <channels = 32> (b)"
    text = "m (float[1, 32, 5, 5] x) => (float[1, 32, 3, 3] y) {{ {} }}"
    model = parse(text.format(layers), domains=f', "{NCHWC}": 1', w=blocked.reshape(weight.shape))
    plain = parse(text.format("y = Conv(x, w)"), w=weight)
    check(model, {"x": normal(1, 32, 5, 5)}, oracle=lambda _, feed: by_runtime(plain, feed))
