"""Whole networks in a service, against ONNX Runtime: the start of a process, and requests of changing size.

    python benchmarks/serving.py [names]

The networks are those of `models.py`, exported with a free batch and free spatial axes. A request has a batch of 1 or
2, and from half to all of the usual length along each spatial axis. `faltung/bench/serving.py` says what is timed.
"""

import argparse
import tempfile
from pathlib import Path

import models
import torch
from networks import FirstOutput

from faltung.bench.model import ModelCase
from faltung.bench.serving import measure_requests, measure_starts
from faltung.core.precision import Numerics

REQUESTS = 24
# Networks that halve their images five times need sizes that this divides.
MULTIPLE = 32
# Where they are not all those after the channels.
FREE_AXES = {"hifi-gan": [1]}


def export(name, folder):
    model, x = models.build(name, train=False)
    path, ranges = Path(folder, f"{name}.onnx"), {0: range(1, 3)}
    for axis in FREE_AXES.get(name, range(2, x.ndim)):
        ranges[axis] = range(x.shape[axis], x.shape[axis] // 2 - 1, -MULTIPLE if x.ndim == 4 else -1)[::-1]
    names = {axis: f"axis{axis}" for axis in ranges}
    torch.onnx.export(FirstOutput(model).eval(), (x,), path, input_names=["x"], dynamic_axes={"x": names}, dynamo=False)
    return ModelCase(
        path, tuple(x.shape), None, Numerics(), ranges=tuple(zip(names.values(), ranges.values(), strict=True))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.MODELS))
    names = parser.parse_args().names
    print("Each cell has ours, and then ONNX Runtime's.\n")
    print("| Network | Empty cache, s | First answer, s | Peak memory, MiB | Mean request, ms | Longest, ms |")
    print("|---" + "|--:" * 5 + "|")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            case = export(name, folder)
            (cold, warm, peer), (ours, theirs) = (
                measure_starts(case).values(),
                measure_requests(case, REQUESTS).values(),
            )
        cells = [
            f"{cold.seconds:.2f}",
            f"{warm.seconds:.2f} / {peer.seconds:.2f}",
            f"{warm.peak_mib:.0f} / {peer.peak_mib:.0f}",
            f"{ours.mean * 1e3:.1f} / {theirs.mean * 1e3:.1f}",
            f"{ours.longest * 1e3:.1f} / {theirs.longest * 1e3:.1f}",
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
