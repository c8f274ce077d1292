"""A user's ONNX model as a case of the benchmark."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from faltung.bench import feeds, peers
from faltung.bench.case import OURS, Run, Settings, Trial
from faltung.core.cache import cached_property
from faltung.core.errors import ShapeError
from faltung.core.precision import Numerics
from faltung.graph.report import tabulate


@dataclass(frozen=True)
class ModelCase:
    TOLERANCE: ClassVar[float] = 1e-3
    """The reference is ONNX Runtime's float32 result, and deep networks magnify the rounding of both."""
    ROUNDED_TOLERANCE: ClassVar[float] = 1.0
    """In bfloat16 the error is the model's own affair, and is reported. This only rejects what is no answer at all."""

    path: Path
    shape: tuple[int, ...] | None
    """The shape of its one input."""
    feed_file: Path | None
    numerics: Numerics
    ranges: tuple[tuple[str, range], ...] = field(default=(), kw_only=True)
    """The sizes that each free axis takes in a service. Without a `shape`, the steady race has those in the middle."""
    family = "model"

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def rounds(self) -> bool:
        return self.numerics.precision == "bfloat16"

    @property
    def tolerance(self) -> float:
        return self.ROUNDED_TOLERANCE if self.rounds else self.TOLERANCE

    @cached_property
    def session(self) -> Any:
        return feeds.open_session(self.path, *self.numerics)

    @cached_property
    def given(self) -> feeds.Feed:
        return feeds.read_feed(self.feed_file)

    @cached_property
    def feed(self) -> feeds.Feed:
        inputs = self.session.get_inputs()
        if self.shape and (len(inputs) != 1 or self.given):
            raise ShapeError(f"--input is for a model's only input, but {self.path} has others; use --size or --feed")
        middle = self.feed_of({name: sizes[len(sizes) // 2] for name, sizes in self.ranges}) if self.ranges else None
        if middle and not self.shape:
            return middle
        missing = [each for each in inputs if each.name not in self.given]
        return self.given | {each.name: feeds.made_up(each, self.shape or _usual_shape(each)) for each in missing}

    def feed_of(self, sizes: Mapping[str, int]) -> feeds.Feed:
        """Return the inputs of the file, and made-up ones whose free axes have these sizes."""
        missing = [each for each in self.session.get_inputs() if each.name not in self.given]
        feeds.check_named(missing, sizes)
        return self.given | feeds.sized_feed(missing, sizes)

    def trial(self, settings: Settings) -> Trial:
        engines: Mapping[str, Callable[[], Run]] = {
            OURS: lambda: partial(self.session.run, None, self.feed),
            "onnxruntime": lambda: peers.onnxruntime_model(str(self.path), self.feed),
            "openvino": lambda: peers.openvino_model(str(self.path), self.feed, self.rounds),
        }
        self.session.run(None, self.feed)
        flops = sum(step.flops for step in self.session.report().steps)
        with peers.blaming_onnxruntime():
            expected = _joined(engines["onnxruntime"]()())
        return Trial(expected, engines, flops, read=_joined, tolerance=self.tolerance)

    def steps(self, peak_flops: float) -> str:
        report = self.session.report(self.feed)
        return f"{tabulate(report.steps, peak_flops)}\n{report.delegation}"


def _joined(results: Sequence[Any]) -> np.ndarray:
    """Return the numbers of all outputs."""
    numbers = (each for each in results if isinstance(each, np.ndarray) and each.dtype != object)
    return np.concatenate([np.zeros(0), *(each.ravel() for each in numbers)])


def relative_difference(results: Sequence[Any], expected: Sequence[Any]) -> float:
    ours, theirs = _joined(results), _joined(expected)
    return float(np.linalg.norm(ours - theirs) / (np.linalg.norm(theirs) or 1)) if len(ours) == len(theirs) else np.inf


def _usual_shape(declared: Any) -> list[int]:
    """Return an input's declared shape, in which a free batch is 1."""
    sizes = [1 if axis == 0 and not isinstance(size, int) else size for axis, size in enumerate(declared.shape)]
    if not all(isinstance(size, int) for size in sizes):
        raise ShapeError(
            f"input {declared.name!r} is a {declared.type} of shape {declared.shape}; "
            "give its shape with --input, its free axes with --size, or its value with --feed"
        )
    return sizes
