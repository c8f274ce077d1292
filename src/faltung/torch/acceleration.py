"""`accelerate` and `restore`."""

from typing import TypeVar

import torch
from torch import nn

from faltung.ops.arguments import one_of
from faltung.torch import internals
from faltung.torch.conv_layers import Convolution
from faltung.torch.layer import Layer
from faltung.torch.overrides import Scope, Settings, installed, uninstall
from faltung.torch.shortcuts import Shortcut
from faltung.torch.window_layers import Pooling, Upsampling

M = TypeVar("M", bound=nn.Module)


def accelerate(
    model: M, *, freeze: bool = False, fuse: bool | None = None, cuda: bool = False, algorithm: str = "auto"
) -> M:
    """Run the model's convolution, pooling and nearest upsampling modules on our kernels. Works in place.

    With `freeze`, calls that need no gradient use weights that are packed once. With `fuse`, which follows `freeze`
    unless given, convolutions take in the pads, batch norms, sums and activations around them in such calls.
    Layers on a GPU are ours only with `cuda`. With `algorithm="exact"` every convolution, and each of its gradients,
    computes the defining sum.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a torch.nn.Module")
    settings = Settings(freeze, cuda, one_of(algorithm, "algorithm", ("auto", "exact")))
    for module in restore(model).modules():
        kind = layer_kind(module)
        if kind is not None and objection(module, kind) is None:
            kind(module, settings).install()
    if (freeze if fuse is None else fuse) and not internals.may_be_copied_unseen():
        for module in model.modules():
            if _can_fuse_within(module):
                Scope(module, settings).install()
            elif Shortcut.serves(module):
                Shortcut(module, settings).install()
    return model


def restore(model: M) -> M:
    """Undo `accelerate`, in place."""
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


def _can_fuse_within(module: nn.Module) -> bool:
    if "forward" in vars(module) or type(module).forward is nn.Module.forward:
        return False
    inside = list(module.modules())
    return any(isinstance(installed(part), Convolution) for part in inside) and not any(map(_shuns_modes, inside))


def _shuns_modes(module: nn.Module) -> bool:
    """Compiled code hides its operators from a function mode, and PyTorch's attention leaves its fast path in one."""
    return internals.may_be_compiled(module) or isinstance(module, (torch.jit.ScriptModule, nn.MultiheadAttention))
