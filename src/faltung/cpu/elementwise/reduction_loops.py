"""The loop nest of a reduction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, is_float
from faltung.cpu.blocks.blocking import EvenSplit, Split, count_blocks, locate
from faltung.cpu.jit import Index, Kernel, Value, convert, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View, load_strided, store_strided


def state_type(dtype: DType, kind: str = "sum") -> DType:
    """Return the type in which elements of `dtype` are accumulated."""
    if dtype == FLOAT32 and kind in ("min", "max", "extremes"):
        return dtype
    return FLOAT64 if is_float(dtype) else UINT64 if dtype == UINT64 else INT64


@dataclass(frozen=True)
class Accumulator:
    """The arithmetic of a reduction, on vectors of states."""

    kind: str
    dtype: DType
    lanes: int
    across: bool
    """Whether the lanes hold different results, or else terms of one."""

    def of_state(self, number: int) -> "Accumulator":
        """Return the accumulator of one state. "extremes" has a minimum and a maximum."""
        return replace(self, kind=("min", "max")[number]) if self.kind == "extremes" else self

    @property
    def neutral(self) -> float:
        least, most = -math.inf, math.inf
        if not is_float(self.dtype):
            least, most = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        return {"max": least, "min": most, "prod": 1}.get(self.kind, 0)

    def join(self, state: Value, term: Value) -> Value:
        if self.kind not in ("max", "min"):
            return state * term if self.kind == "prod" else state + term
        return where(term != term, term, (maximum if self.kind == "max" else minimum)(state, term))

    def join_lanes(self, state: Value) -> Value:
        return state if self.across or state.lanes == 1 else self.join_lanes(self.join(*state.halves()))

    def finish(self, states: Sequence[Value], terms: Index) -> Sequence[Value]:
        if self.kind not in ("mean", "moments"):
            return states
        mean, *others = (state / convert(terms, FLOAT64) for state in states)
        return [mean, *(maximum(square - mean * mean, 0) for square in others)]


class ReduceJob(NamedTuple):
    accumulator: Accumulator
    pieces: EvenSplit
    """The split of the outermost loop over terms."""
    inner: tuple[Index, ...]
    """The lengths of the other loops over terms."""
    kept: tuple[Split, ...]
    """The splits of the loops over results. If the accumulator is `across`, the last counts vectors."""
    last_vector: Index
    sources: tuple[View, ...]
    """Their strides are those of the loops over results, and then over terms."""
    targets: tuple[View, ...]
    """Their strides are that of the pieces, and then those of the loops over results."""
    terms: Index | None
    """The number of terms of a result; None if the targets take unfinished states."""
    fills_vector: Index = True
    """Whether the loop that vectors run along is as long as one. If not, it is taken element by element."""


def _terms(k: Kernel, job: ReduceJob, sources: Sequence[View], start: Index, length: Index) -> Iterator[list[Value]]:
    starts: list[Index] = [start, *[0] * len(job.inner)]
    accumulator, lengths = job.accumulator, (length, *job.inner)

    def load(offsets: Sequence[Index]) -> list[Value]:
        indices, axis = (*[0] * len(job.kept), *offsets), len(job.kept) - 1 if accumulator.across else -1
        values = (load_strided(view.at(*indices).pointer, view.strides[axis], accumulator.lanes) for view in sources)
        return [convert(value, accumulator.dtype) for value in values]

    if accumulator.across:
        for offsets in k.grid(lengths):
            yield load([a + b for a, b in zip(offsets, starts, strict=True)])
        return
    end = starts[-1] + lengths[-1]
    for offsets in k.grid(lengths[:-1]):
        row = [a + b for a, b in zip(offsets, starts[:-1], strict=True)]
        for at in k.range(starts[-1], end - (accumulator.lanes - 1), accumulator.lanes):
            yield load([*row, at])
        # The last vector moves back to end with the row.
        with k.when((seen := -lengths[-1] & (accumulator.lanes - 1)) > 0):
            fresh = k.constant(range(accumulator.lanes), INT32) >= convert(seen, INT32)
            values = load([*row, end - accumulator.lanes])
            yield (
                values
                if accumulator.kind == "extremes"
                else [where(fresh, each, accumulator.neutral) for each in values]
            )


@routine
def reduce_terms(k: Kernel, task: Value, job: ReduceJob) -> None:
    for case in k.cases(job.fills_vector != 0, True):
        _reduce_block(k, task, job._replace(accumulator=replace(job.accumulator, lanes=1)) if case else job)


def _reduce_block(k: Kernel, task: Value, job: ReduceJob) -> None:
    accumulator, piece = job.accumulator, task // count_blocks(job.kept)
    (start, *starts), (length, *lengths) = locate(task, (job.pieces, *job.kept))
    accumulators = [accumulator.of_state(number) for number in range(len(job.targets))]
    for offsets in k.grid(lengths):
        indices = [a + b for a, b in zip(offsets, starts, strict=True)]
        if accumulator.across:
            indices[-1] = minimum(indices[-1] * accumulator.lanes, job.last_vector)
        states = [k.variable(k.constant(each.neutral, accumulator.dtype, accumulator.lanes)) for each in accumulators]
        for terms in _terms(k, job, [view.at(*indices) for view in job.sources], start, length):
            if len(terms) < len(states):
                terms.append(terms[0] * terms[0] if accumulator.kind == "moments" else terms[0])
            elif accumulator.kind == "products":
                terms[1] = terms[0] * terms[1]
            for each, state, term in zip(accumulators, states, terms, strict=True):
                state.value = each.join(state.value, term)
        values: Sequence[Value] = [
            each.join_lanes(state.value) for each, state in zip(accumulators, states, strict=True)
        ]
        for view, value in zip(
            job.targets, values if job.terms is None else accumulator.finish(values, job.terms), strict=True
        ):
            store_strided(view.at(piece, *indices).pointer, view.strides[-1], convert(value, view.pointer.dtype))
