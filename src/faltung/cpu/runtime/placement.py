"""Placing temporaries in one block of memory, knowing only their sizes and lifetimes."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.symbolic import Index, hint, maximum


class Lifetime(NamedTuple):
    """A temporary's bytes, and the first and the last stage that use it."""

    size: Index
    first: int
    last: int

    def meets(self, other: "Lifetime") -> bool:
        return self.first <= other.last and other.first <= self.last


def place(lifetimes: Sequence[Lifetime]) -> tuple[list[Index], Index]:
    """Return each temporary's offset, and the size of the block.

    The present sizes settle which lies above which: the largest goes first, into the lowest gap. Each then starts
    where those below it end, which is sound for any other sizes.
    """
    spans: dict[int, tuple[int, int]] = {}
    for number in sorted(range(len(lifetimes)), key=lambda number: -hint(lifetimes[number].size)):
        start, size = 0, hint(lifetimes[number].size)
        for low, high in sorted(span for other, span in spans.items() if lifetimes[number].meets(lifetimes[other])):
            if low - start >= size:
                break
            start = max(start, high)
        spans[number] = start, start + size
    offsets: list[Index] = [0] * len(lifetimes)
    ends: dict[int, Index] = {}
    total: Index = 0
    for number in sorted(spans, key=spans.__getitem__):
        for other, end in ends.items():
            if lifetimes[number].meets(lifetimes[other]):
                offsets[number] = maximum(offsets[number], end)
        ends[number] = offsets[number] + lifetimes[number].size
        total = maximum(total, ends[number])
    return offsets, total
