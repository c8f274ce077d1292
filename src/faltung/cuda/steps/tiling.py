"""How programs share out an array of shape (N, C, *sizes): each takes a tile of rows by channels.

A row is an item of the batch and a position. Where a result has stride phases, all rows of a tile are of one phase,
so that they have the same taps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import DType
from faltung.cuda.device import LANES
from faltung.cuda.language import THREADS_PREFER_LAST_AXIS, VECTOR_BYTES, Fixed, ceil_div, index_type, jit, power_of_two
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.views import Multiple, Radix, lies_along_channels, size_of, split, unravel

# With four warps a thread has eight elements: one 16-byte load of a half type.
_TILE_ELEMENTS = 1024
_TILE_CHANNELS = 64


class Tiling(NamedTuple):
    batch: int
    sizes: tuple[int, ...]
    places: tuple[Radix, ...]
    """The strips of one phase. Along the last axis they are counted in vectors of `lanes`."""
    channels: Multiple
    """The channels of one group. No tile spans two groups."""
    channel_blocks: Radix
    """The tiles that cover those channels."""
    phases: Fixed[tuple[int, ...]]
    strips: Fixed[tuple[int, ...]]
    """The neighbours of one phase that a row stands for, along each axis."""
    lanes: Fixed[int]
    """So many rows are adjacent in memory and begin at a multiple of that, which lets one instruction move them."""
    groups: Fixed[int]
    known_channels: Fixed[int]
    """`channels` as a constant, or 0. A program that takes strips is so short that it pays to compile them in."""
    tile_rows: Fixed[int]
    tile_channels: Fixed[int]
    along_channels: Fixed[bool]
    """Whether the channels are a tile's last axis, and the rows its first."""
    index_type: Fixed[DType]

    @staticmethod
    def of(
        buffer: DeviceBuffer,
        phases: Sequence[int] | None = None,
        tile: tuple[int, int] | None = None,
        groups: int = 1,
        elements: int = _TILE_ELEMENTS,
        strips: Sequence[int] | None = None,
        lanes: int = 1,
    ) -> "Tiling":
        """Tile a buffer. Without a `tile`, one of so many `elements` is laid along its innermost axis."""
        batch, channels, *sizes = buffer.shape
        known_channels = channels // groups if strips else 0
        phases, strips = tuple(phases or [1] * len(sizes)), tuple(strips or [1] * len(sizes))
        if tile is None:
            along_channels = lies_along_channels(buffer)
            width = _tile_width(channels // groups) if along_channels else 1
            tile = (elements // width if along_channels else elements // 2), width
        steps = [phase * strip for phase, strip in zip(phases, strips, strict=True)]
        *outer, last = places = list(map(ceil_div, sizes, steps))
        index = index_type(batch * math.prod(places) * math.prod(steps), channels)
        radices = tuple(map(Radix.of, (*outer, last // lanes)))
        return Tiling(
            batch=batch,
            sizes=tuple(sizes),
            places=radices,
            channels=Multiple.of(channels // groups),
            channel_blocks=Radix.of(ceil_div(channels // groups, tile[1])),
            phases=phases,
            strips=strips,
            lanes=lanes,
            groups=groups,
            known_channels=known_channels,
            tile_rows=tile[0],
            tile_channels=tile[1],
            along_channels=orientation(buffer),
            index_type=index,
        )

    @property
    def rows(self) -> int:
        return self.batch * math.prod(radix.size for radix in self.places) * self.lanes

    @property
    def programs(self) -> int:
        columns = self.groups * self.channel_blocks.size
        return ceil_div(self.rows, self.tile_rows) * math.prod(self.phases) * columns

    def cycles(self, instructions: float) -> float:
        """The time of one program that spends so many instructions on each element."""
        return self.tile_rows * self.tile_channels * math.prod(self.strips) * instructions / LANES


def orientation(buffer: DeviceBuffer) -> bool:
    """The `along_channels` under which neighbouring threads meet neighbouring elements of `buffer`."""
    return lies_along_channels(buffer) or not THREADS_PREFER_LAST_AXIS


def row_lanes(buffer: DeviceBuffer) -> int:
    """The `lanes` that a buffer's last axis allows: a whole vector, half or 1, since each is a compilation."""
    (*_, length), (*outer, step), dtype = buffer.operand
    lanes = math.gcd(VECTOR_BYTES // dtype.itemsize, length, *outer) if step == 1 else 1
    return lanes if 2 * lanes * dtype.itemsize >= VECTOR_BYTES else 1


def _tile_width(channels: int) -> int:
    """The widest tile that leaves few lanes idle."""
    width = min(power_of_two(channels), _TILE_CHANNELS)
    while width > 16 and -channels % width > channels // 8:
        width //= 2
    return width


class CudaTile(NamedTuple):
    """A program's part of a tiling. What varies by row and what varies by channel broadcast to the tile's shape."""

    item: tl.tensor
    group: tl.tensor
    channel: tl.tensor
    """The channels, counted within the group."""
    positions: tl.tuple
    places: tl.tuple
    phases: tl.tuple
    live_rows: tl.tensor
    live_channels: tl.tensor
    live: tl.tensor


@jit
def span(block: tl.tensor, size: tl.constexpr, across: tl.constexpr) -> tl.tensor:
    """The indices of a block, as a matrix of one row if `across`, else of one column."""
    indices = block * size + tl.arange(0, size)
    return tl.expand_dims(indices, 0 if across else 1)


@jit
def rows_at(tiling: Tiling, block: tl.tensor, across: tl.constexpr) -> tl.tuple:
    """The item of each row of a block, and its place along each axis."""
    rows = span(block, tiling.tile_rows, across)
    if tiling.lanes > 1:
        item, indices = split(rows // tiling.lanes, tiling.places)
    else:
        item, indices = split(rows, tiling.places)
    places = ()  # type: tl.tuple
    for axis in tl.static_range(len(indices)):
        if tiling.lanes > 1 and axis == len(indices) - 1:
            places = places + (indices[axis] * tiling.lanes + rows % tiling.lanes,)
        else:
            places = places + (indices[axis] * tiling.strips[axis],)
    return item, places


@jit
def tile_of(
    tiling: Tiling, block: tl.tensor, column: tl.tuple, phases: tl.tuple, along_channels: tl.constexpr
) -> CudaTile:
    """The tile of a block of rows. `column` has its group, and the block of its channels."""
    channel = span(column[1], tiling.tile_channels, along_channels)
    item, places = rows_at(tiling, block, not along_channels)
    live_rows = item < tiling.batch
    live_channels = channel < (tiling.known_channels if tiling.known_channels > 0 else size_of(tiling.channels))
    positions = ()  # type: tl.tuple
    for axis in tl.static_range(len(places)):
        if tiling.phases[axis] > 1:
            positions = positions + (places[axis] * tiling.phases[axis] + phases[axis],)
            live_rows = live_rows & (positions[axis] < tiling.sizes[axis])
        else:
            positions = positions + (places[axis],)
    live = live_rows & live_channels
    return CudaTile(item, column[0], channel, positions, places, phases, live_rows, live_channels, live)


@jit
def tile_at(tiling: Tiling, program: tl.tensor, along_channels: tl.constexpr) -> CudaTile:
    program = tl.cast(program, tiling.index_type)
    if tiling.known_channels > 0:
        blocks = (tiling.known_channels + tiling.tile_channels - 1) // tiling.tile_channels
        rest, channel_block = unravel(program, (blocks,))
    else:
        rest, channel_block = split(program, (tiling.channel_blocks,))
    rest, group = unravel(rest, (tiling.groups,))
    block, phases = unravel(rest, tiling.phases)
    return tile_of(tiling, block, group + channel_block, phases, along_channels)


@jit
def array_channel(tiling: Tiling, tile: CudaTile) -> tl.tensor:
    """The channels of a tile, counted over all groups."""
    return tile.group * size_of(tiling.channels) + tile.channel


@jit
def neighbour(tiling: Tiling, tile: CudaTile, axis: tl.constexpr, number: tl.constexpr) -> CudaTile:
    """The tile that holds this element of each row's strip."""
    positions, rows = moved(tile.positions, axis, number * tiling.phases[axis]), tile.live_rows
    if number > 0:
        rows = rows & (positions[axis] < tiling.sizes[axis])
    live = rows & tile.live_channels
    return CudaTile(
        tile.item, tile.group, tile.channel, positions, tile.places, tile.phases, rows, tile.live_channels, live
    )


@jit
def moved(indices: tl.tuple, axis: tl.constexpr, distance: tl.tensor) -> tl.tuple:
    shifted = ()  # type: tl.tuple
    for each in tl.static_range(len(indices)):
        shifted = shifted + (indices[each] + distance if each == axis else indices[each],)
    return shifted


@jit
def own_tile(tiling: Tiling) -> CudaTile:
    return tile_at(tiling, tl.program_id(0), tiling.along_channels)


@jit
def in_item(tile: CudaTile, item: tl.tensor) -> CudaTile:
    rows, channels = tile.live_rows, tile.live_channels
    return CudaTile(item, tile.group, tile.channel, tile.positions, tile.places, tile.phases, rows, channels, tile.live)
