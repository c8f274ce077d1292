"""Plans on disk: what an earlier session has planned is not planned again, and nothing stale or damaged is used."""

import os
import pickle
import shutil
import sys
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest

import faltung
from faltung.core import disk_cache, model_cache
from faltung.graph import compiler
from faltung.onnx import InferenceSession, ModelError, saved
from support import processes
from support.onnx_models import normal, parse

NETWORK = """g (float[batch, 64, length] x) => (float[batch, 64, length] y) {{
    a = Conv <pads = [1, 1]> (x, w)
    y = {last}(a)
}}"""
WEIGHT = normal(64, 64, 3)
ONE, MANY = {"x": normal(1, 64, 40)}, {"x": normal(3, 64, 40)}


def network(weight=WEIGHT, last="Relu"):
    return parse(NETWORK.format(last=last), w=weight)


def answer(session, feed=ONE):
    return session.run(None, feed)[0].tobytes()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FALTUNG_MODEL_CACHE_MIB", "64")
    monkeypatch.setattr(disk_cache, "_warned", False)
    return tmp_path / "cache"


@pytest.fixture
def path(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def plans(monkeypatch):
    """Has an entry for each plan that is made."""
    made, compile_graph = [], compiler.compile_graph
    monkeypatch.setattr(
        compiler, "compile_graph", lambda *given, **named: made.append(0) or compile_graph(*given, **named)
    )
    return made


@pytest.fixture
def unsaved(monkeypatch):
    """Gives the answer of a session that has no cache."""

    def run(model, feed=ONE):
        with monkeypatch.context() as patch:
            patch.setenv("FALTUNG_MODEL_CACHE_MIB", "0")
            return answer(InferenceSession(model.SerializeToString()), feed)

    return run


@pytest.mark.parametrize("last", ["Relu", "Hardmax"], ids=["one graph", "delegated"])
def test_a_later_session_plans_only_what_is_new_and_gives_the_same_bits(last, path, plans, unsaved):
    onnx.save(model := network(last=last), path)
    expected = [unsaved(model, feed) for feed in (ONE, MANY)]
    plans.clear()
    assert answer(InferenceSession(path)) == expected[0] and len(plans) == 1
    later = InferenceSession(path)
    assert answer(later) == expected[0] and len(plans) == 1
    report = later.report()
    assert (report.steps[0].shape, report.plans, report.loaded_plans) == ((1, 64, 40), 0, 1)
    assert answer(later, MANY) == expected[1] and len(plans) == 2
    assert "Plans: 1 made, 1 loaded" in str(later.report()) and later.report().plan_cause
    last_one = InferenceSession(path)
    assert [answer(last_one, feed) for feed in (ONE, MANY)] == expected and len(plans) == 2


def test_each_precision_has_its_own_plans_and_a_pickle_keeps_it(path, plans):
    narrow = InferenceSession(path, precision="bfloat16")
    assert answer(narrow) == answer(InferenceSession(path, precision="bfloat16")) and len(plans) == 1
    answer(InferenceSession(path))
    assert len(plans) == 2
    assert pickle.loads(pickle.dumps(narrow)).__getstate__()["precision"] == "bfloat16"


def test_a_restarted_process_imports_neither_onnx_nor_llvm_nor_a_planner(path):
    script = f"""
        import faltung.onnx
        session = faltung.onnx.InferenceSession({str(path)!r})
        print(session.get_inputs()[0].shape, session.run(None, {{"x": np.ones((1, 64, 40), "f4")}})[0].data.hex())
        heavy = "onnx", "onnxruntime", "faltung.cpu.jit", "faltung.graph.build", "faltung.cpu.lowering"
        print(*sorted(sys.modules.keys() & {{*heavy, *["llvmlite.binding"] * (sys.platform == "linux")}}), "imported")
    """
    cold, warm = (processes.run(script).splitlines() for _ in range(2))
    assert warm == [cold[0], "imported"]


@pytest.mark.slow
def test_processes_and_their_threads_fill_one_cache_at_once(path):
    script = f"""
        import faltung.onnx, zlib
        from concurrent.futures import ThreadPoolExecutor
        session = faltung.onnx.InferenceSession({str(path)!r})
        feeds = [{{"x": np.ones((batch, 64, 40), "f4")}} for batch in (1, 3, 1, 3)]
        print(*ThreadPoolExecutor(4).map(lambda feed: zlib.crc32(session.run(None, feed)[0]), feeds))
        print(session.report().plans)
    """
    first = [processes.finish(each).splitlines()[0] for each in [processes.start(script) for _ in range(4)]]
    assert len(set(first)) == 1 and processes.run(script).splitlines() == [first[0], "0"]


def test_weights_given_in_memory_never_reach_the_disk(path, cache):
    answer(session := InferenceSession(network().SerializeToString()))
    answer(pickle.loads(pickle.dumps(session)))
    options, secret = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(3 * WEIGHT)
    options.add_initializer("w", secret)
    answer(InferenceSession(path, options))
    assert not list(cache.glob("*.model/*"))


def test_bytes_find_the_plans_of_their_file_even_if_its_copy_is_damaged(path, cache, plans, unsaved):
    expected = answer(InferenceSession(path))
    session = InferenceSession(path.read_bytes())
    assert answer(session) == expected and len(plans) == 1
    session._model._contents.is_intact = lambda resident: False
    assert answer(session, MANY) == unsaved(network(), MANY)


def test_the_key_covers_the_weights_the_algorithm_the_package_and_the_processor(path, plans, unsaved, monkeypatch):
    before, status = answer(InferenceSession(path)), path.stat()
    onnx.save(network(-WEIGHT), path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != answer(InferenceSession(path)) == unsaved(network(-WEIGHT))
    plans.clear()
    answer(InferenceSession(path, algorithm="exact"))
    monkeypatch.setattr(saved, "source_digest", lambda name: b"another release")
    answer(InferenceSession(path))
    monkeypatch.setattr("faltung.cpu.plan_fingerprint", lambda: b"another processor")
    answer(InferenceSession(path))
    assert len(plans) == 3


def test_the_key_covers_external_data_and_the_weights_and_sizes_in_the_options(path, plans, unsaved):
    expected = [unsaved(network(factor * WEIGHT)) for factor in (1, 2, 3)]
    onnx.save(network(), path, save_as_external_data=True, location="data")
    plans.clear()
    assert [answer(InferenceSession(path)) for _ in range(2)] == expected[:1] * 2 and len(plans) == 1
    path.with_name("data").write_bytes((2 * WEIGHT).tobytes())
    assert answer(InferenceSession(path)) == expected[1]
    options, tripled = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(3 * WEIGHT)
    options.add_external_initializers(["w"], [tripled])
    assert answer(InferenceSession(path, options)) == expected[2]
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 1)
    assert [InferenceSession(path, each).get_inputs()[0].shape[0] for each in (options, None)] == [1, "batch"]
    path.with_name("data").unlink()
    with pytest.raises(ModelError, match="not a file"):
        InferenceSession(path)


def test_a_file_that_changes_while_it_is_read_is_not_saved_under_its_old_key(path, unsaved, monkeypatch):
    from faltung.onnx import files

    with monkeypatch.context() as patch:
        patch.setattr(files, "parse", lambda _: (path.unlink(), network(-WEIGHT))[1])
        answer(InferenceSession(path))
    onnx.save(network(), path)
    assert answer(InferenceSession(path)) == unsaved(network())


def test_a_session_outlives_its_file_and_the_cache(path, cache, unsaved):
    answer(InferenceSession(path))
    session = InferenceSession(path)
    onnx.save(network(-WEIGHT), path)
    shutil.rmtree(cache)
    assert [answer(session, feed) for feed in (ONE, MANY)] == [unsaved(network(), feed) for feed in (ONE, MANY)]


DAMAGES = {
    "flipped": lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 64]) + data[len(data) // 2 + 1 :],
    "truncated": lambda data: data[: len(data) // 2],
    "deleted": None,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_any_damaged_file_is_made_again(damage, path, cache, plans, tmp_path):
    expected = [answer(InferenceSession(path), feed) for feed in (ONE, MANY)]
    (folder,) = cache.glob("*.model")
    for name in list(folder.glob("*.plan"))[:1]:
        name.unlink()  # So that the copy of the model is needed too.
    shutil.copytree(folder, tmp_path / "sound")
    for name in os.listdir(folder):
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "sound", folder)
        data = (folder / name).read_bytes()
        (folder / name).unlink()
        if DAMAGES[damage]:
            (folder / name).write_bytes(DAMAGES[damage](data))
            (folder / name).chmod(0o600)
        for _ in range(2):
            session = InferenceSession(path)
            plans.clear()
            assert [answer(session, feed) for feed in (ONE, MANY)] == expected, name
        assert not plans, name


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX's permissions")
@pytest.mark.parametrize("pattern", ["*.plan", "*.weights", "route"])
def test_files_are_private_and_those_that_others_could_write_are_not_used(pattern, path, cache):
    expected = answer(InferenceSession(path))
    assert {file.stat().st_mode & 0o777 for file in cache.glob("*.model/*")} == {0o600}
    for file in cache.glob(f"*.model/{pattern}"):
        file.chmod(0o666)
    with pytest.warns(RuntimeWarning, match="other users may write"):
        assert answer(InferenceSession(path)) == expected


@pytest.mark.parametrize("words", [[1, 3], [0, 2], [1, 2], [1021, 1023], slice(1, None, 2)], ids=str)
def test_flipped_signs_do_not_cancel_in_a_checksum(words, cache):
    model_cache.ModelFolder(bytes(16)).save("record", normal(1 << 14))
    (file,) = cache.glob("*.model/*.weights")
    weights = np.fromfile(file, np.float32)
    weights[words] *= -1
    weights.tofile(file)
    assert not model_cache.ModelFolder(bytes(16)).load("record").is_intact()


def test_a_record_may_name_no_function():
    with pytest.warns(RuntimeWarning, match="may not name"):
        assert model_cache.ModelFolder(bytes(16)).save("record", [os.getcwd]) is None
    assert model_cache.ModelFolder(bytes(16)).save("record", [faltung.release_workspace]) is None


def test_records_share_the_weights_that_are_the_same():
    folder, (first, second) = model_cache.ModelFolder(bytes(16)), normal(2, 1 << 16)
    one, two = folder.save("one", [first]), folder.save("two", [first.copy(), second])
    assert two.is_intact() and np.shares_memory(one.value[0], two.value[0]) and (two.value[1] == second).all()
    assert sum(model_cache.folders().values()) < 2.1 * first.nbytes


def test_the_least_recently_used_models_go_beyond_the_limit_and_a_larger_one_is_not_saved(monkeypatch, cache):
    monkeypatch.setenv("FALTUNG_MODEL_CACHE_MIB", "4")
    (cache / "mine.model").mkdir(parents=True)
    folders = [model_cache.ModelFolder(bytes([number] * 16)) for number in range(5)]
    for number, folder in enumerate(folders):
        assert folder.save("record", np.zeros(1_500_000, np.uint8))
        os.utime(cache / folder.name, (number, number))
    assert list(model_cache.folders()) == [folders[4].name, folders[3].name] and (cache / "mine.model").exists()
    assert folders[0].save("large", np.zeros(5 << 20, np.uint8)) is None


def test_a_deleted_session_gives_back_its_plans_and_its_workspace(path):
    faltung.release_workspace()
    session = InferenceSession(path)
    answer(session)
    folder = weakref.ref(session._model.folder)
    assert faltung.cache_info().workspace_bytes > 0
    del session
    assert folder() is None and faltung.cache_info().workspace_bytes == 0
