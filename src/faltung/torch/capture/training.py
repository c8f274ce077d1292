"""A region whose results need gradients: one node of PyTorch's autograd, whose backward pass is a graph too."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from faltung.core.errors import FaltungError
from faltung.graph import Graph
from faltung.graph.region import GraphRegion
from faltung.graph.report import StepReport
from faltung.graph.training import ForwardRun, TrainingNetwork
from faltung.torch import internals, operands
from faltung.torch.capture import rules
from faltung.torch.capture.dataflow import is_view, memories
from faltung.torch.capture.description import FLOATS
from faltung.torch.capture.region import BoundRegion, TraceRegion, as_input, as_result, memory_order, run_in_pytorch
from faltung.torch.derivatives import is_batched

_MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation: "
    "a tensor of shape {} has changed since the forward pass"
)


class _TrainingGraph(GraphRegion[FaltungError]):
    """The forward network of a region, which also knows its backward pass."""

    def __init__(self, region: TraceRegion, build: Callable[..., Sequence[Any]], declared: Sequence[Any]) -> None:
        self.region = region
        self.sources = {n: memory_order(each.example) for n, each in enumerate(region.inputs) if each.requires_grad}
        self.sinks = [position for position, each in enumerate(region.makes) if each.requires_grad]
        self.training = TrainingNetwork(
            partial(_with_copies, region, build), declared, self.sources, self.sinks, region.numerics.algorithm
        )
        super().__init__(self.training.forward, lambda error: error.with_traceback(None))


def _with_copies(region: TraceRegion, build: Callable[..., Sequence[Any]], graph: Graph, *inputs: Any) -> Sequence[Any]:
    """An input of which PyTorch would save a copy may change before the backward pass, so that must not read it."""
    copies = (call for call in region.calls if call.name in rules.MOVES and not is_view(call))
    copied = memories(each for call in copies for each in call.reads if each.is_tensor and each.example.dtype in FLOATS)
    pairs = zip(region.inputs, inputs, strict=True)
    return build(
        graph, *(graph.apply("identity", value) if memories([each]) & copied else value for each, value in pairs)
    )


class BoundTrainingRegion(BoundRegion):
    def _graph(self, build: Callable[..., Sequence[Any]], declared: Sequence[Any]) -> _TrainingGraph:
        return _TrainingGraph(self._region, build, declared)

    def _results(self, graph: Any, values: Sequence[Any]) -> list[Any] | FaltungError:
        region = self._region
        inputs = [values[each.index] for each in region.inputs]
        # An alias keeps the shape and the memory that the forward pass saw, whatever becomes of the tensor.
        arrays = [as_input(each.detach() if isinstance(each, Tensor) else each) for each in inputs]
        if isinstance(outputs := graph.run(arrays), FaltungError):
            return outputs
        run = ForwardRun.of(outputs)
        results = region.as_results(run.results)
        record = StepRecord(graph, {each.index: values[each.index] for each in region.reads}, arrays, run)
        sinks = tuple(results[sink] for sink in graph.sinks)
        linked = RegionFunction.apply(record, lambda: sinks, *(inputs[position] for position in graph.sources))  # type: ignore[no-untyped-call]
        for sink, result in zip(graph.sinks, linked, strict=True):
            results[sink] = result
        return results


class StepRecord:
    """What one forward run leaves for its backward pass. It must not refer to the run's results."""

    def __init__(self, graph: _TrainingGraph, values: dict[int, Any], arrays: list[Any], run: ForwardRun) -> None:
        """`values` holds what the region has read by index, and `arrays` its inputs as the network took them."""
        self._graph, self._values, self._arrays, self._saved, self._read = graph, values, arrays, run.saved, run.read
        self._versions = list(map(internals.version, arrays))
        self._autocast = operands.cpu_autocast_type()

    def gradients(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients of the region's sources, given those of its sinks."""
        graph, present = self._graph, [each for each in given if each is not None]
        if not present:
            return [None] * len(graph.sources)
        if torch.is_grad_enabled() or operands.is_traced() or not all(map(_is_plain, present)):
            return self._by_autograd(given)
        self._check_unchanged(self._read)
        try:
            found = graph.training.backward(self._arrays, self._saved, self._in_memory_order(given))
        except FaltungError:
            return self._by_autograd(given)
        return [
            None if gradient is None else as_result(gradient, order, graph.region.inputs[position])
            for gradient, (position, order) in zip(found, graph.sources.items(), strict=True)
        ]

    def timed_steps(self) -> tuple[list[StepReport], list[StepReport]]:
        """The steps of the forward and the backward pass, each with its time."""
        training = self._graph.training
        results = training.forward.run(self._arrays)
        gradients = [torch.randn_like(results[sink]) for sink in self._graph.sinks]
        backward, arrays = training.backward_call(self._arrays, self._saved, gradients)
        return training.forward.timed_steps(self._arrays), backward.timed_steps(arrays)

    def _in_memory_order(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        orders = (self._graph.region.orders[sink] for sink in self._graph.sinks)
        return [None if each is None else each.permute(order) for each, order in zip(given, orders, strict=True)]

    def _check_unchanged(self, positions: Sequence[int]) -> None:
        for position in positions:
            if internals.version(self._arrays[position]) != self._versions[position]:
                raise RuntimeError(_MODIFIED.format(tuple(self._arrays[position].shape)))

    def _by_autograd(self, given: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Make the region's calls again, one by one, for gradients that can be differentiated or transformed."""
        self._check_unchanged(range(len(self._arrays)))
        region, values, is_recorded = self._graph.region, dict(self._values), torch.is_grad_enabled()
        sources = [region.inputs[position].index for position in self._graph.sources]
        written = memories(each for call in region.calls for each in call.writes)
        with torch.enable_grad(), torch.autocast("cpu", self._autocast, enabled=self._autocast is not None):
            # One source may have been computed from another. No gradient flows between their aliases.
            aliases = [values[index].view_as(values[index]).requires_grad_() for index in sources]
            values.update(zip(sources, aliases, strict=True))
            values.update(
                (each.index, values[each.index].clone()) for each in region.reads if memories([each]) & written
            )
            for call in region.calls:
                run_in_pytorch(call, values, region.numerics.algorithm)
        pairs = zip(self._graph.sinks, given, strict=True)
        results, seeds = zip(*((values[region.makes[n].index], g) for n, g in pairs if g is not None), strict=True)
        return list(torch.autograd.grad(results, aliases, seeds, create_graph=is_recorded, allow_unused=True))


class RegionFunction(torch.autograd.Function):
    """Links results that a graph has already computed to the sources of their gradients."""

    @staticmethod
    def forward(ctx: Any, record: StepRecord, results: Callable[[], tuple[Tensor, ...]], *sources: Tensor) -> Any:
        # Autograd frees a saved tensor when no backward pass can follow, and the record goes with it.
        holder: Any = torch.empty(0, device="cpu")
        holder.record = record
        ctx.save_for_backward(holder)
        ctx.set_materialize_grads(False)
        ctx.kept, ctx.unserved = None, set(range(len(results())))
        return results()

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        record = record_of(ctx)
        # In PyTorch, results that share no operator may each have a backward pass of their own.
        ctx.unserved -= {number for number, each in enumerate(given) if each is not None}
        ctx.kept = record if ctx.unserved else None
        with torch.profiler.record_function("faltung::graph_backward") if internals.is_profiling() else nullcontext():
            return None, None, *record.gradients(given)


def record_of(node: Any) -> StepRecord:
    """The record of a `RegionFunction`'s node in autograd."""
    record: StepRecord = node.kept or node.saved_tensors[0].record
    return record


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.layout is torch.strided and not is_batched(gradient)
