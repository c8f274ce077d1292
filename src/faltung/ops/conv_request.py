"""From the arguments of the six convolution functions to one of the three problems."""

from dataclasses import replace
from typing import Any

from faltung.core import dtypes
from faltung.core.chain import Chain, Fused, Ref
from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.geometry import Axis, check_padding_mode, forward_axis, transposed_axis
from faltung.core.precision import Accuracy, Operands, Precision
from faltung.core.problem import ConvProblem, Pass
from faltung.core.quantization import SUBTRACT_ZERO_POINT
from faltung.core.spec import Activation, ConvSpec, QuantizedSpec
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc
from faltung.ops import arguments
from faltung.ops import layout as layouts
from faltung.ops.calls import Request
from faltung.ops.layout import check_out


def _rank(weight_shape: tuple[int, ...]) -> int:
    if not 1 <= len(weight_shape) - 2 <= arguments.MAX_RANK:
        raise ShapeError(f"weight has shape {weight_shape} but needs two channel axes and 1 to 6 spatial axes")
    return len(weight_shape) - 2


class Geometry:
    """The layouts, axes and output shape of a convolution or a transposed one, from its operands' shapes."""

    def __init__(
        self, x_shape: tuple[Index, ...], weight_shape: tuple[int, ...], transposed: bool, spec: ConvSpec
    ) -> None:
        rank = _rank(weight_shape)
        self.transposed, self.spec, self.groups = transposed, spec, spec.groups
        self.data = layouts.data_layout(spec.layout, rank, x_shape, "x")
        self.weights = layouts.weight_layout(spec.weight_layout, self.data, transposed)
        batch, channels, *sizes = self.data.canonical(TensorDesc.dense(x_shape, dtypes.BOOL)).shape
        leading, per_group, *kernel = self.weights.canonical(TensorDesc.dense(weight_shape, dtypes.BOOL)).shape
        if 0 in (*weight_shape, channels, *sizes):
            raise ShapeError(f"x has shape {x_shape} and weight {weight_shape}, but only the batch may be empty")
        self._check_channels(x_shape, channels, leading, per_group)
        strides, dilations, paddings = (
            arguments.per_axis(getattr(spec, name), name, rank) for name in ("stride", "dilation", "padding")
        )
        options = range(rank), sizes, kernel, strides, dilations, paddings
        if transposed:
            axes = tuple(
                map(transposed_axis, *options, arguments.per_axis(spec.output_padding, "output_padding", rank))
            )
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

    def like_output(self, operand: TensorDesc, name: str) -> TensorDesc:
        """Check that `operand` has the output's shape, and return it in canonical order."""
        expected = self.data.shape(self.output_shape)
        if operand.shape != expected:
            raise ShapeError(f"{name} has shape {operand.shape} but the convolution's output has shape {expected}")
        return self.data.canonical(operand)


def _types(first: TensorDesc, second: TensorDesc, spec: ConvSpec) -> tuple[DType, Precision]:
    """Return the type of the result, and the precision of its sums."""
    result = dtypes.promote(first.dtype, second.dtype) if spec.dtype is None else spec.dtype
    if result == dtypes.BOOL:
        raise DTypeError("the result would have type bool; name a numeric one with dtype=")
    _check_fits(result, "an operand", first)
    _check_fits(result, "an operand", second)
    operands = Operands.BFLOAT16 if spec.bfloat16 else Operands.TF32 if spec.tf32 else Operands.STRICT
    accuracy = Accuracy.COMPONENTWISE if spec.per_element else Accuracy.NORMWISE
    return result, Precision(dtypes.accumulator_type(first.dtype, second.dtype, result), operands, accuracy)


def _check_fits(result: DType, name: str, operand: TensorDesc | None) -> None:
    if operand is not None and dtypes.is_float(operand.dtype) and not dtypes.is_float(result):
        raise DTypeError(f"the result has type {result} but {name} has type {operand.dtype}; pass a float dtype=")


def _bias(bias: TensorDesc | None, channels: int) -> TensorDesc | None:
    if bias is None or bias.shape == (channels,):
        return bias
    if bias.shape:
        raise ShapeError(f"bias has shape {bias.shape} but must be a scalar or have shape ({channels},)")
    return TensorDesc((channels,), (0,), bias.dtype)


def _epilogue(residual: TensorDesc | None, activation: Activation | None, result: DType) -> Fused:
    if activation and not dtypes.is_float(result) and activation.name not in ("relu", "relu6"):
        raise DTypeError(
            f"a result of type {result} takes only relu and relu6, not {activation.name!r}; pass a float dtype="
        )
    chain = Chain(2).then("add", Ref(1)) if residual else Chain()
    return Fused(activation.after(chain) if activation else chain, (residual,) if residual else ())


def _request(
    geometry: Geometry,
    kind: Pass,
    operands: tuple[TensorDesc, TensorDesc, TensorDesc],
    result: TensorDesc,
    precision: Precision,
    **fields: Any,
) -> Request:
    """Make the problem. `kind` and `operands` (input, weight, output) are the caller's; transposing swaps the ends."""
    (x, w, y), spec = operands, geometry.spec
    if geometry.transposed:
        x, y = y, x
        kind = {Pass.FORWARD: Pass.GRAD_INPUT, Pass.GRAD_INPUT: Pass.FORWARD}.get(kind, kind)
    for index, axis in enumerate(() if spec.any_padding else geometry.axes):
        check_padding_mode(index, axis, spec.padding_mode, bordered=kind is Pass.GRAD_INPUT)
    axes = tuple(replace(axis, dilation=1) if axis.taps == 1 else axis for axis in geometry.axes)
    mode = spec.padding_mode if spec.padding_mode == "zeros" or any(axis.is_padded for axis in axes) else "zeros"
    problem = ConvProblem(
        kind, x, w, y, axes, spec.groups, precision, mode, spec.fill, prepared=spec.prepared, **fields
    )
    return Request(problem, (result,), spec.algorithm if x.shape[0] else "generic")


