"""What a deferred tensor stands for: a padding, or a convolution with all that has been fused into it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from faltung.core.arrays import signature
from faltung.core.cache import BoundedCache
from faltung.ops import dispatch
from faltung.ops.arguments import ActivationArgument
from faltung.ops.dispatch import Operation, Options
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

    def merged_into(self, options: Options) -> Options | None:
        """The options of a convolution that pads `x` itself, if there is one."""
        own, mode = options["padding"], "zeros" if self.mode == "constant" else self.mode
        rank = len(options["stride"])
        own = (0,) * rank if own == "valid" else own
        if "padding_mode" not in options or isinstance(own, str) or len(self.amounts) > 2 * rank:
            return None
        if not any(self.amounts):
            return options
        if any(own) and not mode == options["padding_mode"] == "zeros":
            return None
        amounts = (*self.amounts, *[0] * (2 * rank - len(self.amounts)))
        pairs = zip(amounts[-2::-2], amounts[::-2], own, strict=True)
        padding = tuple((before + more, after + more) for before, after, more in pairs)
        return options | {"padding": padding, "padding_mode": mode}


class Site:
    """A convolution as it meets one kind of input and of weights."""

    def __init__(
        self, operation: Operation, options: Options, result: tuple[Any, Any], x: Tensor, padded: bool, status: Any
    ) -> None:
        self.operation, self.options, self.padded, self.status = operation, options, padded, status
        self.shape, self.strides = torch.Size(result[0]), result[1]
        self.dtype, self.device = x.dtype, x.device
        self.calls: BoundedCache[Hashable, dispatch.Call] = BoundedCache(16)
        self.is_batched = x.ndim == len(options["stride"]) + 2


class Convolved(NamedTuple):
    """`activation(conv(x, weights) + residual)`."""

    site: Site
    snapshot: Current
    x: Tensor
    weights: Weights
    residual: Tensor | None = None
    activation: ActivationArgument = None

    @property
    def strides(self) -> tuple[int, ...]:
        return self.site.strides  # type: ignore[no-any-return]

    @property
    def device(self) -> torch.device:
        return self.site.device

    def run(self) -> Tensor:
        site, snapshot, x, weights, residual, activation = self
        inputs = x, weights.weight, weights.bias, residual
        folded, frozen = weights is not snapshot.weights, weights.packed is not None
        key = folded, activation, signature(residual)
        call = site.calls.get(key)
        if call is None:
            options = site.options | {"activation": activation, "dtype": site.dtype, "prepared": frozen}
            call = site.calls.remember(key, dispatch.prepare(site.operation, inputs, options))
        site.status.last = call, frozen, site.padded, folded, residual is not None, activation
        return dispatch.run(call, inputs, weights.packed)  # type: ignore[no-any-return]
