"""A rehearsal of `faltung bench --device cuda`: the kernels are interpreted, and PyTorch's CPU stands in for cuDNN."""

import json
import re
import time

import pytest
import torch

from faltung.bench import cuda_cases, race
from faltung.bench.conv_cases import CASES
from faltung.cli import main

LAYER = ["--input", "1,8,5", "--out-channels", "8", "--kernel", "2", "--stride", "2"]


class HostEvent:
    def __init__(self, enable_timing):
        self.timed = enable_timing

    def record(self):
        self.moment = time.perf_counter()

    def synchronize(self):
        self.done = True

    def elapsed_time(self, end):
        assert self.timed and end.timed and end.done
        return (end.moment - self.moment) * 1e3


@pytest.fixture
def on_the_host(monkeypatch):
    monkeypatch.setattr(cuda_cases, "DEVICE", "cpu")
    monkeypatch.setattr(cuda_cases, "_CLEARED_BYTES", 16)
    monkeypatch.setattr(race, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "the interpreter")
    monkeypatch.setattr(torch.cuda, "Event", HostEvent)


@pytest.fixture
def bench(on_the_host, capsys):
    def run(*arguments):
        status = main(["bench", "--device", "cuda", *LAYER, "--rounds", "1", "--slot", "0", *arguments, "--json"])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        run.text = printed.err
        return json.loads(printed.out)["cases"]

    return run


@pytest.mark.parametrize("mode", ["prepared", "call", "grad_input", "grad_weight"])
def test_both_contenders_are_checked_and_timed(bench, mode):
    (case,) = bench("--mode", mode, "--dtype", "float16", "--channels-last")
    assert set(case["seconds"]) == {"faltung", "torch"}


@pytest.mark.parametrize("mode,more", [("prepared", ["--transposed"]), ("call", ["--tf32"]), ("grad_weight", [])])
def test_a_sweep_checks_and_times_each_block_shape(bench, mode, more):
    _, *swept = bench("--sweep", "--algorithm", "direct", "--mode", mode, *more)
    assert swept
    assert all(set(case["seconds"]) == {"faltung"} for case in swept)
    assert re.search(r"\(80, '(tf32|float32)'\): \{\(\d+, \d+, \d+\): [\d.]+", bench.text)


def test_without_a_gpu_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--device", "cuda"]) == 2
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


def test_filling_changes_only_the_batch():
    for case in CASES:
        batch, *item = cuda_cases.filled(case.layer).input
        assert batch >= case.layer.input[0] and tuple(item) == case.layer.input[1:]
