"""What the system grants this process: its cores, whatever OpenMP has pinned, and its container's limits."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Thread

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
# The runtimes of GCC, LLVM and Intel. A wheel that bundles one adds a hash to its name.
_OPENMP_LIBRARY = re.compile(r"/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*$", re.MULTILINE)
_MOUNT, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
# In /proc/self/stat, counted from after the program's name; and Linux's PF_FORKNOEXEC.
_FLAGS_FIELD, _FORKED_WITHOUT_EXEC = 6, 0x40
# It keeps the GIL, which a thread would otherwise have to wait for.
_get_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None


def _openmp_cores() -> set[int]:
    """The cores over which the loaded OpenMP runtimes spread their threads, if they are told to bind them.

    Such a runtime pins the main thread to one of them, and only it still knows the affinity from before.
    """
    cores: set[int] = set()
    if any(map(os.environ.get, _BINDING_VARIABLES)):
        with suppress(OSError):
            for path in set(_OPENMP_LIBRARY.findall(read_text("/proc/self/maps"))):
                with suppress(OSError, AttributeError):
                    cores.update(_places(ctypes.CDLL(path, os.RTLD_NOLOAD)))
    return cores


def _places(runtime: ctypes.CDLL) -> Iterator[int]:
    for place in range(runtime.omp_get_num_places()):
        members = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
        runtime.omp_get_place_proc_ids(place, members)
        yield from members


def usable_cores() -> set[int]:
    """Return the process's cores. They include the main thread's, so a thread that pins itself narrows nothing."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return os.sched_getaffinity(os.getpid()) | os.sched_getaffinity(0) | _openmp_cores()


def unpin(thread: Thread) -> None:
    """Let a new thread run on all usable cores, and not just on those that it has inherited."""
    if thread.native_id and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):
            os.sched_setaffinity(thread.native_id, usable_cores())


def current_core() -> int | None:
    """Return the core on which this thread runs, if the system tells."""
    return _get_core() if _get_core else None


def leave_core(core: int | None) -> None:
    """If this thread runs on that core, move it to another. Its affinity stays as it was."""
    if core is not None and current_core() == core:
        with suppress(OSError):  # It has no other.
            allowed = os.sched_getaffinity(0)
            os.sched_setaffinity(0, allowed - {core})
            os.sched_setaffinity(0, allowed)


def is_forked() -> bool:
    """Whether Linux says that this process is a fork that has not started another program since."""
    try:
        fields = read_text("/proc/self/stat").rpartition(")")[2].split()
    except OSError:
        return False
    return bool(int(fields[_FLAGS_FIELD]) & _FORKED_WITHOUT_EXEC)


def read_text(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.read())


def _group_settings(controller: str, names: Sequence[str], mount: str, membership: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group above this process that has them. Version 2 is named ""."""
    group = "/"
    with suppress(OSError, ValueError):
        for line in read_text(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            group = path if controller in controllers.split(",") else group
    # A container may have its own group mounted as the root, so that the lower ones do not exist.
    parts = [part for part in group.split("/") if part]
    for depth in range(len(parts) + 1):
        with suppress(OSError, ValueError):
            texts = [read_text(os.path.join(mount, controller, *parts[:depth], name)) for name in names]
            yield [int(word) for text in texts for word in text.split()]


def container_quota(mount: str = _MOUNT, membership: str = _MEMBERSHIP) -> int | None:
    """The least number of cores that any control group above this process, of version 2 or 1, lets it keep busy."""
    settings = [
        *_group_settings("", ["cpu.max"], mount, membership),
        *_group_settings("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], mount, membership),
    ]
    return min((-(-each[0] // each[1]) for each in settings if len(each) == 2 and min(each) > 0), default=None)


def container_memory(mount: str = _MOUNT, membership: str = _MEMBERSHIP) -> int | None:
    """The least number of bytes to which any control group above this process, of version 2 or 1, limits it."""
    settings = [
        *_group_settings("", ["memory.max"], mount, membership),
        *_group_settings("memory", ["memory.limit_in_bytes"], mount, membership),
    ]
    return min((limit for each in settings for limit in each if limit > 0), default=None)
