"""A rehearsal of `faltung check`: the kernels are interpreted, and stand-ins take the place of streams and graphs."""

import contextlib
import os
import threading
import time
from functools import partial

import pytest
import torch
from check_benchmark import on_the_host  # noqa: F401
from stand_ins import stream_log  # noqa: F401

from faltung.bench import conv_cases, cuda_cases, cuda_checks, cuda_races, workers
from faltung.bench.layer import Layer
from faltung.bench.workers import Check
from faltung.cli import main
from faltung.cuda import program

TINY = {
    "dense": ("direct", Layer((1, 8, 3, 4), 8, 2)),
    "depthwise": ("depthwise", Layer((1, 8, 9), 8, 3, groups=8)),
    "unfolded": ("im2col", Layer((1, 3, 9), 8, 2)),
}


class Graph(list):
    capturing = None

    def replay(self):
        for launch, arrays in self:
            launch(arrays)


@contextlib.contextmanager
def capture(graph):
    Graph.capturing = graph
    yield
    Graph.capturing = None


@pytest.fixture
def check(on_the_host, stream_log, monkeypatch, capsys):  # noqa: F811
    lock, launch = threading.Lock(), program.Launch.__call__

    def one_at_a_time(self, arrays):
        with lock:
            launch(self, arrays) if Graph.capturing is None else Graph.capturing.append((self, arrays))

    stand_ins = {"CUDAGraph": Graph, "graph": capture}
    stand_ins |= dict.fromkeys(("device", "synchronize", "set_sync_debug_mode"), contextlib.nullcontext)
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(program.Launch, "__call__", one_at_a_time)
    monkeypatch.setattr(workers, "START_METHOD", "fork")
    monkeypatch.setattr(cuda_checks, "SMALL_LAYERS", TINY)
    monkeypatch.setattr(cuda_checks, "TIMED_CALLS", 1)
    monkeypatch.setattr(cuda_cases, "filled", lambda layer: layer)
    cases = [conv_cases.ConvCase(name, name, TINY[name][1]) for name in ("dense", "depthwise")]
    monkeypatch.setattr(conv_cases, "CASES", cases)

    def run(*arguments):
        status = main(["check", "--device", "cuda", "--workers", "1", *arguments])
        return status, capsys.readouterr().out

    return run


def test_each_kind_of_check_passes_and_the_races_are_summed_up(check):
    layers = "dense call float16 channels-last", "depthwise grad_weight tf32", "race dense prepared float16"
    others = (
        "fused direct relu ",
        "int8 direct",
        "graph",
        "waiting",
        "threads",
        "dlpack",
        "host",
        "overlap groups=1 channels-first",
    )
    status, printed = check(*layers, *others, "adaptive_avg_pool float16", "training", "tf32_rounds", "changed_weights")
    assert status == 0 and "0 failed, 0 not reached" in printed, printed
    assert "depthwise grad_weight tf32: " in printed


def test_pytest_runs_the_same_cases_and_reports_each(check, monkeypatch, capsys):
    cases = [Check("sound", os.getcwd), Check("error", _fail), Check("left out", _hang)]
    monkeypatch.setattr(cuda_checks, "checks", lambda: cases)
    status = pytest.main(["-q", "-p", "no:cacheprovider", "-m", "gpu", "-k", "not left", os.path.dirname(__file__)])
    printed = capsys.readouterr().out
    assert status == 1 and "1 failed, 1 passed" in printed and "ValueError in _fail: wrong" in printed, printed


@pytest.mark.slow
def test_every_check_passes(check):
    status, printed = check("--seconds", "3000")
    assert status == 0 and "0 failed, 0 not reached" in printed, printed


def test_an_error_a_crash_and_a_hang_stop_no_other_check(check, monkeypatch):
    faults = [Check("error", _fail), Check("crash", partial(os._exit, 6)), Check("hang", _hang)]
    monkeypatch.setattr(cuda_checks, "checks", lambda: [*faults, Check("sound", os.getcwd)])
    monkeypatch.setattr(cuda_races, "races", lambda timed: [])
    monkeypatch.setattr(workers, "LONGEST_SECONDS", 2)
    status, printed = check()
    assert status == 1 and "1 passed, 3 failed" in printed
    assert all(cause in printed for cause in ("ValueError in _fail: wrong", "status 6", "did not end in time"))


def test_what_the_time_does_not_reach_is_counted(check, monkeypatch):
    monkeypatch.setattr(cuda_checks, "checks", lambda: [Check("hang", _hang)])
    assert "0 failed, 19 not reached" in check("--seconds", "0.2")[1]


def _fail():
    raise ValueError("wrong")


def _hang():
    time.sleep(600)
