"""How each axis is cut into Cook-Toom tiles, and the choice among the ways.

Every axis becomes a plain filter of stride 1. A dilation interleaves separate grids of tiles. A stride deals the
inputs into phases that act as more channels, and a transposed stride has phases that act as more outputs. A long
filter is cut into pieces as long as a tile, so that a piece finds its samples already transformed, one tile on.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faltung.cpu.jit import ceil_div
from faltung.cpu.steps.cook_toom import MAX_PRODUCTS, CookToom
from faltung.cpu.steps.correlation import Correlation, Walk
from faltung.cpu.steps.product import DEPTH, Tile

# Of the promised 1e-5 in float32. The estimate is the mean over a tile's outputs, on random data.
_MAX_ERROR = 4.5e-6
_MAX_POINTS = 256
# The tiles in a block, over which one pass through the weights is shared.
_TYPICAL_TILES = 24
WEIGHT_BYTES_PER_CYCLE = 40


@dataclass(frozen=True)
class Tiling:
    walk: Walk
    scheme: CookToom

    @property
    def stride(self) -> int:
        return self.walk.up * self.walk.down

    @property
    def grids(self) -> int:
        return abs(self.walk.shift_step)

    @property
    def phase_taps(self) -> int:
        return -(-self.walk.taps // self.stride)

    @property
    def pieces(self) -> int:
        return -(-self.phase_taps // self.scheme.taps)

    @property
    def input_phases(self) -> int:
        return min(self.walk.down, self.walk.taps)

    @property
    def slots(self) -> int:
        """The pairs of a piece and an input phase that hold any taps."""
        return self.walk.taps if self.scheme.taps == self.walk.up == 1 else self.pieces * self.input_phases

    @property
    def padded_taps(self) -> int:
        return self.pieces * self.scheme.taps * self.stride

    @property
    def grain(self) -> int:
        """The positions that one tile of each grid covers."""
        return self.scheme.outputs * self.grids

    def samples(self, extent: int) -> int:
        """The inputs that whole tiles over `extent` positions read."""
        tiles = -(-extent // self.grain) + self.pieces - 1
        return (tiles * self.scheme.outputs + self.scheme.taps - 1) * self.grids * self.walk.down


def _tilings(walk: Walk, longest: int) -> Iterator[Tiling]:
    plain = Tiling(walk, CookToom(1, 1))
    yield plain
    taps = plain.phase_taps
    if taps > 1:
        useful = ceil_div(walk.positions, plain.grids)
        yield from (
            Tiling(walk, CookToom(outputs, taps)) for outputs in range(2, min(longest - taps + 1, max(useful, 2)) + 1)
        )
        yield from (Tiling(walk, CookToom(size, size)) for size in range(2, min(taps, (longest + 1) // 2 + 1)))


@dataclass(frozen=True)
class Nest:
    """A tiling for each axis of a correlation."""

    c: Correlation
    axes: Sequence[Tiling]

    @cached_property
    def points(self) -> int:
        return math.prod(axis.scheme.products for axis in self.axes)

    @cached_property
    def slots(self) -> int:
        return math.prod(axis.slots for axis in self.axes)

    @cached_property
    def weights_per_output(self) -> int:
        return self.points * self.c.phases * self.slots * self.c.inputs

    @cached_property
    def _passes(self) -> tuple[float, float]:
        """Cycles for each tile and vector of channels: to transform its samples, and to collect its outputs."""
        samples = outputs = 0.0
        inputs = math.prod(axis.scheme.outputs * axis.walk.down for axis in self.axes)
        points = self.points * self.c.phases
        for axis in self.axes:
            scheme = axis.scheme
            if scheme.products > 1 or axis is self.axes[-1]:
                inputs = inputs * scheme.products // scheme.outputs
                samples += inputs * (1.3 + 0.1 * scheme.products)
                outputs += points * (1.0 + 0.1 * scheme.outputs)
                points = points * scheme.outputs // scheme.products
        return samples, outputs

    @property
    def error(self) -> float:
        terms = min(self.slots * self.c.inputs, DEPTH)
        magnification = math.prod(axis.scheme.magnification for axis in self.axes)
        return magnification * float(np.finfo(self.c.dtype).eps) * 0.2 * math.sqrt(terms / 2 + 6)

    def cycles(self, tile: Tile, tiles: int, outputs: int) -> float:
        """For one group, with its weights in the cache."""
        c, vectors = self.c, ceil_div(outputs, self.c.lanes)
        products = (
            self.points * c.phases * (tile.fitted(tiles).cycles(tiles, vectors, self.slots * c.inputs) + 20 * vectors)
        )
        return float(
            products + tiles * (self._passes[0] * (ceil_div(c.inputs, c.lanes) + 0.5) + self._passes[1] * vectors * 1.3)
        )

    @property
    def packing_cycles(self) -> float:
        c = self.c
        return 0 if c.problem.prepared else c.problem.w.size + 0.45 * c.groups * c.outputs * self.weights_per_output

    @cached_property
    def _tiles(self) -> float:
        """A long axis counts as whole tiles, so that its exact length compiles nothing new."""
        counts = (
            ceil_div(a.walk.positions, a.grain) if a.walk.positions < 96 else a.walk.positions / a.grain
            for a in self.axes
        )
        return float(math.prod(counts) * math.prod(axis.grids for axis in self.axes))

    @property
    def passes_over_weights(self) -> float:
        return 1 if self._tiles < 2 * _TYPICAL_TILES else self._tiles / _TYPICAL_TILES

    def rough_cycles(self, tile: Tile) -> float:
        c, shared = self.c, round(self._tiles / self.passes_over_weights)
        streaming = c.outputs * self.weights_per_output * c.dtype.itemsize / WEIGHT_BYTES_PER_CYCLE
        return float(
            c.groups * self.passes_over_weights * (self.cycles(tile, shared, c.outputs) + streaming)
            + self.packing_cycles
        )


def best_nest(c: Correlation, tile: Tile) -> Nest | None:
    """The quickest that transforms some axis, and is accurate enough."""
    filtered = sum(walk.taps > walk.up * walk.down for walk in c.walks)
    longest = {1: MAX_PRODUCTS, 2: 8}.get(filtered, 6)
    nests = (Nest(c, axes) for axes in itertools.product(*(_tilings(walk, longest) for walk in c.walks)))
    fitting = (nest for nest in nests if 1 < nest.points <= _MAX_POINTS and nest.error <= _MAX_ERROR)
    return min(fitting, key=lambda nest: nest.rough_cycles(tile), default=None)
