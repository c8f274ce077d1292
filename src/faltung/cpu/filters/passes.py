"""One pass of a filter over a dense box in scratch.

Along an outer axis, a pass works on `rows` of flat `length`, which lie `step` apart. Along the last axis everything is
one flat run, in which taps lie a pixel apart. Each may write up to `TILE` rows or vectors too many.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.chain import Chain, Ref
from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.filters import FilterPass
from faltung.cpu.filters.blocks import footprint_of
from faltung.cpu.jit import Index, Kernel, Known, Pointer, Value, ceil_div, convert, minimum, routine
from faltung.cpu.micro.dot import PLAIN
from faltung.cpu.micro.functions import evaluate
from faltung.cpu.micro.gemm import KC
from faltung.cpu.micro.offsets import Offsets, outer_sum
from faltung.cpu.micro.stencil import StencilArgs, StencilTile, sum_tile
from faltung.cpu.runtime.memory import table

TILE = 8
_CHAINS = 5, 3, 1
_BUNDLE = 4
_RADIX, _WIDEST_PARTIAL = 4, 16
_LONGEST_NARROW_SUM = 1500


class WeightedPass(NamedTuple):
    line: StencilTile
    weights: Pointer
    chains: tuple[Offsets, ...]
    tap_stride: Index
    step: Index | None
    """The stride between rows, if a tile runs down them."""

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        _weigh(k, self, target, source, rows, length)


@routine
def _weigh(k: Kernel, job: WeightedPass, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
    lanes = k.lanes(source.dtype)
    spacing = lanes if job.step is None else job.step
    stencil = StencilArgs(
        source, job.weights, None, target, 1, (0,) * 4, job.chains[0], (spacing,) * 2, job.chains, job.tap_stride
    )
    for row in [0] if job.step is None else k.range(0, rows, TILE, nonempty=True):
        for at in k.range(0, length, lanes * (TILE if job.step is None else 1), nonempty=True):
            sum_tile(k, job.line, stencil, [0] * 4, at + row * spacing, at + row * spacing)


def weighted(
    filter_pass: FilterPass, weights: Pointer, order: np.ndarray, strides: Sequence[Index], axis: int, lanes: int
) -> WeightedPass:
    """Plan a weighted sum. Taps that lie as far apart as a tile's outputs form chains, which share their loads.

    `order` has the place of each tap among the weights.
    """
    is_last = axis == len(strides) - 1
    skip = 1 if not is_last else lanes // strides[-1] if lanes % strides[-1] == 0 else filter_pass.taps[-1]
    numbers = np.arange(math.prod(filter_pass.taps)).reshape(filter_pass.taps)
    counts, heads = np.frombuffer(filter_pass.footprint or b"", bool), {length: list[int]() for length in _CHAINS}
    for line in np.moveaxis(numbers, axis, -1).reshape(-1, filter_pass.taps[axis]):
        for taps in (line[start::skip].tolist() for start in range(min(skip, len(line)))):
            at = 0
            while at < len(taps):
                length = next((n for n in _CHAINS if at + n <= len(taps) and counts[taps[at : at + n]].all()), 0)
                heads.get(length, []).append(taps[at])
                at += length or 1
    places = _tap_offsets(filter_pass, strides)
    chains = tuple(
        Offsets.of(order.ravel()[np.array(each, int)], places[np.array(each, int)]) for each in heads.values()
    )
    tile = StencilTile(PLAIN[weights.dtype], TILE, _CHAINS, along_channels=False, subtotals=bool(counts.sum() > 2 * KC))
    tap_stride = skip * int(np.diff(order, axis=axis).max(initial=0))
    return WeightedPass(tile, weights, chains, tap_stride, None if is_last else strides[axis])


def joiner(kind: str) -> Callable[[Value, Value], Value]:
    chain = Chain(2).then(kind, Ref(1))
    return lambda a, b: evaluate(chain, [a, b], a.dtype)


@routine
def _join(
    k: Kernel, kind: str, target: Pointer, groups: tuple[tuple[Pointer, Pointer, Index], ...], length: Index
) -> None:
    """Join runs. Each group has an array, where its runs start in that, and their number. The first is not empty."""
    lanes, join, (source, places, _) = k.lanes(target.dtype), joiner(kind), groups[0]
    for at in k.range(0, length, _BUNDLE * lanes, nonempty=True):
        totals = [k.variable((source + (at + places[0])).vector(n * lanes)) for n in range(_BUNDLE)]
        for group, (array, starts, count) in enumerate(groups):
            for number in k.range(int(group == 0), count):
                run = array + (at + starts[number])
                for n, total in enumerate(totals):
                    total.value = join(total.value, run.vector(n * lanes))
        for n, total in enumerate(totals):
            target[at + n * lanes] = total.value


@routine
def _slide(k: Kernel, job: "SlidingPass", target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
    """Slide a window by van Herk's method: it is the end of one stretch of `taps` rows and the start of the next."""
    (kind, lanes, taps, step, _), dtype = job, source.dtype
    join, total_type = joiner(kind), FLOAT64 if job.is_long and kind == "add" and dtype == FLOAT32 else dtype

    def load(pointer: Pointer, row: Index) -> Value:
        return convert(pointer.vector(row * step, lanes), total_type)

    for first in k.range(0, rows, taps, nonempty=True):
        count = minimum(taps, rows - first)
        for at in k.range(first * step, first * step + length, lanes, nonempty=True):
            samples, results = source + at, target + at
            total = k.variable(load(samples, taps - 1))
            for done in k.range(1, taps + 1, nonempty=True):
                row = taps - done
                with k.when(done > 1):
                    total.value = join(total.value, load(samples, row))
                with k.when(row < count):
                    results[row * step] = convert(total.value, dtype)
            total.value = load(samples, minimum(taps, taps + count - 2))
            for row in k.range(1, count):
                with k.when(row > 1):
                    total.value = join(total.value, load(samples, taps + row - 1))
                results[row * step] = join(results.vector(row * step, lanes), convert(total.value, dtype))


