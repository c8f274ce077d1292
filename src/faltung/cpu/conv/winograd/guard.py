"""The accuracy guard of Winograd: it finds the outputs that the transforms would spoil.

A transform mixes all samples of a tile, so each leaves its rounding error, and its NaN, in all of the tile's outputs.
A sample's magnitude is what it contributes: its size times that of its channel's weights. An output is *blank* if its
window holds only zeros, and *flagged* if its tile's largest magnitude dwarfs its window's. Blank outputs are set to
the bias, and flagged ones are computed by direct summation.

Sums of whole numbers must be exact. If weights and patch are whole, the outputs are rounded where the error is known to
be below one half. Otherwise all of them are flagged.
"""

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT64, INT64, DType
from faltung.cpu.blocks.blocking import unravel
from faltung.cpu.blocks.pack import Patch
from faltung.cpu.conv.whole_numbers import are_whole
from faltung.cpu.conv.winograd.tiling import AxisTiling, Nest
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    ceil_div,
    clamp,
    convert,
    dot,
    maximum,
    minimum,
    routine,
    where,
)
from faltung.cpu.micro.magnitudes import doublings, integer_type, largest, measure, power_of_two, widen
from faltung.cpu.micro.offsets import Offsets
from faltung.cpu.runtime.memory import Arena

# All in powers of two. At this ratio of a tile to a window, the output keeps about five digits in float32.
_DWARFS = 6
# A channel whose taps are within this ratio of each other counts as even.
_EVEN = 2
# A group's largest weight has this scale, and none has less than 1, so that only zeros have no magnitude.
_TOP_SCALE = 30
# Between these limits, for a group's largest weight and for magnitudes, no transform overflows or loses digits.
_WEIGHT_LIMITS = -40, 40
_SAMPLE_LIMITS = -30, 85


class Balance(enum.IntEnum):
    """How evenly the taps of a group's weights heed each input channel."""

    EVEN = 0
    LOPSIDED = 1
    """Some tap all but ignores a channel that other taps heed."""
    UNFIT = 2
    """The weights are so large or small that a transform could overflow or underflow."""


class ChannelScales(NamedTuple):
    """The sizes of the weights: for each group, a row with a number for each input channel."""

    loudest: Pointer
    """The channel's largest weight: by this much a sample disturbs its tile."""
    faintest: Pointer
    """The least that a sample of the channel is sure to contribute to a window."""
    pitch: Index
    balances: Pointer
    roundable: Pointer
    """For each group: the magnitude below which errors stay under one half, or 0 unless its weights are whole."""


class WeightPeaks(NamedTuple):
    """The largest weights of each panel, with the axes (group, panel, tap, input), in rows of `ChannelScales.pitch`."""

    magnitudes: Pointer
    panels: Index
    taps: Index
    fractional: Pointer
    """For each group and each of its `parts`: 1 if some weight is not whole."""
    parts: Index
    worst_error: Pointer
    """`Nest.worst_error`."""


@routine
def weigh_channels(k: Kernel, group: Value, job: tuple[WeightPeaks, ChannelScales]) -> None:
    """Fill in a group's scales from the peaks of its weights."""
    peaks, scales = job
    dtype, pitch = scales.loudest.dtype, scales.pitch
    lanes, panel = k.lanes(dtype), peaks.taps * pitch
    by_tap = peaks.magnitudes + group * peaks.panels * panel
    widen(k, by_tap, by_tap, panel, peaks.panels, panel)
    top, lopsided = largest(k, by_tap, panel), k.variable(False)
    least, most = (power_of_two(limit, dtype) for limit in _WEIGHT_LIMITS)
    unit = 2.0**_TOP_SCALE / clamp(top, least, most).bits(dtype)
    for at in k.range(0, pitch, lanes, nonempty=True):
        high, low = k.variable(by_tap.vector(at)), k.variable(by_tap.vector(at))
        for tap in k.range(at, panel, pitch, nonempty=True):
            high.value, low.value = maximum(high.value, by_tap.vector(tap)), minimum(low.value, by_tap.vector(tap))
        loudest = maximum(high.value.bits(dtype) * unit, 1)
        faintest = clamp(low.value.bits(dtype) * unit * 2.0**_EVEN, 1, loudest)
        scales.loudest[group * pitch + at], scales.faintest[group * pitch + at] = loudest, faintest
        lopsided.value |= (faintest < loudest).any()
    unfit = (top >= most) | ((top > 0) & (top < least))
    scales.balances[group] = where(unfit, Balance.UNFIT, where(lopsided.value, Balance.LOPSIDED, Balance.EVEN))
    fractional = k.variable(0)
    for part in k.range(peaks.parts, nonempty=True):
        fractional.value |= peaks.fractional[group * peaks.parts + part]
    roundable = convert(convert(unit, FLOAT64) * 0.5 / peaks.worst_error[0], dtype)
    scales.roundable[group] = where(fractional.value == 0, roundable.bits(scales.roundable.dtype), 0)


