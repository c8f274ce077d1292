"""The races of `faltung check`: each of the benchmark's layers, in each pass and precision, against cuDNN."""

import itertools
import statistics
from functools import partial
from typing import NamedTuple

from faltung.bench import conv_cases, cuda_cases, cuda_checks
from faltung.bench.conv_cases import WANTED, ConvCase
from faltung.bench.workers import Check


class Timing(NamedTuple):
    kind: str
    algorithm: str
    ours: float
    theirs: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        return f"{self.algorithm:10}{self.ours * 1e6:8.0f} µs, cuDNN {self.theirs * 1e6:8.0f} µs {self.speedup:6.2f}x"


def _race(case: ConvCase, mode: str, precision: str, timed: bool) -> str | Timing:
    """Check a layer, or time it. Half precision is channels-last, and float32 lies as PyTorch leaves it."""
    layout = "channels-last" if precision == "float16" else "channels-first"
    arguments = cuda_cases.filled(case.layer), mode, precision, layout
    if not timed:
        return cuda_checks.convolution(*arguments)
    ours = cuda_checks.random_call(*arguments)
    runs = ours(), cuda_cases.cudnn(ours.layer, WANTED[mode], (ours.x, ours.w, ours.y), ours.tf32)
    calls = range(cuda_checks.TIMED_CALLS)
    seconds = [statistics.median(cuda_cases.device_seconds(run) for _ in calls) for run in runs]
    return Timing(f"{case.family} {mode} {precision}", ours.chosen(), *seconds)


def races(timed: bool) -> list[Check]:
    """The races. One that is not `timed` checks its layer's result, and so compiles its kernels."""
    modes = "prepared", *cuda_checks.PASSES[1:]
    return [
        Check(f"race {case.name} {mode} {precision}", partial(_race, case, mode, precision, timed))
        for precision, mode, case in itertools.product(("float16", "tf32", "float32"), modes, conv_cases.CASES)
    ]
