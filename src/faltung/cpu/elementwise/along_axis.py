"""Cumulative sums, and the places of extremes: kernels that walk each line of an array along one axis."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.dtypes import FLOAT32, INT64, is_float
from faltung.core.elementwise import ArgReduceProblem, CumSumProblem
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import Split, count_blocks, locate
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK, loops_over, split_loops
from faltung.cpu.elementwise.reduction_loops import state_type
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, routine, where, working_type
from faltung.cpu.micro.copy import View, store_strided
from faltung.cpu.runtime.builder import Builder, Stage


class _Lines(NamedTuple):
    """The lines of x along one axis. The views run along the loops over the other axes."""

    splits: tuple[Split, ...]
    x: View
    result: View
    length: Index
    x_step: Index
    result_step: Index

    @staticmethod
    def plan(x: TensorDesc, result: TensorDesc, axis: int, pointers: Sequence[Pointer]) -> "_Lines":
        loops = loops_over((other for other in range(len(x.shape)) if other != axis), (x, result))
        splits = split_loops(loops, ceil_div(x.size, CYCLES_PER_TASK))
        x_view, result_view = map(View, pointers, zip(*(loop.strides for loop in loops), strict=True))
        return _Lines(splits, x_view, result_view, x.shape[axis], x.strides[axis], result.strides[axis])

    def of_task(self, k: Kernel, task: Value) -> Iterator[tuple[Pointer, Pointer, int]]:
        """Loop over a task's lines, and give their starts in x and in the result, and how many lie side by side."""
        (starts, counts), lanes = locate(task, self.splits), k.lanes(FLOAT32)
        abreast = where(self.x.strides[-1] == 1, counts[-1] & -lanes, 0)
        for offsets in k.grid(counts[:-1]):
            row = [start + offset for start, offset in zip(starts, offsets, strict=False)]
            for first, end, width in (0, abreast, lanes), (abreast, counts[-1], 1):
                for at in k.range(starts[-1] + first, starts[-1] + end, width):
                    yield self.x.at(*row, at).pointer, self.result.at(*row, at).pointer, width

    def store(self, k: Kernel, target: Pointer, value: Value) -> None:
        """Store a value for each of some lines that lie side by side."""
        step, value = self.result.strides[-1], convert(value, target.dtype)
        for case in k.cases(value.lanes == 1 or step == 1, True):
            store_strided(target, step if case else 1, value)


class _CumSumJob(NamedTuple):
    lines: _Lines
    exclusive: bool


@routine
def _sum_lines(k: Kernel, task: Value, job: _CumSumJob) -> None:
    lines, dtype = job.lines, state_type(job.lines.x.pointer.dtype)
    for source, target, width in lines.of_task(k, task):
        total = k.variable(k.constant(0, dtype, width))
        for index in k.range(lines.length, nonempty=True):
            before = total.value
            total.value += convert(source.vector(index * lines.x_step, width), dtype)
            lines.store(k, target + index * lines.result_step, before if job.exclusive else total.value)


class CumSumAlgorithm(Sole):
    name = "cumsum"

    def lower(self, problem: CumSumProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        lines = _Lines.plan(problem.x, problem.result, problem.axis, pointers)
        builder.add(Stage(_sum_lines, _CumSumJob(lines, problem.exclusive), count_blocks(lines.splits), problem.x.size))


class _Extreme(NamedTuple):
    value: Value
    place: Value


class _ArgReduceJob(NamedTuple):
    lines: _Lines
    kind: str
    last: bool

    def beats(self, a: Value, b: Value) -> Value:
        """Whether `a` is strictly more extreme than `b`. NaN is more so than any number."""
        return ~(a <= b if self.kind == "max" else a >= b) & (b == b)

    def search(self, k: Kernel, first: _Extreme, others: Iterator[_Extreme]) -> _Extreme:
        """Find each lane's extreme, among candidates that come in the order of their indices."""
        value, index = k.variable(first.value), k.variable(first.place)
        for other in others:
            wins = ~self.beats(value.value, other.value) if self.last else self.beats(other.value, value.value)
            value.value, index.value = where(wins, other.value, value.value), where(wins, other.place, index.value)
        return _Extreme(value.value, index.value)

    def of_all_lanes(self, found: _Extreme) -> _Extreme:
        if found.value.lanes == 1:
            return found
        a, b = map(_Extreme, found.value.halves(), found.place.halves())
        wins_tie = b.place > a.place if self.last else b.place < a.place
        wins = self.beats(b.value, a.value) | (wins_tie & ~self.beats(a.value, b.value))
        return self.of_all_lanes(_Extreme(where(wins, b.value, a.value), where(wins, b.place, a.place)))


def _search_lines(k: Kernel, job: _ArgReduceJob, source: Pointer, width: int, along: bool) -> Value:
    """Return the indices for `width` lines side by side; or, if vectors run `along` one contiguous line, its index."""
    lines, dtype = job.lines, working_type(source.dtype) if is_float(source.dtype) else source.dtype
    in_vector = k.constant(range(width) if along else [0] * width, INT64)

    def candidate(index: Index) -> _Extreme:
        return _Extreme(convert(source.vector(index * lines.x_step, width), dtype), in_vector + index)

    found = job.search(k, candidate(0), map(candidate, k.cover(lines.length, width if along else 1)))
    return job.of_all_lanes(found).place if along else found.place


@routine
def _find_extremes(k: Kernel, task: Value, job: _ArgReduceJob) -> None:
    lines, lanes = job.lines, k.lanes(FLOAT32)
    for source, target, width in lines.of_task(k, task):
        for case in k.cases(width == 1 and (lines.x_step == 1) & (lines.length >= lanes), True):
            lines.store(k, target, _search_lines(k, job, source, width if case else lanes, along=not case))


class ArgReduceAlgorithm(Sole):
    name = "arg_reduce"

    def lower(self, problem: ArgReduceProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        lines = _Lines.plan(problem.x, problem.result, problem.axis, pointers)
        job = _ArgReduceJob(lines, problem.kind, problem.last)
        builder.add(Stage(_find_extremes, job, count_blocks(lines.splits), problem.x.size // 2))
