"""The GEMM microkernel: C = beta * C + A · B, one register tile of MR by NR vectors at a time.

As in oneDNN's brgemm, A (`left`), B (`right`) and C (`sums`) have no leading dimensions. Tables of offsets lay them
over a convolution's arrays, so rank, stride and dilation are data, and every pass is this product with the roles
exchanged:

| pass                     | rows (M)         | columns (N)          | steps (K)        |
|--------------------------|------------------|----------------------|------------------|
| outputs, along positions | output channels  | vectors of positions | channels by taps |
| outputs, along channels  | positions        | vectors of channels  | channels by taps |
| weight gradient          | channels by taps | output channels      | positions        |
"""

import enum
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.dtypes import UINT8
from faltung.core.symbolic import SymArray, SymInt
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Sums,
    Value,
    Variable,
    ceil_div,
    convert,
    current_target,
    maximum,
    minimum,
    routine,
    where,
)
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import strided
from faltung.cpu.micro.dot import PAIRS, DotProduct
from faltung.cpu.micro.epilogue import Epilogue, finish
from faltung.cpu.micro.offsets import EvenOffsets, Offsets

# The most steps of K that are summed in registers before they are added to the sums in memory. It keeps one side's
# operands in the first-level cache, and float32's rounding error within 1e-5 even where all terms have one sign.
KC = 256
# Each row and each column holds a pointer in a general register, of which x86 has 16.
_MAX_POINTERS = 10
UNROLLINGS = (4, 3, 5, 2, 7)
# A multiple of every MR and NR. It stands for any long side when a tile is chosen.
LONG_SIDE = 2520
_LINE_BYTES = 64
# This many tiles fetch all of the next weights. With fewer, a product waits for memory anyway.
_FEWEST_TILES = 2


class Lanes(enum.Enum):
    """What the lanes of a vector run over."""

    COLUMNS = "neighbouring columns; the left operand is broadcast"
    K = "neighbouring steps of K; the lanes are added up at the end"
    BATCH = "separate products"


