"""The rules of `faltung.cpu.windows.sources` for nearest and linear resampling, and for their adjoints.

In the runs of linear resampling, a tap is how far the place of an element lies from a sample. The two are weighted by
`1 - abs(tap) / divisor`.
"""

from typing import NamedTuple

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.dtypes import FLOAT32, INT64
from faltung.core.symbolic import SymInt
from faltung.cpu.jit import Index, Known, Value, ceil_div, clamp, convert, maximum, minimum, where
from faltung.cpu.windows.sources import MAX_PHASES, NO_PERIOD, IndexRange, Period, SourceRun

# Longer than any pattern that planning looks at.
_LONG = 1 << 40


def _lowest_terms(results: Index, sources: Index) -> Period:
    # A long period of sizes that change would take a plan for each size.
    if SymInt in (type(results), type(sources)) and sources > MAX_PHASES * results:
        return NO_PERIOD
    for phases in range(1, MAX_PHASES + 1):
        if phases * sources % results == 0:
            return Period(phases, int(phases * sources // results))
    return NO_PERIOD


def _place(places: Coordinates | FloatCoordinates, index: Index) -> Index:
    """Return where element `index` lies, in samples times `places.divisor`."""
    if isinstance(places, Coordinates):
        return index * places.step + places.offset
    assert isinstance(index, Value), "float32 coordinates have no pattern to plan with"
    position, multiplier, top, bottom = (convert(index.k.index(each), FLOAT32) for each in (index, *places[1:4]))
    return (
        convert((position + places.shift) * multiplier / (top / bottom) * float(places.divisor), INT64) + places.offset
    )


class Nearest(NamedTuple):
    """The sample that a resampled element shows."""

    size: Index
    results: Index
    places: Coordinates | FloatCoordinates

    @staticmethod
    def of(size: Index, results: Index, places: Coordinates | FloatCoordinates) -> "Nearest":
        """Make the rule, with coordinates that repeat reduced to small numbers, which do not follow the size."""
        if size == 1:
            return Nearest(1, results, Coordinates(0, 0, 1))
        if isinstance(places, FloatCoordinates):
            return Nearest(size, results, places)
        phases, sources = period = _lowest_terms(places.divisor, places.step)
        if period is not NO_PERIOD:
            places = Coordinates(sources, int(places.offset * phases // places.divisor), phases)
        return Nearest(size, results, places)

    def run(self, index: Index) -> SourceRun:
        return SourceRun(clamp(_place(self.places, index) // self.places.divisor, 0, self.size - 1), 1)

    def longest(self) -> Index:
        return 1

    def period(self) -> Period:
        if isinstance(self.places, FloatCoordinates):
            return NO_PERIOD
        return _lowest_terms(self.places.divisor, self.places.step)

    def pattern(self) -> "Nearest":
        return self._replace(size=_LONG)

    def interior(self) -> IndexRange:
        assert isinstance(self.places, Coordinates)  # Others have no period.
        step, offset, divisor = self.places
        if not step:
            return IndexRange(0, self.results if 0 <= offset < self.size * divisor else 0)
        return IndexRange(
            ceil_div(max(-offset, 0), step), minimum(ceil_div(self.size * divisor - offset, step), self.results)
        )


class Repeats(NamedTuple):
    """The resampled elements that show a sample: the adjoint of `Nearest` at `i * samples // elements`."""

    size: Index
    results: Index

    def run(self, sample: Index) -> SourceRun:
        first, end = (ceil_div(index * self.size, self.results) for index in (sample, sample + 1))
        return SourceRun(first, end - first)

    def longest(self) -> Index:
        return ceil_div(self.size, self.results)

    def period(self) -> Period:
        return _lowest_terms(self.results, self.size)

    def pattern(self) -> "Repeats":
        results, sources = self.period()
        return Repeats(sources, results)

    def interior(self) -> IndexRange:
        return IndexRange(0, self.results)


class Blend(NamedTuple):
    """The two samples around an element's place. One that lies right on it comes twice, so a neighbour has no say."""

    size: Index
    results: Index
    places: Coordinates | FloatCoordinates
    """The coordinates of the elements, with an even divisor."""

    @staticmethod
    def of(size: Index, results: Index, places: Coordinates | FloatCoordinates) -> "Blend":
        if isinstance(places, FloatCoordinates):
            return Blend(size, results, places)
        phases, sources = period = _lowest_terms(places.divisor, places.step)
        if period is not NO_PERIOD and 2 * phases * places.offset % places.divisor == 0:
            offset = int(2 * phases * places.offset // places.divisor)
            return Blend(size, results, Coordinates(2 * sources, offset, 2 * phases))
        return Blend(size, results, Coordinates(*(2 * number for number in places)))

    def run(self, index: Index) -> SourceRun:
        divisor = self.places.divisor
        place = clamp(_place(self.places, index), 0, (self.size - 1) * divisor)
        first = place // divisor
        rest = place - first * divisor
        return SourceRun(first, Known(2), where(rest == 0, 0, 1), where(rest == 0, divisor // 2, rest), -divisor)

    def longest(self) -> Index:
        return 2

    def period(self) -> Period:
        if isinstance(self.places, FloatCoordinates) or SymInt in map(type, self.places) or not self.places.step:
            return NO_PERIOD
        return _lowest_terms(self.places.divisor, self.places.step)

    def pattern(self) -> "Blend":
        return self._replace(size=_LONG)

    def interior(self) -> IndexRange:
        assert isinstance(self.places, Coordinates)  # Others have no period.
        step, offset, divisor = self.places
        last = ((self.size - 1) * divisor - offset) // step
        return IndexRange(ceil_div(max(-offset, 0), step), minimum(last + 1, self.results))


class Blended(NamedTuple):
    """The elements that lie less than one sample's distance from a sample: the adjoint of `Blend`."""

    blend: Blend

    @property
    def places(self) -> Coordinates:
        assert isinstance(self.blend.places, Coordinates)
        return self.blend.places

    def run(self, sample: Index) -> SourceRun:
        (size, count, _), (step, offset, divisor) = self.blend, self.places
        here = sample * divisor - offset
        first, end = (
            minimum(ceil_div(maximum(edge, 0), maximum(step, 1)), count)
            for edge in (here - divisor + 1, here + divisor)
        )
        first, end = where(sample == 0, 0, first), where(sample == size - 1, count, end)
        ends = -sample * divisor, (size - 1 - sample) * divisor
        return SourceRun(first, end - first, 1, first * step - here, step, ends)

    def longest(self) -> Index:
        (size, count, _), (step, _, divisor) = self.blend, self.places
        return where(size == 1, count, minimum(ceil_div(2 * divisor, maximum(step, 1)), count))

    def period(self) -> Period:
        period = self.blend.period()
        return period if period is NO_PERIOD else Period(*period[::-1])

    def pattern(self) -> "Blended":
        return Blended(self.blend._replace(size=_LONG, results=_LONG))

    def interior(self) -> IndexRange:
        (size, count, _), (step, offset, divisor) = self.blend, self.places
        return IndexRange(
            ceil_div(max(offset - step, 0), divisor) + 1, minimum((count * step + offset) // divisor, size - 1)
        )
