"""The schedule of filters whose vectors run along rows.

A band of a few rows at a time goes through every pass and on to the result, so that what lies between passes stays in
the first- or second-level cache.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from faltung.core.dtypes import is_float
from faltung.core.filters import FEW_TAPS, FilterPass, FilterProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit
from faltung.cpu.filters import chords, passes
from faltung.cpu.filters.blocks import ONE_CHANNEL, FilterAxis, FilterSchedule, filter_axes, footprint_of, in_box
from faltung.cpu.filters.passes import TILE
from faltung.cpu.filters.sort_keys import ToSortKeys
from faltung.cpu.filters.sorting_network import network_pass
from faltung.cpu.jit import Index, Kernel, Known, Pointer, ceil_div, clamp, dot, maximum, minimum, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View, padded_pitch
from faltung.cpu.runtime.memory import Arena

# An unfiltered innermost axis up to this long is colour, say, and a filtered one this short would leave rows empty.
_MOST_CHANNELS, _SHORT_ROW = 16, 8
# A block is this many times as long as its halo, or at least this long.
_PER_HALO, _LEAST_ROWS, _LEAST_ROW = 4, 32, 256
_LEAST_BLOCKS = 16
_MOST_NETWORK_TAPS, _LEAST_NETWORK_OUTPUTS = 27, 1 << 17


class _PassStep(NamedTuple):
    """One pass over a band."""

    run: Any
    target: Pointer
    source: Pointer | None
    """None for the patch."""
    axis: int
    """The first axis along which the pass's window extends."""
    halos: tuple[Index, ...]
    """What later passes still need along each axis."""

    def __call__(self, k: Kernel, patch: View, box: Sequence[Index]) -> None:
        source, strides, is_last = self.source or patch.pointer, patch.strides, self.axis == len(box) - 1
        counts = [n + halo for n, halo in zip(box, self.halos, strict=True)]
        # Along the last axis, a plane's rows are one flat run.
        outer = self.axis - is_last
        flat = outer + (not is_last)
        length = dot([n - 1 for n in counts[flat:]], strides[flat:-1]) + strides[-2]
        for indices in k.grid(counts[:outer]):
            offset = dot(indices, strides[:outer])
            self.run(k, self.target + offset, source + offset, 1 if is_last else counts[self.axis], length)


def _arrange(axes: list[FilterAxis]) -> tuple[list[FilterAxis], list[FilterAxis], FilterAxis]:
    """Divide the axes into those of the batch, those of a block, and that of a pixel's channels."""
    channels = ONE_CHANNEL
    if len(axes) > 1 and not axes[-1].halo and axes[-1].size <= _MOST_CHANNELS:
        channels = axes.pop()
    if len(axes) > 1 and axes[-1].size < _SHORT_ROW <= axes[-2].size:
        axes[-2:] = axes[-1], axes[-2]
    *outer, row = axes or [FilterAxis()]
    box = [axis for axis in outer if axis.halo] or outer[-1:] or [FilterAxis()]
    return [axis for axis in outer if not any(axis is each for each in box)], [*box, row], channels


