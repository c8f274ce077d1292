"""Quantised convolution, with the meaning of ONNX's QLinearConv."""

import math
from typing import Any

import numpy as np

from faltung.core import arrays
from faltung.core.algorithm import Explanation, PackedWeights
from faltung.core.arrays import Adopted, ArrayLike
from faltung.core.chain import Chain, Ref
from faltung.core.dtypes import BYTES, FLOAT32, INT16, INT32, DType, parse_dtype
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.quantization import (
    CLIPPING,
    MAX_SUM,
    QuantParams,
    largest_sums,
    minus_zero_points,
    requantization_multipliers,
    sum_bits,
)
from faltung.core.spec import ConvSpec, QuantizedSpec
from faltung.ops import conv_request, dispatch
from faltung.ops import layout as layouts
from faltung.ops.arguments import ActivationArgument, PaddingArgument, PerAxis, frozen
from faltung.ops.calls import Operation
from faltung.ops.conv import layer_spec
from faltung.ops.front_ends import is_lazy
from faltung.ops.specs import conv_spec
from faltung.ops.stored import Stored

CONV_QUANTIZED = Operation(
    "conv_quantized", ("x", "weight", "bias", "multipliers", "zero_point"), conv_request.quantized
)


def _on_host(value: Any, name: str) -> np.ndarray:
    array = arrays.adopt(value, name)
    return arrays.as_numpy(array.cpu() if arrays.is_tensor(array) else array)


def _numbers(value: Any, name: str, channels: int) -> np.ndarray:
    numbers = _on_host(value, name)
    if numbers.shape not in ((), (1,), (channels,)):
        wanted = "a scalar" + f" or have shape ({channels},), one for each output channel" * (channels > 1)
        raise ShapeError(f"{name} has shape {numbers.shape} but must be {wanted}")
    return numbers.reshape(-1)


def _scales(value: Any, name: str, channels: int = 1) -> np.ndarray:
    with np.errstate(over="ignore"):
        scales = _numbers(value, name, channels).astype(FLOAT32)
    if not (is_good := (scales > 0) & (scales < math.inf)).all():
        raise ShapeError(f"{name} holds {scales[~is_good][0]} but must be positive and finite in float32")
    return scales


def _integers(value: Any, name: str, dtype: DType, channels: int = 1) -> np.ndarray:
    numbers, limits = _numbers(value, name, channels), np.iinfo(dtype)
    if numbers.dtype.kind not in "iu":
        raise DTypeError(f"{name} has type {numbers.dtype} but must be of integers, such as {dtype}")
    for number in int(numbers.min()), int(numbers.max()):
        if not limits.min <= number <= limits.max:
            raise ShapeError(f"{name} holds {number}, but {dtype} runs from {limits.min} to {limits.max}")
    return numbers.astype(dtype)


def _byte_type(dtype: Any, name: str) -> DType:
    if (parsed := parse_dtype(dtype, name)) not in BYTES:
        raise DTypeError(f"{name} has type {parsed} but must be int8 or uint8")
    return parsed


