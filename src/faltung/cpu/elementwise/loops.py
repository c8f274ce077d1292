"""The loops over arrays of one shape: as few as their strides allow, cut into tasks."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from faltung.core.symbolic import Index, SymInt, surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import Split
from faltung.cpu.jit import ceil_div, round_up

# A task's fixed cost is about 2 % of this.
CYCLES_PER_TASK = 15_000
_LINE = 16
# Inner loops over no more elements than this stay whole, so that a kernel can count on their lengths.
_UNCUT = 4096


class Loop(NamedTuple):
    length: Index
    strides: tuple[Index, ...]
    """The loop's stride in each array."""


def loops_over(axes: Iterable[int], operands: Sequence[TensorDesc]) -> list[Loop]:
    """Return at least one loop over `axes`, outermost first, in the order in which the first operand lies in memory."""
    shape, loops = operands[0].shape, list[Loop]()
    for axis in sorted((axis for axis in axes if shape[axis] > 1), key=lambda axis: -abs(operands[0].strides[axis])):
        strides = tuple(operand.strides[axis] for operand in operands)
        adjoins = loops and loops[-1].strides == tuple(stride * shape[axis] for stride in strides)
        loops.append(Loop(loops.pop().length * shape[axis] if adjoins else shape[axis], strides))
    return loops or [Loop(1, (0,) * len(operands))]


def split_loops(loops: Sequence[Loop], tasks: Index) -> tuple[Split, ...]:
    """Split the outermost loops first, so that a task's memory is in one piece, and never within a cache line."""
    splits = []
    for number, (length, strides) in enumerate(loops):
        inner = math.prod(loop.length for loop in loops[number:])
        if number and type(inner) is not SymInt and inner <= _UNCUT:
            splits.append(Split(length, length, 1))
            continue
        multiple = _LINE if any(surely(stride == 1) for stride in strides) else 1
        splits.append(Split.of(length, round_up(ceil_div(length, tasks), multiple)))
        tasks = (tasks + splits[-1].blocks // 2) // splits[-1].blocks
        tasks += tasks == 0
    return tuple(splits)
