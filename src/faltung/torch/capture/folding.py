"""Computing, once, all that a trace makes from its weights alone."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from faltung.core.arrays import as_tensor
from faltung.torch.capture.dataflow import Dataflow
from faltung.torch.capture.description import GRAPH_TYPES, is_integer_scalar
from faltung.torch.capture.trace import TraceVariable
from faltung.torch.weights import borrowed


class Folding:
    """The constants that the rest of a trace reads. It points into the model's tensors, and does not own them."""

    def __init__(self, flow: Dataflow, given: Sequence[Any]) -> None:
        """`given` holds the arguments and the state by index."""
        trace, values = flow.trace, list(given)
        calls = [call for call in flow.calls if flow.is_constant(call)]
        read = {each for call in flow.calls if not flow.is_constant(call) for each in call.reads} | {*trace.outputs}
        last_reads = {variable: call for call in calls for variable in call.reads if variable not in read}
        with torch.no_grad():
            for call in calls:
                call.run(values)
                for variable in call.reads:
                    if last_reads.get(variable) is call:
                        values[variable.index] = None
        state = {each.example.memory for each in trace.state}
        self.values: dict[int, Any] = {}
        """The constants as PyTorch takes them, by index."""
        self.arrays: dict[int, Any] = {}
        """The constants as a graph takes them, arrays and numbers, by index."""
        for variable in read & flow.constants:
            value = values[variable.index]
            if not variable.is_tensor or variable.example.dtype in GRAPH_TYPES:
                self.arrays[variable.index] = _for_graph(variable, value)
            if variable in flow.producers:
                is_borrowed = variable.index in self.arrays and variable.is_tensor and variable.example.memory in state
                self.values[variable.index] = as_tensor(borrowed(value)) if is_borrowed and value.numel() else value

    def tensors(self, variables: Iterable[TraceVariable]) -> list[Tensor]:
        return [self.values[each.index] for each in variables if each.index in self.values]


def _for_graph(variable: TraceVariable, value: Any) -> Any:
    if not variable.is_tensor:
        return value
    return int(value) if is_integer_scalar(variable) else borrowed(value)
