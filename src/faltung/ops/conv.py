"""Convolution, transposed convolution and their gradients."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from faltung.core.arrays import ArrayLike
from faltung.core.spec import ConvSpec
from faltung.ops.arguments import ActivationArgument, PaddingArgument, PerAxis, parse_shape
from faltung.ops.calls import Operation
from faltung.ops.conv_request import forward, grad_input, grad_weight
from faltung.ops.dispatch import invoke
from faltung.ops.specs import conv_spec


def _operation(name: str, first: str, second: str, describe: Any, leader: int = 0) -> Operation:
    return Operation(name, (first, second, "bias", "residual"), partial(describe, "transpose" in name), leader)


CONV = _operation("conv", "x", "weight", forward)
CONV_GRAD_INPUT = _operation("conv_grad_input", "grad_output", "weight", grad_input)
CONV_GRAD_WEIGHT = _operation("conv_grad_weight", "grad_output", "x", grad_weight, leader=1)
CONV_TRANSPOSE = _operation("conv_transpose", "x", "weight", forward)
CONV_TRANSPOSE_GRAD_INPUT = _operation("conv_transpose_grad_input", "grad_output", "weight", grad_input)
CONV_TRANSPOSE_GRAD_WEIGHT = _operation("conv_transpose_grad_weight", "x", "grad_output", grad_weight)


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    activation: ActivationArgument = None,
    residual: ArrayLike = None,
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """Return `activation(x ⋆ weight + bias + residual)`, a cross-correlation of rank `weight.ndim - 2`.

    `x` is (N, C, *spatial) and `weight` is (C_out, C / groups, *kernel), unless the layouts say otherwise.
    With `tf32`, a GPU may multiply float32 on its tensor cores, which keep 10 bits of each factor.

    >>> conv([[1, 2, 3, 4]], [[[1, -1]]], padding="causal")
    array([[-1, -1, -1, -1]])
    """
    spec = conv_spec(
        stride,
        padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        activation=activation,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(CONV, (x, weight, bias, residual), out, spec)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: ActivationArgument = None,
    residual: ArrayLike = None,
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """The adjoint of `conv`, fused in the same way. `weight` is (C, C_out / groups, *kernel), and `padding` crops.

    >>> conv_transpose([[1, 2]], [[[1, 10]]], stride=2)
    array([[ 1, 10,  2, 20]])
    """
    spec = conv_spec(
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        activation=activation,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(CONV_TRANSPOSE, (x, weight, bias, residual), out, spec)


def conv_grad_input(
    grad_output: ArrayLike,
    weight: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `conv` with respect to its `x`, of shape `input_shape`."""
    spec = conv_spec(
        stride,
        padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(
        CONV_GRAD_INPUT, (grad_output, weight, None, None), out, spec, parse_shape(input_shape, "input_shape")
    )


def conv_grad_weight(
    grad_output: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `conv` with respect to its `weight`, of shape `weight_shape`."""
    spec = conv_spec(
        stride,
        padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(CONV_GRAD_WEIGHT, (grad_output, x, None, None), out, spec, parse_shape(weight_shape, "weight_shape"))


def conv_transpose_grad_input(
    grad_output: ArrayLike,
    weight: ArrayLike,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `conv_transpose` with respect to its `x`, of shape `input_shape`."""
    spec = conv_spec(
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(
        CONV_TRANSPOSE_GRAD_INPUT, (grad_output, weight, None, None), out, spec, parse_shape(input_shape, "input_shape")
    )


def conv_transpose_grad_weight(
    grad_output: ArrayLike,
    x: ArrayLike,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """The gradient of `conv_transpose` with respect to its `weight`, of shape `weight_shape`."""
    spec = conv_spec(
        stride,
        padding,
        output_padding,
        dilation,
        groups,
        layout=layout,
        weight_layout=weight_layout,
        dtype=dtype,
        algorithm=algorithm,
        tf32=tf32,
    )
    return invoke(
        CONV_TRANSPOSE_GRAD_WEIGHT, (x, grad_output, None, None), out, spec, parse_shape(weight_shape, "weight_shape")
    )


def layer_spec(transposed: bool, options: dict[str, Any]) -> ConvSpec:
    """Parse options that are given by name, which must be those of `conv`, or of `conv_transpose`."""
    names = [name for name in (conv_transpose if transposed else conv).__kwdefaults__ or () if name in ConvSpec._fields]
    if unknown := sorted(options.keys() - names):
        raise TypeError(f"there is no option {unknown[0]!r}; the options are {', '.join(names)}")
    return conv_spec(**options)
