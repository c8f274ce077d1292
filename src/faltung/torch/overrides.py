"""What `accelerate` puts in a module's `forward` attribute. The class, its hooks and its state stay as they are."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from faltung.ops.stored import Stored
from faltung.torch import deferred, internals, operands
from faltung.torch.fusion import run_fused

_STOCK_MODULES = frozenset(
    [f"torch.nn.modules.{name}" for name in ("activation", "batchnorm", "conv", "pooling", "upsampling")]
    + ["faltung.torch.modules", "faltung.torch.internals"]
)


@dataclass(frozen=True)
class Settings:
    freeze: bool = False
    cuda: bool = False
    algorithm: str = "auto"


class Override(Stored):
    def __init__(self, module: Any, settings: Settings) -> None:
        self.module, self.settings = module, settings

    def install(self) -> None:
        vars(self.module).update({"forward": self, internals.REPLICATE: _Replicator(self.module)})

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries read from `forward` which arguments a model takes."""
        return inspect.signature(type(self.module).forward.__get__(self.module))

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__"):  # `torch.export` and profilers take `forward` for a function.
            raise AttributeError(f"an accelerated forward has no {name}; call faltung.torch.restore(model) first")
        return getattr(type(self.module).forward, name)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "settings": vars(self.settings)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, state["module"], Settings(**state["settings"]))


@dataclass(eq=False)
class _Replicator(Stored, kind="torch.Replicator"):
    """`DataParallel` copies a module's attributes, and the copy's `forward` must not read the original's weights."""

    module: nn.Module

    def __call__(self) -> nn.Module:
        replica: nn.Module = getattr(type(self.module), internals.REPLICATE)(self.module)
        override = installed(replica)
        if override is not None:
            type(override)(replica, override.settings).install()
        return replica


def installed(module: nn.Module) -> Override | None:
    override = vars(module).get("forward")
    return override if isinstance(override, Override) else None


def uninstall(module: nn.Module) -> None:
    if installed(module) is not None:
        del vars(module)["forward"]
        vars(module).pop(internals.REPLICATE, None)


def is_stock(method: Any) -> bool:
    """Whether PyTorch or we wrote it. A patch can take a method's place and name, but has globals of its own."""
    return getattr(method, "__globals__", {}).get("__name__") in _STOCK_MODULES


def is_traced() -> bool:
    """Whether a tracer, a dispatch mode or a transform is at work, which must see each operator as it is called."""
    return (
        operands.is_intercepted()
        or internals.is_transforming()
        or internals.may_carry_tangents()
        or internals.may_trace_symbolically()
    )


class Scope(Override, kind="torch.Scope"):
    """A module that contains frozen convolutions. The outermost one that is called runs under the fusing mode."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        is_outermost = not torch.compiler.is_compiling() and deferred.local.pending is None
        if not (is_outermost and internals.can_defer) or is_traced() or internals.is_watched() or self._learns():
            return type(module).forward(module, *args, **kwargs)
        return run_fused(type(module).forward, module, *args, **kwargs)

    def _learns(self) -> bool:
        return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.module.parameters())
