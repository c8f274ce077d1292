import os

import pytest

from faltung.core.cores import container_quota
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
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_quota(tmp_path, tmp_path / "membership") == cores


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs Linux and two cores")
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
