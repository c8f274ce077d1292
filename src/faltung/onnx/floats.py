"""Floats that are computed from sizes, as exporters write `ceil(length / stride)` and `floor(height * 0.7)`.

Arithmetic on them is IEEE 754's, spelt in integers. So a plan that depends on them still serves all sizes.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.core.dtypes import FLOAT32, FLOAT64, DType
from faltung.core.symbolic import Index, SymInt, maximum, where

# Up to these bounds, the products below fit in 64 bits.
_LARGEST_TERM, _LARGEST_DIVISOR = 2**31, 2**38
_FLOAT32_BITS = 24


@dataclass(frozen=True, eq=False)
class SymFloat:
    """The float `top / bottom`, of which at least one term is a `SymInt`."""

    top: Index
    bottom: Index
    dtype: DType
    is_exact: bool = True
    """If so, `bottom` is a power of two. Otherwise the float is the quotient, rounded to float64."""

    def floor(self) -> Index:
        return self.top // self.bottom

    def ceil(self) -> Index:
        return -(-self.top // self.bottom)

    def truncate(self) -> Index:
        return self.floor() if self.top >= 0 else self.ceil()

    def round(self) -> Index:
        return _nearest(self.top, self.bottom)


def pin(number: Any) -> Any:
    """Return a `SymInt` or a `SymFloat` as a plain number. The plan then serves only sizes that give this number."""
    if type(number) is SymFloat:
        return number.dtype.type(int(number.top) / int(number.bottom))
    return int(number) if type(number) is SymInt else number


def as_float(whole: Index, dtype: DType) -> Any:
    """Return a whole number as a float, or None if no `SymFloat` holds it."""
    if type(whole) is not SymInt:
        return dtype.type(whole)
    return _rounded(whole, 1, dtype, is_dyadic=True)


def converted(number: SymFloat, dtype: DType) -> Any:
    """Return a float in another type, or None if no `SymFloat` holds it."""
    if number.dtype == dtype:
        return number
    return _rounded(number.top, number.bottom, dtype, is_dyadic=True) if number.is_exact else None


def compare(a: Any, b: Any) -> Index | None:
    """Return a whole number with the sign of `a - b`, or None if that takes pinning."""
    if (operands := _short_terms(a, b)) is None:
        return None
    a_top, a_bottom, b_top, b_bottom = operands
    return a_top * b_bottom - b_top * a_bottom


def terms(number: Any) -> tuple[Index, Index]:
    """Return the numerator and the denominator of a finite float."""
    return (number.top, number.bottom) if type(number) is SymFloat else float(number).as_integer_ratio()


def combine(function: Callable[[Any, Any], Any], a: Any, b: Any, dtype: DType) -> Any:
    """Return the sum, difference, product or quotient of two floats, or None if no `SymFloat` holds it."""
    if SymFloat not in (type(a), type(b)):
        return function(dtype.type(a), dtype.type(b))
    if (operands := _short_terms(a, b)) is None:
        return None
    a_top, a_bottom, b_top, b_bottom = operands
    if function is operator.mul:
        return _rounded(a_top * b_top, a_bottom * b_bottom, dtype, is_dyadic=True)
    if function is operator.truediv:
        is_dyadic = type(b_top) is int and b_top.bit_count() == 1
        return _rounded(a_top * b_bottom, a_bottom * b_top, dtype, is_dyadic) if b_top > 0 else None
    bottom = maximum(a_bottom, b_bottom)
    return _rounded(function(a_top * (bottom // a_bottom), b_top * (bottom // b_bottom)), bottom, dtype, is_dyadic=True)


def _short_terms(a: Any, b: Any) -> tuple[Index, ...] | None:
    """Return the exact terms of two floats, or None if their products might not fit 64 bits."""
    if not all(each.is_exact if type(each) is SymFloat else np.isfinite(each) for each in (a, b)):
        return None
    both = (*terms(a), *terms(b))
    return both if all(abs(term) <= _LARGEST_TERM for term in both) else None


def _rounded(top: Index, bottom: Index, dtype: DType, is_dyadic: bool) -> Any:
    """Return the float nearest to a fraction. It `is_dyadic` if its denominator is a power of two."""
    if SymInt not in (type(top), type(bottom)):
        return dtype.type(top / bottom)
    magnitude = abs(top)
    if dtype not in (FLOAT32, FLOAT64) or bottom > _LARGEST_DIVISOR:
        return None
    if dtype == FLOAT64:
        # Rounding to 53 bits cannot carry so short a fraction across a whole number.
        return SymFloat(top, bottom, dtype, is_dyadic) if magnitude <= _LARGEST_DIVISOR else None
    if is_dyadic and type(bottom) is int and magnitude <= 1 << _FLOAT32_BITS:
        return SymFloat(top, bottom, dtype)
    # Find the power of two that gives the quotient 24 bits before the point.
    scale: Index = 1
    for shift in (16, 8, 4, 2, 1):
        scale = scale * where(magnitude * scale < bottom * (1 << (_FLOAT32_BITS - shift)), 1 << shift, 1)
    bits = magnitude * scale // bottom
    if (bits >= 1 << _FLOAT32_BITS) | ((bits < 1 << (_FLOAT32_BITS - 1)) & (top != 0)):
        return None
    return SymFloat(_nearest(top * scale, bottom), scale, dtype)


def _nearest(top: Index, bottom: Index) -> Index:
    """Round a fraction to a whole number, and a tie to the even one."""
    quotient, rest = divmod(top, bottom)
    return quotient + (2 * rest + quotient % 2 > bottom)
