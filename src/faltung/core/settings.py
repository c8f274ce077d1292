"""The thread count, the limits of a run, and counters for this process."""

import operator
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from faltung.core.cores import container_quota, is_forked, usable_cores
from faltung.core.errors import ShapeError

MAX_THREADS = 1024


def _from_environment(name: str) -> int | None:
    first = os.environ.get(name, "").split(",")[0].strip()
    return min(int(first), MAX_THREADS) if first.isdecimal() and int(first) else None


@dataclass
class ProcessState:
    threads: int | None
    """The user's choice, if there is one."""
    compiled: int = 0
    loaded_from_disk: int = 0
    forked: bool = False
    """Whether this process may have inherited OpenMP's state, but not its threads, from a fork."""


state = ProcessState(_from_environment("FALTUNG_NUM_THREADS"), forked="torch" in sys.modules and is_forked())


class RunLimits(NamedTuple):
    threads: int | None = None
    """Takes the place of the default thread count. A lower count that the user has set still holds."""
    poll: Callable[[], None] | None = None
    """Called before a native run and a few times a second during it. It stops the run by raising."""


_NO_LIMITS = RunLimits()
current_limits: ContextVar[RunLimits] = ContextVar("current_limits", default=_NO_LIMITS)


@contextmanager
def run_limits(threads: int | None = None, poll: Callable[[], None] | None = None) -> Iterator[None]:
    """Apply `RunLimits` to this thread's runs on the CPU. The limits of an enclosing block still hold."""
    outer = current_limits.get()
    threads = min(threads, outer.threads or MAX_THREADS) if threads else outer.threads
    token = current_limits.set(RunLimits(threads, poll or outer.poll))
    try:
        yield
    finally:
        current_limits.reset(token)


@cache
def core_count() -> int:
    """How many cores this process can keep busy."""
    cores = len(usable_cores())
    return min(cores, container_quota() or cores, MAX_THREADS)


@cache
def default_threads() -> int:
    return _from_environment("OMP_NUM_THREADS") or core_count()


def _after_fork() -> None:
    """A worker process often narrows its affinity before it starts to work."""
    state.forked = True
    core_count.cache_clear()
    default_threads.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use. Until one is set, tensors use PyTorch's count."""
    return state.threads or default_threads()


def allowed_threads(usual: int | None = None) -> int:
    """Return the thread count under the current limits. `usual` takes the place of the default."""
    if limit := current_limits.get().threads:
        return min(limit, state.threads or limit)
    return state.threads or usual or default_threads()


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for every later call on the CPU. Results do not depend on it."""
    if not hasattr(n, "__index__") or not 1 <= operator.index(n) <= MAX_THREADS:
        raise ShapeError(f"the number of threads is {n!r} but must be an integer from 1 to {MAX_THREADS}")
    state.threads = operator.index(n)
