"""The spectra of the weights: one for each pair of a source and a sink."""

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import FLOAT64, INT64, DType
from faltung.core.problem import Pass
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocking import unravel
from faltung.cpu.conv.fft import outliers
from faltung.cpu.conv.fft.blocks import FftBlocks, KernelPiece
from faltung.cpu.conv.fft.transform import Transform, forward, plan_transform
from faltung.cpu.conv.whole_numbers import are_whole
from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, dot, routine
from faltung.cpu.micro.copy import Route, View, copy, fill, plan_route
from faltung.cpu.runtime.builder import Packing, Stage
from faltung.cpu.runtime.memory import Arena, Region, table

# The outputs of a block that are looked at to judge its accuracy.
PROBES = 16
# A stretch of outputs may reach this far past the end of a block.
SPARE = 64


class Fact(IntEnum):
    """The float64 numbers that are kept beside each spectrum. Flags are 0 or above."""

    UNSAFE = 0
    """Whether some weight is too large to transform, or not finite."""
    ENERGY = auto()
    """The sum of the weights' squares."""
    GAIN = auto()
    TAPS = auto()
    NONZERO = auto()
    WHOLE = auto()
    PEAK = auto()
    """The largest finite magnitude."""


class Phases(NamedTuple):
    """A `Partition`, as tasks see it."""

    sources: Index
    sinks: Index
    origins: Pointer
    pieces: Pointer
    tap_step: Index
    spacing: Index
    covered: tuple[Index, Index]
    """The range of places, counted from the first patch's start, whose samples meet every weight in some output."""


class Spectra(NamedTuple):
    """The weights and their spectra. Pairs are numbered by group, source and sink, as a task reads them."""

    view: View
    """The plain weights, whose axes are the group, the sink's channel, the source's, and the taps."""
    axes: tuple[Phases, ...]
    sources: Index
    sinks: Index
    strides: tuple[Index, ...]
    """The strides of a patch within a block."""
    route: Route
    transform: Transform
    spectra: Pointer
    facts: Pointer
    probed: Pointer
    """For each pair and probe, the place of a weight."""
    block: Pointer
    report: Pointer

    def facts_of(self, pair: Index) -> Pointer:
        return self.facts + pair * len(Fact)

    def source(self, number: Index) -> list[Index]:
        """The channel within its group, and the source along each axis."""
        return unravel(number, [self.sources, *(axis.sources for axis in self.axes)])

    def sink(self, number: Index) -> list[Index]:
        return unravel(number, [self.sinks, *(axis.sinks for axis in self.axes)])


def lay_out(k: Kernel, weights: Spectra, pair: Index) -> outliers.TapBox:
    """Copy a pair's piece of the kernel to its places in `weights.block`."""
    group, source, sink = unravel(pair, [0, weights.sources, weights.sinks])
    (output, *sinks), (channel, *sources) = weights.sink(sink), weights.source(source)
    pieces = []
    for axis, source, sink in zip(weights.axes, sources, sinks, strict=True):
        row = axis.pieces + (source * axis.sinks + sink) * len(KernelPiece._fields)
        pieces.append(KernelPiece(row[0], row[1], row[2]))
    first_taps, counts, places = zip(*pieces, strict=True)
    strides = tuple(axis.spacing * stride for axis, stride in zip(weights.axes, weights.strides, strict=True))
    steps = tuple(axis.tap_step * stride for axis, stride in zip(weights.axes, weights.view.strides[3:], strict=True))
    taps = outliers.TapBox(dot(places, weights.strides), counts, strides)
    with k.when(math.prod(counts) > 0):
        start = weights.view.at(group, output, channel, *first_taps).pointer
        copy(k, weights.route, counts, View(weights.block + taps.first, strides), View(start, steps))
    return taps


def _pick_weights(k: Kernel, block: Pointer, taps: outliers.TapBox, energy: Value, picks: Pointer) -> None:
    """One place for each probe, such that each stands for an equal share of the weights' energy."""
    last = taps.first + dot([count - 1 for count in taps.counts], taps.strides)
    place, passed = k.variable(taps.first), k.variable(k.constant(0, block.dtype))
    for probe in k.range(PROBES, nonempty=True):
        share = energy * convert(2 * probe + 1, block.dtype) * (0.5 / PROBES)
        for width in k.lanes(block.dtype), 1:
            for again in k.loop():
                with k.when(place.value + width <= last):
                    weights = block.vector(place.value, width)
                    reached = passed.value + (weights * weights).sum()
                    with k.when(reached < share):
                        place.value, passed.value, again.value = place.value + width, reached, k.index(True)
        picks[probe * 7 % PROBES] = place.value  # Out of step with the probes' own order.


