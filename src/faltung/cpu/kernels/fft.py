"""`fft`: overlap-save, for long kernels.

A patch of any rank is convolved as one flat row. The kernel is laid out with the patch's strides, so each output
whose window lies within the patch gets just its own terms, and the others are dropped. One transform thus serves
every rank, and a patch may have any shape.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64, INT64, is_float
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    ceil_div,
    convert,
    current_target,
    dot,
    maximum,
    minimum,
    routine,
    where,
)
from faltung.cpu.kernels import fft_outliers as outliers
from faltung.cpu.kernels.fft_blocks import Blocks, Piece, choose_blocks
from faltung.cpu.kernels.fft_transform import Transform, backward, forward, multiply, plan_transform
from faltung.cpu.runtime.memory import Arena, Region, table
from faltung.cpu.runtime.program import Packing, Program, Stage
from faltung.cpu.steps import border
from faltung.cpu.steps.blocking import Cut, locate, unravel
from faltung.cpu.steps.copy import Route, View, copy, fill, plan_route
from faltung.cpu.steps.epilogue import Epilogue
from faltung.cpu.steps.pack import Patch, Runs, by_channel, pack, plan_patch

# Below this many taps the defining sum costs less than the transforms alone, so no blocks are planned to find that out.
_WORTH_ESTIMATING_TAPS = 24
_MAX_PIECES = 1 << 16
# The outputs of a block that are looked at to judge its accuracy.
_PROBES = 16

# What is noted beside each spectrum of weights, and for each sink of a task.
Fact = IntEnum("Fact", "UNSAFE ENERGY", start=0)
Note = IntEnum("Note", "NOISE SIGNAL HAS_TERMS STORED", start=0)


class Phases(NamedTuple):
    """A `Split`, as tasks see it."""

    sources: Index
    sinks: Index
    origins: Pointer
    pieces: Pointer
    tap_step: Index
    spacing: Index
    covered: tuple[Index, Index]
    """The range of places, counted from the first patch's start, whose samples meet every weight in some output."""


class Weights(NamedTuple):
    """Pairs of a sink and a source are numbered by group, source and sink, the order in which a task reads them."""

    view: View
    """Its axes are the group, the sink's channel, the source's, and the taps."""
    axes: tuple[Phases, ...]
    sources: Index
    sinks: Index
    strides: tuple[Index, ...]
    """Of a block."""
    route: Route
    transform: Transform
    spectra: Pointer
    facts: Pointer
    probed: Pointer
    """For each pair and probe, the place of a weight."""
    block: Pointer
    report: Pointer

    def source(self, number: Index) -> list[Index]:
        """The channel within its group, and the source along each axis."""
        return unravel(number, [self.sources, *(axis.sources for axis in self.axes)])

    def sink(self, number: Index) -> list[Index]:
        return unravel(number, [self.sinks, *(axis.sinks for axis in self.axes)])


class Store(NamedTuple):
    result: View
    residual: View | None
    bias: View | None
    sizes: tuple[Index, ...]
    steps: tuple[Index, ...]
    route: Route
    in_place_route: Route | None
    epilogue: Epilogue | None


class Job(NamedTuple):
    cuts: tuple[Cut, ...]
    """Of the groups, the batch, the sinks, and the outputs along each axis."""
    channels: tuple[Index, Index]
    """A group's, in the input and in the result."""
    wanted: tuple[Index, Index]
    """The range of a convolved block that holds outputs."""
    patch: Patch
    padding_has_terms: Index
    weights: Weights
    spectrum: Pointer
    sums: Pointer
    terms: Pointer
    notes: Pointer
    probes: Pointer
    store: Store