def _splits(box: Sequence[FilterAxis], channels: int, room: int, band: Index) -> list[EvenSplit]:
    """Split the axes of a block so that its patch has about `room` elements."""
    lengths = [
        maximum(_PER_HALO * axis.halo // max(len(box) - 1 - n, 1), _LEAST_ROWS) for n, axis in enumerate(box[:-1])
    ]
    lengths[0] = round_up(lengths[0], band) if box[0].halo else 1
    spans = [minimum(n, axis.outputs) + axis.halo for n, axis in zip(lengths, box, strict=False)]
    row = maximum(room // (math.prod(spans) * channels) - box[-1].halo, maximum(_PER_HALO * box[-1].halo, _LEAST_ROW))
    row = minimum(row, maximum(room // (TILE * channels), _PER_HALO * box[-1].halo))
    inner = [
        EvenSplit.of(axis.outputs, ceil_div(axis.outputs, n), 16 if axis is box[-1] else TILE)
        for axis, n in zip(box[1:], [*lengths[1:], row], strict=True)
    ]
    slab = math.prod(split.extent + axis.halo for split, axis in zip(inner, box[1:], strict=True)) * channels
    rows = clamp(ceil_div(box[0].outputs, _LEAST_BLOCKS), lengths[0], maximum(room // slab - box[0].halo, lengths[0]))
    blocks = ceil_div(box[0].outputs, maximum(rows, 4096 // slab))
    return [EvenSplit.of(box[0].outputs, blocks, band if box[0].halo else 1), *inner]


def _slides(filter_pass: FilterPass) -> bool:
    return filter_pass.footprint is None and any(taps > FEW_TAPS for taps in filter_pass.taps)


def _first_axis(filter_pass: FilterPass) -> int:
    return next((axis for axis, taps in enumerate(filter_pass.taps) if taps > 1), len(filter_pass.taps) - 1)


def _suits_network(box: Sequence[FilterAxis], outputs: Index) -> bool:
    """Whether an extreme is worth one pass that is compiled for its window, and shares loads between rows."""
    return (
        box[0].halo > 0
        and math.prod(axis.halo + 1 for axis in box) <= _MOST_NETWORK_TAPS
        and outputs >= _LEAST_NETWORK_OUTPUTS
    )


def _operations(filter_pass: FilterPass) -> int:
    """Estimate the instructions for each vector of outputs."""
    return 12 if _slides(filter_pass) else math.prod(filter_pass.taps) * (4 if filter_pass.kind == "rank" else 1)


class _PassPlanner(NamedTuple):
    """Turns passes into steps. Its buffers each hold a band: the terms, what lies between passes, partial windows."""

    start: Pointer
    pitch: Index
    strides: Sequence[Index]
    numbers: Pointer
    lanes: int
    terms: int
    by_network: bool

    def buffer(self, number: int) -> Pointer:
        return self.start + number * self.pitch

    def steps(
        self, term: Sequence[tuple[FilterPass, np.ndarray]], result: int, box: Sequence[FilterAxis]
    ) -> Iterator[_PassStep]:
        halos, source, spare = [axis.halo for axis in box], None, self.buffer(self.terms + len(term) - 1)
        for number, (each, indices) in enumerate(term):
            halos = [halo - (taps - 1) for halo, taps in zip(halos, each.taps, strict=True)]
            target = self.buffer(result if number == len(term) - 1 else self.terms + number)
            yield _PassStep(self._emitter(each, indices, spare), target, source, Known(_first_axis(each)), tuple(halos))
            source = target

    def _emitter(self, each: FilterPass, indices: np.ndarray, spare: Pointer) -> Any:
        axis = _first_axis(each)
        if self.by_network:
            return network_pass(each, self.strides, axis)
        if each.first_weight is not None:
            weights = self.numbers + each.first_weight
            if each.kind == "weighted":
                return passes.weighted(each, weights, indices, self.strides, axis, self.lanes)
            return passes.raised(each, weights, indices, self.strides, axis)
        if not _slides(each):
            return passes.joined(each, self.strides, axis)
        if axis < len(self.strides) - 1:
            return passes.sliding(each.kind, self.lanes, each.taps[axis], self.strides[axis])
        return passes.stacked(each, self.strides[-1], spare, self.pitch)


def banded_schedule(problem: FilterProblem, numbers: Pointer, scratch: Arena) -> FilterSchedule:
    (batch, box, pixel), dtype, machine = _arrange(filter_axes(problem)), problem.arithmetic.dtype, current_machine()
    channels, lanes = int(pixel.size), machine.target.lanes(dtype)
    terms = [
        sorted((in_box(each, box) for each in term), key=lambda each: _first_axis(each[0])) for term in problem.terms
    ]
    first = terms[0][0][0]
    is_flat_extreme = first.kind in ("maximum", "minimum") and first.first_weight is None
    by_network = first.kind == "rank"
    if is_flat_extreme and len(terms) == 1 and _suits_network(box, problem.result.size):
        window = reduce(np.logical_and, (footprint_of(each) for each, _ in terms[0]))
        first, by_network = first._replace(taps=window.shape, footprint=window.tobytes()), True
        terms = [[(first, terms[0][0][1])]]
    widths = chords.choose_widths(footprint_of(first)) if is_flat_extreme and first.footprint and not by_network else ()

    band = round_up(TILE, first.taps[0]) if _slides(first) else TILE
    room = machine.second_level_bytes * 3 // 8 // dtype.itemsize // (1 + len(widths))
    splits = _splits(box, channels, room, band)
    spans = [split.extent + axis.halo for split, axis in zip(splits, box, strict=True)]
    *strides, _ = TensorDesc.dense([*spans[:-1], padded_pitch(spans[-1] * channels, dtype)], dtype).strides
    strides.append(channels)
    band = minimum(band, splits[0].extent)
    # Tiles reach beyond a box, along any axis that they run down.
    slack = TILE * (strides[0] if box[0].halo else 0) + (TILE + 2) * lanes + chords.WIDEST * channels
    pitch, plane = (round_up(rows * strides[0] + slack, lanes) for rows in (band, spans[0]))
    buffers = max(map(len, terms)) - 1 + len(terms) + 3 * any(_slides(term[-1][0]) for term in terms)
    planes = (1 + len(widths)) * plane
    patch = scratch.take(planes + buffers * pitch, dtype)

    planner = _PassPlanner(patch + planes, pitch, strides, numbers, lanes, len(terms), by_network)
    steps = tuple(step for number, term in enumerate(terms) for step in planner.steps(term, number, box))
    preparations: tuple[Any, ...] = (ToSortKeys(),) if first.kind == "rank" and is_float(dtype) else ()
    if widths:
        preparations, run = chords.plan_chords(first, widths, strides, plane, _first_axis(first))
        steps = (steps[0]._replace(run=run),)
    operations = sum(_operations(each) for term in terms for each, _ in term)
    return FilterSchedule(
        batch,
        box,
        pixel,
        splits,
        band,
        View(patch, (*strides, 1)),
        planes + buffers * pitch,
        preparations,
        steps,
        [planner.buffer(number) for number in range(len(terms))],
        problem.result.size * (operations + 16) // lanes,
    )