def gain(magnitudes: Value, root: Value, sources: Value, dtype: DType) -> Value:
    """What an output's rounding error stays below, if no sample exceeds 1.

    It takes the sum of the weights' magnitudes and the root of their squares. The factors are twice the most that
    constant, periodic, sparse and random blocks of up to 2**19 numbers have needed.
    """
    return (magnitudes * (sources + 23) + root * 32) * (float(np.finfo(dtype).eps) / 2)


def _sum_magnitudes(k: Kernel, block: Pointer, size: Index) -> Value:
    total = k.variable(k.constant(0, block.dtype, k.lanes(block.dtype)))
    for at in k.range(0, size, total.value.lanes, nonempty=True):
        total.value += abs(block.vector(at))
    return convert(total.value.sum(), FLOAT64)


@routine
def transform_weights(k: Kernel, pair: Value, weights: Spectra) -> None:
    """Weights that are not safe to transform get a spectrum of zeros: all their terms are added one by one."""
    block, size, facts = weights.block, weights.transform.size, weights.facts_of(pair)
    zero = k.constant(0, block.dtype)
    fill(k, block, size, zero)
    taps = lay_out(k, weights, pair)
    found = outliers.survey(k, block, size, zero + outliers.safe_magnitude(block.dtype), weights.report)
    _pick_weights(k, block, taps, found.energy, weights.probed + pair * PROBES)
    facts[Fact.UNSAFE], facts[Fact.ENERGY] = convert(found.exceeded, FLOAT64), convert(found.energy, FLOAT64)
    facts[Fact.WHOLE] = convert(are_whole(k, block, size), FLOAT64)
    facts[Fact.PEAK] = outliers.finite_peak(k, block, size, found, weights.report)
    with k.when(found.exceeded > 0):
        fill(k, block, size, zero)
        facts[Fact.ENERGY] = 0
    root = k.intrinsic("sqrt", facts[Fact.ENERGY])
    facts[Fact.GAIN] = gain(
        _sum_magnitudes(k, block, size), root, convert(k.index(weights.sources), FLOAT64), block.dtype
    )
    facts[Fact.TAPS], facts[Fact.NONZERO] = (
        convert(k.index(n), FLOAT64) for n in (math.prod(taps.counts), found.nonzero)
    )
    forward(k, weights.transform, block, weights.spectra + pair * weights.transform.spectrum_size)


def times(a: Sequence[Index], b: Sequence[Index]) -> list[Index]:
    return [x * y for x, y in zip(a, b, strict=True)]


def plan_weights(
    arrays: Arrays, blocks: FftBlocks, dtype: DType, strides: tuple[int, ...], scratch: Arena
) -> tuple[Spectra, Packing]:
    problem = arrays.problem
    partitions, packed = blocks.partitions, Arena(Region.PACKED)
    outputs, inputs, *taps = problem.w.strides
    channels = (outputs, inputs) if problem.kind is Pass.FORWARD else (inputs, outputs)
    view = View(arrays.second.pointer, (outputs * (problem.w.shape[0] // problem.groups), *channels, *taps))
    axes = tuple(
        Phases(
            partition.sources,
            partition.sinks,
            table([partition.origin(source, axis.before) for source in range(partition.sources)]),
            table(partition.pieces),
            partition.tap_step,
            partition.spacing,
            (partition.span - 1, replace(partition, axis=axis).results - (partition.sinks > 1)),
        )
        for partition, axis in zip(partitions, problem.axes, strict=True)
    )
    sides = times(strides, [axis.spacing for axis in axes]), times(taps, [axis.tap_step for axis in axes])
    transform, pairs = plan_transform(blocks.size, dtype), problem.groups * blocks.sinks * blocks.sources
    weights = Spectra(
        view,
        axes,
        blocks.sources,
        blocks.sinks,
        strides,
        plan_route(problem.w.shape[2:], sides),
        transform,
        packed.take(pairs * transform.spectrum_size, dtype),
        packed.take(pairs * len(Fact), FLOAT64),
        packed.take(pairs * PROBES, INT64),
        scratch.take(blocks.size + SPARE, dtype),
        scratch.take(len(outliers.Survey._fields), dtype),
    )
    key = "fft", dtype, blocks.size, strides, tuple(partition.pieces for partition in partitions)
    return weights, Packing(key, [Stage(transform_weights, weights, pairs, blocks.weight_cycles)], packed)
