"""A run of traced calls that a graph takes, as one native call."""

import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.core.errors import FaltungError, UnsupportedError
from faltung.core.precision import Numerics
from faltung.core.symbolic import ShapeEnv, SymInt, SymOp
from faltung.graph import BY_VALUE, Graph, Network
from faltung.graph.constants import Constants
from faltung.graph.region import GraphRegion
from faltung.graph.shapes import inverse
from faltung.torch import functional, internals
from faltung.torch.capture import rules
from faltung.torch.capture.dataflow import is_work
from faltung.torch.capture.description import FLOATS, GRAPH_TYPES, constant_of, describe, label
from faltung.torch.capture.saving import plan_store
from faltung.torch.capture.trace import Mismatch, TensorExample, TracedCall, TraceVariable, substitute
from faltung.torch.status import LayerOutcome, Status

_SETS_OF_OPTIONS = 4
_WORDS = {"pad": "padding", "batch_norm": "batch norm", "batch_norm_with_statistics": "batch norm"}


class TraceRegion:
    """Which variables enter and leave a region. It holds no weights."""

    def __init__(
        self,
        calls: list[TracedCall],
        results: list[TraceVariable],
        constants: Collection[TraceVariable],
        numerics: Numerics,
    ) -> None:
        self.calls, self.makes, self.numerics = calls, results, numerics
        own = {variable for call in calls for variable in call.makes}
        self.reads = list(dict.fromkeys(each for call in calls for each in call.reads if each not in own))
        self.constants = [each for each in self.reads if each in constants]
        options = {each for call in calls if call.name not in rules.ARITHMETIC or call.kwargs for each in call.reads}
        self.options = [e for e in self.reads if e in options and type(e.example) is float and e not in constants]
        """Floats that a graph is planned for. One that is only an operand of arithmetic is an input instead."""
        self.inputs = [each for each in self.reads if each not in constants and each not in self.options]
        self.orders = [memory_order(each.example) if each.is_tensor else () for each in results]
        self.layers = {call.layer: call for call in calls if call.layer and call.name in rules.LAYERS}

    def build(self, fixed: dict[int, Any], graph: Graph, *inputs: Any) -> list[Any]:
        """Describe the region to a graph. `fixed` holds its constants and options by index."""
        values = {index: constant_of(graph, value) for index, value in fixed.items()}
        for variable, value in zip(self.inputs, inputs, strict=True):
            values[variable.index] = value.item() if isinstance(value, np.ndarray) else value
        graph.operands = self.numerics.operands
        describe(self.calls, graph, values)
        return [
            graph.permute(values[each.index], order) if each.is_tensor else np.array(values[each.index], object)
            for each, order in zip(self.makes, self.orders, strict=True)
        ]

    def as_results(self, results: Sequence[Any]) -> list[Any]:
        """What its network returns, as PyTorch's calls would."""
        triples = zip(results, self.orders, self.makes, strict=True)
        return [as_result(result, order, each) if each.is_tensor else int(result) for result, order, each in triples]

    def declared(self, fixed: dict[int, Any], values: Sequence[Any]) -> list[Any]:
        """Each input's shape, with None for each size that the calls do not tie to a constant, as they do channels."""
        given = [values[each.index] for each in self.inputs]
        sizes = ShapeEnv([size for each in given if isinstance(each, Tensor) for size in each.shape if size > 1])
        graph, free, inputs = Graph(Constants()), iter(sizes.inputs), list[Any]()
        for position, value in enumerate(given):
            if isinstance(value, Tensor):
                inputs.append(
                    graph.argument(
                        position, [next(free) if n > 1 else n for n in value.shape], GRAPH_TYPES[value.dtype]
                    )
                )
            else:
                inputs.append(graph.argument(position, ()) if type(value) is float else value)
        self.build(fixed, graph, *inputs)
        equalities = (
            (a, b) for op, a, b, truth in sizes.tape if op is SymOp.EQUAL and truth is not None and truth.value
        )
        constant = {id(a if type(b) is int else b) for a, b in equalities if int in (type(a), type(b))}

        def declare(size: Any) -> int | None:
            return size.value if type(size) is SymInt and (id(size) in constant or type(size.key) is int) else None

        return [tuple(map(declare, each.shape)) if hasattr(each, "shape") else BY_VALUE for each in inputs]


