"""The macrokernel: a task packs the input of one block, calls the schedule's microkernel, and stores the sums."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import EvenSplit, Split, locate, unravel
from faltung.cpu.blocks.border import GradientBorder
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.blocks.pack import Patch, pack
from faltung.cpu.blocks.store import Store
from faltung.cpu.blocks.subdivision import Subdivision
from faltung.cpu.blocks.weights import Weights
from faltung.cpu.jit import Index, Kernel, Pointer, Value, known_if_one, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.offsets import Offsets, Positions, remember

Pair: TypeAlias = tuple[Index, Index]
"""A number for the groups, and one for a group's output channels."""


class Block(NamedTuple):
    """What a microkernel is called on. The sums have the axes (group, output, ...), and the patch (channel, ...)."""

    patch: View
    weights: View
    bias: View | None
    sums: View
    operands: tuple[View, ...]
    firsts: Pair
    """The block's first group and first output channel."""
    groups: Index
    outputs: Index
    channels: Index
    origins: Sequence[Index]
    """The coordinates of the block's first sample in the input, which are negative in the padding."""
    counts: Sequence[Index]
    """The positions along each axis."""
    positions: Offsets
    """For each position, its offsets in the patch and in the sums."""
    beta: Index | None
    """0 for the first input channels and 1 for later ones; None if the sums are the result itself."""
    fresh: Index
    """False if this thread's last block had the same patch."""


class Destination(NamedTuple):
    """Where a microkernel writes its sums. As a job's target, it is the result itself, and there is no store."""

    sums: View
    operands: tuple[View, ...] = ()


class MacrokernelJob(NamedTuple):
    """The arguments that all tasks of a stage share. `sizing.py` fills them in."""

    splits: tuple[Split | EvenSplit, ...]
    """The blocks of the groups, of each axis of positions, and of the outputs. Tasks that share a patch are adjacent.
    """
    last_patch: Pointer
    """The number of the patch that this thread holds, counted from 1."""
    output_step: Index
    """The output channels that are summed between two stores."""
    input_split: Split
    """The blocks of a group's input channels, which one task takes in turn."""
    dims: tuple[tuple[Index, Index, Index], ...]
    """`up`, `down` and `low` of each `correlation.Dim`: its phases, its stride in the input, and its lowest shift."""
    source: Patch | View
    weights: Weights
    bias: View | None
    target: Store | Destination
    border: GradientBorder | None
    positions: Positions
    microkernel: Any
    """A named tuple of arguments whose `__call__(k, block)` emits the call of a microkernel."""
    mxcsr: Pointer | None
    """Scratch for the floating-point control register, if subnormal numbers may count as zero."""
    subdivision: Subdivision | None


class Written(NamedTuple):
    """Tells a later problem which block of a convolution's result each task of a stage writes."""

    result: TensorDesc
    view: View
    """The result, with the axes (channel, batch, *spatial)."""
    splits: tuple[Split | EvenSplit, ...]
    axes: tuple[tuple[Index, Index], ...]
    """For each spatial axis: how many results a position has, and how many the axis has."""

    @staticmethod
    def of(c: Correlation, splits: tuple[Split | EvenSplit, ...]) -> "Written":
        return Written(
            c.problem.result, c.result, splits, tuple((known_if_one(dim.up), dim.size) for dim in c.dims[1:])
        )


@routine
def macrokernel(k: Kernel, task: Value, job: MacrokernelJob) -> None:
    k.is_glue()
    with k.flushing(job.mxcsr) if job.mxcsr else nullcontext():
        for patch, starts, counts in block_of(k, task, job):
            _macrokernel(k, job, patch, starts, counts)


def block_of(k: Kernel, task: Index, job: MacrokernelJob) -> Iterator[tuple[Index, list[Index], list[Index]]]:
    """Yield the number of a task's patch, and its starts and counts along `job.splits`, unless it is an empty part."""
    subdivision = job.subdivision
    if not (subdivision and subdivision.parts):
        yield task // job.splits[-1].blocks, *locate(task, job.splits)
        return
    parts = subdivision.parts[0]
    block, part = unravel(task, (0, parts))
    (group, *starts), (groups, *counts) = locate(block, job.splits)
    starts, counts = subdivision.part(part, group, starts, counts)
    patch = block // job.splits[-1].blocks
    with k.when(counts[subdivision.axis] > 0):
        yield patch if subdivision.axis == len(job.dims) else patch * parts + part, [group, *starts], [groups, *counts]


