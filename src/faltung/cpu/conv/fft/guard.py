"""The accuracy guard of FFT: it flags the outputs that rounding error could account for, and settles them.

That error is much the same all over a block, and follows its largest sample. An output is flagged if it is so small
that its window may hold only zeros or, where each element must be accurate, that the error may exceed its tolerance.
Each step is taken only if it costs less than the last one would:

1. An output whose window has only zeros is zero. If some weights are zeros too, the convolution of where the samples
   and the weights are not zero counts each output's terms.
2. The convolution of their magnitudes is what the tolerance is measured against. Mostly it is large enough.
3. What is left gets direct summation, unless a later stage can try wider numbers.

Sums of whole numbers must be exact. They are rounded if the error is below one half. Otherwise every output that the
type could hold exactly is flagged, and is summed from convolutions of digits (`digits.py`), or by step 3.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64, UINT8
from faltung.cpu.conv.fft import digits, outliers
from faltung.cpu.conv.fft.job import FftJob, Note, pack_source
from faltung.cpu.conv.fft.transform import backward, forward, multiply
from faltung.cpu.conv.fft.weights import PROBES, Fact, gain, lay_out
from faltung.cpu.conv.whole_numbers import exact_limit
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, dot, maximum, minimum, routine, where
from faltung.cpu.micro.copy import fill
from faltung.cpu.micro.elementary import whole

STRETCH = 32
"""The number of outputs that are summed directly together."""
TAP_CYCLES = 6
"""The cost of one tap of a stretch."""
TURN_CYCLES = 4
"""The cost of one more convolution by transforms, for each number of a block and each source."""


class Sink(NamedTuple):
    """A sink that has been transformed back into `job.weights.block`."""

    corner: tuple[Index, ...]
    lengths: tuple[Index, ...]
    number: Index


def _limit(job: FftJob, sink: Sink) -> Value:
    """Return the limit below which an output, or a sum of magnitudes, is flagged."""
    notes, tolerance = job.notes_of(sink.number), job.tolerance[0]
    noise = notes[Note.PEAK] * notes[Note.GAIN]
    # Near the least normal number, products of spectra lose digits.
    noise = where((noise > 0) & (noise < outliers.least_noise(job.spectrum.dtype)), math.inf, noise)
    limit = where(tolerance > 0, noise / tolerance + noise, noise)
    return where(notes[Note.WHOLE] > 0, maximum(limit, exact_limit(job.spectrum.dtype) + noise), limit)


def _shows_a_term(k: Kernel, job: FftJob, sink: Sink, at: Value) -> Value:
    """Which of a vector of outputs cannot be blank, because a probed weight meets a sample that is not zero.

    It looks at the last source, which the patch still holds. That settles nothing where each element counts, or
    for whole numbers.
    """
    patch, pair = job.patch.view.pointer, job.pair(sink.corner, job.weights.sources - 1, sink.number)
    seen = k.variable(k.constant(0, patch.dtype, k.lanes(patch.dtype)))
    only_blanks_count = (job.tolerance[0] == 0) & (job.notes_of(sink.number)[Note.WHOLE] == 0)
    with k.when(only_blanks_count & (job.weights.facts_of(pair)[Fact.ENERGY] > 0)):
        for probe in k.range(PROBES, nonempty=True):
            seen.value += abs(patch.vector(at - job.weights.probed[pair * PROBES + probe]))
    return seen.value > 0


@routine
def _mark(k: Kernel, job: FftJob, sink: Sink) -> None:
    block, terms, lanes = job.weights.block, job.terms_of(sink.number), k.lanes(job.spectrum.dtype)
    points = convert(job.weights.transform.points, FLOAT64)
    limit, (*outer, length) = _limit(job, sink), sink.lengths
    scaled_limit = convert(limit * points, block.dtype)
    fill(k, job.marks, job.weights.transform.size + STRETCH, k.constant(0, UINT8))
    for case in k.cases(job.notes_of(sink.number)[Note.HAS_TERMS] == 0, True):
        for row in k.grid(outer):
            start = job.wanted[0] + dot(row, job.weights.strides[:-1])
            for at in k.range(start, start + length, lanes, nonempty=True):
                if case:
                    small = abs(convert(block.vector(at), FLOAT64) / points + terms.vector(at, lanes)) < limit
                else:
                    small = abs(block.vector(at)) < scaled_limit
                with k.when(small.any()):
                    is_output = k.constant(range(lanes)) < start + length - at
                    job.marks[at] = convert(small & is_output & ~_shows_a_term(k, job, sink, at), UINT8)


def _marked(k: Kernel, job: FftJob) -> Iterator[Value]:
    """The start of each stretch that has a flagged output."""
    for at in k.range(*job.wanted, STRETCH, nonempty=True):
        with k.when((job.marks.vector(at, STRETCH) != 0).any()):
            yield at


def _cycles_of_sums(k: Kernel, job: FftJob, sink: Sink) -> Value:
    stretches = k.variable(0)
    for _ in _marked(k, job):
        stretches.value += 1
    return convert(stretches.value, FLOAT64) * job.notes_of(sink.number)[Note.TAPS] * TAP_CYCLES


def _spread_flags(k: Kernel, flags: Pointer, size: Index, taps: outliers.TapBox) -> None:
    """Set each byte to the union of those in the box that starts at it, by doubling the box along each axis in turn."""
    for count, stride in zip(taps.counts, taps.strides, strict=True):
        width = k.variable(1)
        for again in k.loop():
            step = minimum(width.value, count - width.value)
            for at in k.range(0, size - step * stride, STRETCH):
                flags[at] = flags.vector(at, STRETCH) | flags.vector(at + step * stride, STRETCH)
            width.value += step
            again.value = width.value < count


@routine
def _unflag_blank_windows(k: Kernel, job: FftJob, sink: Sink) -> None:
    """Zero the flagged outputs whose windows hold only zeros. Unflag all, if no other output can be in question."""
    weights, patch, notes = job.weights, job.patch.view.pointer, job.notes_of(sink.number)
    size, terms, lanes = weights.transform.size, job.terms_of(sink.number), k.lanes(FLOAT64)
    flags, has_sample = job.spectrum.cast(UINT8), job.spectrum.cast(UINT8) + (size + STRETCH)
    fill(k, has_sample, size + STRETCH, k.constant(0, UINT8))
    keeps_flags = k.variable((job.tolerance[0] > 0) | (notes[Note.WHOLE] > 0))
    for source in k.range(weights.sources, nonempty=True):
        pair = job.pair(sink.corner, source, sink.number)
        taps, facts = lay_out(k, weights, pair), weights.facts_of(pair)
        keeps_flags.value |= facts[Fact.NONZERO] < facts[Fact.TAPS]
        pack_source(k, job, sink.corner, source)
        with k.when(facts[Fact.TAPS] > 0):
            for at in k.range(0, size, k.lanes(patch.dtype), nonempty=True):
                flags[at] = convert(patch.vector(at) != 0, UINT8)
            _spread_flags(k, flags, size, taps)
            last_tap = taps.first + dot([count - 1 for count in taps.counts], taps.strides)
            for at in _marked(k, job):
                has_sample[at] = has_sample.vector(at, STRETCH) | flags.vector(at - last_tap, STRETCH)
    for start in _marked(k, job):
        for at in k.range(start, start + STRETCH, lanes, nonempty=True):
            is_marked, is_blank = job.marks.vector(at, lanes) != 0, has_sample.vector(at, lanes) == 0
            terms[at] = where(is_marked & is_blank, 0, terms.vector(at))
            job.marks[at] = convert(is_marked & ~is_blank & keeps_flags.value, UINT8)


@routine
def _measure(k: Kernel, block: Pointer, size: Index, counts: Value, most: Value) -> None:
    """Replace each number by whether it is not zero, if it `counts`; else by its magnitude, or 0 beyond `most`."""
    one = k.constant(1, block.dtype, k.lanes(block.dtype))
    for at in k.range(0, size, one.lanes, nonempty=True):
        number = block.vector(at)
        block[at] = where(counts, where(number != 0, one, 0), where(abs(number) <= most, abs(number), 0))


def _convolve_altered(
    k: Kernel,
    job: FftJob,
    sink: Sink,
    alter_samples: Callable[[Pointer], None],
    alter_weights: Callable[[Pointer, Value], None],
) -> None:
    """Convolve the sink again, into `job.weights.block`, with each source's block and each pair's weights altered."""
    weights, transform, patch = job.weights, job.weights.transform, job.patch.view.pointer
    sums, zero = job.sums_of(sink.number), k.constant(0, patch.dtype)
    for source in k.range(weights.sources, nonempty=True):
        pair = job.pair(sink.corner, source, sink.number)
        pack_source(k, job, sink.corner, source)
        alter_samples(patch)
        forward(k, transform, patch, job.spectrum)
        fill(k, weights.block, transform.size, zero)
        lay_out(k, weights, pair)
        alter_weights(weights.block, k.index(pair))
        forward(k, transform, weights.block, patch)
        job.forget_padding()
        multiply(k, transform, sums, job.spectrum, patch, add=source > 0)
    fill(k, patch, transform.size, zero)  # The next sink must not take this spectrum for samples.
    backward(k, transform, sums, weights.block)


@routine
def _turn(k: Kernel, job: FftJob, sink: Sink, counts: Value) -> None:
    """Unflag outputs by counting their terms (step 1) if `counts` is true, and else by their magnitudes (step 2)."""
    weights, transform, zero = job.weights, job.weights.transform, k.constant(0, job.spectrum.dtype)
    notes, terms = job.notes_of(sink.number), job.terms_of(sink.number)

    def measure_samples(block: Pointer) -> None:
        _measure(k, block, transform.size, counts, convert(notes[Note.PEAK], block.dtype))

    def measure_weights(block: Pointer, pair: Value) -> None:
        is_safe = weights.facts_of(pair)[Fact.UNSAFE] == 0
        _measure(k, block, transform.size, counts, where(is_safe, zero + math.inf, zero))

    _convolve_altered(k, job, sink, measure_samples, measure_weights)
    points, limit, lanes = convert(transform.points, FLOAT64), _limit(job, sink), k.lanes(FLOAT64)
    for start in _marked(k, job):
        for at in k.range(start, start + STRETCH, lanes, nonempty=True):
            found, is_marked = convert(weights.block.vector(at, lanes), FLOAT64), job.marks.vector(at, lanes) != 0
            is_blank = is_marked & counts & (found < points * 0.5)
            terms[at] = where(is_blank, 0, terms.vector(at))
            job.marks[at] = convert(is_marked & ~is_blank & (counts | (found < points * limit)), UINT8)


@routine
def _add_digit_product(k: Kernel, job: FftJob, sink: Sink, of_samples: digits.Digit, of_weights: digits.Digit) -> None:
    """Add to the flagged outputs the convolution of one digit of the samples with one of the weights."""
    transform, terms, lanes = job.weights.transform, job.terms_of(sink.number), k.lanes(FLOAT64)
    _convolve_altered(
        k,
        job,
        sink,
        lambda block: digits.extract(k, block, transform.size, of_samples),
        lambda block, _: digits.extract(k, block, transform.size, of_weights),
    )
    scale, unit = 1 / convert(transform.points, FLOAT64), of_samples.unit * of_weights.unit
    for start in _marked(k, job):
        for at in k.range(start, start + STRETCH, lanes, nonempty=True):
            product = whole(convert(job.weights.block.vector(at, lanes), FLOAT64) * scale) * unit
            total = where(unit > 1, terms.vector(at), 0) + product
            terms[at] = where(job.marks.vector(at, lanes) != 0, total, terms.vector(at))


@routine
def _sum_marked(k: Kernel, job: FftJob, sink: Sink) -> None:
    patch, terms, lanes = job.patch.view.pointer, job.terms_of(sink.number), k.lanes(FLOAT64)
    for source in k.range(job.weights.sources, nonempty=True):
        pack_source(k, job, sink.corner, source)
        taps = lay_out(k, job.weights, job.pair(sink.corner, source, sink.number))
        for start in _marked(k, job):
            sums = k.zeros(STRETCH // lanes, 1, FLOAT64)
            for indices in k.grid(taps.counts):
                tap = taps.first + dot(indices, taps.strides)
                # A flagged output is finite, so any other weight meets only padding.
                weight = convert(where(abs(job.weights.block[tap]) < math.inf, job.weights.block[tap], 0), FLOAT64)
                for part, _ in sums:
                    sums[part, 0] += convert((patch + (start - tap)).vector(part * lanes, lanes), FLOAT64) * weight
            for part, _ in sums:
                at = start + part * lanes
                total = sums[part, 0] + where(source > 0, terms.vector(at), 0)
                terms[at] = where(job.marks.vector(at, lanes) != 0, total, terms.vector(at))


@routine
def _move_to_terms(k: Kernel, job: FftJob, sink: Sink, rounds: Value) -> None:
    """Move the outputs to the sink's terms, as whole numbers if `rounds`. The block is left zero."""
    notes, terms, lanes = job.notes_of(sink.number), job.terms_of(sink.number), k.lanes(FLOAT64)
    scale = 1 / convert(job.weights.transform.points, FLOAT64)
    for at in k.range(0, job.weights.transform.size, lanes, nonempty=True):
        held = where(notes[Note.HAS_TERMS] > 0, terms.vector(at), 0)
        outputs = convert(job.weights.block.vector(at, lanes), FLOAT64) * scale
        terms[at] = held + where(rounds, whole(outputs), outputs)
        job.weights.block[at] = k.constant(0, job.spectrum.dtype, lanes)
    notes[Note.HAS_TERMS] = 1


