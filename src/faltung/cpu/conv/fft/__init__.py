"""`fft`: overlap-save, for long kernels.

A patch of any rank is convolved as one flat row. The kernel is laid out with the patch's strides, so each output
whose window lies within the patch gets just its own terms, and the others are dropped. One transform thus serves
every rank, and a patch may have any shape.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from faltung.core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType, is_float
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocking import Split, count_blocks, scaled
from faltung.cpu.blocks.pack import Patch, Runs, by_channel, plan_patch
from faltung.cpu.conv.fft.blocks import FftBlocks, choose_blocks, is_in_proportion
from faltung.cpu.conv.fft.guard import STRETCH, TAP_CYCLES, TURN_CYCLES
from faltung.cpu.conv.fft.job import Attempt, FftJob, Note, SinkStore
from faltung.cpu.conv.fft.task import convolve_block
from faltung.cpu.conv.fft.transform import plan_transform
from faltung.cpu.conv.fft.weights import PROBES, SPARE, plan_weights, times
from faltung.cpu.jit import Pointer, ceil_div, clamp, dot
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region, table

# Below this many taps direct summation costs less than the transforms alone, so no blocks are planned to find that out.
_WORTH_ESTIMATING_TAPS = 24
# The estimate is about this much more hopeful than that of `direct`, by the clock.
_PREMIUM = 1.35
_MAX_PIECES = 1 << 16
# Spectra are added in one chain, whose rounding errors may all lean one way. These many keep the promised accuracy.
_MAX_ADDENDS = {FLOAT32: 512, FLOAT64: 16384}
# What `ndimage` promises for each element, less the share of the roundings before and after the transforms.
_TOLERANCES = {FLOAT32: 0.99e-4, FLOAT64: 0.99e-9}
# A task that adds this many terms one by one takes up to a quarter of a second, for which Ctrl-C waits.
_TERMS_PER_TASK = 1 << 30
# More blocks than this take further rounds of stages, which bounds the marks of what is left to do.
_MOST_MARKS = 4 << 20


def _plan_patch(arrays: Arrays, blocks: FftBlocks, dtype: DType, scratch: Arena) -> Patch:
    problem, runs = arrays.problem, [Runs(1, 1, 1, 1)]
    for partition, extent in zip(blocks.partitions, blocks.extents, strict=True):
        runs.append(Runs(1, 1, extent + partition.span - 1, partition.axis.stride if partition.forward else 1))
    patch = plan_patch(
        Arena(Region.SCRATCH),
        by_channel(arrays.first),
        (problem.first.shape[0], *problem.first.shape[2:]),
        1,
        runs,
        dtype,
        channels_last=False,
        whole=(),
        padded=True,
        mode=problem.padding_mode,
        fill_value=problem.fill,
        prologue=Epilogue.of(problem.prologue.chain, problem.precision.accumulator),
        operands=list(map(by_channel, arrays.prologue_operands)),
    )
    # The patch is the start of a block, which is also used for a spectrum.
    block = scratch.take(max(plan_transform(blocks.size, dtype).spectrum_size, patch.size) + SPARE, dtype)
    return patch._replace(view=View(block, patch.view.strides))


def _plan_store(arrays: Arrays, blocks: FftBlocks, strides: tuple[int, ...]) -> SinkStore:
    problem, steps = (
        arrays.problem,
        tuple(1 if partition.forward else partition.axis.stride for partition in blocks.partitions),
    )
    result, *operands = (times(view.strides[2:], steps) for view in (arrays.result, *arrays.operands))
    return SinkStore(
        arrays.result,
        arrays.operands,
        arrays.bias,
        problem.result.shape[2:],
        steps,
        plan_route(blocks.extents, [result, strides, *([strides, *operands[1:]] if problem.in_place else operands)]),
        plan_route(blocks.extents, [strides, result], follow=1) if problem.in_place else None,
        Epilogue.of(problem.epilogue.chain, problem.precision.accumulator),
    )


def _job(
    arrays: Arrays, blocks: FftBlocks, dtype: DType, splits: tuple[Split, ...], attempt: Attempt, builder: Builder
) -> FftJob:
    """Plan the job for transforms in `dtype`. The stages that transform the weights go to `builder`."""
    problem, scratch, held = arrays.problem, Arena(Region.SCRATCH), blocks.sinks_per_task
    patch = _plan_patch(arrays, blocks, dtype, scratch)
    strides = patch.view.strides[2:]
    weights, packing = plan_weights(arrays, blocks, dtype, strides, scratch)
    arrays.pack(builder, packing)
    spectrum = scratch.take(weights.transform.spectrum_size, dtype)
    is_double = problem.result.dtype.itemsize > 4
    return FftJob(
        splits=splits,
        attempt=attempt,
        channels=(problem.first.shape[1] // problem.groups, problem.result.shape[1] // problem.groups),
        wanted=(dot([partition.span - 1 for partition in blocks.partitions], strides), patch.view.strides[1]),
        patch=patch,
        padding_has_terms=int(problem.padding_mode != "zeros" or problem.fill != 0),
        weights=weights,
        spectrum=spectrum,
        sums=spectrum if blocks.sources == held == 1 else scratch.take(held * weights.transform.spectrum_size, dtype),
        terms=scratch.take(held * blocks.size + SPARE, FLOAT64),
        notes=scratch.take(held * len(Note), FLOAT64),
        probes=scratch.take(PROBES, INT64),
        marks=scratch.take(blocks.size + 2 * SPARE, UINT8),
        tolerance=table([_TOLERANCES[FLOAT64 if is_double else FLOAT32] * problem.precision.is_componentwise], FLOAT64),
        store=_plan_store(arrays, blocks, strides),
    )


def _slices(problem: ConvProblem, blocks: FftBlocks) -> tuple[Split, ...]:
    """Split a block's outputs into slices short enough for a task to add all its terms one by one."""
    lengths = [extent + partition.span - 1 for extent, partition in zip(blocks.extents, blocks.partitions, strict=True)]
    terms = ceil_div(problem.w.size, problem.groups * blocks.sinks) * blocks.sinks_per_task
    splits, room = list[Split](), max(_TERMS_PER_TASK // terms, STRETCH)
    for axis, extent in enumerate(blocks.extents):
        is_split = all(split.extent == 1 for split in splits)
        splits.append(
            Split.of(extent, min(max(room // math.prod(lengths[axis + 1 :]), 1), extent) if is_split else extent)
        )
    return tuple(splits)


class FFT:
    name = "fft"
    exact = False

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        if problem.kind is Pass.GRAD_WEIGHT:
            return "it does not compute weight gradients"
        if not is_float(problem.precision.accumulator):
            return "it takes only floats"
        if problem.kind is Pass.GRAD_INPUT and problem.padding_mode != "zeros":
            return "it takes input gradients only with zero padding"
        # Such a window is nearly all gaps, which a transform would have to work through.
        if math.prod(axis.stride * axis.dilation for axis in problem.axes) > _MAX_PIECES:
            return f"the strides and dilations multiply to more than {_MAX_PIECES}"
        phases = math.prod(min(axis.stride, axis.taps) for axis in problem.axes) if problem.kind is Pass.FORWARD else 1
        if problem.first.shape[1] // problem.groups * phases > (most := _MAX_ADDENDS[problem.precision.accumulator]):
            return f"a group's channels, times the stride's phases, are more than {most}"
        return None

    def cost(self, problem: ConvProblem) -> float:
        if math.prod(axis.taps for axis in problem.axes) < _WORTH_ESTIMATING_TAPS:
            return 4 * problem.flops + 100 * (problem.x.size + problem.y.size)
        blocks = choose_blocks(problem, current_machine())
        if not is_in_proportion(problem, blocks):
            return math.inf
        return _PREMIUM * (blocks.estimate.cycles + (0 if problem.prepared else blocks.weight_cycles))

    def lower(self, problem: ConvProblem, pointers: Sequence[Pointer | None], builder: Builder) -> None:
        """One stage does nearly all. Later ones take what it leaves: in float64, and then in short tasks."""
        arrays, blocks = Arrays.of(problem, pointers), choose_blocks(problem.representative, current_machine())
        results = [
            replace(partition, axis=axis).results
            for partition, axis in zip(blocks.partitions, problem.axes, strict=True)
        ]
        sizes = problem.groups, problem.x.shape[0], blocks.sinks, *results
        splits = tuple(map(Split.of, sizes, (1, 1, blocks.sinks_per_task, *blocks.extents)))
        cycles = scaled(blocks.estimate.cycles, problem.result.shape, problem.representative.result.shape)
        whole, slices = tuple(map(Split.of, blocks.extents, blocks.extents)), _slices(problem, blocks)

        count = count_blocks(splits)
        rounds = int(clamp(ceil_div(count * blocks.sinks_per_task, _MOST_MARKS), 1, count))
        left = Arena(Region.SHARED).take(ceil_div(count, rounds) * blocks.sinks_per_task, UINT8)
        most = _TERMS_PER_TASK // blocks.sinks_per_task
        attempt, jobs = Attempt(0, left, 0, 0, whole, most, most * TAP_CYCLES // STRETCH), []
        if problem.precision.is_componentwise and problem.precision.accumulator == FLOAT32:
            narrow = attempt._replace(most_cycles=2 * TURN_CYCLES * blocks.size * blocks.sources)
            jobs.append(_job(arrays, blocks, FLOAT32, splits, narrow, builder))
        widest = FLOAT64 if problem.precision.is_componentwise else problem.precision.accumulator
        jobs.append(_job(arrays, blocks, widest, splits, attempt, builder))
        if slices != whole:
            jobs.append(jobs[-1]._replace(attempt=attempt._replace(slices=slices)))
        for first, end in itertools.pairwise(count * number // rounds for number in range(rounds + 1)):
            for number, job in enumerate(jobs, 1):
                turn = job.attempt._replace(first=first, is_first=int(number == 1), is_last=int(number == len(jobs)))
                tasks = (end - first) * count_blocks(turn.slices)
                builder.add(Stage(convolve_block, job._replace(attempt=turn), tasks, cycles // rounds))
