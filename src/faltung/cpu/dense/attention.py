"""Attention around an online softmax. Its memory does not grow with the number of keys.

A task takes one panel of queries through all keys, a block at a time. Each lane of a vector holds another query, so
the scores and the result are computed transposed:

    scores.T = keys @ queries.T          result.T += values.T @ weights.T

Keys and values are then the broadcast side of both products, which is read where it lies, and the softmax never has
to combine the lanes of a vector.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.dense import AttentionProblem, UndefinedRows
from faltung.core.dtypes import FLOAT32, INT32, UINT32
from faltung.core.functions import chain_cost
from faltung.core.symbolic import SymInt, surely
from faltung.cpu.blocks.blocking import EvenSplit
from faltung.cpu.dense.pairs import pair_columns, pair_rows, takes_pairs
from faltung.cpu.dense.panel import Upcoming, multiply_panel, usual_tile
from faltung.cpu.dense.rows import LOWEST_SCORE, normalised, reciprocal_total
from faltung.cpu.dense.staging import (
    ResultWriter,
    WorkItems,
    batched_views,
    clear,
    inner_axes,
    smallest_fitting,
    transposed,
)
from faltung.cpu.jit import (
    Index,
    Kernel,
    Known,
    Pointer,
    Value,
    ceil_div,
    clamp,
    convert,
    current_target,
    maximum,
    minimum,
    round_up,
    routine,
    where,
)
from faltung.cpu.micro.copy import Route, View, copy, fill, unguarded_route
from faltung.cpu.micro.elementary import decay
from faltung.cpu.micro.epilogue import Epilogue, finish
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

# Their scores take 24 KiB with the widest vectors, and stay in the first-level cache.
_BLOCK_KEYS = 128
_EXPONENTIAL_COST = 18
# Each panel of queries rounds the keys and values anew, which fewer queries than this do not repay.
_FEWEST_ROUNDING_QUERIES = 24


class _AttentionScratch(NamedTuple):
    """A task's scratch. Each array has rows of one panel's width, with a lane for each query."""

    queries: Pointer
    scores: Pointer
    sums: Pointer
    """The weighted values so far, not yet divided by the total of the weights."""
    largest: Pointer
    """One row: the largest score so far, which the weights are relative to."""
    total: Pointer
    """One row: the total of the weights so far."""
    features: Index
    """The rows of `sums`."""


class _ScoreOperand(NamedTuple):
    """A mask or a bias. One that differs between queries is first transposed into `block`."""

    view: View
    """Along the batch, the keys and the queries."""
    block: Pointer | None
    packing: Route | None


class _RoundedBlock(NamedTuple):
    """Scratch for a block's keys and values in bfloat16, paired along the axis that their product sums over."""

    keys: View
    values: View
    rounding: Route


class _AttentionJob(NamedTuple):
    items: WorkItems
    """The batch axes, then the panels of queries."""
    panels: EvenSplit
    vectors: tuple[Known, ...]
    """The widths that a panel may have."""
    key_count: Index
    key_features: Index
    queries: View
    """Transposed, as the values are."""
    keys: View
    values: View
    prefetches: bool
    packing: Route
    scores: Epilogue | None
    operands: tuple[_ScoreOperand, ...]
    causal: Index | None
    undefined: UndefinedRows
    scratch: _AttentionScratch
    store: ResultWriter
    control: Pointer | None
    """Room for the processor's control word, if subnormal numbers are flushed."""
    rounded: _RoundedBlock | None


def _width(k: Kernel) -> int:
    return usual_tile(k.target).columns * k.lanes(FLOAT32)


@routine
def _attend(k: Kernel, task: Value, job: _AttentionJob) -> None:
    k.is_glue()
    scratch, width = job.scratch, _width(k)
    with k.flushing(job.control) if job.control else nullcontext():
        for *batch, panel in job.items.of_task(k, task):
            query, queries = job.panels.block(panel)
            with k.when((queries & (k.lanes(FLOAT32) - 1)) != 0):
                clear(k, scratch.queries, job.key_features * width)
            packed, given = View(scratch.queries, (width, 1)), inner_axes(job.queries, (*batch, 0, query))
            copy(k, job.packing, (job.key_features, queries), packed, given)
            if job.rounded:
                pair_rows(k, packed, packed, job.key_features, round_up(queries, k.lanes(FLOAT32)))
            clear(k, scratch.sums, scratch.features * width)
            clear(k, scratch.total, width)
            fill(k, scratch.largest, width, k.constant(LOWEST_SCORE, FLOAT32))
            seen = job.key_count if job.causal is None else minimum(query + queries + job.causal, job.key_count)
            for key in k.range(0, seen, _BLOCK_KEYS):
                _attend_block(k, job, batch, (key, query), (minimum(seen - key, _BLOCK_KEYS), queries))
            _divide(k, scratch, queries, job.undefined)
            job.store(k, View(scratch.sums, (1, width)), (*batch, query), (queries, scratch.features))


