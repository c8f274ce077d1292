"""The loop nest of a reduction, in float64."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64, INT32
from faltung.cpu.blocks.blocking import EvenSplit, Split, count_blocks, locate
from faltung.cpu.jit import Index, Kernel, Value, convert, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View, load_strided, store_strided


@dataclass(frozen=True)
class Fold:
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

    def finish(self, states: Sequence[Value], terms: Index) -> Sequence[Value]:
        if self.kind not in ("mean", "moments"):
            return states
        mean, *others = (state / convert(terms, FLOAT64) for state in states)
        return [mean, *(maximum(square - mean * mean, 0) for square in others)]


class Job(NamedTuple):
    fold: Fold
    pieces: EvenSplit
    """Of the outermost loop over terms."""
    inner: tuple[Index, ...]
    """The lengths of the other loops over terms."""
    kept: tuple[Split, ...]
    """Of the loops over results. If the fold is across, the last counts vectors."""
    last_vector: Index
    sources: tuple[View, ...]
    """Along the results, then along the terms."""
    targets: tuple[View, ...]
    """Along the pieces, then along the results."""
    terms: Index | None
    """None if the targets take unfinished states."""


def _terms(k: Kernel, job: Job, sources: Sequence[View], start: Index, length: Index) -> Iterator[list[Value]]:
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
def fold_terms(k: Kernel, task: Value, job: Job) -> None:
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
