"""A user's ONNX model as a case of the benchmark."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faltung.bench import peers
from faltung.bench.case import OURS, Run, Settings, Trial
from faltung.core.arrays import Array
from faltung.core.cache import cached_property
from faltung.core.dtypes import DType, is_float
from faltung.core.errors import ShapeError
from faltung.graph.report import tabulate

# The reference is ONNX Runtime's float32 result, and deep networks magnify the rounding of both.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class ModelCase:
    path: Path
    shape: tuple[int, ...] | None
    """Of its one input."""
    feed_file: Path | None
    algorithm: str
    family = "model"

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def session(self) -> Any:
        return importlib.import_module("faltung.onnx").InferenceSession(self.path, algorithm=self.algorithm)

    @cached_property
    def feed(self) -> dict[str, Array]:
        if self.feed_file:
            return dict(np.load(self.feed_file))
        inputs = self.session.get_inputs()
        if self.shape and len(inputs) != 1:
            raise ShapeError(f"{self.path} has {len(inputs)} inputs, so --input cannot tell their shapes; use --feed")
        return {each.name: _random(each, self.shape) for each in inputs}

    def trial(self, settings: Settings) -> Trial:
        engines: Mapping[str, Callable[[], Run]] = {
            OURS: lambda: partial(self.session.run, None, self.feed),
            "onnxruntime": lambda: peers.onnxruntime_model(str(self.path), self.feed),
            "openvino": lambda: peers.openvino_model(str(self.path), self.feed),
        }
        self.session.run(None, self.feed)
        flops = sum(step.flops for step in self.session.report().steps)
        return Trial(_joined(engines["onnxruntime"]()()), engines, flops, read=_joined, tolerance=_TOLERANCE)

    def steps(self, peak_flops: float) -> str:
        report = self.session.report(self.feed)
        return f"{tabulate(report.steps, peak_flops)}\n{report.delegation}"


def _joined(results: Sequence[Any]) -> Array:
    """The numbers of all outputs."""
    numbers = (each for each in results if isinstance(each, np.ndarray) and each.dtype != object)
    return np.concatenate([np.zeros(0), *(each.ravel() for each in numbers)])


def element_type(declared: Any) -> DType:
    if not declared.type.startswith("tensor("):
        raise ShapeError(f"input {declared.name!r} is a {declared.type}; give it with --feed")
    onnx = importlib.import_module("onnx")
    return onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(declared.type[7:-1].upper()))


def _random(declared: Any, shape: tuple[int, ...] | None) -> Array:
    """A free batch is 1. Integers are ones, which most models take as a token, a length or a mask."""
    sizes = shape or [
        1 if axis == 0 and not isinstance(size, int) else size for axis, size in enumerate(declared.shape)
    ]
    if not all(isinstance(size, int) for size in sizes):
        raise ShapeError(
            f"input {declared.name!r} is a {declared.type} of shape {declared.shape}; "
            "give its shape with --input, or all inputs with --feed"
        )
    dtype = element_type(declared)
    return np.random.default_rng(0).standard_normal(sizes).astype(dtype) if is_float(dtype) else np.ones(sizes, dtype)
