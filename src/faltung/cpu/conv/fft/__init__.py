"""`fft`: overlap-save, for long kernels.

A patch of any rank is convolved as one flat row. The kernel is laid out with the patch's strides, so each output
whose window lies within the patch gets just its own terms, and the others are dropped. One transform thus serves
every rank, and a patch may have any shape.
"""

import math

from faltung.core.dtypes import FLOAT32, FLOAT64, INT64, is_float
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.blocking import Cut
from faltung.cpu.blocks.pack import Patch, Runs, by_channel, plan_patch
from faltung.cpu.conv.fft.blocks import Blocks, choose_blocks
from faltung.cpu.conv.fft.task import Job, Note, Store, convolve_block
from faltung.cpu.conv.fft.weights import PROBES, plan_weights, times
from faltung.cpu.jit import current_target, dot
from faltung.cpu.micro.copy import View, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.runtime.builder import Builder, Stage

# Below this many taps the defining sum costs less than the transforms alone, so no blocks are planned to find that out.
_WORTH_ESTIMATING_TAPS = 24
# The estimate is about this much more hopeful than that of `direct`, by the clock.
_PREMIUM = 1.35
_MAX_PIECES = 1 << 16
# Spectra are added in one chain, whose rounding errors may all lean one way. These many keep the promised accuracy.
_MAX_ADDENDS = {FLOAT32: 512, FLOAT64: 16384}


def _plan_patch(problem: ConvProblem, blocks: Blocks, scratch: Arena) -> Patch:
    runs = [Runs(1, 1, 1, 1)]
    for split, extent in zip(blocks.splits, blocks.extents, strict=True):
        runs.append(Runs(1, 1, extent + split.span - 1, split.axis.stride if split.forward else 1))
    patch = plan_patch(
        Arena(Region.SCRATCH),
        by_channel(View.of(0, problem.first)),
        (problem.first.shape[0], *problem.first.shape[2:]),
        1,
        runs,
        problem.accumulator,
        channels_last=False,
        whole=(),
        padded=True,
        mode=problem.padding_mode,
        fill_value=problem.fill,
    )
    # The patch is the start of a block. Filling either runs over by less than a vector.
    block = scratch.take(
        max(blocks.size, patch.size) + current_target().lanes(problem.accumulator), problem.accumulator
    )
    return patch._replace(view=View(block, patch.view.strides))


def _plan_store(problem: ConvProblem, blocks: Blocks, strides: tuple[int, ...]) -> Store:
    steps = tuple(1 if split.forward else split.axis.stride for split in blocks.splits)
    result = times(problem.result.strides[2:], steps)
    residuals = [times(problem.residual.strides[2:], steps)] if problem.residual else []
    return Store(
        View.of(4, problem.result),
        problem.residual and View.of(3, problem.residual),
        problem.bias and View.of(2, problem.bias),
        problem.result.shape[2:],
        steps,
        plan_route(blocks.extents, [result, strides, *([] if problem.in_place else residuals)]),
        plan_route(blocks.extents, [strides, strides, *residuals]) if problem.in_place else None,
        Epilogue.of(problem),
    )


class FFT:
    name = "fft"
    exact = False

    def declines(self, problem: ConvProblem) -> str | None:
        if problem.kind is Pass.GRAD_WEIGHT:
            return "it does not compute weight gradients"
        if not is_float(problem.accumulator):
            return "it takes only floats"
        if problem.kind is Pass.GRAD_INPUT and problem.padding_mode != "zeros":
            return "it takes input gradients only with zero padding"
        # Such a window is nearly all gaps, which a transform would have to work through.
        if math.prod(axis.stride * axis.dilation for axis in problem.axes) > _MAX_PIECES:
            return f"the strides and dilations multiply to more than {_MAX_PIECES}"
        phases = math.prod(min(axis.stride, axis.taps) for axis in problem.axes) if problem.kind is Pass.FORWARD else 1
        if problem.first.shape[1] // problem.groups * phases > (most := _MAX_ADDENDS[problem.accumulator]):
            return f"a group's channels, times the stride's phases, are more than {most}"
        return None

    def cost(self, problem: ConvProblem) -> float:
        if math.prod(axis.taps for axis in problem.axes) < _WORTH_ESTIMATING_TAPS:
            return 4 * problem.flops + 100 * (problem.x.size + problem.y.size)
        blocks = choose_blocks(problem)
        return _PREMIUM * (blocks.estimate.cycles + (0 if problem.prepared else blocks.weight_cycles))

    def plan(self, problem: ConvProblem) -> Program:
        blocks, dtype, scratch = choose_blocks(problem), problem.accumulator, Arena(Region.SCRATCH)
        patch = _plan_patch(problem, blocks, scratch)
        strides, held = patch.view.strides[2:], blocks.sinks_per_task
        weights, packing = plan_weights(problem, blocks, strides, scratch)
        sizes = problem.groups, problem.x.shape[0], blocks.sinks, *(split.results for split in blocks.splits)
        cuts = tuple(map(Cut.of, sizes, (1, 1, held, *blocks.extents)))
        spectrum = scratch.take(weights.transform.spectrum_size, dtype)
        job = Job(
            cuts,
            (problem.first.shape[1] // problem.groups, problem.result.shape[1] // problem.groups),
            (dot([split.span - 1 for split in blocks.splits], strides), patch.view.strides[1]),
            patch,
            int(problem.padding_mode != "zeros" or problem.fill != 0),
            weights,
            spectrum,
            spectrum if blocks.sources == held == 1 else scratch.take(held * weights.transform.spectrum_size, dtype),
            scratch.take(held * blocks.size, FLOAT64),
            scratch.take(held * len(Note), FLOAT64),
            scratch.take(PROBES, INT64),
            _plan_store(problem, blocks, strides),
        )
        stage = Stage(convolve_block, job, math.prod(cut.blocks for cut in cuts), blocks.estimate.cycles)
        return Program([stage], scratch, packing=packing)
