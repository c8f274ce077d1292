"""Where the elements of a resized axis lie among its samples, as exact fractions or as float32 has them."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from faltung.core.errors import UnsupportedError
from faltung.core.symbolic import Index, SymInt, maximum

COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDING_MODES = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
# Every float32 from 1/64 on is such a fraction, and its terms leave room for 2**30 elements in 64 bits.
_GREATEST_DENOMINATOR = 2**29
_LONGEST_PERIOD = 1024
_COMPARED_ELEMENTS, _REMEMBERED_SCALES = 2**20, 64
_FIXED_POINT = 2**30
# ONNX Runtime takes a fraction that is within 1e-6 of one half for a tie.
_TIE = int(1e-6 * _FIXED_POINT)


class Coordinates(NamedTuple):
    """Element i lies at sample `(i * step + offset) / divisor`, or at the nearer end if that is outside."""

    step: Index
    offset: Index
    divisor: Index

    @staticmethod
    def of(size: Index, count: Index, mode: str, scale: float | None = None) -> "Coordinates":
        """Place elements under one of ONNX's modes. `scale` defaults to `count / size`; "align_corners" uses none."""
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


class FloatCoordinates(NamedTuple):
    """Element i lies at sample `(i + shift) * multiplier / (top / bottom) + offset / divisor`.

    The first term is computed in float32, rounding after each operation, as ONNX Runtime does. That picks other
    samples than exact arithmetic where a place is all but whole. The sizes may differ from run to run in any ratio.
    """

    shift: float
    multiplier: Index
    top: Index
    bottom: Index
    offset: Index

    @property
    def divisor(self) -> int:
        return _FIXED_POINT

    @staticmethod
    def of(size: Index, count: Index, mode: str, top: Index, bottom: Index) -> "FloatCoordinates":
        """Return the coordinates under one of ONNX's modes, for a scale of `top / bottom`."""
        if mode == "align_corners":
            return FloatCoordinates(0.0, size - 1, maximum(count - 1, 1), 1, 0)
        if mode == "asymmetric":
            return FloatCoordinates(0.0, 1, top, bottom, 0)
        if mode == "pytorch_half_pixel" and count == 1:
            return FloatCoordinates(0.0, 0, 1, 1, 0)
        return FloatCoordinates(0.5, 1, top, bottom, -_FIXED_POINT // 2)

    def rounded(self, mode: str) -> "FloatCoordinates":
        """Return the coordinates whose floor is what one of `ROUNDING_MODES` makes of these."""
        half, whole = _FIXED_POINT // 2, _FIXED_POINT - 1
        ahead = {"floor": 0, "ceil": whole, "round_prefer_ceil": half + _TIE}.get(mode, whole - half - _TIE)
        return self._replace(offset=self.offset + ahead)

    def exact(self) -> Coordinates:
        """Return the same formula in exact arithmetic. `rounded` must not have been applied."""
        step = self.multiplier * self.bottom
        if not self.shift:
            return Coordinates(step, 0, self.top)
        return Coordinates(2 * step, step - self.top, 2 * self.top)

    def numerators(self, count: int) -> np.ndarray:
        """Return the place of each of `count` elements, times the divisor."""
        shift, multiplier, top, bottom = map(np.float32, self[:4])
        places: np.ndarray = (np.arange(count, dtype=np.float32) + shift) * multiplier / (top / bottom)
        return (places.astype(np.float64) * self.divisor).astype(np.int64) + self.offset


def periodic(places: Coordinates | FloatCoordinates, is_linear: bool) -> Coordinates:
    """Return the exact coordinates by which a stream can resize, which differ from `places` only by rounding."""
    if isinstance(places, Coordinates):
        return places
    if SymInt not in map(type, places):
        # A model can give a scale such as 1/3 only as the nearest float32.
        scale = Fraction(places.top, places.bottom).limit_denominator(_LONGEST_PERIOD)
        if np.float32(float(scale)) == np.float32(places.top / places.bottom):
            places = places._replace(top=scale.numerator, bottom=scale.denominator)
            if exact := places.exact() if is_linear else _with_same_samples(places):
                return exact
    raise UnsupportedError("the samples that it picks depend on their distance from the start")


@lru_cache(_REMEMBERED_SCALES)
def _with_same_samples(places: FloatCoordinates) -> Coordinates | None:
    """Return exact coordinates that have the floors of `places`, as far as those are compared, if there are such."""
    step, divisor = 2 * places.multiplier * places.bottom, 2 * places.top
    offset = (step // 2 if places.shift else 0) + places.offset * divisor // places.divisor
    floors = (np.arange(_COMPARED_ELEMENTS) * step + offset) // divisor
    is_same = np.array_equal(floors, places.numerators(_COMPARED_ELEMENTS) // places.divisor)
    return Coordinates(step, offset, divisor) if is_same else None


def _ratio(scale: float) -> tuple[int, int]:
    fraction = Fraction(scale).limit_denominator(max(_GREATEST_DENOMINATOR, math.ceil(1 / scale)))
    return fraction.numerator, fraction.denominator


def scaled_size(size: Index, scale: float) -> Index:
    """`floor(size * scale)` as float64 has it. Where that product is exact, a `SymInt` stays free."""
    numerator, denominator = scale.as_integer_ratio()
    if numerator < 2**24 and size < 2**29:
        return size * numerator // denominator
    return math.floor(min(size * scale, 2.0**62))
