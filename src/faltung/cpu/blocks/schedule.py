"""Schedules: a microkernel with its cost and its cache blocks, chosen once for a whole bucket of sizes."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from faltung.core.cache import cached_property
from faltung.core.functions import chain_cost
from faltung.cpu.blocks.blocking import (
    IMPOSSIBLE,
    USUAL_TEAM,
    Estimate,
    choose_extents,
    effective_blocks,
    overlapped,
    traffic,
    weight_traffic,
)
from faltung.cpu.blocks.correlation import Correlation, is_channels_last
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.source import Taps, pack_cycles, tap_offsets
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.jit import Index, Pointer, ceil_div, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.gemm import KC
from faltung.cpu.runtime.memory import Arena

# Sums of about this size are finished and stored before the next begin, while they are still in the cache.
_SUMS_BYTES = 64 << 10
# Each of pack, microkernel and store starts cold. This also keeps tiny layers from compiling routines that gain little.
_STEP_CYCLES = 1500


class BlockLayout(NamedTuple):
    """The memory of the largest block of a call, from which a microkernel's tables of offsets are planned."""

    c: Correlation
    source: Patch | View
    sums: View
    phase_strides: tuple[Index, ...]
    position_strides: tuple[tuple[Index, Index], ...]
    """For each axis, the strides between positions in the source and in the sums."""
    outputs: int
    channels: int
    extents: Sequence[Index]
    arena: Arena

    def phases(self, weights: Weights) -> Iterator[tuple[Index, Sequence[Taps]]]:
        """Yield each phase's offset in the sums, and its taps along each axis."""
        axes, tap_strides = [], weights.view.strides[3:]
        for axis, dim in enumerate(self.c.dims):
            taps = (tap_offsets(self.c, self.source, tap_strides, axis, dim.phase_taps(n)) for n in range(dim.up))
            axes.append([(phase * self.phase_strides[axis], each) for phase, each in enumerate(taps)])
        for choice in itertools.product(*axes):
            yield sum(offset for offset, _ in choice), [taps for _, taps in choice]


