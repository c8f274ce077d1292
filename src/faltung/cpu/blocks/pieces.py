"""The loop nest of a weight gradient.

The positions are cut into boxes, and the boxes are dealt into pieces, by the shape alone. A task sums one piece for
one block of the weights, and a second stage adds the pieces in order: no atomics, and the same bits on any threads.
"""

import math
from typing import NamedTuple

from faltung.cpu.blocks.blocking import Cut, EvenCut, locate
from faltung.cpu.blocks.pack import Patch, pack
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, minimum, routine, where
from faltung.cpu.micro.copy import Route, View, copy
from faltung.cpu.micro.offsets import Offsets, Positions
from faltung.cpu.micro.product import Lanes, Partial, Product, Stride, Tile, multiply


class Totals(NamedTuple):
    """The sums of every piece of every block of weights; or, if `private`, of the one that a thread is at."""

    pointer: Pointer
    size: Index
    pieces: Index
    private: bool

    def of(self, block: Index, piece: Index) -> Pointer:
        if self.private:
            return self.pointer
        return View(self.pointer, (self.pieces * self.size, self.size)).at(block, piece).pointer


class Output(NamedTuple):
    """Its views have the axes (group, output, input, *taps)."""

    cuts: tuple[Cut, ...]
    taps: tuple[Index, ...]
    sums: View
    result: View
    route: Route

    def store(self, k: Kernel, block: Index, sums: Pointer) -> None:
        starts, counts = locate(block, self.cuts)
        copy(k, self.route, (*counts, *self.taps), self.result.at(*starts), View(sums, self.sums.strides))


class Job(NamedTuple):
    output: Output
    totals: Totals | None
    boxes: tuple[EvenCut, ...]
    round: tuple[Index, Index]
    """The first box and the number of boxes of this stage. A stage is short enough for Ctrl-C to wait for it."""
    boxes_per_total: Index
    walks: tuple[tuple[Index, Index], ...]
    """The stride and the lowest shift, for each axis."""
    x: Patch
    gradient: Patch
    positions: Positions
    row_ends: Positions
    tile: Tile
    stride: Stride
    rows: Offsets
    columns: Offsets


@routine
def sum_piece(k: Kernel, task: Value, job: Job) -> None:
    k.is_glue()
    (done, boxes), pieces = job.round, job.totals.pieces if job.totals else 1
    block, piece = task // pieces, task % pieces
    first, last = done + boxes * piece // pieces, done + boxes * (piece + 1) // pieces
    sums = job.output.sums.pointer
    for start in k.range(first, last, job.boxes_per_total, nonempty=True):
        for box in k.range(start, minimum(start + job.boxes_per_total, last), nonempty=True):
            _sum_box(k, job, block, box, add=minimum(box - start, 1))
        if job.totals:
            _add(k, job.totals.of(block, piece), sums, job.totals.size, (start > first) | (done > 0))
        else:
            job.output.store(k, block, sums)
    if job.totals and job.totals.private:
        job.output.store(k, block, job.totals.pointer)


def _sum_box(k: Kernel, job: Job, block: Value, box: Value, add: Value) -> None:
    (group, output, channel), (groups, outputs, channels) = locate(block, job.output.cuts)
    starts, counts = locate(box, job.boxes)
    origins = [start * down + low for start, (down, low) in zip(starts, job.walks, strict=True)]
    _, all_outputs, all_channels = (cut.size for cut in job.output.cuts)
    pack(k, job.x, group * all_channels + channel, groups * channels, origins)
    pack(k, job.gradient, group * all_outputs + output, groups * outputs, starts)
    x, gradient, sums, lanes = job.x.view, job.gradient.view, job.output.sums, k.lanes(job.output.sums.pointer.dtype)
    rest = counts[-1] % job.positions.grains[-1]
    counts[-1] -= rest
    masked = job.tile.lanes is Lanes.STEPS
    ends = job.row_ends.of_box(k, [*counts[:-1], minimum(rest, 1) if masked else rest])
    shifts = tuple(counts[-1] * stride for stride in job.positions.strides[-1])
    partial = Partial(ends, shifts, rest if masked else None)
    steps = job.positions.of_box(k, counts)
    rows = job.rows.part(0, channels * math.prod(job.output.taps))
    columns = job.columns.part(0, ceil_div(outputs, lanes) if job.tile.lanes is Lanes.COLUMNS else outputs)
    for n in k.range(0, groups, lanes if job.tile.lanes is Lanes.PRODUCTS else 1, nonempty=True):
        operands = x.at(n * channels).pointer, gradient.at(n * outputs).pointer, sums.at(n).pointer
        multiply(k, job.tile, Product(*operands, rows, columns, steps, job.stride, add=add, partial=partial))


@routine
def _add(k: Kernel, totals: Pointer, sums: Pointer, size: Index, keep: Value) -> None:
    lanes = k.lanes(totals.dtype)
    for at in k.range(0, size, lanes):
        totals[at] = where(keep, totals.vector(at), 0) + convert(sums.vector(at, lanes), totals.dtype)


@routine
def add_pieces(k: Kernel, block: Value, job: tuple[Totals, Output]) -> None:
    k.is_glue()
    totals, output = job
    for piece in k.range(1, totals.pieces):
        _add(k, totals.of(block, 0), totals.of(block, piece), totals.size, piece > 0)
    output.store(k, block, totals.of(block, 0))
