import os

import numpy as np
import pytest

import faltung
from faltung.core import allocation
from faltung.core.cores import container_memory, container_quota, current_core, leave_core
from support import processes


def version_1(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": str(quota), f"cpu/{group}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        (None, {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        ("0::/pod/a:b", {"pod/cpu.max": "300000 100000", "pod/a:b/cpu.max": "200000 100000"}, 2),
        ("0::/pod/app", {"cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ("0::/pod/app", {"other/cpu.max": "100000 100000"}, None),
        ("3:cpu,cpuacct:/docker/unmounted", version_1(".", 300000), 3),
        ("4:cpuset:/x\n3:cpuacct,cpu:/pod/app\n0::/y", version_1("pod", 400000) | version_1("pod/app", -1), 4),
        ("3:cpu:/", version_1(".", -1), None),
        ("nonsense", {}, None),
    ],
)
def test_the_quota_is_the_least_of_any_group_above_the_process(tmp_path, membership, files, cores):
    assert container_quota(*control_groups(tmp_path, membership, files)) == cores


def control_groups(folder, membership, files):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return folder, folder / "membership"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/pod/app", {"pod/memory.max": "4096", "pod/app/memory.max": "max"}, 4096),
        ("0::/", {"memory.max": "max"}, None),
        ("5:memory:/pod\n3:cpu:/other", {"memory/pod/memory.limit_in_bytes": "8192"}, 8192),
    ],
)
def test_the_memory_limit_is_the_least_of_any_group_above_the_process(tmp_path, membership, files, limit):
    assert container_memory(*control_groups(tmp_path, membership, files)) == limit


def test_a_result_beyond_the_containers_memory_is_refused(monkeypatch):
    monkeypatch.setattr(allocation, "container_memory", lambda: 1 << 20)
    monkeypatch.setattr(allocation, "_memory_bytes", allocation._memory_bytes.__wrapped__)
    with pytest.raises(MemoryError, match="may use 1,048,576"):
        faltung.conv(np.ones((1, 1, 3), "f4"), np.ones((1, 1, 3), "f4"), padding=200_003)


two_cores = pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs Linux and two cores"
)


@two_cores
def test_a_thread_that_pins_itself_narrows_neither_the_count_nor_the_workers_but_a_child_does():
    script = """
        import faltung.core.settings
        faltung.core.settings.container_quota, cores = lambda: None, os.sched_getaffinity(0)

        def pinned():
            os.sched_setaffinity(0, {min(cores)})
            convolve(length=200_000)

        def child():
            os.sched_setaffinity(0, {min(cores)})
            assert faltung.get_num_threads() == 1

        (thread := threading.Thread(target=pinned)).start()
        thread.join()
        workers = [thread for thread in threading.enumerate() if thread.name == "faltung-worker"]
        assert faltung.get_num_threads() == len(cores) and os.sched_getaffinity(workers[0].native_id) == cores
        in_child(child)
    """
    processes.run(script, OMP_NUM_THREADS=None, FALTUNG_NUM_THREADS=None)


@two_cores
def test_a_thread_leaves_only_the_core_that_it_is_on_and_keeps_its_affinity(monkeypatch):
    allowed, masks = os.sched_getaffinity(0), []
    monkeypatch.setattr("faltung.core.cores.current_core", lambda: min(allowed))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, mask: masks.append(mask))
    for core in None, max(allowed), min(allowed):
        leave_core(core)
    assert masks == [allowed - {min(allowed)}, allowed] and current_core() in allowed


@two_cores
@pytest.mark.parametrize("given", [1, 2])
def test_the_core_to_which_openmp_pins_the_main_thread_is_not_inherited(given):
    pytest.importorskip("torch")
    script = f"""
        allowed = set(sorted(os.sched_getaffinity(0))[-{given}:])
        os.sched_setaffinity(0, allowed)
        import torch, faltung
        torch.ones(1 << 20).exp()
        pinned = os.sched_getaffinity(0)
        assert len(pinned) == 1
        faltung.core.settings.container_quota = lambda: None
        assert faltung.get_num_threads() == {given}
        faltung.set_num_threads(2)
        convolve()
        (worker,) = (thread for thread in threading.enumerate() if thread.name == "faltung-worker")
        assert os.sched_getaffinity(worker.native_id) == allowed
        assert os.sched_getaffinity(0) == pinned
    """
    processes.run(script, OMP_PROC_BIND="true", OMP_PLACES="threads", OMP_NUM_THREADS=None, FALTUNG_NUM_THREADS=None)
