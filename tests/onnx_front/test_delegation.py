"""The nodes that ONNX Runtime runs: what crosses to them and back, their noise, and their threads."""

import sys

import ml_dtypes
import numpy as np
import pytest

from faltung.onnx.host import DelegateHost
from support import processes
from support.onnx_models import by_runtime, check, normal, parse, session_of

X = {"x": normal(1, 2, 6)}
IDENTITY = np.eye(2, dtype=np.float32)[..., None]


def alternating(count):
    """Convolutions, each followed by a node that is delegated."""
    body = " ".join(f"c{n} = Conv(v{n}, w) v{n + 1} = Hardmax <axis = 2> (c{n})" for n in range(count))
    return parse(f"m (float[1, 2, t] v0) => (float[1, 2, t] v{count}) {{ {body} }}", w=IDENTITY)


@pytest.mark.parametrize("opset", [9, 19])
def test_subgraphs_with_different_results_share_one_session(opset, monkeypatch):
    text = """m (float[1, 2, t] x) => (float[] y, int64[] where, float[] d) {
        a = Conv(x, w) b = Hardmax <axis = 2> (a) where = NonZero(b)
        c = Conv(b, w) e = Hardmax <axis = 1> (c) g = Add(e, c)
        h = Conv(g, w) y = Hardmax <axis = 2> (h) d = Hardmax <axis = 1> (a)
    }"""
    opened, original = [], DelegateHost.open
    monkeypatch.setattr(DelegateHost, "open", lambda host: opened.append(original(host)) or opened[-1])
    check(parse(text, opset, w=IDENTITY), X, {"x": normal(1, 2, 7)}, oracle=by_runtime, delegated=None)
    assert len(opened[-1]) > 2 and (opset < 11 or len({id(each.session) for each in opened[-1].values()}) == 1)


def test_large_weights_reach_subgraphs_that_share_a_session():
    text = """m (float[1, 2, 6] x) => (float[] y) {
        a = Conv(x, w) b = Hardmax <axis = 2> (a) c = Conv(b, w)
        y = Einsum <equation = "nct,tuv->ncu"> (c, large)
    }"""
    check(parse(text, w=IDENTITY, large=normal(6, 8, 6000)), X, oracle=by_runtime, delegated=None, tolerance=1e-4)


def test_random_nodes_draw_their_own_noise_in_each_subgraph_and_run():
    text = """m (float[1, 2, 6] x) => (float[] a, float[] b) {
        a = RandomNormalLike(x) c = Conv(a, w) b = RandomNormalLike(c)
    }"""
    session = session_of(parse(text, w=IDENTITY))
    assert len({noise.tobytes() for _ in range(2) for noise in session.run(None, X)}) == 4


def test_bfloat16_crosses_to_a_delegated_node_and_back():
    text = "m (bfloat16[1, 2, 6] x) => (bfloat16[] y) { s = Cast <to = 8> (x) y = Cast <to = 16> (s) }"
    x = X["x"].astype(ml_dtypes.bfloat16)
    session = session_of(parse(text))
    (y,) = session.run(None, {"x": x})
    assert y.dtype == x.dtype and (y == x).all() and session.report().delegated


def test_a_large_float8_weight_is_delegated():
    table = np.resize(np.float32([1, -2, 0.5]), (1 << 20) + 3).astype(ml_dtypes.float8_e5m2)
    text = "m (float scale) => (float[] y) { y = DequantizeLinear(table, scale) }"
    (y,) = session_of(parse(text, table=table)).run(None, {"scale": np.array(2, np.float32)})
    assert (y == 2 * table.astype(np.float32)).all()


def test_nodes_on_which_the_runtimes_optimiser_fails_run_without_it():
    text = "m (double[1, 2, 6] x) => (double[] y) { r = Relu(x) c = Clip(r, low, high) y = Neg(c) }"
    check(parse(text, low=-1.0, high=1.0), {"x": X["x"].astype(float)}, oracle=by_runtime, delegated=None)


def test_int8_products_may_share_a_zero_point_and_a_weight():
    product = "com.microsoft.DynamicQuantizeMatMul"
    text = f"""m (float[1, 2, 6] x) => (float[] y) {{
        a = {product}(x, first, scale, zero) b = {product}(a, second, scale, zero) y = {product}(b, first, scale, zero)
    }}"""
    weights = {"first": np.diag(np.int8([100, -90, 80, 70, 1, 2])), "second": np.diag(np.int8([-120, 5, 99, 1, 7, 9]))}
    model = parse(text, domains=', "com.microsoft": 1', scale=np.float32(0.01), zero=np.int8(0), **weights)
    check(model, X, oracle=by_runtime, delegated=None)


@pytest.mark.skipif(sys.platform != "linux", reason="counts the threads in /proc")
def test_a_session_has_one_pool_which_a_forked_child_can_use_and_drop():
    processes.run(f"""
        import gc, onnxruntime, faltung.onnx

        def run_with(threads):
            (options := onnxruntime.SessionOptions()).intra_op_num_threads = threads
            before = len(os.listdir("/proc/self/task"))
            sessions.append(faltung.onnx.InferenceSession({alternating(6).SerializeToString()!r}, options))
            sessions[-1].run(None, feed)
            return len(os.listdir("/proc/self/task")) - before

        sessions, feed = [], {{"v0": np.ones((1, 2, 6), "f")}}
        assert run_with(1) <= 0 and run_with(3) <= 4
        expected = sessions[-1].run(None, feed)[0]

        def serve():
            assert (sessions[-1].run(None, feed)[0] == expected).all()
            sessions.clear()
            gc.collect()

        in_child(serve)
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
    """)
