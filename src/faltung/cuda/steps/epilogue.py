"""What happens to a finished sum on its way to the result. NaN passes through every activation."""

from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.spec import Activation
from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.tiling import CudaTile
from faltung.cuda.steps.views import DeviceView, element, read, write


class CudaEpilogue(NamedTuple):
    bias_stride: int
    residual: DeviceView
    result: DeviceView
    accumulator: Fixed[DType]
    activation: Fixed[str]
    slope: Fixed[float]


class Output(NamedTuple):
    """A result, and all that is fused into it."""

    result: DeviceBuffer
    accumulator: DType
    bias: DeviceBuffer | None = None
    residual: DeviceBuffer | None = None
    activation: Activation | None = None

    @property
    def buffers(self) -> tuple[DeviceBuffer | None, ...]:
        return self.bias, self.residual, self.result

    def epilogue(self, lanes: int = 1) -> CudaEpilogue:
        activation = self.activation or Activation("none")
        stride = self.bias.operand.strides[0] if self.bias else 0
        views = DeviceView.of(self.residual or self.result, lanes), DeviceView.of(self.result, lanes)
        return CudaEpilogue(stride, *views, self.accumulator, activation.name, float(activation.slope))

    def items(self, first: int, count: int) -> "Output":
        residual = self.residual and self.residual.items(first, count)
        return self._replace(result=self.result.items(first, count), residual=residual)


@jit
def _expm1(x: tl.tensor) -> tl.tensor:
    """Near zero, where `exp(x) - 1` cancels, by Taylor's series."""
    series = tl.full(x.shape, 1, x.dtype)
    for order in tl.static_range(13 if x.dtype == tl.float64 else 7, 1, -1):
        series = 1 + series * x * (1 / order)
    return tl.where(tl.abs(x) < 0.25, x * series, tl.exp(x) - 1)


@jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1) / (decay + 1)


@jit
def _relu6(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, tl.where(x > 6, 6, x))


@jit
def activate(x: tl.tensor, name: tl.constexpr, slope: tl.constexpr) -> tl.tensor:
    if name == "relu":
        x = tl.where(x < 0, 0, x)
    elif name == "relu6":
        x = _relu6(x)
    elif name == "leaky_relu":
        x = tl.where(x < 0, x * slope, x)
    elif name == "hardswish":
        x = x * (_relu6(x + 3) * (1 / 6))
    elif name == "elu":
        x = tl.where(x < 0, _expm1(x), x)
    elif name == "sigmoid":
        x = _sigmoid(x)
    elif name == "silu":
        x = x * _sigmoid(x)
    elif name == "tanh":
        decay = _expm1(-2 * tl.abs(x))
        x = tl.where(x < 0, decay, -decay) / (decay + 2)
    elif name == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    return x


@jit
def finish(
    total: tl.tensor,
    tile: CudaTile,
    channel: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    epilogue: CudaEpilogue,
) -> None:
    """Store `activation(total + bias + residual)`. A program reads just the residuals that it then overwrites."""
    if bias is not None:
        total += read(bias + channel.to(tl.int64) * epilogue.bias_stride, tile.live_channels).to(total.dtype)
    if residual is not None:
        addend = read(element(residual, epilogue.residual, tile.item, channel, tile.positions), tile.live)
        total += addend.to(total.dtype)
    total = activate(total.to(epilogue.accumulator), epilogue.activation, epilogue.slope)
    write(element(result, epilogue.result, tile.item, channel, tile.positions), total, tile.live)
