"""Check every kernel on this machine's GPU, and then race cuDNN.

The most telling checks come first, and each result is printed as it comes. Checks run side by side in processes of
their own, which also compiles in parallel. The races are timed one at a time, once their kernels are compiled.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence

from faltung.bench import cuda_cases
from faltung.bench.workers import Check, Result, default_workers, run_checks

# The races may compile for this share of the time that the checks leave.
_COMPILING_SHARE = 0.45


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="parts of the names of checks and races (default: all)")
    parser.add_argument("--device", choices=("cuda",), default="cuda")
    parser.add_argument("--seconds", type=float, default=460, help="end after this long (default: 460)")
    parser.add_argument("--workers", type=int, default=default_workers())


def _shown(result: Result) -> Result:
    outcome = "ok" if result.passed else "FAILED"
    print(f"{outcome:7}{result.name:58}{result.seconds:5.1f} s  {result.detail or ''}", flush=True)
    return result


def _named(checks: Sequence[Check], names: Sequence[str]) -> list[Check]:
    return [check for check in checks if not names or any(name in check.name for name in names)]


def run(arguments: argparse.Namespace) -> int:
    deadline, workers = time.monotonic() + arguments.seconds, max(arguments.workers, 1)
    print(*(f"{name} {value}" for name, value in cuda_cases.machine().items()), sep=", ")
    # These two import PyTorch, which the other commands do without.
    from faltung.bench import cuda_checks, cuda_races

    checks, races = _named(cuda_checks.checks(), arguments.names), _named(cuda_races.races(False), arguments.names)
    results = [_shown(result) for result in run_checks(checks, workers, deadline)]
    compiled, pause = set(), time.monotonic() + _COMPILING_SHARE * (deadline - time.monotonic())
    for result in run_checks(races, workers, pause):
        if result.passed:
            compiled.add(result.name)
        else:
            results.append(_shown(result))
    speedups = defaultdict(list)
    for result in run_checks([race for race in cuda_races.races(True) if race.name in compiled], 1, deadline):
        results.append(_shown(result))
        if result.passed:
            speedups[result.detail.kind].append(result.detail.speedup)
    for kind, ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{kind}: {mean:.2f}x cuDNN in the mean of {len(ratios)}, worst {min(ratios):.2f}x")
    failed, left = sum(not result.passed for result in results), len(checks) + len(races) - len(results)
    print(f"{len(results) - failed} passed, {failed} failed, {left} not reached in {arguments.seconds:.0f} s")
    return int(failed > 0 or not results)
