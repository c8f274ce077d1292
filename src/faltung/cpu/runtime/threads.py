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
from faltung.core.cores import current_core, leave_core, unpin
from faltung.core.dtypes import INT64
from faltung.core.settings import MAX_THREADS, state
from faltung.cpu.loader import symbol_address
from faltung.cpu.runtime import native
from faltung.cpu.runtime.records import LINE_BYTES, SPINS_BEFORE_SLEEP, Team


class Workers:
    """Daemon threads that spin in native code, without the GIL, while there is work, and otherwise sleep."""

    def __init__(self) -> None:
        self._team = aligned_bytes((1 + MAX_THREADS) * LINE_BYTES).view(INT64)
        self._team[:] = 0
        self._team[Team.ATTEND] = native.address("attend")
        self._team[Team.PATIENCE] = SPINS_BEFORE_SLEEP
        self._team[Team.YIELD] = (
            symbol_address("kernel32", "SwitchToThread")
            if sys.platform == "win32"
            else symbol_address(None, "sched_yield")
        )
        self._alarms: list[threading.Lock] = []
        self._spawning = threading.Lock()
        self._callers_core: int | None = None
        self.address = int(self._team.ctypes.data)
        self._team[Team.BUSY_FLAGS] = self.address + LINE_BYTES
        # Workers may still spin while the interpreter frees its objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def forking_by(self, fork: int) -> int:
        """Return the address of a routine that starts OpenMP's team through this `__kmpc_fork_call`."""
        words = [Team.FORK, Team.MICROTASK, Team.LOCATION]
        self._team[words] = fork, native.address("microtask"), ctypes.addressof(_LOCATION)
        return native.address("fork")

    def wake(self, count: int) -> None:
        if len(self._alarms) < count and self._spawning.acquire(blocking=False):
            try:
                self._spawn(count)
            finally:
                self._spawning.release()
        for alarm in self._alarms[:count]:
            if alarm.locked():
                self._callers_core = current_core()
                with suppress(RuntimeError):  # Another caller was quicker.
                    alarm.release()

    def _spawn(self, count: int) -> None:
        """A slot is taken before its worker starts, so that not even Ctrl-C can give two workers the same one."""
        for slot in range(len(self._alarms) + 1, count + 1):
            (alarm := threading.Lock()).acquire()
            self._alarms.append(alarm)
            worker = threading.Thread(target=self._serve, args=(alarm, slot), name="faltung-worker", daemon=True)
            try:
                worker.start()
            except RuntimeError:  # No more threads can be started: the callers do the work.
                self._alarms.pop()
                return
            unpin(worker)

    def _serve(self, alarm: threading.Lock, slot: int) -> None:
        serve: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(native.address("serve"))
        while alarm.acquire():
            # Linux may wake a thread on its waker's core, and keep both there while another core idles.
            leave_core(self._callers_core)
            serve(self.address, slot)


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
    if state.forked or not torch.backends.openmp.is_available():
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
