"""The convolutions of `torch.nn.functional`, with its arguments, result formats and autocast."""

import sys
from functools import partial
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
from faltung.torch.status import Status, is_observed


class TensorShapeError(ShapeError, RuntimeError):
    """Also a RuntimeError, which is what code written for PyTorch catches."""


@internals.run_while_tracing
def _is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def convolve(
    transposed: bool, x: Tensor, weight: Tensor, bias: Tensor | None, spec: Any, status: Status | None = None
) -> Tensor | None:
    """Return None if the call is PyTorch's to answer. The spec has one entry for each axis."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or weight.ndim != len(spec.stride) + 2:
        return None
    x, weight, bias = operands.autocast(x, weight, bias)
    if operands.why_unsupported(x, weight, bias) or 0 in weight.shape or (bias is not None and bias.ndim != 1):
        return None
    x = operands.kept_for_backward(x, weight, bias, spec)
    if torch.compiler.is_compiling():
        return None if _is_exporting_onnx() else traceable_convolution(transposed, x, weight, bias, spec)
    if operands.is_intercepted(x, weight, bias):
        foreign = not all(type(tensor) in operands.PLAIN_TYPES or internals.is_fake(tensor) for tensor in (x, weight))
        unknown_to_caller = foreign or operands.is_jit_tracing() or is_recorded_forward((x, weight, bias))
        return (
            None
            if unknown_to_caller or _is_exporting_onnx()
            else traceable_convolution(transposed, x, weight, bias, spec)
        )
    operation, inputs = formats.CONVOLUTIONS[transposed], (x, weight, bias, None)
    try:
        result = invoke(operation, inputs, None, spec := operands.with_precision(spec, x))
    except ShapeError as error:
        raise TensorShapeError(*error.args) from None
    if status:
        status.note(operation, inputs, spec)
    return result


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
    result = None if is_observed() else convolve(False, x, weight, bias, forward_spec(rank, *settings))
    return getattr(torch, f"conv{rank}d")(x, weight, bias, *settings) if result is None else result


def _transposed(rank: int, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    result = None if is_observed() else convolve(True, x, weight, bias, transposed_spec(rank, *settings))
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


def _forward_call(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    return input, weight, bias, False, partial(forward_spec, rank, stride, padding, dilation, groups)


def _transposed_call(
    rank: int,
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> tuple[Any, ...]:
    options = stride, padding, output_padding, groups, dilation
    return input, weight, bias, True, partial(transposed_spec, rank, *options)


CALLS: dict[Any, Any] = {
    getattr(torch, f"{name}{rank}d"): partial(parse, rank)
    for name, parse in (("conv", _forward_call), ("conv_transpose", _transposed_call))
    for rank in (1, 2, 3)
}
"""For each of PyTorch's convolutions: from its arguments to x, weight, bias, `transposed` and a maker of the spec."""


def call(function: Any, args: Any, kwargs: Any, algorithm: str, status: Status | None = None) -> Any:
    """Call one of PyTorch's functions, on our kernels if it is a convolution on the CPU."""
    if function in CALLS:
        x, weight, bias, transposed, make_spec = CALLS[function](*args, **kwargs)
        if (
            x.is_cpu
            and (result := convolve(transposed, x, weight, bias, make_spec(algorithm=algorithm), status)) is not None
        ):
            return result
    return function(*args, **kwargs)
