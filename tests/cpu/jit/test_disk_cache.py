"""Whatever happens to the kernel cache costs at most a compilation."""

import dataclasses
import json
import os
import shutil
import stat
import sys

import llvmlite
import pytest

from faltung.core import disk_cache
from faltung.cpu.jit import current_target
from faltung.cpu.target import code_fingerprint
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
    monkeypatch.setattr(disk_cache, "_warned", False)
    return tmp_path / "cache"


def test_a_second_process_compiles_nothing_and_recovers_from_damage(folder):
    kernels, loaded = compiled_and_loaded(folder)
    assert (kernels > 0, loaded) == (True, 0)
    warm = compiled_and_loaded(folder)
    assert warm[0] == 0 < warm[1]
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert compiled_and_loaded(folder) == (kernels, 0)
    assert compiled_and_loaded(folder) == warm
    if sys.platform == "linux":
        assert processes.run(COUNT + '    print("llvmlite.binding" in sys.modules)', FALTUNG_CACHE_DIR=folder).endswith(
            "False"
        )


def test_zipped_releases_keep_their_kernels_apart(folder, tmp_path):
    shutil.copytree(processes.ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__"))
    old = shutil.make_archive(tmp_path / "old", "zip", tmp_path / "src")
    with open(tmp_path / "src/faltung/cpu/micro/epilogue.py", "a") as file:
        file.write("\n")
    new = shutil.make_archive(tmp_path / "new", "zip", tmp_path / "src")
    script = "from faltung.core.fingerprint import source_digest; print(source_digest('cpu').hex())"
    assert processes.run(script, PYTHONPATH=old) != processes.run(script, PYTHONPATH=new)


def test_a_change_to_the_emitting_code_makes_new_kernels(folder, tmp_path):
    compiled_and_loaded(folder)
    shutil.copytree(processes.ROOT / "src" / "faltung", tmp_path / "faltung")
    assert compiled_and_loaded(folder, PYTHONPATH=tmp_path)[0] == 0
    with open(tmp_path / "faltung/cpu/micro/epilogue.py", "a") as file:
        file.write("\n")
    assert compiled_and_loaded(folder, PYTHONPATH=tmp_path)[1] == 0


def test_the_key_holds_the_processor_and_llvms_version(monkeypatch):
    fingerprint, host = code_fingerprint.__wrapped__, current_target()
    keys = {fingerprint(host), *(fingerprint(dataclasses.replace(host, **{f: "other"})) for f in ("cpu", "features"))}
    monkeypatch.setattr(llvmlite, "__version__", "1.0")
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
    disk_cache.write("name", "cpu", b"payload")
    disk_cache.write("other", "cpu", b"payload")
    assert disk_cache.read("name", "cpu") == b"payload"
    path = folder / "name.cpu.kernel"
    for damaged in (path.read_bytes()[:-1] + b"e", b"", (folder / "other.cpu.kernel").read_bytes()):
        path.write_bytes(damaged)
        assert disk_cache.read("name", "cpu") is None


def test_files_are_private_and_one_that_others_could_write_is_not_used(folder):
    disk_cache.write("name", "cpu", b"payload")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "name.cpu.kernel")] == [0o700, 0o600]
    (folder / "name.cpu.kernel").chmod(0o666)
    with pytest.warns(RuntimeWarning, match="other users may write"):
        assert disk_cache.read("name", "cpu") is None


def test_writing_keeps_the_cache_bounded_and_spares_other_files(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 10_000)
    folder.mkdir()
    (folder / "notes.txt").write_bytes(bytes(20_000))
    for number in range(2000):
        disk_cache.write(f"kernel{number}", "cpu", bytes(968))
    assert len(disk_cache.files()) < 1000
    disk_cache.trim()
    assert len(disk_cache.files()) == 10
    assert (folder / "notes.txt").exists()


def test_a_tilde_is_the_home_folder(tmp_path):
    assert compiled_and_loaded("~/kernels", cwd=tmp_path, HOME=tmp_path / "home")[0] > 0
    assert os.listdir(tmp_path) == ["home"]
    assert os.listdir(tmp_path / "home" / "kernels")


WARNINGS_AND_INFO = """
    import contextlib, io, json, warnings
    import faltung, faltung.bench.peak, faltung.cli
    faltung.bench.peak.peak_flops = lambda dtype: 1e9
    with contextlib.redirect_stdout(io.StringIO()) as info:
        faltung.cli.main(["info"])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert faltung.conv([[1, 2, 3]], [[[1, 1]]], algorithm="generic").tolist() == [[3, 5]]
    ignored = [line for line in info.getvalue().splitlines() if line.startswith("ignored")]
    print(json.dumps([[str(each.message) for each in caught], ignored]))
"""


@pytest.mark.parametrize(
    "reason", [None, "belong to user", "other users may write", "another processor (other;", "it cannot be", "home"]
)
def test_a_folder_that_is_ignored_gives_one_warning_and_a_line_of_info(folder, tmp_path, reason):
    before = ""
    if reason == "it cannot be":
        folder.touch()
    elif reason == "home":
        folder = "~nobody-of-this-name/kernels"
    else:
        compiled_and_loaded(folder)
        before = "\n    os.geteuid = lambda: os.getuid() + 1" if reason == "belong to user" else ""
        for path in list(folder.iterdir()):
            if reason == "belong to user" and os.getuid() == 0:
                os.chown(path, 4321, -1)
            elif reason == "other users may write":
                path.chmod(0o664)
            elif reason == "another processor (other;":
                path.rename(folder / path.name.replace(current_target().label, "other"))
    output = processes.run(before + WARNINGS_AND_INFO, cwd=tmp_path, FALTUNG_CACHE_DIR=folder)
    for messages in json.loads(output):
        assert [reason in message for message in messages] == [True] * bool(reason), messages
    assert not list(tmp_path.glob("~*"))


def test_a_folder_that_takes_no_file_is_named_with_the_cause(folder, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(disk_cache, "_without_blocking", refuse)
    with pytest.warns(RuntimeWarning, match=r"cannot be written to \(Permission denied\)") as caught:
        disk_cache.write("name", "cpu", b"payload")
        disk_cache.write("other", "cpu", b"payload")
    assert len(caught) == 1 and str(folder) in str(caught[0].message)
    assert disk_cache.why_unused("cpu") == ["it cannot be written to (Permission denied)"]
