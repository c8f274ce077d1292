"""Ranks in large windows of any shape and type, at a cost that follows the window's edge and not its area.

The patch is sorted once, which gives each sample an ordinal of its own. A window is then a set of bits, one for each
ordinal, and a step along a row toggles those of the samples that leave and enter. The rank is found by counting bits,
starting from the word that held the last one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import INT32, INT64, UINT8, UINT64
from faltung.cpu.filters.chords import chord_ends
from faltung.cpu.filters.sort_keys import from_sort_key, key_type
from faltung.cpu.jit import Index, Kernel, Pointer, Value, Variable, convert, dot, routine, where
from faltung.cpu.micro.copy import View, fill
from faltung.cpu.micro.offsets import Offsets
from faltung.cpu.runtime.memory import Arena

_DIGITS = 256


class OrdinalRank(NamedTuple):
    target: Pointer
    order: Pointer
    """The offsets of the patch's samples, from the least to the greatest."""
    ordinals: Pointer
    """The inverse of `order`."""
    bits: Pointer
    buckets: Pointer
    chords: Offsets
    """The offset of each chord's first tap, and that of the place behind its last."""
    halo: Index
    """Along the first axis."""
    rank: Index

    @staticmethod
    def plan(
        scratch: Arena, target: Pointer, footprint: np.ndarray, rank: int, strides: Sequence[int], size: int
    ) -> "OrdinalRank":
        order, ordinals = scratch.take(size, INT32), scratch.take(size, INT32)
        chords = Offsets.of(*(ends @ strides for ends in chord_ends(footprint)))
        bits, buckets = scratch.take(size // 64 + 16, UINT64), scratch.take(_DIGITS, INT32)
        return OrdinalRank(target, order, ordinals, bits, buckets, chords, len(footprint) - 1, rank)

    def __call__(self, k: Kernel, patch: View, box: Sequence[Index]) -> None:
        keys, size = patch.pointer.cast(key_type(patch.pointer.dtype)), (box[0] + self.halo) * patch.strides[0]
        _radix_sort(k, keys, size, self.order, self.ordinals, self.buckets)
        for indices in k.grid(box[:-1]):
            _slide_row(k, self, keys, size, dot(indices, patch.strides[: len(indices)]), box[-1])


def _index(pointer: Pointer, offset: Index) -> Value:
    return convert(pointer[offset], INT64)


@routine
def _radix_sort(k: Kernel, keys: Pointer, size: Index, order: Pointer, inverse: Pointer, buckets: Pointer) -> None:
    """Fill `order` and `inverse`, by one stable pass for each byte in which any keys differ."""
    width, differences = keys.dtype.itemsize, k.variable(0)
    for at in k.range(size, nonempty=True):
        differences.value |= convert(keys[at] ^ keys[0], INT64)
        order[at] = convert(at, INT32)
    unsorted, spare = k.variable(order.address()), k.variable(inverse.address())
    for byte in k.range(width, nonempty=True):
        with k.when((differences.value >> byte * 8) & 0xFF != 0):
            source, target = k.pointer(unsorted.value, INT32), k.pointer(spare.value, INT32)
            digits, sign = keys.cast(UINT8) + byte, where(byte == width - 1, 0x80 * (keys.dtype.kind == "i"), 0)
            fill(k, buckets, _DIGITS, k.constant(0, INT32))
            for at in k.range(size, nonempty=True):
                buckets[_index(digits, at * width)] += 1
            start = k.variable(k.constant(0, INT32))
            for digit in k.range(_DIGITS, nonempty=True):
                buckets[digit ^ sign], start.value = start.value, start.value + buckets[digit ^ sign]
            for at in k.range(size, nonempty=True):
                offset = _index(source, at)
                bucket = buckets + _index(digits, offset * width)
                place = bucket[0]
                target[convert(place, INT64)], bucket[0] = convert(offset, INT32), place + 1
            unsorted.value, spare.value = spare.value, unsorted.value
    for at in k.range(size, nonempty=True):
        order[at] = k.pointer(unsorted.value, INT32)[at]
    for at in k.range(size, nonempty=True):
        inverse[_index(order, at)] = convert(at, INT32)


def _population(word: Value) -> Value:
    return word.like(word.k.builder.call("llvm.ctpop.i64", "i64", word.ir)).bits(INT64)


def _nth_bit(word: Value, number: Value) -> Value:
    """Return the position of the set bit that has `number` others below it, by bisection without branches."""
    position = word.k.index(0)
    for half in 32, 16, 8, 4, 2, 1:
        lower = _population((word >> position.bits(UINT64)) & ((1 << half) - 1))
        is_above = (lower - 1 - number) >> 63
        position, number = position + (is_above & half), number - (is_above & lower)
    return position


def _toggle(job: OrdinalRank, offset: Index, pivot: Value) -> Value:
    """Add a sample to the window or remove it. Return 1 if its bit lies in a word before `pivot`, and else 0."""
    ordinal = _index(job.ordinals, offset)
    word = ordinal >> 6
    job.bits[word] ^= ordinal.k.constant(1, UINT64) << (ordinal & 63).bits(UINT64)
    return convert(word < pivot, INT64)


def _move_pivot(k: Kernel, job: OrdinalRank, pivot: Variable, below: Variable) -> None:
    """Go to the word that holds the rank. `below` counts the bits of the words before `pivot`."""
    with k.when(below.value > job.rank):
        for again in k.loop():
            pivot.value -= 1
            below.value -= _population(job.bits[pivot.value])
            again.value = below.value > job.rank
    for again in k.loop():
        through = below.value + _population(job.bits[pivot.value])
        again.value = through <= job.rank
        with k.when(again.value):
            pivot.value, below.value = pivot.value + 1, through


@routine
def _slide_row(k: Kernel, job: OrdinalRank, keys: Pointer, size: Index, start: Index, length: Index) -> None:
    fill(k, job.bits, (size >> 6) + 1, k.constant(0, UINT64))
    pivot, below = k.variable(0), k.variable(0)
    for first, end in job.chords.each(k):
        for offset in k.range(start + first, start + end, nonempty=True):
            _toggle(job, offset, pivot.value)
    for at in k.range(start, start + length, nonempty=True):
        with k.when(at > start):
            for first, end in job.chords.each(k):
                below.value += _toggle(job, at - 1 + end, pivot.value) - _toggle(job, at - 1 + first, pivot.value)
        _move_pivot(k, job, pivot, below)
        ordinal = (pivot.value << 6) + _nth_bit(job.bits[pivot.value], job.rank - below.value)
        job.target[at] = from_sort_key(keys[_index(job.order, ordinal)], job.target.dtype)
