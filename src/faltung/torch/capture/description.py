"""Describing a trace's calls to a graph, and finding out which of them it takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.core.dtypes import FLOAT32, DType
from faltung.core.precision import Operands
from faltung.graph import Graph, Value
from faltung.graph.autodiff import differentiate
from faltung.graph.constants import Constants
from faltung.graph.passes.training import before_differentiation
from faltung.torch.capture import rules
from faltung.torch.capture.dataflow import Dataflow
from faltung.torch.capture.trace import TracedCall, TraceVariable

FLOATS = torch.float32, torch.float16, torch.bfloat16
GRAPH_TYPES: dict[torch.dtype, DType] = {
    **dict.fromkeys(FLOATS, FLOAT32),
    **{getattr(torch, name): np.dtype(name) for name in ("bool", "uint8", "int8", "int16", "int32", "int64")},
}
"""The types of tensor that a graph takes, each with the type in which it holds them."""


def is_integer_scalar(variable: TraceVariable) -> bool:
    """Whether a variable is a tensor of one integer, which code uses as it does a size."""
    return variable.is_tensor and not variable.example.shape and variable.example.dtype in (torch.int64, torch.int32)


def constant_of(graph: Graph, array: Any) -> Any:
    """What rules get for a constant: a value of the graph for an array, and a number as it is."""
    if not isinstance(array, np.ndarray):
        return array
    value = graph.constant(array)
    return value if array.dtype.kind in "iub" or value.dtype == FLOAT32 else graph.cast(value, FLOAT32)


def label(call: TracedCall) -> str:
    """The call's name in the graph's reports and errors."""
    return f"{call.name}_{call.makes[0].index}" if call.makes else call.name


def describe(calls: Iterable[TracedCall], graph: Graph, values: dict[int, Any], is_stream: bool = False) -> None:
    """Add the results of the calls to `values`, which holds their operands by index."""
    for call in calls:
        graph.names = (label(call),)
        is_on_numbers = not any(isinstance(values[each.index], Value) for each in call.reads)
        gives_bfloat16 = any(each.is_tensor and each.example.dtype is torch.bfloat16 for each in call.makes)
        with graph.rounding(Operands.BFLOAT16 if gives_bfloat16 else graph.operands):
            call.apply(rules.rule_for(call, is_on_numbers, is_stream), values, graph)
    graph.names = ()


class Support:
    """Tries each call's rule at the sizes that were traced."""

    def __init__(self, flow: Dataflow, constants: dict[int, Any]) -> None:
        """`constants` holds arrays and numbers by index."""
        self.calls: set[TracedCall] = set()
        """The calls that a graph can take."""
        self.sizes: set[TraceVariable] = set()
        """The variables that are numbers while a graph is described, though some are tensors in PyTorch."""
        self._graph, self._constants = Graph(Constants()), constants
        self._values: dict[int, Any] = {}
        self._run_time_floats: set[TraceVariable] = set()
        for call in flow.calls:
            if not flow.is_constant(call) and flow.may_be_functional(call) and self._takes(call):
                self.calls.add(call)
                self.sizes.update(each for each in call.makes if not isinstance(self._values[each.index], Value))
            else:
                for variable in call.makes:
                    self._values.pop(variable.index, None)

    def _takes(self, call: TracedCall) -> bool:
        tensors = [each for each in (*call.reads, *call.makes) if each.is_tensor]
        if not all(each.example.is_cpu and each.example.dtype in GRAPH_TYPES for each in tensors):
            return False
        # Arithmetic on a float that only a run gives stays in Python, or each value would need a plan.
        floats = [each for each in call.reads if type(each.example) is float and each.index not in self._constants]
        for variable in call.reads:
            if variable.index not in self._values:
                self._values[variable.index] = self._entering(variable)
        if not (self.sizes.issuperset(floats) or any(isinstance(self._values[e.index], Value) for e in call.reads)):
            return False
        try:
            describe([call], self._graph, self._values)
            if any(each.requires_grad for each in call.reads) and not self._differentiates(call):
                return False
        except Exception:  # A rule may be given any arguments that PyTorch takes.
            return False
        return all(_fits(self._values[each.index], each) for each in call.makes)

    def _differentiates(self, call: TracedCall) -> bool:
        """Whether a graph gives PyTorch's gradient. It raises for an operator that has none."""
        followed = [each for each in (*call.reads, *call.makes) if each.requires_grad]
        if not rules.has_same_gradient(call) or any(each.example.dtype is not torch.float32 for each in followed):
            return False
        sources = {each.index: self._entering(each) for each in call.reads if each.requires_grad}
        values = {each.index: self._values[each.index] for each in call.reads} | sources
        describe([call], self._graph, values)
        results = before_differentiation(self._graph, [values[e.index] for e in call.makes if e.requires_grad])
        differentiate(
            self._graph, [(each, self._graph.argument(0, each.shape)) for each in results], [*sources.values()]
        )
        return True

    def _entering(self, variable: TraceVariable) -> Any:
        if variable.index in self._constants:
            return constant_of(self._graph, self._constants[variable.index])
        if not variable.is_tensor:
            return variable.example
        return self._graph.argument(variable.index, variable.example.shape, GRAPH_TYPES[variable.example.dtype])


def _fits(value: Any, variable: TraceVariable) -> bool:
    """Whether a rule's result has the shape and the type of PyTorch's."""
    example = variable.example
    if not isinstance(value, Value):
        return not example.shape if variable.is_tensor else not isinstance(value, Tensor) and bool(value == example)
    return variable.is_tensor and value.shape == example.shape and value.dtype == GRAPH_TYPES[example.dtype]
