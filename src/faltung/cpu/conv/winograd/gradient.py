"""The weight gradient: transform both patches, sum their products at each point, and collect the taps at the end."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.cache import cached_property
from faltung.core.symbolic import concatenate
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import idling
from faltung.cpu.blocks.correlation import Correlation, Dim
from faltung.cpu.blocks.pack import Patch, Runs
from faltung.cpu.blocks.split_k import BoxRange, DirectSummation
from faltung.cpu.blocks.weight_gradient import StepCosts, WeightGradient
from faltung.cpu.conv.whole_numbers import are_whole
from faltung.cpu.conv.winograd.data_transform import DataTransform, transformed_size
from faltung.cpu.conv.winograd.gradient_guard import GradientGuard
from faltung.cpu.conv.winograd.step import TileGrid
from faltung.cpu.conv.winograd.tiling import LARGEST_CACHED_BLOCK, WORTHWHILE_CYCLES, AxisTiling, Nest
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, round_up
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import View, padded_pitch
from faltung.cpu.micro.gemm import GemmArgs, Lanes, gemm_microkernel
from faltung.cpu.micro.offsets import Offsets, Positions, outer_sum
from faltung.cpu.micro.transform import AxisTransform, Repeat, transform
from faltung.cpu.runtime.memory import Arena

# The estimate is about this much more hopeful than that of `direct`, by the clock.
_PREMIUM = 1.08


class GradientStep(NamedTuple):
    grids: tuple[TileGrid, ...]
    samples: DataTransform
    gradients: DataTransform
    tiles: Positions
    products: Pointer
    points: Offsets
    """Each point's offsets into the transformed samples and gradients."""
    places: Offsets
    """Each point's offsets into the products and into `parts`."""
    parts: Offsets
    """For each list of `rows`: its first entry, and how many entries each channel has."""
    rows: Offsets
    collect: tuple[AxisTransform, ...]
    guard: GradientGuard
    fallback: DirectSummation

    def __call__(self, k: Kernel, span: BoxRange) -> None:
        is_done = k.variable(False)
        with k.when(~_starts_whole(k, span)):
            self._by_transforms(k, span)
            is_done.value = self.guard.passes(k, span, self.fallback)
        with k.when(~is_done.value):
            self.fallback(k, span)

    def _by_transforms(self, k: Kernel, span: BoxRange) -> None:
        job, (_, outputs, channels) = span.job, span.channels
        columns = self.fallback.columns.part(0, ceil_div(outputs, k.lanes(self.products.dtype)))
        for x, gradient, counts, beta in span.boxes(k):
            self.guard.weigh(k, span, beta)
            tiles = [ceil_div(count, grid.multiple) for count, grid in zip(counts, self.grids, strict=True)]
            self.samples(k, x.pointer, tiles)
            self.gradients(k, gradient.pointer, tiles)
            steps = self.tiles.of_box(k, [n * grid.interleaved for n, grid in zip(tiles, self.grids, strict=True)])
            for point in k.range(self.points.length, nonempty=True):
                (in_samples, in_gradients), (place, part) = self.points.pair(point), self.places.pair(point)
                first, slots = self.parts.pair(part)
                arrays = self.samples.values + in_samples, self.gradients.values + in_gradients, self.products + place
                rows = self.rows.part(first, slots * channels)
                gemm_microkernel(k, self.fallback.tile, GemmArgs(*arrays, rows, columns, steps, beta=beta))
        transform(k, self.collect, self.products, job.output.sums.pointer)


def _starts_whole(k: Kernel, span: BoxRange) -> Value:
    """Whether both patches of the first box hold only whole numbers, whose sums must be exact."""
    span.load(k, span.first)
    (_, outputs, channels), is_whole = span.channels, k.variable(True)
    for patch, count in zip(span.patches[::-1], (outputs, channels), strict=True):
        with k.when(is_whole.value):
            pixels = math.prod(runs.length for runs in patch.runs)
            is_whole.value = are_whole(k, patch.view.pointer, count, pixels, patch.view.strides[-1])
    return is_whole.value


