"""`accelerate`, `compile` and `restore`."""

from typing import TypeVar

import torch
from torch import nn

from faltung.core.precision import Numerics
from faltung.ops.arguments import one_of
from faltung.torch import internals
from faltung.torch.conv_layer import ConvolutionLayer
from faltung.torch.layer import LayerOverride
from faltung.torch.norm_layers import BatchNormScope
from faltung.torch.overrides import OverrideSettings, Scope, installed, uninstall
from faltung.torch.window_layers import Pooling, Upsampling

M = TypeVar("M", bound=nn.Module)

# A module without any of these gains nothing by a trace of its own.
_WORTH_A_TRACE = *ConvolutionLayer.classes, nn.Linear, nn.RNNBase, nn.MultiheadAttention


def accelerate(
    model: M, *, freeze: bool = False, fuse: bool | None = None, cuda: bool = False, algorithm: str = "auto"
) -> M:
    """Run the model's convolution, pooling and nearest upsampling modules on our kernels. Works in place.

    Large batch norms in training are ours too. With `freeze`, calls that need no gradient use weights that are packed
    once, and again only when they change. With `fuse`, which follows `freeze` unless given, whole modules are captured
    and run as graphs. Layers on a GPU run on our kernels only with `cuda`. With `algorithm="exact"` every convolution,
    and each of its gradients, is a direct summation.

    A second call replaces the earlier settings. Only the instances' `forward` attributes change, so classes,
    `state_dict`, hooks and weight norm work as before, and a copy of the model is accelerated too. `torch.compile` sees
    the original model.

    Layer by layer, a call under autocast reads the current weights, and PyTorch keeps: types other than float16,
    bfloat16, float32 and float64; tensor subclasses; invalid calls, so that the error is its own; calls under another
    `TorchFunctionMode`; and functions such as `F.conv2d` that other modules call directly.
    """
    settings = OverrideSettings(freeze, cuda, one_of(algorithm, "algorithm", ("auto", "exact")))
    return _install(model, settings, freeze if fuse is None else fuse)


def _install(model: M, settings: OverrideSettings, fuse: bool) -> M:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a torch.nn.Module")
    for module in restore(model).modules():
        kind = layer_kind(module)
        if kind is not None and why_unsupported(module, kind) is None:
            kind(module, settings).install()
        elif module is not model and type(module) in BatchNormScope.classes and _can_capture(module):
            BatchNormScope(module, settings).install()
        elif fuse and _can_capture(module) and (module is model or _has_layers(module)):
            Scope(module, settings).install()
    return model


def compile(model: M, *, algorithm: str = "auto", precision: str = "float32") -> M:
    """Run inference and training as whole graphs, at any size. It is `accelerate` with both switches on.

    With `precision="bfloat16"`, graphs may round the factors of convolutions and matrix products to that type where the
    processor gains by it.
    """
    return _install(model, OverrideSettings(True, False, *Numerics.checked(algorithm, precision)), fuse=True)


def restore(model: M) -> M:
    """Undo `accelerate` or `compile`, in place."""
    for module in model.modules():
        uninstall(module)
    return model


def layer_kind(module: nn.Module) -> type[LayerOverride] | None:
    return next((kind for kind in (ConvolutionLayer, Pooling, Upsampling) if isinstance(module, kind.classes)), None)


def why_unsupported(module: nn.Module, kind: type[LayerOverride]) -> str | None:
    if "forward" in vars(module) and installed(module) is None:
        return "something else has replaced its forward"
    if internals.may_be_copied_unseen():
        return "in this release of PyTorch, DataParallel's copies of it would read its weights"
    return kind.why_unsupported(module)


def _can_capture(module: nn.Module) -> bool:
    if any(internals.may_be_compiled(part) or isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        return False
    has_forward = "forward" not in vars(module) and type(module).forward is not nn.Module.forward
    return has_forward and not internals.may_be_copied_unseen()


def _has_layers(module: nn.Module) -> bool:
    return any(isinstance(part, _WORTH_A_TRACE) for part in module.modules())
