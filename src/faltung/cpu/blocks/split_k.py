"""The macrokernel of a weight gradient: a GEMM whose K, the positions, is split among tasks.

The positions are split into *boxes* that fit the cache, and the boxes are dealt into *pieces*, by the shape alone. A
task sums one piece for one block of the weights, and a second stage adds the pieces in order: no atomics, and the same
bits on any number of threads.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from faltung.cpu.blocks.blocking import EvenSplit, Split, locate
from faltung.cpu.blocks.pack import Patch, pack
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, minimum, routine, where
from faltung.cpu.jit.narrow import bfloat16_pairs
from faltung.cpu.micro.copy import Route, View, copy
from faltung.cpu.micro.gemm import GemmArgs, KTail, Lanes, Tile, Unroll, gemm_microkernel
from faltung.cpu.micro.offsets import Offsets, Positions, remember


class Partials(NamedTuple):
    """The sums of every piece of every block."""

    pointer: Pointer
    size: Index
    pieces: Index

    def of(self, block: Index, piece: Index) -> Pointer:
        return View(self.pointer, (self.pieces * self.size, self.size)).at(block, piece).pointer


class GradientOutput(NamedTuple):
    """The copy of a block's sums to the weight gradient. Its views have the axes (group, output, input, *taps)."""

    splits: tuple[Split, ...]
    taps: tuple[Index, ...]
    sums: View
    result: View
    route: Route

    def store(self, k: Kernel, block: Index, sums: Pointer) -> None:
        starts, counts = locate(block, self.splits)
        copy(k, self.route, (*counts, *self.taps), self.result.at(*starts), View(sums, self.sums.strides))


class WeightGradientJob(NamedTuple):
    output: GradientOutput
    size: Index
    """The number of elements in a block's sums."""
    totals: Pointer
    """Scratch for those sums in double width, which a task uses if it has more than `boxes_per_total` boxes."""
    partials: Partials | None
    boxes: tuple[EvenSplit, ...]
    round: tuple[Index, Index]
    """The first box and the number of boxes of this stage. A stage is short enough for Ctrl-C to wait for it."""
    boxes_per_total: Index
    dims: tuple[tuple[Index, Index], ...]
    """The stride and the lowest shift, for each axis."""
    x: Patch | View
    gradient: Patch | View
    """A view is read in place."""
    packed: Pointer
    """The block and the box that this thread's patches hold, counted from 1."""
    step: Any
    """A named tuple of arguments whose `__call__(k, boxes)` sums a `BoxRange` with a microkernel."""
    pairs_items: bool
    """Whether the first half of a box's items take in the second, as pairs of bfloat16."""


class Box(NamedTuple):
    """The operands of one product, the lengths of its positions, and its `beta`."""

    x: View
    gradient: View
    counts: list[Index]
    beta: Value


class BoxRange(NamedTuple):
    """The boxes from `first` up to `last`, to be summed for one block of the weights."""

    job: WeightGradientJob
    block: Value
    first: Value
    last: Value

    @property
    def patches(self) -> tuple[Patch, Patch]:
        """The patches of x and of the gradient, for a microkernel that has both packed."""
        assert isinstance(self.job.x, Patch) and isinstance(self.job.gradient, Patch)
        return self.job.x, self.job.gradient

    @property
    def channels(self) -> list[Index]:
        """The block's groups, outputs and inputs."""
        return locate(self.block, self.job.output.splits)[1]

    def load(self, k: Kernel, box: Value) -> list[Index]:
        """Pack a box into the patches unless they hold it, and return its lengths."""
        with k.when(remember(self.job.packed, [self.block + 1, box])):
            _pack_box(k, self.job._replace(step=None, partials=None), self.block, box)
        items, *lengths = locate(box, self.job.boxes)[1]
        return [ceil_div(items, 2) if self.job.pairs_items else items, *lengths]

    def boxes(self, k: Kernel) -> Iterator[Box]:
        """Pack each box in turn, and yield it."""
        job = self.job
        for box in k.range(self.first, self.last, nonempty=True):
            counts, sides = self.load(k, box), zip((job.x, job.gradient), _corners(job, self.block, box), strict=True)
            x, gradient = (side.view if isinstance(side, Patch) else side.at(*corner) for side, corner in sides)
            yield Box(x, gradient, counts, minimum(box - self.first, 1))


def _corners(job: WeightGradientJob, block: Value, box: Value) -> tuple[list[Index], list[Index]]:
    """Return where a block's box starts in x and in the gradient, along the axes (channel, batch, *spatial)."""
    (group, output, channel), starts = locate(block, job.output.splits)[0], locate(box, job.boxes)[0]
    origins = [start * down + low for start, (down, low) in zip(starts, job.dims, strict=True)]
    _, outputs, channels = (split.size for split in job.output.splits)
    return [group * channels + channel, *origins], [group * outputs + output, *starts]


