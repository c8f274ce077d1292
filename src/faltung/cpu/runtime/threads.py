"""Where helper threads come from: our own workers, or PyTorch's OpenMP team for its tensors.

OpenMP's threads spin after each of PyTorch's operators, so workers of our own would fight them for the cores.
But OpenMP hangs in a child that was forked after its use, so other arrays never go that way.
"""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from faltung.core.allocation import aligned_bytes
from faltung.core.cores import is_forked, unpin
from faltung.core.dtypes import INT64
from faltung.core.settings import state
from faltung.cpu.loader import symbol_address
from faltung.cpu.runtime import native
from faltung.cpu.runtime.records import LINE_BYTES, SPINS_BEFORE_SLEEP, Team


class Workers:
    """Daemon threads that spin in native code, without the GIL, while there is work, and otherwise sleep."""

    def __init__(self) -> None:
        self._team = aligned_bytes(LINE_BYTES).view(INT64)
        self._team[:] = 0
        self._team[Team.ATTEND] = native.address("attend")
        self._team[Team.PATIENCE] = SPINS_BEFORE_SLEEP
        self._team[Team.YIELD] = (
            symbol_address("kernel32", "SwitchToThread")
            if sys.platform == "win32"
            else symbol_address(None, "sched_yield")
        )
        self._alarms: list[threading.Lock] = []
        self.address = int(self._team.ctypes.data)
        # Workers may still spin while the interpreter frees its objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def forking_by(self, fork: int) -> int:
        """Return the address of a routine that starts OpenMP's team through this `__kmpc_fork_call`."""
        words = [Team.FORK, Team.MICROTASK, Team.LOCATION]
        self._team[words] = fork, native.address("microtask"), ctypes.addressof(_LOCATION)
        return native.address("fork")

    def wake(self, count: int) -> None:
        if len(self._alarms) < count:
            self._spawn(count)
        for alarm in self._alarms[:count]:
            if alarm.locked():
                with suppress(RuntimeError):  # Another caller was quicker.
                    alarm.release()

    def _spawn(self, count: int) -> None:
        with suppress(RuntimeError):  # No more threads can be started: the callers do the work.
            while len(self._alarms) < count:
                alarm = threading.Lock()
                worker = threading.Thread(target=self._serve, args=(alarm,), name="faltung-worker", daemon=True)
                worker.start()
                unpin(worker)
                self._alarms.append(alarm)

    def _serve(self, alarm: threading.Lock) -> None:
        serve: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(native.address("serve"))
        while alarm.acquire():
            serve(self.address)


@cache
def workers() -> Workers:
    return Workers()


class _SourceLocation(ctypes.Structure):
    """What `__kmpc_fork_call` is told of the source code that calls it."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_LOCATION = _SourceLocation((0, 2, 0, 0), b";faltung;launch;0;0;;")
_LIBRARIES = {"win32": "libiomp5md.dll", "darwin": "libtorch_cpu.dylib"}


@cache
def openmp_entry() -> int:
    """Return `GOMP_parallel` of the runtime that PyTorch is linked to, or what stands in for it, or 0."""
    torch = sys.modules["torch"]
    if state.forked or is_forked() or not torch.backends.openmp.is_available():
        return 0
    library = os.path.join(os.path.dirname(str(torch.__file__)), "lib", _LIBRARIES.get(sys.platform, "libtorch_cpu.so"))
    if sys.platform == "win32" and (fork := symbol_address(library, "__kmpc_fork_call")):
        return workers().forking_by(fork)
    return symbol_address(library, "GOMP_parallel")


def _after_fork() -> None:
    workers.cache_clear()
    openmp_entry.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
