"""Maps, padding, reductions and norms: what lies between a network's convolutions.

Operands have any rank, 0 too, and any strides. A result may be empty. It shares no memory with an input.
"""

from dataclasses import dataclass
from typing import Literal

from faltung.core.chain import Chain, Fused, Step
from faltung.core.operand import Operand
from faltung.core.sizes import Index


@dataclass(frozen=True)
class MapProblem:
    """`result = chain(*inputs)`. Its arrays are the inputs, then the result. Without steps it is a copy."""

    chain: Chain
    inputs: tuple[Operand, ...]
    """In the result's shape: one that is broadcast has strides of 0."""
    result: Operand

    @staticmethod
    def fill(value: float, result: Operand) -> "MapProblem":
        return MapProblem(Chain(0, (Step("identity", (value,)),)), (), result)

    @property
    def flops(self) -> Index:
        return self.result.size * len(self.chain.steps)


@dataclass(frozen=True)
class PadProblem:
    """Its arrays are x and the result, whose shape tells what comes after x. A negative amount crops.

    Cropping comes first: the modes repeat only what is left, as often as it takes. They need something to be left.
    """

    x: Operand
    result: Operand
    before: tuple[Index, ...]
    """For every axis."""
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    value: float = 0.0

    @property
    def flops(self) -> Index:
        return 0


@dataclass(frozen=True)
class ReduceProblem:
    """Of floats. Its arrays are x and the result, which has the rank of x and a length of 1 on `axes`.

    NaN wins a maximum or minimum. Of no elements the sum is 0, the mean NaN, and the others are infinite.
    """

    kind: Literal["sum", "mean", "max", "min"]
    x: Operand
    result: Operand
    axes: tuple[int, ...]

    @property
    def flops(self) -> Index:
        return self.x.size


@dataclass(frozen=True)
class NormalizeProblem:
    """Of floats, over `axes` together. Its arrays are x, the epilogue's operands and the result, all of one shape.

    "layer_norm" is `(x - mean) / sqrt(variance + epsilon)`. Its scale and shift are steps of the epilogue.
    """

    kind: Literal["softmax", "log_softmax", "layer_norm"]
    x: Operand
    result: Operand
    axes: tuple[int, ...]
    epsilon: float = 0.0
    epilogue: Fused = Fused()  # noqa: RUF009

    @property
    def flops(self) -> Index:
        return self.x.size * (5 + len(self.epilogue.chain.steps))


@dataclass(frozen=True)
class StatisticsProblem:
    """The numbers with which `x * scale + shift` is the group norm of x, times `weight`, plus `bias`.

    x is (N, C, *spatial), and an instance norm has C groups. Its arrays are x, weight or None, bias or None, scale,
    shift and, if it is asked for, centre. The norm is then `(x - centre) * scale + shift`, which keeps its accuracy
    where the mean is far larger than the deviation.
    """

    x: Operand
    groups: int
    epsilon: float
    weight: Operand | None
    """(C,), like `bias`."""
    bias: Operand | None
    scale: Operand
    """(N, C), like `shift` and `centre`."""
    shift: Operand
    centre: Operand | None = None

    @property
    def flops(self) -> Index:
        return 3 * self.x.size