class DirectSummation(NamedTuple):
    """The calls of the GEMM microkernel that sum a range of boxes."""

    tile: Tile
    positions: Positions
    row_ends: Positions | None
    """The positions at the ends of rows, which do not fill an entry of `positions`."""
    stride: Unroll
    rows: Offsets
    columns: Offsets

    def __call__(self, k: Kernel, span: BoxRange) -> None:
        sums = span.job.output.sums
        (groups, outputs, channels), lanes = span.channels, k.lanes(sums.pointer.dtype)
        rows = self.rows.part(0, channels * math.prod(span.job.output.taps))
        columns = self.columns.part(0, ceil_div(outputs, lanes) if self.tile.lanes is Lanes.COLUMNS else outputs)
        for x, gradient, counts, beta in span.boxes(k):
            k_tail = None
            if self.row_ends:
                rest, masked = counts[-1] % self.positions.multiples[-1], self.tile.lanes is Lanes.K
                counts[-1] -= rest
                ends = self.row_ends.of_box(k, [*counts[:-1], minimum(rest, 1) if masked else rest])
                shifts = tuple(counts[-1] * stride for stride in self.positions.strides[-1])
                k_tail = KTail(ends, shifts, rest if masked else None)
            steps = self.positions.of_box(k, counts)
            for n in k.range(0, groups, lanes if self.tile.lanes is Lanes.BATCH else 1, nonempty=True):
                operands = x.at(n * channels).pointer, gradient.at(n * outputs).pointer, sums.at(n).pointer
                gemm_microkernel(
                    k, self.tile, GemmArgs(*operands, rows, columns, steps, self.stride, beta=beta, k_tail=k_tail)
                )


@routine
def sum_piece(k: Kernel, task: Value, job: WeightGradientJob) -> None:
    k.is_glue()
    (done, boxes), pieces = job.round, job.partials.pieces if job.partials else 1
    block, piece = task // pieces, task % pieces
    first, last = done + boxes * piece // pieces, done + boxes * (piece + 1) // pieces
    sums, is_long = job.output.sums.pointer, last - first > job.boxes_per_total
    for start in k.range(first, last, job.boxes_per_total, nonempty=True):
        job.step(k, BoxRange(job, block, start, minimum(start + job.boxes_per_total, last)))
        with k.when(is_long):
            _add(k, job.totals, sums, job.size, start > first)
    with k.when(is_long):
        _add(k, sums, job.totals, job.size, k.index(False))
    if job.partials:
        _add(k, job.partials.of(block, piece), sums, job.size, done > 0)
    else:
        job.output.store(k, block, sums)


@routine
def _pack_box(k: Kernel, job: WeightGradientJob, block: Value, box: Value) -> None:
    k.is_glue()
    (groups, outputs, channels), items = locate(block, job.output.splits)[1], locate(box, job.boxes)[1][0]
    sides = zip((job.x, job.gradient), _corners(job, block, box), (channels, outputs), strict=True)
    for side, (channel, *origins), count in sides:
        if isinstance(side, Patch):
            pack(k, side, channel, groups * count, origins)
            if job.pairs_items:
                _pair_items(k, View(side.view.pointer, side.view.strides[:2]), side.planes, items)


@routine
def _pair_items(k: Kernel, patch: View, planes: Index, items: Index) -> None:
    """Pair the samples of the first half of the items with those of the second, in place. Zeros stay zeros."""
    lanes, half = k.lanes(FLOAT32), ceil_div(items, 2) * patch.strides[1]
    numbers, rest = k.constant(range(lanes), INT32), items * patch.strides[1] - half
    for plane in k.range(planes, nonempty=True):
        start = patch.at(plane).pointer
        for at in k.range(0, half, lanes, nonempty=True):
            first = start.vector(at)
            second = where(numbers < convert(rest - at, INT32), start.vector(minimum(half + at, half + rest)), 0)
            start[at] = where(numbers < convert(half - at, INT32), bfloat16_pairs(first, second), first)


@routine
def _add(k: Kernel, totals: Pointer, sums: Pointer, size: Index, keep: Index) -> None:
    """Add `sums` to `totals`, or unless `keep` holds, replace those."""
    lanes = min(k.lanes(totals.dtype), k.lanes(sums.dtype))
    for case in k.cases(keep, True):
        for at in k.range(0, size, lanes):
            terms = convert(sums.vector(at, lanes), totals.dtype)
            totals[at] = terms if case else totals.vector(at, lanes) + terms


def double_width(dtype: DType) -> DType:
    return FLOAT64 if is_float(dtype) else INT64


@routine
def add_pieces(k: Kernel, task: Value, job: tuple[Partials, Split]) -> None:
    """Leave the total of one slice of a block's pieces in its first piece."""
    partials, slices = job
    block, (start, length) = task // slices.blocks, slices.block(task % slices.blocks)
    first, dtype = partials.of(block, 0), partials.pointer.dtype
    for at in k.range(start, start + length, k.lanes(dtype)):
        total = k.variable(convert(first.vector(at), double_width(dtype)))
        for piece in k.range(1, partials.pieces):
            total.value += convert(partials.of(block, piece).vector(at), double_width(dtype))
        first[at] = convert(total.value, dtype)


@routine
def store_total(k: Kernel, block: Value, job: tuple[Partials, GradientOutput]) -> None:
    k.is_glue()
    partials, output = job
    output.store(k, block, partials.of(block, 0))