class _Quantized:
    """The weights and scales of a layer, checked, and as a back end takes them."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike,
        spec: ConvSpec,
        x_scale: Any,
        x_zero_point: Any,
        weight_scale: Any,
        weight_zero_point: Any,
        out_scale: Any,
        out_zero_point: Any,
    ) -> None:
        weight = arrays.adopt(weight, "weight")
        self._spec, host = spec, _on_host(weight, "weight")
        dtype = _byte_type(host.dtype, "weight")
        conv_request.check_layer(False, arrays.describe(host, "weight"), None, spec._replace(activation=None))
        self._output_axis: Any = layouts.lone_weight_layout(spec, host.ndim - 2, False).order[0]
        along = [-1 if axis == self._output_axis else 1 for axis in range(host.ndim)]
        channels = host.shape[along.index(-1)]
        weight_zero_points = _integers(weight_zero_point, "weight_zero_point", dtype, channels)
        self._filters = minus_zero_points(host, weight_zero_points.reshape(along))
        self._bias = _integers(0 if bias is None else bias, "bias", INT32, channels)
        named = (x_zero_point, "x_zero_point"), (out_zero_point, "out_zero_point")
        self._zero_points = [int(_integers(value, name, INT16)[0]) for value, name in named]
        self._out_scale = _scales(out_scale, "out_scale")[0]
        with np.errstate(over="ignore"):
            multipliers = _scales(x_scale, "x_scale") * _scales(weight_scale, "weight_scale", channels)
            if not spec.activation or spec.activation.name in CLIPPING:
                multipliers = requantization_multipliers(multipliers, self._out_scale)
        if not np.isfinite(multipliers).all():
            raise ShapeError("x_scale * weight_scale / out_scale is too large for float32")
        spread = [np.broadcast_to(each, channels).copy() for each in (self._bias, multipliers)]
        given = [self._filters, *spread, np.array(self._zero_points[:1], INT16)]
        self.operands = [weight if each is host else self._beside(weight, each) for each in given]
        self._specs: dict[DType, QuantizedSpec] = {}

    @staticmethod
    def _beside(weight: Adopted, array: np.ndarray) -> Adopted:
        return arrays.as_tensor(array).to(weight.device) if arrays.device_of(weight) != "cpu" else array

    def spec_for(self, x: ArrayLike) -> QuantizedSpec:
        if x.dtype not in self._specs:
            self._specs[x.dtype] = self._make_spec(_byte_type(x.dtype, "x"))
        return self._specs[x.dtype]

    def _make_spec(self, x_type: DType) -> QuantizedSpec:
        dtype = x_type if self._spec.dtype is None else _byte_type(self._spec.dtype, "dtype")
        _integers(self._zero_points[0], "x_zero_point", x_type)
        _integers(self._zero_points[1], "out_zero_point", dtype)
        chain, activation = Chain(2).then("multiply", Ref(1)), self._spec.activation
        qparams = QuantParams.whole(dtype, float(self._out_scale), self._zero_points[1])
        if activation and activation.name not in CLIPPING:
            chain = activation.after(chain)
        else:
            qparams = (qparams.clipped(*CLIPPING[activation.name]) if activation else qparams)._replace(scale=1.0)
        epilogue = Chain(2, (*chain.steps, qparams.step(chain.result)))
        return QuantizedSpec(self._spec._replace(dtype=dtype), epilogue, self._sum_bits(x_type))

    def _sum_bits(self, x_type: DType) -> int:
        """Bound the sums, and refuse any beyond int32. A one-shot call reads its weights only if in doubt."""
        channels, bias = self._filters.shape[self._output_axis], abs(self._bias.astype(np.int64))
        largest = 255 * 255 * (self._filters.size // channels)
        if self._spec.prepared or largest + bias.max() > MAX_SUM:
            rows = np.moveaxis(self._filters, self._output_axis, 0).reshape(channels, -1)
            sums = largest_sums(rows, x_type, self._zero_points[0])
            if (totals := sums + bias).max() > MAX_SUM:
                raise ShapeError(
                    f"with its bias, a sum of output channel {totals.argmax()} could reach {totals.max()}, which int32 "
                    "does not hold; use a coarser weight_scale"
                )
            largest = sums.max()
        return sum_bits(largest)

    def __call__(self, x: Any, out: ArrayLike, packed: PackedWeights | None) -> ArrayLike:
        if is_lazy(x):
            raise UnsupportedError("a quantised convolution takes no Dask array; pass x.compute()")
        spec = self.spec_for(x if type(x) is np.ndarray else arrays.adopt(x, "x"))
        return dispatch.invoke(CONV_QUANTIZED, (x, *self.operands), out, spec, None, packed)


def conv_quantized(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    *,
    x_scale: Any,
    x_zero_point: Any,
    weight_scale: Any,
    weight_zero_point: Any = 0,
    out_scale: Any,
    out_zero_point: Any,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    activation: ActivationArgument = None,
    layout: str | None = None,
    weight_layout: str | None = None,
    dtype: Any = None,
    algorithm: str = "auto",
    tf32: bool = False,
    out: ArrayLike = None,
) -> ArrayLike:
    """`conv` of int8 or uint8 arrays, in which a byte stands for `(byte - zero_point) * scale`.

    The sums, with an int32 `bias`, are exact. They are scaled in float32, rounded half to even and clipped, so every
    processor gives the same bits. The weight's scale and zero point are scalars, or one for each output channel.

    This is ONNX's QLinearConv. The result has the type of `x`, unless `dtype` names the other. Padding holds
    `x_zero_point`. A scale that is not positive and finite, a zero point outside its type, and weights whose sum could
    pass 32 bits raise `ShapeError`. For the bare sums, call `conv` with `dtype=np.int32`.

    >>> x, weight = np.array([[10, 14, 30]], np.uint8), np.array([[[2, -1]]], np.int8)
    >>> conv_quantized(x, weight, x_scale=0.5, x_zero_point=10, weight_scale=1, out_scale=1, out_zero_point=100)
    array([[98, 94]], dtype=uint8)
    """
    spec = conv_spec(
        stride, padding, 0, dilation, groups, padding_mode, activation, layout, weight_layout, dtype, algorithm, tf32
    )
    scales = x_scale, x_zero_point, weight_scale, weight_zero_point, out_scale, out_zero_point
    return _Quantized(weight, bias, spec, *scales)(x, out, None)


class QuantizedConv(Stored, kind="QuantizedConv"):
    """`conv_quantized` with a snapshot of all but `x`. It takes any batch size and length, from any thread."""

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike = None,
        *,
        x_scale: Any,
        x_zero_point: Any,
        weight_scale: Any,
        weight_zero_point: Any = 0,
        out_scale: Any,
        out_zero_point: Any,
        **options: Any,
    ) -> None:
        given = {
            "bias": bias,
            "x_scale": x_scale,
            "x_zero_point": x_zero_point,
            "weight_scale": weight_scale,
            "weight_zero_point": weight_zero_point,
            "out_scale": out_scale,
            "out_zero_point": out_zero_point,
        }
        numbers: Any = {name: value if value is None else _on_host(value, name).copy() for name, value in given.items()}
        numbers["weight"] = arrays.copy_of(arrays.adopt(weight, "weight"))
        self._numbers, self._options = numbers, {name: frozen(value) for name, value in options.items()}
        self._layer = _Quantized(spec=layer_spec(False, self._options)._replace(prepared=True), **numbers)
        self._packed = PackedWeights(2 * numbers["weight"].nbytes)

    def __call__(self, x: ArrayLike, *, out: ArrayLike = None) -> ArrayLike:
        return self._layer(x, out, self._packed)

    def explain(self, x: ArrayLike) -> Explanation:
        """Say which algorithm takes `x`, at what cost in memory, and why the others do not."""
        spec = self._layer.spec_for(arrays.adopt(x, "x"))
        return dispatch.prepare(CONV_QUANTIZED, (x, *self._layer.operands), spec).explanation

    def __getstate__(self) -> dict[str, Any]:
        return self._numbers | self._options

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedConv.__init__(self, **state)

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"QuantizedConv(weight of shape {tuple(self._numbers['weight'].shape)}{options})"
