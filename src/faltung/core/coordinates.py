"""Where the elements of a resized axis lie among its samples, as exact fractions."""

import math
from fractions import Fraction
from typing import NamedTuple

from faltung.core.symbolic import Index, maximum

COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDING_MODES = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
# Every float32 from 1/64 on is such a fraction, and its terms leave room for 2**30 elements in 64 bits.
_GREATEST_DENOMINATOR = 2**29


class Coordinates(NamedTuple):
    """Element i lies at sample `(i * step + offset) / divisor`, or at the nearer end if that is outside."""

    step: Index
    offset: Index
    divisor: Index

    @staticmethod
    def of(size: Index, count: Index, mode: str, scale: float | None = None) -> "Coordinates":
        """Under one of ONNX's modes. Without a `scale` it is `count / size`; "align_corners" never uses one."""
        if mode == "align_corners":
            return Coordinates(size - 1, 0, maximum(count - 1, 1))
        results, samples = (count, size) if scale is None else _ratio(scale)
        if mode == "asymmetric":
            return Coordinates(samples, 0, results)
        if mode == "pytorch_half_pixel" and count == 1:
            return Coordinates(0, 0, 1)
        return Coordinates(2 * samples, samples - results, 2 * results)

    def rounded(self, mode: str) -> "Coordinates":
        """The coordinates whose floor is what one of `ROUNDING_MODES` makes of these."""
        half = self.divisor // 2
        ahead = {"floor": 0, "ceil": self.divisor - 1, "round_prefer_ceil": half}.get(mode, self.divisor - 1 - half)
        return self._replace(offset=self.offset + ahead)


def _ratio(scale: float) -> tuple[int, int]:
    fraction = Fraction(scale).limit_denominator(max(_GREATEST_DENOMINATOR, math.ceil(1 / scale)))
    return fraction.numerator, fraction.denominator


def scaled_size(size: Index, scale: float) -> Index:
    """`floor(size * scale)` as float64 has it. Where that product is exact, a `SymInt` stays free."""
    numerator, denominator = scale.as_integer_ratio()
    if numerator < 2**24 and size < 2**29:
        return size * numerator // denominator
    return math.floor(min(size * scale, 2.0**62))
