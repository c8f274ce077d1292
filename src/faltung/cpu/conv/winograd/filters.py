"""The weights' side: transformed once, into panels that the products read from end to end."""

import math
from typing import NamedTuple

from faltung.core.dtypes import FLOAT64, INT64
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import Split, count_blocks, locate, unravel
from faltung.cpu.blocks.weights import Packer, Weights, by_lanes
from faltung.cpu.conv.whole_numbers import are_whole
from faltung.cpu.conv.winograd.guard import ChannelScales, WeightPeaks, weigh_channels
from faltung.cpu.conv.winograd.tiling import Nest
from faltung.cpu.jit import Index, Kernel, Known, Pointer, Value, ceil_div, round_up, routine, where
from faltung.cpu.micro.copy import Route, View, copy, fill, plan_route
from faltung.cpu.micro.magnitudes import integer_type, measure
from faltung.cpu.micro.transform import AxisTransform, Repeat, transform
from faltung.cpu.runtime.builder import Stage
from faltung.cpu.runtime.memory import Arena, table

_CHUNK_BYTES = 16 << 10


class Panel(NamedTuple):
    """Scratch for plain weights (group, output, input, *taps): some outputs side by side, for each input and tap.

    Each axis's taps are in the order of their samples, and are padded with zeros to whole pieces.
    """

    source: View
    start: Pointer
    size: Index
    view: View
    taps: tuple[Index, ...]
    terms: Index
    route: Route
    gaps: bool

    @staticmethod
    def plan(arena: Arena, nest: Nest, width: int, inputs: int) -> "Panel":
        c, taps = nest.c, tuple(dim.taps for dim in nest.c.dims)
        dense = TensorDesc.dense([*(axis.padded_taps for axis in nest.axes), inputs, width], c.dot.weights)
        start, strides, offset, terms = arena.take(dense.size, dense.dtype), [], 0, c.dot.k_pack
        for axis, stride in zip(nest.axes, dense.strides, strict=False):
            strides.append(axis.tap_places.step * stride)
            offset += axis.tap_places.start * stride
        view = View(start + offset, (0, terms, width, *strides))
        whole = [True, c.outputs % width == 0, c.inputs % inputs == 0, *[True] * len(taps), True]
        sides = [side.strides for side in reversed(by_lanes(c.weights, view, terms))]
        route = plan_route((1, width, inputs // terms, *taps, terms), sides, whole, follow=1)
        gaps = not all(whole) or dense.size > c.taps * inputs * width
        return Panel(c.weights, start, dense.size, view, taps, Known(terms), route, gaps)

    def load(self, k: Kernel, starts: list[Index], counts: list[Index]) -> None:
        if self.gaps:
            fill(k, self.start, self.size, k.constant(0, self.start.dtype))
        source, target = by_lanes(self.source.at(*starts), self.view, self.terms)
        copy(k, self.route, (*counts[:2], counts[2] // self.terms, *self.taps, int(self.terms)), target, source)


class TransformedWeights(NamedTuple):
    """The transformed weights, in panels with the axes (*points, *output phases, *slots, input, output)."""

    weights: Weights
    scales: ChannelScales | None
    phase_stride: int


class _Weighing(NamedTuple):
    peaks: WeightPeaks
    pitch: Index
    ones: Pointer


class _WeightTransformJob(NamedTuple):
    splits: tuple[Split, ...]
    panel: Panel
    passes: tuple[AxisTransform, ...]
    target: Weights
    weighing: _Weighing | None


def _note_peaks(k: Kernel, job: _WeightTransformJob, weighing: _Weighing, starts: list[Index], inputs: Index) -> None:
    (peaks, pitch, ones), width, (group, output, first_input) = weighing, job.target.width, starts
    taps = View(job.panel.view.pointer, job.panel.view.strides[3:])
    for tap in k.range(peaks.taps, nonempty=True):
        row = peaks.magnitudes + ((group * peaks.panels + output // width) * peaks.taps + tap) * pitch
        measure(k, row + first_input, inputs, taps.at(*unravel(tap, job.panel.taps)).pointer, width, width, ones)


@routine
def _transform_weights(k: Kernel, task: Value, job: _WeightTransformJob) -> None:
    k.is_glue()
    starts, counts = locate(task, job.splits)
    job.panel.load(k, starts, counts)
    if job.weighing:
        _note_peaks(k, job, job.weighing, starts, counts[2])
        job.weighing.peaks.fractional[task] = where(are_whole(k, job.panel.start, job.panel.size), 0, 1)
    last = job.passes[-1]._replace(length=counts[2] * job.target.width)
    transform(k, (*job.passes[:-1], last), job.panel.start, job.target.at(*starts))


def _plan_scales(arena: Arena, nest: Nest, splits: tuple[Split, ...]) -> tuple[WeightPeaks, ChannelScales]:
    c, panels, parts = nest.c, splits[1].blocks, count_blocks(splits[1:])
    pitch, integers = round_up(c.inputs, c.lanes), integer_type(c.dtype)
    magnitudes, fractional = (
        arena.take(c.groups * panels * c.taps * pitch, integers),
        arena.take(c.groups * parts, INT64),
    )
    peaks = WeightPeaks(magnitudes, panels, c.taps, fractional, parts, table([nest.worst_error], FLOAT64))
    loudest, faintest = (arena.take(c.groups * pitch, c.dtype) for _ in range(2))
    return peaks, ChannelScales(loudest, faintest, pitch, arena.take(c.groups, INT64), arena.take(c.groups, integers))


def plan_transformed(packer: Packer, nest: Nest, width: int) -> TransformedWeights:
    c, axes = nest.c, nest.axes
    rank, plain = len(axes), math.prod(axis.padded_taps for axis in axes) * width
    shape = [
        *(a.cook_toom.products for a in axes),
        *(a.dim.up for a in axes),
        *(a.slots for a in axes),
        c.inputs,
        width,
    ]
    layout = TensorDesc.dense(shape, dtype := c.dot.weights)
    group = ceil_div(c.outputs, width) * layout.size
    weights = Weights(
        View(packer.arena.take(c.groups * group, dtype), (group, c.dot.k_pack, width)), width, layout.size
    )
    multiple = max(8, c.lanes)
    inputs = min(c.inputs, max(_CHUNK_BYTES // (plain * c.dtype.itemsize) // multiple, 1) * multiple)
    panel, passes = Panel.plan(packer.scratch, nest, width, inputs), []
    for number, axis in enumerate(axes):
        tap, cook_toom = abs(panel.view.strides[3 + number]), axis.cook_toom
        point, phase, slot = layout.strides[number::rank][:3]
        pieces = Repeat.of(axis.pieces, cook_toom.taps * axis.stride * tap, axis.input_phases * slot)
        phases = Repeat.of(axis.input_phases, tap, slot) if axis.dim.up == 1 else Repeat.of(axis.dim.up, tap, phase)
        if cook_toom.taps == axis.dim.up == 1:
            pieces, phases = Repeat.of(axis.slots, tap, slot), Repeat.of(1, 0, 0)
        between = (
            packer.scratch.take(cook_toom.products * tap, dtype)
            if cook_toom.products > 1 and number < rank - 1
            else None
        )
        passes.append(AxisTransform(cook_toom, "weights", pieces, phases, axis.stride * tap, point, tap, between, tap))
    splits = tuple(map(Split.of, (c.groups, c.outputs, c.inputs), (1, width, inputs)))
    scales = weighing = None
    if not c.precision.is_quantized:
        peaks, scales = _plan_scales(packer.arena, nest, splits)
        weighing = _Weighing(peaks, scales.pitch, table([1] * width, dtype))
    job = _WeightTransformJob(splits, panel, tuple(passes), weights, weighing)
    packer.stages.append(Stage(_transform_weights, job, count_blocks(splits), c.groups * group / 2))
    if scales:
        packer.stages.append(Stage(weigh_channels, (peaks, scales), c.groups, c.problem.w.size / (width * c.lanes)))
    packer.key.append(
        (dtype, width, c.weights.strides, tuple((axis.cook_toom, axis.stride, axis.dim.taps) for axis in axes))
    )
    return TransformedWeights(weights, scales, layout.strides[2 * rank - 1])
