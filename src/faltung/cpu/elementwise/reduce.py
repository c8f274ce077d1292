"""Sums, products, means, extremes and variances over any axes.

Where few results are wanted, the terms are dealt into pieces by their number alone, and a second stage joins the
pieces in order. So the bits do not depend on the threads.
"""

import math
from collections.abc import Sequence

from faltung.core.algorithm import Sole
from faltung.core.buckets import bucket_of
from faltung.core.dtypes import FLOAT32, FLOAT64, DType
from faltung.core.elementwise import ReduceProblem
from faltung.core.symbolic import SymInt, surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import LARGEST_TEAM, EvenSplit, count_blocks
from faltung.cpu.elementwise.fused_reduction import fuse_into_producer
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK, Loop, loops_over, split_loops
from faltung.cpu.elementwise.reduction_loops import Accumulator, ReduceJob, reduce_terms, state_type
from faltung.cpu.jit import Index, Pointer, ceil_div, clamp, current_target, known_if_one, where
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

_TERMS_PER_CYCLE = 2
# With this many results or more, the terms stay in one piece.
_MANY_RESULTS = 512
# So they do if there are no more than this at any size.
_FEW_TERMS = 1024


def _choose_accumulator(kind: str, dtype: DType, kept: Loop, summed: Loop) -> Accumulator:
    """Let vectors run along the innermost loop that can fill some.

    A length that follows the sizes is taken to be long, which leaves no guard. The kernel copes where it is not.
    """
    lanes = 2 * current_target().lanes(FLOAT32)
    results, terms = (lanes if isinstance(loop.length, SymInt) else loop.length for loop in (kept, summed))
    across = abs(kept.strides[0]) < abs(summed.strides[0])
    if (results if across else terms) < 4:
        across = results > terms
    while lanes > (results if across else terms):
        lanes //= 2
    return Accumulator(kind, state_type(dtype, kind), lanes, bool(across))


def _is_worth_splitting(count: Index, terms: Index) -> bool:
    """Whether, in this bucket of sizes, `count` results are too few to keep the threads busy with their terms."""
    usual_count, usual_terms = (bucket_of((1, size))[1] for size in (count, terms))
    return usual_count < _MANY_RESULTS and usual_count * usual_terms >= 2 * _TERMS_PER_CYCLE * CYCLES_PER_TASK


def _stage(
    kind: str,
    kept: Sequence[Loop],
    summed: Sequence[Loop],
    sources: Sequence[Pointer],
    targets: Sequence[View],
    pieces: Index,
    terms: Index | None,
) -> Stage:
    accumulator = _choose_accumulator(kind, sources[0].dtype, kept[-1], summed[-1])
    cycles = math.prod(loop.length for loop in (*kept, *summed)) // _TERMS_PER_CYCLE
    views, along = [], len(kept) - 1 if accumulator.across else -1
    for number, pointer in enumerate(sources):
        strides = [loop.strides[number] for loop in (*kept, *summed)]
        strides[along] = known_if_one(strides[along])
        views.append(View(pointer, tuple(strides)))
    counted = [Loop(loop.length, ()) for loop in kept]
    length = (kept if accumulator.across else summed)[-1].length
    fills_vector = length >= accumulator.lanes
    lanes = where(fills_vector, accumulator.lanes, 1)
    if accumulator.across:
        counted[-1] = Loop(ceil_div(length, lanes), ())
    job = ReduceJob(
        accumulator,
        EvenSplit.of(summed[0].length, pieces, 1 if accumulator.across or len(summed) > 1 else accumulator.lanes),
        tuple(loop.length for loop in summed[1:]),
        split_loops(counted, ceil_div(cycles + 1, CYCLES_PER_TASK * pieces)),
        kept[-1].length - lanes,
        tuple(views),
        tuple(View(view.pointer, (*view.strides[:-1], known_if_one(view.strides[-1]))) for view in targets),
        terms,
        fills_vector,
    )
    return Stage(reduce_terms, job, job.pieces.blocks * count_blocks(job.kept), cycles)


def _joining(
    kind: str, kept: Sequence[Loop], states: Sequence[Pointer], pieces: Index, targets: Sequence[View], terms: Index
) -> Stage:
    """Return the stage that joins the pieces. Each has left a state for each result, in the order of `kept`."""
    dense = TensorDesc.dense([loop.length for loop in kept], FLOAT64)
    loops = [Loop(length, (stride,) * len(states)) for length, stride in zip(dense.shape, dense.strides, strict=True)]
    summed = [Loop(pieces, (dense.size,) * len(states))]
    return _stage("sum" if kind == "products" else kind, loops, summed, states, targets, 1, terms)


class ReduceAlgorithm(Sole):
    name = "reduce"

    def lower(self, problem: ReduceProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        x, inputs = problem.x, problem.inputs
        sources, results = pointers[: len(inputs)], pointers[len(inputs) :]
        kept = loops_over((axis for axis in range(len(x.shape)) if axis not in problem.axes), (*inputs, problem.result))
        summed = loops_over(problem.axes, inputs)
        count, terms = (math.prod(loop.length for loop in loops) for loops in (kept, summed))
        targets = [View(pointer, (0, *(loop.strides[-1] for loop in kept))) for pointer in results]
        if partial := fuse_into_producer(problem, sources, len(results), builder):
            builder.add(_joining(problem.kind, kept, *partial, targets, terms))
            return
        if surely(terms <= _FEW_TERMS) or not _is_worth_splitting(count, terms):
            builder.add(_stage(problem.kind, kept, summed, sources, targets, 1, terms))
            return
        wanted = clamp(x.size // (_TERMS_PER_CYCLE * CYCLES_PER_TASK), 1, 2 * LARGEST_TEAM)
        arena, dense = Arena(Region.SHARED), TensorDesc.dense([loop.length for loop in kept], FLOAT64).strides
        states = [arena.take(wanted * count, state_type(x.dtype, problem.kind)) for _ in results]
        first = _stage(problem.kind, kept, summed, sources, [View(at, (count, *dense)) for at in states], wanted, None)
        builder.add(first, _joining(problem.kind, kept, states, first.job.pieces.blocks, targets, terms))