class Schedule:
    """One way to compute a correlation. A subclass sets the attributes, and adds `cycles` and `plan_microkernel`.

    A block is a list of extents: (groups, output channels, input channels, *positions). Each is a whole axis or a
    multiple of the matching `..._multiple`, as MC and NC are of MR and NR in BLIS.
    """

    along_channels: bool
    """Whether vectors run along output channels, or along the last axis of positions."""
    across_groups = False
    """Whether those channels belong to different groups, of one output each."""
    multiples: Sequence[int]
    """How many positions along each axis one entry of the table of positions stands for, such as a vector's lanes."""
    group_multiple = 1
    output_multiple = 1
    channel_multiple = 1
    entry_multiple = 1
    """How many entries of the table of positions a register tile takes."""
    can_finish = True
    """Whether one call of the microkernel makes complete sums in whole vectors, and so could write the result."""
    most_cost_in_tile: float = 6
    """The cost of the longest epilogue that runs in the microkernel, where it is emitted once for each register."""
    patch_channels_last = False
    whole_patches = False
    """Whether a patch holds all inputs of one group, and all of it is read."""
    divides_positions = False
    """Whether a result's bits are the same in any block of positions. They always are in any block of outputs."""

    def __init__(self, c: Correlation) -> None:
        self.c = c
        self.unfold: Sequence[bool | None] = [None] * len(c.dims)
        self.sizes = [c.groups, c.outputs, c.inputs, *c.positions]

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Estimate the microkernel's time on one block, whose table of positions has `entries` entries."""
        raise NotImplementedError

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, Any]:
        """Return the packed weights, and what the macrokernel calls on each `Block`."""
        raise NotImplementedError

    def vetoes(self, microkernel: Any) -> Pointer | None:
        """Return `Subdivision.vetoes`, if `divides_positions` does not hold for all weights."""
        return None

    def adapt(self, c: Correlation) -> Correlation:
        """Put the correlation of a call into the form that `self.c`, its bucket's representative, has."""
        return c.with_dot(self.c.dot)

    def takes_operand(self, c: Correlation, operand: View) -> bool:
        """Whether the microkernel can read this operand of the epilogue."""
        return False

    def can_read_in_place(self, c: Correlation, writes_in_place: bool) -> bool:
        return False

    @property
    def cache_bytes(self) -> int:
        return current_machine().block_bytes

    def scratch_bytes(self, outputs: int, entries: int, runs: Sequence[Runs]) -> int:
        """The scratch that the microkernel takes for itself."""
        return 0

    def patch_cycles(self, groups: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        """Estimate the work that is done once for a patch, whichever outputs it serves."""
        return pack_cycles(self.c, groups * channels, runs, self.patch_channels_last)

    def packing_cycles(self) -> float:
        """Estimate the packing of the weights, where every call repeats it."""
        return 0

    @property
    def weight_bytes(self) -> int:
        """The size of the packed weights."""
        return self.c.problem.w.size * self.c.dot.weights.itemsize

    def runs(self, extents: Sequence[Index], representative: Sequence[int]) -> list[Runs]:
        """Return the samples that the patch of a block holds along each axis."""
        last, axes = len(extents) - 1, zip(self.c.dims, extents, representative, self.unfold, strict=True)
        return [
            dim.runs(extent, usual, contiguous=axis == last and not self.along_channels, unfold=unfold)
            for axis, (dim, extent, usual, unfold) in enumerate(axes)
        ]

    def output_step(self, groups: int, outputs: int, channels: int, positions: int) -> int:
        """Return how many of a block's output channels are summed between two stores."""
        if (channels < self.c.inputs or self.c.has_border) and not self.reads_in_place:
            return outputs
        fitting = _SUMS_BYTES // (groups * positions * self.c.phases * self.c.dtype.itemsize)
        # Channels-last results are written in whole cache lines.
        multiple = math.lcm(self.output_multiple, 16) if is_channels_last(self.c.result) else self.output_multiple
        return min(outputs, max(fitting // multiple, 1) * multiple)

    def _can_write_in_place(self, c: Correlation) -> bool:
        plain = self.can_finish and not c.has_border and chain_cost(c.problem.epilogue.chain) <= self.most_cost_in_tile
        plain = plain and all(self.takes_operand(c, operand) for operand in c.operands)
        step = c.result.strides[0 if self.along_channels else -1]
        if not (plain and step == 1 and (self.along_channels or c.dims[-1].up == 1)):
            return False
        axes = zip(c.dims, self.multiples, strict=True)
        return all(dim.results % dim.up == 0 and dim.positions >= multiple for dim, multiple in axes)

    @cached_property
    def writes_in_place(self) -> bool:
        """Whether the microkernel writes the result itself, with no store after it."""
        return self._can_write_in_place(self.c)

    @cached_property
    def reads_in_place(self) -> bool:
        """Whether the microkernel reads the input itself, with no pack before it."""
        return self.can_read_in_place(self.c, self.writes_in_place)

    def allowed_by(self, c: Correlation) -> "Schedule":
        """Return this schedule, with a pack or a store added if the sizes of a call need one."""
        writes = self.writes_in_place and self._can_write_in_place(c)
        reads = self.reads_in_place and self.can_read_in_place(c, writes)
        if (reads, writes) == (self.reads_in_place, self.writes_in_place):
            return self
        variant = copy.copy(self)
        vars(variant).update(reads_in_place=reads, writes_in_place=writes)
        vars(variant).pop("block", None)
        return variant

    def rounded(self, extents: Sequence[Index]) -> list[Index]:
        return list(extents if self.writes_in_place else map(round_up, extents, self.multiples))

    def estimate(self, block: Sequence[int]) -> Estimate:
        """Estimate the whole correlation, split into blocks of this shape."""
        c, itemsize = self.c, self.c.dtype.itemsize
        groups, outputs, channels, *extents = block
        if channels < c.inputs and (groups > 1 or self.writes_in_place or self.whole_patches):
            return IMPOSSIBLE
        rounded, entries = self.rounded(extents), math.prod(map(ceil_div, extents, self.multiples))
        runs, positions, chunks = self.runs(rounded, rounded), math.prod(rounded), c.inputs / channels
        step, samples = self.output_step(groups, outputs, channels, positions), [axis.samples for axis in runs]
        if self.reads_in_place:
            samples = [min(count, dim.samples) for count, dim in zip(samples, c.dims, strict=True)]
        sizes, block_sizes = (c.groups, c.outputs, *c.positions), (groups, outputs, *extents)
        tasks = math.prod(map(ceil_div, sizes, block_sizes))
        cycles = chunks * self.cycles(groups, outputs, channels, entries, runs) * current_machine().vector_cycles
        if self.reads_in_place:
            cycles += traffic([groups * c.inputs, *samples], c.source.strides, c.source.pointer.dtype.itemsize) / 2
        else:
            # A thread keeps a whole patch for its next task. It packs anew where its share begins, or where it helps.
            share = 1 if chunks > 1 or c.has_border else min(outputs / c.outputs + USUAL_TEAM / tasks, 1)
            cycles += chunks * share * self.patch_cycles(groups, channels, entries, runs)
        cycles += self._store_cycles(groups * outputs, extents) + 80 * outputs / step
        footprint = groups * channels * math.prod(samples) * c.dot.operands.itemsize
        footprint += 16 * entries + self.scratch_bytes(step, entries, runs)
        if not self.writes_in_place:
            footprint += groups * step * positions * c.phases * itemsize * (1 + c.problem.in_place + c.has_border)
        whole_tasks = effective_blocks(sizes, block_sizes)
        cycles *= whole_tasks
        cycles += weight_traffic(self.weight_bytes, math.prod(map(ceil_div, c.positions, extents)))
        return Estimate(cycles, footprint, tasks, whole_tasks)

    def _store_cycles(self, channels: int, extents: Sequence[int]) -> float:
        c = self.c
        counts = [channels, *(extent * dim.up for extent, dim in zip(extents, c.dims, strict=True))]
        itemsize = c.result.pointer.dtype.itemsize
        moving = traffic(counts, c.result.strides, itemsize, c.problem.result.size * itemsize)
        if self.writes_in_place:
            return moving / 2
        weaves = not self.along_channels and c.dims[-1].up > 1
        shuffles = weaves or self.along_channels != is_channels_last(c.result)
        return moving + math.prod(counts) / c.lanes * (2 if shuffles else 0.5)

    @cached_property
    def arithmetic(self) -> float:
        """The cycles without the weights' traffic. All is taken as one block, which ranks schedules well enough."""
        rounding = self.c.tiles(self.multiples) / math.prod(map(ceil_div, self.c.positions, self.multiples))
        cycles = self.estimate(self.sizes).cycles - weight_traffic(self.weight_bytes, 1)
        steps = 1 + (not self.reads_in_place) + (not self.writes_in_place)
        return float(cycles * rounding + self.packing_cycles() + steps * _STEP_CYCLES)

    @cached_property
    def cost(self) -> float:
        return overlapped(self.arithmetic, weight_traffic(self.weight_bytes, 1))

    @property
    def smallest(self) -> list[int]:
        channels = self.c.inputs if self.whole_patches or self.writes_in_place else self.channel_multiple
        return list(map(min, self.sizes, [self.group_multiple, self.output_multiple, channels, *self.multiples]))

    @property
    def block_multiples(self) -> list[int]:
        c = self.c
        channel_multiple = math.lcm(self.channel_multiple, 16 if c.inputs >= 32 and c.taps <= KC else 1)
        multiples = [self.group_multiple, self.output_multiple, channel_multiple, *self.multiples]
        multiples[-1] *= self.entry_multiple if len(c.dims) == 2 else 1
        return multiples

    @cached_property
    def block(self) -> tuple[list[int], Estimate]:
        """The best block, and its estimate."""
        largest = [1 if self.whole_patches else self.c.groups, *self.sizes[1:]]
        return choose_extents(largest, self.block_multiples, self.smallest, self.estimate, self.cache_bytes)
