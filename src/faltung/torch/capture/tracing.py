"""Running a module's `forward` as one captured graph, for as long as that works and pays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from faltung.ops.dispatch import needs_gradient
from faltung.torch import internals, operands
from faltung.torch.capture.partition import rewrite
from faltung.torch.capture.region import CARRIED_TYPES, Region
from faltung.torch.capture.watch import Watch

# Each takes seconds. Python that branches on sizes could ask for hundreds.
_MOST_TRACES = 6
_LEARNS = "the call needs a gradient"
_tracing = threading.RLock()


class _Local(threading.local):
    unfused = False
    """Whether a module around the present one has given up on capture for those within it too."""


_local = _Local()


def _forward(module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """Gives nothing unless a graph stands in for it."""
    return (type(module).forward(module, *args, **kwargs),) if torch.compiler.is_compiling() else ()


class Tracer:
    """Dynamo, with graphs of its own. Both calls take a module, its arguments and its keywords."""

    def __init__(self, dynamo: internals.Dynamo, backend: Callable[..., Any], **options: Any) -> None:
        # Dynamo keeps its graphs with a function's code, and the names that it makes up in its globals.
        function = FunctionType(_forward.__code__.replace(), dict(globals()))
        self.known, self._dynamo = dynamo.without_tracing(function), dynamo
        self._traced = torch.compile(function, backend=backend, dynamic=True, fullgraph=True, options=options or None)

    def trace(self, *arguments: Any) -> tuple[Any, ...]:
        with self._dynamo.settings():
            return self._traced(*arguments)


class Reached(Exception):
    """Ends a call where its graph would begin."""


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class Trace:
    """One graph of a module, for as long as the module and the arguments are like those that were traced."""

    def __init__(self, dynamo: internals.Dynamo, module: nn.Module, freeze: bool, algorithm: str) -> None:
        self.watch, self.regions, is_armed = Watch(module), list[Region](), threading.Event()
        regions = self.regions

        def backend(captured: fx.GraphModule, examples: Sequence[Tensor], **_: Any) -> Callable[..., Any]:
            rewritten, regions[:] = rewrite(captured, examples, freeze, algorithm)

            def run(*inputs: Any) -> Any:
                if not is_armed.is_set():
                    raise Reached
                return rewritten.forward(*inputs)

            return run

        self.tracer, self.arm = Tracer(dynamo, backend, guard_filter_fn=self.watch.kept_guards), is_armed.set


class Capture:
    def __init__(self, freeze: bool, algorithm: str, bare: Callable[[nn.Module], AbstractContextManager[None]]) -> None:
        """Under `bare`, the modules within one run their own `forward`."""
        self._options, self._bare = (freeze, algorithm), bare
        self.traces: list[Trace] = []
        self._failure: str | None = None
        self.reason: str | None = None
        """Why the latest call ran without a graph."""

    def __call__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        forward = type(module).forward
        if _local.unfused:
            return forward(module, *args, **kwargs)
        self.reason = self._objection(module, (*args, *kwargs.values()))
        if not self.reason:
            if results := self._known(module, args, kwargs):
                return results[0]
            self.reason = self._failure or self._objection_to_tracing(module)
        if not self.reason:
            return self._trace(module, args, kwargs)
        # What keeps only this module from being captured need not keep those within it.
        _local.unfused = self.reason not in (self._failure, _LEARNS)
        try:
            return forward(module, *args, **kwargs)
        finally:
            _local.unfused = False

    def _known(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        tree = internals.tree(module) if self.traces else None
        for trace in reversed(self.traces):
            if tree and trace.watch.holds(tree) and (results := trace.tracer.known(module, args, kwargs)):
                return results
        return ()

    def _objection(self, module: nn.Module, arguments: Sequence[Any]) -> str | None:
        if torch.is_grad_enabled() and (needs_gradient(arguments) or any(p.requires_grad for p in module.parameters())):
            # An optimiser's step may follow, and a fused one leaves the versions alone.
            for trace in self.traces:
                for region in trace.regions:
                    region.thaw()
            return _LEARNS
        if operands.is_traced() or internals.is_watched() or operands.is_autocasting():
            return "autocast, a tracer, a transform or a mode is at work"
        return None

    def _objection_to_tracing(self, module: nn.Module) -> str | None:
        weight = next((each for each in module.parameters() if each.ndim > 2), None)
        if weight is not None and not (weight.is_cpu and weight.dtype in CARRIED_TYPES):
            return f"graphs take float32, float16 and bfloat16 on the CPU, not {weight.dtype} on {weight.device}"
        if len(self.traces) >= _MOST_TRACES:
            return f"it has been traced {_MOST_TRACES} times, and its Python still takes new paths"
        return None if internals.dynamo() else "this release of PyTorch lacks a name that capture needs"

    def _trace(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        dynamo = internals.dynamo()
        assert dynamo
        with _tracing:
            # Another thread may have traced it meanwhile.
            if results := self._known(module, args, kwargs):
                return results[0]
            try:
                trace = Trace(dynamo, module, *self._options)
                with self._bare(module), suppress(Reached):
                    results = trace.tracer.trace(module, args, kwargs)
                trace.watch.start()
            except Exception as error:
                failure = f"Dynamo stops with: {first_line(error)}"
            else:
                trace.arm()
                self.traces.append(trace)
                failure = "Dynamo is switched off, or its guards refuse the call that it has traced"
        if results := results or self._known(module, args, kwargs):
            return results[0]
        # If this raises too, the fault was in the arguments.
        result = type(module).forward(module, *args, **kwargs)
        self.reason = self._failure = failure
        return result
