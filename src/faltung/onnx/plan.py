"""A model's subgraphs, run one after the other."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from faltung.core.cache import BoundedCache
from faltung.core.dtypes import is_float
from faltung.core.errors import UnsupportedError
from faltung.graph.report import StepReport
from faltung.onnx.delegate import Delegate, complete_types
from faltung.onnx.folding import fold_constants
from faltung.onnx.interpreter import Interpreter
from faltung.onnx.model import SMALL, Model, OnnxNode
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.partition import Executor, Subgraph, partition
from faltung.onnx.placement import CONVOLUTIONS, Placement, place_nodes
from faltung.onnx.region import Declined, Region
from faltung.onnx.report import whole_step

_SIZED_BY_DATA = ("", "NonZero", "Unique", "Compress", "NonMaxSuppression", "Range", "Cast")
_REMEMBERED_REFUSALS = 64


class PlanOptions(NamedTuple):
    algorithm: str
    options: Any
    """The user's `SessionOptions`, or None."""
    fixed: bool = False
    """Whether every value is expected to have the same shape in every run."""


class ModelPlan:
    def __init__(
        self, model: Model, placements: dict[OnnxNode, Placement], outputs: Sequence[str], settings: PlanOptions
    ) -> None:
        subgraphs = partition(placements, outputs, model.constants)
        self._stages = [_SubgraphRunner(model, subgraph, placements, settings) for subgraph in subgraphs]
        last_readers = {name: subgraph for subgraph in subgraphs for name in subgraph.inputs}
        self._spent = [
            [name for name in subgraph.inputs if last_readers[name] is subgraph and name not in outputs]
            for subgraph in subgraphs
        ]

    def run(self, values: dict[str, Any], run_options: Any = None, steps: list[StepReport] | None = None) -> None:
        """Add the outputs to `values`, and take from it what is spent. If there are `steps`, add each with its time."""
        for stage, spent in zip(self._stages, self._spent, strict=True):
            stage.run(values, run_options, steps)
            for name in spent:
                del values[name]

    def compile(self, values: dict[str, Any]) -> None:
        """A model in subgraphs tells its inner sizes only by running."""
        if len(self._stages) == 1 and isinstance(region := self._stages[0].runner, Region):
            with suppress(Declined):
                region.compile([values[name] for name in self._stages[0].subgraph.inputs])
                return
        self.run(values)

    def steps(self) -> Iterator[StepReport]:
        """Those of the latest run."""
        for stage in self._stages:
            yield from stage.steps()

    def delegated(self) -> Iterator[OnnxNode]:
        for stage in self._stages:
            yield from stage.delegated()

    def only_region(self) -> Region:
        """For a stream."""
        foreign = [
            node for stage in self._stages if not isinstance(stage.runner, Region) for node in stage.subgraph.nodes
        ]
        if len(self._stages) == 1 and isinstance(region := self._stages[0].runner, Region):
            return region
        blamed = next(
            (node for node in foreign if node.operator not in CONVERTERS), foreign[0] if foreign else "the model"
        )
        raise UnsupportedError(f"{blamed} cannot stream: it does not run in our graph")


def plan_model(model: Model, algorithm: str, options: Any) -> ModelPlan:
    complete_types(model, options)
    fold_constants(model, options)
    placements = place_nodes(model)
    dtypes, shapes = map(model.dtype, model.inputs), map(model.shape, model.inputs)
    fixed = (
        all(dtype is not None and (is_float(dtype) or dtype.itemsize == 1) for dtype in dtypes)
        and all(shape is not None and None not in shape for shape in shapes)
        and not any(
            placement is Placement.FOREIGN and node.operator in _SIZED_BY_DATA for node, placement in placements.items()
        )
    )
    return ModelPlan(model, placements, model.outputs, PlanOptions(algorithm, options, fixed))


class _SubgraphRunner:
    """One subgraph. At sizes where its graph declines a node, a plan that delegates that operator stands in."""

    def __init__(
        self, model: Model, subgraph: Subgraph, placements: dict[OnnxNode, Placement], settings: PlanOptions
    ) -> None:
        self._model, self.subgraph, self._roles, self._settings = model, subgraph, placements, settings
        self.runner: Delegate | Region | Interpreter
        if subgraph.executor is Executor.RUNTIME:
            self.runner = Delegate(model, subgraph.nodes, subgraph.inputs, subgraph.outputs, settings.options)
        elif subgraph.executor is Executor.GRAPH:
            self.runner = Region(model, subgraph, placements, settings.algorithm, settings.fixed)
        else:
            self.runner = Interpreter(model, subgraph, settings.algorithm)
        self._fallbacks: dict[str, ModelPlan] = {}
        self._refusals: BoundedCache[tuple[Any, ...], ModelPlan] = BoundedCache(_REMEMBERED_REFUSALS)
        self._latest: ModelPlan | None = None

    def run(self, values: dict[str, Any], run_options: Any, steps: list[StepReport] | None) -> None:
        given = [values[name] for name in self.subgraph.inputs]
        fallback = self._refusals.get(_sizes(given)) if self._refusals else None
        if fallback is None:
            try:
                start = time.perf_counter()
                values.update(zip(self.subgraph.outputs, self.runner.run(given, run_options), strict=True))
            except Declined as refusal:
                fallback = self._refusals.remember(_sizes(given), self._fallback(refusal.node.operator))
        self._latest = fallback
        if fallback:
            own = dict(zip(self.subgraph.inputs, given, strict=True))
            fallback.run(own, run_options, steps)
            values.update((name, own[name]) for name in self.subgraph.outputs)
        elif steps is not None:
            steps += self._steps(given, time.perf_counter() - start)

    def steps(self) -> Sequence[StepReport]:
        try:
            return list(self._latest.steps()) if self._latest else self._steps(None, None)
        except Declined as refusal:
            self._latest = self._fallback(refusal.node.operator)
            return self.steps()

    def delegated(self) -> Sequence[OnnxNode]:
        if self.subgraph.executor is Executor.RUNTIME:
            return self.subgraph.nodes
        return list(self._latest.delegated()) if self._latest else ()

    def _steps(self, given: Sequence[Any] | None, seconds: float | None) -> Sequence[StepReport]:
        if isinstance(self.runner, Region):
            return self.runner.steps() if given is None else self.runner.timed_steps(given)
        return [whole_step(self._model, self.subgraph, seconds)]

    def _fallback(self, operator: str) -> ModelPlan:
        if operator not in self._fallbacks:
            instead = Placement.LONE_CONVOLUTION if operator in CONVOLUTIONS else Placement.FOREIGN
            placements = {node: self._roles[node] for node in self.subgraph.nodes}
            placements |= {
                node: instead
                for node in placements
                if node.operator == operator and placements[node] is not Placement.ARITHMETIC
            }
            self._fallbacks[operator] = ModelPlan(self._model, placements, self.subgraph.outputs, self._settings)
        return self._fallbacks[operator]


def _sizes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        value.tobytes() if value.dtype.kind == "i" and value.size <= SMALL else value.shape for value in values
    )