def _attend_block(
    k: Kernel, job: _AttentionJob, batch: Sequence[Index], corner: tuple[Index, Index], counts: tuple[Index, Index]
) -> None:
    """`corner` and `counts` are along the keys and the queries."""
    scratch, width = job.scratch, _width(k)
    (key, query), (key_count, query_count) = corner, counts
    queries, scores, sums = (View(pointer, (width, 1)) for pointer in scratch[:3])
    keys, values = inner_axes(job.keys, (*batch, key)), inner_axes(job.values, (*batch, 0, key))
    operands = []
    for view, block, packing in job.operands:
        given = inner_axes(view, (*batch, *corner))
        if block and packing:
            copy(k, packing, counts, View(block, (width, 1)), given)
        operands.append(View(block, (width, Known(1))) if block else View(given.pointer, (given.strides[0], Known(0))))
    diagonal = None if job.causal is None else clamp(key - query - job.causal, -_BLOCK_KEYS, width)
    these_values = next_keys = None
    if job.prefetches:
        these_values = Upcoming(values.pointer, values.strides[1], key_count, scratch.features)
        next_keys = Upcoming(keys.at(_BLOCK_KEYS).pointer, keys.strides[0], key_count, job.key_features)
    if rounded := job.rounded:
        pair_columns(k, rounded.rounding, rounded.keys, keys, key_count, job.key_features)
        pair_rows(k, rounded.values, transposed(values), key_count, scratch.features)
        keys, values = rounded.keys, transposed(rounded.values)
    for vectors in smallest_fitting(k, ceil_div(query_count, k.lanes(FLOAT32)), job.vectors):
        tile = replace(usual_tile(k.target, rounded is not None), columns=int(vectors))
        key_steps, value_steps = (ceil_div(terms, tile.dot.k_pack) for terms in (job.key_features, key_count))
        multiply_panel(k, tile, keys, queries, scores, key_count, key_steps, 0, these_values)
        _weigh(k, Known(vectors), scratch, key_count, job.scores, tuple(operands), diagonal)
        if rounded:
            pair_rows(k, scores, scores, key_count, vectors * k.lanes(FLOAT32))
        multiply_panel(k, tile, values, scores, sums, scratch.features, value_steps, 1, next_keys)


@routine
def _weigh(
    k: Kernel,
    vectors: int,
    scratch: _AttentionScratch,
    keys: Index,
    chain: Epilogue | None,
    operands: tuple[View, ...],
    diagonal: Index | None,
) -> None:
    """Turn a block's products into weights, and rescale the earlier sums to the new largest score.

    With a `diagonal`, the block's key j is hidden from the panel's queries before j + `diagonal`.
    """
    lanes, width = k.lanes(FLOAT32), _width(k)
    columns = range(0, vectors * lanes, lanes)
    largest = {at: k.variable(scratch.largest.vector(at)) for at in columns}
    for key in k.range(keys, nonempty=True):
        row, others = scratch.scores + key * width, [view.at(key) for view in operands]
        for at in columns:
            values = [row.vector(at, lanes) if step else row[0].broadcast(lanes) for row, (_, step) in others]
            score = finish(row.vector(at), chain, FLOAT32, values)
            if diagonal is not None:
                is_seen = k.constant(range(at, at + lanes), INT32) >= convert(key + diagonal, INT32)
                score = where(is_seen, score, -math.inf)
            row[at], largest[at].value = score, maximum(largest[at].value, score)
    totals = {at: k.variable(k.constant(0, FLOAT32, lanes)) for at in columns}
    for key in k.range(keys, nonempty=True):
        row = scratch.scores + key * width
        for at, weight in [(at, decay(row.vector(at) - largest[at].value)) for at in columns]:
            row[at] = weight
            totals[at].value += weight
    factors = {at: decay(scratch.largest.vector(at) - largest[at].value) for at in columns}
    for at, factor in factors.items():
        scratch.largest[at], scratch.total[at] = largest[at].value, scratch.total.vector(at) * factor + totals[at].value
    for feature in k.range(scratch.features, nonempty=True):
        row = scratch.sums + feature * width
        for at, factor in factors.items():
            row[at] = row.vector(at) * factor