@dataclass(frozen=True)
class Tile:
    """The register tile, which is compiled in: MR is `rows`, and NR is `columns` vectors."""

    dot: DotProduct
    rows: int
    columns: int
    lanes: Lanes = Lanes.COLUMNS
    channels_in_rows: bool = False
    """Whether the output channels are the rows, or the columns. Their side has the bias, and its loop is outermost."""
    streams: bool = False
    """Whether to prefetch the next panel of B. The panels must lie back to back, in the order of their use."""
    shortens: bool = False
    """Whether a `short` tile is compiled as well. A few of those end the positions with little waste."""
    ends_in_half: bool = False
    """Whether the last column has half as many lanes. The tile must then span all output channels."""
    in_panels: bool = False
    """Whether B lies in whole panels, with a tile's columns side by side. One pointer then serves them all."""

    @property
    def length(self) -> int:
        """The tile's side along the positions."""
        return self.columns if self.channels_in_rows else self.rows

    @cached_property
    def short(self) -> "Tile":
        length = self.length - self.length // 3
        rows, columns = (self.rows, length) if self.channels_in_rows else (length, self.columns)
        return replace(self, rows=rows, columns=columns, shortens=False)

    def counts(self, positions: Index) -> tuple[Index, Index]:
        """Return how many whole tiles and how many short ones cover `positions`."""
        tiles, less = ceil_div(positions, self.length), self.length - self.short.length
        short = minimum((tiles * self.length - positions) // less, tiles) if self.shortens and less else 0
        return tiles - short, short

    def cycles(self, rows: int, columns: int, steps: float) -> float:
        """Estimate the time of a product with M = `rows`, N = `columns` and K = `steps`."""
        positions, channels = (columns, rows) if self.channels_in_rows else (rows, columns)
        whole, short = self.counts(positions)
        strips = ceil_div(channels, self.rows if self.channels_in_rows else self.columns)
        return float(strips * (whole * self._cycles(steps) + (short and short * self.short._cycles(steps))))

    def _cycles(self, steps: float) -> float:
        """Estimate one tile, in units of two multiply-adds. The wider a core, the more sums it needs in flight."""
        machine = current_machine()
        loads_per_cycle, latency = 2 * machine.loads / machine.multiplies, 2.2 * max(machine.multiplies, 2)
        cells = self.rows * (self.columns - 0.3 * self.ends_in_half)
        # A vector at an arbitrary position straddles two cache lines half of the time.
        loads = {
            Lanes.COLUMNS: self.rows + self.columns * (1.4 if self.channels_in_rows else 1),
            Lanes.K: 1.5 * self.rows + self.columns,
            Lanes.BATCH: self.rows + self.columns,
        }[self.lanes]
        # Each operand is also an instruction, and a vector is traffic from the second-level cache.
        step = (
            max(cells / 2, loads / loads_per_cycle, latency * self.dot.latency) * 0.9
            + 0.09 * self.rows
            + (0.2 if self.channels_in_rows else 0.12) * self.columns
        )
        finishing = 16 + cells * (4 if self.lanes is Lanes.K else 1.5)
        return steps * step + finishing * max(steps / KC, 1)


@cache
def _tiles(dot: DotProduct, lanes: Lanes, channels_in_rows: bool, registers: int) -> list[Tile]:
    """List the tiles that fit: registers hold the sums, the shorter side's operands, and one of the other side's."""
    spare = 1 + (lanes is Lanes.K) + dot.by_halves * (1 if dot.k_pack == 1 else 3)
    shapes = [(rows, columns) for rows in range(1, _MAX_POINTERS) for columns in range(1, _MAX_POINTERS + 1 - rows)]
    fitting = [shape for shape in shapes if 7 <= shape[0] * shape[1] <= registers - min(shape) - spare]
    return [Tile(dot, rows, columns, lanes, channels_in_rows) for rows, columns in fitting]


def choose_tile(
    dot: DotProduct, rows: int, columns: int, steps: float, lanes: Lanes = Lanes.COLUMNS, channels_in_rows: bool = False
) -> Tile:
    """Return the cheapest tile for a product with M = `rows`, N = `columns` and K = `steps`."""
    rows, columns = (count if count < 96 else LONG_SIDE for count in (rows, columns))
    tiles = _tiles(dot, lanes, channels_in_rows, current_target().registers)
    return min(tiles, key=lambda tile: tile.cycles(rows, columns, steps))


class Unroll(NamedTuple):
    """The unrolling of K: each entry of the steps stands for `factor` steps, `left` apart in A and `right` in B.

    That takes up to a fifth of the inner loop's instructions away, which counts where two threads share a core.
    """

    factor: int = Known(1)
    left: Index = Known(0)
    right: Index = Known(0)


class KTail(NamedTuple):
    """The remainder of K: more steps, with A and B `shifts` further on, of which only the first `lanes` lanes count."""

    steps: Offsets
    shifts: tuple[Index, ...]
    lanes: Index | None


class GemmArgs(NamedTuple):
    """The run-time arguments of `gemm_microkernel`, which states their contract."""

    left: Pointer
    right: Pointer
    sums: Pointer
    rows: Offsets
    """For each row, its offsets in `left` and in `sums`."""
    columns: Offsets
    """For each column, its offsets in `right` and in `sums`."""
    steps: Offsets
    """For each step of K, its offsets in `left` and in `right`."""
    unroll: Unroll = Unroll()
    bias: Pointer | None = None
    beta: Index | None = None
    """1 to add to what `sums` holds, 0 to overwrite it, and None to write final results."""
    epilogue: Epilogue | None = None
    operands: tuple[Pointer, ...] = ()
    """The epilogue's further inputs, laid out as the sums are."""
    k_tail: KTail | None = None
    safe_steps: Offsets | None = None
    """More steps, on whose samples `BYTE_PAIRS` cannot saturate. A product with a `k_tail` has none."""


class Side(NamedTuple):
    """The rows of one tile, or its columns."""

    numbers: list[Value]
    operands: list[Pointer]
    places: list[Value]
    """The offsets in C."""


def sides(k: Kernel, operand: Pointer, offsets: Offsets, size: int, start: Index, stop: Index) -> Iterator[Side]:
    """Loop over tiles of `size` rows or columns. One that passes the end repeats the last, and stores it again."""
    last = offsets.length - 1
    for first in k.range(start, stop, size):
        numbers = [first, *(minimum(first + n, last) for n in range(1, size))]
        pairs = [offsets.pair(number) for number in numbers]
        yield Side(numbers, [operand + pair[0] for pair in pairs], [pair[1] for pair in pairs])


def _along_positions(
    k: Kernel, tile: Tile, operand: Pointer, offsets: Offsets, edge: Index
) -> Iterator[tuple[Tile, Side]]:
    """Loop over whole tiles up to `edge`, and over short ones from there on."""
    yield from ((tile, side) for side in sides(k, operand, offsets, tile.length, 0, edge))
    if tile.shortens and tile.short.length < tile.length:
        yield from ((tile.short, side) for side in sides(k, operand, offsets, tile.short.length, edge, offsets.length))


@routine
def gemm_microkernel(k: Kernel, tile: Tile, args: GemmArgs) -> None:
    """Compute, for each row (a, c) of `args.rows` and each column (b, d) of `args.columns`:

        sums[c + d] = (sums[c + d] if beta else bias) + Σ over steps (p, q) of left[a + p] · right[b + q]

    - M, N and K are the lengths of the tables, and need not be multiples of the tile.
    - A and B hold what `tile.dot` multiplies, with `k_pack` neighbours of K in a lane. C and the bias have the type
      `dot.total`; only final results may have another.
    - B is read in whole vectors, and so is A unless the lanes are `COLUMNS`. C is written in whole vectors unless they
      are `K`. All of that must be valid memory, but need not be aligned. C must not overlap A or B.
    - A panel is read whole, even beyond the last column. What is found there reaches no sum.
    - With a `beta` of 0 or 1, K runs in parts of at most KC. The elements of C must be distinct, and there must be no
      epilogue. With 0, what C held is ignored, even NaN.
    - With None, K runs in one part, which the caller keeps short enough to be accurate. The epilogue applies. C is not
      read, so its vectors may overlap.
    - An element is summed in the order of the steps, so its bits do not depend on the tile in which it falls.
    """
    order, width = (1, tile.rows) if tile.channels_in_rows else (-1, tile.columns)
    outer, inner = [(args.left, args.rows), (args.right, args.columns)][::order]
    edge = tile.counts(inner[1].length)[0] * tile.length if tile.shortens else inner[1].length
    for channels in sides(k, *outer, width, 0, outer[1].length):
        for first, part in _parts(k, args):
            usual = part._replace(steps=part.safe_steps or part.steps)
            ahead = NextPanel.of(k, tile, usual, channels.operands[0]) if tile.streams else None
            for shape, others in _along_positions(k, tile, *inner, edge):
                rows, columns = (channels, others)[::order]
                sums = k.zeros(shape.rows, shape.columns, tile.dot.total)
                for row in range(shape.rows * shape.ends_in_half):
                    sums[row, shape.columns - 1] = sums[row, shape.columns - 1].halves()[0]
                if args.operands and not tile.channels_in_rows:
                    _fetch_ends(k, args, rows, columns)
                quick = replace(shape, dot=replace(tile.dot, saturates=True)) if part.safe_steps else shape
                accumulate(k, quick, sums, rows.operands, columns.operands, usual.steps, part.unroll, ahead)
                if part.safe_steps:
                    accumulate(k, shape, sums, rows.operands, columns.operands, part.steps, part.unroll)
                if part.k_tail:
                    _accumulate_row_ends(k, shape, sums, rows, columns, part.k_tail)
                _store(k, shape, args, sums, rows, columns, first)


def _fetch_ends(k: Kernel, args: GemmArgs, rows: Side, columns: Side) -> None:
    """Prefetch the tile of C and of the epilogue's operands, so that they arrive during the arithmetic."""
    for array in (args.sums, *args.operands):
        for row, column in itertools.product(
            rows.places, columns.places[:: max(_LINE_BYTES // k.target.vector_bytes, 1)]
        ):
            (array + row).prefetch(column)


def _parts(k: Kernel, args: GemmArgs) -> Iterator[tuple[Index, GemmArgs]]:
    """Split K into parts of at most KC steps. Yield whether each one overwrites C, and its arguments."""
    if args.beta is None:
        yield True, args
        return
    more = args.k_tail.steps if args.k_tail else args.safe_steps
    lists = [args.steps] if more is None else [args.steps, more]
    longest = maximum(maximum(lists[0].length, lists[-1].length), 1)
    depth = ceil_div(longest, ceil_div(longest, KC // args.unroll.factor))
    for start in k.range(0, longest, depth, nonempty=True):
        parts = [offsets.part(start, minimum(depth, offsets.length - start)) for offsets in lists]
        k_tail = args.k_tail and args.k_tail._replace(steps=parts[1])
        safe_steps = args.safe_steps and parts[1]
        yield (start + args.beta) == 0, args._replace(steps=parts[0], k_tail=k_tail, safe_steps=safe_steps)


class NextPanel(NamedTuple):
    """Prefetches the next panel of weights, spread evenly over the tiles that use the present one."""

    address: Variable
    pace: Index
    per_entry: int

    @staticmethod
    def of(k: Kernel, tile: Tile, part: GemmArgs, panel: Pointer, most: int | None = None) -> "NextPanel":
        """Plan at `most` so many cache lines for each entry of the steps: by default, one for 12 multiply-adds."""
        most = most or part.unroll.factor * tile.rows * tile.columns // 12 + 1
        entry = part.unroll.factor * tile.columns * k.lanes(panel.dtype)
        start, size = panel + part.steps.pair(0)[1] + part.steps.length * entry, entry * panel.dtype.itemsize
        per_entry = min(ceil_div(size, _LINE_BYTES * _FEWEST_TILES), most)
        pace = minimum(ceil_div(k.index(size), per_entry * ceil_div(part.rows.length, tile.rows)), _LINE_BYTES)
        return NextPanel(k.variable(start.address()), pace, per_entry)

    def advance(self, k: Kernel, step: int, steps: int) -> None:
        for _ in range(step, self.per_entry, steps):
            k.pointer(self.address.value, UINT8).prefetch()
            self.address.value += self.pace


def accumulate(
    k: Kernel,
    tile: Tile,
    sums: Sums,
    lefts: list[Pointer],
    rights: list[Pointer],
    steps: Offsets | EvenOffsets,
    unroll: Unroll,
    ahead: NextPanel | None = None,
    mask: Value | None = None,
) -> None:
    """Emit the loop over K. The operands of the tile's shorter side stay in registers while the other's pass by."""
    dot = tile.dot
    order = sorted(sums, key=lambda cell: cell if tile.rows >= tile.columns else cell[::-1])
    size = min(tile.rows, tile.columns) if dot == PAIRS else 1
    lines = [order[n : n + size] for n in range(0, len(order), size)]

    @cache
    def load(pointer: Pointer, broadcast: bool, lanes: int) -> Value:
        if broadcast and lanes < k.lanes(dot.total):
            return load(pointer, True, 2 * lanes).halves()[0]
        packs = pointer.cast(dot.total)
        value = packs.broadcast() if broadcast else packs.vector(0, lanes)
        return value if mask is None else where(mask, value, 0)

    for left_offset, right_offset in steps.each(k):
        left_places = _places(lefts, left_offset, unroll.left)
        right_places = _places(rights[:1] if tile.in_panels else rights, right_offset, unroll.right)
        for step in range(unroll.factor):
            left, right = next(left_places), next(right_places)
            right = strided(right[0], k.lanes(dot.total) * dot.k_pack, tile.columns) if tile.in_panels else right
            for cells in lines:
                terms = []
                for row, column in cells:
                    lanes = sums[row, column].lanes
                    factors = load(left[row], tile.lanes is Lanes.COLUMNS, lanes), load(right[column], False, lanes)
                    terms.append((sums[row, column], *factors))
                for cell, total in zip(cells, dot.add_each(terms), strict=True):
                    sums[cell] = total
            if ahead:
                ahead.advance(k, step, unroll.factor)


def _places(operands: list[Pointer], offset: Value, stride: Index) -> Iterator[list[Pointer]]:
    """Yield the operands' addresses, step after step. A known stride becomes part of each load, and costs nothing."""
    for step in itertools.count():
        yield [operand + offset + (step * stride if isinstance(stride, Known) else 0) for operand in operands]
        offset = offset if isinstance(stride, Known) else offset + stride


def _accumulate_row_ends(k: Kernel, tile: Tile, sums: Sums, rows: Side, columns: Side, k_tail: KTail) -> None:
    """Add the tail of K. Both factors are masked: what lies beyond a row may be NaN, and belongs to no sum."""
    dtype = sums[0, 0].dtype
    counted = None if k_tail.lanes is None else k.constant(range(k.lanes(dtype)), dtype) < convert(k_tail.lanes, dtype)
    lefts, rights = (
        [at + shift for at in side.operands] for side, shift in zip((rows, columns), k_tail.shifts, strict=True)
    )
    accumulate(k, tile, sums, lefts, rights, k_tail.steps, Unroll(), mask=counted)


def _store(k: Kernel, tile: Tile, args: GemmArgs, sums: Sums, rows: Side, columns: Side, first: Index) -> None:
    """Add the bias or the old C to a tile's sums, apply the epilogue, and write them."""
    totals = {cell: sums[cell].sum() if tile.lanes is Lanes.K else sums[cell] for cell in sums}
    lanes = [totals[0, column].lanes for column in range(tile.columns)]

    # Beyond the last column a panel gives other sums, which the last one's must overwrite.
    order = sorted(totals, key=lambda cell: (cell[0], -cell[1])) if tile.in_panels else totals

    def load(array: Pointer) -> dict[tuple[int, int], Value]:
        starts = [array + place for place in rows.places]
        return {(row, column): starts[row].vector(columns.places[column], lanes[column]) for row, column in totals}

    for case in k.cases(first, True):
        values = {cell: totals[cell] + held for cell, held in load(args.sums).items()} if case else totals
        if args.bias and not case and tile.channels_in_rows:
            bias = [args.bias.broadcast(number) for number in rows.numbers]
            values = {(row, column): value + bias[row] for (row, column), value in values.items()}
        elif args.bias and not case:
            bias = [
                args.bias.vector(n * k.lanes(args.bias.dtype), m) for n, m in zip(columns.numbers, lanes, strict=True)
            ]
            values = {(row, column): value + bias[column] for (row, column), value in values.items()}
        operands, starts = list(map(load, args.operands)), [args.sums + place for place in rows.places]
        for row, column in order:
            value = values[row, column]
            others = [operand[row, column] for operand in operands]
            starts[row][columns.places[column]] = finish(value, args.epilogue, args.sums.dtype, others)


def _is_even(offsets: Any, size: int) -> bool:
    """Whether all runs of `size` offsets have one and the same step, at any size of the input."""
    parts = (
        [offsets.constant, *(part for _, part in offsets.terms.values())] if type(offsets) is SymArray else [offsets]
    )
    return all((np.diff(part.reshape(-1, size)) == part[1] - part[0]).all() for part in parts)


def unrolled(left: Any, right: Any, known: tuple[bool, bool], sizes: Sequence[int] = UNROLLINGS) -> Unroll:
    """Unroll K by the first of `sizes` in which the offsets come in evenly spaced runs.

    A distance is compiled in if it is short, or if `known` says so for its side.
    """

    def distance(offsets: Any, fixed: bool) -> Index:
        gap = SymArray.combine(lambda part: part[1] - part[0], offsets)
        return gap if type(gap) is SymInt else Known(gap) if fixed or abs(gap) <= 8 else int(gap)

    for size in sizes:
        if len(left) and len(left) % size == 0 and _is_even(left, size) and _is_even(right, size):
            return Unroll(Known(size), *map(distance, (left, right), known))
    return Unroll()
