"""A stream's bookkeeping as stages around its layer's.

Each core then copies the part of a chunk that it is about to read. Copied by the caller, half of a short chunk
crosses between cores twice, which takes a third as long as a 64-channel layer does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.runtime.memory import array_buffer
from faltung.core.operand import Operand
from faltung.cpu.blocks.blocking import CORES, Cut
from faltung.cpu.jit import Index, Kernel, Value, ceil_div, round_up, routine
from faltung.cpu.micro.copy import Route, View, copy, plan_route
from faltung.cpu.runtime.builder import Builder, Stage



class _Move(NamedTuple):
    """Its first axis is time."""

    times: Cut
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
    times = Cut.of(shape[0], min(shape[0], round_up(ceil_div(shape[0], tasks), 16)))
    route = plan_route((times.extent, *shape[1:]), (target.strides, source.strides), [False, *[True] * len(shape[1:])])
    return Stage(_move, _Move(times, tuple(shape[1:]), target, source, route), times.blocks, cycles)


def feed(builder: Builder, position: int, joined: Operand, chunk: Operand, time: int) -> None:
    """Put stages around those of `builder`. `joined` and `chunk` are the call's arrays from `position` on."""
    order = [time, *(axis for axis in range(len(chunk.shape)) if axis != time)]
    joined, chunk = joined.permute(order), chunk.permute(order)
    buffer, held = View(array_buffer(position, joined.dtype), joined.strides), joined.shape[0] - chunk.shape[0]
    # It is shared among the cores just if the layer is.
    cycles = min(max(stage.cycles for stage in builder.stages), 1e6)
    source = View(array_buffer(position + 1, chunk.dtype), chunk.strides)
    builder.stages.insert(0, _stage(chunk.shape, buffer.at(held), source, CORES, cycles))
    if held:
        builder.add(_stage((held, *chunk.shape[1:]), buffer, buffer.at(chunk.shape[0]), 1, 0))
