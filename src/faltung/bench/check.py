"""Check every kernel on this machine's GPU, and then race cuDNN.

The most telling checks come first, and each result is printed as it comes. Checks run side by side in processes of
their own, which also compiles in parallel. The races are timed one at a time, once their kernels are compiled.
"""

import argparse
import importlib
import statistics
import time
from collections import defaultdict

from faltung.bench.workers import Result, run_checks
from faltung.core.cores import usable_cores

_LONGEST_SECONDS = 120
# Each process has a context of its own on the GPU, of about half a gigabyte.
_MOST_WORKERS = 16
# Of the time that is left after the checks, for compiling the races.
_COMPILING_SHARE = 0.45


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="parts of the names of checks and races (default: all)")
    parser.add_argument("--device", choices=("cuda",), default="cuda")
    parser.add_argument("--seconds", type=float, default=460, help="end after this long (default: 460)")
    parser.add_argument("--workers", type=int, default=min(len(usable_cores()), _MOST_WORKERS))


def _show(result: Result, detail: object) -> None:
    print(f"{'ok' if result.passed else 'FAILED':7}{result.name:58}{result.seconds:5.1f} s  {detail or ''}", flush=True)


def run(arguments: argparse.Namespace) -> int:
    deadline, workers = time.monotonic() + arguments.seconds, max(arguments.workers, 1)
    print(
        *(f"{name} {value}" for name, value in importlib.import_module("faltung.bench.cuda_cases").machine().items()),
        sep=", ",
    )
    suite = importlib.import_module("faltung.bench.cuda_checks")
    checks, races = (
        [check for check in each if any(name in check.name for name in arguments.names or [""])]
        for each in (suite.checks(), suite.races())
    )
    results = []
    for result in run_checks(checks, workers, deadline, _LONGEST_SECONDS):
        results.append(result)
        _show(result, result.detail)
    compiled, pause = set(), time.monotonic() + _COMPILING_SHARE * (deadline - time.monotonic())
    for result in run_checks(races, workers, pause, _LONGEST_SECONDS):
        if result.passed:
            compiled.add(result.name)
        else:
            results.append(result)
            _show(result, result.detail)
    speedups = defaultdict(list)
    for result in run_checks(
        [suite.timed(race) for race in races if race.name in compiled], 1, deadline, _LONGEST_SECONDS
    ):
        results.append(result)
        _show(result, result.detail)
        if result.passed:
            speedups[result.detail.kind].append(result.detail.speedup)
    for kind, ratios in speedups.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{kind}: {mean:.2f}x cuDNN in the mean of {len(ratios)}, worst {min(ratios):.2f}x")
    failed, left = sum(not result.passed for result in results), len(checks) + len(races) - len(results)
    print(f"{len(results) - failed} passed, {failed} failed, {left} not reached in {arguments.seconds:.0f} s")
    return int(failed > 0 or not results)
