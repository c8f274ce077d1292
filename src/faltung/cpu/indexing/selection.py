"""Gather and scatter: one loop nest, which moves elements between a selection and a plain array.

Where the indices do not change along the innermost loop, as for embeddings, they are checked once for a whole row, and
the row moves in vectors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.algorithm import Sole
from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import INT64, UINT64
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.errors import OutOfRangeError
from faltung.core.indexing import GatherProblem, ScatterProblem, Selection
from faltung.core.symbolic import surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import Split, count_blocks, locate
from faltung.cpu.elementwise.elementwise import lower_elementwise
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK, Loop, loops_over, split_loops
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, routine, where
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.functions import evaluate
from faltung.cpu.runtime.builder import Builder, Failure, Stage

# To load one index, check it, and find its element.
_INDEX_CYCLES = 3


class _Indices(NamedTuple):
    view: View
    size: Index
    stride: Index


class _SelectionJob(NamedTuple):
    """All views run along the loops."""

    splits: tuple[Split, ...]
    plain: View
    origins: View
    axes: tuple[_Indices, ...]
    negative: bool
    by_rows: bool
    """Whether the indices stay the same along the innermost loop."""
    scatters: bool
    combine: Chain | None
    """Gives an element's new value from its old one and an update."""
    failure: Failure


def _look_up(k: Kernel, job: _SelectionJob, position: Sequence[Index]) -> tuple[Pointer, Value]:
    """Return the address of a selected element, and whether all its indices are within their axes."""
    address, is_inside = job.origins.at(*position).pointer, k.index(True)
    for view, size, stride in job.axes:
        index = convert(view.at(*position).pointer[0], INT64)
        index = where(index < 0, index + size, index) if job.negative else index
        is_inside &= index.bits(UINT64) < k.index(size).bits(UINT64)
        address += index * stride
    return address, is_inside


def _move(job: _SelectionJob, selected: Pointer, plain: Pointer, lanes: int) -> None:
    target, source = (selected, plain) if job.scatters else (plain, selected)
    value = source.vector(0, lanes)
    if job.combine:
        value = convert(evaluate(job.combine, [target.vector(0, lanes), value], value.dtype), value.dtype)
    target[0] = value


def _move_row(k: Kernel, job: _SelectionJob, selected: Pointer, plain: Pointer, length: Index) -> None:
    selected_step, plain_step = job.origins.strides[-1], job.plain.strides[-1]
    lanes, done = k.target.vector_bytes // plain.dtype.itemsize, k.variable(0)
    with k.when((selected_step == 1) & (plain_step == 1)):
        done.value = k.index(length & -lanes)
        for at in k.range(0, done.value, lanes):
            _move(job, selected + at, plain + at, lanes)
    for at in k.range(done.value, length):
        _move(job, selected + at * selected_step, plain + at * plain_step, 1)


@routine
def _select(k: Kernel, task: Value, job: _SelectionJob) -> None:
    starts, counts = locate(task, job.splits)
    is_valid = k.variable(True)
    for offsets in k.grid(counts[:-1] if job.by_rows else counts):
        position = [start + offset for start, offset in zip(starts, (*offsets, 0), strict=False)]
        selected, is_inside = _look_up(k, job, position)
        with k.when(is_inside):
            if job.by_rows:
                _move_row(k, job, selected, job.plain.at(*position).pointer, counts[-1])
            else:
                _move(job, selected, job.plain.at(*position).pointer, 1)
        is_valid.value &= is_inside
    with k.when(~is_valid.value):
        job.failure.report(k)


def _stage(
    selection: Selection,
    plain: TensorDesc,
    pointers: Sequence[Pointer],
    builder: Builder,
    scatters: bool = False,
    combine: Chain | None = None,
) -> Stage:
    """`pointers` are those of the plain array, the indexed array and the indices."""
    order = TensorDesc.dense(plain.shape, plain.dtype) if scatters else plain
    arrays = plain, selection.origins, *(axis.indices for axis in selection.axes)
    loops = [Loop(length, strides[1:]) for length, strides in loops_over(range(len(plain.shape)), (order, *arrays))]
    by_rows = all(surely(stride == 0) for stride in loops[-1].strides[2:])
    look_ups = math.prod(loop.length for loop in (loops[:-1] if by_rows else loops)) * len(selection.axes)
    cycles = look_ups * _INDEX_CYCLES + 2 * plain.size * plain.dtype.itemsize // current_machine().costs.bytes_per_cycle
    # Indices may repeat. So tasks of a scatter differ along axes that no index picks, and never write the same element.
    divisible = [number for number, loop in enumerate(loops) if not scatters or loop.strides[1] != 0]
    divided = split_loops([loops[number] for number in divisible], ceil_div(cycles + 1, CYCLES_PER_TASK))
    chosen = dict(zip(divisible, divided, strict=True))
    splits = tuple(chosen.get(number, Split(loop.length, loop.length, 1)) for number, loop in enumerate(loops))
    if combine is None:  # All types of one size share their code.
        pointers = [*(each.cast(np.dtype(f"u{plain.dtype.itemsize}")) for each in pointers[:2]), *pointers[2:]]
    plain_view, origins, *indices = map(View, pointers, zip(*(loop.strides for loop in loops), strict=True))
    axes = tuple(_Indices(view, axis.size, axis.stride) for view, axis in zip(indices, selection.axes, strict=True))
    failure = builder.failure(OutOfRangeError, selection.message)
    job = _SelectionJob(splits, plain_view, origins, axes, selection.negative, by_rows, scatters, combine, failure)
    return Stage(_select, job, count_blocks(splits), cycles)


class GatherAlgorithm(Sole):
    name = "gather"

    def lower(self, problem: GatherProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        x, *indices, result = pointers
        builder.add(_stage(problem.selection, problem.result, [result, x, *indices], builder))


class ScatterAlgorithm(Sole):
    name = "scatter"

    def lower(self, problem: ScatterProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        x, *indices, updates, result = pointers
        lower_elementwise(ElementwiseProblem(Chain(), (problem.x,), problem.result), [x, result], builder)
        reduction, dtype = problem.reduction, problem.result.dtype
        combine = Chain(2, (Step(reduction, (Ref(0), Ref(1)), dtype),)) if reduction else None
        arrays = [updates, result, *indices]
        builder.add(_stage(problem.selection, problem.updates, arrays, builder, scatters=True, combine=combine))
