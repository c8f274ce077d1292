"""Batch norm and activation modules of a frozen model, which hand a deferred input straight to the fusion rules.

The fusing mode would find the same calls, but PyTorch's way there costs more than a small layer's arithmetic.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from faltung.torch import fusion, internals
from faltung.torch.deferred import Deferred, local
from faltung.torch.overrides import Override, is_stock


def _batch_norm(module: Any, x: Tensor) -> Tensor | None:
    tensors = None if module.training else internals.norm_tensors(module, x)
    return None if tensors is None else fusion.batch_norm(x, *tensors, eps=module.eps)  # type: ignore[misc]


_RULES: dict[Any, Callable[[Any, Tensor], Tensor | None]] = {
    nn.BatchNorm2d.forward: _batch_norm,
    nn.ReLU.forward: lambda module, x: fusion.activate("relu", x, module.inplace),
    nn.SiLU.forward: lambda module, x: fusion.activate("silu", x, module.inplace),
    nn.Hardswish.forward: lambda module, x: fusion.activate("hardswish", x, module.inplace),
    nn.Hardtanh.forward: lambda module, x: fusion.hardtanh(x, module.min_val, module.max_val, module.inplace),
}


class Shortcut(Override, kind="torch.Shortcut"):
    @staticmethod
    def serves(module: nn.Module) -> bool:
        forward = type(module).forward
        return forward in _RULES and is_stock(forward) and "forward" not in vars(module)

    def __call__(self, input: Any) -> Any:
        forward = type(self.module).forward
        if type(input) is Deferred and local.pending is not None and forward in _RULES:
            with internals.no_function_modes():
                result = _RULES[forward](self.module, input)
            if result is not None:
                return result
        return forward(self.module, input)
