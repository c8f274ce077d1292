"""What each layer did last, for `report`, and whether a trace is being made."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from faltung.ops import dispatch
from faltung.ops.calls import Operation
from faltung.torch import internals


class LayerOutcome(NamedTuple):
    algorithm: str
    frozen: bool = False
    fused: tuple[str, ...] = ()


class Status:
    def __init__(self) -> None:
        self.last: str | LayerOutcome | Callable[[Status], LayerOutcome | None] | None = None
        """Why PyTorch took the latest call, or what our kernels did, or a function that tells the latter."""
        self._noted: tuple[Hashable, LayerOutcome] | None = None

    def note(self, operation: Operation, inputs: Sequence[Any], spec: Any) -> None:
        """Note a call that our kernels have run outside any graph."""
        key, noted = (inputs[0].shape, inputs[0].dtype, spec), self._noted
        if noted is None or noted[0] != key:
            if internals.is_transforming() or torch.compiler.is_compiling():
                return
            algorithm = dispatch.prepare(operation, inputs, spec).choice.algorithm
            noted = self._noted = key, LayerOutcome(algorithm, getattr(spec, "prepared", False))
        self.last = noted[1]


class _Tracing(threading.local):
    observer: Any = None
    """What records this thread's calls on tensors, if anything does."""
    layer: Status | None = None
    """The status of the accelerated layer that is being recorded."""


tracing = _Tracing()


def is_observed() -> bool:
    """Whether our own tracer must see PyTorch's functions called, and not our kernels."""
    return not torch.compiler.is_compiling() and tracing.observer is not None


@internals.run_while_tracing
def note_traced(status: Status) -> None:
    status.last = "it runs inside a graph of PyTorch's compiler or exporter"
