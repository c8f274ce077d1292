"""Maps and reductions: what lies between a network's convolutions.

Operands have any rank, 0 too, and any strides. None is empty. A result shares no memory with an input.
"""

from dataclasses import dataclass
from typing import Literal

from faltung.core.chain import Chain
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc


@dataclass(frozen=True)
class MapProblem:
    """`result = chain(*inputs)`. Without steps it is a copy."""

    chain: Chain
    inputs: tuple[TensorDesc, ...]
    """At least one, in the result's shape: one that is broadcast has strides of 0."""
    result: TensorDesc

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return *self.inputs, self.result

    @property
    def flops(self) -> Index:
        return self.result.size * len(self.chain.steps)


@dataclass(frozen=True)
class ReduceProblem:
    """Of floats. Its arrays are x and the result, which has the rank of x and a length of 1 on `axes`.

    NaN wins a maximum or a minimum. "moments" has two results with the same strides: the mean and the variance.
    """

    kind: Literal["sum", "mean", "max", "min", "moments"]
    x: TensorDesc
    result: TensorDesc
    axes: tuple[int, ...]

    @property
    def flops(self) -> Index:
        return self.x.size
