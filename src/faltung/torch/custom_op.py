"""Convolution as an operator of PyTorch's dispatcher, for `torch.compile`, `torch.export` and fake tensors.

One operator computes any of x, w and y from the other two, so its gradients are the same operator again.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from faltung.core.geometry import window_extent
from faltung.ops.dispatch import invoke
from faltung.ops.specs import conv_spec
from faltung.torch import formats
from faltung.torch.derivatives import FAMILIES
from faltung.torch.operands import with_precision


def _empty(first: Tensor, shape: list[int], channels_last: bool) -> Tensor:
    order = formats.memory_format(len(shape), channels_last)
    return torch.empty(shape, dtype=first.dtype, device=first.device, memory_format=order)


@torch.library.custom_op("faltung::convolution", mutates_args=())
def convolution(
    first: Tensor,
    second: Tensor,
    bias: Tensor | None,
    role: str,
    shape: list[int],
    channels_last: bool,
    transposed: bool,
    stride: list[int],
    before: list[int],
    after: list[int],
    dilation: list[int],
    output_padding: list[int],
    groups: int,
    padding_mode: str,
) -> Tensor:
    """Compute `role`, of `shape`, from the inputs that `FAMILIES` names for it. All have a batch axis."""
    padding = tuple(zip(before, after, strict=True))
    extra, mode = (tuple(output_padding), "zeros") if transposed else (0, padding_mode)
    spec = with_precision(conv_spec(tuple(stride), padding, extra, tuple(dilation), groups, mode), first)
    result = _empty(first, shape, channels_last)
    told = None if role == "y" else tuple(shape)
    invoke(FAMILIES[transposed][role][0], (first, second, bias, None), result, spec, told, recorded=True)
    return result


@convolution.register_fake
def _(first: Tensor, second: Tensor, bias: Any, role: str, shape: list[int], channels_last: bool, *_: Any) -> Tensor:
    return _empty(first, shape, channels_last)


@register_flop_formula(torch.ops.faltung.convolution)
def _count_flops(first: Any, second: Any, bias: Any, role: str, shape: list[int], *settings: Any, **_: Any) -> int:
    """From the operands' shapes, as PyTorch counts its own: each weight meets each position of the smaller image."""
    transposed = settings[1]
    shapes = dict(zip(FAMILIES[transposed][role][1], (first, second), strict=True)) | {role: shape}
    batch, _channels, *positions = shapes["x" if transposed else "y"]
    return 2 * int(batch * math.prod(positions) * math.prod(shapes["w"]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, _, ctx.role, _, *ctx.settings = inputs
    ctx.save_for_backward(first, second)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    family = FAMILIES[ctx.settings[1]]
    operands = family[ctx.role][1]
    known = dict(zip(operands, ctx.saved_tensors, strict=True)) | {ctx.role: gradient}
    gradients: list[Tensor | None] = [None] * (5 + len(ctx.settings))
    for index, role in enumerate(operands):
        if ctx.needs_input_grad[index]:
            first, second = (known[other] for other in family[role][1])
            gradients[index] = convolution(first, second, None, role, list(known[role].shape), *ctx.settings)
    if ctx.needs_input_grad[2]:
        gradients[2] = gradient.sum([0, *range(2, gradient.ndim)])
    return tuple(gradients)


convolution.register_autograd(_backward, setup_context=_remember)


def traceable_convolution(transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, spec: Any) -> Tensor:
    """Call the operator with no arithmetic but what a tracer can do on symbolic sizes."""
    rank = weight.ndim - 2
    if x.ndim == rank + 1:
        return traceable_convolution(transposed, x.unsqueeze(0), weight, bias, spec).squeeze(0)
    stride, dilation, groups = spec.stride, spec.dilation, spec.groups
    extra = spec.output_padding if transposed else (0,) * rank
    shape = [x.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    before, after = [], []
    for axis in range(rank):
        size, extent = x.shape[2 + axis], window_extent(weight.shape[2 + axis], dilation[axis])
        padding = spec.padding
        total = extent - 1 if padding == "same" else 0 if padding == "valid" else 2 * padding[axis]
        before.append(total // 2)
        after.append(total - total // 2)
        if transposed:
            shape.append((size - 1) * stride[axis] + extent + extra[axis] - total)
        else:
            shape.append((size + total - extent) // stride[axis] + 1)
    channels_last = formats.gives_channels_last(x.shape, x.stride(), weight.shape, weight.stride(), spec.padding_mode)
    settings = transposed, list(stride), before, after, list(dilation), list(extra), groups, spec.padding_mode
    return convolution(x, weight, bias, "y", shape, channels_last, *settings)
