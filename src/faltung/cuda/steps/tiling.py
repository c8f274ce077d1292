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
from faltung.cuda.language import THREADS_PREFER_LAST_AXIS, Fixed, ceil_div, index_type, jit, power_of_two
from faltung.cuda.program import Buffer
from faltung.cuda.steps.views import lies_along_channels, unravel

# With four warps a thread has eight elements: one 16-byte load of a half type.
_TILE_ELEMENTS = 1024
_TILE_CHANNELS = 64


class Tiling(NamedTuple):
    batch: int
    sizes: tuple[int, ...]
    places: tuple[int, ...]
    """The positions of one phase."""
    phases: Fixed[tuple[int, ...]]
    groups: Fixed[int]
    channels: Fixed[int]
    """Of one group. No tile spans two."""
    tile_rows: Fixed[int]
    tile_channels: Fixed[int]
    along_channels: Fixed[bool]
    """Whether the channels are a tile's last axis, and the rows its first."""
    index_type: Fixed[DType]

    @staticmethod
    def of(
        buffer: Buffer,
        phases: Sequence[int] | None = None,
        tile: tuple[int, int] | None = None,
        groups: int = 1,
        elements: int = _TILE_ELEMENTS,
    ) -> "Tiling":
        """Without a `tile`, one of so many `elements` is laid along the axis that is innermost in `buffer`."""
        batch, channels, *sizes = buffer.shape
        phases = phases or [1] * len(sizes)
        if tile is None:
            along_channels = lies_along_channels(buffer)
            width = _tile_width(channels // groups) if along_channels else 1
            tile = (elements // width if along_channels else elements // 2), width
        places = tuple(map(ceil_div, sizes, phases))
        index = index_type(batch * math.prod(places) * math.prod(phases), channels)
        return Tiling(
            batch, tuple(sizes), places, tuple(phases), groups, channels // groups, *tile, orientation(buffer), index
        )

    @property
    def rows(self) -> int:
        return self.batch * math.prod(self.places)

    @property
    def programs(self) -> int:
        columns = self.groups * ceil_div(self.channels, self.tile_channels)
        return ceil_div(self.rows, self.tile_rows) * math.prod(self.phases) * columns

    def cycles(self, instructions: float) -> float:
        """The time of one program that spends so many instructions on each element."""
        return self.tile_rows * self.tile_channels * instructions / LANES


def orientation(buffer: Buffer) -> bool:
    """The `along_channels` under which neighbouring threads meet neighbouring elements of `buffer`."""
    return lies_along_channels(buffer) or not THREADS_PREFER_LAST_AXIS


def _tile_width(channels: int) -> int:
    """The widest tile that leaves few lanes idle."""
    width = min(power_of_two(channels), _TILE_CHANNELS)
    while width > 16 and -channels % width > channels // 8:
        width //= 2
    return width


class Tile(NamedTuple):
    """A program's part of a tiling. What varies by row and what varies by channel broadcast to the tile's shape."""

    item: tl.tensor
    group: tl.tensor
    channel: tl.tensor
    """Within the group."""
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
def tile_at(tiling: Tiling, program: tl.tensor, along_channels: tl.constexpr) -> Tile:
    blocks = (tiling.channels + tiling.tile_channels - 1) // tiling.tile_channels
    rest, column = unravel(tl.cast(program, tiling.index_type), (tiling.groups, blocks))
    block, phases = unravel(rest, tiling.phases)
    channel = span(column[1], tiling.tile_channels, along_channels)
    item, places = unravel(span(block, tiling.tile_rows, not along_channels), tiling.places)
    live_rows, live_channels = item < tiling.batch, channel < tiling.channels
    positions = ()  # type: tl.tuple
    for axis in tl.static_range(len(places)):
        positions = positions + (places[axis] * tiling.phases[axis] + phases[axis],)
        if tiling.phases[axis] > 1:
            live_rows = live_rows & (positions[axis] < tiling.sizes[axis])
    live = live_rows & live_channels
    return Tile(item, column[0], channel, positions, places, phases, live_rows, live_channels, live)


@jit
def own_tile(tiling: Tiling) -> Tile:
    return tile_at(tiling, tl.program_id(0), tiling.along_channels)
