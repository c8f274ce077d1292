"""Filters of one array: passes that follow each other, and a change of the sampling rate."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from faltung.core.chain import Chain
from faltung.core.dtypes import DType
from faltung.core.symbolic import Index
from faltung.core.tensor import TensorDesc

PassKind: TypeAlias = Literal["weighted", "add", "maximum", "minimum", "rank"]
FEW_TAPS = 6
"""A box of up to this length joins its samples one by one. A longer one joins partial results, and may be symbolic."""


class FilterPass(NamedTuple):
    """One reduction of the samples in a sliding window. A pass of the kind "rank" is its filter's only one."""

    kind: PassKind
    taps: tuple[Index, ...]
    """The window's length along each axis."""
    footprint: bytes | None = None
    """A byte for each tap that tells whether it counts. Without one, the window extends along one axis and all do."""
    first_weight: int | None = None
    """Where its weights start in `numbers`, if it has any. A maximum or minimum adds them to the samples."""
    rank: int = 0
    """How many of the window's samples come before the result in sorted order, in which NaN is last."""


class Arithmetic(NamedTuple):
    """The types in which a filter computes, and the conversions before and after its passes."""

    dtype: DType
    """The type of all passes. Weights of type uint16 are fractions of 65536."""
    prologue: Chain = Chain()
    """Converts a sample to `dtype`, with `numbers[1]` as its operand."""
    epilogue: Chain = Chain()
    """Takes the result of each term, and then `scale[0]`."""
    finishing: DType | None = None
    """The type in which the epilogue computes, if that is not `dtype`."""
    bounded: bool = False
    """Whether the epilogue's result is sure to fit 32 bits."""


@dataclass(frozen=True)
class FilterProblem:
    """A filter whose terms each run a sequence of passes over x, which is padded once for all of them.

    All terms reach equally far along each axis. `numbers` starts with the constant that the mode "zeros" pads with.
    """

    x: TensorDesc
    numbers: TensorDesc
    scale: TensorDesc
    result: TensorDesc
    before: tuple[Index, ...]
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


@dataclass(frozen=True)
class PartitionedProblem:
    """The convolution of two rows of floats, each held as a matrix of partitions whose length is a power of two.

    The first and the last partition of `x` are zeros that do not count. `result` has the partitions from `first` on.
    """

    x: TensorDesc
    weights: TensorDesc
    result: TensorDesc
    spectra: TensorDesc
    """Working memory, too large to keep between calls: a row for each partition, of over twice its length."""
    first: Index

    @property
    def arrays(self) -> tuple[TensorDesc, ...]:
        return self.x, self.weights, self.result, self.spectra

    @property
    def flops(self) -> Index:
        return 8 * self.result.size * self.weights.shape[0]
