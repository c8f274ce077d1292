"""Checking the contenders of a trial, and timing them side by side."""

import math
import statistics
import time
from dataclasses import dataclass, field

import numpy as np

from faltung.bench.case import OURS, Case, Run, Settings, Trial

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}
# Tensor cores cut both factors to 10 bits.
TF32_TOLERANCE = 2e-3
# A peer that rounds worse than we promise to stays in the race.
_PEER_SLACK = 100
# OpenMP's threads spin for about 30 ms after a call, on the cores that the next contender needs.
_PAUSE_SECONDS = 0.05


@dataclass
class Outcome:
    name: str
    family: str
    flops: int
    algorithm: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    """The norm of each result's error, relative to the exact result's."""
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> str | None:
        return min(self.seconds.keys() - {OURS}, key=self.seconds.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        peer = self.fastest_peer
        return self.seconds[peer] / self.seconds[OURS] if peer and OURS in self.seconds else None


def _checked(trial: Trial, settings: Settings, outcome: Outcome) -> dict[str, Run]:
    """The contenders that get the right result."""
    runs = {}
    for name in (OURS, *settings.peers):
        try:
            run = trial.contenders[name]() if name in trial.contenders else None
            if run is None:
                continue
            result = trial.read(run())
        except Exception as problem:  # Peers raise types of their own, and one's failure must not end the race.
            outcome.failures[name] = f"{type(problem).__name__}: {' '.join(str(problem).split())[:200]}"
            continue
        error = math.inf
        if result.shape == trial.exact.shape:
            error = float(np.linalg.norm(result - trial.exact) / (np.linalg.norm(trial.exact) or 1))
        if error <= (trial.tolerance or TOLERANCE[settings.dtype.name]) * (1 if name == OURS else _PEER_SLACK):
            runs[name], outcome.errors[name] = run, error
        else:
            outcome.failures[name] = f"wrong result, with a relative error of {error:.1e}"
    return runs


def median_seconds(trial: Trial, run: Run, slot: float) -> float:
    """Return the median of the calls that fit into `slot` seconds, at least three, after two that warm the caches."""
    for _ in range(2):
        trial.clock(run)
    samples: list[float] = []
    deadline = time.perf_counter() + slot
    while len(samples) < 3 or time.perf_counter() < deadline:
        samples.append(trial.clock(run))
    return statistics.median(samples)


def race(case: Case, settings: Settings, rounds: int, slot: float) -> Outcome | None:
    """Contenders take turns, so that a slow spell of the machine meets all. Each keeps its best round."""
    trial = case.trial(settings)
    if trial is None:
        return None
    outcome = Outcome(case.name, case.family, trial.flops)
    runs = _checked(trial, settings, outcome)
    outcome.algorithm = trial.algorithm() if OURS in runs else ""
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(_PAUSE_SECONDS)
            outcome.seconds[name] = min(median_seconds(trial, run, slot), outcome.seconds.get(name, math.inf))
    return outcome
