"""What programs that were written for ONNX Runtime expect of its options, bindings and errors."""

import copy
import json
import pickle
import queue

import numpy as np
import onnx
import pytest

import faltung
from faltung.core.settings import current_limits
from faltung.onnx import InferenceSession
from support import processes
from support.onnx_models import normal, parse

onnxruntime = pytest.importorskip("onnxruntime")

X = {"x": normal(1, 2, 6)}
IDENTITY = np.eye(2, dtype=np.float32)[..., None]
TRIPLING = 3 * IDENTITY


def doubling():
    return parse("m (float[n, 2, t] x) => (float[a, b, c] y) { y = Conv(x, w) }", w=2 * IDENTITY)


def with_external_data(folder):
    onnx.save(doubling(), folder / "m.onnx", save_as_external_data=True, location="m.bin", size_threshold=0)
    return folder / "m.onnx"


def options_with(**attributes):
    options = onnxruntime.SessionOptions()
    for name, value in attributes.items():
        setattr(options, name, value)
    return options


def assert_scales(session, factor):
    np.testing.assert_array_equal(session.run(None, X)[0], factor * X["x"])


@pytest.fixture(scope="module")
def session():
    return InferenceSession(doubling().SerializeToString())


class TestOptions:
    @pytest.mark.parametrize("way", ["external", "shared", "file in memory"])
    def test_weights_in_the_options_replace_the_models(self, tmp_path, way):
        options, value, data = options_with(), onnxruntime.OrtValue.ortvalue_from_numpy(TRIPLING), TRIPLING.tobytes()
        if way == "external":
            options.add_external_initializers(["w"], [value])
        elif way == "shared":
            options.add_initializer("w", value)
        else:
            options.add_external_initializers_from_files_in_memory(["m.bin"], [data], [len(data)])
        session = InferenceSession(with_external_data(tmp_path), options)
        assert_scales(session, 3)
        assert_scales(pickle.loads(pickle.dumps(session)), 3)

    def test_runs_and_streams_keep_to_the_number_of_threads(self):
        class Spy:
            """Notes the limit when a push converts it to an array, or a run's kernels poll it."""

            def __array__(self, *arguments, **keywords):
                limits.append(current_limits.get().threads)
                return X["x"]

            terminate = property(lambda self: limits.append(current_limits.get().threads))

        limits, session = [], InferenceSession(doubling().SerializeToString(), options_with(intra_op_num_threads=1))
        session.run(None, X, Spy())
        assert limits.pop() == 1
        copy.copy(stream := session.stream()).push(Spy())
        assert limits.pop() == 1
        with pytest.raises(faltung.ShapeError, match="no chunk"):
            stream.flush()

    def test_a_replacement_of_another_shape_is_refused(self):
        options, value = options_with(), onnxruntime.OrtValue.ortvalue_from_numpy(X["x"])
        options.add_initializer("w", value)
        with pytest.raises(faltung.onnx.ModelError, match="'w'"):
            InferenceSession(doubling().SerializeToString(), options)

    def test_bytes_find_their_external_data_in_a_named_folder(self, tmp_path):
        options = options_with()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        assert_scales(InferenceSession(with_external_data(tmp_path).read_bytes(), options), 2)

    def test_free_dimensions_are_overridden_and_outputs_follow(self):
        model, options = doubling(), options_with()
        model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
        options.add_free_dimension_override_by_denotation("DATA_BATCH", 1)
        options.add_free_dimension_override_by_name("t", 6)
        session = InferenceSession(model.SerializeToString(), options)
        assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [1, 2, 6]
        with pytest.raises(faltung.ShapeError, match="'x'"):
            session.run(None, {"x": normal(1, 2, 7)})

    def test_an_option_that_our_kernels_do_not_follow_is_warned_of(self):
        (options := options_with()).add_session_config_entry("session.intra_op.allow_spinning", "0")
        with pytest.warns(UserWarning, match="allow_spinning"):
            InferenceSession(doubling().SerializeToString(), options)

    def test_profiling_writes_one_trace_of_runs_and_steps(self, tmp_path):
        options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
        assert_scales(session := InferenceSession(doubling().SerializeToString(), options), 2)
        name = session.end_profiling()
        (path,) = tmp_path.iterdir()
        assert str(path) == name and session.end_profiling() == ""
        assert [event["name"] for event in json.loads(path.read_text())] == ["y_kernel_time", "model_run"]

    def test_a_model_saved_in_the_runtimes_own_format_runs(self, tmp_path):
        level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options = options_with(optimized_model_filepath=str(tmp_path / "m.ort"), graph_optimization_level=level)
        InferenceSession(doubling().SerializeToString(), options)
        assert_scales(session := InferenceSession(tmp_path / "m.ort"), 2)
        assert_scales(pickle.loads(pickle.dumps(session)), 2)
        assert session.report().delegated and session.get_inputs()[0].shape == ["n", 2, "t"]


