"""The work on one block: pack, set outliers aside, transform, multiply, transform back, judge, store."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64
from faltung.cpu.blocks.blocking import Cut, locate
from faltung.cpu.blocks.pack import Patch, pack
from faltung.cpu.conv.fft import outliers
from faltung.cpu.conv.fft.transform import backward, forward, multiply
from faltung.cpu.conv.fft.weights import PROBES, Fact, Weights, lay_out
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, dot, maximum, minimum, routine, where
from faltung.cpu.micro.copy import Route, View, copy, fill
from faltung.cpu.micro.epilogue import Epilogue

# What is noted for each sink of a task.
Note = IntEnum("Note", "NOISE SIGNAL HAS_TERMS STORED", start=0)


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


def _place_probes(k: Kernel, job: Job, lengths: Sequence[Index]) -> None:
    """Spread them evenly along each axis, in another order on each."""
    for probe in k.range(PROBES, nonempty=True):
        ranks = [(probe * (6 * axis + 1)) % PROBES for axis in range(len(lengths))]
        indices = [(2 * rank + 1) * length // (2 * PROBES) for rank, length in zip(ranks, lengths, strict=True)]
        job.probes[probe] = job.wanted[0] + dot(indices, job.weights.strides)


def _mean_square(k: Kernel, job: Job, block: Pointer, lags: Pointer | None = None) -> Value:
    total = k.variable(k.constant(0, FLOAT64))
    for probe in k.range(PROBES, nonempty=True):
        sample = convert(block[job.probes[probe] - (lags[probe] if lags else 0)], FLOAT64)
        total.value += sample * sample
    return total.value * (1 / PROBES)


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
            outliers.add_terms(k, terms, job.wanted, block, box, limit, weights.block, lay_out(k, weights, pair))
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
            notes[Note.SIGNAL] += energy * _mean_square(k, job, block, weights.probed + pair * PROBES)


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
