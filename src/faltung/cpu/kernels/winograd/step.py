"""The tile step: transform the patch, multiply at each point, and collect the outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import INT64
from faltung.core.operand import Operand
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, round_up, where
from faltung.cpu.kernels.direct import ProductScheme, ProductStep
from faltung.cpu.kernels.winograd.filters import Panel, Transformed, plan_transformed
from faltung.cpu.kernels.winograd.tiling import Nest, passes_over_weights
from faltung.cpu.steps.blocking import weight_traffic
from faltung.cpu.steps.copy import padded_pitch
from faltung.cpu.steps.offsets import Offsets, Positions, outer_sum
from faltung.cpu.steps.pack import Patch, Runs
from faltung.cpu.steps.product import Product, Stride, Tile, multiply, unrolled
from faltung.cpu.steps.scheme import Layout, Scheme
from faltung.cpu.steps.screen import GROUP, Places, unfit_samples
from faltung.cpu.steps.sweep import Block
from faltung.cpu.steps.transform import AxisPass, Repeat, transform
from faltung.cpu.steps.weights import Packer, Weights

# The estimate is about this much more hopeful than that of `direct`, by the clock.
_PREMIUM = 1.22
# A saving of a few microseconds does not repay compiling three times as many routines.
_WORTHWHILE_CYCLES = 100_000


class Fallback(NamedTuple):
    """The defining sum, on the same patch, for blocks that fail the screening."""

    places: Places
    verdict: Pointer
    weights_verdict: Pointer
    panel: Panel
    positions: Positions
    step: ProductStep

    def __call__(self, k: Kernel, block: Block) -> None:
        self.panel.load(k, [*block.firsts, 0], [1, block.outputs, block.channels])
        positions = self.positions.of_box(k, block.counts)
        self.step(k, block._replace(weights=self.panel.view, positions=positions, bias=None))
        if block.bias:  # Apart, so that the product is the very routine that the transformed tiles use.
            for position, phase in k.grid([positions.length, self.step.phase_count]):
                sums = block.sums.pointer + (positions.pair(position)[1] + self.step.phases[3 * phase + 2])
                for at in k.range(0, block.outputs, k.lanes(sums.dtype)):
                    sums[at] = sums.vector(at) + block.bias.pointer.vector(at)


class WinogradStep(NamedTuple):
    tile: Tile
    axes: tuple[tuple[Index, Index, Index], ...]
    """The grain, the grids, and the tiles that the pieces read beyond those with outputs."""
    spread: tuple[AxisPass, ...]
    collect: tuple[AxisPass, ...]
    samples: Pointer
    products: Pointer
    tiles: Positions
    """Into the transformed samples and into the products."""
    points: Offsets
    """Likewise, for each point and output phase, in the order of the weights."""
    point_weights: Index
    outputs: Offsets
    steps: Offsets
    stride: Stride
    fallback: Fallback

    def __call__(self, k: Kernel, block: Block) -> None:
        fallback, tiles = (
            self.fallback,
            [ceil_div(count, axis[0]) for count, axis in zip(block.counts, self.axes, strict=True)],
        )
        with k.when(block.fresh):
            fallback.verdict[0] = where(unfit_samples(k, block.patch.pointer, fallback.places, fallback.verdict), 1, 0)
        for case in k.cases((fallback.verdict[0] | fallback.weights_verdict[0]) == 0, True):
            if case == 1:
                fallback(k, block)
                continue
            with k.when(block.fresh):
                read = [count + axis[2] for count, axis in zip(tiles, self.axes, strict=True)]
                transform(k, _over(self.spread, read), block.patch.pointer, self.samples)
            rows = self.tiles.of_box(k, [count * axis[1] for count, axis in zip(tiles, self.axes, strict=True)])
            columns = self.outputs.part(0, ceil_div(block.outputs, k.lanes(self.samples.dtype)))
            for point in k.range(self.points.length, nonempty=True):
                in_samples, in_products = self.points.pair(point)
                operands = (
                    self.samples + in_samples,
                    block.weights.pointer + point * self.point_weights,
                    self.products + in_products,
                )
                multiply(k, self.tile, Product(*operands, rows, columns, self.steps, self.stride, add=0))
            *outer, last = _over(self.collect, tiles)
            collect = *outer, last._replace(length=block.outputs)
            transform(k, collect, self.products, block.sums.pointer, block.bias and block.bias.pointer)


def _over(passes: Sequence[AxisPass], tiles: Sequence[Index]) -> tuple[AxisPass, ...]:
    return tuple(axis._replace(tiles=axis.tiles._replace(times=n)) for axis, n in zip(passes, tiles, strict=True))


class WinogradScheme(Scheme):
    along_channels = patch_channels_last = True
    can_finish = False
    whole_patches = True
    # Everything is read in long runs, which the last-level cache delivers as fast as they are used (on Zen 3).
    cache_bytes = 1280 << 10
    _transformed: Transformed

    def __init__(self, nest: Nest, tile: Tile) -> None:
        super().__init__(nest.c)
        self.nest, self.tile = nest, tile
        self.grains, self.output_grain, self.run_grain = (
            [axis.grain for axis in nest.axes],
            tile.columns * nest.c.lanes,
            tile.rows,
        )
        self.grids = math.prod(axis.grids for axis in nest.axes)

    def runs(self, extents: Sequence[int]) -> list[Runs]:
        return [Runs(1, 1, axis.samples(extent), 1) for axis, extent in zip(self.nest.axes, extents, strict=True)]

    def output_step(self, groups: int, outputs: int, channels: int, positions: int) -> int:
        return min(outputs, self.output_grain)

    def scratch_bytes(self, outputs: int, entries: int, runs: Sequence[Runs]) -> int:
        c, phases = self.c, math.prod(axis.input_phases for axis in self.nest.axes)
        tiles = math.prod(
            r.length // (a.scheme.outputs * a.walk.down) for r, a in zip(runs, self.nest.axes, strict=True)
        )
        return int(
            self.nest.points
            * (tiles * phases * round_up(c.inputs, c.lanes) + entries * self.grids * c.phases * outputs)
            * c.dtype.itemsize
        )

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        screening = math.prod(axis.length for axis in runs) * channels * (0.1 + 4 / max(channels, GROUP))
        return float(groups * (self.nest.cycles(self.tile, entries * self.grids, outputs) + screening))

    @property
    def weight_bytes(self) -> int:
        return self.nest.weight_bytes

    @cached_property
    def cost(self) -> float:
        """Blocks hold few tiles, so the weights are read more often than once."""
        passes = passes_over_weights(math.prod(map(ceil_div, self.c.positions, self.grains)) * self.grids)
        return _WORTHWHILE_CYCLES + _PREMIUM * (
            super().cost + weight_traffic(self.weight_bytes, passes) - weight_traffic(self.weight_bytes, 1)
        )

    def packing_cycles(self) -> float:
        return self.nest.packing_cycles

    def weights(self, packer: Packer) -> Weights:
        self._transformed = plan_transformed(packer, self.nest, self.output_grain)
        return self._transformed.weights

    def tile_step(self, layout: Layout) -> WinogradStep:
        c, axes, arena, patch, width = self.c, self.nest.axes, layout.arena, layout.source, self.output_grain
        assert isinstance(patch, Patch)
        tiles, channels = list(map(ceil_div, layout.extents, self.grains)), round_up(c.inputs, c.lanes)
        # Samples: (*points, then for each axis its tiles and their grids or phases, channel).
        shape = [n for a, t in zip(axes, tiles, strict=True) for n in (t + a.pieces - 1, a.grids * a.input_phases)]
        at_point = Operand.dense(
            [*shape, channels if channels <= 2 * c.lanes else padded_pitch(channels, c.dtype)], c.dtype
        )
        points = Operand.dense([*(a.scheme.products for a in axes), padded_pitch(at_point.size, c.dtype)], c.dtype)
        # Products: (for each axis its tiles, their grids or phases, and its points; output).
        shape = [n for a, t in zip(axes, tiles, strict=True) for n in (t, a.grids * a.walk.up, a.scheme.products)]
        products = Operand.dense([*shape, width], c.dtype)

        spread, collect, rows, in_points, in_phases, in_slots = [], [], [], [], [], []
        for number, axis in enumerate(axes):
            scheme, last, spacing = axis.scheme, number == len(axes) - 1, axis.grids * axis.stride
            sample, output = patch.view.strides[1 + number], layout.sums.strides[2 + number]
            (tile, phase), point = at_point.strides[2 * number : 2 * number + 2], points.strides[number]
            product_tile, product_phase, product_point = products.strides[3 * number : 3 * number + 3]
            pitch = padded_pitch(max(sample, product_point) + c.lanes, c.dtype)
            between = arena.take(scheme.products * pitch, c.dtype) if scheme.products > 1 and not last else None
            apart = axis.grids * axis.walk.down * sample
            repeats = Repeat(0, scheme.outputs * apart, tile), Repeat.of(axis.grids * axis.input_phases, sample, phase)
            spread.append(
                AxisPass(scheme, "samples", *repeats, apart, point, channels if last else sample, between, pitch)
            )
            apart = spacing // axis.walk.down * output
            repeats = (
                Repeat(0, product_tile, scheme.outputs * apart),
                Repeat.of(axis.grids * axis.walk.up, product_phase, output),
            )
            collect.append(AxisPass(scheme, "collect", *repeats, product_point, apart, product_point, between, pitch))
            rows.append((tile // axis.grids, product_tile // axis.grids))
            in_points.append((np.arange(scheme.products) * point, np.arange(scheme.products) * product_point))
            # Taps in the order of their samples serve the phases from the last to the first.
            in_phases.append((np.zeros(axis.walk.up), np.arange(axis.walk.up)[::-1] * product_phase))
            slots = np.arange(axis.slots)
            in_slots.append(slots // axis.input_phases * tile + slots % axis.input_phases * phase)

        steps, vectors = outer_sum([*in_slots, np.arange(c.inputs)]), np.arange(0, width, c.lanes)
        in_weights = np.arange(len(steps)) * width
        stride = unrolled(steps, in_weights, (False, True))
        counts = [count * axis.grids for count, axis in zip(tiles, axes, strict=True)]
        fitted = replace(self.tile if c.is_stream else self.tile.fitted(math.prod(counts)), streams=True)
        return WinogradStep(
            fitted,
            tuple((axis.grain, axis.grids, axis.pieces - 1) for axis in axes),
            tuple(spread),
            tuple(collect),
            arena.take(points.size, c.dtype),
            arena.take(products.size, c.dtype),
            Positions.plan(arena, counts, [1] * len(axes), rows),
            Offsets.of(*map(outer_sum, zip(*in_points, *in_phases, strict=True))),
            self._transformed.phase_stride,
            Offsets.of(vectors, vectors),
            Offsets.of(steps[:: stride.steps], in_weights[:: stride.steps]),
            stride,
            self._fallback(layout, patch, fitted),
        )

    def _fallback(self, layout: Layout, patch: Patch, tile: Tile) -> Fallback:
        c, arena = self.c, layout.arena
        pixel = patch.view.strides[-1]
        size = math.prod(axis.length for axis in patch.runs) * pixel
        places = (
            Places(size - pixel + c.inputs, c.inputs, pixel)
            if pixel > c.inputs or pixel >= GROUP
            else Places(size, min(size, GROUP), GROUP)
        )
        panel = Panel.plan(arena, self.nest, self.output_grain, c.inputs)
        direct = ProductScheme(c, along_channels=True)
        step = direct.tile_step(layout._replace(weights=Weights(panel.view, self.output_grain)))
        positions = Positions.plan(arena, layout.extents, direct.grains, layout.position_strides)
        step = step._replace(tile=tile)
        return Fallback(places, arena.take(2, INT64), self._transformed.verdict, panel, positions, step)
