"""Subclasses of `torch.nn`'s convolutions that differ in nothing but the kernels they run."""

from typing import Any

from torch import Tensor, nn

from faltung.core.spec import ConvSpec
from faltung.torch import internals
from faltung.torch.functional import convolve, forward_spec, per_axis
from faltung.torch.status import is_observed


def module_spec(module: Any, algorithm: str, x: Tensor, output_size: list[int] | None = None) -> ConvSpec | None:
    """The options that a convolution module, transposed or not, has at present; None if they cannot be told."""
    rank = len(module.kernel_size)
    geometry = rank, module.stride, module.padding, module.dilation, module.groups
    if not module.transposed:
        return forward_spec(*geometry, module.padding_mode, 0, algorithm)
    extra = internals.output_padding(module, x, output_size)
    return None if extra is None else forward_spec(*geometry, "zeros", per_axis(extra, rank), algorithm)


def pads_as_stated(module: Any) -> bool:
    """Whether a module pads as its `padding` says. Other modes than zeros use amounts that are worked out once."""
    if module.padding_mode == "zeros":
        return True
    rank, padding = len(module.kernel_size), module.padding
    if padding == "same":
        totals = [
            step * (taps - 1) for step, taps in zip(per_axis(module.dilation, rank), module.kernel_size, strict=False)
        ]
    else:
        totals = [2 * amount for amount in per_axis(0 if padding == "valid" else padding, rank)]
    amounts = [amount for total in reversed(totals) for amount in (total // 2, total - total // 2)]
    return amounts == internals.stored_padding(module)


class _Forward(internals.InnerForward):
    def convolved(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        spec = module_spec(self, "auto", input) if not is_observed() and pads_as_stated(self) else None
        return convolve(False, input, weight, bias, spec) if spec else None


class _Transposed:
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        spec = None if is_observed() else module_spec(self, "auto", input, output_size)
        result = convolve(True, input, self.weight, self.bias, spec) if spec else None
        return super().forward(input, output_size) if result is None else result  # type: ignore[misc]


class Conv1d(_Forward, nn.Conv1d):
    """As `torch.nn.Conv1d`."""


class Conv2d(_Forward, nn.Conv2d):
    """As `torch.nn.Conv2d`."""


class Conv3d(_Forward, nn.Conv3d):
    """As `torch.nn.Conv3d`."""


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d):
    """As `torch.nn.ConvTranspose1d`."""


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d):
    """As `torch.nn.ConvTranspose2d`."""


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d):
    """As `torch.nn.ConvTranspose3d`."""


# Pickles name them by their public path.
for _module in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d):
    _module.__module__ = "faltung.torch"
