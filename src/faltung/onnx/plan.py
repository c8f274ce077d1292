"""A model's subgraphs, run one after the other.

`placement.py` says where each node runs, and `partition.py` groups the nodes. A subgraph of supported operators is an
`OnnxRegion` (`region.py`), and one for ONNX Runtime is a `Delegate`. Most models are a single region.
"""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from faltung.core.dtypes import is_float
from faltung.core.errors import FaltungError, UnsupportedError
from faltung.graph.group import NetworkGroup
from faltung.graph.report import StepReport
from faltung.onnx.delegate import Delegate, complete_types
from faltung.onnx.eager import EagerNode
from faltung.onnx.errors import blaming
from faltung.onnx.folding import fold_constants
from faltung.onnx.host import DelegateHost
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.partition import Executor, Subgraph, partition
from faltung.onnx.placement import IN_GRAPH, Placement, Placements
from faltung.onnx.records import RegionOutline
from faltung.onnx.region import OnnxRegion
from faltung.onnx.report import whole_step
from faltung.onnx.translation import Declined, branch_number

_SIZED_BY_DATA = ("", "If", "NonZero", "Unique", "Compress", "NonMaxSuppression", "Range", "Resize", "Upsample")


class PlanOptions(NamedTuple):
    host: DelegateHost
    group: NetworkGroup
    fixed: bool = False
    """Whether the inputs have the same shapes in every run."""
    declined: frozenset[str] = frozenset()
    """The operators that a graph cannot take at the sizes for which this plan is the fallback."""


class ModelPlan:
    """Computes `outputs` from what some ordered nodes of a model read."""

    def __init__(self, model: Model, nodes: Sequence[OnnxNode], outputs: Sequence[str], options: PlanOptions) -> None:
        placements = Placements(model, nodes, outputs, options.declined)
        options = options._replace(fixed=options.fixed and _keeps_sizes(model, placements))
        subgraphs = partition(placements, outputs, model.constants)
        self._runners = [_runner(model, subgraph, placements, options) for subgraph in subgraphs]
        last_readers = {name: subgraph for subgraph in subgraphs for name in subgraph.inputs}
        self._spent = [
            [name for name in subgraph.inputs if last_readers[name] is subgraph and name not in outputs]
            for subgraph in subgraphs
        ]

    def run(self, values: dict[str, Any], run_options: Any = None, steps: list[StepReport] | None = None) -> None:
        """Add the outputs to `values`, and take from it what is spent. If there are `steps`, add each with its time."""
        for runner, spent in zip(self._runners, self._spent, strict=True):
            results = runner.run([values[name] for name in runner.subgraph.inputs], run_options, steps)
            values.update(zip(runner.subgraph.outputs, results, strict=True))
            for name in spent:
                del values[name]

    def compile(self, values: dict[str, Any]) -> None:
        """Compile the kernels for a feed. A model of several subgraphs tells its inner sizes only by running."""
        if len(self._runners) == 1 and isinstance(runner := self._runners[0], _GraphRunner):
            with suppress(Declined):
                runner.region.network.compile([values[name] for name in runner.subgraph.inputs])
                return
        self.run(values)

    def steps(self) -> Iterator[StepReport]:
        """Yield the steps of the latest run."""
        for runner in self._runners:
            yield from runner.steps()

    def delegated(self) -> Iterator[OnnxNode]:
        for runner in self._runners:
            yield from runner.delegated()

    def outlines(self) -> list[RegionOutline] | None:
        """Return its regions in order, or None if it runs anything else."""
        regions = [runner.region.outline for runner in self._runners if isinstance(runner, _GraphRunner)]
        return regions if len(regions) == len(self._runners) else None

    def only_region(self) -> OnnxRegion["ModelPlan"]:
        """Return the region that is the whole model, for a stream."""
        if len(self._runners) == 1 and isinstance(runner := self._runners[0], _GraphRunner):
            return runner.region
        outside = [node for each in self._runners if not isinstance(each, _GraphRunner) for node in each.subgraph.nodes]
        if not outside:
            raise UnsupportedError("the model cannot stream: it is constant, or a size in it depends on the data")
        blamed = next((node for node in outside if node.operator not in CONVERTERS), outside[0])
        raise UnsupportedError(f"{blamed} cannot stream: it does not run in the graph")


def plan_model(model: Model, host: DelegateHost, group: NetworkGroup) -> ModelPlan:
    complete_types(model, host)
    fold_constants(model, host)
    fixed = all(shape is not None and None not in shape for shape in map(model.shape, model.inputs))
    return ModelPlan(model, model.nodes, model.outputs, PlanOptions(host, group, fixed))


def _keeps_sizes(model: Model, placements: Placements) -> bool:
    """Whether inputs of the same shapes are expected to give every value the same shape."""
    outside = [node for node, placement in placements.nodes.items() if placement not in IN_GRAPH]
    if placements.by_value or any(node.operator in _SIZED_BY_DATA for node in outside):
        return False
    dtypes = (model.dtype(name) for node in outside for name in node.reads if name not in placements.sizes)
    return all(dtype is not None and (is_float(dtype) or dtype.itemsize == 1) for dtype in dtypes)


