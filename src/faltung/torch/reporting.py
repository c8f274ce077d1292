"""`report`: what each layer did in its latest call."""

from collections import Counter
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import nn

from faltung.torch.acceleration import layer_kind, why_unsupported
from faltung.torch.capture.cache import TraceCache
from faltung.torch.layer import LayerOverride
from faltung.torch.overrides import Scope, installed
from faltung.torch.status import LayerOutcome


class LayerReport(NamedTuple):
    """What one layer did in its latest call."""

    name: str
    kind: str
    """The module's class."""
    algorithm: str | None = None
    """None unless our kernels took the latest call."""
    reason: str | None = None
    """Why there is no algorithm."""
    frozen: bool = False
    """Whether the call took the weights for constants."""
    fused: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        if self.algorithm is None:
            return str(self.reason)
        return self.algorithm + ", frozen" * self.frozen + (f", with {', '.join(self.fused)}" if self.fused else "")


class Report(tuple[LayerReport, ...]):
    """A `LayerReport` for each layer of a model, and what PyTorch ran in the model's latest call."""

    uncaptured: Mapping[str, str] = MappingProxyType({})
    """By a module's name, why its latest call did not run as a trace."""
    delegated: tuple[str, ...] = ()
    """The name of each operator that PyTorch ran in the latest call of the captured modules, in order."""
    delegated_share: float = 0.0
    """The part of those calls' time that these operators took, from 0 to 1."""

    def __repr__(self) -> str:
        rows = [(layer.name or "(model)", layer.kind, layer.outcome) for layer in self]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines = [f"{name:{widths[0]}}  {kind:{widths[1]}}  {outcome}" for name, kind, outcome in rows]
        lines += [f"{name or '(model)'} is not captured: {reason}" for name, reason in self.uncaptured.items()]
        if self.delegated:
            counts = ", ".join(name + f" x{count}" * (count > 1) for name, count in Counter(self.delegated).items())
            lines.append(f"PyTorch ran {counts}: {self.delegated_share:.0%} of the captured time")
        ours = sum(layer.algorithm is not None for layer in self)
        return "\n".join([*lines, f"faltung ran {ours} of {len(self)} layers"])


def report(model: nn.Module) -> Report:
    """For each convolution, pooling and upsampling module: the algorithm of its latest call, or why it has none.

    The report is a tuple of `LayerReport`s, and also has `delegated`, `delegated_share` and `uncaptured`.
    """
    described = (_describe(name, module) for name, module in model.named_modules())
    layers = Report(layer for layer in described if layer is not None)
    caches = dict(_outermost_caches(model, ""))
    layers.uncaptured = {name: cache.reason for name, cache in caches.items() if cache.reason}
    runs = [cache.delegation for cache in caches.values() if cache.delegation]
    layers.delegated = tuple(name for run in runs for name in run.names)
    layers.delegated_share = sum(run.seconds for run in runs) / (sum(run.total_seconds for run in runs) or 1)
    return layers


def _outermost_caches(module: nn.Module, name: str) -> Iterator[tuple[str, TraceCache]]:
    """The traces of the modules that were called by themselves, and not within the trace of another."""
    if type(scope := installed(module)) is Scope:
        yield name, scope.traces
        if not scope.traces.reason:
            return
    for child_name, child in module.named_children():
        yield from _outermost_caches(child, f"{name}.{child_name}" if name else child_name)


def _describe(name: str, module: nn.Module) -> LayerReport | None:
    class_name, kind, layer = type(module).__name__, layer_kind(module), installed(module)
    if not (kind or (type(module).__module__.startswith("torch.") and ("Pool" in class_name or "Conv" in class_name))):
        return None
    status = layer.status if isinstance(layer, LayerOverride) else None
    last = status and (status.last(status) if callable(status.last) else status.last)
    if isinstance(last, LayerOutcome):
        return LayerReport(name, class_name, last.algorithm, None, last.frozen, last.fused)
    if not isinstance(layer, LayerOverride):
        last = (why_unsupported(module, kind) or "it is not accelerated") if kind else "we have no such layer"
    return LayerReport(
        name, class_name, reason=f"left to PyTorch: {last}" if last else "accelerated, and has not run yet"
    )
