"""Sums, means, extremes and variances over any axes, in float64.

Where few results are wanted, the terms are dealt into pieces by their number alone, and a second stage joins the
pieces in order. So the bits do not depend on the threads.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.dtypes import FLOAT32, FLOAT64, INT32
from faltung.core.elementwise import ReduceProblem
from faltung.core.operand import Operand
from faltung.core.sizes import size_class
from faltung.cpu.blocks.blocking import LARGEST_TEAM, Cut, EvenCut, count_blocks, locate
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK, Loop, cut_loops, loops_over
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    ceil_div,
    clamp,
    convert,
    current_target,
    known_if_one,
    maximum,
    minimum,
    routine,
    where,
)
from faltung.cpu.micro.copy import View, load_strided, store_strided
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

_TERMS_PER_CYCLE = 2
# With this many results or more, the terms stay in one piece.
_MANY_RESULTS = 512


@dataclass(frozen=True)
class _Fold:
    kind: str
    lanes: int
    across: bool
    """Whether the lanes hold different results, or else terms of one."""

    @property
    def neutral(self) -> float:
        return {"max": -math.inf, "min": math.inf}.get(self.kind, 0)

    def join(self, state: Value, term: Value) -> Value:
        if self.kind not in ("max", "min"):
            return state + term
        return where(term != term, term, (maximum if self.kind == "max" else minimum)(state, term))

    def join_lanes(self, state: Value) -> Value:
        return state if self.across or state.lanes == 1 else self.join_lanes(self.join(*state.halves()))

    def finish(self, states: Sequence[Value], terms: Value) -> Sequence[Value]:
        if self.kind not in ("mean", "moments"):
            return states
        mean, *others = (state / convert(terms, FLOAT64) for state in states)
        return [mean, *(maximum(square - mean * mean, 0) for square in others)]


class _Job(NamedTuple):
    fold: _Fold
    pieces: EvenCut
    """Of the outermost loop over terms."""
    inner: tuple[Index, ...]
    """The lengths of the other loops over terms."""
    kept: tuple[Cut, ...]
    """Of the loops over results. If the fold is across, the last counts vectors."""
    last_vector: Index
    sources: tuple[View, ...]
    """Along the results, then along the terms."""
    targets: tuple[View, ...]
    """Along the pieces, then along the results."""
    terms: Index | None
    """None if the targets take unfinished states."""


def _terms(k: Kernel, job: _Job, sources: Sequence[View], start: Value, length: Value) -> Iterator[list[Value]]:
    starts: list[Index] = [start, *[0] * len(job.inner)]
    fold, lengths = job.fold, (length, *job.inner)

    def load(offsets: Sequence[Index]) -> list[Value]:
        indices, axis = (*[0] * len(job.kept), *offsets), len(job.kept) - 1 if fold.across else -1
        values = (load_strided(view.at(*indices).pointer, view.strides[axis], fold.lanes) for view in sources)
        return [convert(value, FLOAT64) for value in values]

    if fold.across:
        for offsets in k.grid(lengths):
            yield load([a + b for a, b in zip(offsets, starts, strict=True)])
        return
    end = starts[-1] + lengths[-1]
    for offsets in k.grid(lengths[:-1]):
        row = [a + b for a, b in zip(offsets, starts[:-1], strict=True)]
        for at in k.range(starts[-1], end - (fold.lanes - 1), fold.lanes):
            yield load([*row, at])
        # The last vector moves back to end with the row.
        with k.when((seen := -lengths[-1] & (fold.lanes - 1)) > 0):
            fresh = k.constant(range(fold.lanes), INT32) >= convert(seen, INT32)
            yield [where(fresh, value, fold.neutral) for value in load([*row, end - fold.lanes])]


@routine
def _reduce(k: Kernel, task: Value, job: _Job) -> None:
    fold, piece = job.fold, task // count_blocks(job.kept)
    (start, *starts), (length, *lengths) = locate(task, (job.pieces, *job.kept))
    for offsets in k.grid(lengths):
        indices = [a + b for a, b in zip(offsets, starts, strict=True)]
        if fold.across:
            indices[-1] = minimum(indices[-1] * fold.lanes, job.last_vector)
        states = [k.variable(k.constant(fold.neutral, FLOAT64, fold.lanes)) for _ in job.targets]
        for terms in _terms(k, job, [view.at(*indices) for view in job.sources], start, length):
            squares = [terms[0] * terms[0]] * (len(states) - len(terms))
            for state, term in zip(states, [*terms, *squares], strict=True):
                state.value = fold.join(state.value, term)
        values: Sequence[Value] = [fold.join_lanes(state.value) for state in states]
        for view, value in zip(
            job.targets, values if job.terms is None else fold.finish(values, job.terms), strict=True
        ):
            store_strided(view.at(piece, *indices).pointer, view.strides[-1], convert(value, view.pointer.dtype))


def _fold(kind: str, kept: Loop, summed: Loop) -> _Fold:
    """Vectors run along the innermost loop that can fill some."""

    def lanes_for(loop: Loop) -> int:
        lanes = 2 * current_target().lanes(FLOAT32)
        while lanes > loop.length:
            lanes //= 2
        return lanes

    across = abs(kept.strides[0]) < abs(summed.strides[0])
    if (kept if across else summed).length < 4:
        across = kept.length > summed.length
    return _Fold(kind, lanes_for(kept if across else summed), bool(across))


def _stage(
    kind: str,
    kept: Sequence[Loop],
    summed: Sequence[Loop],
    sources: Sequence[Pointer],
    targets: Sequence[View],
    pieces: Index,
    terms: Index | None,
) -> Stage:
    fold = _fold(kind, kept[-1], summed[-1])
    cycles = math.prod(loop.length for loop in (*kept, *summed)) // _TERMS_PER_CYCLE
    strides = [loop.strides[0] for loop in (*kept, *summed)]
    along = len(kept) - 1 if fold.across else -1
    strides[along] = known_if_one(strides[along])
    counted = [Loop(loop.length, ()) for loop in kept]
    if fold.across:
        counted[-1] = Loop(ceil_div(kept[-1].length, fold.lanes), ())
    job = _Job(
        fold,
        EvenCut.of(summed[0].length, pieces, 1 if fold.across or len(summed) > 1 else fold.lanes),
        tuple(loop.length for loop in summed[1:]),
        cut_loops(counted, ceil_div(cycles + 1, CYCLES_PER_TASK * pieces)),
        kept[-1].length - fold.lanes,
        tuple(View(pointer, tuple(strides)) for pointer in sources),
        tuple(View(view.pointer, (*view.strides[:-1], known_if_one(view.strides[-1]))) for view in targets),
        terms,
    )
    return Stage(_reduce, job, job.pieces.blocks * count_blocks(job.kept), cycles)


class Reducing(Sole):
    name = "reduce"

    def lower(self, problem: ReduceProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        x, (source, *results) = problem.x, pointers
        kept = loops_over((axis for axis in range(len(x.shape)) if axis not in problem.axes), (x, problem.result))
        summed = loops_over(problem.axes, (x,))
        count, terms = (math.prod(loop.length for loop in loops) for loops in (kept, summed))
        targets = [View(pointer, (0, *(loop.strides[1] for loop in kept))) for pointer in results]
        usual_count, usual_terms = (size_class((1, size))[1] for size in (count, terms))
        if usual_count >= _MANY_RESULTS or usual_count * usual_terms < 2 * _TERMS_PER_CYCLE * CYCLES_PER_TASK:
            builder.add(_stage(problem.kind, kept, summed, [source], targets, 1, terms))
            return
        wanted = clamp(x.size // (_TERMS_PER_CYCLE * CYCLES_PER_TASK), 1, 2 * LARGEST_TEAM)
        arena, dense = Arena(Region.SHARED), Operand.dense([loop.length for loop in kept], FLOAT64).strides
        states = [arena.take(wanted * count, FLOAT64) for _ in results]
        first = _stage(problem.kind, kept, summed, [source], [View(at, (count, *dense)) for at in states], wanted, None)
        kept = [Loop(loop.length, (stride,)) for loop, stride in zip(kept, dense, strict=True)]
        pieces = Loop(first.job.pieces.blocks, (count,))
        builder.add(first, _stage(problem.kind, kept, [pieces], states, targets, 1, terms))
