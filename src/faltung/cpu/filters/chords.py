"""The maximum or minimum over a footprint such as a disc, from its chords: its runs of taps along the last axis.

The extremes of windows of a few widths are computed once for the whole patch, each width into a plane of its own. A
chord is then covered by a few such windows, which may overlap.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.filters import FilterPass
from faltung.cpu.filters.blocks import footprint_of
from faltung.cpu.filters.passes import JoiningPass
from faltung.cpu.jit import Index, Kernel, Pointer, dot
from faltung.cpu.runtime.memory import table

WIDEST = 64
_CHOICES = (), (3,), (4,), (5,), (3, 9), (4, 8), (4, 12), (4, 16), (4, 16, 32), (4, 16, WIDEST)
# Writing a plane and reading it back from the second-level cache costs about as much as this many loads.
_PLANE_LOADS = 4


def chord_ends(footprint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of each chord's first tap, and those of the place behind its last."""
    changes = np.diff(footprint.astype(np.int8), prepend=0, append=0)
    return np.argwhere(changes > 0), np.argwhere(changes < 0)


def _cover(length: int, widths: Sequence[int]) -> tuple[int, list[int]]:
    """Return which of the rising `widths` is the widest that fits `length`, and the starts of windows that cover it."""
    number = sum(width <= length for width in widths) - 1
    return number, [min(start, length - widths[number]) for start in range(0, length, widths[number])]


def choose_widths(footprint: np.ndarray) -> tuple[int, ...]:
    """Return the widths of the planes with which an output takes the fewest loads."""
    firsts, ends = chord_ends(footprint)
    lengths, counts = np.unique((ends - firsts)[:, -1], return_counts=True)

    def loads(widths: tuple[int, ...]) -> int:
        planes = sum(-(-wide // narrow) + _PLANE_LOADS for narrow, wide in itertools.pairwise((1, *widths)))
        windows = [len(_cover(length, (1, *widths))[1]) for length in lengths.tolist()]
        return planes + int(counts @ windows)

    return min(_CHOICES, key=loads)


class _PlaneFiller(NamedTuple):
    """Computes a plane from the one before it."""

    run: JoiningPass
    offset: Index

    def __call__(self, k: Kernel, patch: Pointer, length: Index) -> None:
        self.run(k, patch + self.offset, patch, 1, length)


def plan_chords(
    filter_pass: FilterPass, widths: Sequence[int], strides: Sequence[Index], plane: Index, axis: int
) -> tuple[tuple[_PlaneFiller, ...], JoiningPass]:
    """Return what fills the planes, which follow the patch at distances of `plane`, and the pass that reads them."""

    def windows(first: Index, length: int, usable: Sequence[int]) -> list[Index]:
        number, starts = _cover(length, (1, *usable))
        return [first + number * plane + start * strides[-1] for start in starts]

    def joining(offsets: list[Index]) -> JoiningPass:
        return JoiningPass(filter_pass.kind, table(offsets), len(offsets), strides[axis])

    fillers = tuple(
        _PlaneFiller(joining(windows(0, width, widths[:number])), (number + 1) * plane)
        for number, width in enumerate(widths)
    )
    firsts, ends = (each.tolist() for each in chord_ends(footprint_of(filter_pass)))
    chords = [
        windows(dot(first, strides), end[-1] - first[-1], widths) for first, end in zip(firsts, ends, strict=True)
    ]
    return fillers, joining(list(itertools.chain(*chords)))