def settle(k: Kernel, job: FftJob, corner: Sequence[Index], lengths: Sequence[Index], number: Value) -> Value:
    """Return whether the sink may be stored, or else is left to a later stage."""
    sink, notes, each_counts = Sink(tuple(corner), tuple(lengths), number), job.notes_of(number), job.tolerance[0] > 0
    size, cycles = job.weights.transform.size, k.variable(k.constant(0, FLOAT64))
    is_whole, noise = notes[Note.WHOLE] > 0, notes[Note.PEAK] * notes[Note.GAIN]
    needs_checking = (each_counts | is_whole | (notes[Note.MAY_BE_BLANK] > 0)) & (notes[Note.PEAK] > 0)
    rounds = is_whole & (noise > 0) & (noise < 0.5)
    with k.when(needs_checking & ~rounds):
        _mark(k, job, sink)
        cycles.value = _cycles_of_sums(k, job, sink)
    with k.when(rounds | (cycles.value > 0)):
        _move_to_terms(k, job, sink, rounds)
    with k.when((notes[Note.MAY_BE_BLANK] > 0) & (cycles.value > convert(size * job.weights.sources, FLOAT64))):
        _unflag_blank_windows(k, job, sink)
        cycles.value = _cycles_of_sums(k, job, sink)
        fill(k, job.weights.block, size, k.constant(0, job.spectrum.dtype))
    settled = k.variable(True)
    with k.when(cycles.value > 0):
        turn_cycles = convert(TURN_CYCLES * size * job.weights.sources, FLOAT64)
        counts_exactly = (
            gain(notes[Note.TAPS], notes[Note.TAPS], convert(job.weights.sources, FLOAT64), job.spectrum.dtype) < 0.5
        )
        for step in k.range(2, nonempty=True):
            counts = step == 0
            helps = where(counts, counts_exactly & (notes[Note.MAY_BE_BLANK] > 0), each_counts)
            with k.when(helps & ~is_whole & (cycles.value > turn_cycles)):
                _turn(k, job, sink, counts)
                cycles.value = where(each_counts, _cycles_of_sums(k, job, sink), 0)
        in_digits = digits.DigitPlan.choose(notes, convert(job.weights.sources, FLOAT64), job.spectrum.dtype)
        by_digits = is_whole & (in_digits.products * turn_cycles < cycles.value)
        needed = where(by_digits, in_digits.products * turn_cycles, cycles.value)
        settled.value = (k.index(job.attempt.is_last) != 0) | (needed <= convert(job.attempt.most_cycles, FLOAT64))
        for case in k.cases(settled.value & by_digits, settled.value & (needed > 0)):
            if case == 0:
                for of_samples, of_weights in in_digits.pairs(k):
                    _add_digit_product(k, job, sink, of_samples, of_weights)
            else:
                _sum_marked(k, job, sink)
        fill(k, job.weights.block, size, k.constant(0, job.spectrum.dtype))
    return settled.value
