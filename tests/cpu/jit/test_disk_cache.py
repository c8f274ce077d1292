"""Whatever happens to the kernel cache costs at most a compilation."""

import dataclasses
import os
import shutil
import stat

import pytest

from faltung.cpu.jit import compiler, current_target, disk_cache
from support import processes

COUNT = """
    import faltung
    assert faltung.conv([[1, 2, 3]], [[[1, 1]]], algorithm="generic").tolist() == [[3, 5]]
    print(*faltung.cache_info()[:2])
"""


def compiled_and_loaded(folder, before="", **variables):
    return tuple(map(int, processes.run(before + COUNT, FALTUNG_CACHE_DIR=folder, **variables).split()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_second_process_compiles_nothing_and_recovers_from_damage(folder):
    kernels, loaded = compiled_and_loaded(folder)
    assert (kernels > 0, loaded) == (True, 0)
    assert compiled_and_loaded(folder) == (0, kernels)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert compiled_and_loaded(folder) == (kernels, 0)
    assert compiled_and_loaded(folder) == (0, kernels)


def test_a_change_to_the_emitting_code_makes_new_kernels(folder, tmp_path):
    compiled_and_loaded(folder)
    shutil.copytree(processes.ROOT / "src" / "faltung", tmp_path / "faltung")
    assert compiled_and_loaded(folder, PYTHONPATH=tmp_path)[0] == 0
    with open(tmp_path / "faltung/cpu/micro/epilogue.py", "a") as file:
        file.write("\n")
    assert compiled_and_loaded(folder, PYTHONPATH=tmp_path)[1] == 0


def test_the_key_holds_the_processor_and_llvms_version(monkeypatch):
    fingerprint, host = compiler._fingerprint.__wrapped__, current_target()
    keys = {fingerprint(host), *(fingerprint(dataclasses.replace(host, **{f: "other"})) for f in ("cpu", "features"))}
    monkeypatch.setattr(compiler.llvm, "llvm_version_info", (1, 0, 0))
    assert len(keys | {fingerprint(host)}) == 4


def test_several_processes_fill_one_cache_at_once(folder):
    for process in [processes.start(COUNT, FALTUNG_CACHE_DIR=folder) for _ in range(4)]:
        processes.finish(process)
    assert not list(folder.glob("partial*"))
    assert compiled_and_loaded(folder)[0] == 0


def test_a_full_disk_leaves_no_file_behind(folder):
    limit = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert compiled_and_loaded(folder, limit, PYTHONDONTWRITEBYTECODE=1)[0] > 0
    assert not list(folder.iterdir())


@pytest.mark.parametrize("home", ["unwritable", "unknown"])
def test_no_home_is_needed(tmp_path, home):
    (tmp_path / "file").touch()
    nobody = f"\n    os.chdir({str(tmp_path)!r}); import pwd; pwd.getpwuid = {{}}.__getitem__"
    path = tmp_path / "file" / "home" if home == "unwritable" else None
    assert compiled_and_loaded(None, nobody, HOME=path, XDG_CACHE_HOME=None)[0] > 0
    assert os.listdir(tmp_path) == ["file"]


def test_a_flipped_bit_an_empty_file_and_anothers_file_are_misses(folder):
    disk_cache.write("name", b"payload")
    disk_cache.write("other", b"payload")
    assert disk_cache.read("name") == b"payload"
    path = folder / "name.kernel"
    for damaged in (path.read_bytes()[:-1] + b"e", b"", (folder / "other.kernel").read_bytes()):
        path.write_bytes(damaged)
        assert disk_cache.read("name") is None


def test_files_are_private_and_one_that_others_could_write_is_not_used(folder):
    disk_cache.write("name", b"payload")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "name.kernel")] == [0o700, 0o600]
    (folder / "name.kernel").chmod(0o666)
    assert disk_cache.read("name") is None


def test_writing_keeps_the_cache_bounded_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache.trim, "__defaults__", (10_000,))
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(20_000))
    for number in range(2000):
        disk_cache.write(f"kernel{number}", bytes(968))
    assert len(disk_cache.files()) < 1000
    disk_cache.trim()
    assert len(disk_cache.files()) == 10
    assert (folder / "notes.txt").exists()
