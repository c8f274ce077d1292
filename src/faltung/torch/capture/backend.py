"""`torch.compile(model, backend="faltung")`: each graph of Dynamo's is traced as a module's `forward` would be."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from faltung.core.cache import BoundedCache
from faltung.core.precision import Numerics
from faltung.torch import functional, internals
from faltung.torch.capture.cache import TraceCache
from faltung.torch.status import tracing

# Dynamo gives one graph to all modules of a class that pass its guards.
_SETS_OF_WEIGHTS = 256


def backend(
    captured: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: dict[str, str] | None = None
) -> Callable[..., Any]:
    """The options are "algorithm" and "precision". A `mode` tunes Inductor, and means nothing here."""
    given = options or {}
    numerics = Numerics.checked(given.get("algorithm", "auto"), given.get("precision", "float32"))
    placeholders = captured.graph.find_nodes(op="placeholder")
    is_weight = [
        type(value) is nn.Parameter or (type(value) is Tensor and internals.is_buffer(node))
        for node, value in zip(placeholders, examples, strict=True)
    ]
    caches: BoundedCache[tuple[int, ...], tuple[TraceCache, list[Any]]] = BoundedCache(_SETS_OF_WEIGHTS)

    def forward(root: list[Any], *inputs: Any) -> Any:
        weights, others = iter(root[1:]), iter(inputs)
        arguments = [next(weights)() if flag else next(others) for flag in is_weight]
        if tracing.observer:
            return root[0](*arguments)
        with _OwnConvolutions(numerics.algorithm):
            return root[0](*arguments)

    def run(*arguments: Any) -> Any:
        weights = [value for value, flag in zip(arguments, is_weight, strict=True) if flag]
        key = tuple(map(id, weights))
        if (known := caches.get(key)) is None:
            references = [weakref.ref(weight, lambda _: caches.forget(key)) for weight in weights]
            known = caches.remember(
                key, (TraceCache(forward, lambda root: None, True, numerics), [captured.forward, *references])
            )
        inputs = tuple(value for value, flag in zip(arguments, is_weight, strict=True) if not flag)
        return known[0](known[1], inputs, {})

    return run


class _OwnConvolutions(TorchFunctionMode):
    """Runs each convolution on the CPU by itself on our kernels."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return functional.call(func, args, kwargs or {}, self._algorithm)
