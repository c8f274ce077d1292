"""From the arguments of the six convolution functions to one of the three problems."""

from dataclasses import replace
from typing import Any

from faltung.core import dtypes
from faltung.core.algorithm import ALGORITHM_NAMES
from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.geometry import PADDING_MODES, Axis, check_padding_mode, forward_axis, transposed_axis
from faltung.core.operand import Operand
from faltung.core.problem import Activation, ConvProblem, Pass
from faltung.ops import arguments
from faltung.ops import layout as layouts
from faltung.ops.dispatch import Request, check_out


def _rank(weight_shape: tuple[int, ...]) -> int:
    if not 1 <= len(weight_shape) - 2 <= arguments.MAX_RANK:
        raise ShapeError(f"weight has shape {weight_shape} but needs two channel axes and 1 to 6 spatial axes")
    return len(weight_shape) - 2


class Geometry:
    """The layouts, axes and output shape of a convolution or a transposed one, from its operands' shapes."""

    def __init__(
        self,
        x_shape: tuple[int, ...],
        weight_shape: tuple[int, ...],
        transposed: bool,
        *,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        dilation: Any = 1,
        groups: Any = 1,
        layout: str | None = None,
        weight_layout: str | None = None,
    ) -> None:
        rank = _rank(weight_shape)
        self.transposed = transposed
        self.groups = arguments.integer(groups, "groups", 1)
        self.data = layouts.data_layout(layout, rank, x_shape, "x")
        self.weights = layouts.weight_layout(weight_layout, self.data, transposed)
        batch, channels, *sizes = self.data.canonical(Operand.dense(x_shape, dtypes.BOOL)).shape
        leading, per_group, *kernel = self.weights.canonical(Operand.dense(weight_shape, dtypes.BOOL)).shape
        if 0 in (*weight_shape, channels, *sizes):
            raise ShapeError(f"x has shape {x_shape} and weight {weight_shape}, but only the batch may be empty")
        self._check_channels(x_shape, channels, leading, per_group)
        options = (
            range(rank),
            sizes,
            kernel,
            arguments.per_axis(stride, "stride", rank),
            arguments.per_axis(dilation, "dilation", rank),
            arguments.parse_padding(padding, rank),
        )
        if transposed:
            axes = tuple(map(transposed_axis, *options, arguments.per_axis(output_padding, "output_padding", rank, 0)))
            self.output_shape = (batch, per_group * self.groups, *(axis.size for axis in axes))
        else:
            axes = tuple(map(forward_axis, *options))
            self.output_shape = (batch, leading, *(axis.count for axis in axes))
        self.axes: tuple[Axis, ...] = axes

    def _check_channels(self, x_shape: tuple[int, ...], channels: int, leading: int, per_group: int) -> None:
        if leading % self.groups:
            side = "input" if self.transposed else "output"
            raise ShapeError(f"weight has {leading} {side} channels, which groups={self.groups} does not divide")
        expected = leading if self.transposed else per_group * self.groups
        if channels != expected:
            last = self.data.letters.replace("C", "") + "C"
            hint = f'\nIf x is channels-last, pass layout="{last}".' if x_shape[-1] == expected else ""
            raise ShapeError(
                f"x has {channels} channels (shape {x_shape}, layout {self.data.letters}) but weight expects "
                f"{expected} ({expected // self.groups} per group, groups={self.groups}).{hint}"
            )

    def like_output(self, operand: Operand, name: str) -> Operand:
        """Check that `operand` has the output's shape, and return it in canonical order."""
        expected = self.data.shape(self.output_shape)
        if operand.shape != expected:
            raise ShapeError(f"{name} has shape {operand.shape} but the convolution's output has shape {expected}")
        return self.data.canonical(operand)


def _types(first: Operand, second: Operand, dtype: Any) -> tuple[DType, DType]:
    """The types of the result and of the sums."""
    result = dtypes.promote(first.dtype, second.dtype) if dtype is None else dtypes.parse_dtype(dtype, "dtype")
    if result == dtypes.BOOL:
        raise DTypeError("the result would have type bool; name a numeric one with dtype=")
    _check_fits(result, "an operand", first)
    _check_fits(result, "an operand", second)
    return result, dtypes.accumulator_type(first.dtype, second.dtype, result)


def _check_fits(result: DType, name: str, operand: Operand | None) -> None:
    if operand is not None and dtypes.is_float(operand.dtype) and not dtypes.is_float(result):
        raise DTypeError(f"the result has type {result} but {name} has type {operand.dtype}; pass a float dtype=")


def _bias(bias: Operand | None, channels: int) -> Operand | None:
    if bias is None or bias.shape == (channels,):
        return bias
    if bias.shape:
        raise ShapeError(f"bias has shape {bias.shape} but must be a scalar or have shape ({channels},)")
    return Operand((channels,), (0,), bias.dtype)


def _activation(given: Any, result: DType) -> Activation | None:
    activation = arguments.parse_activation(given)
    if activation and not dtypes.is_float(result) and activation.name not in ("relu", "relu6"):
        raise DTypeError(f"a result of type {result} takes only relu and relu6, not {given!r}; pass a float dtype=")
    return activation