def forward(
    transposed: bool,
    spec: ConvSpec,
    _shape: None,
    x: TensorDesc,
    weight: TensorDesc,
    bias: TensorDesc | None,
    residual: TensorDesc | None,
    out: TensorDesc | None,
) -> Request:
    geometry = Geometry(x.shape, weight.shape, transposed, spec)
    data, (dtype, precision) = geometry.data, _types(x, weight, spec)
    _check_fits(dtype, "bias", bias)
    _check_fits(dtype, "residual", residual)
    y = check_out(out, data.new(geometry.output_shape, dtype, not out and data.keeps_channels_last(x)))
    operands = data.canonical(x), geometry.weights.canonical(weight), data.canonical(y)
    bias = _bias(bias, geometry.output_shape[1])
    epilogue = _epilogue(residual and geometry.like_output(residual, "residual"), spec.activation, dtype)
    return _request(geometry, Pass.FORWARD, operands, y, precision, bias=bias, epilogue=epilogue)


def quantized(
    spec: QuantizedSpec,
    _shape: None,
    x: TensorDesc,
    weight: TensorDesc,
    bias: TensorDesc | None,
    multipliers: TensorDesc,
    zero_point: TensorDesc,
    out: TensorDesc | None,
) -> Request:
    geometry = Geometry(x.shape, weight.shape, False, spec.conv)
    data, shape = geometry.data, geometry.output_shape
    assert spec.conv.dtype is not None
    y = check_out(out, data.new(shape, spec.conv.dtype, not out and data.keeps_channels_last(x)))
    operands = data.canonical(x), geometry.weights.canonical(weight), data.canonical(y)
    nowhere = (0,) * len(shape)
    per_channel = TensorDesc(shape, (0, int(multipliers.strides[0]), *nowhere[2:]), multipliers.dtype)
    fields = {
        "bias": _bias(bias, shape[1]),
        "epilogue": Fused(spec.epilogue, (per_channel,)),
        "prologue": Fused(SUBTRACT_ZERO_POINT, (TensorDesc(operands[0].shape, nowhere, zero_point.dtype),)),
    }
    return _request(geometry, Pass.FORWARD, operands, y, Precision.quantized(spec.sum_bits), **fields)


def grad_input(
    transposed: bool,
    spec: ConvSpec,
    shape: tuple[Index, ...],
    grad_output: TensorDesc,
    weight: TensorDesc,
    _bias: None,
    _residual: None,
    out: TensorDesc | None,
) -> Request:
    geometry = Geometry(shape, weight.shape, transposed, spec)
    data, y = geometry.data, geometry.like_output(grad_output, "grad_output")
    dtype, precision = _types(grad_output, weight, spec)
    canonical_shape = data.canonical(TensorDesc.dense(shape, dtype)).shape
    x = check_out(out, data.new(canonical_shape, dtype, data.keeps_channels_last(grad_output)))
    operands = data.canonical(x), geometry.weights.canonical(weight), y
    return _request(geometry, Pass.GRAD_INPUT, operands, x, precision)


def grad_weight(
    transposed: bool,
    spec: ConvSpec,
    shape: tuple[Index, ...],
    first: TensorDesc,
    second: TensorDesc,
    _bias: None,
    _residual: None,
    out: TensorDesc | None,
) -> Request:
    (grad_output, x), shape = (second, first) if transposed else (first, second), tuple(map(int, shape))
    geometry = Geometry(x.shape, shape, transposed, spec)
    weights, y = geometry.weights, geometry.like_output(grad_output, "grad_output")
    dtype, precision = _types(grad_output, x, spec)
    canonical_shape = weights.canonical(TensorDesc.dense(shape, dtype)).shape
    w = check_out(out and out.fixed(), weights.new(canonical_shape, dtype, geometry.data.keeps_channels_last(x)))
    operands = geometry.data.canonical(x), weights.canonical(w), y
    return _request(geometry, Pass.GRAD_WEIGHT, operands, w, precision)


def check_layer(transposed: bool, weight: TensorDesc, bias: TensorDesc | None, spec: ConvSpec) -> None:
    """Raise the errors that every input would meet, by describing an empty batch that the layer fits."""
    rank = _rank(weight.shape)
    data = layouts.data_layout(spec.layout, rank, (0,) * (rank + 1), "x")
    leading, per_group, *_ = layouts.weight_layout(spec.weight_layout, data, transposed).canonical(weight).shape
    x = TensorDesc.dense(
        (0, leading if transposed else per_group * spec.groups, *[arguments.MAX_INTEGER] * rank), dtypes.BOOL
    )
    spec = spec._replace(layout="NC" + data.spatial_letters, dtype=dtypes.FLOAT64 if spec.dtype is None else spec.dtype)
    forward(transposed, spec, None, x, weight, bias, None, None)
