"""What happens to a finished sum on its way to the result. NaN passes through every activation."""

from numbers import Real
from typing import NamedTuple

import triton.language as tl

from faltung.core.chain import ACTIVATIONS, Chain, Ref, Step
from faltung.core.dtypes import DType, is_float
from faltung.core.functions import FUNCTIONS
from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.tiling import CudaTile
from faltung.cuda.steps.views import DeviceView, element, read, write

_BINARY = ("add", "subtract", "multiply")
_OF_INTEGERS = ("identity", *_BINARY, "relu", "relu6")


class PostOp(NamedTuple):
    """One step of an epilogue: a function of the value so far, and of a constant or the epilogue's operand."""

    function: Fixed[str] = "identity"
    constant: Fixed[float] = 0.0
    reads_operand: Fixed[bool] = False


class PostOps(NamedTuple):
    steps: tuple[PostOp, ...]
    length: Fixed[int]
    """Triton 3.6 cannot take the `len` of a tuple that holds strings."""

    @staticmethod
    def of(chain: Chain, dtype: DType) -> "PostOps":
        """Translate a chain that `why_not_emitted` accepts."""
        assert why_not_emitted(chain, dtype) is None
        steps = tuple(map(_post_op, chain.steps)) or (PostOp(),)
        return PostOps(steps, len(steps))


def _post_op(step: Step) -> PostOp:
    other = _second_argument(step)
    return PostOp(step.function, float(other)) if isinstance(other, Real) else PostOp(step.function, reads_operand=True)


def _second_argument(step: Step) -> object:
    return (*step.arguments, *FUNCTIONS[step.function].defaults, 0.0)[1]


def why_not_emitted(chain: Chain, dtype: DType) -> str | None:
    """Say why the kernels cannot apply a chain to sums of `dtype`, if they cannot."""
    if chain.inputs > 2:
        return f"its epilogue has {chain.inputs - 1} operands, and the GPU's kernels read one"
    value = Ref(0)
    for number, step in enumerate(chain.steps, chain.inputs):
        other = _second_argument(step)
        if step.function not in (("identity", *_BINARY, *ACTIVATIONS) if is_float(dtype) else _OF_INTEGERS):
            return f"the GPU's epilogue has no {step.function} of {dtype}"
        if step.compute_type(dtype) != dtype:
            return f"its epilogue computes in {step.dtype}, and the GPU's only in {dtype}"
        if step.arguments[0] != value or (isinstance(other, Ref) and not 0 < other.number < chain.inputs):
            return f"its epilogue's {step.function} reads an earlier value, which the GPU's kernels do not keep"
        if step.function in _BINARY and not isinstance(other, Ref) and not is_float(dtype):
            return "the GPU's epilogue takes no integer constants"
        value = Ref(number)
    return None


class CudaEpilogue(NamedTuple):
    bias_stride: int
    residual: DeviceView
    result: DeviceView
    post_ops: PostOps
    accumulator: Fixed[DType]


class Output(NamedTuple):
    """A result, and all that is fused into it."""

    result: DeviceBuffer
    accumulator: DType
    bias: DeviceBuffer | None = None
    residual: DeviceBuffer | None = None
    """The second input of `chain`."""
    chain: Chain = Chain()

    @property
    def buffers(self) -> tuple[DeviceBuffer | None, ...]:
        return self.bias, self.residual, self.result

    def epilogue(self, lanes: int = 1) -> CudaEpilogue:
        stride = self.bias.operand.strides[0] if self.bias else 0
        views = DeviceView.of(self.residual or self.result, lanes), DeviceView.of(self.result, lanes)
        return CudaEpilogue(stride, *views, PostOps.of(self.chain, self.accumulator), self.accumulator)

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
def _apply(x: tl.tensor, name: tl.constexpr, other: tl.tensor) -> tl.tensor:
    if name == "add":
        x = x + other
    elif name == "subtract":
        x = x - other
    elif name == "multiply":
        x = x * other
    elif name == "relu":
        x = tl.where(x < 0, 0, x)
    elif name == "relu6":
        x = _relu6(x)
    elif name == "leaky_relu":
        x = tl.where(x < 0, x * other, x)
    elif name == "hardswish":
        x = x * (_relu6(x + 3) * (1 / 6))
    elif name == "elu":
        x = tl.where(x < 0, _expm1(x) * other, x)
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
def apply_post_ops(x: tl.tensor, operand: tl.tensor, post_ops: PostOps) -> tl.tensor:
    for number in tl.static_range(post_ops.length):
        if post_ops.steps[number].reads_operand:
            x = _apply(x, post_ops.steps[number].function, operand)
        else:
            x = _apply(x, post_ops.steps[number].function, post_ops.steps[number].constant)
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
    """Add the bias, apply the post-ops and store. A program reads just the residuals that it then overwrites."""
    if bias is not None:
        total += read(bias + channel.to(tl.int64) * epilogue.bias_stride, tile.live_channels).to(total.dtype)
    total = total.to(epilogue.accumulator)
    operand = total
    if residual is not None:
        pointers = element(residual, epilogue.residual, tile.item, channel, tile.positions)
        operand = read(pointers, tile.live).to(epilogue.accumulator)
    total = apply_post_ops(total, operand, epilogue.post_ops)
    write(element(result, epilogue.result, tile.item, channel, tile.positions), total, tile.live)
