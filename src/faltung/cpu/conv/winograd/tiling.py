"""How each axis is cut into Cook-Toom tiles, and the choice among the ways.

Every axis becomes a plain filter of stride 1. A dilation interleaves separate grids of tiles. A stride deals the
inputs into phases that act as more channels, and a transposed stride has phases that act as more outputs. A long
filter is cut into pieces as long as a tile, so that a piece finds its samples already transformed, one tile on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.problem import Pass
from faltung.cpu.blocks.blocking import MAX_SCRATCH_BYTES, overlapped, weight_traffic
from faltung.cpu.blocks.correlation import Correlation, Dim
from faltung.cpu.jit import Index, ceil_div, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.cook_toom import MAX_PRODUCTS, MAX_WHOLE_PRODUCTS, CookToom
from faltung.cpu.micro.gemm import KC, Tile

# Each further phase of a transposed layer slows it by this share, as a block's sums outgrow the cache.
_PHASE_PREMIUM = 0.005
# A saving of some microseconds does not repay compiling three times as many routines.
WORTHWHILE_CYCLES = 200_000
# The share of the promised 1e-5 in float32. The estimate is the mean over a tile's outputs, on random data.
_MAX_ERROR = 4.5e-6
# This makes `Nest.worst_error` four times the worst error seen, on patterns repeated in up to 256 channels.
_ERROR_MARGIN = 8
_MAX_POINTS = 256
# The tiles in a block, over which one pass through the weights is shared. Fewer fit if they have many values.
_TYPICAL_TILES = 30
_TYPICAL_BYTES = 2 << 20
# A block may outgrow the second-level cache: the third delivers its long runs in time (on Zen 3).
LARGEST_CACHED_BLOCK = 1280 << 10


@dataclass(frozen=True)
class AxisTiling:
    """One axis of a correlation, cut into the tiles of one Cook-Toom transform."""

    dim: Dim
    cook_toom: CookToom

    @cached_property
    def stride(self) -> int:
        return self.dim.up * self.dim.down

    @cached_property
    def grids(self) -> int:
        return abs(self.dim.shift_step)

    @cached_property
    def phase_taps(self) -> int:
        return -(-self.dim.taps // self.stride)

    @cached_property
    def pieces(self) -> int:
        return -(-self.phase_taps // self.cook_toom.taps)

    @cached_property
    def input_phases(self) -> int:
        return min(self.dim.down, self.dim.taps)

    @cached_property
    def slots(self) -> int:
        """The pairs of a piece and an input phase that hold any taps."""
        return self.dim.taps if self.cook_toom.taps == self.dim.up == 1 else self.pieces * self.input_phases

    @cached_property
    def padded_taps(self) -> int:
        return self.pieces * self.cook_toom.taps * self.stride

    @cached_property
    def tap_places(self) -> range:
        """Where the filter lies among the padded taps, which are in the order of their samples."""
        if self.dim.shift_step > 0:
            return range(self.dim.taps)
        return range(self.phase_taps * self.stride)[::-1][: self.dim.taps]

    def live_slots(self, point: int, output_phase: int) -> tuple[int, ...]:
        """Return the slots whose weight is not always zero. The points 0 and infinity see one tap, maybe padding."""
        taps = self.cook_toom.taps
        if taps == self.dim.up == 1:
            return tuple(range(self.slots))
        seen = [0] if point == 0 else [taps - 1] if point == self.cook_toom.products - 1 else range(taps)
        pairs = (divmod(slot, self.input_phases) for slot in range(self.slots))
        firsts = (piece * taps * self.stride + phase + output_phase for piece, phase in pairs)
        return tuple(n for n, at in enumerate(firsts) if any(at + tap * self.stride in self.tap_places for tap in seen))

    @cached_property
    def mean_slots(self) -> float:
        """The mean length of `live_slots`. A piece lacks a product for each of its ends that is padding."""
        if self.cook_toom.taps == 1:
            return self.dim.taps / self.dim.up
        if self.padded_taps == self.dim.taps:
            return self.slots
        ends = [
            len(self.live_slots(n, phase)) for n in (0, self.cook_toom.products - 1) for phase in range(self.dim.up)
        ]
        return (sum(ends) / self.dim.up + (self.cook_toom.products - 2) * self.slots) / self.cook_toom.products

    @cached_property
    def multiple(self) -> int:
        """The positions that one tile of each grid covers."""
        return self.cook_toom.results * self.grids

    def samples(self, extent: Index) -> Index:
        """The inputs that whole tiles over `extent` positions read."""
        tiles = ceil_div(extent, self.multiple) + self.pieces - 1
        return (tiles * self.cook_toom.results + self.cook_toom.taps - 1) * self.grids * self.dim.down


def _tilings(dim: Dim, longest: int, exact: bool) -> list[AxisTiling]:
    """List an axis's tilings: none, whole filters and pieces. Of tiles that take equally many steps, only the least."""
    plain = AxisTiling(dim, CookToom(1, 1, exact))
    taps, length = plain.phase_taps, ceil_div(dim.positions, plain.grids)
    sizes = [
        n for n in range(2, longest - taps + 2) if n == 2 or dim.loose or ceil_div(length, n) < ceil_div(length, n - 1)
    ]
    whole = [CookToom(size, taps, exact) for size in sizes if taps > 1]
    pieces = [CookToom(size, size, exact) for size in range(2, min(taps, (longest + 1) // 2 + 1))]
    return [plain, *(AxisTiling(dim, each) for each in (*whole, *pieces))]


@dataclass(frozen=True)
class Nest:
    """A tiling for each axis of a correlation."""

    c: Correlation
    axes: Sequence[AxisTiling]

    @cached_property
    def points(self) -> int:
        return math.prod(axis.cook_toom.products for axis in self.axes)

    @cached_property
    def slots(self) -> int:
        return math.prod(axis.slots for axis in self.axes)

    @cached_property
    def weight_bytes(self) -> int:
        c = self.c
        outputs = c.groups * round_up(c.outputs, c.lanes)
        return outputs * self.points * c.phases * self.slots * c.inputs * c.dot.weights.itemsize

    @cached_property
    def passes(self) -> tuple[float, float]:
        """Cycles for each tile and vector of channels: to transform its samples, and to collect its outputs."""
        samples = outputs = 0.0
        inputs = math.prod(axis.cook_toom.results * axis.dim.down for axis in self.axes)
        points = self.points * self.c.phases
        for axis in self.axes:
            cook_toom = axis.cook_toom
            if cook_toom.products > 1 or axis is self.axes[-1]:
                inputs = inputs * cook_toom.products // cook_toom.results
                samples += inputs * (1.3 + 0.1 * cook_toom.products)
                outputs += points * (1.0 + 0.1 * cook_toom.results)
                points = points * cook_toom.results // cook_toom.products
        return samples, outputs

    @property
    def least_bytes(self) -> int:
        """Generously, the scratch for one tile of each grid, with its patch, its products and a panel of weights."""
        c, width = self.c, 4 * self.c.lanes
        tile = math.prod(a.cook_toom.products * a.pieces * a.grids * a.stride for a in self.axes)
        panel = math.prod(axis.padded_taps for axis in self.axes) * c.inputs * width
        return (2 * tile * (c.inputs + width) + panel) * c.dtype.itemsize

    @property
    def is_accurate(self) -> bool:
        """Whether floats keep the promised accuracy; or integers fit 16 bits when transformed, and their sums 32."""
        precision, cook_tooms = self.c.precision, [axis.cook_toom for axis in self.axes]
        if not precision.is_quantized:
            return self.error <= _MAX_ERROR
        growth = max(math.prod(each.growth(kind) for each in cook_tooms) for kind in ("samples", "weights"))
        divisor = math.prod(each.matrices().divisor for each in cook_tooms)
        return 255 * growth < 2**15 and (divisor & -divisor) << precision.sum_bits <= 2**31

    @property
    def error(self) -> float:
        terms = KC if self.c.problem.kind is Pass.GRAD_WEIGHT else min(self.slots * self.c.inputs, KC)
        magnification = math.prod(axis.cook_toom.magnification for axis in self.axes)
        return magnification * float(np.finfo(self.c.dtype).eps) * 0.2 * math.sqrt(terms / 2 + 6)

    @property
    def worst_error(self) -> float:
        """A bound on the rounding error of any output, if no product of a sample and a weight exceeds 1.

        It allows for a chain of sums whose errors all lean one way. The factor is measured: see `_ERROR_MARGIN`.
        """
        chain = min(self.slots * self.c.inputs, KC)
        terms = self.c.inputs * math.prod(axis.phase_taps * axis.input_phases for axis in self.axes)
        magnification = math.prod(axis.cook_toom.magnification for axis in self.axes)
        return _ERROR_MARGIN * magnification * float(np.finfo(self.c.dtype).eps) * (chain / 8 + 4) * terms

    def input_transform_cycles(self, tiles: int) -> float:
        """Estimate the cycles to transform one group's samples."""
        return float(tiles * self.passes[0] * (ceil_div(self.c.input_packs, self.c.lanes) + 0.5))

    @cached_property
    def thin_premium(self) -> float:
        """The slowdown for few channels: samples lie in whole vectors, so broadcasts wait for second-level lines."""
        c = self.c
        lines = max(c.lanes / c.input_packs - 1, 0) * c.dtype.itemsize / 64
        return 1 + lines / current_machine().vector_cycles

    def cycles(self, tile: Tile, tiles: int, outputs: int) -> float:
        """Estimate the cycles to multiply one group's transformed samples by cached weights, and to collect."""
        c, vectors = self.c, ceil_div(outputs, self.c.lanes)
        steps = math.prod(axis.mean_slots for axis in self.axes) * c.input_packs
        products = self.points * c.phases * (tile.cycles(tiles, vectors, steps) * self.thin_premium + 20 * vectors)
        return float(products + tiles * self.passes[1] * vectors * 1.7)

    @property
    def packing_cycles(self) -> float:
        """Estimate the weights' transform, unless they are prepared. A large one is written all the way to memory."""
        problem, machine = self.c.problem, current_machine()
        if problem.prepared:
            return 0
        spilt = 0 if problem.kind is Pass.GRAD_WEIGHT else min(2 * self.weight_bytes / machine.shared_bytes, 1)
        return float((problem.w.size + self.weight_bytes / 8) * machine.vector_cycles + 0.4 * spilt * self.weight_bytes)

    @cached_property
    def tiles(self) -> float:
        return self.c.tiles([axis.multiple for axis in self.axes]) * math.prod(axis.grids for axis in self.axes)

    @property
    def _passes_over_weights(self) -> float:
        c = self.c
        samples = math.prod(axis.input_phases for axis in self.axes) * c.input_packs
        values = self.points * (samples + c.phases * min(ceil_div(c.outputs, c.lanes), 4) * c.lanes)
        shared = min(_TYPICAL_TILES, ceil_div(_TYPICAL_BYTES, values * c.dtype.itemsize))
        return 1 if self.tiles < 2 * shared else self.tiles / shared

    def with_traffic(self, arithmetic: float) -> float:
        """Add the memory traffic: of the weights, which every block reads again, and of many phases' sums."""
        traffic = weight_traffic(self.weight_bytes, self._passes_over_weights)
        return overlapped(arithmetic * (1 + _PHASE_PREMIUM * (self.c.phases - 1)), traffic)

    def rough_cycles(self, tile: Tile) -> float:
        c, passes = self.c, self._passes_over_weights
        shared = max(round(self.tiles / passes), 1)
        arithmetic = c.groups * passes * (self.input_transform_cycles(shared) + self.cycles(tile, shared, c.outputs))
        return self.with_traffic(arithmetic * current_machine().vector_cycles + self.packing_cycles)


def best_nest(c: Correlation, tile: Tile) -> Nest | None:
    """Find a quick nest that transforms some axis, is accurate enough and fits, by improving one axis at a time."""
    filtered = sum(dim.taps > dim.up * dim.down for dim in c.dims)
    longest = MAX_WHOLE_PRODUCTS if c.precision.is_quantized else {1: MAX_PRODUCTS, 2: 8}.get(filtered, 6)
    options = [_tilings(dim, longest, c.precision.is_quantized) for dim in c.dims]

    @cache
    def cycles(choice: tuple[int, ...]) -> float:
        nest = Nest(c, [tilings[number] for tilings, number in zip(options, choice, strict=True)])
        allowed = 1 < nest.points <= _MAX_POINTS and nest.is_accurate and nest.least_bytes <= MAX_SCRATCH_BYTES
        return nest.rough_cycles(tile) if allowed else math.inf

    def nearest(products: float) -> tuple[int, ...]:
        return tuple(int(np.argmin([abs(tiling.cook_toom.products - products) for tiling in axis])) for axis in options)

    # No transform, the usual tiles, and small ones, which win where the weights outgrow the cache.
    best, last = min(map(nearest, (1, 5.6, 4)), key=cycles), None
    while best != last:
        last = best
        for axis, tilings in enumerate(options):
            best = min([best, *((*best[:axis], n, *best[axis + 1 :]) for n in range(len(tilings)))], key=cycles)
    return Nest(c, [tilings[n] for tilings, n in zip(options, best, strict=True)]) if cycles(best) < math.inf else None
