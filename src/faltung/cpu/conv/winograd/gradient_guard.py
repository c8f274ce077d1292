"""The accuracy guard of a weight gradient by Winograd: it checks the sums afterwards, and mends them.

A transform mixes a tile's samples, so a result's error follows its *level*: the product of two norms, one for its
input channel and one for its output channel. That is harmless if the magnitudes of its own terms add up to as much.
Results that are small beside their level, and a few others as spot checks, are therefore summed term by term, until
their magnitudes clear them or their direct summation is complete.
"""

import math
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT64, INT64, DType
from faltung.cpu.blocks.split_k import BoxRange, DirectSummation
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    convert,
    current_target,
    maximum,
    minimum,
    round_up,
    routine,
    where,
)
from faltung.cpu.micro.copy import fill
from faltung.cpu.micro.magnitudes import integer_type, power_of_two
from faltung.cpu.micro.offsets import Offsets
from faltung.cpu.runtime.memory import Arena

# A norm is the 4-norm of the peaks of so many samples each. On random data a level is then 1.3 times a result.
_PEAK_SAMPLES = 8
# By the type's size: a peak counts as at least this power of two, so that neither a power nor a level underflows.
_FAINTEST = {4: -58, 8: -200}
# The parts of its level that the magnitudes of any result's terms must reach, and those of a spot check.
_ANY, _SPOT = 1 / 256, 1 / 4
# Summing more than one result in so many term by term could take longer than direct summation of all.
_RESULTS_PER_CHECK = 32
# The errors that the spot checks may find, beside their magnitudes, in units of the type's precision.
_TOLERATED = 24

_Word = IntEnum("_Word", "X GRADIENT SUM NEEDED TOTAL MAGNITUDE", start=0)


class GradientGuard(NamedTuple):
    powers: tuple[Pointer, Pointer]
    """The fourth powers of the norms of the inputs, and of the outputs."""
    norms: tuple[Pointer, Pointer]
    checks: Pointer
    """The results that are summed term by term, each as the words of `_Word`."""
    capacity: Index
    tally: Pointer
    """The number of checks, and how many of them are still open."""

    @staticmethod
    def plan(arena: Arena, dtype: DType, outputs: int, channels: int, taps: int) -> "GradientGuard":
        sizes = [round_up(count, current_target().lanes(dtype)) for count in (channels, outputs)]
        powers, norms = (tuple(arena.take(n, each) for n in sizes) for each in (FLOAT64, dtype))
        capacity = 2 * max(sizes) + outputs * channels * taps // _RESULTS_PER_CHECK
        return GradientGuard(powers, norms, arena.take(capacity * len(_Word), INT64), capacity, arena.take(2, INT64))  # type: ignore[arg-type]

    def weigh(self, k: Kernel, span: BoxRange, add: Value) -> None:
        """Add the box that is in the patches to the channels' norms."""
        _, outputs, channels = span.channels
        for patch, powers, count in zip(span.patches, self.powers, (channels, outputs), strict=True):
            samples = math.prod(runs.length for runs in patch.runs)
            with k.when(add == 0):
                fill(k, powers, round_up(count, k.lanes(patch.view.pointer.dtype)), k.constant(0, FLOAT64))
            _add_powers(k, powers, count, patch.view.pointer, samples, patch.view.strides[-1])

    def passes(self, k: Kernel, span: BoxRange, terms: DirectSummation) -> Value:
        """Mend the sums and return true, or return false if they need direct summation."""
        job, (_, outputs, channels) = span.job, span.channels
        sums, taps = job.output.sums.pointer, math.prod(job.output.taps)
        _list_checks(k, self, sums, terms.rows, outputs, channels, k.index(taps))
        (x, gradient), is_sound = (patch.view.pointer for patch in span.patches), k.variable(False)
        with k.when(self.tally[0] <= self.capacity):
            # Backwards, since the last box is still in the patches.
            for back in k.range(span.last - span.first, nonempty=True):
                with k.when(self.tally[1] > 0):
                    positions = terms.positions.of_box(k, span.load(k, span.last - 1 - back))
                    _add_terms(k, self, x, gradient, positions)
            _mend(k, self, sums, maximum(outputs, channels))
            is_sound.value = self.tally[1] == 0
        return is_sound.value


@routine
def _add_powers(k: Kernel, powers: Pointer, channels: Index, patch: Pointer, samples: Index, pitch: Index) -> None:
    dtype, integers, lanes = patch.dtype, integer_type(patch.dtype), k.lanes(patch.dtype)
    faintest = power_of_two(_FAINTEST[dtype.itemsize], dtype)
    for first in k.range(0, samples, _PEAK_SAMPLES, nonempty=True):
        places = [patch + minimum(first + n, samples - 1) * pitch for n in range(_PEAK_SAMPLES)]
        for at in k.range(0, channels, lanes, nonempty=True):
            peak = reduce(maximum, (abs(place.vector(at)).bits(integers) for place in places))
            wide = convert(where(peak == 0, 0, maximum(peak, faintest)).bits(dtype), FLOAT64)
            square = wide * wide
            powers[at] = powers.vector(at, lanes) + square * square


