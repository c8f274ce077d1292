"""Tile: a matrix product in registers, on operands that tables of offsets lay over a convolution's arrays.

    sums[row, column] = Σ over steps of left[row, step] · right[step, column]

Every pass is this product with the roles exchanged:

| pass                       | rows            | columns                | steps            |
|----------------------------|-----------------|------------------------|------------------|
| outputs, along positions   | output channels | vectors of positions   | channels by taps |
| outputs, along channels    | positions       | vectors of channels    | channels by taps |
| weight gradient            | channels by taps| output channels        | positions        |
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Sums,
    Value,
    ceil_div,
    convert,
    current_target,
    maximum,
    minimum,
    routine,
    where,
)
from faltung.cpu.steps.epilogue import Epilogue, finish
from faltung.cpu.steps.offsets import Offsets

# Steps summed in registers before they are added to the sums in memory. It keeps one side's operands in the
# first-level cache, and float32's rounding error within 1e-5 even where all terms have one sign.
DEPTH = 256
# Each row and each column holds a pointer in a general register, of which x86 has 16.
_MAX_POINTERS = 10
# A side this long counts as a multiple of every tile's, so that its exact length compiles nothing new.
_LONG = 96


class Lanes(enum.Enum):
    """What the lanes of a vector run over."""

    COLUMNS = "neighbouring columns; the left operand is broadcast"
    STEPS = "neighbouring steps; the lanes are added up at the end"
    PRODUCTS = "separate products"


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    lanes: Lanes = Lanes.COLUMNS
    channels_in_rows: bool = False
    """The side with the output channels has the bias, and its loop is outermost."""
    epilogue: Epilogue | None = None

    def fitted(self, rows: int) -> "Tile":
        """The tile with these columns that suits `rows` rows best."""
        return self if rows >= _LONG else _fitted(self, rows)

    def cycles(self, rows: int, columns: int, steps: float) -> float:
        """Two multiply-adds and two loads start in a cycle, and a multiply-add takes four."""
        cells = self.rows * self.columns
        # A vector at an arbitrary position straddles two cache lines half of the time.
        loads = {
            Lanes.COLUMNS: self.rows + self.columns * (1.4 if self.channels_in_rows else 1),
            Lanes.STEPS: 1.5 * self.rows + self.columns,
            Lanes.PRODUCTS: self.rows + self.columns,
        }[self.lanes]
        step = max(cells / 2, loads / 2, 4.2) + 0.03 * loads
        finishing = 16 + cells * (4 if self.lanes is Lanes.STEPS else 1.5)
        tiles: int = ceil_div(rows, self.rows) * ceil_div(columns, self.columns)
        return tiles * (steps * step + finishing * max(steps / DEPTH, 1))


@cache
def _tiles(lanes: Lanes, channels_in_rows: bool, registers: int) -> list[Tile]:
    """Beside its sums a tile holds the shorter side's operands, and one of the other's."""
    spare = 2 if lanes is Lanes.STEPS else 1
    shapes = [(rows, columns) for rows in range(1, _MAX_POINTERS) for columns in range(1, _MAX_POINTERS + 1 - rows)]
    fitting = [shape for shape in shapes if 7 <= shape[0] * shape[1] <= registers - min(shape) - spare]
    return [Tile(rows, columns, lanes, channels_in_rows) for rows, columns in fitting]


@cache
def _fitted(tile: Tile, rows: int) -> Tile:
    tiles = _tiles(tile.lanes, tile.channels_in_rows, current_target().registers)
    return min((t for t in tiles if t.columns == tile.columns), key=lambda t: t.cycles(rows, tile.columns, DEPTH))


def choose_tile(
    rows: int, columns: int, steps: float, lanes: Lanes = Lanes.COLUMNS, channels_in_rows: bool = False
) -> Tile:
    rows, columns = (count if count < _LONG else 2520 for count in (rows, columns))
    return min(
        _tiles(lanes, channels_in_rows, current_target().registers), key=lambda tile: tile.cycles(rows, columns, steps)
    )


class Partial(NamedTuple):
    """More steps, for the ends of rows: both operands lie `shift` further on, and only the first `lanes` count."""

    steps: Offsets
    shift: Index
    lanes: Index


class Product(NamedTuple):
    left: Pointer
    right: Pointer
    sums: Pointer
    rows: Offsets
    """Into `left` and into `sums`."""
    columns: Offsets
    """Into `right` and into `sums`."""
    steps: Offsets
    """Into `left` and into `right`."""
    bias: Pointer | None = None
    add: Index = None
    """1 to add to what `sums` holds and 0 to overwrite it. With None, the steps run in one go, the tile's epilogue
    applies, and so sums that overlap each other come out right."""
    partial: Partial | None = None


@routine
def multiply(k: Kernel, tile: Tile, product: Product) -> None:
    sides = (product.rows, tile.rows), (product.columns, tile.columns)
    (outer, outer_size), (inner, inner_size) = sides if tile.channels_in_rows else sides[::-1]
    for major in k.range(0, outer.length, outer_size, nonempty=True):
        for first, part in _parts(k, product):
            for minor in k.range(0, inner.length, inner_size, nonempty=True):
                row, column = (major, minor) if tile.channels_in_rows else (minor, major)
                # A tile that reaches past the end repeats the last row or column, and stores it again.
                rows = [minimum(row + n, product.rows.length - 1) if n else row for n in range(tile.rows)]
                columns = [
                    minimum(column + n, product.columns.length - 1) if n else column for n in range(tile.columns)
                ]
                sums = k.zeros(tile.rows, tile.columns, product.left.dtype)
                lefts = [product.left + product.rows.pair(row)[0] for row in rows]
                rights = [product.right + product.columns.pair(column)[0] for column in columns]
                accumulate(k, tile, sums, lefts, rights, part.steps)
                if partial := part.partial:
                    counted = k.constant(range(sums[0, 0].lanes), product.left.dtype) < convert(
                        partial.lanes, product.left.dtype
                    )
                    lefts, rights = ([pointer + partial.shift for pointer in side] for side in (lefts, rights))
                    accumulate(k, tile, sums, lefts, rights, partial.steps, counted)
                _store(k, tile, product, sums, rows, columns, first)


def _parts(k: Kernel, product: Product) -> Iterator[tuple[Index, Product]]:
    """The steps, DEPTH at a time, each with whether the sums start with it."""
    if product.add is None:
        yield True, product
        return
    lists = [product.steps] if product.partial is None else [product.steps, product.partial.steps]
    longest = maximum(lists[0].length, lists[-1].length)
    depth = ceil_div(longest, maximum(ceil_div(longest, DEPTH), 1))
    for start in k.range(0, longest, depth, nonempty=True):
        parts = [offsets.part(start, minimum(depth, offsets.length - start)) for offsets in lists]
        partial = product.partial and product.partial._replace(steps=parts[1])
        yield (start + product.add) == 0, product._replace(steps=parts[0], partial=partial)


def accumulate(
    k: Kernel,
    tile: Tile,
    sums: Sums,
    lefts: list[Pointer],
    rights: list[Pointer],
    steps: Offsets,
    mask: Value | None = None,
) -> None:
    """The inner loop. The operands of the tile's shorter side stay in registers while the other's pass by."""

    def load(pointer: Pointer, offset: Value, broadcast: bool = False) -> Value:
        value = pointer.broadcast(offset) if broadcast else pointer.vector(offset)
        return value if mask is None else where(mask, value, 0)

    for left_offset, right_offset in steps.each(k):
        left = cache(lambda row, at=left_offset: load(lefts[row], at, tile.lanes is Lanes.COLUMNS))
        right = cache(lambda column, at=right_offset: load(rights[column], at))
        for row, column in sorted(sums, key=lambda cell: cell if tile.rows >= tile.columns else cell[::-1]):
            sums[row, column] += left(row) * right(column)


def _store(
    k: Kernel, tile: Tile, product: Product, sums: Sums, rows: list[Value], columns: list[Value], first: Index
) -> None:
    starts = [product.sums + product.rows.pair(row)[1] for row in rows]
    offsets = [product.columns.pair(column)[1] for column in columns]
    totals = {cell: sums[cell].sum() if tile.lanes is Lanes.STEPS else sums[cell] for cell in sums}
    lanes = totals[0, 0].lanes
    for case in k.cases(first, True):
        if case == 1:
            addends = {(row, column): starts[row].vector(offsets[column], lanes) for row, column in sums}
        elif product.bias is not None:
            by_row = tile.channels_in_rows
            bias = [
                product.bias.broadcast(at) if by_row else product.bias.vector(at * lanes)
                for at in (rows if by_row else columns)
            ]
            addends = {(row, column): bias[row if by_row else column] for row, column in sums}
        else:
            addends = {}
        for (row, column), total in totals.items():
            value = total + addends[row, column] if addends else total
            starts[row][offsets[column]] = finish(value, tile.epilogue, product.sums.dtype)
