"""Running a module's `forward` as one captured graph, for as long as that works and pays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.ops.dispatch import needs_gradient
from faltung.torch import internals, operands
from faltung.torch.capture.partition import rewrite
from faltung.torch.capture.region import CARRIED_TYPES, Region

# Each takes seconds. Python that branches on sizes could ask for hundreds.
_MOST_TRACES = 6


class _Local(threading.local):
    unfused = False
    """Whether a module around the present one has given up on capture for those within it too."""


_local = _Local()


def _forward(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Gives nothing unless a graph stands in for it."""
    return (type(module).forward(module, *args, **kwargs),) if torch.compiler.is_compiling() else ()


class Tracer:
    """Dynamo, with graphs of its own. Both calls take a module, its arguments and its keywords."""

    def __init__(self, dynamo: internals.Dynamo, backend: Callable[..., Any]) -> None:
        # Dynamo keeps its graphs with a function's code, and the names that it makes up in its globals.
        function = FunctionType(_forward.__code__.replace(), dict(globals()))
        self.known = dynamo.without_tracing(function)
        self._dynamo, self._traced = dynamo, torch.compile(function, backend=backend, dynamic=True, fullgraph=True)

    def trace(self, *arguments: Any) -> tuple[Any, ...]:
        with self._dynamo.settings():
            return self._traced(*arguments)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class Capture:
    def __init__(self, freeze: bool, algorithm: str) -> None:
        self._backend = _Backend(freeze, algorithm)
        self._tracer: Tracer | None = None
        self._failure: str | None = None
        self._forwards: dict[Any, Any] = {}
        self.reason: str | None = None
        """Why the latest call ran without a graph."""

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        forward = type(module).forward
        if _local.unfused:
            return forward(module, *args, **kwargs)
        self.reason = self._objection(module, (*args, *kwargs.values()))
        if not self.reason:
            # Dynamo trusts that nobody patches PyTorch's own classes.
            if any(kind.forward is not known for kind, known in self._forwards.items()):
                self._tracer, self._forwards = None, {}
                self._backend.regions.clear()
            if self._tracer and (results := self._tracer.known(module, args, kwargs)):
                return results[0]
            self.reason = self._failure or self._objection_to_tracing(module)
        if not self.reason:
            return self._trace(module, args, kwargs)
        # What keeps only this module from being captured need not keep those within it.
        _local.unfused = self.reason is not self._failure and self.reason != _LEARNS
        try:
            return forward(module, *args, **kwargs)
        finally:
            _local.unfused = False

    def _objection(self, module: nn.Module, arguments: Sequence[Any]) -> str | None:
        if torch.is_grad_enabled() and (needs_gradient(arguments) or any(p.requires_grad for p in module.parameters())):
            # An optimiser's step may follow, and a fused one leaves the versions alone.
            for region in self._backend.regions:
                region.thaw()
            return _LEARNS
        if operands.is_traced() or internals.is_watched() or operands.is_autocasting():
            return "autocast, a tracer, a transform or a mode is at work"
        return None

    def _objection_to_tracing(self, module: nn.Module) -> str | None:
        weight = next((each for each in module.parameters() if each.ndim > 2), None)
        if weight is not None and not (weight.is_cpu and weight.dtype in CARRIED_TYPES):
            return f"graphs take float32, float16 and bfloat16 on the CPU, not {weight.dtype} on {weight.device}"
        if self._backend.traces >= _MOST_TRACES:
            return f"it has been traced {_MOST_TRACES} times, and its Python still takes new paths"
        return None if internals.dynamo() else "this release of PyTorch lacks a name that capture needs"

    def _trace(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        dynamo, traces = internals.dynamo(), self._backend.traces
        assert dynamo
        self._forwards = {type(part): type(part).forward for part in module.modules()} | self._forwards
        self._tracer = self._tracer or Tracer(dynamo, self._backend)
        try:
            if results := self._tracer.trace(module, args, kwargs):
                return results[0]
            failure = "Dynamo is switched off"
        except Exception as error:
            if self._backend.traces > traces and not isinstance(error, dynamo.error):
                raise  # It comes from running the graph.
            failure = f"Dynamo stops with: {first_line(error)}"
        # If this raises too, the fault was in the arguments.
        result = type(module).forward(module, *args, **kwargs)
        self.reason = self._failure = failure
        return result


_LEARNS = "the call needs a gradient"


class _Backend:
    def __init__(self, freeze: bool, algorithm: str) -> None:
        self._options = freeze, algorithm
        self.traces = 0
        self.regions: list[Region] = []

    def __call__(self, captured: fx.GraphModule, examples: Sequence[Tensor]) -> Callable[..., Any]:
        rewritten, regions = rewrite(captured, examples, *self._options)
        self.traces, self.regions = self.traces + 1, self.regions + regions
        return rewritten.forward
