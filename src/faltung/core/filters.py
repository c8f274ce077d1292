"""Filters of one array: passes that follow each other, and a change of the sampling rate."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from faltung.core.chain import Chain
from faltung.core.dtypes import DType
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc


class FilterPass(NamedTuple):
    """Each output joins the samples in a box."""

    kind: Literal["weighted", "add", "maximum", "minimum"]
    taps: tuple[int, ...]
    """For each axis."""
    footprint: bytes | None = None
    """A byte for each tap that tells whether it counts. Without one, the box extends along one axis and all do."""
    first_weight: int = 0


class Arithmetic(NamedTuple):
    """With `numbers[1]` as its operand, the prologue leads from a sample to `dtype`, in which all passes compute.

    Weights of type uint16 are fractions of 65536. The epilogue takes the result of each term and then `scale[0]`.
    """

    dtype: DType
    prologue: Chain = Chain()
    epilogue: Chain = Chain()
    finishing: DType | None = None
    """The type of the epilogue, if it is another."""
    bounded: bool = False
    """Whether the epilogue's result is sure to fit 32 bits."""


@dataclass(frozen=True)
class FilterProblem:
    """Its arrays are x, `numbers`, `scale` and the result. `numbers` starts with what the mode "zeros" pads with.

    The input is padded once, and each term runs its passes on that. All terms reach equally far along each axis.
    """

    x: TensorDesc
    numbers: TensorDesc
    scale: TensorDesc
    result: TensorDesc
    before: tuple[int, ...]
    modes: tuple[str, ...]
    terms: tuple[tuple[FilterPass, ...], ...]
    arithmetic: Arithmetic

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.x, self.numbers, self.scale, self.result

    @property
    def flops(self) -> Index:
        return self.result.size * sum(2 * math.prod(each.taps) for term in self.terms for each in term)


@dataclass(frozen=True)
class PolyphaseProblem:
    """`result[row, m] = Σ weights[(m * down + shift) % up + j * up] * x[row, (m * down + shift) // up - j]`.

    The result has whole periods of `up` outputs, and x has every sample that they need and `down` more.
    """

    x: TensorDesc
    weights: TensorDesc
    result: TensorDesc
    up: int
    down: int
    shift: int

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.x, self.weights, self.result

    @property
    def flops(self) -> Index:
        return 2 * self.result.size * self.weights.size // self.up
