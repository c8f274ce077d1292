"""Whole networks in inference: both of our front ends against the faster of ONNX Runtime and OpenVINO.

    python benchmarks/networks.py [--plot docs/images/networks.png] [--precision bfloat16] [names]

The networks are those of `models.py`, exported to ONNX. Each answer is checked against ONNX Runtime's first. In
bfloat16 the peers are OpenVINO's default and our own float32, and the errors are listed.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import models
import numpy as np
import torch

import faltung.onnx
import faltung.torch
from faltung.bench.case import OURS, Settings
from faltung.bench.model import ModelCase
from faltung.bench.race import race
from faltung.bench.report import plot
from faltung.core.precision import Numerics

ENGINES = ("onnxruntime", "openvino")


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return y if isinstance(y, torch.Tensor) else y[0]


@dataclass(frozen=True)
class NetworkCase(ModelCase):
    """The PyTorch model races too, compiled."""

    model: torch.nn.Module

    def trial(self, settings):
        trial, x = super().trial(settings), torch.from_numpy(self.feed["x"])

        def compiled():
            model = faltung.torch.compile(self.model, precision=self.numerics.precision)
            return lambda: [models.answer(model, x, train=False).numpy()]

        def in_float32():
            return partial(faltung.onnx.InferenceSession(self.path).run, None, self.feed)

        return replace(trial, contenders={**trial.contenders, "compile": compiled, "float32": in_float32})


def export(name, model, x, folder):
    """The model, and the files that hold it and its input."""
    model, path, feed = FirstOutput(model).eval(), Path(folder, f"{name}.onnx"), Path(folder, "feed.npz")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    np.savez(feed, x=x.numpy())
    return model, path, feed


def measure(name, precision, peers):
    with tempfile.TemporaryDirectory() as folder:
        model, path, feed = export(name, *models.build(name, train=False), folder)
        case = NetworkCase(path, None, feed, Numerics(precision=precision), model)
        outcome = race(case, Settings(peers=peers), 5, 0.4)
    if outcome.failures:
        raise SystemExit(f"{name}: {outcome.failures}")
    return outcome


def in_bfloat16(names):
    print("| Network | OpenVINO's default | Its error | `faltung.onnx` | Its error | Speed-up | Over float32 |")
    print("|---" + "|--:" * 6 + "|")
    speedups, peers = [], ("openvino", "float32")
    for name in names:
        outcome = measure(name, "bfloat16", peers)
        speedups.append([outcome.seconds[peer] / outcome.seconds[OURS] for peer in peers])
        cells = [f"{outcome.seconds[each] * 1e3:.1f} | {outcome.errors[each]:.1e}" for each in ("openvino", OURS)]
        print(f"| {name} |", " | ".join([*cells, *(f"{each:.2f}" for each in speedups[-1])]), "|", flush=True)
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*speedups, strict=True)]
    print("| Geometric mean | | | | |", " | ".join(means), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.MODELS))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    arguments, outcomes, speedups = parser.parse_args(), [], []
    if arguments.precision == "bfloat16":
        in_bfloat16(arguments.names)
        return
    print("| Network | ONNX Runtime | OpenVINO | `faltung.onnx` | Speed-up | `faltung.torch.compile` | Speed-up |")
    print("|---" + "|--:" * 6 + "|")
    for name in arguments.names:
        outcome = measure(name, "float32", (*ENGINES, "compile"))
        ms = {label: seconds * 1e3 for label, seconds in outcome.seconds.items()}
        best = min(ms[engine] for engine in ENGINES)
        speedups.append([best / ms[front] for front in (OURS, "compile")])
        cells = [f"{ms[label]:.1f}" for label in ENGINES]
        cells += [f"{ms[front]:.1f} | {best / ms[front]:.2f}" for front in (OURS, "compile")]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)
        outcomes.append(replace(outcome, seconds={label: outcome.seconds[label] for label in (OURS, *ENGINES)}))
    means = [f"{statistics.geometric_mean(column):.2f}" for column in zip(*speedups, strict=True)]
    print("| Geometric mean | | | |", " | | ".join(means), "|")
    if arguments.plot:
        plot(outcomes, "Whole ONNX models in float32, on two cores", arguments.plot)


if __name__ == "__main__":
    main()
