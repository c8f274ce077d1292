"""Whole models: eager PyTorch, `accelerate` with and without `freeze`, and frozen `torch.compile`.

    python benchmarks/models.py                 inference
    python benchmarks/models.py --train         a forward and a backward pass
    python benchmarks/models.py --no-compile    without `torch.compile`, which needs a C++ compiler and minutes

It needs `transformers`, for the architectures alone: the weights are random and nothing is downloaded. Each first
answer is timed in a new process with empty kernel caches. Answers are compared with eager PyTorch's before they count.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch._inductor.config
import transformers

import faltung.torch

IMAGE = (3, 224, 224)
# The model, the shape of one input, and the batch size in training.
MODELS = {
    "resnet-50": (lambda: transformers.ResNetModel(transformers.ResNetConfig()), IMAGE, 4),
    "mobilenet-v2": (lambda: transformers.MobileNetV2Model(transformers.MobileNetV2Config()), IMAGE, 8),
    "regnet-y": (lambda: transformers.RegNetModel(transformers.RegNetConfig()), IMAGE, 4),
    "convnext-tiny": (lambda: transformers.ConvNextModel(transformers.ConvNextConfig()), IMAGE, 2),
    "hifi-gan": (lambda: transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig()), (125, 80), 1),
    "encodec-decoder": (lambda: transformers.EncodecModel(transformers.EncodecConfig()).decoder, (128, 225), 1),
}
CONTENDERS = {
    "plain": faltung.torch.accelerate,
    "fused": lambda model: faltung.torch.accelerate(model, fuse=True),
    "frozen": lambda model: faltung.torch.accelerate(model, freeze=True),
    "compile": torch.compile,
}
LEAST_ROUNDS, LEAST_SECONDS = 7, 12


def build(name, train):
    """A model whose activations stay near 1, as a trained one's do, and an input for it."""
    make, shape, batch = MODELS[name]
    torch.manual_seed(0)
    model, x = make(), torch.randn(batch if train else 1, *shape)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            module.reset_running_stats()
        elif hasattr(module, "output_padding"):
            module.reset_parameters()
    with torch.no_grad():
        model.train()(x)
    return model.train(train), x


def answer(model, x, train):
    """The output, after the backward pass too in training."""
    with torch.set_grad_enabled(train):
        y = model(x)
        y = y if isinstance(y, torch.Tensor) else y[0]
        if train:
            torch.autograd.grad(y.square().mean(), list(model.parameters()), allow_unused=True)
        return y.detach()


def first_answer(name, contender, train):
    """Seconds from the call that prepares the model to its first output, with nothing cached."""
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(["FALTUNG_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"], folder)
        command = [sys.executable, __file__, "--first", contender, "--only", name, *["--train"] * train]
        return float(subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True).stdout)


def steady_times(models, x, train):
    """The contenders take turns call by call, so that a slow spell of the machine falls on all of them."""
    samples, end = {label: [] for label in models}, time.perf_counter() + LEAST_SECONDS
    while len(samples["eager"]) < LEAST_ROUNDS or time.perf_counter() < end:
        for label, model in models.items():
            start = time.perf_counter()
            answer(model, x, train)
            samples[label].append(time.perf_counter() - start)
    return {label: statistics.median(times) for label, times in samples.items()}


def race(name, contenders, train):
    """Print one row, and return the speed-ups."""
    torch.compiler.reset()
    eager, x = build(name, train)
    expected = answer(copy.deepcopy(eager), x, train)
    models = {label: CONTENDERS[label](copy.deepcopy(eager)) for label in contenders}
    for label, model in models.items():
        if not (error := (answer(model, x, train) - expected).norm() / expected.norm()) < 2e-3:
            sys.exit(f"{label} gives another answer than eager PyTorch for {name}: relative error {error:.1e}")
    seconds = steady_times({"eager": eager} | models, x, train)
    cells = [name, f"{seconds['eager'] * 1e3:.1f} ms"]
    for label in contenders:
        first = first_answer(name, label, train)
        cells.append(f"{seconds[label] * 1e3:.1f} ms, {seconds['eager'] / seconds[label]:.2f}x; first {first:.1f} s")
    print("|", " | ".join(cells), "|", flush=True)
    return [seconds["eager"] / seconds[label] for label in contenders]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", action="store_true")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--first", choices=CONTENDERS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch._inductor.config.freezing = not arguments.train
    if arguments.first:
        model, x = build(arguments.only[0], arguments.train)
        start = time.perf_counter()
        answer(CONTENDERS[arguments.first](model), x, arguments.train)
        print(time.perf_counter() - start)
        return
    contenders = ["plain"] if arguments.train else ["plain", "fused", "frozen"]
    contenders += [] if arguments.no_compile else ["compile"]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| model | eager |", " | ".join(contenders), "|\n" + "|---" * (2 + len(contenders)) + "|")
    speedups = [race(name, contenders, arguments.train) for name in arguments.only]
    means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*speedups, strict=True)]
    print("| geometric mean | |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
