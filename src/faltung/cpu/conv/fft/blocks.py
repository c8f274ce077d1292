"""How `fft` cuts a problem into blocks, and what that costs.

Along each axis, either pass is a set of convolutions at stride 1: `out[i] = sum(h[m] * patch[i + span - 1 - m])`.
Each leads from a source to a sink, with a piece of the kernel as `h`. The sources are the phases of a strided input,
times the parts of a kernel too long for one block. The sinks are the phases of a strided input gradient.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from faltung.core.cache import cached_property
from faltung.core.dtypes import FLOAT64
from faltung.core.geometry import Axis
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.blocking import Estimate, traffic
from faltung.cpu.conv.fft.transform import smallest_size
from faltung.cpu.jit import Index, ceil_div
from faltung.cpu.machine import Machine, current_machine

# A thread holds four buffers of this size and one of float64 sums, within `_SCRATCH_BYTES`.
_MAX_BLOCK_BYTES = 2 << 20
_SCRATCH_BYTES = 13 << 20
_FEW_NUMBERS = 4 << 20

# Cycles for each vector of real numbers, counted from the instructions.
_LEVEL_CYCLES = 0.65
_TRANSPOSE_CYCLES = 1.5
_SURVEY_CYCLES = 2.0
_COPY_CYCLES = 1.5
_PRODUCT_CYCLES = 4.0
_PRODUCT_FROM_MEMORY_CYCLES = 6.0
# Cycles for each row that is copied, and for each call of a transform with all that surrounds it.
_ROW_CYCLES = 12
_CALL_CYCLES = 300
# The start of a row costs as much as this many more samples in it.
_ROW_SAMPLES = 8
# How much slower a block is for each doubling beyond the cache.
_BEYOND_CACHE = 0.12


class KernelPiece(NamedTuple):
    """The taps that lead from one source to one sink. They lie in `h` from `place` on."""

    first_tap: Index
    taps: Index
    place: Index


@dataclass(frozen=True)
class Partition:
    """One axis, dealt into sources and sinks whose kernels are at most `span` long."""

    axis: Axis
    forward: bool
    span: int

    @staticmethod
    def of(axis: Axis, forward: bool) -> "Partition":
        whole = Partition(axis, forward, 1)
        return replace(whole, span=whole.reach)

    @property
    def spacing(self) -> int:
        """The distance between the weights of a piece, in `h`."""
        return self.axis.dilation // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def period(self) -> int:
        """Taps this far apart have the same phase."""
        return self.axis.stride // math.gcd(self.axis.stride, self.axis.dilation)

    @property
    def tap_step(self) -> int:
        return -self.period if self.forward else self.period

    @property
    def _lead(self) -> int:
        """How far ahead of an input gradient's place its last term can lie."""
        return -(-self.axis.before // self.axis.stride)

    @property
    def reach(self) -> int:
        """The span that takes the kernel in one part."""
        axis = self.axis
        if self.forward:
            return (axis.taps - 1) // self.period * self.spacing + 1
        return max(self._lead + (axis.extent - 1 - axis.before) // axis.stride + 1, 1)

    @property
    def parts(self) -> int:
        return -(-self.reach // self.span)

    @property
    def sources(self) -> int:
        return self.parts * (min(self.period, self.axis.taps) if self.forward else 1)

    @property
    def sinks(self) -> int:
        return 1 if self.forward else min(self.axis.stride, self.axis.size)

    @property
    def results(self) -> Index:
        """The number of outputs of the longest sink."""
        return self.axis.count if self.forward else ceil_div(self.axis.size, self.axis.stride)

    def blocks(self, extent: int) -> float:
        """How many of `extent` outputs cover it; for a bucket of sizes, in the mean."""
        return max((self.results + (extent - 1) / 2) / extent, 1) if self.axis.loose else ceil_div(self.results, extent)

    def origin(self, source: int, before: Index) -> Index:
        """The input sample at the start of the first patch, given the padding at hand."""
        axis, (phase, part) = self.axis, divmod(source, self.parts)
        behind = (part + 1) * self.span - 1
        if self.forward:
            return phase * axis.dilation - before + (self.reach - 1 - behind) * axis.stride
        return self._lead - behind

    @cached_property
    def pieces(self) -> tuple[KernelPiece, ...]:
        return tuple(self._piece(source, sink) for source in range(self.sources) for sink in range(self.sinks))

    def _piece(self, source: int, sink: int) -> KernelPiece:
        axis, (phase, part) = self.axis, divmod(source, self.parts)
        if self.forward:
            taps = range(phase, axis.taps, self.period)[::-1]
            place = self.reach - 1 - (len(taps) - 1) * self.spacing
        else:
            candidates = range(min(self.period, axis.taps))
            first = next((t for t in candidates if (t * axis.dilation - axis.before - sink) % axis.stride == 0), None)
            if first is None:
                return KernelPiece(0, 0, 0)
            taps = range(first, axis.taps, self.period)
            place = self._lead + (first * axis.dilation - axis.before - sink) // axis.stride
        place -= part * self.span
        low, high = (max(ceil_div(edge - place, self.spacing), 0) for edge in (0, self.span))
        taps = taps[low:high]
        return KernelPiece(taps[0], len(taps), place + low * self.spacing) if taps else KernelPiece(0, 0, 0)


class FftBlocks(NamedTuple):
    partitions: tuple[Partition, ...]
    size: int
    """The numbers in a block, which holds a patch of any rank as one flat row."""
    extents: tuple[int, ...]
    """The outputs of a block along each axis."""
    sources: int
    sinks: int
    """The sources and sinks of a group: its channels times those of each axis."""
    sinks_per_task: int
    weight_cycles: float
    estimate: Estimate


def is_in_proportion(problem: ConvProblem, blocks: FftBlocks) -> bool:
    """Whether the weights' spectra take no more than a few times the memory of the operands."""
    spectra = problem.groups * blocks.sources * blocks.sinks * blocks.size
    return bool(spectra <= 3 * (problem.x.size + problem.w.size + problem.y.size) + _FEW_NUMBERS)


def _partitions(problem: ConvProblem, largest: int) -> tuple[Partition, ...]:
    """Halve the longest span until a block has room for outputs that are worth its transform."""
    partitions = [Partition.of(axis, problem.kind is Pass.FORWARD) for axis in problem.axes]
    while (
        math.prod(partition.span + min(partition.span // 2, partition.results - 1) for partition in partitions)
        > largest
    ):
        longest = max(range(len(partitions)), key=lambda number: partitions[number].span)
        partitions[longest] = replace(partitions[longest], span=ceil_div(partitions[longest].span, 2))
    return tuple(partitions)


class _AxisDemand(NamedTuple):
    overhead: int
    """What another block along this axis costs, in samples. The best patch is in proportion to it."""
    halo: int
    results: int
    axis: int
    loose: bool


def _extent_options(needs: Sequence[_AxisDemand], room: int) -> Iterator[dict[int, int]]:
    """Even cuts near the best proportions, whose patch has at most `room` samples."""
    if not needs:
        yield {}
        return
    need, *others = needs
    overheads = [other.overhead for other in needs if other.overhead]
    ideal = need.overhead * (room / math.prod(overheads)) ** (1 / len(overheads)) if overheads else room
    longest = room // math.prod(other.halo + 1 for other in others) - need.halo
    blocks = need.results / max(ideal - need.halo, 1)
    counts = {max(math.floor(blocks), 1), math.ceil(blocks)} if others else {1}
    extents = {ceil_div(need.results, max(count, ceil_div(need.results, longest))) for count in counts}
    if need.loose:  # No cut is even for all lengths, so blocks take the room that there is.
        extents = {min(max(round(ideal) - need.halo, 1), 2 * need.results, longest) if others else longest}
    for extent in sorted(extents):
        for rest in _extent_options(others, room // (extent + need.halo)):
            yield {need.axis: extent, **rest}


def _estimates(
    problem: ConvProblem, partitions: tuple[Partition, ...], size: int, extents: tuple[int, ...]
) -> Iterator[FftBlocks]:
    """Yield plans with ever fewer sinks in a task. Each task transforms all sources, but few tasks leave cores idle."""
    itemsize, groups, machine = problem.precision.accumulator.itemsize, problem.groups, current_machine()
    sources = problem.first.shape[1] // groups * math.prod(partition.sources for partition in partitions)
    sinks = problem.result.shape[1] // groups * math.prod(partition.sinks for partition in partitions)
    blocks = problem.x.shape[0] * groups * math.prod(map(Partition.blocks, partitions, extents))

    footprint = 4 * size * itemsize
    vectors = size * itemsize / machine.target.vector_bytes * machine.vector_cycles
    vectors *= 1 + _BEYOND_CACHE / machine.vector_cycles * math.log2(max(footprint / machine.block_bytes, 1))
    transform = _CALL_CYCLES + vectors * (_LEVEL_CYCLES * math.log2(size / 2) + _TRANSPOSE_CYCLES + _COPY_CYCLES)
    rows = math.prod(extent + partition.span - 1 for extent, partition in zip(extents[:-1], partitions, strict=False))
    source = transform + vectors * 2 * _SURVEY_CYCLES + rows * _ROW_CYCLES
    sink = transform + vectors * _COPY_CYCLES + math.prod(extents[:-1]) * _ROW_CYCLES
    sink += traffic([math.prod(extents)], [1], itemsize)
    cached = groups * sources * sinks * size * itemsize <= machine.shared_bytes * 0.4
    product = _CALL_CYCLES / 2 + vectors * (_PRODUCT_CYCLES if cached else _PRODUCT_FROM_MEMORY_CYCLES)
    weight_cycles = groups * sources * sinks * (transform + vectors * _SURVEY_CYCLES + product)
    widest = FLOAT64.itemsize if problem.precision.is_componentwise else itemsize
    room = (_SCRATCH_BYTES // size - 3 * widest - 1) // (widest + FLOAT64.itemsize)
    for per_task in sorted({ceil_div(sinks, ceil_div(sinks, room) << halvings) for halvings in range(5)}, reverse=True):
        turns = ceil_div(sinks, per_task)
        cycles = blocks * (turns * sources * source + sinks * sink + sources * sinks * product)
        estimate = Estimate(cycles, footprint, max(round(blocks * turns), 1))
        yield FftBlocks(partitions, size, extents, sources, sinks, per_task, weight_cycles, estimate)


@lru_cache(maxsize=64)
def choose_blocks(problem: ConvProblem, machine: Machine) -> FftBlocks:
    """Double the size from the least that holds the kernel, for as long as that pays."""
    widest = FLOAT64 if problem.precision.is_componentwise else problem.precision.accumulator
    largest = _MAX_BLOCK_BYTES // widest.itemsize
    partitions = _partitions(problem, largest)
    needs = [
        _AxisDemand(
            partition.span - 1 + _ROW_SAMPLES * (axis == len(partitions) - 1),
            partition.span - 1,
            partition.results,
            axis,
            partition.axis.loose,
        )
        for axis, partition in enumerate(partitions)
    ]
    # An axis that one block covers leaves room to those after it.
    needs.sort(key=lambda need: need.results / need.overhead if need.overhead else math.inf)

    def elapsed(blocks: FftBlocks) -> float:
        weights = Estimate(blocks.weight_cycles, 0, problem.groups * blocks.sources * blocks.sinks)
        return blocks.estimate.elapsed + (0 if problem.prepared else weights.elapsed)

    size = max(
        1 << (math.prod(partition.span for partition in partitions) - 1).bit_length(),
        smallest_size(problem.precision.accumulator),
    )
    found: list[FftBlocks] = []
    while size <= largest and (len(found) < 3 or elapsed(found[-1]) < elapsed(found[-3])):
        options = {tuple(option[axis] for axis in range(len(partitions))) for option in _extent_options(needs, size)}
        found.append(
            min(
                (each for extents in sorted(options) for each in _estimates(problem, partitions, size, extents)),
                key=elapsed,
            )
        )
        size *= 2
    return min([each for each in found if is_in_proportion(problem, each)] or found[:1], key=elapsed)