def _runner(
    model: Model, subgraph: Subgraph, placements: Placements, options: PlanOptions
) -> "_GraphRunner | _BranchRunner | _OpaqueRunner":
    if subgraph.executor is Executor.GRAPH:
        return _GraphRunner(model, subgraph, placements, options)
    if placements.nodes[subgraph.nodes[0]] is Placement.BRANCH:
        return _BranchRunner(model, subgraph, options)
    return _OpaqueRunner(model, subgraph, options)


class _Fallbacks:
    """A subgraph's plans without one operator each. It is apart from its runner, so that no cycle delays their end."""

    def __init__(self, model: Model, subgraph: Subgraph, options: PlanOptions) -> None:
        self._model, self._subgraph, self._options = model, subgraph, options
        self._plans: dict[str, ModelPlan] = {}

    def __call__(self, error: FaltungError) -> ModelPlan:
        if not isinstance(error, Declined) or error.node.operator in self._options.declined:
            raise error
        if (operator := error.node.operator) not in self._plans:
            options = self._options._replace(declined=self._options.declined | {operator})
            self._plans[operator] = ModelPlan(self._model, self._subgraph.nodes, self._subgraph.outputs, options)
        return self._plans[operator]


class _GraphRunner:
    """Runs a region. At sizes where its graph declines a node, the fallback is a plan without that operator."""

    def __init__(self, model: Model, subgraph: Subgraph, placements: Placements, options: PlanOptions) -> None:
        self.subgraph, self._fall_back = subgraph, _Fallbacks(model, subgraph, options)
        self.region = OnnxRegion(model, subgraph, placements, options.group, options.fixed, self._fall_back)
        self._latest: ModelPlan | None = None

    def run(self, given: Sequence[Any], run_options: Any, steps: list[StepReport] | None) -> Sequence[Any]:
        results = self.region.run(given)
        if not isinstance(results, ModelPlan):
            self._latest = None
            if steps is not None:
                steps += self.region.network.timed_steps(given)
            return results
        self._latest, values = results, dict(zip(self.subgraph.inputs, given, strict=True))
        results.run(values, run_options, steps)
        return [values[name] for name in self.subgraph.outputs]

    def steps(self) -> Sequence[StepReport]:
        try:
            return list(self._latest.steps()) if self._latest else self.region.steps()
        except Declined as refusal:
            self._latest = self._fall_back(refusal)
            return self.steps()

    def delegated(self) -> Sequence[OnnxNode]:
        return list(self._latest.delegated()) if self._latest else ()


class _BranchRunner:
    """Runs an `If` by the plan of the branch that it takes."""

    def __init__(self, model: Model, subgraph: Subgraph, options: PlanOptions) -> None:
        self.subgraph, (self._node,) = subgraph, subgraph.nodes
        self._plans = [ModelPlan(model, *branch, options) for branch in self._node.branches]
        passed_on = [*self._node.inputs, *(name for branch in self._node.branches for name in branch.outputs)]
        self._constants = {name: model.constants[name] for name in passed_on if name in model.constants}
        self._latest = self._plans[0]

    def run(self, given: Sequence[Any], run_options: Any, steps: list[StepReport] | None) -> Sequence[Any]:
        unowned = self._constants | dict(zip(self.subgraph.inputs, given, strict=True))
        with blaming(self._node):
            number = branch_number(unowned[self._node.inputs[0]])
        self._latest = plan = self._plans[number]
        plan.run(values := dict(unowned), run_options, steps)
        sources = dict(zip(self._node.outputs, self._node.branches[number].outputs, strict=True))
        results = []
        for name in map(sources.__getitem__, self.subgraph.outputs):
            results.append(copy.deepcopy(unowned[name]) if name in unowned else unowned.setdefault(name, values[name]))
        return results

    def steps(self) -> Sequence[StepReport]:
        return list(self._latest.steps())

    def delegated(self) -> Sequence[OnnxNode]:
        return [node for plan in self._plans for node in plan.delegated()]


class _OpaqueRunner:
    """Runs a subgraph in ONNX Runtime or in Python, which reports show as one step."""

    def __init__(self, model: Model, subgraph: Subgraph, options: PlanOptions) -> None:
        self._model, self.subgraph = model, subgraph
        self._executor: Delegate | EagerNode
        if subgraph.executor is Executor.RUNTIME:
            self._executor = Delegate(model, subgraph.nodes, subgraph.inputs, subgraph.outputs, options.host)
        else:
            self._executor = EagerNode(model, subgraph, options.group.numerics.algorithm)

    def run(self, given: Sequence[Any], run_options: Any, steps: list[StepReport] | None) -> Sequence[Any]:
        start = time.perf_counter()
        results = self._executor.run(given, run_options)
        if steps is not None:
            steps.append(whole_step(self._model, self.subgraph, time.perf_counter() - start))
        return results

    def steps(self) -> Sequence[StepReport]:
        return [whole_step(self._model, self.subgraph, None)]

    def delegated(self) -> Sequence[OnnxNode]:
        return self.subgraph.nodes if self.subgraph.executor is Executor.RUNTIME else ()
