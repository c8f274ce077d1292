"""Products of two arrays that both change from call to call.

A task computes a block of the result in scratch. It packs one panel of the right operand at a time, which stays in the
first-level cache while the left operand is broadcast from where it lies. The operands may exchange their roles.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.chain import Chain
from faltung.core.dense import MatmulProblem
from faltung.core.dtypes import FLOAT32
from faltung.core.elementwise import ElementwiseProblem, ReduceProblem
from faltung.core.functions import chain_cost
from faltung.core.symbolic import SymInt, surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit
from faltung.cpu.dense.pairs import pair_columns, pair_rows, takes_pairs
from faltung.cpu.dense.panel import Upcoming, float_tile, multiply_panel, usual_tile
from faltung.cpu.dense.staging import (
    ResultWriter,
    WorkItems,
    batched_views,
    clear,
    inner_axes,
    smallest_fitting,
    transposed,
)
from faltung.cpu.elementwise import ELEMENTWISE, REDUCTIONS
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Value,
    ceil_div,
    current_target,
    maximum,
    minimum,
    round_up,
    routine,
)
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, unguarded_route
from faltung.cpu.micro.gemm import KC, Lanes, Tile
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# With no more rows or columns than this, a product waits for its other operand, which is then not worth packing.
_THIN = 4
_PANEL_BYTES = 24 << 10
# Packing a panel costs about as much as multiplying it by ten rows, so a block has at least this many if it can.
_FEWEST_ROWS = 64
_BLOCK_PANELS = 4
# A thin product reads this many rows of the right operand side by side, each over this many panels.
_THIN_DEPTH, _THIN_PANELS = 32, 16
_WANTED_TASKS = 16
# K is split among tasks only into pieces of at least this length.
_LEAST_PIECE = 4096
# Stands for a size that changes, in estimates.
_USUAL_SIZE = 256


class _Orientation(NamedTuple):
    """A product in one of its two orientations. Each view has the batch axes, and then those of a matrix."""

    batch: list[Index]
    rows: Index
    columns: Index
    depth: Index
    left: View
    right: View
    outputs: list[View]
    """The epilogue's operands and the result."""

    def exchanged(self) -> "_Orientation":
        left, right, *outputs = map(transposed, (self.right, self.left, *self.outputs))
        return _Orientation(self.batch, self.columns, self.rows, self.depth, left, right, outputs)

    def with_batch_in_rows(self) -> "_Orientation":
        """Matrices that share their right operand, and follow each other in memory, are one taller matrix."""
        if not (self.batch and surely(self.right.strides[-3] == 0)):
            return self
        if any(
            view.strides[-3] != view.strides[-2] * self.rows and self.rows > 1 for view in (self.left, *self.outputs)
        ):
            return self
        dropped = -3 if self.rows > 1 else -2
        left, *outputs = (_without_axis(view, dropped) for view in (self.left, *self.outputs))
        rows, right = self.batch[-1] * self.rows, _without_axis(self.right, -3)
        return _Orientation(self.batch[:-1], rows, self.columns, self.depth, left, right, outputs).with_batch_in_rows()

    def relative_cost(self) -> float:
        """Estimate what idle lanes, transposing copies and a strided left operand add to the arithmetic."""
        sizes = self.rows, self.columns, self.depth
        rows, columns, depth = (_USUAL_SIZE if type(size) is SymInt else size for size in sizes)
        packing = (8 if _is_contiguous(self.right) else 16) / min(rows, _USUAL_SIZE)
        storing = (8 if _is_contiguous(self.outputs[-1]) else 16) / depth
        used = columns / round_up(columns, current_target().lanes(FLOAT32))
        return float((1 if _is_contiguous(self.left) else 1.1) / used + packing + storing)


def _without_axis(view: View, axis: int) -> View:
    return View(view.pointer, (*view.strides[:axis], *view.strides[axis + 1 :]))


def _is_contiguous(view: View) -> bool:
    return surely(view.strides[-1] == 1)


def _is_thin(size: Index) -> bool:
    return bool(size == 1) or surely(size <= _THIN)


class _PanelBlocking(NamedTuple):
    tile: Tile
    width: int
    """The columns of a panel."""
    panels: int
    """The most panels in a block."""
    depth: int
    """The most steps along K between two additions to the sums in memory."""
    in_place: bool
    """Whether the right operand is read where it lies, as far as it fills whole vectors."""


