"""The session's interface, the files that it opens, and those that it refuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import faltung
from faltung.onnx import InferenceSession, ModelError
from support import processes
from support.onnx_models import assert_same, by_reference, by_runtime, check, normal, parse, session_of

X = {"x": normal(1, 4, 20)}


def layer(opset=19, **options):
    text = "layer (float[n, 4, t] x) => (float[n, 32, u] y) { c = Conv(x, w) y = Relu(c) }"
    return parse(text, opset, w=normal(32, 4, 3), **options)


def saved(folder, location="weights.bin"):
    """The path of a model with external data, which it then says lies at `location`."""
    path = folder / "model.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


class TestInterface:
    def test_inputs_and_outputs_are_described_as_in_onnx_runtime(self):
        session = session_of(layer())
        described = [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
        assert described == [("x", "tensor(float)", ["n", 4, "t"]), ("y", "tensor(float)", ["n", 32, "u"])]
        assert session.get_modelmeta().graph_name == "layer"

    def test_the_report_names_each_step_and_what_it_fused(self):
        session = session_of(layer(), algorithm="exact")
        (step,) = session.report(X).steps
        assert (step.algorithm, step.fused, step.shape) == ("direct", ("relu",), (1, 32, 18)) and step.seconds > 0
        assert "float32" in str(session.report())

    @pytest.mark.parametrize("x", [None, normal(4, 20), normal(1, 5, 20), normal(1, 4, 20).astype(float), "text"])
    def test_a_wrong_input_is_named(self, x):
        with pytest.raises(faltung.FaltungError, match="'x'"):
            session_of(layer()).run(None, {"x": x})

    def test_an_input_too_short_for_a_layer_names_the_node(self):
        with pytest.raises(faltung.ShapeError, match="Conv"):
            session_of(layer()).run(None, {"x": normal(1, 4, 2)})

    def test_any_strides_and_an_empty_batch_are_taken(self):
        wide = normal(2, 4, 40)
        check(layer(), {"x": wide[..., ::-2]}, {"x": np.asfortranarray(wide)}, {"x": wide[:0]}, oracle=by_runtime)

    def test_a_pickled_session_gives_the_same_bits(self):
        session = session_of(layer())
        assert (pickle.loads(pickle.dumps(session)).run(None, X)[0] == session.run(None, X)[0]).all()

    def test_threads_get_the_bits_of_single_runs(self):
        session, feeds = session_of(layer()), [{"x": normal(1, 4, 30 + 7 * n)} for n in range(24)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
        assert all((y == session.run(None, feed)[0]).all() for feed, y in zip(feeds, results, strict=True))

    def test_onnx_runtime_is_not_imported_for_a_model_that_is_all_ours(self, tmp_path):
        processes.run(f"""
            import numpy, faltung.onnx
            faltung.onnx.InferenceSession({str(saved(tmp_path))!r}).run(None, {{"x": numpy.ones((1, 4, 9), "f")}})
            assert "onnxruntime" not in sys.modules
        """)


class TestModels:
    @pytest.mark.parametrize("opset", [7, 9, 11, 13, 21])
    def test_every_opset_gives_the_same_result(self, opset):
        assert_same(session_of(layer(opset)).run(None, X), by_reference(layer(), X))

    def test_an_initializer_can_be_overridden_in_some_runs(self):
        text = "m (float[1, 4, t] x, float[2, 4, 3] w) => (float[1, 2, u] y) { y = Conv(x, w) }"
        check(parse(text, w=normal(2, 4, 3)), X, {**X, "w": normal(2, 4, 3, seed=1)}, X, oracle=by_runtime)

    def test_a_loop_is_delegated_between_our_convolutions(self):
        text = """m (float[1, 4, t] x) => (float[1, 4, u] y) {
            c = Conv(x, w)
            d = Loop <body = b (int64 i, bool go, float[1, 4, v] p) => (bool go, float[1, 4, v] q) { q = Add(p, c) }>
                (count, , c)
            y = Conv(d, w)
        }"""
        check(parse(text, w=normal(4, 4, 3), count=2), X, oracle=by_runtime, delegated=["Loop"])

    @pytest.mark.parametrize(("kind", "dtype", "tolerance"), [("float16", "f2", 2e-3), ("double", "f8", 1e-12)])
    def test_convolutions_of_other_floats_are_ours(self, kind, dtype, tolerance):
        text = f"m ({kind}[1, 4, t] x) => ({kind}[1, 4, u] y) {{ y = Conv(x, w) }}"
        check(parse(text, w=normal(4, 4, 3).astype(dtype)), {"x": X["x"].astype(dtype)}, tolerance=tolerance)

    def test_names_from_the_file_reach_no_code_and_no_path(self, tmp_path):
        model, name = layer(), '../"; ret void }\n%evil\0'
        model.graph.node[0].name = model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
        onnx.save(model, tmp_path / "model.onnx")
        code = """
            import numpy, faltung.onnx
            faltung.onnx.InferenceSession("model.onnx").run(None, {"x": numpy.ones((1, 4, 9), "f")})
        """
        processes.run(code, cwd=tmp_path, FALTUNG_CACHE_DIR=str(tmp_path / "cache"), FALTUNG_MODEL_CACHE_MIB=None)
        files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        kernels = [path.read_bytes() for path in files if path.suffix == ".kernel"]
        assert kernels and not any(b"evil" in code for code in kernels)
        assert not any("evil" in str(path) for path in files)

    def test_a_size_that_cannot_fit_in_memory_is_refused(self):
        text = "m (float[1, 4, t] x) => (float[1, 4, u] y) { p = Pad(x, pads) y = Relu(p) }"
        with pytest.raises(faltung.ShapeError, match="memory"):
            session_of(parse(text, pads=[0, 0, 0, 0, 0, 2**44])).run(None, X)


class TestFiles:
    def test_external_data_is_read_from_the_models_folder(self, tmp_path):
        assert_same(InferenceSession(saved(tmp_path)).run(None, X), by_reference(layer(), X))

    @pytest.mark.parametrize("location", ["../outside.bin", "absolute", "link.bin", "missing.bin"])
    def test_external_data_elsewhere_is_refused(self, tmp_path, location):
        folder, outside = tmp_path / "model", tmp_path / "outside.bin"
        folder.mkdir()
        outside.write_bytes(bytes(4096))
        (folder / "link.bin").symlink_to(outside)
        with pytest.raises(ModelError, match="the model's folder"):
            InferenceSession(saved(folder, str(outside) if location == "absolute" else location))

    def test_short_external_data_is_refused(self, tmp_path):
        path = saved(tmp_path)
        (tmp_path / "weights.bin").write_bytes(bytes(10))
        with pytest.raises(ModelError, match="which has 10"):
            InferenceSession(path)

    def test_every_truncation_is_refused(self):
        data = layer().SerializeToString()
        for length in [*range(0, 150, 3), *range(len(data) - 150, len(data))]:
            with pytest.raises(faltung.FaltungError):
                InferenceSession(data[:length]).run(None, X)

    def test_a_missing_file_is_named(self, tmp_path):
        with pytest.raises(ModelError, match="absent"):
            InferenceSession(tmp_path / "absent.onnx")

    @pytest.mark.parametrize(
        "body",
        [
            "y = Conv(x, w, w)",
            "y = Conv(x, nowhere)",
            "y = Conv <strides = [0]> (x, w)",
            "y = Conv <pads = [-1, 0]> (x, w)",
            "y = Conv <group = 3> (x, w)",
            "y = Conv <kernel_shape = [2]> (x, w)",
            "z = Relu(y) y = Conv(z, w)",
        ],
    )
    def test_an_inconsistent_model_is_refused(self, body):
        with pytest.raises(faltung.FaltungError):
            session_of(parse(f"m (float[1, 4, t] x) => (float[1, 4, u] y) {{ {body} }}", w=normal(4, 4, 3))).run(
                None, X
            )


@pytest.mark.parametrize("declared", ["int8", "bfloat16"])
def test_an_output_is_never_cast_to_a_type_that_is_wrongly_declared(declared):
    x, w = normal(1, 2, 5), normal(2, 2, 1)
    with pytest.raises(faltung.onnx.ModelError, match=f"'y' is declared as {declared}, but is computed as float32"):
        session_of(parse(f"m (float[1, 2, 5] x) => ({declared}[] y) {{y = Conv(x, w)}}", w=w))
    returned = parse(f"m (float[1, 2, 5] x) => (float[] y, {declared}[] x) {{c = Conv(x, w) y = Relu(c)}}", w=w)
    check(returned, {"x": x})


DECLINED = {
    "a crop into the padding": ("y = Pad(c, pads)", {"pads": np.array([0, 0, -7, 0, 0, 4])}),
    "a pool that steps over all": (
        "y = AveragePool <kernel_shape = [2], dilations = [6], pads = [1, 1], count_include_pad = 1> (c)",
        {},
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_a_node_that_the_graph_declines_at_these_sizes_is_delegated(name):
    line, constants = DECLINED[name]
    model = parse(f"m (float[1, 2, n] x) => (float[] y) {{c = Conv(x, w) {line}}}", w=normal(2, 2, 1), **constants)
    check(model, {"x": normal(1, 2, 5)}, oracle=by_runtime, delegated=[model.graph.node[1].op_type])


def test_an_unknown_element_type_is_named():
    model = parse("m (float[2] x) => (float[2] y) {y = Relu(x)}")
    model.graph.output[0].type.tensor_type.elem_type = 114
    with pytest.raises(faltung.onnx.ModelError, match="114"):
        session_of(model)
