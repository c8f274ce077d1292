"""A stream's bookkeeping as stages around its layer's.

Each core then copies the part of a chunk that it is about to read. Copied by the caller, half of a short chunk
crosses between cores twice, which takes a third as long as a 64-channel layer does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.problem import FedProblem
from faltung.cpu.blocks.blocking import Split
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, round_up, routine
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, plan_route
from faltung.cpu.runtime.builder import Builder, Stage


class _Move(NamedTuple):
    """Its first axis is time."""

    times: Split
    counts: tuple[Index, ...]
    target: View
    source: View
    route: Route


@routine
def _move(k: Kernel, task: Value, job: _Move) -> None:
    k.is_glue()
    start, count = job.times.block(task)
    copy(k, job.route, (count, *job.counts), job.target.at(start), job.source.at(start))


def _stage(shape: Sequence[int], target: View, source: View, tasks: int, cycles: float) -> Stage:
    times = Split.of(shape[0], min(shape[0], round_up(ceil_div(shape[0], tasks), 16)))
    route = plan_route((times.extent, *shape[1:]), (target.strides, source.strides), [False, *[True] * len(shape[1:])])
    return Stage(_move, _Move(times, tuple(shape[1:]), target, source, route), times.blocks, cycles)


def feed(builder: Builder, problem: FedProblem, buffer: Pointer, samples: Pointer) -> None:
    """Put stages around the layer's, which are all that `builder` has."""
    order = [problem.time, *(axis for axis in range(len(problem.chunk.shape)) if axis != problem.time)]
    joined, chunk = problem.joined.permute(order), problem.chunk.permute(order)
    whole, held = View(buffer, joined.strides), joined.shape[0] - chunk.shape[0]
    # It is shared among the cores just if the layer is.
    cores, cycles = current_machine().cores, builder.stages[-1].cycles
    builder.stages.insert(0, _stage(chunk.shape, whole.at(held), View(samples, chunk.strides), cores, cycles))
    if held:
        builder.add(_stage((held, *chunk.shape[1:]), whole, whole.at(chunk.shape[0]), 1, 0))