class BoundRegion:
    """A region with the values of its constants."""

    def __init__(self, region: TraceRegion, arrays: dict[int, Any], saves_plans: bool) -> None:
        self._region, self._saves_plans = region, saves_plans
        self._constants = {each.index: arrays[each.index] for each in region.constants}
        self._networks: dict[
            tuple[float, ...], tuple[GraphRegion[FaltungError], Callable[[Status], LayerOutcome | None]]
        ] = {}

    def run(self, values: list[Any], may_decline: bool) -> bool:
        """Put its results among `values`, or return False if PyTorch has to make the calls.

        With `may_decline`, sizes at which the graph lacks a call raise `Mismatch`, so that a new trace leaves it out.
        """
        region = self._region
        options = tuple(values[each.index] for each in region.options)
        if options not in self._networks and len(self._networks) >= _SETS_OF_OPTIONS:
            return False
        try:
            graph, outcome = self._networks.get(options) or self._bind(options, values)
            if internals.is_profiling():
                with torch.profiler.record_function("faltung::graph"):
                    results = self._results(graph, values)
            else:
                results = self._results(graph, values)
        except FaltungError:  # An index is out of range, for which PyTorch has an error of its own.
            return False
        if may_decline and isinstance(results, UnsupportedError):
            raise Mismatch(str(results))
        if not isinstance(results, list):
            return False
        for status in region.layers:
            status.last = outcome
        for variable, result in zip(region.makes, results, strict=True):
            values[variable.index] = result
        return True

    def _graph(self, build: Callable[..., Sequence[Any]], declared: Sequence[Any]) -> GraphRegion[FaltungError]:
        return GraphRegion(
            Network(build, declared, self._region.numerics.algorithm), lambda error: error.with_traceback(None)
        )

    def _results(self, graph: GraphRegion[FaltungError], values: Sequence[Any]) -> list[Any] | FaltungError:
        results = graph.run([as_input(values[each.index]) for each in self._region.inputs])
        return self._region.as_results(results) if isinstance(results, list) else results

    def _bind(self, options: tuple[float, ...], values: Sequence[Any]) -> Any:
        region = self._region
        fixed = self._constants | {each.index: value for each, value in zip(region.options, options, strict=True)}
        graph = self._graph(partial(region.build, fixed), region.declared(fixed, values))
        if self._saves_plans:
            settings = region.inputs, region.makes, region.orders, *region.numerics
            graph.network.store = plan_store(region.calls, fixed, settings)
        outcome = partial(_outcome, weakref.ref(region), weakref.ref(graph.network))
        return self._networks.setdefault(options, (graph, outcome))


def run_in_pytorch(call: TracedCall, values: Any, algorithm: str) -> None:
    """Make a call outside any graph. A convolution runs on our kernels even so."""
    if call.function in functional.CALLS:
        args, kwargs = substitute((call.args, call.kwargs), values)
        values[call.result.index] = functional.call(call.function, args, kwargs, algorithm, call.layer)
    else:
        call.run(values)


def _outcome(region_ref: Any, network_ref: Any, status: Status) -> LayerOutcome | None:
    """What became of a layer in the latest run."""
    region, network = region_ref(), network_ref()
    if region is None or network is None:
        return None
    layer = region.layers[status]
    step = next((step for step in network.steps() if label(layer) in step.names), None)
    if step is None:
        return None
    others = (call for call in region.calls if label(call) in step.names and call is not layer and is_work(call))
    is_frozen = step.operation.startswith("conv") and layer.reads[1] in region.constants
    return LayerOutcome(step.algorithm, is_frozen, tuple(map(_word, others)))


def _word(call: TracedCall) -> str:
    if call.name == "add" and sum(each.is_tensor for each in call.reads) == 2:
        return "residual"
    if call.name == "hardtanh" and (call.kwargs.get("min_val"), call.kwargs.get("max_val")) == (0, 6):
        return "relu6"
    return _WORDS.get(call.name, call.name)


def memory_order(example: TensorExample) -> tuple[int, ...]:
    """A tensor's axes as PyTorch lays them out, outermost first."""
    return tuple(sorted(range(len(example.shape)), key=lambda axis: (-example.strides[axis], example.shape[axis] == 1)))


def as_input(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().float() if value.dtype in FLOATS[1:] else value
    return np.array(value, np.float32 if isinstance(value, float) else np.int64)


def as_result(result: Any, order: Sequence[int], variable: TraceVariable) -> Tensor:
    tensor = result if isinstance(result, Tensor) else torch.tensor(result)
    if list(order) != sorted(order):
        tensor = tensor.permute(
            inverse(order)
        ).detach()  # Autograd has rules for a view that it lacks for PyTorch's result.
    return tensor if tensor.dtype is variable.example.dtype else tensor.to(variable.example.dtype)