@routine
def _join_raised(k: Kernel, job: "RaisedPass", target: Pointer, source: Pointer, length: Index) -> None:
    lanes, join = k.lanes(target.dtype), joiner(job.kind)

    def raised_samples(at: Index, tap: Index) -> list[Value]:
        weight, offset = job.taps.pair(tap)
        return [(source + (at + offset)).vector(n * lanes) + job.heights[weight] for n in range(_BUNDLE)]

    for at in k.range(0, length, _BUNDLE * lanes, nonempty=True):
        totals = list(map(k.variable, raised_samples(at, 0)))
        for tap in k.range(1, job.taps.length):
            for total, samples in zip(totals, raised_samples(at, tap), strict=True):
                total.value = join(total.value, samples)
        for n, total in enumerate(totals):
            target[at + n * lanes] = total.value


class RaisedPass(NamedTuple):
    """The maximum or minimum of the samples plus a height for each tap: morphology by a structure that is not flat."""

    kind: str
    heights: Pointer
    taps: Offsets
    """Into the heights and into the source."""
    step: Index

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        _join_raised(k, self, target, source, (rows - 1) * self.step + length)


class JoiningPass(NamedTuple):
    """A sum, maximum or minimum that takes its taps one by one, from a table of their offsets."""

    kind: str
    places: Pointer
    number: Index
    step: Index

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        _join(k, self.kind, target, ((source, self.places, self.number),), (rows - 1) * self.step + length)


class SlidingPass(NamedTuple):
    """A sum, maximum or minimum of a long window along an outer axis."""

    kind: str
    lanes: int
    taps: Index
    step: Index
    is_long: bool
    """Whether a running sum in float32 would lose too many digits."""

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        _slide(k, self, target, source, rows, length)


class StackedPass(NamedTuple):
    """A sum, maximum or minimum of a long window along a row, from partial windows of 4 and of 16 pixels."""

    kind: str
    partials: tuple[JoiningPass, ...]
    """Each makes the next wider partial windows from the last."""
    sliding: SlidingPass | None
    """Joins the widest partial windows, if there are many."""
    parts: tuple[tuple[Known, Index, Pointer, Index], ...]
    """What makes up a window: the number of a run, an offset in it, and a table of further offsets with its length."""
    spare: Pointer
    pitch: Index
    """The distance between the runs in `spare`, which follow the source in their numbering."""
    reach: Index

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        runs = [source, *(self.spare + n * self.pitch for n in range(len(self.partials) + 1))]
        for number, partial in enumerate(self.partials):
            partial(k, runs[number + 1], runs[number], 1, length + self.reach)
        if self.sliding:
            self.sliding(k, runs[-1], runs[-2], ceil_div(length, self.sliding.step), self.sliding.step)
        groups = tuple((runs[run] + offset, starts, count) for run, offset, starts, count in self.parts)
        _join(k, self.kind, target, groups, length)


def _tap_offsets(filter_pass: FilterPass, strides: Sequence[Index]) -> Any:
    return outer_sum([np.arange(taps) * stride for taps, stride in zip(filter_pass.taps, strides, strict=True)])


def raised(
    filter_pass: FilterPass, heights: Pointer, order: np.ndarray, strides: Sequence[Index], axis: int
) -> RaisedPass:
    counts = footprint_of(filter_pass).ravel()
    taps = Offsets.of(order.ravel()[counts], _tap_offsets(filter_pass, strides)[counts])
    return RaisedPass(filter_pass.kind, heights, taps, strides[axis])


def joined(filter_pass: FilterPass, strides: Sequence[Index], axis: int) -> JoiningPass:
    places = _tap_offsets(filter_pass, strides)[footprint_of(filter_pass).ravel()]
    return JoiningPass(filter_pass.kind, table(places), len(places), strides[axis])


def sliding(kind: str, lanes: int, taps: Index, step: Index) -> SlidingPass:
    return SlidingPass(kind, Known(lanes), taps, step, bool(taps > _LONGEST_NARROW_SUM))


def stacked(filter_pass: FilterPass, pixel: int, spare: Pointer, pitch: Index) -> StackedPass:
    """Plan a long window along a row, whose length may be symbolic. `spare` has room for three runs."""
    kind, taps = filter_pass.kind, filter_pass.taps[-1]
    widths = [1, _RADIX, _WIDEST_PARTIAL] if taps >= 2 * _WIDEST_PARTIAL else [1, _RADIX]
    starts = [table(np.arange(2 * _RADIX) * width * pixel) for width in widths]
    partials = tuple(JoiningPass(kind, each, _RADIX, 0) for each in starts[:-1])
    widest, whole, slides = len(widths) - 1, taps // widths[-1], taps >= 2 * _RADIX * _WIDEST_PARTIAL
    parts = [(widest + 1, 0, starts[-1], 1) if slides else (widest, 0, starts[-1], whole)]
    if kind == "add":
        for run in reversed(range(widest)):
            rest = taps % widths[run + 1]
            parts.append((run, (taps - rest) * pixel, starts[run], rest // widths[run]))
    else:  # An extreme may see a sample twice.
        parts.append((widest, (taps - widths[-1]) * pixel, starts[-1], 1))
    slid = sliding(kind, _WIDEST_PARTIAL, whole, _WIDEST_PARTIAL * pixel) if slides else None
    numbered = tuple((Known(run), offset, offsets, count) for run, offset, offsets, count in parts)
    return StackedPass(kind, partials, slid, numbered, spare, pitch, (taps - 1) * pixel)