def _numbers(check: Pointer) -> Pointer:
    return check.cast(FLOAT64)


@routine
def _list_checks(
    k: Kernel, guard: GradientGuard, sums: Pointer, rows: Offsets, outputs: Index, channels: Index, taps: Index
) -> None:
    lanes, count = k.lanes(sums.dtype), k.variable(0)
    for norms, powers, size in zip(guard.norms, guard.powers, (channels, outputs), strict=True):
        for at in k.range(0, size, lanes, nonempty=True):
            norms[at] = convert(k.intrinsic("sqrt", k.intrinsic("sqrt", powers.vector(at, lanes))), sums.dtype)

    def level(channel: Index, output: Index, result: Value) -> Value:
        """Return a result's level; NaN unless both are finite, so that every comparison fails."""
        product = guard.norms[1].vector(output, result.lanes) * guard.norms[0][channel]
        return product + (product * 0.0 + result * 0.0)

    def note(channel: Index, tap: Index, output: Index, part: float) -> None:
        with k.when(count.value < guard.capacity):
            check, (in_x, in_sums) = guard.checks + count.value * len(_Word), rows.pair(channel * taps + tap)
            check[_Word.X], check[_Word.GRADIENT], check[_Word.SUM] = in_x, output, in_sums + output
            _numbers(check)[_Word.NEEDED] = convert(level(channel, output, sums[in_sums + output]), FLOAT64) * part
            _numbers(check)[_Word.TOTAL] = _numbers(check)[_Word.MAGNITUDE] = 0
        count.value += 1

    for spot in k.range(maximum(outputs, channels), nonempty=True):
        note(spot % channels, spot % taps, spot % outputs, _SPOT)
    for tap, channel in k.grid([taps, channels]):
        row = sums + rows.pair(channel * taps + tap)[1]
        for at in k.range(0, outputs, lanes, nonempty=True):
            results = row.vector(at)
            for lane in k.lanes_where(~(abs(results) >= level(channel, at, results) * _ANY)):
                with k.when(at + lane < outputs):
                    note(channel, tap, at + lane, _ANY)
    guard.tally[0] = guard.tally[1] = count.value


@routine
def _add_terms(k: Kernel, guard: GradientGuard, x: Pointer, gradient: Pointer, positions: Offsets) -> None:
    """Add the terms of one box to each check that is still open."""
    still_open = k.variable(0)
    for number in k.range(guard.tally[0], nonempty=True):
        check = guard.checks + number * len(_Word)
        needed, total = _numbers(check)[_Word.NEEDED], k.variable(_numbers(check)[_Word.TOTAL])
        magnitude, step = k.variable(_numbers(check)[_Word.MAGNITUDE]), k.variable(0)
        with k.when(~(magnitude.value >= needed)):
            samples, gradients = x + check[_Word.X], gradient + check[_Word.GRADIENT]
            for again in k.loop():
                in_x, in_gradient = positions.pair(step.value)
                term = convert(samples[in_x], FLOAT64) * convert(gradients[in_gradient], FLOAT64)
                total.value, magnitude.value = total.value + term, magnitude.value + abs(term)
                step.value += 1
                again.value = (step.value < positions.length) & ~(magnitude.value >= needed)
            _numbers(check)[_Word.TOTAL], _numbers(check)[_Word.MAGNITUDE] = total.value, magnitude.value
            still_open.value += where(magnitude.value >= needed, 0, 1)
    guard.tally[1] = still_open.value


@routine
def _mend(k: Kernel, guard: GradientGuard, sums: Pointer, spots: Index) -> None:
    """Put in the complete sums, and close all checks if the first `spots` show only small errors."""
    errors, magnitudes = (k.variable(k.constant(0, FLOAT64)) for _ in range(2))
    for number in k.range(guard.tally[0], nonempty=True):
        check = guard.checks + number * len(_Word)
        needed, total, magnitude = (_numbers(check)[word] for word in (_Word.NEEDED, _Word.TOTAL, _Word.MAGNITUDE))
        is_complete = ~(magnitude >= needed)
        with k.when(number < spots):
            error = where(is_complete, convert(sums[check[_Word.SUM]], FLOAT64) - total, 0)
            errors.value, magnitudes.value = errors.value + error * error, magnitudes.value + magnitude * magnitude
        with k.when(is_complete):
            sums[check[_Word.SUM]] = convert(total, sums.dtype)
    tolerated = (_TOLERATED * float(np.finfo(sums.dtype).eps)) ** 2
    guard.tally[1] = where(errors.value - magnitudes.value * tolerated <= 0, 0, 1)
