"""The `forward` of an accelerated batch norm, which in training is traced by itself."""

from typing import Any

import torch
from torch import Tensor, nn

from faltung.torch import operands
from faltung.torch.overrides import Scope
from faltung.torch.status import tracing

# On fewer elements, the Python around two graphs takes as long as they save.
_FEWEST_ELEMENTS = 1 << 20


class BatchNormScope(Scope, kind="torch.BatchNormScope"):
    """It takes only large calls in training, for which PyTorch's kernels make more passes over memory than ours."""

    __slots__ = ()
    classes = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d

    def __call__(self, input: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = not torch.compiler.is_compiling() and type(input) is Tensor and self._is_worth_a_trace(input)
        return (super().__call__ if is_ours else self.original)(input, *args, **kwargs)

    def _is_worth_a_trace(self, x: Tensor) -> bool:
        if tracing.observer is not None or not (self.module.training and torch.is_grad_enabled()):
            return False
        return x.is_cpu and x.dtype is torch.float32 and not operands.is_traced() and x.numel() >= _FEWEST_ELEMENTS
