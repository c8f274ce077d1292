"""`accelerate`, `compile` and `restore`."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from faltung.ops.arguments import one_of
from faltung.torch import internals
from faltung.torch.conv_layers import Convolution
from faltung.torch.layer import Layer
from faltung.torch.overrides import Scope, Settings, installed, uninstall
from faltung.torch.snapshot import count_writes
from faltung.torch.window_layers import Pooling, Upsampling

M = TypeVar("M", bound=nn.Module)

# Dynamo does not trace these.
_OPAQUE = torch.jit.ScriptModule, nn.RNNBase


def accelerate(
    model: M, *, freeze: bool = False, fuse: bool | None = None, cuda: bool = False, algorithm: str = "auto"
) -> M:
    """Run the model's convolution, pooling and nearest upsampling modules on our kernels. Works in place.

    With `freeze`, calls that need no gradient use weights that are packed once. With `fuse`, which follows `freeze`
    unless given, such calls run as captured graphs, in which convolutions take in the work around them.
    Layers on a GPU are ours only with `cuda`. With `algorithm="exact"` every convolution, and each of its gradients,
    uses direct summation.
    """
    return _install(
        model, Settings(freeze, cuda, algorithm), _gains_by_capture if (freeze if fuse is None else fuse) else None
    )


def compile(model: M, *, algorithm: str = "auto") -> M:
    """Run inference as whole graphs with constant weights, at any size. Works in place.

    It is `accelerate(model, freeze=True)`, but also captures attention, and convolutions that are not modules.
    """
    return _install(
        model, Settings(True, False, algorithm), lambda module: module is model or _has_convolutions(module)
    )


def _install(model: M, settings: Settings, captures: Callable[[nn.Module], bool] | None) -> M:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a torch.nn.Module")
    one_of(settings.algorithm, "algorithm", ("auto", "exact"))
    for module in restore(model).modules():
        kind = layer_kind(module)
        if kind is not None and objection(module, kind) is None:
            kind(module, settings).install()
    for module in model.modules():
        if captures and _can_capture(module) and captures(module):
            Scope(module, settings).install()
    if settings.freeze:
        count_writes(model)
    return model


def restore(model: M) -> M:
    """Undo `accelerate` or `compile`, in place."""
    for module in model.modules():
        uninstall(module)
    return model


def layer_kind(module: nn.Module) -> type[Layer] | None:
    return next((kind for kind in (Convolution, Pooling, Upsampling) if isinstance(module, kind.classes)), None)


def objection(module: nn.Module, kind: type[Layer]) -> str | None:
    if "forward" in vars(module) and installed(module) is None:
        return "something else has replaced its forward"
    if internals.may_be_copied_unseen():
        return "in this release of PyTorch, DataParallel's copies of it would read its weights"
    return kind.objection(module)


def _can_capture(module: nn.Module) -> bool:
    if any(internals.may_be_compiled(part) or isinstance(part, _OPAQUE) for part in module.modules()):
        return False
    has_forward = "forward" not in vars(module) and type(module).forward is not nn.Module.forward
    return has_forward and not internals.may_be_copied_unseen()


def _has_convolutions(module: nn.Module) -> bool:
    return any(isinstance(installed(part), Convolution) for part in module.modules())


def _gains_by_capture(module: nn.Module) -> bool:
    """A transformer takes long to trace, and little of it is ours."""
    return _has_convolutions(module) and not any("Attention" in type(part).__name__ for part in module.modules())
