"""What a service meets beside steady calls: the start of a process, and requests of changing size."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faltung.bench import peers
from faltung.bench.feeds import Feed, open_session
from faltung.bench.model import ModelCase, relative_difference
from faltung.core.errors import FaltungError, UnsupportedError
from faltung.core.settings import get_num_threads

_WARM_STARTS = 3
# ONNX Runtime's threads spin for about 60 ms after a run, and would take a core from the next contender.
_PAUSE_SECONDS = 0.1

_FIRST_ANSWER = """
import importlib, json, sys, time
import numpy as np
package, model, feed, options = sys.argv[1:]
feed, options = dict(np.load(feed)), json.loads(options)
begun = time.perf_counter()
engine = importlib.import_module(package)
if "threads" in options:
    options["sess_options"] = engine.SessionOptions()
    options["sess_options"].intra_op_num_threads = options.pop("threads")
engine.InferenceSession(model, **options).run(None, feed)
seconds = time.perf_counter() - begun
status = open("/proc/self/status").read().split() if sys.platform == "linux" else ["VmHWM:", "0"]
print(seconds, float(status[status.index("VmHWM:") + 1]) / 1024)
"""


class Start(NamedTuple):
    """A new process, from importing the engine to its first answer."""

    seconds: float
    peak_mib: float | None
    """Its largest resident set, or None where the system does not tell."""


class Latencies(NamedTuple):
    """The seconds that an engine took for a series of requests."""

    mean: float
    median: float
    longest: float


def _start(package: str, files: Sequence[Path], options: Mapping[str, Any], times: int) -> Start:
    command = [sys.executable, "-c", _FIRST_ANSWER, package, *map(str, files), json.dumps(options)]
    variables = os.environ | {"FALTUNG_NUM_THREADS": str(get_num_threads()), "ORT_DISABLE_TELEMETRY": "1"}
    figures = []
    for _ in range(times):
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            raise UnsupportedError(f"a new process of {package} failed on the model: {cause}")
        figures.append([float(word) for word in done.stdout.split()[-2:]])
    seconds, peak = map(statistics.median, zip(*figures, strict=True))
    return Start(seconds, peak or None)


@contextmanager
def _empty_cache() -> Iterator[Path]:
    """Point FALTUNG_CACHE_DIR at a new folder, and give a place for other files."""
    before = os.environ.get("FALTUNG_CACHE_DIR")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["FALTUNG_CACHE_DIR"] = os.path.join(folder, "cache")
        try:
            yield Path(folder)
        finally:
            del os.environ["FALTUNG_CACHE_DIR"]
            if before is not None:
                os.environ["FALTUNG_CACHE_DIR"] = before


def measure_starts(case: ModelCase) -> dict[str, Start]:
    """Start with an empty cache, then with the one that this has left, and then ONNX Runtime."""
    with _empty_cache() as folder:
        files, options = (case.path, folder / "feed.npz"), case.numerics._asdict()
        np.savez(files[1], **case.feed)  # type: ignore[arg-type]
        return {
            "faltung, empty cache": _start("faltung.onnx", files, options, 1),
            "faltung": _start("faltung.onnx", files, options, _WARM_STARTS),
            "onnxruntime": _start("onnxruntime", files, {"threads": get_num_threads()}, _WARM_STARTS),
        }


def measure_requests(case: ModelCase, count: int) -> dict[str, Latencies]:
    """Time `count` requests of random sizes, with every pause, in a session that follows one which served others."""
    draw = random.Random(0)

    def request() -> Feed:
        return case.feed_of({name: draw.choice(sizes) for name, sizes in case.ranges})

    with _empty_cache():
        earlier = open_session(case.path, *case.numerics)
        for _ in range(count):
            earlier.run(None, request())
        del earlier
        sessions = open_session(case.path, *case.numerics), peers.onnxruntime_session(str(case.path))
        timings = [_timed_request([each.run for each in sessions], request(), case.tolerance) for _ in range(1 + count)]
    return {
        name: Latencies(statistics.mean(seconds), statistics.median(seconds), max(seconds))
        for name, seconds in zip(("faltung", "onnxruntime"), zip(*timings[1:], strict=True), strict=True)
    }


def _timed_request(runs: Sequence[Callable[[None, Feed], Sequence[Any]]], feed: Feed, tolerance: float) -> list[float]:
    seconds, results = [], []
    for run in runs:
        time.sleep(_PAUSE_SECONDS)
        begun = time.perf_counter()
        with peers.blaming_onnxruntime():
            results.append(run(None, feed))
        seconds.append(time.perf_counter() - begun)
    if not (difference := relative_difference(*results)) <= tolerance:
        shapes = {name: value.shape for name, value in feed.items()}
        raise FaltungError(f"on {shapes} the result differs from ONNX Runtime's by {difference:.1e} of its norm")
    return seconds


def tabulate_starts(starts: Mapping[str, Start]) -> str:
    rows = [
        f"{name:22}{each.seconds:10.3f}{round(each.peak_mib) if each.peak_mib else '-':>10}"
        for name, each in starts.items()
    ]
    return "\n".join([f"{'First answer':22}{'seconds':>10}{'peak MiB':>10}", *rows])


def tabulate_requests(requests: Mapping[str, Latencies]) -> str:
    rows = [f"{name:22}" + "".join(f"{seconds * 1e3:10.2f}" for seconds in each) for name, each in requests.items()]
    return "\n".join([f"{'Changing sizes, ms':22}" + "".join(f"{name:>10}" for name in Latencies._fields), *rows])
