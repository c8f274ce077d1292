"""Element-wise work, reductions and scans: what lies between a network's convolutions.

Operands have any rank, 0 too, and any strides. None is empty. A result shares no memory with an input.
"""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from faltung.core.chain import Chain
from faltung.core.dtypes import FLOAT32, DType
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc

ReduceKind: TypeAlias = Literal["sum", "prod", "mean", "max", "min", "moments", "extremes", "products"]


@dataclass(frozen=True)
class ElementwiseProblem:
    """`result = chain(*inputs)`. Without steps it is a copy."""

    chain: Chain
    inputs: tuple[TensorDesc, ...]
    """At least one, in the result's shape: one that is broadcast has strides of 0."""
    result: TensorDesc
    working_type: DType = FLOAT32
    """The type in which the steps compute that name none."""

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return *self.inputs, self.result

    @property
    def flops(self) -> Index:
        return self.result.size * len(self.chain.steps)


@dataclass(frozen=True)
class ReduceProblem:
    """A reduction of x over some of its axes. The result has the rank of x, and a length of 1 on `axes`.

    Floats accumulate in float64, and integers wrap. NaN wins a maximum or a minimum. "mean" and "moments" take only
    floats. "moments" has two results with the same strides: the mean and the variance. So has "extremes": the minimum
    and the maximum. So has "products": the sum of x, and that of x times `factor`.
    """

    kind: ReduceKind
    x: TensorDesc
    result: TensorDesc
    axes: tuple[int, ...]
    factor: TensorDesc | None = None
    """It has the shape and the type of x, and its buffer follows that of x."""

    @property
    def inputs(self) -> tuple[TensorDesc, ...]:
        return (self.x, self.factor) if self.factor else (self.x,)

    @property
    def flops(self) -> Index:
        return self.x.size


@dataclass(frozen=True)
class ArgReduceProblem:
    """The int64 index of the extreme of each line of x along `axis`, on which the result has a length of 1.

    NaN wins over every number. A tie goes to the first, or else to the `last`.
    """

    kind: Literal["max", "min"]
    x: TensorDesc
    result: TensorDesc
    axis: int
    last: bool

    @property
    def flops(self) -> Index:
        return self.x.size


@dataclass(frozen=True)
class CumSumProblem:
    """The running sums of x along `axis`, accumulated as in a reduction."""

    x: TensorDesc
    result: TensorDesc
    axis: int
    exclusive: bool
    """Whether each sum leaves out its own element."""

    @property
    def flops(self) -> Index:
        return self.x.size
