"""Splitting whole numbers into digits so small that their convolution by FFT rounds to the exact sums.

Bases are powers of two, and a digit has the sign of its number. So the products of digits add up exactly in float64,
in any order, wherever the magnitudes of the terms themselves do.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64, INT64, DType
from faltung.cpu.conv.fft.job import Note
from faltung.cpu.conv.fft.weights import gain
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, maximum, minimum, routine, where
from faltung.cpu.micro.elementary import whole

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023


class Digit(NamedTuple):
    """One place of a number system, in float64."""

    unit: Value
    base: Value


@routine
def extract(k: Kernel, block: Pointer, size: Index, digit: Digit) -> None:
    """Replace each whole number by one of its digits, and NaN and infinity by zero."""
    lanes, per_unit, per_base = k.lanes(FLOAT64), 1 / digit.unit, 1 / digit.base
    for at in k.range(0, size, lanes, nonempty=True):
        units = whole(convert(block.vector(at, lanes), FLOAT64) * per_unit, "trunc")
        remainder = units - whole(units * per_base, "trunc") * digit.base
        block[at] = convert(where(abs(units) < math.inf, remainder, 0), block.dtype)


def _log2(number: Value) -> Value:
    """Return the base-2 logarithm of a float64, rounded down."""
    return (number.bits(INT64) >> _MANTISSA_BITS) - _EXPONENT_BIAS


def _exp2(exponent: Value) -> Value:
    return ((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).bits(FLOAT64)


class Numerals(NamedTuple):
    """A way to write the samples, or the weights: with `length` digits of `bits` bits."""

    bits: Value
    length: Index

    @staticmethod
    def of(peak: Value, largest_digit: Value) -> "Numerals":
        bits = maximum(_log2(largest_digit + 1), 1)
        return Numerals(bits, ceil_div(_log2(maximum(peak, 1)) + 1, bits))

    def digit(self, place: Value) -> Digit:
        return Digit(_exp2(place * self.bits), _exp2(self.bits))


class DigitPlan(NamedTuple):
    samples: Numerals
    weights: Numerals
    products: Value
    """How many convolutions it takes; infinity if the kernel is so long that even single bits are not exact."""

    @staticmethod
    def choose(notes: Pointer, sources: Value, dtype: DType) -> "DigitPlan":
        """Share the bits that a transform can spare between the two sides. A side that needs few leaves the rest."""
        k, taps = notes.k, maximum(notes[Note.TAPS], 1)
        sample_peak, weight_peak = maximum(notes[Note.WHOLE_PEAK], 1), maximum(notes[Note.WEIGHT_PEAK], 1)
        # Each source adds the root of its taps to the gain, and that sum is at most this root.
        largest_product = 0.5 / gain(taps, k.intrinsic("sqrt", taps * sources), sources, dtype)
        weights = Numerals.of(weight_peak, maximum(largest_product / sample_peak, k.intrinsic("sqrt", largest_product)))
        samples = Numerals.of(sample_peak, largest_product / minimum(weight_peak, _exp2(weights.bits) - 1))
        products = convert(samples.length * weights.length, FLOAT64)
        return DigitPlan(samples, weights, where(largest_product > 1, products, math.inf))

    def pairs(self, k: Kernel) -> Iterator[tuple[Digit, Digit]]:
        """Loop over each digit of the samples with each digit of the weights. The two lowest come first."""
        for sample_place, weight_place in k.grid([self.samples.length, self.weights.length]):
            yield self.samples.digit(sample_place), self.weights.digit(weight_place)
