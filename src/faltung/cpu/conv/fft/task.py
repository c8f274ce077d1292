"""The work on one block: pack, set outliers aside, transform, multiply, transform back, judge, store."""

import math
import operator
from collections.abc import Sequence
from functools import reduce

from faltung.core.dtypes import FLOAT64, UINT8
from faltung.cpu.blocks.blocking import count_blocks, locate
from faltung.cpu.conv.fft import guard, outliers
from faltung.cpu.conv.fft.job import FftJob, Note, pack_source
from faltung.cpu.conv.fft.transform import backward, forward, multiply
from faltung.cpu.conv.fft.weights import PROBES, Fact, lay_out
from faltung.cpu.conv.whole_numbers import are_whole
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, convert, dot, maximum, minimum, routine, where
from faltung.cpu.micro.copy import View, copy, fill


def _place_probes(k: Kernel, job: FftJob, lengths: Sequence[Index]) -> None:
    """Spread the probes evenly along each axis, in another order on each."""
    for probe in k.range(PROBES, nonempty=True):
        ranks = [(probe * (6 * axis + 1)) % PROBES for axis in range(len(lengths))]
        indices = [(2 * rank + 1) * length // (2 * PROBES) for rank, length in zip(ranks, lengths, strict=True)]
        job.probes[probe] = job.wanted[0] + dot(indices, job.weights.strides)


def _mean_square(k: Kernel, job: FftJob, block: Pointer, lags: Pointer | None = None) -> Value:
    total = k.variable(k.constant(0, FLOAT64))
    for probe in k.range(PROBES, nonempty=True):
        sample = convert(block[job.probes[probe] - (lags[probe] if lags else 0)], FLOAT64)
        total.value += sample * sample
    return total.value * (1 / PROBES)


def _is_at_edge(job: FftJob, starts: Sequence[Index], box: outliers.SampleBox) -> Index:
    """Whether the block has samples that miss some weight in every output of the result."""
    found: list[Index] = []
    for axis, start, (low, high) in zip(job.weights.axes, starts, box.bounds, strict=True):
        first, end = (place - start for place in axis.covered)
        found += [first > low, end < high]
    return reduce(operator.or_, found)


def _most_zeros(k: Kernel, job: FftJob, lengths: Sequence[Index], box: outliers.SampleBox, nonzero: Value) -> Value:
    """Bound the zeros in any output's window: the padding that the outermost meet, and every zero within the box."""
    spans, met = [axis.covered[0] + 1 for axis in job.weights.axes], []
    for span, length, (low, high) in zip(spans, lengths, box.bounds, strict=True):
        met.append(maximum(minimum(*(minimum(high, at + span) - maximum(low, at) for at in (0, length - 1))), 0))
    places = k.index(math.prod(spans) - math.prod(met) + math.prod(high - low for low, high in box.bounds))
    return convert(places, FLOAT64) - convert(nonzero, FLOAT64)


def _add_terms(
    k: Kernel,
    job: FftJob,
    pair: Index,
    sink: Value,
    wanted: tuple[Index, Index],
    box: outliers.SampleBox,
    found: outliers.Outliers,
) -> None:
    """Add the terms of outliers, or all terms of weights that are not safe to transform, if the task has time."""
    weights, notes, facts = job.weights, job.notes_of(sink), job.weights.facts_of(pair)
    unsafe, size = facts[Fact.UNSAFE] > 0, job.weights.transform.size
    with k.when((unsafe | (found.number > 0)) & (notes[Note.OPEN] > 0)):
        notes[Note.TERMS] += convert(where(unsafe, size, found.number), FLOAT64) * facts[Fact.TAPS]
        with k.when(_has_time(job, notes)):
            with k.when(notes[Note.HAS_TERMS] == 0):
                fill(k, job.terms_of(sink), size, k.constant(0, FLOAT64))
                notes[Note.HAS_TERMS] = 1
            limit, taps = where(unsafe, -1, found.limit), lay_out(k, weights, pair)
            outliers.add_terms(k, job.terms_of(sink), wanted, job.patch.view.pointer, box, limit, weights.block, taps)


def _has_time(job: FftJob, notes: Pointer) -> Index:
    return (job.attempt.is_last != 0) | (notes[Note.TERMS] <= convert(job.attempt.most_terms, FLOAT64))


def _note_whole_numbers(
    k: Kernel, job: FftJob, corner: Sequence[Index], source: Value, sinks: Index, found: outliers.Outliers
) -> None:
    """Bring each sink's `Note.WHOLE` up to date. The samples are looked at only if some sink has whole weights."""
    weights, block, matters = job.weights, job.patch.view.pointer, k.variable(False)
    for sink in k.range(sinks, nonempty=True):
        notes, facts = job.notes_of(sink), weights.facts_of(job.pair(corner, source, sink))
        notes[Note.WHOLE] *= facts[Fact.WHOLE]
        notes[Note.WEIGHT_PEAK] = maximum(notes[Note.WEIGHT_PEAK], facts[Fact.PEAK])
        matters.value |= notes[Note.WHOLE] > 0
    with k.when(matters.value):
        is_whole = convert(are_whole(k, block, weights.transform.size), FLOAT64)
        peak = outliers.finite_peak(k, block, weights.transform.size, found.kept, weights.report)
        for sink in k.range(sinks, nonempty=True):
            notes = job.notes_of(sink)
            notes[Note.WHOLE] *= is_whole
            notes[Note.WHOLE_PEAK] = maximum(notes[Note.WHOLE_PEAK], peak)


def _add_source(
    k: Kernel,
    job: FftJob,
    corner: Sequence[Index],
    lengths: Sequence[Index],
    source: Value,
    sinks: Index,
    ceiling: Value,
) -> None:
    """Add what a source gives to each of the task's sinks."""
    weights, transform, block = job.weights, job.weights.transform, job.patch.view.pointer
    box = pack_source(k, job, corner, source)
    found = outliers.find_outliers(k, block, transform.size, ceiling, weights.report)
    wanted = job.wanted[0], job.wanted[0] + dot([length - 1 for length in lengths], weights.strides) + 1
    for sink in k.range(sinks, nonempty=True):
        _add_terms(k, job, job.pair(corner, source, sink), sink, wanted, box, found)
    _note_whole_numbers(k, job, corner, source, sinks, found)
    with k.when(found.number > 0):
        outliers.remove_outliers(k, block, transform.size, found.limit)
        job.forget_padding()  # It may have been among them.
    # The first source starts the sums. Of the others, many lie wholly in the padding of a very long kernel.
    counts = (found.kept.nonzero > 0) | (source == 0)
    with k.when(counts):
        forward(k, transform, block, job.spectrum)
    mean_square = convert(found.kept.energy, FLOAT64) / convert(transform.size, FLOAT64)
    zeros = _most_zeros(k, job, lengths, box, found.kept.nonzero)
    at_edge = _is_at_edge(job, corner[3:], box)
    for sink in k.range(sinks, nonempty=True):
        pair, notes = job.pair(corner, source, sink), job.notes_of(sink)
        facts, factor = weights.facts_of(pair), weights.spectra + pair * transform.spectrum_size
        with k.when(counts):
            multiply(k, transform, job.sums_of(sink), job.spectrum, factor, add=source > 0)
        notes[Note.PEAK] = maximum(notes[Note.PEAK], convert(found.kept.peak, FLOAT64))
        notes[Note.GAIN] += facts[Fact.GAIN]
        notes[Note.TAPS] += facts[Fact.TAPS]
        notes[Note.MAY_BE_BLANK] = where(zeros < facts[Fact.NONZERO], 0, notes[Note.MAY_BE_BLANK])
        with k.when(at_edge):
            notes[Note.NOISE] += facts[Fact.ENERGY] * mean_square
            notes[Note.SIGNAL] += facts[Fact.ENERGY] * _mean_square(k, job, block, weights.probed + pair * PROBES)


def _is_accurate(k: Kernel, job: FftJob, notes: Pointer) -> Value:
    """Whether the rounding error is small beside the sums of the terms' magnitudes.

    The error follows the whole block and the whole kernel, though at an edge their large parts may never meet.
    The sums are no less than the outputs, nor than the root of the terms' squares; the probes estimate both.
    """
    points = convert(job.weights.transform.points, FLOAT64)
    signal = maximum(notes[Note.SIGNAL], _mean_square(k, job, job.weights.block) / (points * points))
    return notes[Note.NOISE] <= signal * outliers.headroom(job.spectrum.dtype)


def _store_sink(k: Kernel, job: FftJob, corner: Sequence[Index], lengths: Sequence[Index], sink: Value) -> None:
    store, block, transform = job.store, job.weights.block, job.weights.transform
    group, item, first_sink, *starts = corner
    output, *phases = job.weights.sink(first_sink + sink)
    channel, lanes = group * job.channels[1] + output, k.lanes(block.dtype)
    scale = (1 / convert(transform.points, block.dtype)).broadcast(lanes)
    bias = convert(store.bias.at(channel).pointer[0], block.dtype) if store.bias else k.constant(0, block.dtype)
    bias, terms = bias.broadcast(lanes), job.terms_of(sink)
    for case in k.cases(job.notes_of(sink)[Note.HAS_TERMS] == 0, True):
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

    sums, operands = View(block + job.wanted[0], job.weights.strides), list(map(strided, store.operands))
    with k.when(math.prod(maximum(count, 0) for count in counts) > 0):
        if store.holding_route:
            held = View(job.spectrum, sums.strides)
            copy(k, store.holding_route, counts, held, operands[0])
            operands[0] = held
        copy(k, store.route, counts, strided(store.result), sums, *operands, epilogue=store.epilogue)


def _convolve(
    k: Kernel, job: FftJob, corner: Sequence[Index], lengths: Sequence[Index], sinks: Index, left: Pointer
) -> None:
    """Compute and store a block's sinks. If one is inaccurate, a second turn treats every sample as an outlier."""
    weights, transform = job.weights, job.weights.transform
    _place_probes(k, job, lengths)
    ceiling = k.variable(k.constant(outliers.safe_magnitude(job.spectrum.dtype), job.spectrum.dtype))
    for again in k.loop():
        for sink in k.range(sinks, nonempty=True):
            for note in list(Note)[: Note.OPEN]:
                job.notes_of(sink)[note] = note in (Note.MAY_BE_BLANK, Note.WHOLE)
        for source in k.range(weights.sources, nonempty=True):
            _add_source(k, job, corner, lengths, source, sinks, ceiling.value)
        for sink in k.range(sinks, nonempty=True):
            notes = job.notes_of(sink)
            notes[Note.OPEN] = where(_has_time(job, notes), notes[Note.OPEN], 0)
            with k.when(notes[Note.OPEN] > 0):
                backward(k, transform, job.sums_of(sink), weights.block)
                accurate = _is_accurate(k, job, notes) | (ceiling.value == 0) | (job.tolerance[0] > 0)
                again.value |= ~accurate
                with k.when(accurate):
                    notes[Note.OPEN] = 0
                    with k.when(guard.settle(k, job, corner, lengths, sink)):
                        _store_sink(k, job, corner, lengths, sink)
                        # The last stage's slices of a block all read this.
                        with k.when(job.attempt.is_last == 0):
                            left[sink] = 0
        ceiling.value = k.constant(0, ceiling.value.dtype)


@routine
def convolve_block(k: Kernel, task: Value, job: FftJob) -> None:
    attempt, slices = job.attempt, count_blocks(job.attempt.slices)
    (group, item, first_sink, *starts), (_, _, sinks, *lengths) = locate(attempt.first + task // slices, job.splits)
    left, is_due = attempt.left + task // slices * job.splits[2].extent, k.variable(False)
    for sink in k.range(sinks, nonempty=True):
        with k.when(attempt.is_first != 0):
            left[sink] = k.constant(1, UINT8)
        job.notes_of(sink)[Note.OPEN] = convert(left[sink], FLOAT64)
        is_due.value |= left[sink] != 0
    for axis, (offset, extent) in enumerate(zip(*locate(task % slices, attempt.slices), strict=True)):
        starts[axis], lengths[axis] = starts[axis] + offset, minimum(extent, lengths[axis] - offset)
        is_due.value &= lengths[axis] > 0
    with k.when(is_due.value):
        _convolve(k, job, [group, item, first_sink, *starts], lengths, sinks, left)
