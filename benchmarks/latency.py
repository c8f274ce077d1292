"""What a call costs beyond its arithmetic: latency, compilation, scratch memory, growth, Ctrl-C and the import.

    python benchmarks/latency.py

Each line shows its target, and the exit status says whether all are met. Run it on an idle machine.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from dataclasses import replace

import numpy as np

import faltung
from faltung.bench.conv_cases import CASES, OurCall

LAYERS = {case.name: case.layer for case in CASES}
SAMPLE = ("resnet-3x3-14", "resnet-1x1-expand", "mobilenet-3x3", "whisper-first", "dcgan-up", "x3d-depthwise")

IMPORT = """
import time, numpy
start = time.perf_counter()
import faltung
print(time.perf_counter() - start)
"""

FIRST_CALL = """
import sys, time, numpy as np, faltung.cpu
from faltung.bench.conv_cases import CASES, OurCall
layer = next(case.layer for case in CASES if case.name == sys.argv[1])
if sys.argv[2] == "later":
    faltung.conv(np.ones((1, 8, 4096)), np.ones((8, 8, 2)))
call = OurCall(layer, "call", "auto", np.ones(layer.input, "f4"), np.ones(layer.weight, "f4"), None)()
times = [time.perf_counter()]
for _ in range(2):
    call()
    times.append(time.perf_counter())
print((times[1] - times[0]) - (times[2] - times[1]))
"""

# Each would take minutes.
LONG_CALLS = {
    "forward call": "conv(ones(512, 512, 5000), ones(32, 512, 1000), algorithm='exact')",
    "weight gradient": "conv_grad_weight(*[ones(4096, 64, 512, 512)] * 2, (64, 64, 3, 3), padding=1)",
}

INTERRUPTED = """
import signal, numpy as np, faltung
signal.signal(signal.SIGINT, signal.default_int_handler)
ones = lambda *shape: np.broadcast_to(np.ones(shape[-1], "f4"), shape)
while True:
    try:
        print(flush=True)
        faltung.{}
    except KeyboardInterrupt:
        pass
"""


def in_new_process(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *arguments]
    return float(subprocess.run(command, env=os.environ | environment, check=True, stdout=subprocess.PIPE).stdout)


def ones(*shape):
    return np.ones(shape, np.float32)


def tiny_calls():
    x, w = ones(1, 4, 16), ones(4, 4, 3)
    layer, out = faltung.Conv(w), faltung.conv(x, w)
    calls = {"conv": lambda: faltung.conv(x, w), "layer": lambda: layer(x), "out=": lambda: layer(x, out=out)}
    for name, call in calls.items():
        seconds = min(timeit.repeat(call, number=2000, repeat=10)) / 2000
        yield f"repeated tiny call, {name}", seconds * 1e6, None if name == "out=" else 10, "µs"


def first_calls():
    """The time beyond a repeated call's. A process's very first call also sets up LLVM and the scheduler."""
    for moment, label in (("later", "a new layer"), ("first", "a process")):
        cold, warm = [], []
        for name in SAMPLE:
            with tempfile.TemporaryDirectory() as folder:
                for times in (cold, warm):
                    times.append(in_new_process(FIRST_CALL, name, moment, FALTUNG_CACHE_DIR=folder) * 1e3)
        for source, times, target in (("compiled", cold, 150), ("from disk", warm, 10)):
            limit = target if moment == "later" else None
            yield f"first call of {label}, {source}, median", statistics.median(times), limit, "ms"
            yield f"  worst ({SAMPLE[np.argmax(times)]})", max(times), limit, "ms"


def new_lengths():
    for kind, weight, options in (
        (faltung.Conv, ones(32, 32, 7), {"padding": "same"}),
        (faltung.Conv, ones(32, 1, 4), {"padding": "causal", "groups": 32}),
        (faltung.ConvTranspose, ones(32, 16, 4), {"stride": 2}),
    ):
        layer = kind(weight, **options)
        for length in (4000, 6000, 8000):
            layer(ones(1, 32, length))
        before = faltung.cache_info()
        for length in range(4001, 8000, 80):
            layer(ones(1, 32, length))
        kernels = sum(faltung.cache_info()[:2]) - sum(before[:2])
        yield f"kernels for 50 new lengths, {kind.__name__}{weight.shape}", kernels, 0, ""


def our_call(layer, mode):
    return OurCall(layer, mode, "auto", ones(*layer.input), ones(*layer.weight), ones(*layer.output))


def longer(layer):
    batch, channels, length, *rest = layer.input
    return replace(layer, input=(batch, channels, 10 * length, *rest))


def scratch_mib(layer, mode):
    """For each thread, and without the packed weights. A plan knows it, whereas a long call holds none afterwards."""
    return our_call(layer, mode).prepared().executable.scratch_bytes / 2**20


def scratch():
    for mode in ("prepared", "grad_weight"):
        for label, resize in (("the usual size", lambda layer: layer), ("ten times the size", longer)):
            needs = {name: scratch_mib(resize(layer), mode) for name, layer in LAYERS.items()}
            yield f"scratch per thread at {label}, {mode}, median", statistics.median(needs.values()), 16, "MiB"
            yield f"  worst ({max(needs, key=needs.get)})", max(needs.values()), 16, "MiB"


def growth():
    """It exceeds tenfold where only the usual size fits a cache."""

    def seconds(layer, mode):
        return min(timeit.repeat(our_call(layer, mode)(), number=1, repeat=20))

    for mode in ("prepared", "grad_weight"):
        factors = [seconds(longer(LAYERS[name]), mode) / seconds(LAYERS[name], mode) for name in SAMPLE]
        yield f"time at ten times the size, {mode}, median", statistics.median(factors), None, "x"
        yield f"  worst ({SAMPLE[np.argmax(factors)]})", max(factors), None, "x"


def interrupts():
    """The child prints a line whenever it starts the call anew. The first pause lets it compile."""
    for name, call in LONG_CALLS.items():
        delays = []
        with subprocess.Popen([sys.executable, "-c", INTERRUPTED.format(call)], stdout=subprocess.PIPE) as child:
            try:
                child.stdout.readline()
                for pause in (3, 0.53, 0.67, 0.81, 0.95):
                    time.sleep(pause)
                    start = time.perf_counter()
                    child.send_signal(signal.SIGINT)
                    if not child.stdout.readline():
                        sys.exit(f"the {name} did not survive Ctrl-C")
                    delays.append(time.perf_counter() - start)
            finally:
                child.kill()
        yield f"answer to Ctrl-C in a long {name}, worst of {len(delays)}", max(delays) * 1e3, 1000, "ms"


def import_time():
    yield "import faltung, after NumPy", min(in_new_process(IMPORT) for _ in range(5)) * 1e3, 100, "ms"


def main():
    missed = False
    for measure in (import_time, tiny_calls, first_calls, new_lengths, scratch, growth, interrupts):
        for label, value, target, unit in measure():
            over = target is not None and value > target
            missed |= over
            goal = "" if target is None else f"at most {target}"
            print(f"{label:70}{value:8.1f} {unit:5}{goal}{'  MISSED' * over}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
