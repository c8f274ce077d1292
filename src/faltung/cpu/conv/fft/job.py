"""What a task of `fft` is given, and how it packs a source."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from faltung.cpu.blocks.blocking import Split
from faltung.cpu.blocks.pack import Patch, pack, samples_of
from faltung.cpu.conv.fft import outliers
from faltung.cpu.conv.fft.weights import Spectra
from faltung.cpu.jit import Index, Kernel, Pointer, Value, where
from faltung.cpu.micro.copy import Route, View, fill
from faltung.cpu.micro.epilogue import Epilogue


class Note(IntEnum):
    """The float64 numbers that a task keeps for each of its sinks. Flags are 0 or 1."""

    NOISE = 0
    SIGNAL = auto()
    """Estimates of the squares of the rounding error's scale and of the outputs, for a block at an edge."""
    HAS_TERMS = auto()
    """Whether `FftJob.terms` holds something to add to the outputs."""
    TERMS = auto()
    """How many were added one by one."""
    PEAK = auto()
    """The largest sample that was transformed."""
    GAIN = auto()
    """Times the peak, it bounds the rounding error."""
    TAPS = auto()
    MAY_BE_BLANK = auto()
    WHOLE = auto()
    """Whether all samples and weights are whole numbers."""
    WHOLE_PEAK = auto()
    WEIGHT_PEAK = auto()
    """If so: the largest finite sample and weight, outliers included."""
    OPEN = auto()
    """Whether the sink is still to do."""


class SinkStore(NamedTuple):
    result: View
    operands: tuple[View, ...]
    bias: View | None
    sizes: tuple[Index, ...]
    steps: tuple[Index, ...]
    route: Route
    holding_route: Route | None
    """Sets aside an operand that is also the result, since a copy may write an element before it has last read it."""
    epilogue: Epilogue | None


class Attempt(NamedTuple):
    """A stage may leave a block's sink to a later one, which has wider numbers or shorter tasks."""

    first: Index
    """The number of the stage's first block."""
    left: Pointer
    """A byte for each block and sink: whether it is still to do."""
    is_first: Index
    is_last: Index
    slices: tuple[Split, ...]
    """The split of a block's outputs into tasks."""
    most_terms: Index
    """The most terms of outliers that a task adds one by one, unless the stage is the last."""
    most_cycles: Index
    """That it spends on direct summation of flagged outputs, likewise."""


class FftJob(NamedTuple):
    splits: tuple[Split, ...]
    """The splits of the groups, the batch, the sinks, and the outputs along each axis."""
    attempt: Attempt
    channels: tuple[Index, Index]
    """A group's channels, in the input and in the result."""
    wanted: tuple[Index, Index]
    """The range of a convolved block that holds outputs. Its end is the length of a patch."""
    patch: Patch
    padding_has_terms: Index
    weights: Spectra
    spectrum: Pointer
    sums: Pointer
    terms: Pointer
    notes: Pointer
    probes: Pointer
    marks: Pointer
    """A byte for each place in a block: whether it is a flagged output."""
    tolerance: Pointer
    """Each element's allowed error, relative to its terms' magnitudes; or 0, where only the norm and zeros count."""
    store: SinkStore

    def pair(self, corner: Sequence[Index], source: Index, sink: Index) -> Index:
        return (corner[0] * self.weights.sources + source) * self.weights.sinks + corner[2] + sink

    def notes_of(self, sink: Index) -> Pointer:
        return self.notes + sink * len(Note)

    def terms_of(self, sink: Index) -> Pointer:
        return self.terms + sink * self.weights.transform.size

    def sums_of(self, sink: Index) -> Pointer:
        return self.sums + sink * self.weights.transform.spectrum_size

    def forget_padding(self) -> None:
        """Have the next pack write the padding again, after the patch has been overwritten."""
        if self.patch.state is not None:
            self.patch.state[0] = 0


def pack_source(k: Kernel, job: FftJob, corner: Sequence[Index], source: Value) -> outliers.SampleBox:
    """Fill the block with a patch, and return the part of it whose terms the outputs hold."""
    patch, (group, item, _, *starts), (channel, *sources) = job.patch, corner, job.weights.source(source)
    axes = list(zip(job.weights.axes, sources, starts, patch.runs[1:], patch.sizes[1:], strict=True))
    origins = [axis.origins[source] + start * runs.step for axis, source, start, runs, _ in axes]
    pack(k, patch, group * job.channels[0] + channel, 1, [item, *origins])
    used = job.wanted[1]
    fill(k, patch.view.pointer + used, job.weights.transform.size - used, k.constant(0, patch.fill.dtype))
    everything, bounds = job.padding_has_terms != 0, []
    for origin, (*_, runs, size) in zip(origins, axes, strict=True):
        low, high = samples_of(origin, runs, size)
        bounds.append((where(everything, 0, low), where(everything, runs.length, high)))
    return outliers.SampleBox(tuple(bounds), job.weights.strides)