def _choose(operands: _Orientation, pairs: bool) -> tuple[_Orientation, _PanelBlocking]:
    target, both = current_target(), (operands, operands.exchanged())
    lanes = target.lanes(FLOAT32)
    for each in both:
        if _is_thin(each.columns) and _is_contiguous(each.left) and each.depth >= lanes:
            columns = int(each.columns)
            rows = min(8 if columns == 1 else 4, (target.registers - columns - 2) // columns)
            tile = float_tile(min(rows, int(each.rows)) if _is_thin(each.rows) else rows, columns, Lanes.K)
            in_place = _is_contiguous(transposed(each.right))
            return each, _PanelBlocking(tile, columns, 1, KC * lanes // 4, in_place)
    for each in both:
        if _is_thin(each.rows):
            tile = float_tile(int(each.rows), 4 if 4 * (each.rows + 1) <= target.registers else 3)
            in_place = _is_contiguous(each.right)
            return each, _PanelBlocking(tile, tile.columns * lanes, _THIN_PANELS, _THIN_DEPTH, in_place)
    tile = usual_tile(target, pairs)
    depth = min(KC, _PANEL_BYTES // (tile.columns * target.vector_bytes))
    return min(both, key=_Orientation.relative_cost), _PanelBlocking(
        tile, tile.columns * lanes, _BLOCK_PANELS, depth, False
    )


class _MatmulJob(NamedTuple):
    items: WorkItems
    """The batch axes, then the blocks of the three splits."""
    pieces: EvenSplit
    """Of K. Each piece has a result of its own."""
    rows: EvenSplit
    columns: EvenSplit
    blocking: _PanelBlocking
    left: View
    right: View
    contiguous_axis: Known | None
    """Of the right operand's matrices. If they have one, the next panel is prefetched."""
    packing: Route
    panel: View
    sums: View
    store: ResultWriter
    left_pairs: tuple[Route, View] | None
    """For a tile of bfloat16: the copy that rounds a block of the left operand, and its target."""


@routine
def _matmul(k: Kernel, task: Value, job: _MatmulJob) -> None:
    k.is_glue()
    for *batch, piece, row_block, column_block in job.items.of_task(k, task):
        (row, rows), (column, columns) = job.rows.block(row_block), job.columns.block(column_block)
        first, length = job.pieces.block(piece)
        chunks = ceil_div(length, job.blocking.depth)
        for chunk in k.range(chunks, nonempty=True):
            start = chunk * length // chunks
            depth = (chunk + 1) * length // chunks - start
            left = inner_axes(job.left, (*batch, row, first + start))
            if job.left_pairs:
                pair_columns(k, *job.left_pairs, left, rows, depth)
                left = job.left_pairs[1]
            for at in k.range(0, columns, job.blocking.width, nonempty=True):
                right = inner_axes(job.right, (*batch, first + start, column + at))
                counts = rows, minimum(columns - at, job.blocking.width), depth
                _multiply(k, job, left, right, job.sums.at(0, at), counts, minimum(chunk, 1))
        job.store(k, job.sums, (piece, *batch, row, column), (rows, columns))


def _multiply(
    k: Kernel, job: _MatmulJob, left: View, right: View, sums: View, counts: Sequence[Index], beta: Index
) -> None:
    """Pack one panel unless it can be read in place, and multiply the block's rows by it."""
    rows, columns, depth = counts
    tile, lanes = job.blocking.tile, k.lanes(FLOAT32)
    if tile.lanes is Lanes.K:
        if not job.blocking.in_place:
            copy(k, job.packing, (depth, columns), job.panel, right)
        multiply_panel(k, tile, left, right if job.blocking.in_place else job.panel, sums, rows, depth, beta)
        return
    upcoming = None
    if (axis := job.contiguous_axis) is not None and not job.blocking.in_place:
        extents, next_panel = (depth, job.blocking.width), right.at(0, job.blocking.width).pointer
        upcoming = Upcoming(next_panel, right.strides[1 - axis], extents[1 - axis], extents[axis])
    is_whole = (columns & (lanes - 1)) == 0
    for packs in k.cases(is_whole if job.blocking.in_place else False, True):
        if packs:
            # Idle lanes are never stored, but stale subnormal numbers in them would be slow.
            with k.when((columns & (lanes - 1)) != 0):
                clear(k, job.panel.pointer, depth * job.panel.strides[0])
            copy(k, job.packing, (depth, columns), job.panel, right)
        if job.left_pairs:
            pair_rows(k, job.panel, job.panel, depth, round_up(columns, lanes))
        steps = ceil_div(depth, tile.dot.k_pack)
        for vectors in smallest_fitting(k, ceil_div(columns, lanes), range(1, tile.columns + 1)):
            panel = job.panel if packs else right
            multiply_panel(k, replace(tile, columns=vectors), left, panel, sums, rows, steps, beta, upcoming)


def _split(operands: _Orientation, blocking: _PanelBlocking) -> tuple[EvenSplit, EvenSplit, Index]:
    """Return the splits of the rows and the columns, and the number of pieces of K."""
    block = blocking.width * blocking.panels
    columns = EvenSplit.of(operands.columns, ceil_div(operands.columns, block), blocking.width)
    wanted = ceil_div(_WANTED_TASKS, math.prod(operands.batch) * columns.blocks)
    most_rows = current_machine().second_level_bytes // (2 * (blocking.depth + block) * FLOAT32.itemsize)
    blocks = maximum(ceil_div(operands.rows, most_rows), minimum(operands.rows // _FEWEST_ROWS, wanted))
    rows = EvenSplit.of(operands.rows, blocks, blocking.tile.rows)
    # Two levels of up to KC terms keep float32's accuracy. Pieces are added in float64.
    accurate = ceil_div(operands.depth, blocking.depth * KC)
    return rows, columns, maximum(accurate, minimum(operands.depth // _LEAST_PIECE, wanted // rows.blocks))


def _stage(
    operands: _Orientation, blocking: _PanelBlocking, chain: Chain, splits: tuple[EvenSplit, EvenSplit, Index]
) -> Stage:
    """The views in `operands.outputs` have one more first axis, for the pieces of K."""
    lanes, scratch = current_target().lanes(FLOAT32), Arena(Region.SCRATCH)
    rows, columns, pieces = splits
    along_depth, depth = blocking.tile.lanes is Lanes.K, blocking.depth
    panel = View(scratch.take(depth * blocking.width, FLOAT32), (1, depth) if along_depth else (blocking.width, 1))
    pitch = blocking.width if along_depth else round_up(columns.extent, lanes)
    sums = View(scratch.take(round_up(rows.extent, blocking.tile.rows) * pitch, FLOAT32), (pitch, 1))
    results = math.prod(operands.batch) * operands.rows * operands.columns
    moved = math.prod(operands.batch) * (operands.rows + operands.columns) * operands.depth + results
    cycles = (results * (operands.depth + chain_cost(chain)) + 8 * moved) // (2 * lanes)
    depths = EvenSplit.of(operands.depth, pieces, lanes)
    items = WorkItems.of((*operands.batch, depths.blocks, rows.blocks, columns.blocks), cycles)
    packing = unguarded_route((operands.depth, operands.columns), (panel.strides, operands.right.strides[-2:]))
    store = ResultWriter.of(chain, operands.outputs, (operands.rows, operands.columns), sums.strides)
    left, right = operands.left, operands.right
    contiguous = next((Known(axis) for axis in (1, 0) if surely(right.strides[axis - 2] == 1)), None)
    left_pairs = None
    if blocking.tile.dot.k_pack > 1:
        rounding = unguarded_route((operands.rows, operands.depth), ((depth, 1), left.strides[-2:]))
        left_pairs = rounding, View(scratch.take(rows.extent * (depth // 2), FLOAT32), (depth // 2, 1))
    job = _MatmulJob(
        items, depths, rows, columns, blocking, left, right, contiguous, packing, panel, sums, store, left_pairs
    )
    return Stage(_matmul, job, items.tasks.blocks, cycles)


class PanelMatmul(Sole):
    name = "gemm"

    def lower(self, problem: MatmulProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        batch, (left, right, *outputs) = batched_views(problem.arrays, pointers)
        rows, columns = problem.result.shape[-2:]
        given = _Orientation(batch, rows, columns, problem.left.shape[-1], left, right, outputs)
        operands, blocking = _choose(given.with_batch_in_rows(), takes_pairs(problem.operands))
        *_, pieces = splits = _split(operands, blocking)
        if pieces == 1:
            outputs = [View(view.pointer, (0, *view.strides)) for view in operands.outputs]
            builder.add(_stage(operands._replace(outputs=outputs), blocking, problem.epilogue.chain, (*splits[:2], 1)))
            return
        shape, shared = (*operands.batch, operands.rows, operands.columns), Arena(Region.SHARED)
        terms, totals = (TensorDesc.dense((count, *shape), FLOAT32) for count in (pieces, 1))
        term_buffer, total_buffer = (shared.take(each.size, FLOAT32) for each in (terms, totals))
        partial = operands._replace(outputs=[View(term_buffer, terms.strides)])
        builder.add(_stage(partial, blocking, Chain(), splits))
        REDUCTIONS[0].lower(ReduceProblem("sum", terms, totals, (0,)), (term_buffer, total_buffer), builder)
        *others, result = (TensorDesc(shape, view.strides, view.pointer.dtype) for view in operands.outputs)
        finishing = ElementwiseProblem(problem.epilogue.chain, (TensorDesc.dense(shape, FLOAT32), *others), result)
        ELEMENTWISE[0].lower(finishing, (total_buffer, *pointers[2:]), builder)
