"""The input gradient under a padding mode: that of the padded input, with its border folded back."""

import math
from dataclasses import replace
from typing import NamedTuple

from faltung.core.operand import Operand
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.jit import Index, Kernel, Pointer, Value, routine, where, working_type
from faltung.cpu.runtime.memory import Arena, Buffer, Region
from faltung.cpu.runtime.program import Program, Stage
from faltung.cpu.steps.blocking import Cut, locate
from faltung.cpu.steps.copy import Route, View, copy, plan_route
from faltung.cpu.steps.padding import resolve


def needs_folding(problem: ConvProblem) -> bool:
    return problem.kind is Pass.GRAD_INPUT and problem.padding_mode != "zeros"


def _padded(problem: ConvProblem) -> Operand:
    shape = (*problem.x.shape[:2], *(axis.before + axis.size + axis.after for axis in problem.axes))
    order = (0, *range(2, len(shape)), 1) if problem.x.is_channels_last else None
    return Operand.dense(shape, working_type(problem.accumulator), order)


def padded_size(problem: ConvProblem) -> int:
    return _padded(problem).size


def unfolded(problem: ConvProblem) -> tuple[ConvProblem, Pointer]:
    """The problem whose result is the padded input's gradient, and where that goes."""
    padded = _padded(problem)
    axes = tuple(
        replace(axis, size=size, before=0, after=0) for axis, size in zip(problem.axes, padded.shape[2:], strict=True)
    )
    return replace(problem, x=padded, axes=axes, padding_mode="zeros"), Buffer(Region.SHARED, padded.dtype)


class _Job(NamedTuple):
    cuts: tuple[Cut, ...]
    """Of the batch and the channels."""
    padded: View
    result: View
    axes: tuple[tuple[Index, Index, Index], ...]
    """The padding before, the size, and the padding after."""
    mode: str
    route: Route


@routine
def _fold(k: Kernel, task: Value, job: _Job) -> None:
    starts, counts = locate(task, job.cuts)
    view, counts = job.padded.at(*starts), [*counts, *map(sum, job.axes)]
    for axis, (before, size, after) in enumerate(job.axes, 2):
        # From here on the view starts after this axis's padding, and leaves it out.
        stride = view.strides[axis]
        view = View(view.pointer + before * stride, view.strides)
        for offset in k.range(-before, after):
            position = where(offset < 0, offset, size + offset)
            sample = resolve(position, size, job.mode).index
            for indices in k.grid([*counts[:axis], 1, *counts[axis + 1 :]]):
                line = view.at(*indices).pointer
                line[sample * stride] += line[position * stride]
        counts[axis] = size
    copy(k, job.route, counts, job.result.at(*starts), view)


def with_folding(program: Program, problem: ConvProblem) -> Program:
    padded, x, shared = _padded(problem), problem.x, Arena(Region.SHARED)
    plane = math.prod(x.shape[2:])
    extents = 1, min(x.shape[1], max(16 if x.is_channels_last else 1, 16384 // plane))
    cuts = tuple(map(Cut.of, x.shape, extents))
    view = View(shared.take(padded.size, padded.dtype), padded.strides)
    route = plan_route((*extents, *x.shape[2:]), (x.strides, padded.strides))
    axes = tuple((axis.before, axis.size, axis.after) for axis in problem.axes)
    job = _Job(cuts, view, View.of(4, x), axes, problem.padding_mode, route)
    stage = Stage(_fold, job, cuts[0].blocks * cuts[1].blocks, x.size + 4 * (padded.size - x.size))
    return Program([*program.stages, stage], program.scratch, shared, program.packing)
