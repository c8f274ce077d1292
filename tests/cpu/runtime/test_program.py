"""What a run can be told, and what it can tell: limits, failures and the mode of floats."""

import threading
from typing import NamedTuple

import numpy as np
import pytest

import faltung
from faltung.core.dtypes import INT64
from faltung.core.settings import run_limits
from faltung.cpu.jit import Pointer, routine
from faltung.cpu.runtime.builder import Builder, Failure, Stage
from faltung.cpu.runtime.memory import array_buffer, table
from support import processes


class Check(NamedTuple):
    values: Pointer
    limits: Pointer
    done: Pointer
    too_large: Failure
    negative: Failure


@routine
def check(k, number, job):
    with k.when(job.values[number] > job.limits[number]):
        job.too_large.report(k)
    with k.when(job.values[number] < 0):
        job.negative.report(k)
    job.done[number] = 1


def checking_program():
    """Two stages of four tasks, each of which checks a value and marks it as done."""
    builder, values, done = Builder(), array_buffer(0, INT64), array_buffer(1, INT64)
    for stage in range(2):
        failures = [builder.failure(faltung.ShapeError, f"{fault} in {stage}") for fault in ("too large", "negative")]
        builder.add(Stage(check, Check(values + 4 * stage, table([9] * 4), done + 4 * stage, *failures), 4, 10**6))
    return builder.program().sized()


def test_a_failure_ends_the_run_after_its_stage_and_the_earliest_is_raised():
    program, done = checking_program(), np.zeros(8, INT64)
    with pytest.raises(faltung.ShapeError, match="too large in 0"):
        program.run([np.array([-1, 0, 0, 10, -1, 0, 0, 0], INT64), done], None)
    assert done.tolist() == [1] * 4 + [0] * 4
    with pytest.raises(faltung.ShapeError, match="negative in 1"):
        program.run([np.array([0, 0, 0, 9, -1, 0, 0, 0], INT64), done], None)
    program.run([np.zeros(8, INT64), done], None)


def test_a_programs_words_hold_no_address():
    first, second = checking_program(), checking_program()
    assert first.words.tolist() == second.words.tolist()


def test_polling_stops_a_call_that_would_take_minutes():
    polls = []

    def poll():
        polls.append(threading.current_thread())
        if len(polls) == 2:
            raise TimeoutError

    ones = np.broadcast_to(np.ones(10**6, "f4"), (10**5, 1, 10**6))
    with run_limits(poll=poll), pytest.raises(TimeoutError):
        faltung.conv_grad_weight(ones, ones, (1, 1, 63), padding=31)
    assert polls == [threading.current_thread()] * 2


def test_a_runs_limit_takes_the_place_of_the_default_thread_count():
    script = """
        from faltung.core.settings import run_limits
        for count in (1, 3):
            with run_limits(threads=count), run_limits(threads=5):
                convolve(length=200_000)
            assert threading.active_count() == count
    """
    processes.run(script, FALTUNG_NUM_THREADS=None, OMP_NUM_THREADS=2)


def test_the_callers_mode_of_floats_changes_no_result_and_is_left_as_it_was():
    torch = pytest.importorskip("torch")
    x, weight = np.full((1, 16, 40_000), 1e-39, np.float32), np.ones((16, 16, 3), np.float32)
    expected = faltung.conv(x, weight, algorithm="exact")
    assert expected.all()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormal numbers")
    try:
        results = [faltung.conv(x, weight, algorithm="exact").tobytes() for _ in range(3)]
        assert not (x * np.float32(2)).tobytes().strip(b"\0")
    finally:
        torch.set_flush_denormal(False)
    assert results == [expected.tobytes()] * 3
