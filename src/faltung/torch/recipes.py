"""What a deferred tensor stands for: a padding, or a convolution with all that has been fused into it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from faltung.core.operand import Operand
from faltung.core.spec import Activation
from faltung.ops import dispatch
from faltung.torch import formats
from faltung.torch.snapshot import Current, Weights


class Padded(NamedTuple):
    x: Tensor
    amounts: tuple[int, ...]
    """As `torch.nn.functional.pad` takes them: the last axis first."""
    mode: str
    device: torch.device
    strides: None = None

    def run(self) -> Tensor:
        return functional.pad(self.x, self.amounts, self.mode)

    def merged_into(self, spec: Any) -> Any:
        """The spec of a convolution that pads `x` itself, if there is one."""
        own, mode = spec.padding, "zeros" if self.mode == "constant" else self.mode
        rank = len(spec.stride)
        own = (0,) * rank if own == "valid" else own
        if isinstance(own, str) or len(self.amounts) > 2 * rank:
            return None
        if not any(self.amounts):
            return spec
        if any(own) and not mode == spec.padding_mode == "zeros":
            return None
        amounts = (*self.amounts, *[0] * (2 * rank - len(self.amounts)))
        pairs = zip(amounts[-2::-2], amounts[::-2], own, strict=True)
        padding = tuple((before + more, after + more) for before, after, more in pairs)
        return spec._replace(padding=padding, padding_mode=mode)


class Site:
    """A convolution as it meets one kind of input and of weights."""

    def __init__(self, transposed: bool, spec: Any, result: Operand, x: Tensor, padded: bool, status: Any) -> None:
        self.transposed, self.spec, self.padded, self.status = transposed, spec, padded, status
        self.shape, self.strides = torch.Size(result.shape), result.strides
        self.dtype, self.device = x.dtype, x.device
        self.is_batched = x.ndim == len(spec.stride) + 2


class Convolved(NamedTuple):
    """`activation(conv(x, weights) + residual)`."""

    site: Site
    snapshot: Current
    x: Tensor
    weights: Weights
    residual: Tensor | None = None
    activation: Activation | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        return self.site.strides

    @property
    def device(self) -> torch.device:
        return self.site.device

    def run(self) -> Tensor:
        site, snapshot, x, weights, residual, activation = self
        inputs = x, weights.weight, weights.bias, residual
        folded, frozen = weights is not snapshot.weights, weights.packed is not None
        call = dispatch.prepare(
            formats.CONVOLUTIONS[site.transposed], inputs, site.spec._replace(activation=activation)
        )
        site.status.last = call, frozen, site.padded, folded, residual is not None, activation
        return dispatch.run(call, inputs, weights.packed)