@routine
def _divide(k: Kernel, scratch: _AttentionScratch, queries: Index, undefined: UndefinedRows) -> None:
    for at in k.range(0, queries, k.lanes(FLOAT32), nonempty=True):
        reciprocal = reciprocal_total(scratch.total.vector(at), undefined)
        for row in k.range(at, scratch.features * _width(k), _width(k), nonempty=True):
            scratch.sums[row] = normalised(scratch.sums.vector(row), reciprocal, undefined)


def _panel_vectors(panels: EvenSplit, lanes: int, most: int) -> tuple[Known, ...]:
    """Return the widths of these panels, or all widths if the number of queries changes."""
    if type(panels.size) is SymInt:
        return tuple(map(Known, range(1, most + 1)))
    vectors = ceil_div(panels.size, lanes)
    return tuple(map(Known, sorted({vectors // panels.blocks, ceil_div(vectors, panels.blocks)})))


def _rounded_block(problem: AttentionProblem, arena: Arena) -> _RoundedBlock | None:
    """Take the scratch for products in bfloat16, if those are allowed and faster."""
    (queries, features), key_features = problem.result.shape[-2:], problem.keys.shape[-1]
    if not takes_pairs(problem.operands) or surely(queries < _FEWEST_ROUNDING_QUERIES):
        return None
    if not (surely(problem.values.strides[-1] == 1) and features >= current_target().lanes(FLOAT32)):
        return None
    pairs = ceil_div(key_features, 2)
    return _RoundedBlock(
        View(arena.take(_BLOCK_KEYS * pairs, FLOAT32), (pairs, 1)),
        View(arena.take(_BLOCK_KEYS // 2 * features, FLOAT32), (features, 1)),
        unguarded_route((problem.keys.shape[-2], key_features), ((2 * pairs, 1), problem.keys.strides[-2:])),
    )


class OnlineSoftmaxAttention(Sole):
    name = "online softmax"

    def lower(self, problem: AttentionProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        tile, lanes = usual_tile(current_target()), current_target().lanes(FLOAT32)
        width, arena = tile.columns * lanes, Arena(Region.SCRATCH)
        batch, (queries, keys, values, *others) = batched_views(problem.arrays, pointers)
        (query_count, features), (key_count, key_features) = problem.result.shape[-2:], problem.keys.shape[-2:]
        rows = key_features, _BLOCK_KEYS, round_up(features, tile.rows), 1, 1
        scratch = _AttentionScratch._make([*(arena.take(count * width, FLOAT32) for count in rows), features])
        operands = []
        for view in map(transposed, others[: len(problem.scores.operands)]):
            if surely(view.strides[-1] == 0):
                operands.append(_ScoreOperand(view, None, None))
            else:
                packing = unguarded_route((key_count, query_count), ((width, 1), view.strides[-2:]))
                operands.append(_ScoreOperand(view, arena.take(_BLOCK_KEYS * width, view.pointer.dtype), packing))
        panels = EvenSplit.of(query_count, ceil_div(query_count, width), lanes)
        per_score = key_features + features + _EXPONENTIAL_COST + chain_cost(problem.scores.chain)
        cycles = math.prod(batch) * ceil_div(query_count, lanes) * (key_count + 8) * per_score // 2
        items = WorkItems.of((*batch, panels.blocks), cycles)
        job = _AttentionJob(
            items,
            panels,
            _panel_vectors(panels, lanes, tile.columns),
            key_count,
            key_features,
            transposed(queries),
            keys,
            transposed(values),
            all(surely(each.strides[-1] == 1) for each in (keys, values)),
            unguarded_route((key_features, query_count), ((width, 1), transposed(queries).strides[-2:])),
            Epilogue.of(problem.scores.chain, FLOAT32),
            tuple(operands),
            problem.causal,
            problem.undefined,
            scratch,
            ResultWriter.of(problem.epilogue.chain, others[len(operands) :], (query_count, features), (1, width)),
            arena.take(2, UINT32) if problem.flushes else None,
            _rounded_block(problem, arena),
        )
        builder.add(Stage(_attend, job, items.tasks.blocks, cycles))
