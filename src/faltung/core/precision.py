"""The arithmetic of a sum of products: how its operands are read, what it is summed in, and how accurate it must be."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from faltung.core.dtypes import FLOAT32, INT32, DType
from faltung.core.errors import ShapeError


class Operands(enum.Enum):
    """How a kernel may read the two factors of a product, like oneDNN's `fpmath_mode`."""

    STRICT = "as they are"
    TF32 = "float32 may lose all but 10 bits of its fraction"
    BFLOAT16 = "floats may be rounded to bfloat16, and subnormal numbers may count as zero"
    QUANTIZED = "the samples are bytes with a zero point, and the weights lie within ±255"


class Numerics(NamedTuple):
    """The two options that a user has for a whole network's arithmetic."""

    algorithm: str = "auto"
    precision: str = "float32"

    @staticmethod
    def checked(algorithm: str, precision: str) -> "Numerics":
        if algorithm not in ("auto", "exact"):
            raise ShapeError(f'algorithm is {algorithm!r} but must be "auto" or "exact"')
        if precision not in ("float32", "bfloat16"):
            raise ShapeError(f'precision is {precision!r} but must be "float32" or "bfloat16"')
        return Numerics(algorithm, precision)

    @property
    def operands(self) -> Operands:
        return Operands.BFLOAT16 if self.precision == "bfloat16" else Operands.STRICT


class Accuracy(enum.Enum):
    """What the rounding error of a result must be small beside, from the strictest to the most lenient."""

    COMPONENTWISE = "the sum of the magnitudes of that element's own terms"
    NORMWISE = "the norm of all those sums"
    FLUSH_TO_ZERO = "as NORMWISE, and subnormal numbers may count as zero"


@dataclass(frozen=True)
class Precision:
    accumulator: DType
    """The type of the sums. An integer sum wraps to it before the epilogue."""
    operands: Operands = Operands.STRICT
    accuracy: Accuracy = Accuracy.NORMWISE
    sum_bits: int = 0
    """Without the bias, sums of quantised operands lie strictly within ±2**sum_bits."""
    has_small_samples: bool = False
    """Whether quantised samples seldom leave the lower half of their type's range. Only speed depends on it."""

    @staticmethod
    def quantized(sum_bits: int, has_small_samples: bool = False) -> "Precision":
        return Precision(INT32, Operands.QUANTIZED, sum_bits=sum_bits, has_small_samples=has_small_samples)

    @property
    def is_quantized(self) -> bool:
        return self.operands is Operands.QUANTIZED

    @property
    def allows_tf32(self) -> bool:
        return self.operands is Operands.TF32

    @property
    def allows_bfloat16(self) -> bool:
        return self.operands is Operands.BFLOAT16

    @property
    def is_componentwise(self) -> bool:
        return self.accuracy is Accuracy.COMPONENTWISE

    @property
    def epilogue_type(self) -> DType:
        """The type in which the epilogue computes."""
        return FLOAT32 if self.is_quantized else self.accumulator
