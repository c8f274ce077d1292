"""A step of training with SGD: the time and the peak memory of eager PyTorch, `accelerate` and `compile`.

    python benchmarks/training.py                            a table of all models
    python benchmarks/training.py --only resnet-50 --steps   the time of each step of the forward and backward graphs

It needs `transformers`, and Linux for the memory. Each contender runs in a process of its own, with an empty kernel
cache. "start" is the time of its first three steps, which trace and compile. The memory is the most that the process
holds in a later step, beyond what it held with the model built.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from models import MODELS, build

import faltung.torch
from faltung.graph.report import tabulate
from faltung.torch.capture.training import record_of

CONTENDERS = {
    "eager": lambda model: model,
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "accelerate": faltung.torch.accelerate,
    "compile": faltung.torch.compile,
}
FIRST_STEPS, TIMED_STEPS = 3, 9
# With it glibc returns large blocks at once, so that the resident memory is what is in use. It slows a step down.
PROMPT_FREEING = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def prepared(name, contender):
    model, x = build(name, train=True)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.1
    is_last = contender == "channels last" and x.ndim == 4
    return CONTENDERS[contender](model), x.contiguous(memory_format=torch.channels_last) if is_last else x


def loss_of(model, x):
    y = model(x)
    return (y if isinstance(y, torch.Tensor) else y[0]).square().mean()


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def measure(name, contender):
    model, x = prepared(name, contender)
    optimiser, before = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9), mebibytes("VmRSS")

    def step():
        start = time.perf_counter()
        optimiser.zero_grad()
        loss_of(model, x).backward()
        optimiser.step()
        return time.perf_counter() - start

    first = sum(step() for _ in range(FIRST_STEPS))
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    seconds = statistics.median(step() for _ in range(TIMED_STEPS))
    return {"start": first, "seconds": seconds, "memory": mebibytes("VmHWM") - before}


def in_new_processes(name, contender):
    """The times from one process, and the memory from a second, which finds the kernels compiled."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--measure", contender, "--only", name]
        environment = os.environ | {"FALTUNG_CACHE_DIR": folder}
        timed, weighed = (
            json.loads(subprocess.run(command, env=environment | more, stdout=subprocess.PIPE, check=True).stdout)
            for more in ({}, PROMPT_FREEING)
        )
    return timed | {"memory": weighed["memory"]}


def print_steps(name):
    model, x = prepared(name, "compile")
    for _ in range(FIRST_STEPS):
        loss_of(model, x).backward()
    loss = loss_of(model, x)
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += {each for each, _ in node.next_functions if each is not None} - set(nodes)
        if node.name() == "RegionFunctionBackward":
            for direction, steps in zip(("forward", "backward"), record_of(node).timed_steps(), strict=True):
                print(f"\n{name}, {direction}\n{tabulate(steps)}")


def print_table(names):
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| model |", " | ".join(CONTENDERS), "|\n" + "|---" * (1 + len(CONTENDERS)) + "|")
    for name in names:
        found = [in_new_processes(name, contender) for contender in CONTENDERS]
        eager = min(each["seconds"] for each in found[:2])
        cells = (
            f"{each['seconds'] * 1e3:.0f} ms, {eager / each['seconds']:.2f}x, "
            f"{each['memory']:.0f} MiB; start {each['start']:.1f} s"
            for each in found
        )
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--steps", action="store_true")
    parser.add_argument("--measure", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.only[0], arguments.measure)))
    elif arguments.steps:
        for name in arguments.only:
            print_steps(name)
    else:
        print_table(arguments.only)


if __name__ == "__main__":
    main()
