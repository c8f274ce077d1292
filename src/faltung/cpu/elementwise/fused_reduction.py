"""A norm's statistics or a global pool, begun by the convolution before it: each task reduces the block it wrote."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.core.dtypes import FLOAT32
from faltung.core.elementwise import ReduceProblem
from faltung.core.symbolic import Index, identical
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit, Split, count_blocks, locate, unravel
from faltung.cpu.blocks.macrokernel import Written
from faltung.cpu.elementwise.reduction_loops import Accumulator, ReduceJob, reduce_terms, state_type
from faltung.cpu.jit import Kernel, Known, Pointer, Routine, Value, current_target, minimum, routine
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Arena, Region

_FEWEST_LANES = 8


class _FusedJob(NamedTuple):
    task: Routine[...]
    job: Any
    splits: tuple[Split | EvenSplit, ...]
    axes: tuple[tuple[Index, Index], ...]
    """These two are a `Written`'s."""
    accumulator: Accumulator
    sources: tuple[View, ...]
    """The convolution's result, and the factor if there is one, with the axes (batch, channel, *spatial)."""
    states: tuple[View, ...]
    """The partial results, with the axes (spatial block, batch, channel)."""


@routine
def _write_and_reduce(k: Kernel, task: Value, job: _FusedJob) -> None:
    k.is_glue()
    job.task(k, task, job.job)
    (group, item, *starts, output), (groups, items, *counts, outputs) = locate(task, job.splits)
    for axis, (phases, size) in enumerate(job.axes):
        starts[axis] *= phases
        counts[axis] = minimum(counts[axis] * phases, size - starts[axis])
    piece: Index = 0
    numbers = unravel(task, [split.blocks for split in job.splits])
    for number, split in zip(numbers[2:-1], job.splits[2:-1], strict=True):
        piece = piece * split.blocks + number
    channel, channels, one = group * job.splits[-1].size + output, groups * outputs, Known(1)
    kept = Split(items, items, one), Split(channels // job.accumulator.lanes, channels, one)
    sources = tuple(each.at(item, channel, *starts) for each in job.sources)
    states = tuple(each.at(piece, item, channel) for each in job.states)
    rows = EvenSplit(counts[0], counts[0], one, counts[0], one)
    reduce_terms(
        k, k.index(0), ReduceJob(job.accumulator, rows, tuple(counts[1:]), kept, channels, sources, states, None)
    )


def _lanes(problem: ReduceProblem, source: Any, writes: Written) -> int:
    """Return lanes that divide every block's channels, or 0 if the blocks are not the problem's terms."""
    x, (groups, *_, outputs), at = problem.x, writes.splits, writes.view.pointer
    is_same = at.base is source.base and identical([at.offset], [source.offset])  # type: ignore[attr-defined]
    if not (is_same and identical((*x.shape, *x.strides), (*writes.result.shape, *writes.result.strides))):
        return 0
    spatial = tuple(range(2, len(x.shape)))
    if problem.axes not in (spatial, (0, *spatial)) or not all(each.strides[1] == 1 for each in problem.inputs):
        return 0
    if groups.extent > 1 and outputs.blocks > 1:
        return 0
    steps = (outputs.size, outputs.extent) if outputs.blocks > 1 else (n * outputs.size for n in groups[:2])
    return math.gcd(2 * current_target().lanes(FLOAT32), *steps)


def _strides_like(factor: TensorDesc, x: TensorDesc, arranged: Sequence[Index]) -> list[Index] | None:
    """Return the factor's strides along the axes on which x has the strides `arranged`, if its pixels lie as x's do."""
    pairs = list(zip(factor.strides[2:], x.strides[2:], strict=True))
    mine, theirs = pairs[-1]
    if any(stride * theirs != other * mine for stride, other in pairs) or any(each % theirs for each in arranged):
        return None
    return [stride // theirs * mine for stride in arranged]


def fuse_into_producer(
    problem: ReduceProblem, sources: Sequence[Pointer], count: int, builder: Builder
) -> tuple[Sequence[Pointer], Index] | None:
    """Have the last stage leave `count` states for each block, item and channel. Return those, and a result's rows."""
    stage = builder.stages[-1] if builder.stages else None
    if not (stage and stage.writes and (lanes := _lanes(problem, sources[0], stage.writes)) >= _FEWEST_LANES):
        return None
    (batch, channels), (_, view, splits, axes) = problem.x.shape[:2], stage.writes
    by_item = [View(view.pointer, (view.strides[1], Known(1), *view.strides[2:]))]
    if problem.factor:
        if (strides := _strides_like(problem.factor, problem.x, view.strides[2:])) is None:
            return None
        by_item.append(View(sources[1], (problem.factor.strides[0], Known(1), *strides)))
    arena, pieces = Arena(Region.SHARED), count_blocks(splits[2:-1])
    accumulator = Accumulator(problem.kind, state_type(problem.x.dtype, problem.kind), lanes, across=True)
    states = [arena.take(pieces * batch * channels, accumulator.dtype) for _ in range(count)]
    views = tuple(View(at, (batch * channels, channels, Known(1))) for at in states)
    job = _FusedJob(stage.task, stage.job, splits, axes, accumulator, tuple(by_item), views)
    builder.stages[-1] = stage._replace(task=_write_and_reduce, job=job, writes=None, parts=1)
    return states, pieces * batch if 0 in problem.axes else pieces
