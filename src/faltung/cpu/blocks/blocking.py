"""Splitting a problem into blocks that fit the cache and keep every core busy.

A search chooses the blocks for the representative of a bucket of sizes. Fitting them to other sizes is arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from faltung.core.symbolic import SymInt, surely
from faltung.cpu.jit import Index, ceil_div, clamp, minimum, round_up
from faltung.cpu.machine import current_machine

# The limit of a block's footprint. Alignment and tables can nearly double it, which keeps a thread within 16 MiB.
MAX_SCRATCH_BYTES = 6 << 20
# Results must not depend on the threads at hand, so work is split for this mix of thread counts.
_TEAMS = {2: 0.9, 4: 0.06, 8: 0.025, 16: 0.01, 32: 0.004, 128: 0.001}
USUAL_TEAM, LARGEST_TEAM = min(_TEAMS), max(_TEAMS)
# A block of another size may have this many times the positions of the chosen one, or more if the cache has room.
_SLACK, _MOST_SLACK = 1.25, 3


def unravel(number: Index, counts: Sequence[Index]) -> list[Index]:
    """The indices of item `number` in a grid, the last varying fastest."""
    indices = []
    for count in reversed(counts[1:]):
        quotient = number // count
        indices.append(number - quotient * count)
        number = quotient
    return [number, *reversed(indices)]


class Split(NamedTuple):
    """An axis of `size`, split into `blocks` blocks of `extent`; the last may be shorter."""

    size: Index
    extent: Index
    blocks: Index

    @staticmethod
    def of(size: Index, extent: Index) -> "Split":
        return Split(size, extent, ceil_div(size, extent))

    def block(self, number: Index) -> tuple[Index, Index]:
        """Return the start and the length of a block."""
        start = number * self.extent
        return start, minimum(self.extent, self.size - start)


class EvenSplit(NamedTuple):
    """An axis of `size`, in `units` of length `multiple` that are dealt evenly to `blocks` blocks of up to `extent`."""

    size: Index
    extent: Index
    blocks: Index
    units: Index
    multiple: Index

    @staticmethod
    def of(size: Index, blocks: Index, multiple: int) -> "EvenSplit":
        units = ceil_div(size, multiple)
        blocks = 1 if surely(blocks == 1) else minimum(blocks, units)
        extent = size if surely(blocks == 1) else minimum(ceil_div(units, blocks) * multiple, size)
        return EvenSplit(size, extent, blocks, units, multiple)

    @staticmethod
    def fixed(size: Index, extent: int) -> "EvenSplit":
        return EvenSplit(size, extent, ceil_div(size, extent), ceil_div(size, extent), extent)

    def block(self, number: Index) -> tuple[Index, Index]:
        start, end = (each * self.units // self.blocks * self.multiple for each in (number, number + 1))
        return start, minimum(end, self.size) - start


def count_blocks(splits: Sequence[Split | EvenSplit]) -> Index:
    return math.prod(split.blocks for split in splits)


def locate(task: Index, splits: Sequence[Split | EvenSplit]) -> tuple[list[Index], list[Index]]:
    """Return the start and the length of a task's block along each axis."""
    numbers = unravel(task, [split.blocks for split in splits])
    blocks = [split.block(number) for split, number in zip(splits, numbers, strict=True)]
    return [start for start, _ in blocks], [length for _, length in blocks]


