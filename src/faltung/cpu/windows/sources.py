"""Rules that say, along one axis, which elements of the input make one element of the result.

In every window operation those are evenly spaced, so one `SourceRun` names them. A rule's `run` takes an int while
planning and a `Value` while emitting. Its `period` and `interior` say where runs repeat, so that a vector can hold
several, and `pattern` is a rule that has the same runs there but does not follow the input's size.
"""

import math
from typing import NamedTuple

from faltung.core.geometry import Axis
from faltung.core.symbolic import SymInt, surely
from faltung.cpu.jit import Index, Known, ceil_div, maximum, minimum, where

MAX_KNOWN = 16
# Each phase keeps its own registers, and interleaving them takes shuffles in proportion to their square.
MAX_PHASES = 8
ENDLESS = 1 << 60


def known(number: Index) -> Index:
    """Compile a number in if it is small. A large one may follow the input's length, as a global window does."""
    return Known(number) if type(number) is not SymInt and abs(number) <= MAX_KNOWN else number


class SourceRun(NamedTuple):
    """Source j, for j below `length`, is element `first + j * step`, and meets tap `tap + j * tap_step`."""

    first: Index
    length: Index
    step: Index = 1
    tap: Index = 0
    tap_step: Index = 0
    ends: tuple[Index, ...] = ()
    """The least and the greatest tap, if those beyond count as these."""


class Period(NamedTuple):
    """In the interior, moving on by `results` elements of the result moves a run on by `sources`."""

    results: int
    sources: int


NO_PERIOD = Period(MAX_PHASES + 1, 0)


class IndexRange(NamedTuple):
    start: Index
    stop: Index


def _may_be_clipped(axis: Axis) -> bool:
    """Whether a window may reach beyond the samples, at any size that the plan serves."""
    if type(axis.count) is not SymInt:
        return axis.is_padded
    unpadded = (axis.size + (axis.stride - axis.extent)) // axis.stride
    return not (surely(axis.before == 0) and surely(axis.count == unpadded))


class SlidingWindow(NamedTuple):
    """The samples under a window."""

    size: Index
    windows: Index
    taps: Index
    stride: Index
    dilation: Index
    before: Index
    clipped: bool

    @staticmethod
    def of(axis: Axis) -> "SlidingWindow":
        taps, stride, dilation = map(known, (axis.taps, axis.stride if axis.count > 1 else 1, axis.dilation))
        return SlidingWindow(axis.size, axis.count, taps, stride, dilation, axis.before, _may_be_clipped(axis))

    def only(self, tap: Index) -> "SlidingWindow":
        return self._replace(taps=1, dilation=1, before=self.before - tap * self.dilation)

    def run(self, window: Index) -> SourceRun:
        start = window * self.stride - self.before
        if not self.clipped:
            return SourceRun(start, self.taps, self.dilation)
        skipped = ceil_div(maximum(-start, 0), self.dilation)
        end = minimum(ceil_div(maximum(self.size - start, 0), self.dilation), self.taps)
        return SourceRun(start + skipped * self.dilation, end - skipped, self.dilation)

    def longest(self) -> Index:
        return self.taps

    def period(self) -> Period:
        return Period(1, self.stride)

    def pattern(self) -> "SlidingWindow":
        return self._replace(clipped=False)

    def interior(self) -> IndexRange:
        last = (self.size + self.before - self.dilation * (self.taps - 1) - 1) // self.stride
        return IndexRange(ceil_div(self.before, self.stride), minimum(last + 1, self.windows))


class Cover(NamedTuple):
    """The windows over a sample: the adjoint of `SlidingWindow`."""

    window: SlidingWindow
    common: Index
    """The greatest common divisor of stride and dilation. Only its multiples lie under a tap."""
    tap_step: Index
    window_step: Index
    inverse: Index
    """The inverse of `window_step`, modulo `tap_step`."""

    @staticmethod
    def of(axis: Axis) -> "Cover":
        window = SlidingWindow.of(axis)._replace(before=int(axis.before))
        common = math.gcd(window.stride, window.dilation)
        tap_step, window_step = window.stride // common, window.dilation // common
        return Cover(window, *map(known, (common, tap_step, window_step, pow(window_step, -1, tap_step))))

    def run(self, sample: Index) -> SourceRun:
        window, place = self.window, sample + self.window.before
        tap = place // self.common % self.tap_step
        if not (isinstance(self.inverse, int) and self.inverse <= 1):
            tap = tap * self.inverse % self.tap_step
        last = (place - tap * window.dilation) // window.stride
        skipped = ceil_div(maximum(last + 1 - window.windows, 0), self.window_step)
        end = minimum(ceil_div(window.taps - tap, self.tap_step), ceil_div(maximum(last + 1, 0), self.window_step))
        length = where(place % self.common == 0, end - skipped, 0)
        return SourceRun(
            last - skipped * self.window_step, length, -self.window_step, tap + skipped * self.tap_step, self.tap_step
        )

    def longest(self) -> Index:
        return ceil_div(self.window.taps, self.tap_step)

    def period(self) -> Period:
        return Period(self.window.stride, 1)

    def pattern(self) -> "Cover":
        return self._replace(window=self.window._replace(windows=ENDLESS))

    def interior(self, windows: IndexRange | None = None) -> IndexRange:
        """Return the samples that lack none of their windows, and have none outside `windows`."""
        size, count, taps, stride, dilation, before, _ = self.window
        windows = IndexRange(0, count) if windows is None else windows
        first = (windows.start - 1) * stride + dilation * (taps - 1) + 1
        return IndexRange(int(maximum(first - before, 0)), minimum(windows.stop * stride - before, size))


class Adaptive(NamedTuple):
    """The samples under a window of an adaptive pool. With its two sizes exchanged, it is its own adjoint."""

    size: Index
    results: Index

    def run(self, window: Index) -> SourceRun:
        first = window * self.size // self.results
        return SourceRun(first, ceil_div((window + 1) * self.size, self.results) - first)

    def longest(self) -> Index:
        return ceil_div(self.size, self.results) + 1

    def period(self) -> Period:
        return NO_PERIOD
