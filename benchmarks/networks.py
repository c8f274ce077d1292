"""Whole networks in inference: both of our front ends against the faster of ONNX Runtime and OpenVINO.

    python benchmarks/networks.py [--plot docs/images/networks.png] [names]

The networks are those of `models.py`, exported to ONNX. Each answer is checked against ONNX Runtime's first.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import models
import numpy as np
import torch

import faltung.torch
from faltung.bench.case import OURS, Settings
from faltung.bench.model import ModelCase
from faltung.bench.race import race
from faltung.bench.report import plot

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
            model = faltung.torch.compile(self.model)
            return lambda: [models.answer(model, x, train=False).numpy()]

        return replace(trial, contenders={**trial.contenders, "compile": compiled})


def export(name, model, x, folder):
    """The model, and the files that hold it and its input."""
    model, path, feed = FirstOutput(model).eval(), Path(folder, f"{name}.onnx"), Path(folder, "feed.npz")
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False)
    np.savez(feed, x=x.numpy())
    return model, path, feed


def measure(name, folder):
    model, path, feed = export(name, *models.build(name, train=False), folder)
    outcome = race(NetworkCase(path, None, feed, "auto", model), Settings(peers=(*ENGINES, "compile")), 5, 0.4)
    if outcome.failures:
        raise SystemExit(f"{name}: {outcome.failures}")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(models.MODELS))
    parser.add_argument("--plot", type=Path)
    arguments, outcomes, speedups = parser.parse_args(), [], []
    print("| Network | ONNX Runtime | OpenVINO | `faltung.onnx` | Speed-up | `faltung.torch.compile` | Speed-up |")
    print("|---" + "|--:" * 6 + "|")
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as folder:
            outcome = measure(name, folder)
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
