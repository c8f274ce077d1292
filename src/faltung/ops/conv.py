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

    Ranks 1 to 6 are taken, and 1 to 3 are tuned. The batch axis may be left out, and an empty batch gives an empty
    result.

    - `stride`, `dilation`: an integer, or one for each axis.
    - `padding`: an integer, a name, or for each axis an integer, a name or a (before, after) pair. The names are
      "valid", "full", "causal", "same" and "same_lower".
    - `padding_mode`: "zeros", "reflect", "replicate", "circular" or "symmetric". As in PyTorch, "reflect" pads by less
      than the axis's size, and "circular" by at most that size.
    - `bias`: a scalar, or one value for each output channel. `residual`: an array of the result's shape.
    - `activation`: "relu", "relu6", "leaky_relu", ("leaky_relu", slope), "elu", "gelu", "silu", "hardswish", "sigmoid"
      or "tanh".
    - `layout`, `weight_layout`: the order of the axes in every array, shape argument and result, such as "NHWC" and
      "HWIO". Per-axis options follow the order in `layout`. O and I are the forward operation's channels, in its
      gradients too.
    - `dtype`: the result's type, by default the promotion of `x` and `weight`. Sums accumulate in the promotion of all
      three, at least float32 for floats. An integer result takes no float operand, bias or residual, and no activation
      but relu and relu6.
    - `algorithm`: "auto", "exact" for direct summation, or a name from `algorithms()`.
    - `out`: an array of the result's shape and type, which is overwritten and returned. The bytes between its elements
      are never touched. It may be `residual`; any other overlap with an operand costs a temporary result.

    Only a foreign byte order, or strides that split an element, cost a copy of an operand. A new result is contiguous,
    unless `x` is channels-last in memory and not also contiguous; then so is the result. Without `jax_enable_x64`, JAX
    narrows a 64-bit result: floats are rounded, and integers that would wrap raise `DTypeError`.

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

    `output_padding` is below `max(stride, dilation)`, and the default `weight_layout` is "IO...". The paddings "same",
    "same_lower" and "causal" give `n * stride` outputs and take no `output_padding`. Where the window is shorter than
    the stride, their missing outputs come last and hold the bias.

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
    """The gradient of `conv` with respect to its `x`, of shape `input_shape`.

    It takes that call's options, without `activation` and `residual`. The result is channels-last in memory if
    `grad_output` is. "replicate" and "symmetric" pad by at most 2^16 or the axis's size, whichever is larger.
    """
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
    """The gradient of `conv` with respect to its `weight`, of shape `weight_shape`.

    It takes that call's options, without `activation` and `residual`. An empty batch gives zeros.
    """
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
