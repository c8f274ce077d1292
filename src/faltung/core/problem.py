"""A convolution problem: validated, hashable, and free of data."""

import enum
import math
from dataclasses import dataclass

from faltung.core.chain import Chain, Fused
from faltung.core.dtypes import DType
from faltung.core.geometry import Axis
from faltung.core.operand import Operand


_NOTHING = Fused()


@dataclass(frozen=True)
class Activation:
    name: str
    slope: float = 0.01

    def after(self, chain: Chain) -> Chain:
        return chain.then(self.name, self.slope) if self.name == "leaky_relu" else chain.then(self.name)


class Pass(enum.Enum):
    """Which of x, w and y = conv(x, w) is computed from the other two.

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
    """Its plans run on its `arrays`.

    Whatever the caller's layout, `x` is (N, C, *sizes), `w` is (O, C / groups, *taps) and `y` is (N, O, *counts).
    """

    kind: Pass
    x: Operand
    w: Operand
    y: Operand
    axes: tuple[Axis, ...]
    groups: int
    accumulator: DType
    """The type of the sums. An integer sum wraps to it before the activation."""
    padding_mode: str = "zeros"
    fill: float = 0
    """What the mode "zeros" pads with. Only the forward pass has another value than 0."""
    bias: Operand | None = None
    """One value for each channel of the result; a scalar has stride 0."""
    epilogue: Fused = _NOTHING
    """What is done to the sum and the bias on their way to the result."""
    prologue: Fused = _NOTHING
    """What is done to the samples of `first`, but not to its padding. Its operands vary only by item and channel."""
    in_place: bool = False
    """Whether the epilogue's first operand and the result are the same memory."""
    prepared: bool = False
    """Whether the weights are constants, so that packing them costs nothing."""
    per_element: bool = False
    """Whether each result must be accurate beside the sum of its own terms' magnitudes, however large others are."""

    @property
    def first(self) -> Operand:
        return self.x if self.kind is Pass.FORWARD else self.y

    @property
    def second(self) -> Operand:
        return self.x if self.kind is Pass.GRAD_WEIGHT else self.w

    @property
    def result(self) -> Operand:
        return self.y if self.kind is Pass.FORWARD else self.x if self.kind is Pass.GRAD_INPUT else self.w

    @property
    def arrays(self) -> tuple[Operand | None, ...]:
        return self.first, self.second, self.bias, *self.epilogue.operands, *self.prologue.operands, self.result

    @property
    def flops(self) -> int:
        """Multiplications and additions in the defining sum."""
        return 2 * self.y.shape[0] * math.prod(self.y.shape[2:]) * self.w.size
