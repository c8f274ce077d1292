"""The processor's peak rate of multiply-adds, measured."""

import time
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.settings import get_num_threads
from faltung.cpu.jit import Index, Kernel, Pointer, Target, Value, current_target, routine
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import array_buffer

_TURNS = 100_000
_TASKS_PER_THREAD = 32
_REPEATS = 8


class _Job(NamedTuple):
    turns: Index
    factor: Pointer
    totals: Pointer


def _chains(target: Target) -> int:
    """Enough independent sums to hide the latency of every unit, and few enough to stay in registers."""
    return target.registers * 3 // 4


@routine
def _multiply_add(k: Kernel, task: Value, job: _Job) -> None:
    factor = job.factor.broadcast()
    # Chains that started alike would be merged into one.
    sums = [k.variable(factor + chain) for chain in range(_chains(k.target))]
    for _ in k.range(job.turns, nonempty=True):
        for chain in sums:
            chain.value = chain.value * factor + factor
    job.totals[task] = sum((chain.value for chain in sums), factor).sum()


def peak_flops(dtype: DType) -> float:
    """Measure the FLOP/s of all threads, in float32 or float64."""
    target, tasks = current_target(), _TASKS_PER_THREAD * get_num_threads()
    instructions = tasks * _TURNS * _chains(target)
    job = _Job(_TURNS, array_buffer(0, dtype), array_buffer(1, dtype))
    builder = Builder()
    builder.add(Stage(_multiply_add, job, tasks, instructions // 2))
    program = builder.program().sized()
    assert program
    arrays, seconds = (np.full(1, 0.5, dtype), np.empty(tasks, dtype)), []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        program.run(arrays, None)
        seconds.append(time.perf_counter() - start)
    return 2 * instructions * target.lanes(dtype) / min(seconds)