class Estimate(NamedTuple):
    """What the cost model says of one way to block a problem."""

    cycles: float
    """The time of all blocks on one core."""
    footprint: float
    """The bytes of scratch that one block keeps in use."""
    tasks: int
    whole_tasks: float | None = None
    """How many whole blocks the tasks amount to, if some are short."""

    @property
    def elapsed(self) -> float:
        """The core cycles until the last thread is done, idle ones included, averaged over the likely teams."""
        costs = current_machine().costs
        total, whole = self.cycles + costs.task * self.tasks, self.whole_tasks or self.tasks
        if not 2 * costs.share <= total < math.inf:
            return total
        spent = 0.0
        for team, likelihood in _TEAMS.items():
            team = min(team, int(total // costs.share))
            # A core that falls behind holds the others up for part of a task.
            turns = max(math.ceil(math.floor(whole) / team), whole / team) + 0.15
            spent += likelihood * team * turns
        return total / whole * spent / USUAL_TEAM


IMPOSSIBLE = Estimate(math.inf, math.inf, 1)


def idling(tasks: int) -> float:
    """Return by what factor the usual team is held up by this many equal tasks."""
    return float(round_up(tasks, USUAL_TEAM) / tasks)


def effective_blocks(sizes: Sequence[int], extents: Sequence[int]) -> float:
    """Count the blocks by their cost: a short last one costs less than a whole one, but more than its share."""
    return math.prod((math.ceil(n / extent) + 2 * n / extent) / 3 for n, extent in zip(sizes, extents, strict=True))


def choose_extents(
    sizes: Sequence[int],
    multiples: Sequence[int],
    smallest: Sequence[int],
    estimate: Callable[[Sequence[int]], Estimate],
    cache_bytes: int,
) -> tuple[list[int], Estimate]:
    """Choose a block by halving the axis where that harms least, until it fits the cache and gains no more.

    Each extent is a multiple of its entry in `multiples`, or a whole axis. The `smallest` block is the last resort, and
    must fit.
    """

    def penalised(option: Estimate) -> float:
        """Beyond the cache, blocks run slower by degrees; beyond the scratch limit, not at all."""
        excess = math.log2(max(option.footprint / cache_bytes, 1))
        return option.elapsed * (1 + 0.15 * excess) * max(1.5 * option.footprint / MAX_SCRATCH_BYTES, 1) ** 4

    def improved(extents: list[int], best: Estimate, parts: int) -> tuple[list[int], Estimate] | None:
        options = []
        for axis, (size, multiple) in enumerate(zip(sizes, multiples, strict=True)):
            # Far from fitting, large steps save time and lose nothing.
            factor = 8 if best.footprint > 8 * MAX_SCRATCH_BYTES and extents[axis] > 256 * multiple else parts
            extent = round_up(ceil_div(size, factor * ceil_div(size, extents[axis])), multiple)
            if extent < extents[axis]:
                trial = [*extents[:axis], extent, *extents[axis + 1 :]]
                options.append((penalised(option := estimate(trial)), axis, trial, option))
        return choice[2:] if options and (choice := min(options))[0] < penalised(best) else None

    extents, best = list(sizes), estimate(sizes)
    # Halves may only seem worse, because the tile multiple deals them out unevenly among the cores. Quarters tell.
    while better := improved(extents, best, 2) or improved(extents, best, 4):
        extents, best = better
    return (extents, best) if best.footprint <= MAX_SCRATCH_BYTES else (list(smallest), estimate(smallest))


def fit_blocks(
    sizes: Sequence[Index],
    representative: Sequence[Split],
    multiples: Sequence[int],
    estimate: Estimate,
    cache_bytes: int,
) -> list[EvenSplit]:
    """Split `sizes` evenly into blocks about as large as the `representative` ones. Longer rows make fewer of them."""
    footprint, others = estimate.footprint, estimate.tasks // count_blocks(representative)
    # Unless the channels' blocks come in pairs, those of one axis do, so that the usual team ends together.
    paired = next((split for split in representative if split.blocks > 1 and split.extent > 1), None)
    slack = min(max(cache_bytes / footprint, _SLACK), _MOST_SLACK)
    growth = max(MAX_SCRATCH_BYTES / footprint, 1) ** (1 / max(sum(type(size) is SymInt for size in sizes), 1))
    splits: list[EvenSplit] = []
    for size, split, multiple in reversed(list(zip(sizes, representative, multiples, strict=True))):
        usual, inner = (
            math.prod(each.extent for each in part)
            for part in (representative[len(representative) - len(splits) :], splits)
        )
        team = USUAL_TEAM if split is paired and others % USUAL_TEAM else 1
        if split.size == 1 or (split.blocks > 1 and split.extent <= multiple):
            splits.insert(0, EvenSplit.fixed(size, split.extent))
            continue
        if type(size) is not SymInt and size == split.size and surely(inner <= usual):
            splits.insert(0, EvenSplit.of(size, round_up(split.blocks, team), multiple))
            continue
        # Rows that the chosen block spans are worth keeping whole, and a copy joins short ones if it knows they are.
        is_row = split.blocks == 1 and not splits
        # An image that the chosen block spans takes room from the batch, rather than be cut.
        batch = representative[0].extent if split.blocks == 1 and len(splits) < len(sizes) - 1 else 1
        fitting = math.ceil((max(slack, 2) if is_row else slack) * split.extent * usual * batch) // inner
        most = clamp(fitting // multiple, 1, ceil_div(int(growth * split.extent), multiple)) * multiple
        blocks = round_up(ceil_div(size, most), team)
        # The limit lies far beyond the bucket's usual rows, so that its guard seldom asks for another plan.
        is_whole = is_row and split.size < 32 and size <= int(max(MAX_SCRATCH_BYTES / footprint, 1) * split.extent)
        splits.insert(0, EvenSplit.of(size, 1 if is_whole else blocks, multiple))
    return splits


def scaled(cycles: float, sizes: Sequence[Index], representative: Sequence[int]) -> Index:
    """Scale the cycles of the `representative` sizes to `sizes`."""
    return math.ceil(8 * cycles / max(math.prod(representative), 1)) * math.prod(sizes) // 8


def weight_traffic(all_bytes: float, passes: float) -> float:
    """Cycles that reading the weights `passes` times adds to the arithmetic, behind which most of it hides.

    In a network the other layers have pushed them out of the cache, so the first pass always comes from memory.
    Weights that would fill the cache push out the activations too.
    """
    cached = min(max(2 - 2 * all_bytes / current_machine().shared_bytes, 0), 1)
    return all_bytes * (1 / 8 + (1 - cached) / 16 + (passes - 1) * (cached / 32 + (1 - cached) / 8))


def overlapped(arithmetic: float, weights: float) -> float:
    """Return the cycles of some arithmetic and of its `weight_traffic`. Prefetching hides most of the shorter one."""
    return math.hypot(arithmetic, 1.5 * weights)


def traffic(counts: Sequence[int], strides: Sequence[int], itemsize: int, written_bytes: int = 0) -> float:
    """Cycles to move a box to or from one of the caller's arrays: its bytes, and a cold start for each run of them.

    `written_bytes` is the size of the array, if that is the target.
    """
    run, runs, machine = 1, 1, current_machine()
    for stride, count in sorted(zip(map(abs, strides), counts, strict=True)):
        if runs == 1 and stride <= max(run, 2):
            run = max(run, stride * count)
        else:
            runs *= count
    if 2 * written_bytes > machine.shared_bytes:  # The input takes about as much room.
        start = machine.costs.run_from_memory
    else:
        start = machine.costs.written_run if written_bytes else machine.costs.run
    return runs * (run * itemsize / machine.costs.bytes_per_cycle + start) + math.prod(counts) * 0.1