def _lay_out(k: Kernel, weights: Weights, pair: Value) -> outliers.Taps:
    """Copy a pair's piece of the kernel to its places in `weights.block`."""
    group, source, sink = unravel(pair, [0, weights.sources, weights.sinks])
    (output, *sinks), (channel, *sources) = weights.sink(sink), weights.source(source)
    pieces = []
    for axis, source, sink in zip(weights.axes, sources, sinks, strict=True):
        row = axis.pieces + (source * axis.sinks + sink) * len(Piece._fields)
        pieces.append(Piece(row[0], row[1], row[2]))
    first_taps, counts, places = zip(*pieces, strict=True)
    strides = tuple(axis.spacing * stride for axis, stride in zip(weights.axes, weights.strides, strict=True))
    steps = tuple(axis.tap_step * stride for axis, stride in zip(weights.axes, weights.view.strides[3:], strict=True))
    taps = outliers.Taps(dot(places, weights.strides), counts, strides)
    with k.when(math.prod(counts) > 0):
        start = weights.view.at(group, output, channel, *first_taps).pointer
        copy(k, weights.route, counts, View(weights.block + taps.first, strides), View(start, steps))
    return taps


def _pick_weights(k: Kernel, block: Pointer, taps: outliers.Taps, energy: Value, picks: Pointer) -> None:
    """One place for each probe, such that each stands for an equal share of the weights' energy."""
    last = taps.first + dot([count - 1 for count in taps.counts], taps.strides)
    place, passed = k.variable(taps.first), k.variable(k.constant(0, block.dtype))
    for probe in k.range(_PROBES, nonempty=True):
        share = energy * convert(2 * probe + 1, block.dtype) * (0.5 / _PROBES)
        for width in k.lanes(block.dtype), 1:
            for again in k.loop():
                with k.when(place.value + width <= last):
                    weights = block.vector(place.value, width)
                    reached = passed.value + (weights * weights).sum()
                    with k.when(reached < share):
                        place.value, passed.value, again.value = place.value + width, reached, k.index(True)
        picks[probe * 7 % _PROBES] = place.value  # Out of step with the probes' own order.


@routine
def transform_weights(k: Kernel, pair: Value, weights: Weights) -> None:
    """Weights that are not safe to transform get a spectrum of zeros: all their terms are added one by one."""
    block, size, facts = weights.block, weights.transform.size, weights.facts + pair * len(Fact)
    zero = k.constant(0, block.dtype)
    fill(k, block, size, zero)
    taps = _lay_out(k, weights, pair)
    found = outliers.survey(k, block, size, zero + outliers.safe_magnitude(block.dtype), weights.report)
    _pick_weights(k, block, taps, found.energy, weights.probed + pair * _PROBES)
    facts[Fact.UNSAFE], facts[Fact.ENERGY] = convert(found.exceeded, FLOAT64), convert(found.energy, FLOAT64)
    with k.when(found.exceeded > 0):
        fill(k, block, size, zero)
        facts[Fact.ENERGY] = 0
    forward(k, weights.transform, block, weights.spectra + pair * weights.transform.spectrum_size)


