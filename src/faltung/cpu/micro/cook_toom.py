"""The Cook-Toom construction: `results` results of a filter of `taps` taps from `results + taps - 1` products.

    y = collect · ((weights · w) ⊙ (samples · x))

It is the transpose of multiplying two polynomials by evaluating them at some points and at infinity.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, TypeAlias

Matrix: TypeAlias = tuple[tuple[Any, ...], ...]

# By the number of products: the points that come with both signs, and one that does not; 0 is always among them.
# These have the least `magnification` among small binary fractions, and the pairs let transforms share sums.
_POINTS = {
    3: ((), (1,)),
    4: ((1,), ()),
    5: ((0.75,), (2,)),
    6: ((0.625, 1.5), ()),
    7: ((0.875, 1.75), (0.375,)),
    8: ((0.5, 1, 2), ()),
    9: ((0.75, 1.25, 2.25), (0.25,)),
    10: ((0.375, 0.75, 1.25, 2.5), ()),
    11: ((0.625, 0.875, 1.5, 2.75), (0.25,)),
    12: ((0.375, 0.625, 1, 1.5, 2.75), ()),
}
# Whole numbers, whose matrices have no fractions. With more, transformed bytes would outgrow 16 bits.
_WHOLE_POINTS = {3: ((), (1,)), 4: ((1,), ()), 5: ((1,), (2,)), 6: ((1, 2), ())}
# By the number of products: the norm of all terms of an output over that of direct summation's.
_MAGNIFICATION = {3: 1.45, 4: 1.35, 5: 2.0, 6: 2.2, 7: 3.7, 8: 4.5, 9: 8.4, 10: 11.1, 11: 20.3, 12: 28.0}
MAX_PRODUCTS, MAX_WHOLE_PRODUCTS = max(_POINTS), max(_WHOLE_POINTS)


class Matrices(NamedTuple):
    samples: Matrix
    weights: Matrix
    collect: Matrix
    divisor: int = 1
    """The results come out this many times too large."""

    # The weights' gradient is taps · ((gradient · dy) ⊙ (samples · x)).
    @property
    def gradient(self) -> Matrix:
        return tuple(zip(*self.collect, strict=True))

    @property
    def taps(self) -> Matrix:
        return tuple(zip(*self.weights, strict=True))


@dataclass(frozen=True)
class CookToom:
    """The algorithm F(`results`, `taps`). With one result and one tap, it is no transform at all."""

    results: int
    taps: int
    whole: bool = False
    """Whether its matrices hold only whole numbers, which makes it exact in integers."""

    @property
    def products(self) -> int:
        return self.results + self.taps - 1

    def matrices(self) -> Matrices:
        """Return the transforms, in exact rationals."""
        return _derive(self)

    def growth(self, kind: str) -> int:
        """The most by which the matrix `kind` multiplies a magnitude."""
        return max(sum(map(abs, row)) for row in getattr(self.matrices(), kind))

    @property
    def magnification(self) -> float:
        """How many times direct summation's rounding error to expect, on random data."""
        return _MAGNIFICATION.get(self.products, 1) * (
            1.15 if 2 in (self.results, self.taps) and self.products > 4 else 1
        )


def _with_roots(roots: list[Any], size: int) -> tuple[Any, ...]:
    """`size` coefficients of the monic polynomial with these roots, the constant term first."""
    coefficients = [1]
    for root in roots:
        coefficients = [low - root * high for low, high in zip([0, *coefficients], [*coefficients, 0], strict=True)]
    return (*coefficients, *[0] * (size - len(coefficients)))


@cache
def _derive(cook_toom: CookToom) -> Matrices:
    size = cook_toom.products
    paired, single = (_WHOLE_POINTS if cook_toom.whole else _POINTS).get(size, ((), ()))
    points = [Fraction(p) for p in (0, *(sign * p for p in paired for sign in (1, -1)), *single)][: size - 1]
    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)] + [1]
    samples = tuple(_with_roots(roots, size) for roots in (*others, points))
    weights = [[point**tap for tap in range(cook_toom.taps)] for point in points] + [[0] * (cook_toom.taps - 1) + [1]]
    collect: list[Any] = [
        (*(point**n for point in points), int(n == cook_toom.results - 1)) for n in range(cook_toom.results)
    ]
    if not cook_toom.whole:
        scaled = tuple(tuple(Fraction(n) / scale for n in row) for row, scale in zip(weights, scales, strict=True))
        return Matrices(samples, scaled, tuple(collect))
    divisor = math.lcm(*map(int, scales))
    collect = [tuple(n * divisor // scale for n, scale in zip(row, scales, strict=True)) for row in collect]
    return Matrices(samples, tuple(map(tuple, weights)), tuple(collect), divisor)
