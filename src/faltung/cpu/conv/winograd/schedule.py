"""Planning the tile step: what a block costs, and where its samples and products lie."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import idling
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.schedule import BlockLayout, Schedule
from faltung.cpu.blocks.weights import Packer, Weights
from faltung.cpu.conv.direct import GemmSchedule
from faltung.cpu.conv.winograd.data_transform import DataTransform, PointStrides
from faltung.cpu.conv.winograd.filters import Panel, plan_transformed
from faltung.cpu.conv.winograd.guard import AccuracyGuard, ChannelScales
from faltung.cpu.conv.winograd.step import Fallback, PointProducts, TileGrid, WinogradStep
from faltung.cpu.conv.winograd.tiling import LARGEST_CACHED_BLOCK, WORTHWHILE_CYCLES, Nest
from faltung.cpu.jit import Index, Pointer, ceil_div, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import padded_pitch
from faltung.cpu.micro.gemm import KC, UNROLLINGS, Tile, Unroll, unrolled
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.micro.transform import AxisTransform, Repeat
from faltung.cpu.runtime.memory import Arena, table


def aligned(c: Correlation) -> Correlation:
    return replace(c, dims=tuple(dim.aligned() for dim in c.dims))


class WinogradSchedule(Schedule):
    along_channels = patch_channels_last = whole_patches = divides_positions = True
    can_finish = False

    def __init__(self, nest: Nest, tile: Tile) -> None:
        super().__init__(nest.c)
        self.nest, self.tile = nest, tile
        self.multiples = [axis.multiple for axis in nest.axes]
        self.output_multiple, self.entry_multiple = tile.columns * nest.c.lanes, tile.rows
        self.grids = math.prod(axis.grids for axis in nest.axes)
        self.channels = round_up(nest.c.inputs, nest.c.lanes * nest.c.dot.k_pack)

    def vetoes(self, microkernel: WinogradStep) -> Pointer | None:
        """With whole weights, the guard judges a patch as a whole, and otherwise each tile by itself."""
        return microkernel.fallback.guard.scales.roundable if microkernel.fallback else None

    def adapt(self, c: Correlation) -> Correlation:
        return aligned(super().adapt(c))

    @property
    def _has_small_weights(self) -> bool:
        return self.weight_bytes <= current_machine().block_bytes

    @property
    def cache_bytes(self) -> int:
        """To share large weights among more tiles, a block may outgrow the second-level cache."""
        room = current_machine().linear_block_bytes
        return max(560 << 10, room // 2) if self._has_small_weights else max(LARGEST_CACHED_BLOCK, room)

    def runs(self, extents: Sequence[Index], representative: Sequence[int]) -> list[Runs]:
        return [Runs(1, 1, axis.samples(extent), 1) for axis, extent in zip(self.nest.axes, extents, strict=True)]

    def output_step(self, groups: int, outputs: int, channels: int, positions: int) -> int:
        return min(outputs, self.output_multiple)

    def scratch_bytes(self, outputs: int, entries: int, runs: Sequence[Runs]) -> int:
        axes = zip(runs, self.nest.axes, strict=True)
        read = math.prod(
            run.length // (axis.cook_toom.results * axis.dim.down) * axis.input_phases for run, axis in axes
        )
        at_point = read * self.channels // self.c.dot.k_pack + entries * self.grids * self.c.phases * outputs
        return int(self.nest.points * at_point * self.c.dtype.itemsize)

    def cycles(self, groups: int, outputs: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        return groups * self.nest.cycles(self.tile, entries * self.grids, outputs)

    def patch_cycles(self, groups: int, channels: int, entries: int, runs: Sequence[Runs]) -> float:
        c = self.c
        # The guard measures a window at every sample, whatever the stride.
        each_sample = 3.5 + 0.1 * channels + c.phases * sum(dim.taps / dim.up for dim in c.dims) / c.lanes
        guarding = 0 if c.precision.is_quantized else math.prod(axis.length for axis in runs) * each_sample
        transforming = self.nest.input_transform_cycles(entries * self.grids) * current_machine().vector_cycles
        return super().patch_cycles(groups, channels, entries, runs) + groups * float(guarding + transforming)

    @property
    def weight_bytes(self) -> int:
        return self.nest.weight_bytes

    @cached_property
    def cost(self) -> float:
        # Under a large dilation, the tiles of all grids can span the whole image.
        arithmetic = self.arithmetic * idling(math.prod(map(ceil_div, self.sizes, self.smallest)))
        return WORTHWHILE_CYCLES + self.nest.with_traffic(current_machine().winograd_premium * arithmetic)

    def packing_cycles(self) -> float:
        return self.nest.packing_cycles

    def _products(self, arena: Arena, tiles: Sequence[Index]) -> tuple[Pointer, list[PointStrides]]:
        """Take scratch for the products. Each axis has its tiles, phases and points, so a point's contents are flat."""
        axes = zip(self.nest.axes, tiles, strict=True)
        shape = [n for axis, count in axes for n in (count, axis.grids * axis.dim.up, axis.cook_toom.products)]
        dense = TensorDesc.dense([*shape, self.output_multiple], self.c.dtype)
        return arena.take(dense.size, dense.dtype), list(map(PointStrides, *(dense.strides[n::3] for n in range(3))))

    def _collecting(self, layout: BlockLayout, number: int, products: PointStrides) -> AxisTransform:
        axis, output = self.nest.axes[number], layout.sums.strides[2 + number]
        cook_toom, pitch = axis.cook_toom, padded_pitch(products.point + self.c.lanes, self.c.dtype)
        is_inner = cook_toom.products > 1 and number < len(self.nest.axes) - 1
        between = layout.arena.take(cook_toom.results * pitch, self.c.dtype) if is_inner else None
        apart = axis.grids * axis.dim.up * output
        tiles = Repeat(0, products.tile, cook_toom.results * apart)
        phases = Repeat.of(axis.grids * axis.dim.up, products.phase, output)
        return AxisTransform(cook_toom, "collect", tiles, phases, products.point, apart, products.point, between, pitch)

    def _steps(self, slots: Sequence[Any]) -> tuple[Offsets, Offsets, Unroll]:
        """List the K steps of `PointProducts` from each axis's slots. Points with the same slots share a list."""
        axes, words, terms = self.nest.axes, self.c.input_packs, self.c.dot.k_pack
        live = [
            [[a.live_slots(n, phase) for phase in range(a.dim.up)] for n in range(a.cook_toom.products)] for a in axes
        ]
        patterns = [pattern for point in itertools.product(*live) for pattern in itertools.product(*point)]
        in_samples = outer_sum([*slots, np.arange(words) * terms])
        numbers = np.arange(len(in_samples)).reshape(*map(len, slots), words)
        lists = {pattern: numbers[np.ix_(*pattern)].ravel() for pattern in dict.fromkeys(patterns)}
        steps, lengths = np.concatenate([*lists.values()]), np.array([len(each) for each in lists.values()])
        left, right = in_samples[steps], steps * self.output_multiple * terms
        stride = unrolled(left, right, (False, True), [n for n in UNROLLINGS if not (lengths % n).any()])
        parts = dict(zip(lists, np.transpose([np.cumsum(lengths) - lengths, lengths]) // stride.factor, strict=True))
        by_point = Offsets.of(*np.transpose([parts[pattern] for pattern in patterns]))
        return Offsets.of(left[:: stride.factor], right[:: stride.factor]), by_point, stride

    def plan_microkernel(self, layout: BlockLayout, packer: Packer) -> tuple[Weights, WinogradStep]:
        nest = replace(self.nest, c=layout.c)
        transformed = plan_transformed(packer, nest, self.output_multiple)
        c, axes, arena, patch, width = self.c, self.nest.axes, layout.arena, layout.source, self.output_multiple
        assert isinstance(patch, Patch)
        tiles = list(map(ceil_div, layout.extents, self.multiples))
        input_transform, in_samples = DataTransform.plan(arena, axes, patch, tiles, c.inputs, "samples")
        products, in_products = self._products(arena, tiles)
        collect, rows, points, phases, slots = [], [], [], [], []
        for number, (axis, source, target) in enumerate(zip(axes, in_samples, in_products, strict=True)):
            collect.append(self._collecting(layout, number, target))
            rows.append((source.tile // axis.grids, target.tile // axis.grids))
            points.append([np.arange(axis.cook_toom.products) * step for step in (source.point, target.point)])
            # Taps in the order of their samples serve the phases from the last to the first.
            phases.append([np.arange(axis.dim.up)[::-1] * step for step in (0, target.phase)])
            piece, phase = np.divmod(np.arange(axis.slots), axis.input_phases)
            slots.append(piece * source.tile + phase * source.phase)

        vectors, counts = np.arange(0, width, c.lanes), [n * axis.grids for n, axis in zip(tiles, axes, strict=True)]
        steps, parts, stride = self._steps(slots)
        multiply = PointProducts(
            tile=replace(self.tile, streams=not self._has_small_weights),
            beta=0 if nest.slots * c.input_packs > KC else None,
            samples=input_transform.values,
            products=products,
            points=Offsets.of(*map(outer_sum, zip(*points, *phases, strict=True))),
            weights_per_point=transformed.phase_stride,
            tiles=Positions.plan(arena, counts, [1] * len(axes), rows),
            outputs=Offsets.of(vectors * c.dot.k_pack, vectors),
            steps=steps,
            parts=parts,
            stride=stride,
        )
        grids = tuple(TileGrid(axis.multiple, axis.grids) for axis in axes)
        fallback = transformed.scales and self._fallback(layout, patch, nest, transformed.scales)
        return transformed.weights, WinogradStep(grids, input_transform, multiply, tuple(collect), fallback)

    def _fallback(self, layout: BlockLayout, patch: Patch, nest: Nest, scales: ChannelScales) -> Fallback:
        arena, in_sums = layout.arena, [stride for _, stride in layout.position_strides]
        guard = AccuracyGuard.plan(arena, nest, scales, patch, layout.extents, in_sums)
        panel = Panel.plan(arena, nest, self.output_multiple, self.c.inputs)
        step = GemmSchedule(self.c, along_channels=True).gemm_call(layout, Weights(panel.view, self.output_multiple))
        no_bias = table([0] * self.output_multiple, self.c.dtype)
        return Fallback(guard, panel, step._replace(tile=replace(self.tile, shortens=False), epilogue=None), no_bias)
