"""The adjoint of a padding mode: each sample collects the gradients of the positions that show it."""

from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.geometry import Axis
from faltung.core.tensor import TensorDesc
from faltung.cuda.language import Fixed, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.copy import channels_last
from faltung.cuda.steps.dims import resolve
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import CudaTile, Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, element, lies_along_channels, read, write


class UnpadJob(NamedTuple):
    tiling: Tiling
    padded: DeviceView
    result: DeviceView
    before: int
    after: int
    axis: Fixed[int]
    mode: Fixed[str]
    summation: Summation


@jit
def _read_at(padded: tl.tensor, job: UnpadJob, tile: CudaTile, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    positions = ()  # type: tl.tuple
    for axis in tl.static_range(len(tile.positions)):
        positions = positions + (position + job.before if axis == job.axis else tile.positions[axis],)
    return read(element(padded, job.padded, tile.item, tile.channel, positions), mask).to(job.summation.dtype)


@jit
def unpad_axis(padded: tl.tensor, result: tl.tensor, job: UnpadJob) -> None:
    tile = own_tile(job.tiling)
    sample, size = tile.positions[job.axis], job.tiling.sizes[job.axis]
    subtotal = _read_at(padded, job, tile, sample, tile.live)
    total = tl.zeros(subtotal.shape, subtotal.dtype)
    for step in range(job.before + job.after):
        position = tl.cast(step, job.tiling.index_type) - job.before
        position = tl.where(position < 0, position, position + size)
        subtotal += _read_at(padded, job, tile, position, tile.live & (resolve(position, size, job.mode) == sample))
        total, subtotal = carry(total, subtotal, step, job.summation)
    total = settle(total, subtotal, job.summation)
    write(element(result, job.result, tile.item, tile.channel, tile.positions), total, tile.live)


def scratch_like(program: CudaProgram, model: DeviceBuffer, sizes: Sequence[int], dtype: DType) -> DeviceBuffer:
    """Scratch with the batch, the channels and the orientation of `model`."""
    layout = channels_last if lies_along_channels(model) else TensorDesc.dense
    return program.scratch(layout((*model.shape[:2], *sizes), dtype))


def unpad(program: CudaProgram, padded: DeviceBuffer, result: DeviceBuffer, axes: Sequence[Axis], mode: str) -> None:
    """Go axis by axis, so that the work grows with the sum of the paddings and not with their product."""
    for index, axis in enumerate(axes):
        if axis.before + axis.after:
            sizes = (*result.shape[2 : index + 3], *padded.shape[index + 3 :])
            target = result if sizes == result.shape[2:] else scratch_like(program, result, sizes, padded.dtype)
            tiling, steps = Tiling.of(target), axis.before + axis.after
            summation = Summation.of(padded.dtype, result.dtype, steps)
            job = UnpadJob(
                tiling, DeviceView.of(padded), DeviceView.of(target), axis.before, axis.after, index, mode, summation
            )
            program.launch(unpad_axis, tiling.programs, (padded, target), job, cycles=tiling.cycles(4 * steps))
            padded = target
