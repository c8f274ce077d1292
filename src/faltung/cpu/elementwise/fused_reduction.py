"""A norm's statistics or a global pool, begun by the convolution before it: each task reduces the block it wrote."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.core.dtypes import FLOAT32
from faltung.core.elementwise import ReduceProblem
from faltung.core.symbolic import Index, identical
from faltung.cpu.blocks.blocking import EvenSplit, Split, count_blocks, locate, unravel
from faltung.cpu.blocks.macrokernel import Written
from faltung.cpu.elementwise.reduction_loops import Accumulator, ReduceJob, reduce_terms, state_type
from faltung.cpu.jit import Kernel, Known, Pointer, Routine, Value, current_target, routine
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Arena, Region

_FEWEST_LANES = 8


class _FusedJob(NamedTuple):
    task: Routine[...]
    job: Any
    splits: tuple[Split | EvenSplit, ...]
    accumulator: Accumulator
    source: View
    """The convolution's result, with the axes (batch, channel, *spatial)."""
    states: tuple[View, ...]
    """The partial results, with the axes (spatial block, batch, channel)."""


@routine
def _write_and_reduce(k: Kernel, task: Value, job: _FusedJob) -> None:
    k.is_glue()
    job.task(k, task, job.job)
    (group, item, *starts, output), (groups, items, *counts, outputs) = locate(task, job.splits)
    piece: Index = 0
    numbers = unravel(task, [split.blocks for split in job.splits])
    for number, split in zip(numbers[2:-1], job.splits[2:-1], strict=True):
        piece = piece * split.blocks + number
    channel, channels, one = group * job.splits[-1].size + output, groups * outputs, Known(1)
    kept = Split(items, items, one), Split(channels // job.accumulator.lanes, channels, one)
    source, states = job.source.at(item, channel, *starts), tuple(each.at(piece, item, channel) for each in job.states)
    rows = EvenSplit(counts[0], counts[0], one, counts[0], one)
    reduce_terms(
        k, k.index(0), ReduceJob(job.accumulator, rows, tuple(counts[1:]), kept, channels, (source,), states, None)
    )


def _lanes(problem: ReduceProblem, source: Any, writes: Written) -> int:
    """Return lanes that divide every block's channels, or 0 if the blocks are not the problem's terms."""
    x, (groups, *_, outputs), at = problem.x, writes.splits, writes.view.pointer
    is_same = at.base is source.base and identical([at.offset], [source.offset])  # type: ignore[attr-defined]
    if not (is_same and identical((*x.shape, *x.strides), (*writes.result.shape, *writes.result.strides))):
        return 0
    if not (tuple(problem.axes) == tuple(range(2, len(x.shape))) and x.strides[1] == 1):
        return 0
    if groups.extent > 1 and outputs.blocks > 1:
        return 0
    steps = (outputs.size, outputs.extent) if outputs.blocks > 1 else (n * outputs.size for n in groups[:2])
    return math.gcd(2 * current_target().lanes(FLOAT32), *steps)


def fuse_into_producer(
    problem: ReduceProblem, source: Pointer, count: int, builder: Builder
) -> tuple[Sequence[Pointer], Index] | None:
    """Have the last stage leave `count` states for each block, item and channel. Return those, and the blocks."""
    stage = builder.stages[-1] if builder.stages else None
    if not (stage and stage.writes and (lanes := _lanes(problem, source, stage.writes)) >= _FEWEST_LANES):
        return None
    (batch, channels), (_, view, splits) = problem.x.shape[:2], stage.writes
    arena, pieces = Arena(Region.SHARED), count_blocks(splits[2:-1])
    accumulator = Accumulator(problem.kind, state_type(problem.x.dtype, problem.kind), lanes, across=True)
    states = [arena.take(pieces * batch * channels, accumulator.dtype) for _ in range(count)]
    by_item = View(view.pointer, (view.strides[1], Known(1), *view.strides[2:]))
    views = tuple(View(at, (batch * channels, channels, Known(1))) for at in states)
    job = _FusedJob(stage.task, stage.job, splits, accumulator, by_item, views)
    builder.stages[-1] = stage._replace(task=_write_and_reduce, job=job, writes=None)
    return states, pieces