class _GuardAxis(NamedTuple):
    phases: Index
    windows: Offsets
    """For each phase: the first sample of its window, and their number."""
    down: Index
    grids: Index
    multiple: Index
    tile_samples: Index
    stride: Index
    """The distance between samples, in a patch of one number for each pixel."""
    sums_stride: Index

    @staticmethod
    def of(tiling: AxisTiling, stride: Index, sums_stride: Index) -> "_GuardAxis":
        dim = tiling.dim
        shifts = [[dim.offset(tap) for tap in dim.phase_taps(phase)] for phase in range(dim.up)]
        windows = Offsets.of([min(each, default=0) for each in shifts], [len(each) for each in shifts])
        samples = tiling.samples(tiling.multiple) // tiling.grids
        return _GuardAxis(dim.up, windows, dim.down, tiling.grids, tiling.multiple, samples, stride, sums_stride)


class AccuracyGuard(NamedTuple):
    """What `flag_outputs` needs to judge a patch, and the lists that it leaves."""

    axes: tuple[_GuardAxis, ...]
    pixel: Index
    """The stride of the patch's last axis."""
    channels: Index
    scales: ChannelScales
    loudest: Pointer
    windows: Pointer
    faintest: Pointer
    """Scratch for a magnitude at each pixel."""
    lists: Pointer
    capacity: Index
    """Each phase has room for this many positions. The flagged ones start it, and the blank ones end it."""
    lengths: Pointer
    """The numbers of flagged and of blank positions: over all phases, then for each."""
    rounds: Pointer
    """1 if the outputs of the patch are to be rounded to whole numbers."""

    @staticmethod
    def plan(
        arena: Arena,
        nest: Nest,
        scales: ChannelScales,
        patch: Patch,
        extents: Sequence[Index],
        in_sums: Sequence[Index],
    ) -> "AccuracyGuard":
        c, lengths = nest.c, [runs.length for runs in patch.runs]
        strides = [math.prod(lengths[number + 1 :]) for number in range(len(lengths))]
        loudest, windows, faintest = (arena.take(math.prod(lengths) + c.lanes, integer_type(c.dtype)) for _ in range(3))
        return AccuracyGuard(
            tuple(map(_GuardAxis.of, nest.axes, strides, in_sums)),
            patch.view.strides[-1],
            c.inputs,
            scales,
            loudest,
            windows,
            faintest,
            arena.take(2 * c.phases * math.prod(extents), INT64),
            math.prod(extents),
            arena.take(2 * (1 + c.phases), INT64),
            arena.take(1, INT64),
        )

    @property
    def phases(self) -> Index:
        return math.prod(axis.phases for axis in self.axes)

    @property
    def rejected(self) -> Value:
        """How many outputs of a channel are flagged or blank."""
        return self.lengths[0] + self.lengths[1]

    def positions(self, phase: Index) -> tuple[Offsets, Offsets]:
        """Return the flagged and the blank positions, as offsets into the patch and into the phase's sums."""
        room = Offsets(self.lists, 0).part(phase * self.capacity, self.capacity)
        flagged, blank = Offsets(self.lengths, 0).pair(1 + phase)
        return room.part(0, flagged), room.part(self.capacity - blank, blank)


