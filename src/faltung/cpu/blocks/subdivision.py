"""Dividing a block into parts at run time, for a team with more threads than the stage has tasks.

Blocks are chosen for the usual, small team. A part runs the same code on a shorter range of one axis, and only an axis
along which that changes no bits is divided.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.blocks.pack import Patch
from faltung.cpu.jit import Index, Known, Pointer, ceil_div, maximum, minimum, round_up, where


class Subdivision(NamedTuple):
    axis: Known
    """Among a block's axes of positions, which the outputs follow."""
    extent: Index
    """Of the largest block along that axis."""
    multiple: Index
    reach: Index
    """The samples that one position spans."""
    parts: Pointer | None
    """Where the scheduler tells how many parts each task has. None if the block is such a part already."""
    vetoes: Pointer | None = None
    """For each group, a number that is positive if its weights make the bits depend on the block."""

    def _parts(self, parts: Pointer, group: Index) -> Index:
        return where(self.vetoes[group] > 0, 1, parts[0]) if self.vetoes else parts[0]

    @property
    def most_parts(self) -> Index:
        return ceil_div(self.extent, self.multiple)

    def part(
        self, number: Index, group: Index, starts: Sequence[Index], counts: Sequence[Index]
    ) -> tuple[list[Index], list[Index]]:
        """Return the starts and the counts of one part of a block. It may be empty, with a count below 1."""
        assert self.parts
        starts, counts, parts = list(starts), list(counts), self._parts(self.parts, group)
        units = ceil_div(counts[self.axis], self.multiple)
        first, last = (each * units // parts * self.multiple for each in (number, number + 1))
        starts[self.axis] += first
        counts[self.axis] = minimum(last, counts[self.axis]) - first
        return starts, counts

    def lengths(self, patch: Patch, group: Index, counts: Sequence[Index], downs: Sequence[Index]) -> list[Index]:
        """Return how much of each run of the patch these `counts` of positions need."""
        lengths = [runs.length for runs in patch.runs]
        if self.axis < len(counts):
            spare = maximum(self.extent - round_up(counts[self.axis], self.multiple), 0)
            spare = where(self._parts(self.parts, group) > 1, spare, 0) if self.parts else spare
            lengths[self.axis] -= spare * downs[self.axis] // patch.runs[self.axis].step
        return lengths
