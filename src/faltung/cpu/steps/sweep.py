"""The loop nest that computes outputs a block at a time: pack, tile, store. An algorithm supplies the tile step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.cpu.jit import Index, Kernel, Value, maximum, minimum, routine
from faltung.cpu.steps.blocking import Cut, locate
from faltung.cpu.steps.copy import View
from faltung.cpu.steps.offsets import Offsets, Positions
from faltung.cpu.steps.pack import Patch, pack
from faltung.cpu.steps.store import Store
from faltung.cpu.steps.weights import Weights


class Block(NamedTuple):
    """What a tile step works on. Its sums have the axes (group, output, ...), and its patch (channel, ...)."""

    patch: View
    weights: View
    bias: View | None
    sums: View
    residual: View | None
    channel_starts: tuple[Index, Index]
    """The first group and output."""
    groups: Index
    outputs: Index
    channels: Index
    counts: Sequence[Index]
    positions: Offsets
    """Into the patch and into the sums."""
    add: Index
    """As in a `Product`; None if the sums are the result itself."""
    fresh: Value
    """False if the last block had the same patch."""


class Target(NamedTuple):
    """In place of a store: the sums are the result itself."""

    sums: View
    residual: View | None


class Job(NamedTuple):
    cuts: tuple[Cut, ...]
    """Of the groups, a group's outputs, and each axis of positions."""
    output_step: Index
    chunks: Cut
    """Of a group's inputs."""
    walks: tuple[tuple[Index, Index, Index], ...]
    """Up, down and the lowest shift, for each axis."""
    source: Patch | View
    weights: Weights
    bias: View | None
    target: Store | Target
    positions: Positions
    tile: Any
    """A tree that can be called with the kernel and a `Block`."""


@routine
def sweep(k: Kernel, task: Value, job: Job) -> None:
    (group, first_output, *starts), (groups, all_outputs, *counts) = locate(task, job.cuts)
    if job.positions.inside:
        # A block smaller than a tile grows backwards, and computes some of its neighbour's outputs to the same bits.
        for axis, (cut, grain) in enumerate(zip(job.cuts[2:], job.positions.grains, strict=True)):
            starts[axis], counts[axis] = minimum(starts[axis], cut.size - grain), maximum(counts[axis], grain)
    positions = job.positions.of_box(k, counts)
    origins = [start * down + low for start, (_, down, low) in zip(starts, job.walks, strict=True)]
    corner, spans = ([n * up for n, (up, _, _) in zip(values, job.walks, strict=True)] for values in (starts, counts))

    for output in k.range(first_output, first_output + all_outputs, job.output_step, nonempty=True):
        outputs = minimum(job.output_step, first_output + all_outputs - output)
        sums, residual = job.target.sums, None
        if isinstance(job.target, Target):
            sums = sums.at(group, output, *corner)
            residual = job.target.residual and job.target.residual.at(group, output, *corner)
        for chunk in k.range(job.chunks.blocks, nonempty=True):
            channel, channels = job.chunks.block(chunk)
            fresh = (output == first_output) | (job.chunks.blocks > 1)
            if isinstance(job.source, Patch):
                with k.when(fresh):
                    pack(k, job.source, group * job.chunks.size + channel, groups * channels, origins)
                patch = job.source.view
            else:
                patch = job.source.at(group * job.chunks.size + channel, *origins)
            weights = View(job.weights.at(group, output, channel), job.weights.view.strides)
            arrays = patch, weights, job.bias and job.bias.at(group, output), sums, residual
            add = minimum(chunk, 1) if isinstance(job.target, Store) else None
            job.tile(k, Block(*arrays, (group, output), groups, outputs, channels, counts, positions, add, fresh))
        if isinstance(job.target, Store):
            job.target(k, (group, output, *corner), (groups, outputs, *spans))