class TestRuns:
    def test_bound_memory_is_read_and_written_in_each_run(self, session):
        x, y, binding = X["x"].copy(), np.empty_like(X["x"]), session.io_binding()
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        for _ in range(2):
            x += 1
            session.run_with_iobinding(binding)
            assert (y == 2 * x).all() and (binding.get_outputs()[0].numpy() == y).all()

    def test_a_bound_output_of_another_shape_is_not_written(self, session):
        y, binding = np.zeros((1, 2, 5), np.float32), session.io_binding()
        binding.bind_cpu_input("x", X["x"])
        binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y))
        with pytest.raises(faltung.ShapeError, match="'y'"):
            session.run_with_iobinding(binding)
        assert not y.any()

    def test_an_active_adapter_feeds_its_weights(self, tmp_path):
        text = "m (float[1, 2, 6] x, float[2, 2, 1] w) => (float[1, 2, 6] y) { y = Conv(x, w) }"
        session = InferenceSession(parse(text, w=2 * IDENTITY).SerializeToString())
        (file := onnxruntime.AdapterFormat()).set_parameters({"w": onnxruntime.OrtValue.ortvalue_from_numpy(TRIPLING)})
        file.export_adapter(path := str(tmp_path / "tripling.onnx_adapter"))
        (adapter := onnxruntime.LoraAdapter()).Load(path)
        options = onnxruntime.RunOptions()
        assert (session.run(None, X, options)[0] == 2 * X["x"]).all()
        options.add_active_adapter(adapter)
        assert (session.run(None, X, options)[0] == 3 * X["x"]).all()

    def test_ort_values_go_in_and_come_out(self, session):
        (y,) = session.run_with_ort_values(None, {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X["x"])})
        assert isinstance(y, onnxruntime.OrtValue) and (y.numpy() == 2 * X["x"]).all()

    def test_an_asynchronous_run_calls_back_with_its_outputs_or_its_error(self, session):
        calls = queue.Queue()
        session.run_async(None, X, lambda *arguments: calls.put(arguments), "mine")
        (y,), data, error = calls.get()
        assert (y == 2 * X["x"]).all() and (data, error) == ("mine", "")
        session.run_async(None, {"x": normal(3)}, lambda *arguments: calls.put(arguments), None)
        assert "'x'" in calls.get()[2]

    @pytest.mark.parametrize("checks", [0, 1])
    def test_terminate_is_seen_before_a_run_and_by_its_kernels(self, session, checks):
        class Countdown:
            answers = iter([False] * checks)
            terminate = property(lambda self: next(self.answers, True))

        with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
            session.run(None, X, Countdown())

    @pytest.mark.parametrize(("body", "expected"), [("y = Neg(n)", [-3]), ("y = Range(zero, n, one)", [0, 1, 2])])
    def test_a_scalar_input_takes_one_element_in_an_array(self, body, expected):
        model = parse(f"m (float n) => (float[] y) {{ {body} }}", zero=np.float32(0), one=np.float32(1))
        assert InferenceSession(model.SerializeToString()).run(None, {"n": np.float32([3])})[0].tolist() == expected


def test_handlers_for_the_runtimes_errors_catch_ours(session, tmp_path):
    from faltung.onnx.capi.onnxruntime_pybind11_state import InvalidArgument, InvalidProtobuf, NoSuchFile

    with pytest.raises(NoSuchFile):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(InvalidProtobuf):
        InferenceSession(b"no model")
    with pytest.raises(InvalidArgument) as caught:
        session.run(None, {"x": normal(1, 3, 6)})
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, faltung.ShapeError) and isinstance(error, InvalidArgument) and "'x'" in str(error)


def test_the_module_can_take_the_place_of_onnxruntime():
    model = parse("m (float[2, 1, 1] x) => (float[2] y) { y = Det(x) }").SerializeToString()
    processes.run(f"""
        import faltung.onnx
        sys.modules["onnxruntime"] = faltung.onnx
        import onnxruntime
        session = onnxruntime.InferenceSession({model!r}, onnxruntime.SessionOptions())
        assert session.run(None, {{"x": np.ones((2, 1, 1), "f")}})[0].tolist() == [1, 1]
        assert onnxruntime.__version__.startswith("1.")
    """)
