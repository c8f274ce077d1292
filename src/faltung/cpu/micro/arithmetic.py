"""Casts, and the arithmetic that differs between floats and integers. No argument makes any of it trap."""

import math

import numpy as np

from faltung.core.dtypes import BOOL, FLOAT64, INT32, INT64, UINT32, UINT64, DType, is_float
from faltung.cpu.jit import Value, convert, where, working_type
from faltung.cpu.jit.convert import truncate_bounded
from faltung.cpu.micro import elementary
from faltung.cpu.micro.elementary import copysign, whole


def cast(x: Value, dtype: DType) -> Value:
    """Convert a value by the rules that `faltung.core.functions.FUNCTIONS` states."""
    if x.dtype == dtype or is_float(dtype):
        return convert(x, dtype)
    if is_float(x.dtype):
        x = convert(x, working_type(x.dtype))
    if dtype == BOOL:
        return x != 0
    if not is_float(x.dtype):
        return convert(x, dtype)
    signed = INT64 if dtype in (INT64, UINT32, UINT64) else INT32
    least = float(np.iinfo(signed).min)
    if dtype == UINT64:
        x = where((x >= -least) & (x < -2 * least), x + 2 * least, x)
    return convert(truncate_bounded(where(abs(x) < -least, x, least), signed), dtype)


def absolute(x: Value) -> Value:
    return x if x.dtype.kind == "u" else abs(x)


def rounded(x: Value, direction: str) -> Value:
    return whole(x, direction) if is_float(x.dtype) else x


def is_infinite(x: Value) -> Value:
    return abs(x) == math.inf if is_float(x.dtype) else x != x


def _is_minus_one(x: Value) -> Value:
    return x == -1 if x.dtype.kind == "i" else x != x


def _safe_divisor(y: Value) -> Value:
    """Replace by 1 the divisors on which the instruction could trap."""
    divisor: Value = where((y == 0) | _is_minus_one(y), 1, y)
    return divisor


def trunc_divide(x: Value, y: Value) -> Value:
    if is_float(x.dtype):
        return whole(x / y, "trunc")
    if x.dtype.itemsize <= INT32.itemsize:
        # Floats divide in vectors, and float64 has too many digits to round such a quotient up to a whole number.
        quotient = convert(x, FLOAT64) / convert(_safe_divisor(y), FLOAT64)
        plain = convert(truncate_bounded(quotient, INT64 if x.dtype == UINT32 else INT32), x.dtype)
    else:
        plain = x // _safe_divisor(y)
    result: Value = where(y == 0, 0, where(_is_minus_one(y), -x, plain))
    return result


def fmod(x: Value, y: Value) -> Value:
    """Return the exact remainder of a truncated division."""
    if not is_float(x.dtype):
        rest: Value = where(y == 0, 0, x - trunc_divide(x, y) * y)
        return rest
    k, is_defined = x.k, (abs(x) < math.inf) & (abs(y) > 0)
    divides = is_defined & (abs(y) < math.inf)
    # Long division in base 2. Each subtraction is of numbers within a factor of two, and so is exact.
    divisor, left = where(divides, abs(y), 1), k.variable(where(divides, abs(x), 0))
    multiple = k.variable(divisor)
    for again in k.loop():
        fits = multiple.value * 2 <= left.value
        multiple.value, again.value = where(fits, multiple.value * 2, multiple.value), fits.any()
    for again in k.loop():
        fits = (multiple.value >= divisor) & (multiple.value <= left.value)
        left.value, multiple.value = where(fits, left.value - multiple.value, left.value), multiple.value * 0.5
        again.value = (multiple.value >= divisor).any()
    rest = where(divides, copysign(left.value, x), where(is_defined, x, math.nan))
    return rest


def _has_other_sign(rest: Value, y: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    result: Value = where(_has_other_sign(rest, y), rest + y, rest)
    return copysign(result, y) if is_float(x.dtype) else result


def floor_divide(x: Value, y: Value) -> Value:
    rest = fmod(x, y)
    quotient = whole((x - rest) / y) if is_float(x.dtype) else trunc_divide(x, y)
    result: Value = where(_has_other_sign(rest, y), quotient - 1, quotient)
    if is_float(x.dtype):
        result = where(y == 0, x / y, copysign(result, x / y))
    return result


def power(x: Value, y: Value) -> Value:
    """Raise floats as C's `pow` does, and integers by repeated squaring."""
    if is_float(x.dtype):
        return elementary.power(x, y)
    k = x.k
    product, square = k.variable(k.constant(1, x.dtype, x.lanes)), k.variable(x)
    exponent = k.variable(where(y < 0, y & 1, y))
    for again in k.loop():
        product.value = where((exponent.value & 1) != 0, product.value * square.value, product.value)
        square.value, exponent.value = square.value * square.value, exponent.value >> 1
        again.value = (exponent.value != 0).any()
    result: Value = where((y < 0) & (absolute(x) != 1), 0, product.value)
    return result


def _shifts_all_out(amount: Value) -> Value:
    return (amount < 0) | (amount >= 8 * amount.dtype.itemsize)


def shift_left(x: Value, amount: Value) -> Value:
    result: Value = where(_shifts_all_out(amount), 0, x << (amount & (8 * x.dtype.itemsize - 1)))
    return result


def shift_right(x: Value, amount: Value) -> Value:
    beyond: Value = x >> (8 * x.dtype.itemsize - 1) >> 1
    result: Value = where(_shifts_all_out(amount), beyond, x >> (amount & (8 * x.dtype.itemsize - 1)))
    return result
