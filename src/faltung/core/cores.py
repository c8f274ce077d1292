"""The cores that this process may use: its affinity, whatever OpenMP has pinned, and its container's quota."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from threading import Thread

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# The runtimes of GCC, LLVM and Intel. A wheel that bundles one adds a hash to its name.
_OPENMP_LIBRARY = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*$", re.MULTILINE)


def _openmp_cores() -> set[int]:
    """The cores over which the loaded OpenMP runtimes spread their threads, if they are told to bind them.

    Such a runtime pins the main thread to one of them, and only it still knows the affinity from before.
    """
    cores: set[int] = set()
    if any(map(os.environ.get, _BINDING_VARIABLES)):
        with suppress(OSError):
            for path in set(_OPENMP_LIBRARY.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))):
                with suppress(OSError, AttributeError):
                    cores.update(_places(ctypes.CDLL(path, os.RTLD_NOLOAD)))
    return cores


def _places(runtime: ctypes.CDLL) -> Iterator[int]:
    for place in range(runtime.omp_get_num_places()):
        members = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, members)
        yield from members


def usable_cores() -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(0) | _openmp_cores()


def unpin(thread: Thread) -> None:
    """Let a new thread run on all usable cores, and not just on the one that it may have inherited."""
    if thread.native_id and (cores := _openmp_cores()):
        with suppress(OSError):
            os.sched_setaffinity(thread.native_id, cores | os.sched_getaffinity(0))


def container_quota(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The least number of cores that any control group above this process, of version 2 or 1, lets it keep busy."""
    groups = {"": "/", "cpu": "/"}
    with suppress(OSError, ValueError):
        for line in os.fsdecode(membership.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path))
    quotas = []
    for controller, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        # A container may have its own group mounted as the root, so that the lower ones do not exist.
        group = PurePosixPath(groups[controller].lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((mount / controller / level / n).read_text() for n in names).split())
                if quota > 0 and period > 0:
                    quotas.append(-(-quota // period))
    return min(quotas, default=None)
