"""The thread count, and counters for this process."""

import operator
import os
from dataclasses import dataclass
from functools import cache

from faltung.core.cores import container_quota, usable_cores
from faltung.core.errors import ShapeError

MAX_THREADS = 1024


def _from_environment(name: str) -> int | None:
    first = os.environ.get(name, "").split(",")[0].strip()
    return min(int(first), MAX_THREADS) if first.isdecimal() and int(first) else None


@dataclass
class State:
    threads: int | None
    """The user's choice, if there is one."""
    compiled: int = 0
    loaded_from_disk: int = 0


state = State(_from_environment("FALTUNG_NUM_THREADS"))


@cache
def default_threads() -> int:
    cores = len(usable_cores())
    return _from_environment("OMP_NUM_THREADS") or min(cores, container_quota() or cores, MAX_THREADS)


def get_num_threads() -> int:
    """The number of threads that a call on the CPU may use. Until one is set, tensors use PyTorch's count."""
    return state.threads or default_threads()


def set_num_threads(n: int) -> None:
    """Use up to `n` threads for every later call on the CPU. Results do not depend on it."""
    if not hasattr(n, "__index__") or not 1 <= operator.index(n) <= MAX_THREADS:
        raise ShapeError(f"the number of threads is {n!r} but must be an integer from 1 to {MAX_THREADS}")
    state.threads = operator.index(n)
