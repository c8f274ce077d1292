"""Cutting a problem into blocks that fit the cache and keep every core busy."""

import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from faltung.cpu.jit import Index, ceil_div, minimum, round_up
from faltung.cpu.runtime.builder import PARALLEL_FROM_CYCLES

# A third of a second-level cache of 512 KiB, which leaves room for the weights and results that stream through.
CACHE_BYTES = 176 << 10
# Of a block's footprint. Alignment and tables can nearly double it, which keeps a thread within 16 MiB.
MAX_SCRATCH_BYTES = 6 << 20
# The machine's, never the thread count, on which results must not depend. Blocks are not cut finer for more
# than 32, since a process on such a machine often has only a few of them.
CORES = min(os.cpu_count() or 1, 32)
_TASK_CYCLES = 600
# What of the last-level cache one can count on.
_LAST_LEVEL_BYTES = 20 << 20
BYTES_PER_CYCLE = 14
_RUN_CYCLES = 14
# The lines at the ends of a written run also belong to other blocks, perhaps on another core.
_WRITTEN_RUN_CYCLES = 50
_RUN_FROM_MEMORY_CYCLES = 500


def unravel(number: Index, counts: Sequence[Index]) -> list[Index]:
    """The indices of item `number` in a grid, the last varying fastest."""
    indices = []
    for count in reversed(counts[1:]):
        quotient = number // count
        indices.append(number - quotient * count)
        number = quotient
    return [number, *reversed(indices)]


class Cut(NamedTuple):
    """An axis of `size`, cut into `blocks` blocks of `extent`; the last may be shorter."""

    size: Index
    extent: Index
    blocks: Index

    @staticmethod
    def of(size: int, extent: int) -> "Cut":
        return Cut(size, extent, ceil_div(size, extent))

    def block(self, number: Index) -> tuple[Index, Index]:
        """A block's start and length."""
        start = number * self.extent
        return start, minimum(self.extent, self.size - start)


def locate(task: Index, cuts: Sequence[Cut]) -> tuple[list[Index], list[Index]]:
    """The starts and the lengths of a task's block."""
    blocks = [cut.block(number) for cut, number in zip(cuts, unravel(task, [cut.blocks for cut in cuts]), strict=True)]
    return [start for start, _ in blocks], [length for _, length in blocks]


class Estimate(NamedTuple):
    cycles: float
    """For all blocks, on one core."""
    footprint: float
    """The bytes of scratch that one block keeps in use."""
    tasks: int
    whole_tasks: float | None = None
    """How many whole blocks they amount to, if some are short."""

    @property
    def elapsed(self) -> float:
        """Cycles until the last core is done. A core that falls behind holds the others up for part of a task."""
        total = self.cycles + _TASK_CYCLES * self.tasks
        if total < PARALLEL_FROM_CYCLES or CORES == 1:
            return total
        whole = self.whole_tasks or self.tasks
        return total / whole * (max(math.ceil(math.floor(whole) / CORES), whole / CORES) + 0.15)


IMPOSSIBLE = Estimate(math.inf, math.inf, 1)


def effective_blocks(sizes: Sequence[int], extents: Sequence[int]) -> float:
    """A short last block costs less than a whole one, but more than its share."""
    return math.prod((math.ceil(n / extent) + 2 * n / extent) / 3 for n, extent in zip(sizes, extents, strict=True))


def choose_extents(
    sizes: Sequence[int],
    grains: Sequence[int],
    smallest: Sequence[int],
    estimate: Callable[[Sequence[int]], Estimate],
    cache_bytes: int = CACHE_BYTES,
) -> tuple[list[int], Estimate]:
    """Halve whichever axis that harms least, until a block fits the cache and smaller ones are no quicker.

    Extents are multiples of `grains`, or whole axes. The `smallest` block is the last resort, and must fit.
    """

    def penalised(option: Estimate) -> float:
        """Beyond the cache, blocks run slower by degrees; beyond the scratch limit, not at all."""
        excess = math.log2(max(option.footprint / cache_bytes, 1))
        return option.elapsed * (1 + 0.15 * excess) * max(1.5 * option.footprint / MAX_SCRATCH_BYTES, 1) ** 4

    def improved(extents: list[int], best: Estimate, parts: int) -> tuple[list[int], Estimate] | None:
        options = []
        for axis, (size, grain) in enumerate(zip(sizes, grains, strict=True)):
            # Far from fitting, large steps save time and lose nothing.
            factor = 8 if best.footprint > 256 * CACHE_BYTES and extents[axis] > 256 * grain else parts
            extent = round_up(ceil_div(size, factor * ceil_div(size, extents[axis])), grain)
            if extent < extents[axis]:
                trial = [*extents[:axis], extent, *extents[axis + 1 :]]
                options.append((penalised(option := estimate(trial)), axis, trial, option))
        return choice[2:] if options and (choice := min(options))[0] < penalised(best) else None

    extents, best = list(sizes), estimate(sizes)
    # Halves may only seem worse, because the grain deals them out unevenly among the cores. Quarters tell.
    while better := improved(extents, best, 2) or improved(extents, best, 4):
        extents, best = better
    return (extents, best) if best.footprint <= MAX_SCRATCH_BYTES else (list(smallest), estimate(smallest))


def weight_traffic(all_bytes: float, passes: float) -> float:
    """Cycles that reading the weights `passes` times adds to the arithmetic, behind which most of it hides.

    In a network the other layers have pushed them out of the cache, so the first pass always comes from memory.
    Weights that would fill the cache push out the activations too.
    """
    cached = min(max((_LAST_LEVEL_BYTES - all_bytes) / _LAST_LEVEL_BYTES * 2, 0), 1)
    return all_bytes * (1 / 8 + (1 - cached) / 16 + (passes - 1) * (cached / 32 + (1 - cached) / 8))


def traffic(counts: Sequence[int], strides: Sequence[int], itemsize: int, written_bytes: int = 0) -> float:
    """Cycles to move a box to or from one of the caller's arrays: its bytes, and a cold start for each run of them.

    `written_bytes` is the size of the array, if that is the target.
    """
    run, runs = 1, 1
    for stride, count in sorted(zip(map(abs, strides), counts, strict=True)):
        if runs == 1 and stride <= max(run, 2):
            run = max(run, stride * count)
        else:
            runs *= count
    if written_bytes > _LAST_LEVEL_BYTES:
        start = _RUN_FROM_MEMORY_CYCLES
    else:
        start = _WRITTEN_RUN_CYCLES if written_bytes else _RUN_CYCLES
    return runs * (run * itemsize / BYTES_PER_CYCLE + start) + math.prod(counts) * 0.1
