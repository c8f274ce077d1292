"""`report`: what each layer did in its latest call."""

from typing import NamedTuple

from torch import nn

from faltung.torch.acceleration import layer_kind, objection
from faltung.torch.layer import Layer
from faltung.torch.overrides import installed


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
    def __repr__(self) -> str:
        rows = [(layer.name or "(model)", layer.kind, layer.outcome) for layer in self]
        widths = [max((len(row[column]) for row in rows), default=0) for column in (0, 1)]
        lines = [f"{name:{widths[0]}}  {kind:{widths[1]}}  {outcome}" for name, kind, outcome in rows]
        ours = sum(layer.algorithm is not None for layer in self)
        return "\n".join([*lines, f"faltung ran {ours} of {len(self)} layers"])


def report(model: nn.Module) -> Report:
    """For each convolution, pooling and upsampling module: the algorithm of its latest call, or why it has none."""
    described = (_describe(name, module) for name, module in model.named_modules())
    return Report(layer for layer in described if layer is not None)


def _describe(name: str, module: nn.Module) -> LayerReport | None:
    class_name, layer = type(module).__name__, installed(module)
    if not isinstance(layer, Layer):
        if kind := layer_kind(module):
            reason = objection(module, kind) or "it is not accelerated"
        elif type(module).__module__.startswith("torch.") and ("Pool" in class_name or "Conv" in class_name):
            reason = "we have no such layer"
        else:
            return None
        return LayerReport(name, class_name, reason=f"left to PyTorch: {reason}")
    last = layer.status.last
    if last is None:
        return LayerReport(name, class_name, reason="accelerated, and has not run yet")
    if isinstance(last, str):
        return LayerReport(name, class_name, reason=f"left to PyTorch: {last}")
    call, *fusions = last
    if not fusions:
        return LayerReport(name, class_name, call.choice.algorithm)
    frozen, *joined, activation = fusions
    fused = [word for word, done in zip(("padding", "batch norm", "residual"), joined, strict=True) if done]
    if activation:
        fused.append(activation.name)
    return LayerReport(name, class_name, call.choice.algorithm, frozen=frozen, fused=tuple(fused))