class WinogradGradient(WeightGradient):
    whole_patches = True

    def __init__(self, nest: Nest) -> None:
        super().__init__(nest.c, Lanes.COLUMNS, unfold=False)
        self.nest, self.x_channels_last, self.run = nest, True, 1
        self.box_multiples = [axis.multiple for axis in nest.axes]
        self.smallest[3:] = map(min, self.sizes[3:], self.box_multiples)
        self.gradient_axes = [
            AxisTiling(Dim(0, 0, axis.cook_toom.taps, shift_step=axis.grids), axis.cook_toom) for axis in nest.axes
        ]

    @property
    def cache_bytes(self) -> int:
        return max(LARGEST_CACHED_BLOCK, current_machine().linear_block_bytes)

    @cached_property
    def cost(self) -> float:
        rounding = self.c.tiles(self.box_multiples) / math.prod(map(ceil_div, self.c.positions, self.box_multiples))
        estimate = self.block[1]
        return float(WORTHWHILE_CYCLES + _PREMIUM * estimate.cycles * rounding * idling(estimate.tasks))

    def _runs(self, extents: Sequence[Index], representative: Sequence[int]) -> tuple[list[Runs], list[Runs]]:
        x_runs = [Runs(1, 1, axis.samples(extent), 1) for axis, extent in zip(self.nest.axes, extents, strict=True)]
        return x_runs, [Runs(1, 1, length, 1) for length in map(round_up, extents, self.box_multiples)]

    def _step_costs(self, groups: int, outputs: int, channels: int, extents: Sequence[int]) -> StepCosts:
        c, nest, tiles = self.c, self.nest, list(map(ceil_div, extents, self.box_multiples))
        steps, columns = math.prod(tiles) * math.prod(axis.grids for axis in nest.axes), self._columns(outputs)
        rows = math.ceil(channels * math.prod(axis.mean_slots for axis in nest.axes))
        box = nest.points * (self.tile.cycles(rows, columns, steps) * nest.thin_premium + 2 * rows * columns + 40)
        box += steps * (nest.passes[0] * (ceil_div(channels, c.lanes) + 0.5) + nest.passes[1] * (columns + 0.5)) * 1.3
        products = nest.points * nest.slots * channels * columns
        size = transformed_size(nest.axes, tiles) * round_up(channels, c.lanes)
        size += (transformed_size(self.gradient_axes, tiles) * columns + products) * c.lanes
        span = 6 * products + 16 * channels * c.taps * columns + 200 * max(channels, outputs)
        return StepCosts(box * current_machine().vector_cycles, span, size * c.dtype.itemsize)

    def _row(self, outputs: int) -> int:
        return int(round_up(outputs, self.c.lanes))

    def _sums(self, arena: Arena, groups: int, outputs: int, channels: int) -> tuple[View, int]:
        """Return a view of a block's sums, in which each axis has its padded taps, and their size."""
        dense = TensorDesc.dense(
            [*(axis.padded_taps for axis in self.nest.axes), channels, self._row(outputs)], self.c.dtype
        )
        return View(arena.take(dense.size, dense.dtype), (0, 1, dense.strides[-2], *dense.strides[:-2])), dense.size

    def _collecting(self, arena: Arena, sums: View, products: TensorDesc, length: int) -> tuple[AxisTransform, ...]:
        passes = []
        for number, (axis, tap) in enumerate(zip(self.nest.axes, sums.strides[3:], strict=True)):
            (slot, point), cook_toom = products.strides[2 * number : 2 * number + 2], axis.cook_toom
            pieces = Repeat.of(axis.pieces, axis.input_phases * slot, cook_toom.taps * axis.stride * tap)
            phases = Repeat.of(axis.input_phases, slot, tap)
            if cook_toom.taps == 1:
                pieces, phases = Repeat.of(axis.slots, slot, tap), Repeat.of(1, 0, 0)
            is_last = number == len(self.nest.axes) - 1
            between = arena.take(cook_toom.taps * point, products.dtype) if cook_toom.taps > 1 and not is_last else None
            inside = length if is_last else point
            passes.append(
                AxisTransform(cook_toom, "taps", pieces, phases, point, axis.stride * tap, inside, between, point)
            )
        return tuple(passes)

    def _step(
        self,
        c: Correlation,
        arena: Arena,
        x: Patch | View,
        gradient: Patch | View,
        sums: View,
        extents: Sequence[Index],
    ) -> GradientStep:
        assert isinstance(x, Patch) and isinstance(gradient, Patch)
        (_, outputs, channels, *_), axes, dtype = self.block[0], self.nest.axes, c.dtype
        tiles, row = list(map(ceil_div, extents, self.box_multiples)), self._row(outputs)
        samples, in_samples = DataTransform.plan(arena, axes, x, tiles, channels, "samples")
        gradients, in_gradients = DataTransform.plan(arena, self.gradient_axes, gradient, tiles, outputs, "gradient")
        shape = [n for axis in axes for n in (axis.slots, axis.cook_toom.products)]
        products = TensorDesc.dense([*shape, padded_pitch(channels * row, dtype)], dtype)
        points = [np.arange(axis.cook_toom.products) for axis in axes]

        def at_points(strides: Sequence[Index]) -> Any:
            return outer_sum([numbers * stride for numbers, stride in zip(points, strides, strict=True)])

        # Points whose slots are alike share a list of rows. The slots that it leaves out reach only padded taps.
        patterns = list(itertools.product(*([a.live_slots(n, 0) for n in range(a.cook_toom.products)] for a in axes)))
        lists, lefts, places = list(dict.fromkeys(patterns)), [], []
        for pattern in lists:
            sides = list(zip(map(np.array, pattern), axes, in_samples, products.strides[::2], strict=False))
            slots = [n // a.input_phases * s.tile + n % a.input_phases * s.phase for n, a, s, _ in sides]
            lefts.append(outer_sum([np.arange(channels), *slots]))
            places.append(outer_sum([np.arange(channels) * row, *(n * stride for n, _, _, stride in sides)]))
        lengths = np.array(list(map(len, places)))
        steps = [(s.tile // a.grids, g.tile // a.grids) for a, s, g in zip(axes, in_samples, in_gradients, strict=True)]
        return GradientStep(
            tuple(TileGrid(axis.multiple, axis.grids) for axis in axes),
            samples,
            gradients,
            Positions.plan(arena, [n * axis.grids for n, axis in zip(tiles, axes, strict=True)], self.multiples, steps),
            arena.take(products.size, dtype),
            points=Offsets.of(*(at_points([each.point for each in side]) for side in (in_samples, in_gradients))),
            places=Offsets.of(at_points(products.strides[1::2]), np.array(list(map(lists.index, patterns)))),
            parts=Offsets.of(np.cumsum(lengths) - lengths, lengths // channels),
            rows=Offsets.of(concatenate(lefts), np.concatenate(places)),
            collect=self._collecting(arena, sums, products, channels * row),
            guard=GradientGuard.plan(arena, dtype, outputs, channels, c.taps),
            fallback=super()._step(c, arena, x, gradient, sums, extents),
        )
