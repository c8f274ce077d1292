"""Elementary functions of float32 and float64, on vectors and scalars alike, from arithmetic alone.

Each lane's result depends on that lane only. None needs a fused multiply-add or calls a library.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType
from faltung.core.errors import UnsupportedError
from faltung.cpu.jit import Value, clamp, convert, maximum, minimum, where

# ln 2, split so that the first part times an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
# Up to here twice the number of half turns has 14 bits, so its product with 10 bits of pi is an exact float32.
_NEAR_ANGLE = 25_000.0


def _format(dtype: DType) -> tuple[DType, int, int]:
    """Return a float type's integer type of the same width, its bits of mantissa, and its exponent's bias."""
    return (INT32, 23, 127) if dtype == FLOAT32 else (INT64, 52, 1023)


def copysign(size: Value, sign: Value) -> Value:
    return size.k.intrinsic("copysign", size, sign)


def sqrt(x: Value) -> Value:
    return x.k.intrinsic("sqrt", x)


def whole(x: Value, direction: str = "rint") -> Value:
    """Round by "floor", "ceil", "trunc" or "rint", which takes halves to the even neighbour."""
    target = x.k.target
    if target.is_arm or target.register_bytes > 16:
        return x.k.intrinsic(direction, x)
    # SSE2 has no such instruction, and LLVM would call the C library.
    shifter = 2.0 ** _format(x.dtype)[1]
    near = copysign(where(abs(x) < shifter, abs(x) + shifter - shifter, x), x)
    if direction == "rint":
        return near
    if direction == "trunc":
        return copysign(whole(abs(x), "floor"), x)
    return copysign(where(near > x, near - 1, near) if direction == "floor" else where(near < x, near + 1, near), x)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


@cache
def _shortened(series: tuple[float, ...], domain: tuple[float, float], terms: int) -> list[float]:
    """Nearly the best polynomial of `terms` terms for a power series on `domain`."""
    kinds = np.polynomial
    short = kinds.Polynomial(series).convert(domain, kinds.Chebyshev).truncate(terms)
    return list(map(float, short.convert(kind=kinds.Polynomial).coef))


def _series(dtype: DType, series: Sequence[float], domain: tuple[float, float], terms: int) -> Sequence[float]:
    """Return the coefficients for a type: all of `series` for float64, and a fit with `terms` terms for float32."""
    return _shortened(tuple(series), domain, terms) if dtype == FLOAT32 else series


def _reduce_exponent(x: Value, rate: float, times: Value | None = None) -> tuple[Value, Value]:
    """A whole n and a small r with `exp(rate * x * times) = 2**n * exp(rate * r)`, for a rate of ± a power of two.

    n comes as a float whose lowest bits are the biased exponent.
    """
    _, mantissa, bias = _format(x.dtype)
    shifter = 1.5 * 2.0**mantissa + bias
    shifted = (x if times is None else x * times) * (rate / math.log(2)) + shifter
    exponent = shifted - shifter
    high = exponent * (-_LN2_HIGH / rate)
    # Fused, this keeps the bits that rounding `x * times` would lose.
    reduced = x + high if times is None else x.k.intrinsic("fmuladd", x, times, high)
    return shifted, reduced - exponent * (_LN2_LOW / rate)


def _power_of_two(biased: Value, dtype: DType) -> Value:
    integer, mantissa, _ = _format(dtype)
    return (biased.bits(integer) << mantissa).bits(dtype)


def _growth(dtype: DType, rate: float) -> list[float]:
    """The series of `expm1(rate * r) / r`."""
    higher = _series(dtype, [1 / math.factorial(n + 2) for n in range(12)], (-0.3466, 0.3466), 5)
    return [coefficient * rate**n for n, coefficient in enumerate([1.0, *higher], 1)]


def exp_normal(x: Value, rate: float = 1.0, times: Value | None = None) -> Value:
    """`exp(rate * x * times)`, for an argument within the bounds that `exponent_limit` gives."""
    shifted, reduced = _reduce_exponent(x, rate, times)
    return _power_of_two(shifted, x.dtype) * _polynomial(reduced, [1.0, *_growth(x.dtype, rate)])


def exponent_limit(dtype: DType) -> float:
    """Return the bound of `exp_normal`'s argument: it gives 0 at minus this, and infinity at this plus ln 2."""
    return _format(dtype)[2] * math.log(2)


