"""Networks in int8: time and error beside ONNX Runtime and OpenVINO.

    python benchmarks/quantized.py [names]

The networks are `microsoft/resnet-50` on a photo, and those of `models.py`, quantised by ONNX Runtime's tools. An
error is the distance from the float network's result, relative to its norm. "As defined" is that of the file's own
arithmetic, done in floats.
"""

import argparse
import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import models
import networks
import numpy as np
import onnxruntime
import skimage
import torch
import transformers
from onnxruntime import quantization

from faltung.bench.case import OURS, Settings
from faltung.bench.model import ModelCase
from faltung.bench.race import race
from faltung.core.precision import Numerics

TRAINED = "trained-resnet-50"
CONTENDERS = (*networks.ENGINES, OURS)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def unoptimised(path, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, feed)[0].ravel()


@dataclass(frozen=True)
class QuantizedCase(ModelCase):
    """Everybody races, however far from the float network's result."""

    exact: np.ndarray

    def trial(self, settings):
        return replace(super().trial(settings), exact=self.exact, tolerance=np.inf)


def build(name):
    if name != TRAINED:
        return models.build(name, train=False)
    photo = (skimage.transform.resize(skimage.data.chelsea(), (224, 224)) - 0.45) / 0.225
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, torch.tensor(photo, dtype=torch.float32).permute(2, 0, 1)[None].contiguous()


def measure(name, folder):
    _, path, feed_file = networks.export(name, *build(name), folder)
    feed = dict(np.load(feed_file))
    exact = unoptimised(path, feed)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path, path, Samples(feed), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    defined = np.linalg.norm(unoptimised(path, feed) - exact) / np.linalg.norm(exact)
    return race(
        QuantizedCase(path, None, feed_file, Numerics(), exact), Settings(peers=networks.ENGINES), 5, 0.3
    ), defined


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[TRAINED, "mobilenet-v2", "regnet-y"])
    logging.disable(logging.WARNING)
    print("| Network | ONNX Runtime | OpenVINO | faltung | Speed-up | Errors, in that order | As defined |")
    print("|---" + "|--:" * 6 + "|")
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as folder:
            outcome, defined = measure(name, Path(folder))
        if outcome.failures:
            raise SystemExit(f"{name}: {outcome.failures}")
        times = " | ".join(f"{outcome.seconds[each] * 1e3:.1f}" for each in CONTENDERS)
        errors = ", ".join(f"{outcome.errors[each]:.3f}" for each in CONTENDERS)
        print(f"| {name} | {times} | {outcome.speedup:.2f} | {errors} | {defined:.3f} |", flush=True)


if __name__ == "__main__":
    main()
