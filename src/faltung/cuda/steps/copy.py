"""Copies into scratch, which give an operand the type and the layout that a kernel reads fastest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.tensor import TensorDesc
from faltung.cuda.language import VECTOR_BYTES, Fixed, ceil_div, jit, power_of_two
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.tiling import Tiling, orientation, own_tile, row_lanes, tile_at
from faltung.cuda.steps.views import DeviceView, element, read, write

_TILE_ELEMENTS = 2048


class CopyJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView
    source_channels: Fixed[int]
    source_along_channels: Fixed[bool]


@jit
def copy_tiles(source: tl.tensor, result: tl.tensor, job: CopyJob) -> None:
    """Read along the source's innermost axis and write along the result's. A group's added channels are zero."""
    tile = tile_at(job.tiling, tl.program_id(0), job.source_along_channels)
    pointers = element(source, job.source, tile.item, tile.group * job.source_channels + tile.channel, tile.positions)
    values = read(pointers, tile.live_rows & (tile.channel < job.source_channels))
    if job.source_along_channels != job.tiling.along_channels:
        values = tl.trans(values)
    tile = own_tile(job.tiling)
    channel = tile.group * job.tiling.channels + tile.channel
    write(element(result, job.result, tile.item, channel, tile.positions), values, tile.live)


def _flat(buffer: DeviceBuffer) -> DeviceBuffer | None:
    """With its positions as one axis, if they are evenly spaced."""
    shape, strides, _ = buffer.operand
    if any(strides[axis] != strides[axis + 1] * shape[axis + 1] for axis in range(2, len(shape) - 1)):
        return None
    return buffer.viewed((*shape[:2], math.prod(shape[2:])), (*strides[:2], strides[-1]))


def copy(program: CudaProgram, source: DeviceBuffer, result: DeviceBuffer, groups: int = 1) -> DeviceBuffer:
    flat = _flat(source), _flat(result)
    plain, target = (flat[0], flat[1]) if flat[0] and flat[1] else (source, result)
    width, lanes = min(power_of_two(result.shape[1] // groups), 32), row_lanes(plain)
    tiling = Tiling.of(target, tile=(_TILE_ELEMENTS // max(width, 4), width), groups=groups, lanes=lanes)
    job = CopyJob(
        tiling, DeviceView.of(plain, lanes), DeviceView.of(target), source.shape[1] // groups, orientation(plain)
    )
    program.launch(copy_tiles, tiling.programs, (plain, target), job, cycles=tiling.cycles(10 / lanes + 2))
    return result


def channels_last(shape: Sequence[int], dtype: DType) -> TensorDesc:
    return TensorDesc.dense(shape, dtype, (0, *range(2, len(shape)), 1))


def whole_vectors(channels: int, dtype: DType) -> int:
    lanes = VECTOR_BYTES // dtype.itemsize
    return ceil_div(channels, lanes) * lanes


def vectorised(program: CudaProgram, buffer: DeviceBuffer, dtype: DType, groups: int = 1) -> DeviceBuffer:
    """`buffer` in `dtype`, with each group's channels in whole 16-byte vectors. It is copied only if need be."""
    outer, channels, *sizes = buffer.shape
    padded = groups * whole_vectors(channels // groups, dtype)
    view = DeviceView.of(buffer)
    same_bits = buffer.dtype == dtype or (buffer.dtype.kind, dtype.kind, buffer.dtype.itemsize) == ("u", "i", 1)
    if same_bits and padded == channels and view.inner == 1 and view.unit * dtype.itemsize == VECTOR_BYTES:
        return buffer
    result = program.scratch(channels_last((outer, padded, *sizes), dtype), buffer.constant)
    return copy(program, buffer, result, groups)