def decay(x: Value) -> Value:
    """exp(x) for x up to 0. What would be subnormal may be 0."""
    return exp_normal(maximum(x, -exponent_limit(x.dtype)))


def decay_less_one(x: Value, rate: float = 1.0) -> Value:
    """`expm1(rate * x)`, where that product is up to 0."""
    x = (maximum if rate > 0 else minimum)(x, -exponent_limit(x.dtype) / rate)
    shifted, reduced = _reduce_exponent(x, rate)
    scale = _power_of_two(shifted, x.dtype)
    return scale * reduced * _polynomial(reduced, _growth(x.dtype, rate)) + (scale - 1)


def exp(x: Value) -> Value:
    """`exp(x)` for any x. The power of two comes in two halves, which reach subnormal numbers and the very largest."""
    integer, mantissa, bias = _format(x.dtype)
    reach = (bias + mantissa + 2) * math.log(2)
    shifted, reduced = _reduce_exponent(clamp(x, -reach, reach), 1.0)
    both = shifted.bits(integer) + bias
    half = both >> 1
    fraction = _polynomial(reduced, [1.0, *_growth(x.dtype, 1.0)])
    return fraction * _power_of_two(half, x.dtype) * _power_of_two(both - half, x.dtype)


def log1p(x: Value) -> Value:
    """`log(1 + x)` for x from -1/2 to 1, as twice the inverse hyperbolic tangent of `x / (x + 2)`."""
    ratio = x / (x + 2)
    square = ratio * ratio
    series = _series(x.dtype, [2 / (2 * n + 3) for n in range(16)], (0, 1 / 9), 4)
    return x - ratio * (x - square * _polynomial(square, series))


def log(x: Value) -> Value:
    integer, mantissa, bias = _format(x.dtype)
    subnormal = x < 2.0 ** (1 - bias)
    bits = where(subnormal, x * 2.0**mantissa, x).bits(integer)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(integer))) >> mantissa
    fraction = (bits - (exponent << mantissa)).bits(x.dtype)
    count = convert(convert(exponent, INT32), x.dtype)
    count = where(subnormal, count - mantissa, count)
    finite = log1p(fraction - 1) + count * _LN2_LOW + count * _LN2_HIGH
    special = where(x == 0, -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), finite, special)


def power(x: Value, y: Value) -> Value:
    """`x ** y`, with the special cases of C's `pow`. In float64 its error grows with the logarithm of the result."""
    size = convert(exp(convert(y, FLOAT64) * log(convert(abs(x), FLOAT64))), x.dtype)
    size = where((y == 0) | (x == 1) | ((x == -1) & (y == y)), 1, size)
    fractional, half = whole(y) != y, y * 0.5
    signed = where(~fractional & (whole(half) != half), copysign(size, x), size)
    return where(fractional & (x < 0) & (x > -math.inf), math.nan, signed)


@cache
def _tail_fit(degree: int, reach: float) -> tuple[float, list[float]]:
    """With `u = 1 / (x + 4)`, fit `P(X > x) exp(x² / 2) / u` for x up to `reach` as a polynomial in `u - middle`."""

    def scaled_tail(u: float) -> float:
        x = float(np.float32(1 / u - 4))  # Its square is exact.
        value = math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2)
        return (value + (1 / u - 4 - x) * (x * value - 1 / math.sqrt(2 * math.pi))) / u

    middle, kinds = 0.140625, np.polynomial
    domain = [1 / (reach + 4) - middle, 1 / 4 - middle]
    fit = kinds.Chebyshev.interpolate(np.vectorize(lambda offset: scaled_tail(offset + middle)), degree, domain)
    return middle, list(map(float, fit.convert(kind=kinds.Polynomial).coef))


