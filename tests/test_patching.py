"""`faltung.patch` and `faltung run`, on code that imports ONNX Runtime and SciPy by their own names."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import scipy.ndimage
import scipy.signal

import faltung
import faltung.onnx
from support.onnx_models import normal, parse
from support.processes import ROOT

X = {"x": normal(1, 2, 6)}
IDENTITY = np.eye(2, dtype=np.float32)[..., None]
MODEL = parse("m (float[n, 2, t] x) => (float[n, 2, t] y) { y = Conv(x, w) }", w=2 * IDENTITY).SerializeToString()
ORIGINAL_SESSION = onnxruntime.InferenceSession


@pytest.fixture
def patched():
    with faltung.patch():
        yield


def refuse(*arguments, **keywords):
    raise faltung.UnsupportedError("refused")


def test_blocks_nest_and_each_undoes_only_its_own_part():
    original, finders = scipy.signal.convolve, list(sys.meta_path)
    with faltung.patch("scipy"):
        with faltung.patch():
            assert onnxruntime.InferenceSession is not ORIGINAL_SESSION
        assert onnxruntime.InferenceSession is ORIGINAL_SESSION and scipy.signal.convolve is not original
    assert scipy.signal.convolve is original and sys.meta_path == finders
    with pytest.raises(faltung.ShapeError, match="'numpy'"):
        faltung.patch("numpy")


@pytest.mark.parametrize(("theirs", "ours"), [(scipy.ndimage, faltung.ndimage), (scipy.signal, faltung.signal)])
def test_every_filter_is_replaced_and_looks_like_scipys(theirs, ours):
    originals = {name: getattr(theirs, name) for name in ours.__all__ if hasattr(theirs, name)}
    with faltung.patch("scipy"):
        for name, original in originals.items():
            substitute = pickle.loads(pickle.dumps(getattr(theirs, name)))
            assert substitute.__module__ == ours.__name__ and substitute.__doc__ == original.__doc__
            assert inspect.signature(substitute) == inspect.signature(original)


def test_a_filter_is_ours_unless_we_refuse_the_call_or_the_patch_has_ended():
    x, scipys = normal(9, 9), scipy.ndimage.uniform_filter
    with faltung.patch("scipy"):
        substitute = scipy.ndimage.uniform_filter
        np.testing.assert_array_equal(substitute(x, saturate=False), faltung.ndimage.uniform_filter(x))
        np.testing.assert_array_equal(substitute(masked := np.ma.masked_less(x, 0)), scipys(masked))
        with pytest.raises(RuntimeError) as caught:
            substitute(x, mode="unknown")
        assert not isinstance(caught.value, faltung.FaltungError)
    with pytest.raises(TypeError, match="saturate"):
        substitute(x, saturate=False)


def test_a_lazy_array_gives_what_scipy_gives(patched):
    x = pytest.importorskip("dask.array").ones((9, 9))
    assert type(scipy.ndimage.uniform_filter(x)) is np.ndarray


def test_a_session_is_ours_and_so_is_its_copy(patched):
    session = onnxruntime.InferenceSession(MODEL, providers=onnxruntime.get_available_providers())
    binding = onnxruntime.IOBinding(session)
    binding.bind_cpu_input("x", X["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == 2 * X["x"]).all() and session.report().steps
    assert type(pickle.loads(pickle.dumps(session))) is faltung.onnx.InferenceSession
    assert len(session.get_input_memory_infos()) == 1 and not hasattr(session, "anything")
    assert isinstance(ORIGINAL_SESSION(MODEL), onnxruntime.InferenceSession)


@pytest.mark.parametrize("cause", ["accelerator", "model"])
def test_a_subclass_becomes_the_original_for_what_we_do_not_run(patched, monkeypatch, cause):
    class Negating(onnxruntime.InferenceSession):
        def run(self, *arguments):
            return -super().run(*arguments)[0]

    if cause == "model":
        monkeypatch.setattr("faltung.onnx.session._load", refuse)
    else:
        monkeypatch.setattr("faltung.patching.session.HOST_PROVIDERS", ())
    session = Negating(MODEL, providers=["CPUExecutionProvider"])
    assert isinstance(session, ORIGINAL_SESSION) and isinstance(session, Negating)
    assert (session.run(None, X) == -2 * X["x"]).all()


def test_a_feed_that_we_refuse_goes_to_the_original(patched, monkeypatch):
    session = onnxruntime.InferenceSession(MODEL)
    monkeypatch.setattr(session, "_run", refuse)
    assert (session.run(None, X)[0] == 2 * X["x"]).all()


SCRIPT = """
import subprocess, sys
print(__name__, *sys.argv[1:], "numpy" in sys.modules, sys.hidden_ran, flush=True)
subprocess.run([sys.executable, "-c", "import scipy.ndimage as n; print(n.sobel.__module__)"])
import onnxruntime
print(onnxruntime.InferenceSession.__module__.partition(".")[0], "scipy" in sys.modules)
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["script.py"], pytest.param(["-m", "script"], marks=pytest.mark.slow)])
def test_run_is_python_with_a_patch_that_children_inherit(tmp_path, target):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.hidden_ran = True")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "src", tmp_path]))}
    command = [sys.executable, "-m", "faltung", "run", *target, "--help"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["__main__", "--help", "False", "True", "faltung.ndimage", "faltung", "False"]
    assert done.returncode == 3, done.stderr


@pytest.mark.parametrize("by_name", [False, True])
def test_a_late_refusal_leaves_scipy_the_input_that_is_also_the_output(patched, monkeypatch, by_name):
    def write_then_refuse(input, size, output):
        output[...] = 0
        refuse()

    def in_place(x):
        return substitute(x, 3, output=x) if by_name else substitute(x, 3, x)

    substitute, x = scipy.ndimage.uniform_filter, normal(9, 9)
    expected, copy = substitute(x, 3), x.copy()
    assert in_place(copy) is copy
    np.testing.assert_array_equal(copy, expected)
    monkeypatch.setattr(substitute, "_filter", write_then_refuse)
    np.testing.assert_allclose(in_place(x), expected, atol=1e-6)