def _place_probes(k: Kernel, job: Job, lengths: Sequence[Index]) -> None:
    """Spread them evenly along each axis, in another order on each."""
    for probe in k.range(_PROBES, nonempty=True):
        ranks = [(probe * (6 * axis + 1)) % _PROBES for axis in range(len(lengths))]
        indices = [(2 * rank + 1) * length // (2 * _PROBES) for rank, length in zip(ranks, lengths, strict=True)]
        job.probes[probe] = job.wanted[0] + dot(indices, job.weights.strides)


def _mean_square(k: Kernel, job: Job, block: Pointer, lags: Pointer | None = None) -> Value:
    total = k.variable(k.constant(0, FLOAT64))
    for probe in k.range(_PROBES, nonempty=True):
        sample = convert(block[job.probes[probe] - (lags[probe] if lags else 0)], FLOAT64)
        total.value += sample * sample
    return total.value * (1 / _PROBES)


def _pack_source(k: Kernel, job: Job, corner: Sequence[Index], source: Value) -> outliers.Box:
    """Fill the block with a patch, and return the part of it whose terms the defining sum holds."""
    patch, (group, item, _, *starts), (channel, *sources) = job.patch, corner, job.weights.source(source)
    axes = list(zip(job.weights.axes, sources, starts, patch.runs[1:], patch.sizes[1:], strict=True))
    origins = [axis.origins[source] + start * runs.step for axis, source, start, runs, _ in axes]
    pack(k, patch, group * job.channels[0] + channel, 1, [item, *origins])
    used = job.wanted[1]
    fill(k, patch.view.pointer + used, job.weights.transform.size - used, k.constant(0, patch.fill.dtype))
    everything = job.padding_has_terms != 0
    bounds = [
        (where(everything, 0, -origin), where(everything, runs.length * runs.step, size - origin), runs.step)
        for origin, (*_, runs, size) in zip(origins, axes, strict=True)
    ]
    return outliers.Box(tuple(bounds), job.weights.strides)


def _is_at_edge(job: Job, starts: Sequence[Index], box: outliers.Box) -> Value:
    """Whether the block has samples that miss some weight in every output of the result."""
    found = []
    for axis, start, runs, (low, high, step) in zip(
        job.weights.axes, starts, job.patch.runs[1:], box.bounds, strict=True
    ):
        first, end = (place - start for place in axis.covered)
        found += [(first > 0) & ((first - 1) * step >= low), (end < runs.length) & (end * step < high)]
    at_edge: Value = reduce(Value.__or__, found)
    return at_edge


def _add_source(k: Kernel, job: Job, corner: Sequence[Index], source: Value, sinks: Index, ceiling: Value) -> None:
    """Add what a source gives to each of the task's sinks."""
    weights, transform, block = job.weights, job.weights.transform, job.patch.view.pointer
    first_pair = (corner[0] * weights.sources + source) * weights.sinks + corner[2]
    box = _pack_source(k, job, corner, source)
    verdict = outliers.find_outliers(k, block, transform.size, ceiling, weights.report)
    for sink in k.range(sinks, nonempty=True):
        pair, notes = first_pair + sink, job.notes + sink * len(Note)
        unsafe, terms = (weights.facts + pair * len(Fact))[Fact.UNSAFE] > 0, job.terms + sink * transform.size
        with k.when(unsafe | verdict.has_outliers):
            with k.when(notes[Note.HAS_TERMS] == 0):
                fill(k, terms, transform.size, k.constant(0, FLOAT64))
                notes[Note.HAS_TERMS] = 1
            limit = where(unsafe, -1, verdict.limit)
            outliers.add_terms(k, terms, job.wanted, block, box, limit, weights.block, _lay_out(k, weights, pair))
    with k.when(verdict.has_outliers):
        outliers.remove_outliers(k, block, transform.size, verdict.limit)
        if job.patch.state is not None:
            job.patch.state[0] = 0  # The padding may have been among them.
    forward(k, transform, block, job.spectrum)
    mean_square = convert(verdict.energy, FLOAT64) / convert(transform.size, FLOAT64)
    at_edge = _is_at_edge(job, corner[3:], box)
    for sink in k.range(sinks, nonempty=True):
        pair, notes = first_pair + sink, job.notes + sink * len(Note)
        sums, factor = job.sums + sink * transform.spectrum_size, weights.spectra + pair * transform.spectrum_size
        multiply(k, transform, sums, job.spectrum, factor, add=source > 0)
        with k.when(at_edge):
            energy = (weights.facts + pair * len(Fact))[Fact.ENERGY]
            notes[Note.NOISE] += energy * mean_square
            notes[Note.SIGNAL] += energy * _mean_square(k, job, block, weights.probed + pair * _PROBES)


def _is_accurate(k: Kernel, job: Job, notes: Pointer) -> Value:
    """Whether the rounding error is small beside the sums of the terms' magnitudes.

    The error follows the whole block and the whole kernel, though at an edge their large parts may never meet.
    The sums are no less than the outputs, nor than the root of the terms' squares; the probes estimate both.
    """
    points = convert(job.weights.transform.points, FLOAT64)
    signal = maximum(notes[Note.SIGNAL], _mean_square(k, job, job.weights.block) / (points * points))
    return notes[Note.NOISE] <= signal * outliers.headroom(job.spectrum.dtype)  # type: ignore[no-any-return]


def _store_sink(k: Kernel, job: Job, corner: Sequence[Index], lengths: Sequence[Index], sink: Value) -> None:
    store, block, transform = job.store, job.weights.block, job.weights.transform
    group, item, first_sink, *starts = corner
    output, *phases = job.weights.sink(first_sink + sink)
    channel, lanes = group * job.channels[1] + output, k.lanes(block.dtype)
    scale = (1 / convert(transform.points, block.dtype)).broadcast(lanes)
    bias = convert(store.bias.at(channel).pointer[0], block.dtype) if store.bias else k.constant(0, block.dtype)
    bias, terms = bias.broadcast(lanes), job.terms + sink * transform.size
    for case in k.cases((job.notes + sink * len(Note))[Note.HAS_TERMS] == 0, True):
        for at in k.range(job.wanted[0] & -lanes, job.wanted[1], lanes, nonempty=True):
            value = block.vector(at) * scale + bias
            block[at] = convert(convert(value, FLOAT64) + terms.vector(at, lanes), block.dtype) if case else value

    firsts = [start * step + phase for start, step, phase in zip(starts, store.steps, phases, strict=True)]
    counts = [
        minimum(length, ceil_div(size - first, step))
        for length, size, first, step in zip(lengths, store.sizes, firsts, store.steps, strict=True)
    ]

    def strided(view: View) -> View:
        steps = (step * stride for step, stride in zip(store.steps, view.strides[2:], strict=True))
        return View(view.at(item, channel, *firsts).pointer, tuple(steps))

    sums, residual = View(block + job.wanted[0], job.weights.strides), store.residual and strided(store.residual)
    with k.when(math.prod(counts) > 0):
        if store.in_place_route:
            added = View(job.spectrum, sums.strides)
            copy(k, store.in_place_route, counts, added, sums, residual)
            sums, residual = added, None
        copy(k, store.route, counts, strided(store.result), sums, residual, store.epilogue)


@routine
def convolve_block(k: Kernel, task: Value, job: Job) -> None:
    """If some sink comes out inaccurate, a second turn treats every sample as an outlier."""
    weights, transform = job.weights, job.weights.transform
    corner, (_, _, sinks, *lengths) = locate(task, job.cuts)
    _place_probes(k, job, lengths)
    ceiling = k.variable(k.constant(outliers.safe_magnitude(job.spectrum.dtype), job.spectrum.dtype))
    for again in k.loop():
        for sink in k.range(sinks, nonempty=True):
            notes = job.notes + sink * len(Note)
            notes[Note.NOISE] = notes[Note.SIGNAL] = notes[Note.HAS_TERMS] = 0
            notes[Note.STORED] = where(ceiling.value > 0, 0, notes[Note.STORED])
        for source in k.range(weights.sources, nonempty=True):
            _add_source(k, job, corner, source, sinks, ceiling.value)
        for sink in k.range(sinks, nonempty=True):
            notes = job.notes + sink * len(Note)
            with k.when(notes[Note.STORED] == 0):
                backward(k, transform, job.sums + sink * transform.spectrum_size, weights.block)
                accurate = _is_accurate(k, job, notes) | (ceiling.value == 0)
                again.value |= ~accurate
                with k.when(accurate):
                    _store_sink(k, job, corner, lengths, sink)
                    notes[Note.STORED] = 1
        ceiling.value = k.constant(0, ceiling.value.dtype)


def _times(a: Sequence[int], b: Sequence[int]) -> list[int]:
    return [x * y for x, y in zip(a, b, strict=True)]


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


def _plan_weights(
    problem: ConvProblem, blocks: Blocks, strides: tuple[int, ...], scratch: Arena
) -> tuple[Weights, Packing]:
    dtype, splits, packed = problem.accumulator, blocks.splits, Arena(Region.PACKED)
    outputs, inputs, *taps = problem.w.strides
    channels = (outputs, inputs) if problem.kind is Pass.FORWARD else (inputs, outputs)
    view = View(View.of(1, problem.w).pointer, (outputs * (problem.w.shape[0] // problem.groups), *channels, *taps))
    axes = tuple(
        Phases(
            split.sources,
            split.sinks,
            table([split.origin(source) for source in range(split.sources)]),
            table(split.pieces),
            split.tap_step,
            split.spacing,
            (split.span - 1, split.outputs - (split.sinks > 1)),
        )
        for split in splits
    )
    sides = _times(strides, [axis.spacing for axis in axes]), _times(taps, [axis.tap_step for axis in axes])
    transform, pairs = plan_transform(blocks.size, dtype), problem.groups * blocks.sinks * blocks.sources
    weights = Weights(
        view,
        axes,
        blocks.sources,
        blocks.sinks,
        strides,
        plan_route(problem.w.shape[2:], sides),
        transform,
        packed.take(pairs * transform.spectrum_size, dtype),
        packed.take(pairs * len(Fact), FLOAT64),
        packed.take(pairs * _PROBES, INT64),
        scratch.take(blocks.size, dtype),
        scratch.take(len(outliers.Survey._fields), dtype),
    )
    key = "fft", dtype, blocks.size, strides, tuple(split.pieces for split in splits)
    return weights, Packing(key, [Stage(transform_weights, weights, pairs, blocks.weight_cycles)], packed.bytes)


def _plan_store(problem: ConvProblem, target: Pointer, blocks: Blocks, strides: tuple[int, ...]) -> Store:
    steps = tuple(1 if split.forward else split.axis.stride for split in blocks.splits)
    result = _times(problem.result.strides[2:], steps)
    residuals = [_times(problem.residual.strides[2:], steps)] if problem.residual else []
    return Store(
        View(target, problem.result.strides),
        problem.residual and View.of(3, problem.residual),
        problem.bias and View.of(2, problem.bias),
        problem.result.shape[2:],
        steps,
        plan_route(blocks.extents, [result, strides, *([] if problem.in_place else residuals)]),
        plan_route(blocks.extents, [strides, strides, *residuals]) if problem.in_place else None,
        Epilogue.of(problem),
    )


def _plan(problem: ConvProblem, target: Pointer) -> Program:
    blocks, dtype, scratch = choose_blocks(problem), problem.accumulator, Arena(Region.SCRATCH)
    patch = _plan_patch(problem, blocks, scratch)
    strides, held = patch.view.strides[2:], blocks.sinks_per_task
    weights, packing = _plan_weights(problem, blocks, strides, scratch)
    sizes = problem.groups, problem.x.shape[0], blocks.sinks, *(split.outputs for split in blocks.splits)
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
        scratch.take(_PROBES, INT64),
        _plan_store(problem, target, blocks, strides),
    )
    stage = Stage(convolve_block, job, math.prod(cut.blocks for cut in cuts), blocks.estimate.cycles)
    return Program([stage], scratch, packing=packing)


class FFT:
    name = "fft"
    exact = False

    def declines(self, problem: ConvProblem) -> str | None:
        if problem.kind is Pass.GRAD_WEIGHT:
            return "it does not compute weight gradients"
        if not is_float(problem.accumulator):
            return "it takes only floats"
        if border.needs_folding(problem) and border.padded_size(problem) > 4 * problem.x.size + (1 << 20):
            return "the padding is far larger than the input"
        # Such a window is nearly all gaps, which a transform would have to work through.
        if math.prod(axis.stride * axis.dilation for axis in problem.axes) > _MAX_PIECES:
            return f"the strides and dilations multiply to more than {_MAX_PIECES}"
        return None

    def cost(self, problem: ConvProblem) -> float:
        if math.prod(axis.taps for axis in problem.axes) < _WORTH_ESTIMATING_TAPS:
            return 4 * problem.flops + 100 * (problem.x.size + problem.y.size)
        blocks = choose_blocks(border.unfolded(problem)[0] if border.needs_folding(problem) else problem)
        return blocks.estimate.cycles + (0 if problem.prepared else blocks.weight_cycles)

    def plan(self, problem: ConvProblem) -> Program:
        if border.needs_folding(problem):
            return border.with_folding(_plan(*border.unfolded(problem)), problem)
        return _plan(problem, View.of(4, problem.result).pointer)
