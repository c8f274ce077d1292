"""A correlation's input as a microkernel sees it: packed into a patch, or in place."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.symbolic import Index, surely
from faltung.cpu.blocks.blocking import traffic
from faltung.cpu.blocks.correlation import Correlation, is_channels_last
from faltung.cpu.blocks.pack import Patch, Runs, plan_patch
from faltung.cpu.jit import Pointer
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.memory import Arena


class Taps(NamedTuple):
    """Some taps of one axis, with an array of their offsets in the weights and one of those in the patch."""

    numbers: range
    in_weights: Any
    in_patch: Any


def view_of(source: Patch | View) -> View:
    return source.view if isinstance(source, Patch) else source


def tap_offsets(c: Correlation, source: Patch | View, tap_strides: Sequence[int], axis: int, taps: range) -> Taps:
    dim, numbers = c.dims[axis], np.arange(taps.start, taps.stop, taps.step)
    shifts = dim.offset(numbers)
    in_patch = source.offsets(axis, shifts) if isinstance(source, Patch) else shifts * source.strides[axis + 1]
    return Taps(taps, numbers * tap_strides[axis], in_patch)


def position_strides(c: Correlation, source: Patch | View) -> list[Index]:
    """How far apart neighbouring positions lie in the patch, along each axis."""
    if isinstance(source, View):
        return [stride * dim.down for stride, dim in zip(source.strides[1:], c.dims, strict=True)]
    steps = (dim.down // runs.step for dim, runs in zip(c.dims, source.runs, strict=True))
    return [stride * step for stride, step in zip(source.view.strides[1:], steps, strict=True)]


def plan_source(
    arena: Arena,
    c: Correlation,
    channels: int,
    runs: Sequence[Runs],
    extents: Sequence[Index],
    channels_last: bool,
    defined: bool = False,
    fill: Pointer | None = None,
) -> Patch:
    """Lay out the patch of a block. With `defined`, it holds padding even where no output needs any."""
    whole = [
        surely(extent >= dim.positions) and surely(dim.low >= 0) and bool(dim.low < dim.samples - axis.last)
        for dim, extent, axis in zip(c.dims, extents, runs, strict=True)
    ]
    return plan_patch(
        arena,
        c.source,
        [dim.samples for dim in c.dims],
        channels,
        runs,
        c.dot.operands,
        channels_last=channels_last,
        whole=[channels == c.groups * c.inputs, *whole],
        padded=defined or c.is_padded,
        mode="zeros" if c.has_border else c.problem.padding_mode,
        fill_value=fill or c.problem.fill,
        prologue=c.prologue,
        operands=c.prologue_operands,
    )


def pack_cycles(c: Correlation, channels: int, runs: Sequence[Runs], channels_last: bool) -> float:
    samples = channels * math.prod(axis.samples for axis in runs)
    spans = [min(axis.samples, dim.samples) for axis, dim in zip(runs, c.dims, strict=True)]
    gathers = channels_last != is_channels_last(c.source) or (not channels_last and runs[-1].step > 1)
    rows, copies = samples / (channels if channels_last else runs[-1].length), math.prod(axis.number for axis in runs)
    moving = traffic([channels, *spans], c.source.strides, c.source.pointer.dtype.itemsize)
    return float(moving + samples / c.lanes * (2.5 if gathers else 0.6) + 4 * rows + 60 * copies)
