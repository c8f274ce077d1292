"""Unfolding windows into columns, and folding columns back. A column's entries go by channel, then by tap."""

import math
from typing import NamedTuple

import triton.language as tl

from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.dims import CudaDim, follow, most_taps, phases_of, steps_of, tap_of, taps_of
from faltung.cuda.steps.epilogue import CudaEpilogue, Output, finish
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, array_channel, own_tile
from faltung.cuda.steps.views import DeviceView, element, ravel, read, write


class UnfoldJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    source: DeviceView
    columns: DeviceView
    group_sources: Fixed[int]


@jit
def unfold_windows(source: tl.tensor, columns: tl.tensor, job: UnfoldJob) -> None:
    """Copy windows into columns. It also writes the zeros of all padding, so nothing is cleared first."""
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    member = tile.channel // taps.total
    positions, real = follow(job.dims, taps, tile.channel, tile.live_rows & (member < job.group_sources))
    values = read(element(source, job.source, tile.item, tile.group * job.group_sources + member, positions), real)
    entry = array_channel(job.tiling, tile)
    write(element(columns, job.columns, tile.item, entry, tile.positions), values, tile.live)


def unfold(
    program: CudaProgram, source: DeviceBuffer, columns: DeviceBuffer, dims: tuple[CudaDim, ...], groups: int = 1
) -> None:
    """Add the launch that unfolds `source` into `columns`, of shape (N, entries, *positions)."""
    tiling = Tiling.of(columns, groups=groups)
    job = UnfoldJob(tiling, dims, DeviceView.of(source), DeviceView.of(columns), source.shape[1] // groups)
    program.launch(unfold_windows, tiling.programs, (source, columns), job, tiling.cycles(10))


class FoldJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    columns: DeviceView
    kernel: Fixed[tuple[int, ...]]
    taps: Fixed[int]
    summation: Summation
    epilogue: CudaEpilogue


@jit
def fold_columns(columns: tl.tensor, bias: tl.tensor, residual: tl.tensor, result: tl.tensor, job: FoldJob) -> None:
    """Each element gathers the entries that lie on it."""
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for number in range(taps.total):
        windows, real = follow(job.dims, taps, number, tile.live)
        entry = tile.channel.to(tl.int64) * job.taps + ravel(
            tap_of(job.dims, taps, steps_of(job.dims, taps, number)), job.kernel
        )
        subtotal += read(element(columns, job.columns, tile.item, entry, windows), real).to(total.dtype)
        total, subtotal = carry(total, subtotal, number, job.summation)
    finish(settle(total, subtotal, job.summation), tile, tile.channel, bias, residual, result, job.epilogue)


def fold(program: CudaProgram, columns: DeviceBuffer, output: Output, dims: tuple[CudaDim, ...]) -> None:
    """Add the launch that folds `columns` into the output, along adjoint `dims`."""
    result, kernel = output.result, tuple(dim.taps for dim in dims)
    tiling = Tiling.of(result, phases_of(dims, result.shape[2:]))
    summation = Summation.of(output.accumulator, result.dtype, most_taps(dims))
    job = FoldJob(tiling, dims, DeviceView.of(columns), kernel, math.prod(kernel), summation, output.epilogue())
    program.launch(fold_columns, tiling.programs, (columns, *output.buffers), job, tiling.cycles(6 * most_taps(dims)))