def _request(
    geometry: Geometry,
    kind: Pass,
    operands: tuple[Operand, Operand, Operand],
    result: Operand,
    *,
    algorithm: Any = "auto",
    padding_mode: Any = "zeros",
    any_padding: bool = False,
    **fields: Any,
) -> Request:
    """`kind` and `operands` (input, weight, output) are as the caller sees them; a transposed layer swaps the ends."""
    x, w, y = operands
    if geometry.transposed:
        x, y = y, x
        kind = {Pass.FORWARD: Pass.GRAD_INPUT, Pass.GRAD_INPUT: Pass.FORWARD}.get(kind, kind)
    mode = arguments.one_of(padding_mode, "padding_mode", PADDING_MODES)
    for index, axis in enumerate(() if any_padding else geometry.axes):
        check_padding_mode(index, axis, mode, bordered=kind is Pass.GRAD_INPUT)
    axes = tuple(replace(axis, dilation=1) if axis.taps == 1 else axis for axis in geometry.axes)
    mode = mode if any(axis.is_padded for axis in axes) else "zeros"
    problem = ConvProblem(kind, x, w, y, axes, geometry.groups, padding_mode=mode, **fields)
    algorithm = arguments.one_of(algorithm, "algorithm", ("auto", "exact", *ALGORITHM_NAMES))
    return Request(problem, (result,), algorithm if x.shape[0] else "generic")


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options that make the geometry, and the rest."""
    names = ("stride", "padding", "output_padding", "dilation", "groups", "layout", "weight_layout")
    geometric = {name: value for name, value in options.items() if name in names}
    return geometric, {name: value for name, value in options.items() if name not in names}


def forward(
    transposed: bool,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    residual: Operand | None,
    out: Operand | None,
    *,
    activation: Any = None,
    dtype: Any = None,
    **options: Any,
) -> Request:
    """Its private options are `prepared`, `fill`, `per_element`, and `any_padding`, which lifts the modes' limits."""
    geometric, rest = _split(options)
    geometry = Geometry(x.shape, weight.shape, transposed, **geometric)
    data = geometry.data
    dtype, accumulator = _types(x, weight, dtype)
    _check_fits(dtype, "bias", bias)
    _check_fits(dtype, "residual", residual)
    y = check_out(out, data.new(geometry.output_shape, dtype, data.keeps_channels_last(x)))
    return _request(
        geometry,
        Pass.FORWARD,
        (data.canonical(x), geometry.weights.canonical(weight), data.canonical(y)),
        y,
        accumulator=accumulator,
        bias=_bias(bias, geometry.output_shape[1]),
        residual=residual and geometry.like_output(residual, "residual"),
        activation=_activation(activation, dtype),
        **rest,
    )


def grad_input(
    transposed: bool,
    grad_output: Operand,
    weight: Operand,
    _bias: None,
    _residual: None,
    out: Operand | None,
    *,
    input_shape: Any,
    dtype: Any = None,
    **options: Any,
) -> Request:
    geometric, rest = _split(options)
    shape = arguments.parse_shape(input_shape, "input_shape")
    geometry = Geometry(shape, weight.shape, transposed, **geometric)
    data, y = geometry.data, geometry.like_output(grad_output, "grad_output")
    dtype, accumulator = _types(grad_output, weight, dtype)
    canonical_shape = data.canonical(Operand.dense(shape, dtype)).shape
    x = check_out(out, data.new(canonical_shape, dtype, data.keeps_channels_last(grad_output)))
    operands = data.canonical(x), geometry.weights.canonical(weight), y
    return _request(geometry, Pass.GRAD_INPUT, operands, x, accumulator=accumulator, **rest)


def grad_weight(
    transposed: bool,
    first: Operand,
    second: Operand,
    _bias: None,
    _residual: None,
    out: Operand | None,
    *,
    weight_shape: Any,
    dtype: Any = None,
    **options: Any,
) -> Request:
    grad_output, x = (second, first) if transposed else (first, second)
    geometric, rest = _split(options)
    shape = arguments.parse_shape(weight_shape, "weight_shape")
    geometry = Geometry(x.shape, shape, transposed, **geometric)
    weights, y = geometry.weights, geometry.like_output(grad_output, "grad_output")
    dtype, accumulator = _types(grad_output, x, dtype)
    canonical_shape = weights.canonical(Operand.dense(shape, dtype)).shape
    w = check_out(out, weights.new(canonical_shape, dtype, geometry.data.keeps_channels_last(x)))
    operands = geometry.data.canonical(x), weights.canonical(w), y
    return _request(geometry, Pass.GRAD_WEIGHT, operands, w, accumulator=accumulator, **rest)


def check_layer(transposed: bool, weight: Operand, bias: Operand | None, options: dict[str, Any]) -> None:
    """Raise the errors that every input would meet, by describing an empty batch that the layer fits."""
    rank = _rank(weight.shape)
    data = layouts.data_layout(options["layout"], rank, (0,) * (rank + 1), "x")
    weights = layouts.weight_layout(options["weight_layout"], data, transposed)
    leading, per_group, *_ = weights.canonical(weight).shape
    channels = leading if transposed else per_group * arguments.integer(options["groups"], "groups", 1)
    x = Operand.dense((0, channels, *[arguments.MAX_INTEGER] * rank), dtypes.BOOL)
    dtype = dtypes.FLOAT64 if options["dtype"] is None else options["dtype"]
    forward(
        transposed, x, weight, bias, None, None, **options | {"layout": "NC" + data.spatial_letters, "dtype": dtype}
    )