def normal_tail(x: Value) -> Value:
    """P(X > x) of the standard normal distribution, for x from 0 on."""
    middle, coefficients = _tail_fit(*((8, 13.0) if x.dtype == FLOAT32 else (22, 37.0)))
    x = minimum(x, math.sqrt(2 * exponent_limit(x.dtype)))
    inverse = 1 / (x + 4)
    return exp_normal(x, -0.5, x) * (inverse * _polynomial(inverse - middle, coefficients))


def erf(x: Value) -> Value:
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(18)]
    near = x * _polynomial(x * x, _series(x.dtype, series, (0, 1), 7))
    far = copysign(1 - 2 * normal_tail(abs(x) * math.sqrt(2)), x)
    return where(abs(x) < 1, near, far)


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last have at most `bits` bits."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(round(number / unit) * unit)
        number -= pieces[-1]
    return list(map(float, (*pieces, number)))


def _reduce_far_angle(x: Value, phase: float) -> tuple[Value, Value]:
    """Split an angle into whole half turns, modulo 2, and a rest. Each piece of 1 / pi gives an exact product."""
    k, wide = x.k, convert(x, FLOAT64)
    pieces = k.variable(k.constant(_pieces(1 / _PI, 26, 8), FLOAT64))
    turns, rest = (k.variable(k.constant(start, FLOAT64, x.lanes)) for start in (0, phase))
    for _ in k.range(pieces.value.lanes):
        product = wide * pieces.value[0]
        total = rest.value + (product - 2 * whole(product * 0.5))
        turns.value, rest.value = turns.value + whole(total), total - whole(total)
        pieces.value = pieces.value.shuffle([*range(1, pieces.value.lanes), 0])
    return convert(turns.value, FLOAT32), convert(rest.value * math.pi, FLOAT32)


def _sine(x: Value, phase: float) -> Value:
    """`sin(x + phase * pi)`, for x from 0 on."""
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"sin and cos take float32, not {x.dtype}")
    k, shifter = x.k, 1.5 * 2.0**23
    shifted = (x * (1 / math.pi) + phase if phase else x * (1 / math.pi)) + shifter
    count, near = shifted - shifter - phase, x
    for piece in _pieces(_PI, 10, 4):
        near = near - count * piece
    turns, angle, far = k.variable(shifted), k.variable(near), x > _NEAR_ANGLE
    with k.when(far if x.lanes == 1 else far.any()):
        far_turns, far_angle = _reduce_far_angle(x, phase)
        turns.value, angle.value = where(far, far_turns + shifter, shifted), where(far, far_angle, near)
    square = angle.value * angle.value
    series = _series(FLOAT32, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in range(10)], (0, 2.48), 5)
    return _flipped(angle.value + angle.value * square * _polynomial(square, series), turns.value.bits(INT32) << 31)


def _flipped(x: Value, signs: Value) -> Value:
    return (x.bits(INT32) ^ signs).bits(FLOAT32)


def sin(x: Value) -> Value:
    return _flipped(_sine(abs(x), 0.0), x.bits(INT32) & -(2**31))


def cos(x: Value) -> Value:
    return _sine(abs(x), 0.5)


def atan(x: Value) -> Value:
    """The angle is measured from the nearest of 0, pi / 4 and pi / 2, which leaves a tangent of at most tan(pi / 8)."""
    size = abs(x)
    is_low, is_high = size < math.tan(math.pi / 8), size > math.tan(3 * math.pi / 8)
    tangent = where(is_low, size, where(is_high, -1, size - 1)) / where(is_low, 1, where(is_high, size, size + 1))
    square, quarter = tangent * tangent, x.k.constant(math.pi / 4, x.dtype, x.lanes)
    series = _series(x.dtype, [(-1) ** (n + 1) / (2 * n + 3) for n in range(20)], (0, 0.1716), 5)
    angle = tangent + tangent * square * _polynomial(square, series)
    return copysign(where(is_low, 0, where(is_high, math.pi / 2, quarter)) + angle, x)
