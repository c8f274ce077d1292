"""Fetching the next block's input while this one's tiles are summed, so that memory and arithmetic overlap."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import INT64, UINT8
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, minimum
from faltung.cpu.runtime.memory import Arena, table
from faltung.cpu.steps.copy import View
from faltung.cpu.steps.offsets import outer_sum

_LINE_BYTES = 64
_MAX_LINES = 1 << 13


class Lookahead(NamedTuple):
    lines: Pointer
    """The cache lines of a box, in bytes from its corner."""
    length: Index
    per_tile: Index
    state: Pointer
    """The corner's address, and how many lines are asked for."""

    @staticmethod
    def plan(arena: Arena, source: View, counts: Sequence[int], tiles: int) -> "Lookahead | None":
        """For boxes of `counts` elements of `source`, each of which keeps `tiles` tiles busy."""
        run, outer = source.pointer.dtype.itemsize, list[tuple[int, int]]()
        for stride, count in sorted(
            (stride * source.pointer.dtype.itemsize, n) for stride, n in zip(source.strides, counts, strict=True)
        ):
            if not outer and 0 <= stride <= run + _LINE_BYTES:
                run += stride * (count - 1)
            elif count > 1:
                outer.insert(0, (stride, count))
        if math.prod(count for _, count in outer) * ceil_div(run, _LINE_BYTES) > _MAX_LINES:
            return None
        lines = outer_sum(
            [*(np.arange(count) * stride for stride, count in outer), np.arange(0, run + _LINE_BYTES // 2, _LINE_BYTES)]
        )
        return Lookahead(table(lines), len(lines), ceil_div(len(lines), tiles), arena.take(2, INT64))

    def aim(self, corner: Pointer) -> None:
        self.state[0], self.state[1] = corner.address(), 0

    def advance(self, k: Kernel) -> None:
        corner, first = k.pointer(self.state[0], UINT8), self.state[1]
        self.state[1] = last = minimum(first + self.per_tile, self.length)
        for line in k.range(first, last):
            corner.prefetch(self.lines[line])
