"""The convolutions of `torch.nn.functional`, with its arguments, result formats and autocast."""

from typing import Any

import torch
from torch import Tensor

from faltung.core.errors import ShapeError
from faltung.core.spec import ConvSpec
from faltung.ops.arguments import PerAxis
from faltung.ops.dispatch import invoke
from faltung.ops.specs import conv_spec
from faltung.torch import formats, internals, operands
from faltung.torch.autograd import is_recorded_forward
from faltung.torch.custom_op import traceable_convolution


class TensorShapeError(ShapeError, RuntimeError):
    """Also a RuntimeError, which is what code written for PyTorch catches."""


def convolve(transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, spec: Any) -> Tensor | None:
    """Return None if the call is PyTorch's to answer. The spec has one entry for each axis."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or weight.ndim != len(spec.stride) + 2:
        return None
    x, weight, bias = operands.autocast(x, weight, bias)
    if operands.objection(x, weight, bias) or 0 in weight.shape or (bias is not None and bias.ndim != 1):
        return None
    if torch.compiler.is_compiling():
        return traceable_convolution(transposed, x, weight, bias, spec)
    if operands.is_intercepted(x, weight, bias):
        foreign = not all(type(tensor) in operands.PLAIN_TYPES or internals.is_fake(tensor) for tensor in (x, weight))
        unknown_to_caller = foreign or operands.is_jit_tracing() or is_recorded_forward((x, weight, bias))
        return None if unknown_to_caller else traceable_convolution(transposed, x, weight, bias, spec)
    try:
        return invoke(formats.CONVOLUTIONS[transposed], (x, weight, bias, None), None, spec)
    except ShapeError as error:
        raise TensorShapeError(*error.args) from None


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    """PyTorch repeats a sequence of one entry, as it does a number."""
    entries = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    return entries * rank if len(entries) == 1 else entries


def forward_spec(
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    mode: str = "zeros",
    output_padding: Any = 0,
    algorithm: str = "auto",
) -> ConvSpec:
    strides = per_axis(stride, rank)
    if not isinstance(padding, str):
        padding = per_axis(padding, rank)
    elif padding != "valid" and (padding != "same" or any(step != 1 for step in strides)):
        raise TensorShapeError(f'padding is {padding!r} but must be numbers, "valid" or, at stride 1, "same"')
    options = strides, padding, output_padding, per_axis(dilation, rank), groups, mode
    if torch.compiler.is_compiling():  # Its numbers may be symbols. The operator checks them when it runs.
        return ConvSpec(*options)
    try:
        return conv_spec(*options, algorithm=algorithm)
    except ShapeError as error:
        raise TensorShapeError(*error.args) from None


def transposed_spec(
    rank: int, stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any, algorithm: str = "auto"
) -> ConvSpec:
    if isinstance(padding, str):
        raise TensorShapeError(f"padding is {padding!r} but a transposed convolution takes only numbers")
    return forward_spec(rank, stride, padding, dilation, groups, "zeros", per_axis(output_padding, rank), algorithm)


def _forward(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = convolve(False, x, weight, bias, forward_spec(rank, *settings))
    return getattr(torch, f"conv{rank}d")(x, weight, bias, *settings) if result is None else result


def _transposed(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = convolve(True, x, weight, bias, transposed_spec(rank, *settings))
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