def _macrokernel(k: Kernel, job: MacrokernelJob, patch: Index, corners: list[Index], extents: list[Index]) -> None:
    (group, *starts, first_output), (groups, *counts, all_outputs) = corners, extents
    is_new = remember(job.last_patch, [patch + 1])
    if job.positions.inside:
        # A block smaller than a tile grows backwards, and computes some of its neighbour's outputs to the same bits.
        for axis, (split, multiple) in enumerate(zip(job.splits[1:-1], job.positions.multiples, strict=True)):
            starts[axis], counts[axis] = minimum(starts[axis], split.size - multiple), maximum(counts[axis], multiple)
    corner, spans = ([n * up for n, (up, _, _) in zip(values, job.dims, strict=True)] for values in (starts, counts))
    with k.when(job.border is None or job.border.has_samples(corner, spans)):
        for output in k.range(first_output, first_output + all_outputs, job.output_step, nonempty=True):
            firsts, channels = (group, output), (groups, minimum(job.output_step, first_output + all_outputs - output))
            sums, repack = job.target.sums, is_new & (output == first_output)
            if isinstance(job.target, Destination):
                operands = tuple(operand.at(*firsts, *corner) for operand in job.target.operands)
                target = Destination(sums.at(*firsts, *corner), operands)
                _sum_block(k, job, target, firsts, channels, starts, counts, repack)
                continue
            if job.border:
                _sum_with_border(k, job, job.border, firsts, channels, corner, spans)
            else:
                _sum_block(k, job, Destination(sums), firsts, channels, starts, counts, repack)
            job.target(k, (*firsts, *corner), (*channels, *spans))


def _sum_block(
    k: Kernel,
    job: MacrokernelJob,
    target: Destination,
    firsts: Pair,
    channels: Pair,
    starts: Sequence[Index],
    counts: Sequence[Index],
    repack: Index,
) -> None:
    """Pack the input of a block and call the microkernel, for one block of input channels after another."""
    positions = job.positions.of_box(k, counts)
    origins = [start * down + low for start, (_, down, low) in zip(starts, job.dims, strict=True)]
    for chunk in k.range(job.input_split.blocks, nonempty=True):
        first_input, inputs = job.input_split.block(chunk)
        fresh, channel = (job.input_split.blocks > 1) | repack, firsts[0] * job.input_split.size + first_input
        if isinstance(job.source, Patch):
            with k.when(fresh):
                downs = [down for _, down, _ in job.dims]
                lengths = job.subdivision and job.subdivision.lengths(job.source, firsts[0], counts, downs)
                pack(k, job.source, channel, channels[0] * inputs, origins, lengths)
            patch = job.source.view
        else:
            patch = job.source.at(channel, *origins)
        weights = View(job.weights.at(*firsts, first_input), job.weights.view.strides)
        beta = minimum(chunk, 1) if isinstance(job.target, Store) else None
        bias = job.bias and job.bias.at(*firsts)
        block = Block(patch, weights, bias, *target, firsts, *channels, inputs, origins, counts, positions, beta, fresh)
        job.microkernel(k, block)


def _sum_with_border(
    k: Kernel,
    job: MacrokernelJob,
    border: GradientBorder,
    firsts: Pair,
    channels: Pair,
    corner: Sequence[Index],
    spans: Sequence[Index],
) -> None:
    sums = job.target.sums
    for slices in border.slices(k, corner, spans):
        foreign = reduce(operator.or_, (each.foreign for each in slices))
        target = Destination(View(sums.pointer + where(foreign, border.spare, 0), sums.strides))
        starts, counts = [each.start for each in slices], [each.positions for each in slices]
        _sum_block(k, job, target, firsts, channels, starts, counts, repack=True)
        with k.when(foreign):
            border.add(k, sums, channels, slices, border.spare)
    border.add_own(k, sums, channels, corner, spans)
