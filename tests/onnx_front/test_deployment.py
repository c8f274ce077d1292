import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from faltung.cli import main
from support import processes
from support.onnx_models import normal, parse, session_of

NETWORK = """network (float[batch, 3, height, width] x) => (float[batch, 8] y) {{
    a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem)
    b = {activation}(a)
    c = Conv <pads = [1, 1, 1, 1], group = 8> (b, depthwise)
    d = Add(b, c)
    y = ReduceMean <keepdims = 0> (d, axes)
}}"""


def network(activation="Relu"):
    weights = {"stem": normal(8, 3, 3, 3), "depthwise": normal(8, 1, 3, 3), "axes": np.array([2, 3])}
    return parse(NETWORK.format(activation=activation), **weights)


@pytest.mark.parametrize("activation,heights", [("Relu", "20:150"), ("Asinh", "24:40:8")], ids=["ours", "in pieces"])
def test_a_warmed_folder_serves_read_only_and_neither_plans_nor_compiles(activation, heights, tmp_path):
    onnx.save(network(activation), tmp_path / "model.onnx")
    (tmp_path / "model.onnx").chmod(0o644)
    options = {"cwd": tmp_path, "FALTUNG_CACHE_DIR": tmp_path / "kernels", "FALTUNG_MODEL_CACHE_MIB": None}
    command = ["warm", "model.onnx", "--size", "batch=1", "--size", f"height={heights}", "--size", "width=33:64"]
    assert "kernels" in processes.run(
        f"from faltung.cli import main; main({command})", FALTUNG_NUM_THREADS=1, **options
    )
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "kernels").rglob("*")} == {0o644, 0o755}
    script = f"""
        import warnings, faltung.onnx
        warnings.simplefilter("error", RuntimeWarning)
        os.chmod("kernels", 0o555)
        session, rng = faltung.onnx.InferenceSession("model.onnx"), np.random.default_rng(0)
        for height in rng.choice(range(*{[int(part) for part in heights.split(":")]}), 60):
            session.run(None, {{"x": np.ones((1, 3, height, rng.integers(33, 65)), "f4")}})
        os.chmod("kernels", 0o755)
        print(faltung.cache_info().compiled, "faltung.cpu.lowering" in sys.modules)
    """
    assert processes.run(script, **options) == "0 False"


@pytest.mark.parametrize("mode", [0o700, 0o1777])
def test_warming_leaves_the_mode_of_a_folder_and_keeps_private_weights_private(mode, tmp_path, monkeypatch):
    onnx.save(network(), tmp_path / "model.onnx")
    (tmp_path / "model.onnx").chmod(0o600)
    tmp_path.chmod(mode)
    monkeypatch.delenv("FALTUNG_MODEL_CACHE_MIB")
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path))
    assert main(["warm", str(tmp_path / "model.onnx"), *("--size=batch=1", "--size=height=40", "--size=width=40")]) == 0
    assert tmp_path.stat().st_mode & 0o7777 == mode
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.model/*")} == {0o600}


def test_warming_names_the_free_axes(tmp_path, capsys):
    onnx.save(network(), tmp_path / "model.onnx")
    assert main(["warm", str(tmp_path / "model.onnx"), "--size", "height=9"]) == 2
    assert "['batch', 'height', 'width']" in capsys.readouterr().err


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize("runs", [400, pytest.param(20_000, marks=pytest.mark.slow)])
def test_a_soak_from_four_threads_levels_off_and_gives_the_bits_of_single_runs(runs):
    shared, alone, pixels = session_of(network()), session_of(network()), normal(1, 3, 160, 160)
    sizes = np.random.default_rng(0).integers(40, 161 if runs > 1000 else 61, (runs, 2)).tolist()

    def answer(size, session=shared):
        return session.run(None, {"x": pixels[..., : size[0], : size[1]]})[0].tobytes()

    with ThreadPoolExecutor(4) as pool:
        answers, halfway = list(pool.map(answer, sizes[: runs // 2])), resident_bytes()
        answers += pool.map(answer, sizes[runs // 2 :])
    assert resident_bytes() - halfway < 24 << 20
    assert answers == [answer(size, alone) for size in sizes]


def test_a_forked_worker_serves_from_its_parents_session_and_compiles_nothing(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    script = """
        import faltung.onnx
        session, feed = faltung.onnx.InferenceSession("model.onnx"), {"x": np.ones((4, 3, 256, 256), "f4")}
        (expected,), compiled = session.run(None, feed), faltung.cache_info().compiled
        if not os.fork():
            os._exit(int((session.run(None, feed)[0] != expected).any() or faltung.cache_info().compiled > compiled))
        print(os.wait()[1])
    """
    assert processes.run(script, cwd=tmp_path, FALTUNG_NUM_THREADS=2) == "0"
