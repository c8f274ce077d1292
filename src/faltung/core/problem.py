"""A convolution problem: validated, hashable, and free of data."""

import enum
import math
from dataclasses import dataclass, replace

from faltung.core.buckets import bucket_of, follows_inputs
from faltung.core.cache import cached_property
from faltung.core.chain import Fused
from faltung.core.geometry import Axis
from faltung.core.precision import Precision
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc

_NOTHING = Fused()
# The length of a clip seldom changes, and a tile that suits a longer one could waste half of its work.
_FEW_FRAMES = 16


class Pass(enum.Enum):
    """Which of x, w and y = conv(x, w) is computed from the other two, as oneDNN's `prop_kind`.

    | pass        | first | second | result | also serves                |
    |-------------|-------|--------|--------|----------------------------|
    | FORWARD     | x     | w      | y      | conv_transpose_grad_input  |
    | GRAD_INPUT  | y     | w      | x      | conv_transpose             |
    | GRAD_WEIGHT | y     | x      | w      | conv_transpose_grad_weight |
    """

    FORWARD = "forward"
    GRAD_INPUT = "grad_input"
    GRAD_WEIGHT = "grad_weight"


@dataclass(frozen=True)
class ConvProblem:
    """One pass of a convolution on arrays of given shapes, strides and types, like a primitive descriptor of oneDNN.

    Whatever the caller's layout, `x` is (N, C, *sizes), `w` is (O, C / groups, *taps) and `y` is (N, O, *counts).
    """

    kind: Pass
    x: TensorDesc
    w: TensorDesc
    y: TensorDesc
    axes: tuple[Axis, ...]
    groups: int
    precision: Precision
    """With quantised operands, the prologue is `SUBTRACT_ZERO_POINT`."""
    padding_mode: str = "zeros"
    fill: float = 0
    """What the mode "zeros" pads with. Only the forward pass has another value than 0."""
    bias: TensorDesc | None = None
    """One value for each channel of the result; a scalar has stride 0."""
    epilogue: Fused = _NOTHING
    """The post-ops: what is done to the sum and the bias on their way to the result."""
    prologue: Fused = _NOTHING
    """What is done to the samples of `first`, or of x for a weight gradient, but not to their padding. Its operands
    vary only by item and channel."""
    in_place: bool = False
    """Whether the epilogue's first operand and the result are the same memory."""
    prepared: bool = False
    """Whether the weights are constants, so that packing them costs nothing."""

    @property
    def first(self) -> TensorDesc:
        return self.x if self.kind is Pass.FORWARD else self.y

    @property
    def second(self) -> TensorDesc:
        return self.x if self.kind is Pass.GRAD_WEIGHT else self.w

    @property
    def result(self) -> TensorDesc:
        return self.y if self.kind is Pass.FORWARD else self.x if self.kind is Pass.GRAD_INPUT else self.w

    @property
    def arrays(self) -> tuple[TensorDesc | None, ...]:
        """The operands, in the order of their buffers. The fourth is None if the epilogue has no operand."""
        operands = self.epilogue.operands or (None,)
        return self.first, self.second, self.bias, *operands, *self.prologue.operands, self.result

    @property
    def flops(self) -> Index:
        """The multiplications and additions of direct summation."""
        return 2 * self.w.size * self.y.shape[0] * math.prod(self.y.shape[2:])

    @cached_property
    def representative(self) -> "ConvProblem":
        """The problem in plain ints that stands for this one's bucket of sizes. Every choice is made for it."""
        narrow = [axis.narrow_class() if axis.varies and len(self.axes) > 1 else None for axis in self.axes]
        frames = self.axes[0]
        if len(self.axes) > 2 and frames.varies and not follows_inputs(frames.count) and frames.count <= _FEW_FRAMES:
            narrow[0] = int(frames.count)
        given = (count or (a.count if a.varies else int(a.count)) for a, count in zip(self.axes, narrow, strict=True))
        (batch, *counts), transposed = bucket_of([self.x.shape[0], *given]), self.kind is Pass.GRAD_INPUT
        axes = tuple(
            axis.representative(count, exact is None, transposed)
            for axis, count, exact in zip(self.axes, counts, narrow, strict=True)
        )
        w = self.w.fixed()
        x = self.x.resized((batch, w.shape[1] * self.groups, *(axis.size for axis in axes)))
        y = self.y.resized((batch, w.shape[0], *(axis.count for axis in axes)))
        first, result = (y, x) if transposed else (x, y)
        epilogue, prologue = (
            Fused(fused.chain, tuple(operand.resized(like.shape) for operand in fused.operands))
            for fused, like in ((self.epilogue, result), (self.prologue, first))
        )
        bias = self.bias and self.bias.fixed()
        return replace(self, x=x, w=w, y=y, axes=axes, bias=bias, epilogue=epilogue, prologue=prologue)


@dataclass(frozen=True)
class FedProblem:
    """A stream's step: copy `chunk` to the end of `joined`, which holds the layer's input, run the layer, and move what
    is still needed to the start of `joined`."""

    layer: ConvProblem
    joined: TensorDesc
    chunk: TensorDesc
    time: int
    """The axis that the stream runs along."""

    @property
    def arrays(self) -> tuple[TensorDesc | None, ...]:
        return *self.layer.arrays[:-1], self.joined, self.chunk, self.layer.result

    @property
    def flops(self) -> Index:
        return self.layer.flops
