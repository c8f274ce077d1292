"""The convolutions of `torch.nn.functional`, with its arguments, result formats and autocast."""

from typing import Any

import torch
from torch import Tensor

from faltung.core.errors import ShapeError
from faltung.ops.arguments import PerAxis
from faltung.ops.dispatch import Options, invoke
from faltung.torch import formats, internals, operands
from faltung.torch.autograd import is_recorded_forward
from faltung.torch.custom_op import traceable_convolution


class TensorShapeError(ShapeError, RuntimeError):
    """Also a RuntimeError, which is what code written for PyTorch catches."""


def convolve(transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor | None:
    """Return None if the call is PyTorch's to answer. `options` have one entry for each axis."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or weight.ndim != len(options["stride"]) + 2:
        return None
    x, weight, bias = operands.autocast(x, weight, bias)
    if operands.objection(x, weight, bias) or 0 in weight.shape or (bias is not None and bias.ndim != 1):
        return None
    if torch.compiler.is_compiling():
        return traceable_convolution(transposed, x, weight, bias, options)
    if operands.is_intercepted(x, weight, bias):
        foreign = not all(type(tensor) in operands.PLAIN_TYPES or internals.is_fake(tensor) for tensor in (x, weight))
        unknown_to_caller = foreign or operands.is_jit_tracing() or is_recorded_forward((x, weight, bias))
        return None if unknown_to_caller else traceable_convolution(transposed, x, weight, bias, options)
    try:
        return invoke(formats.CONV_TRANSPOSE if transposed else formats.CONV, (x, weight, bias, None), None, options)  # type: ignore[no-any-return]
    except ShapeError as error:
        raise TensorShapeError(*error.args) from None


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """PyTorch repeats a sequence of one entry, as it does a number."""
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return entries * rank if len(entries) == 1 else entries


def forward_options(rank: int, stride: Any, padding: Any, dilation: Any, groups: int) -> Options:
    strides = per_axis(stride, rank)
    if not isinstance(padding, str):
        padding = per_axis(padding, rank)
    elif padding != "valid" and (padding != "same" or any(step != 1 for step in strides)):
        raise TensorShapeError(f'padding is {padding!r} but must be numbers, "valid" or, at stride 1, "same"')
    return {"stride": strides, "padding": padding, "dilation": per_axis(dilation, rank), "groups": groups}


def transposed_options(
    rank: int, stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any
) -> Options:
    if isinstance(padding, str):
        raise TensorShapeError(f"padding is {padding!r} but a transposed convolution takes only numbers")
    return forward_options(rank, stride, padding, dilation, groups) | {"output_padding": per_axis(output_padding, rank)}


def _forward(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = convolve(False, x, weight, bias, forward_options(rank, *settings))
    return getattr(torch, f"conv{rank}d")(x, weight, bias, *settings) if result is None else result


def _transposed(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = convolve(True, x, weight, bias, transposed_options(rank, *settings))
    return getattr(torch, f"conv_transpose{rank}d")(x, weight, bias, *settings) if result is None else result


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv1d`."""
    return _forward(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv2d`."""
    return _forward(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """As `torch.nn.functional.conv3d`."""
    return _forward(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
