"""The GEMM microkernel on plain strides: any rows of the left operand times one panel of the right."""

from faltung.core.dtypes import FLOAT32, INT32
from faltung.cpu.jit import Index, Kernel, Known, Target, convert, minimum, routine
from faltung.cpu.micro.copy import View, strided
from faltung.cpu.micro.dot import PLAIN
from faltung.cpu.micro.gemm import Lanes, Tile, Unroll, accumulate
from faltung.cpu.micro.offsets import EvenOffsets

_PANEL_VECTORS = 3


def float_tile(rows: int, columns: int, lanes: Lanes = Lanes.COLUMNS) -> Tile:
    return Tile(PLAIN[FLOAT32], rows, columns, lanes)


def usual_tile(target: Target) -> Tile:
    """8 x 3 vectors, or 4 x 3 with 16 registers. Its rows divide head sizes, and narrower forms fill the pipes too."""
    return float_tile(target.registers // 4, _PANEL_VECTORS)


@routine
def multiply_panel(
    k: Kernel, tile: Tile, left: View, right: View, sums: View, rows: Index, depth: Index, beta: Index
) -> None:
    """`sums = left @ right + beta * sums`, for a `beta` of 0 or 1, with as many columns as the tile has.

    `left` is (rows, depth) with any strides. `right` and `sums` are contiguous along their columns, and `sums` has
    room for whole tiles of rows. With lanes along K, both operands are instead contiguous along a depth of at least
    one vector.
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
            accumulate(k, tile, totals, lefts, rights, steps, Unroll())
        values = {cell: totals[cell].sum() if along_depth else totals[cell] for cell in totals}
        for adds in k.cases(beta == 0, True):
            targets = strided(sums.at(first).pointer, sums.strides[0], tile.rows)
            for (row, column), value in values.items():
                target = targets[row] + column * value.lanes
                target[0] = value + target.vector(0, value.lanes) if adds else value
