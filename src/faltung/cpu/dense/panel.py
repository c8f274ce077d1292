"""The GEMM microkernel on plain strides: any rows of the left operand times one panel of the right."""

from typing import NamedTuple

from faltung.core.dtypes import FLOAT32, INT32
from faltung.cpu.blocks.blocking import unravel
from faltung.cpu.jit import Index, Kernel, Known, Pointer, Target, convert, minimum, routine
from faltung.cpu.micro.copy import View, strided
from faltung.cpu.micro.dot import BFLOAT16_PAIRS, PLAIN
from faltung.cpu.micro.gemm import Lanes, NextPanel, Tile, Unroll, accumulate
from faltung.cpu.micro.offsets import EvenOffsets

_PANEL_VECTORS = 3
_LINE_FLOATS = 16


def float_tile(rows: int, columns: int, lanes: Lanes = Lanes.COLUMNS) -> Tile:
    return Tile(PLAIN[FLOAT32], rows, columns, lanes)


def usual_tile(target: Target, pairs: bool = False) -> Tile:
    """8 x 3 vectors, or 4 x 3 with 16 registers. Its rows divide head sizes, and narrower forms fill the pipes too."""
    return Tile(BFLOAT16_PAIRS if pairs else PLAIN[FLOAT32], target.registers // 4, _PANEL_VECTORS)


class Upcoming(NamedTuple):
    """Rows that the next product reads. They lie too far apart for the processor to foresee that."""

    first: Pointer
    stride: Index
    rows: Index
    length: Index

    def fetcher(self, k: Kernel, steps_before: Index) -> NextPanel:
        """Fetch a cache line in each step of a tile: the first line of every row, then the second, and so on."""
        line, row = unravel(steps_before, (0, self.rows))
        start = self.first + row * self.stride + minimum(line * _LINE_FLOATS, self.length - 1)
        return NextPanel(k.variable(start.address()), k.index(self.stride * FLOAT32.itemsize), 1)


@routine
def multiply_panel(
    k: Kernel,
    tile: Tile,
    left: View,
    right: View,
    sums: View,
    rows: Index,
    depth: Index,
    beta: Index,
    upcoming: Upcoming | None = None,
) -> None:
    """`sums = left @ right + beta * sums`, for a `beta` of 0 or 1, with as many columns as the tile has.

    `left` is (rows, depth) with any strides. `right` and `sums` are contiguous along their columns, and `sums` has
    room for whole tiles of rows. With lanes along K, both operands are instead contiguous along a depth of at least
    one vector. For a tile of bfloat16, each element of both operands is a pair, as `pairs.py` makes them.
    """
    lanes, along_depth = k.lanes(FLOAT32), tile.lanes is Lanes.K
    rights = strided(right.pointer, right.strides[1] if along_depth else lanes, tile.columns)
    for first in k.range(0, rows, tile.rows, nonempty=True):
        lefts = [left.at(minimum(first + row, rows - 1)).pointer for row in range(tile.rows)]
        totals = k.zeros(tile.rows, tile.columns, FLOAT32)
        if along_depth:
            accumulate(k, tile, totals, lefts, rights, EvenOffsets((lanes, lanes), depth // lanes), Unroll())
            # The last vector moves back to end with the row.
            with k.when((seen := -depth & (lanes - 1)) > 0):
                fresh = k.constant(range(lanes), INT32) >= convert(seen, INT32)
                ends = [[pointer + (depth - lanes) for pointer in side] for side in (lefts, rights)]
                accumulate(k, tile, totals, ends[0], ends[1], EvenOffsets((0, 0), Known(1)), Unroll(), mask=fresh)
        else:
            steps = EvenOffsets((left.strides[1], right.strides[0]), depth)
            ahead = upcoming and upcoming.fetcher(k, first // tile.rows * depth)
            accumulate(k, tile, totals, lefts, rights, steps, Unroll(), ahead)
        values = {cell: totals[cell].sum() if along_depth else totals[cell] for cell in totals}
        for adds in k.cases(beta == 0, True):
            targets = strided(sums.at(first).pointer, sums.strides[0], tile.rows)
            for (row, column), value in values.items():
                target = targets[row] + column * value.lanes
                target[0] = value + target.vector(0, value.lanes) if adds else value
