"""Copies into scratch, which give an operand the type and the layout that a kernel reads fastest."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.core.tensor import TensorDesc
from faltung.cuda.language import VECTOR_BYTES, Fixed, ceil_div, jit, power_of_two
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.tiling import Tiling, array_channel, orientation, own_tile, row_lanes, tile_at
from faltung.cuda.steps.views import DeviceView, Multiple, element, read, size_of, write

_TILE_ELEMENTS = 2048


class CopyJob(NamedTuple):
    tiling: Tiling
    source: DeviceView
    result: DeviceView
    source_channels: Multiple
    source_along_channels: Fixed[bool]
    rounds: Fixed[bool]


@jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round float32 to 10 bits of fraction. Tensor cores would truncate it, and that bias grows with every layer."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@jit
def copy_tiles(source: tl.tensor, result: tl.tensor, job: CopyJob) -> None:
    """Read along the source's innermost axis and write along the result's. A group's added channels are zero."""
    tile = tile_at(job.tiling, tl.program_id(0), job.source_along_channels)
    channels = size_of(job.source_channels)
    pointers = element(source, job.source, tile.item, tile.group * channels + tile.channel, tile.positions)
    values = read(pointers, tile.live_rows & (tile.channel < channels))
    if job.rounds:
        values = round_to_tf32(values.to(tl.float32))
    if job.source_along_channels != job.tiling.along_channels:
        values = tl.trans(values)
    tile = own_tile(job.tiling)
    channel = array_channel(job.tiling, tile)
    write(element(result, job.result, tile.item, channel, tile.positions), values, tile.live)


def flattened(buffer: DeviceBuffer) -> DeviceBuffer | None:
    """View a buffer with its positions as one axis, if they are evenly spaced."""
    shape, strides, _ = buffer.operand
    moving = [axis for axis in range(2, len(shape)) if shape[axis] != 1] or [len(shape) - 1]
    if any(strides[outer] != strides[inner] * shape[inner] for outer, inner in pairwise(moving)):
        return None
    return buffer.viewed((*shape[:2], math.prod(shape[2:])), (*strides[:2], strides[moving[-1]]))


def copy(
    program: CudaProgram, source: DeviceBuffer, layout: TensorDesc, groups: int = 1, rounds: bool = False
) -> DeviceBuffer:
    """Copy a buffer into new scratch, which nothing else writes to. With `rounds`, the copy is in TF32."""
    result = program.scratch(layout, source.constant)._replace(is_tf32=rounds)
    flat = flattened(source), flattened(result)
    plain, target = (flat[0], flat[1]) if flat[0] and flat[1] else (source, result)
    width, lanes = min(power_of_two(result.shape[1] // groups), 32), row_lanes(plain)
    tiling = Tiling.of(target, tile=(_TILE_ELEMENTS // max(width, 4), width), groups=groups, lanes=lanes)
    views = DeviceView.of(plain, lanes), DeviceView.of(target)
    job = CopyJob(tiling, *views, Multiple.of(source.shape[1] // groups), orientation(plain), rounds)
    cycles = tiling.cycles(10 / lanes + 2)
    program.launch(copy_tiles, tiling.programs, (plain, target), job, cycles, is_copy=True)
    return result


def channels_last(shape: Sequence[int], dtype: DType) -> TensorDesc:
    return TensorDesc.dense(shape, dtype, (0, *range(2, len(shape)), 1))


def whole_vectors(channels: int, dtype: DType) -> int:
    lanes = VECTOR_BYTES // dtype.itemsize
    return ceil_div(channels, lanes) * lanes


def lies_in_vectors(buffer: DeviceBuffer, dtype: DType, groups: int = 1) -> bool:
    """Whether a buffer holds `dtype`, with each group's channels side by side in whole 16-byte vectors."""
    view, channels = DeviceView.of(buffer), buffer.shape[1] // groups
    same_bits = buffer.dtype == dtype or (buffer.dtype.kind, dtype.kind, buffer.dtype.itemsize) == ("u", "i", 1)
    is_aligned = view.inner == 1 and view.unit * dtype.itemsize == VECTOR_BYTES
    return same_bits and is_aligned and whole_vectors(channels, dtype) == channels


def copy_to_vectors(
    program: CudaProgram, buffer: DeviceBuffer, dtype: DType, groups: int = 1, rounds: bool = False
) -> DeviceBuffer:
    """Copy a buffer to channels-last, and pad each group's channels to whole vectors."""
    outer, channels, *sizes = buffer.shape
    padded = groups * whole_vectors(channels // groups, dtype)
    return copy(program, buffer, channels_last((outer, padded, *sizes), dtype), groups, rounds)


def vectorised(program: CudaProgram, buffer: DeviceBuffer, dtype: DType, groups: int = 1) -> DeviceBuffer:
    """Return a buffer that `lies_in_vectors`: the given one if it does, and otherwise a copy."""
    return buffer if lies_in_vectors(buffer, dtype, groups) else copy_to_vectors(program, buffer, dtype, groups)