def _indices(k: Kernel, counts: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
    for index in k.range(counts[0], nonempty=True):
        for inner in _indices(k, counts[1:]) if counts[1:] else [()]:
            yield index, *inner


def _measure_windows(k: Kernel, guard: AccuracyGuard, magnitudes: Pointer, pixels: Index, phase: Index) -> None:
    """Leave the largest magnitude of each window where its position's samples start."""
    for axis, number in zip(guard.axes[1:], unravel(phase, [axis.phases for axis in guard.axes[1:]]), strict=True):
        first, taps = axis.windows.pair(number)
        pixels -= (first + maximum(taps - 1, 0) * axis.grids) * axis.stride
        widen(k, guard.windows, magnitudes + first * axis.stride, pixels, taps, axis.grids * axis.stride)
        magnitudes = guard.windows


def _measure_tile(k: Kernel, guard: AccuracyGuard, position: Sequence[Index]) -> Value:
    """The largest magnitude that the transforms mix into this position."""
    (batch, *axes), found = guard.axes, k.variable(k.constant(0, guard.loudest.dtype))
    starts = [
        (at - at % axis.multiple + at % axis.grids) * axis.down for at, axis in zip(position[1:], axes, strict=True)
    ]
    corner = guard.loudest + (position[0] * batch.stride + dot(starts, [axis.stride for axis in axes]))
    for sample in _indices(k, [axis.tile_samples for axis in axes]):
        found.value = maximum(found.value, corner[dot(sample, [axis.grids * axis.stride for axis in axes])])
    return found.value


def _is_flagged(window: Value, surroundings: Value, dtype: DType) -> Value:
    least, most = (power_of_two(limit, dtype) for limit in _SAMPLE_LIMITS)
    dwarfed = maximum(surroundings - doublings(_DWARFS, dtype), least)
    return window <= where(surroundings < most, dwarfed, np.iinfo(window.dtype).max)


def _suspects(
    k: Kernel, guard: AccuracyGuard, counts: Sequence[Index], top: Value, dtype: DType
) -> Iterator[tuple[tuple[Index, ...], Index]]:
    """The positions that the patch's largest magnitude would dwarf, with their pixels. Most vectors have none."""
    *outer, last = guard.axes
    run = ceil_div(k.index(k.lanes(dtype)), last.down)
    for row in _indices(k, counts[:-1]):
        start = dot(row, [axis.down * axis.stride for axis in outer])
        for first in k.range(0, counts[-1], run, nonempty=True):
            with k.when(_is_flagged(guard.windows.vector(start + first * last.down), top, dtype).any()):
                for at in k.range(first, minimum(first + run, counts[-1]), nonempty=True):
                    with k.when(_is_flagged(guard.windows[start + at * last.down], top, dtype)):
                        yield (*row, at), start + at * last.down


@routine
def flag_outputs(k: Kernel, guard: AccuracyGuard, patch: Pointer, group: Index, counts: tuple[Index, ...]) -> None:
    """List the flagged and the blank outputs among the first `counts` positions of a patch."""
    axes, scales, dtype = guard.axes, guard.scales, patch.dtype
    pixels, balance, row = counts[0] * axes[0].stride, scales.balances[group], group * scales.pitch
    measure(k, guard.loudest, pixels, patch, guard.pixel, guard.channels, scales.loudest + row)
    lopsided, unfit = balance == Balance.LOPSIDED, balance == Balance.UNFIT
    with k.when(lopsided):
        measure(k, guard.faintest, pixels, patch, guard.pixel, guard.channels, scales.faintest + row)
    sure = k.pointer(where(lopsided, guard.faintest.address(), guard.loudest.address()), guard.loudest.dtype)
    loudest, is_whole = largest(k, guard.loudest, pixels), k.variable(False)
    with k.when(scales.roundable[group] > 0):
        is_whole.value = are_whole(k, patch, guard.channels, pixels, guard.pixel)
    unfit |= is_whole.value & (loudest >= scales.roundable[group])
    guard.rounds[0] = convert(is_whole.value & ~unfit, INT64)
    top = where(unfit, np.iinfo(sure.dtype).max, loudest)
    guard.lengths[0] = guard.lengths[1] = 0
    for phase in k.range(guard.phases, nonempty=True):
        _measure_windows(k, guard, sure, pixels, phase)
        room, flagged, blank = guard.lists + 2 * phase * guard.capacity, k.variable(0), k.variable(0)
        for position, pixel in _suspects(k, guard, counts, top, dtype):
            window = guard.windows[pixel]
            is_blank, is_flagged = (window == 0) & ~unfit, k.variable(unfit)
            with k.when((window != 0) & ~unfit):
                is_flagged.value = _is_flagged(window, _measure_tile(k, guard, position), dtype)
            entry = room + 2 * where(is_blank, guard.capacity - 1 - blank.value, flagged.value)
            entry[0], entry[1] = pixel * guard.pixel, dot(position, [axis.sums_stride for axis in axes])
            flagged.value += convert(is_flagged.value, INT64)
            blank.value += convert(is_blank, INT64)
        for number, length in enumerate((flagged.value, blank.value)):
            guard.lengths[2 * (1 + phase) + number] = length
            guard.lengths[number] += length
