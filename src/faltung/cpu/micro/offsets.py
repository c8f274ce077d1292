"""Tables of offsets, through which a microkernel finds its operands whatever their rank, strides and dilation."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.dtypes import INT64
from faltung.core.symbolic import SymArray
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, known_if_one, minimum, routine
from faltung.cpu.runtime.memory import Arena, table


class Offsets(NamedTuple):
    """A table of `length` pairs, each the offsets of one item in two arrays."""

    pairs: Pointer
    length: Index

    @staticmethod
    def of(first: Any, second: Any) -> "Offsets":
        pairs = SymArray.combine(lambda *sides: np.stack(sides, 1), first, second)
        return Offsets(table(pairs), len(pairs))

    def pair(self, number: Index) -> tuple[Value, Value]:
        return self.pairs[2 * number], self.pairs[2 * number + 1]

    def part(self, first: Index, length: Index) -> "Offsets":
        return Offsets(self.pairs + 2 * first, length)

    def each(self, k: Kernel) -> Iterator[tuple[Value, Value]]:
        for at in k.range(0, 2 * self.length, 2):
            pair = self.pairs + at
            yield pair[0], pair[1]


class EvenOffsets(NamedTuple):
    """Pairs of offsets that start at zero and grow by `strides`, and so need no table. There is at least one."""

    strides: tuple[Index, Index]
    length: Index

    def each(self, k: Kernel) -> Iterator[tuple[Value, Value]]:
        first, second = k.variable(0), k.variable(0)
        for _ in k.range(self.length, nonempty=True):
            yield first.value, second.value
            first.value += self.strides[0]
            second.value += self.strides[1]


def outer_sum(parts: Sequence[Any]) -> Any:
    """All sums of one offset from each part, the last part varying fastest."""
    total = np.zeros(1, INT64)
    for part in parts:
        total = SymArray.combine(lambda sums, offsets: np.add.outer(sums, offsets).ravel(), total, part)
    return total


class Positions(NamedTuple):
    """A table of the offsets of a box's positions, with an entry for each `multiples` of them.

    It lies in the thread's scratch, and is filled anew when the shape of the box changes.
    """

    pairs: Pointer
    listed: Pointer
    """The shape of the box that the table now holds."""
    multiples: tuple[Index, ...]
    strides: tuple[tuple[Index, Index], ...]
    inside: bool
    """Whether the last entry of an axis moves back to end with the box, or else reaches beyond it."""

    @staticmethod
    def plan(
        arena: Arena,
        extents: Sequence[Index],
        multiples: Sequence[int],
        strides: Iterable[tuple[Index, Index]],
        inside: bool = False,
    ) -> "Positions":
        pairs = arena.take(2 * math.prod(map(ceil_div, extents, multiples)), INT64)
        return Positions(
            pairs, arena.take_state(len(extents)), tuple(map(known_if_one, multiples)), tuple(strides), inside
        )

    def of_box(self, k: Kernel, counts: Sequence[Index]) -> Offsets:
        _list_positions(k, self, tuple(counts))
        return Offsets(self.pairs, math.prod(map(ceil_div, counts, self.multiples)))


@routine
def _list_positions(k: Kernel, positions: Positions, counts: tuple[Index, ...]) -> None:
    with k.when(remember(positions.listed, counts)):
        at = k.variable(0)
        for first, second in _walk(k, positions, counts, 0, 0, 0):
            positions.pairs[at.value], positions.pairs[at.value + 1] = first, second
            at.value += 2


def remember(state: Pointer, words: Sequence[Index]) -> Index:
    """Note `words` in `state`, and return whether it held others."""
    changed: Index = False
    for number, word in enumerate(words):
        changed |= state[number] != word
        state[number] = word
    return changed


def _walk(
    k: Kernel, positions: Positions, counts: Sequence[Index], axis: int, first: Index, second: Index
) -> Iterator[tuple[Index, Index]]:
    if axis == len(counts):
        yield first, second
        return
    multiple, strides = positions.multiples[axis], positions.strides[axis]
    for start in k.range(0, counts[axis], multiple):
        at = minimum(start, counts[axis] - multiple) if positions.inside else start
        yield from _walk(k, positions, counts, axis + 1, first + at * strides[0], second + at * strides[1])
