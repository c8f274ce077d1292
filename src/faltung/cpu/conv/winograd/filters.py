"""The weights' side: transformed once, into panels that the products read from end to end."""

import math
from typing import NamedTuple

from faltung.core.dtypes import INT64
from faltung.core.operand import Operand
from faltung.cpu.blocks.blocking import Cut, locate
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.conv.winograd.tiling import Nest
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, routine
from faltung.cpu.micro.copy import Route, View, copy, fill, plan_route
from faltung.cpu.micro.screen import unfit_weights
from faltung.cpu.micro.transform import AxisPass, Repeat, transform
from faltung.cpu.runtime.memory import Arena
from faltung.cpu.runtime.program import Stage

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
    route: Route
    gaps: bool

    @staticmethod
    def plan(arena: Arena, nest: Nest, width: int, inputs: int) -> "Panel":
        c, taps = nest.c, tuple(walk.taps for walk in nest.c.walks)
        dense = Operand.dense([*(axis.padded_taps for axis in nest.axes), inputs, width], c.dtype)
        start, strides, offset = arena.take(dense.size, c.dtype), [], 0
        for axis, stride in zip(nest.axes, dense.strides, strict=False):
            strides.append(axis.tap_places.step * stride)
            offset += axis.tap_places.start * stride
        view = View(start + offset, (0, 1, width, *strides))
        whole = [True, c.outputs % width == 0, c.inputs % inputs == 0, *[True] * len(taps)]
        route = plan_route((1, width, inputs, *taps), (view.strides, c.weights.strides), whole, follow=1)
        return Panel(
            c.weights, start, dense.size, view, taps, route, not all(whole) or dense.size > c.taps * inputs * width
        )

    def load(self, k: Kernel, starts: list[Index], counts: list[Index]) -> None:
        if self.gaps:
            fill(k, self.start, self.size, k.constant(0, self.start.dtype))
        copy(k, self.route, (*counts, *self.taps), self.view, self.source.at(*starts))


class Transformed(NamedTuple):
    """A panel has the axes (*points, *output phases, *slots, input, output)."""

    weights: Weights
    verdict: Pointer
    """1 if the weights are unfit for a transform."""
    phase_stride: int


class _Job(NamedTuple):
    cuts: tuple[Cut, ...]
    panel: Panel
    passes: tuple[AxisPass, ...]
    target: Weights
    verdict: Pointer
    report: Pointer


@routine
def _acquit(k: Kernel, task: Value, verdict: Pointer) -> None:
    k.is_glue()
    verdict[0] = 0


@routine
def _transform_weights(k: Kernel, task: Value, job: _Job) -> None:
    k.is_glue()
    starts, counts = locate(task, job.cuts)
    job.panel.load(k, starts, counts)
    taps = View(job.panel.view.pointer, job.panel.view.strides[4:])
    with k.when(unfit_weights(k, taps, job.panel.taps[1:], counts[2] * job.target.width, job.report)):
        job.verdict[0] = 1
    last = job.passes[-1]._replace(length=counts[2] * job.target.width)
    transform(k, (*job.passes[:-1], last), job.panel.start, job.target.at(*starts))


def plan_transformed(packer: Packer, nest: Nest, width: int) -> Transformed:
    c, axes = nest.c, nest.axes
    rank, plain = len(axes), math.prod(axis.padded_taps for axis in axes) * width
    shape = [
        *(a.cook_toom.products for a in axes),
        *(a.walk.up for a in axes),
        *(a.slots for a in axes),
        c.inputs,
        width,
    ]
    layout = Operand.dense(shape, c.dtype)
    group = ceil_div(c.outputs, width) * layout.size
    weights = Weights(View(packer.arena.take(c.groups * group, c.dtype), (group, 1, width)), width, layout.size)
    inputs = min(c.inputs, max(8, _CHUNK_BYTES // (plain * c.dtype.itemsize) // 8 * 8))
    panel, passes = Panel.plan(packer.scratch, nest, width, inputs), []
    for number, axis in enumerate(axes):
        tap, cook_toom = abs(panel.view.strides[3 + number]), axis.cook_toom
        point, phase, slot = layout.strides[number::rank][:3]
        pieces = Repeat.of(axis.pieces, cook_toom.taps * axis.stride * tap, axis.input_phases * slot)
        phases = Repeat.of(axis.input_phases, tap, slot) if axis.walk.up == 1 else Repeat.of(axis.walk.up, tap, phase)
        if cook_toom.taps == axis.walk.up == 1:
            pieces, phases = Repeat.of(axis.slots, tap, slot), Repeat.of(1, 0, 0)
        between = (
            packer.scratch.take(cook_toom.products * tap, c.dtype)
            if cook_toom.products > 1 and number < rank - 1
            else None
        )
        passes.append(AxisPass(cook_toom, "weights", pieces, phases, axis.stride * tap, point, tap, between, tap))
    verdict = packer.arena.take(1, INT64)
    cuts = tuple(map(Cut.of, (c.groups, c.outputs, c.inputs), (1, width, inputs)))
    job, cycles = (
        _Job(cuts, panel, tuple(passes), weights, verdict, packer.scratch.take(2, INT64)),
        c.groups * group / 2,
    )
    packer.stages += [
        Stage(_acquit, verdict, 1, 0),
        Stage(_transform_weights, job, math.prod(cut.blocks for cut in cuts), cycles),
    ]
    packer.key.append(
        (c.dtype, width, c.weights.strides, tuple((axis.cook_toom, axis.stride, axis.walk.taps) for axis in axes))
    )
    return Transformed(weights, verdict, layout.strides[2 * rank - 1])
