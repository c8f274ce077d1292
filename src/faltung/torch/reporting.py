"""`report`: what each layer did in its latest call."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from torch import nn

from faltung.torch.acceleration import layer_kind, objection
from faltung.torch.layer import Layer
from faltung.torch.overrides import Scope, installed
from faltung.torch.status import Outcome, statuses


class LayerReport(NamedTuple):
    name: str
    kind: str
    """The module's class."""
    algorithm: str | None = None
    """None unless our kernels took the latest call."""
    reason: str | None = None
    """Why there is no algorithm."""
    frozen: bool = False
    """Whether the call used a snapshot of the weights."""
    fused: tuple[str, ...] = ()

    @property
    def outcome(self) -> str:
        if self.algorithm is None:
            return str(self.reason)
        return self.algorithm + ", frozen" * self.frozen + (f", with {', '.join(self.fused)}" if self.fused else "")


class Report(tuple[LayerReport, ...]):
    uncaptured: Mapping[str, str] = MappingProxyType({})
    """By a module's name, why its latest call did not run as one graph."""

    def __repr__(self) -> str:
        rows = [(layer.name or "(model)", layer.kind, layer.outcome) for layer in self]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines = [f"{name:{widths[0]}}  {kind:{widths[1]}}  {outcome}" for name, kind, outcome in rows]
        lines += [f"{name or '(model)'} is not captured: {reason}" for name, reason in self.uncaptured.items()]
        ours = sum(layer.algorithm is not None for layer in self)
        return "\n".join([*lines, f"faltung ran {ours} of {len(self)} layers"])


def report(model: nn.Module) -> Report:
    """For each convolution, pooling and upsampling module: the algorithm of its latest call, or why it has none."""
    described = (_describe(name, module) for name, module in model.named_modules())
    layers = Report(layer for layer in described if layer is not None)
    scopes = {name: scope for name, module in model.named_modules() if isinstance(scope := installed(module), Scope)}
    layers.uncaptured = {name: scope.capture.reason for name, scope in scopes.items() if scope.capture.reason}
    return layers


def _describe(name: str, module: nn.Module) -> LayerReport | None:
    class_name, kind, layer = type(module).__name__, layer_kind(module), installed(module)
    if not (kind or (type(module).__module__.startswith("torch.") and ("Pool" in class_name or "Conv" in class_name))):
        return None
    status = statuses.get(id(module))
    last = status and (status.last(status) if callable(status.last) else status.last)
    if isinstance(last, Outcome):
        return LayerReport(name, class_name, last.algorithm, None, last.frozen, last.fused)
    if not isinstance(layer, Layer):
        last = (objection(module, kind) or "it is not accelerated") if kind else "we have no such layer"
    return LayerReport(
        name, class_name, reason=f"left to PyTorch: {last}" if last else "accelerated, and has not run yet"
    )
