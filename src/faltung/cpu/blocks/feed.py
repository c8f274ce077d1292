"""A stream's bookkeeping as stages around its layer's.

Each core then copies the part of a chunk that it is about to read. Copied by the caller, half of a short chunk
crosses between cores twice, which takes a third as long as a 64-channel layer does.
"""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.operand import Operand
from faltung.cpu.blocks.blocking import CORES, Cut
from faltung.cpu.jit import Index, Kernel, Value, ceil_div, round_up, routine
from faltung.cpu.micro.copy import Route, View, copy, plan_route
from faltung.cpu.runtime.program import Program, Stage

_JOINED, _CHUNK = 5, 6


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


def with_feed(program: Program, joined: Operand, chunk: Operand, time: int) -> Program:
    """The plan runs on two more arrays: the buffer `joined`, which holds the layer's input, and `chunk`.

    It copies the chunk to the buffer's end, runs the layer, and moves what is still needed to the buffer's start.
    """
    order = [time, *(axis for axis in range(len(chunk.shape)) if axis != time)]
    joined, chunk = joined.permute(order), chunk.permute(order)
    buffer, held = View.of(_JOINED, joined), joined.shape[0] - chunk.shape[0]
    # It is shared among the cores just if the layer is.
    cycles = min(max(stage.cycles for stage in program.stages), 1e6)
    before = _stage(chunk.shape, buffer.at(held), View.of(_CHUNK, chunk), CORES, cycles)
    after = [_stage((held, *chunk.shape[1:]), buffer, buffer.at(chunk.shape[0]), 1, 0)] if held else []
    return program.between([before], after)
