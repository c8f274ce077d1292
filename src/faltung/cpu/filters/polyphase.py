"""A change of the sampling rate, which never multiplies an inserted zero.

Vectors run along periods of `down` samples and `up` outputs. A block's samples are dealt into a row for each place in
the period, so that each tap of each phase is one run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faltung.core.algorithm import Sole
from faltung.core.filters import PolyphaseProblem
from faltung.cpu.blocks.blocking import Split, count_blocks, locate
from faltung.cpu.jit import Index, Kernel, Pointer, Value, clamp, routine
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, fill, padded_pitch, plan_route
from faltung.cpu.micro.dot import PLAIN
from faltung.cpu.micro.gemm import KC
from faltung.cpu.micro.offsets import Offsets
from faltung.cpu.micro.stencil import StencilArgs, StencilTile, sum_tile
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region

_BLOCK_BYTES, _TILE = 64 << 10, 8


class _PolyphaseJob(NamedTuple):
    """The arguments of a resampling task. Views have the axes (place in the period, period), after any rows."""

    splits: tuple[Split, Split]
    x: View
    patch: View
    sums: View
    result: View
    routes: tuple[Route, Route]
    places: tuple[Index, Index]
    """The length of a period of samples, and that of a period of outputs."""
    halo: Index
    line: StencilTile
    weights: Pointer
    taps: Offsets
    phases: Offsets
    """The first tap and the number of taps of each phase."""


@routine
def _sum_phases(k: Kernel, job: _PolyphaseJob, periods: Index) -> None:
    lanes = k.lanes(job.weights.dtype)
    for phase in k.range(job.places[1], nonempty=True):
        taps, sums = job.taps.part(*job.phases.pair(phase)), job.sums.at(phase).pointer
        stencil = StencilArgs(job.patch.pointer, job.weights, None, sums, 1, (0,) * 4, taps, (lanes, lanes), (taps,), 0)
        for at in k.range(0, periods, lanes * job.line.vectors, nonempty=True):
            sum_tile(k, job.line, stencil, [0] * 4, at, at)


@routine
def _resample(k: Kernel, task: Value, job: _PolyphaseJob) -> None:
    k.is_glue()
    (row, first), (_, periods) = locate(task, job.splits)
    x, result = (View(view.at(row, 0, first).pointer, view.strides[1:]) for view in (job.x, job.result))
    with k.when(periods < job.splits[1].extent):  # Stale subnormal numbers would slow the spare lanes down.
        fill(k, job.patch.pointer, job.places[0] * job.patch.strides[0], k.constant(0, job.weights.dtype))
    copy(k, job.routes[0], (job.places[0], periods + job.halo), job.patch, x)
    _sum_phases(k, job, periods)
    copy(k, job.routes[1], (job.places[1], periods), result, job.sums)


class Polyphase(Sole):
    name = "polyphase"

    def lower(self, problem: PolyphaseProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        (x, weights, result), up, down, dtype = pointers, problem.up, problem.down, problem.result.dtype
        scratch, lanes = Arena(Region.SCRATCH), current_machine().target.lanes(dtype)
        newest, first_tap = np.divmod(np.arange(up) * down + problem.shift, up)
        counts = np.maximum(-((first_tap - problem.weights.size) // up), 0)
        firsts = np.cumsum(counts) - counts
        phase = np.repeat(np.arange(up), counts)
        back = np.arange(len(phase)) - firsts[phase]
        period, place = np.divmod(newest[phase] - back, down)
        vectors = int(clamp(16 * _BLOCK_BYTES // ((up + down) * lanes * dtype.itemsize), 1, _TILE))
        extent, halo = (
            max(_BLOCK_BYTES // ((up + down) * lanes * vectors * dtype.itemsize), 1) * lanes * vectors,
            int(period.max(initial=0)),
        )
        pitches = padded_pitch(extent + halo, dtype), padded_pitch(extent, dtype)
        patch, sums = (
            View(scratch.take(n * pitch, dtype), (pitch, 1)) for n, pitch in zip((down, up), pitches, strict=True)
        )
        rows, periods = problem.result.shape[0], problem.result.shape[1] // up
        job = _PolyphaseJob(
            (Split.of(rows, 1), Split.of(periods, extent)),
            View(x, (problem.x.strides[0], 1, down)),
            patch,
            sums,
            View(result, (problem.result.strides[0], 1, up)),
            (
                plan_route((down, extent + halo), (patch.strides, (1, down)), (True, False)),
                plan_route((up, extent), ((1, up), sums.strides), (True, False)),
            ),
            (down, up),
            halo,
            StencilTile(PLAIN[dtype], vectors, (1,), along_channels=False, subtotals=bool(counts.max() > 2 * KC)),
            weights,
            Offsets.of(first_tap[phase] + back * up, place * pitches[0] + period),
            Offsets.of(firsts, counts),
        )
        builder.add(Stage(_resample, job, count_blocks(job.splits), problem.flops // lanes + problem.x.size))
