"""Ranks and extremes of small windows, by a network of minima and maxima that runs on whole vectors of outputs.

The network serves a tile of outputs that lie one below the other. It sorts the samples that all their windows share
just once, drops those that are too low or too high to be the rank whatever the rest may be, and then does the same for
each half of the tile with the further samples that this half shares.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeAlias

import numpy as np

from faltung.core.filters import FilterPass
from faltung.cpu.filters.blocks import footprint_of
from faltung.cpu.filters.passes import joiner
from faltung.cpu.filters.sort_keys import from_sort_key, key_type
from faltung.cpu.jit import Index, Kernel, Pointer, Value, dot, maximum, minimum, routine

Tap: TypeAlias = tuple[int, ...]
Wire: TypeAlias = int
"""The number of a gate, which stands for its value."""

_TILE = 4
_ON_KEYS = {"minimum": minimum, "maximum": maximum}


class _NetworkBuilder:
    """Numbers gates in the order in which they are first asked for. Equal ones are made once."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self.gates: dict[tuple[str, tuple[int, ...]], Wire] = {}
        """A gate is a "load" of a tap, or the "minimum" or "maximum" of two wires."""

    def _gate(self, operation: str, operands: tuple[int, ...]) -> Wire:
        return self.gates.setdefault((operation, operands), len(self.gates))

    def _exchange(self, a: Wire, b: Wire) -> list[Wire]:
        return [self._gate("minimum", (a, b)), self._gate("maximum", (a, b))]

    def _merge(self, a: list[Wire], b: list[Wire]) -> list[Wire]:
        """Merge two sorted lists of any lengths, by Batcher's odd-even method."""
        if not (a and b):
            return a or b
        if len(a) == len(b) == 1:
            return self._exchange(a[0], b[0])
        (least, *evens), odds = self._merge(a[::2], b[::2]), self._merge(a[1::2], b[1::2])
        pairs = [self._exchange(odd, even) for odd, even in zip(odds, evens, strict=False)]
        return [least, *itertools.chain(*pairs), *odds[len(pairs) :], *evens[len(pairs) :]]

    def _merge_all(self, lists: Sequence[list[Wire]]) -> list[Wire]:
        if len(lists) < 2:
            return lists[0] if lists else []
        return self._merge(self._merge_all(lists[: len(lists) // 2]), self._merge_all(lists[len(lists) // 2 :]))

    def _sort(self, taps: set[Tap]) -> list[Wire]:
        """Sort row by row and merge the rows, so that the parts of a tile that need the same row share its gates."""
        rows = itertools.groupby(sorted(taps), key=lambda tap: tap[:-1])
        return self._merge_all([self._merge_all([[self._gate("load", tap)] for tap in row]) for _, row in rows])

    def _pick(self, a: list[Wire], b: list[Wire], rank: int) -> Wire:
        """Select one rank of two sorted lists: of all ways to take rank + 1 from their starts, the least maximum."""
        maxima = []
        for from_a in range(max(rank + 1 - len(b), 0), min(rank + 1, len(a)) + 1):
            lasts = a[:from_a][-1:] + b[: rank + 1 - from_a][-1:]
            maxima.append(lasts[0] if len(lasts) == 1 else self._gate("maximum", tuple(lasts)))
        return reduce(lambda least, other: self._gate("minimum", (least, other)), maxima)

    def select(self, windows: Sequence[set[Tap]], candidates: list[Wire], dropped: int) -> list[Wire]:
        """Return each output's wire, given the taps that it still lacks.

        `candidates` are the sorted samples so far that may be the rank, and `dropped` counts those below them.
        """
        shared, rank = set.intersection(*windows), self._rank - dropped
        if len(windows) == 1:
            return [self._pick(candidates, self._sort(shared), rank)]
        windows = [window - shared for window in windows]
        lowest = max(rank - len(windows[0]), 0)
        candidates = self._merge(candidates, self._sort(shared))[lowest : rank + 1]
        halves = windows[: len(windows) // 2], windows[len(windows) // 2 :]
        return [wire for half in halves for wire in self.select(half, candidates, dropped + lowest)]


@dataclass(frozen=True)
class SelectionNetwork:
    """All that is compiled into a network's kernel."""

    filter_pass: FilterPass
    tile: int
    channels: int

    def gates(self) -> tuple[dict[Wire, tuple[str, tuple[int, ...]]], list[Wire]]:
        """Return the gates that the outputs depend on, in order, and the outputs."""
        taps = np.argwhere(footprint_of(self.filter_pass)).tolist()
        builder = _NetworkBuilder(self.filter_pass.rank)
        outputs = builder.select([{(tap[0] + row, *tap[1:]) for tap in taps} for row in range(self.tile)], [], 0)
        needed = set(outputs)
        for (operation, operands), wire in reversed(builder.gates.items()):
            if wire in needed and operation != "load":
                needed.update(operands)
        return {wire: gate for gate, wire in builder.gates.items() if wire in needed}, outputs


@routine
def _select(
    k: Kernel,
    network: SelectionNetwork,
    target: Pointer,
    source: Pointer,
    strides: tuple[Index, ...],
    rows: Index,
    length: Index,
) -> None:
    (gates, outputs), kind = network.gates(), network.filter_pass.kind
    # Either extreme has the network of rank 0, with its own operation for each minimum.
    keys, operations = (
        (source.cast(key_type(source.dtype)), _ON_KEYS) if kind == "rank" else (source, {"minimum": joiner(kind)})
    )
    for row in k.range(0, rows, network.tile, nonempty=True):
        for at in k.range(row * strides[0], row * strides[0] + length, k.lanes(keys.dtype), nonempty=True):
            values: dict[Wire, Value] = {}
            for wire, (operation, operands) in gates.items():
                if operation == "load":
                    *outer, column = operands
                    values[wire] = (keys + dot(outer, strides) + at).vector(column * network.channels)
                else:
                    values[wire] = operations[operation](*(values[operand] for operand in operands))
            for number, wire in enumerate(outputs):
                (target + number * strides[0])[at] = from_sort_key(values[wire], target.dtype)


class NetworkPass(NamedTuple):
    network: SelectionNetwork
    strides: tuple[Index, ...]
    """Of the patch's axes before the last."""

    def __call__(self, k: Kernel, target: Pointer, source: Pointer, rows: Index, length: Index) -> None:
        _select(k, self.network, target, source, self.strides, rows, length)


def network_pass(filter_pass: FilterPass, strides: Sequence[Index], axis: int) -> NetworkPass:
    """Plan a pass whose window extends along the first axis, or else along the last alone."""
    return NetworkPass(SelectionNetwork(filter_pass, 1 if axis else _TILE, strides[-1]), tuple(strides[:-1]))
