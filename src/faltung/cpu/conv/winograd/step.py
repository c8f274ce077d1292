"""The tile step: transform the patch, multiply at each point, and collect the outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.conv.direct import GemmCall
from faltung.cpu.conv.winograd.data_transform import DataTransform
from faltung.cpu.conv.winograd.filters import Panel
from faltung.cpu.conv.winograd.guard import AccuracyGuard, flag_outputs
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, dot, routine, where
from faltung.cpu.micro.copy import View
from faltung.cpu.micro.elementary import whole
from faltung.cpu.micro.gemm import GemmArgs, Tile, Unroll, gemm_microkernel
from faltung.cpu.micro.offsets import Offsets, Positions
from faltung.cpu.micro.transform import AxisTransform, over, transform


class Fallback(NamedTuple):
    """Direct summation, on the same patch, for the outputs that the accuracy guard flags."""

    guard: AccuracyGuard
    panel: Panel
    step: GemmCall
    no_bias: Pointer
    """Zeros for a block's outputs. Sums that are to be rounded get their bias afterwards."""

    def __call__(self, k: Kernel, block: Block) -> None:
        dtype = block.sums.pointer.dtype
        with k.when(self.guard.lengths[0] > 0):
            self.panel.load(k, [*block.firsts, 0], [1, block.outputs, block.channels])
        for number in k.range(self.step.phase_count, nonempty=True):
            flagged, blank = self.guard.positions(number)
            phase = self.step._replace(phases=self.step.phases + 3 * number, phase_count=1)
            with k.when(flagged.length > 0):
                phase(k, block._replace(weights=self.panel.view, positions=flagged, bias=None))
            for positions in (blank, flagged) if block.bias else (blank,):
                for _, place in positions.each(k):
                    sums = block.sums.pointer + (place + phase.phases[2])
                    for at in k.range(0, block.outputs, k.lanes(dtype), nonempty=True):
                        total = k.constant(0, dtype, k.lanes(dtype)) if positions is blank else sums.vector(at)
                        sums[at] = total + block.bias.pointer.vector(at) if block.bias else total


@routine
def _round_sums(k: Kernel, sums: View, counts: tuple[Index, ...], outputs: Index, bias: Pointer | None) -> None:
    """Round a box of sums to whole numbers, and add the bias. Each position has its outputs side by side."""
    for position in k.grid(counts):
        row = sums.pointer + dot(position, sums.strides)
        for at in k.range(0, outputs, k.lanes(row.dtype), nonempty=True):
            # Adding zero turns the -0 of a small negative error into 0.
            row[at] = whole(row.vector(at)) + (bias.vector(at) if bias else 0.0)


class TileGrid(NamedTuple):
    """The tiles of one axis."""

    multiple: Index
    interleaved: Index


class PointProducts(NamedTuple):
    """A product for each point and output phase, from the transformed samples into `products`."""

    tile: Tile
    beta: Index | None
    samples: Pointer
    products: Pointer
    points: Offsets
    """Each point's offsets into the samples and the products, in the order of the weights."""
    weights_per_point: Index
    tiles: Positions
    outputs: Offsets
    steps: Offsets
    parts: Offsets
    """For each point: the first of its steps, and their number."""
    stride: Unroll

    def __call__(self, k: Kernel, block: Block, tiles: Sequence[Index]) -> None:
        columns = self.outputs.part(0, ceil_div(block.outputs, k.lanes(self.products.dtype)))
        _multiply(k, self, block.weights.pointer, self.tiles.of_box(k, tiles), columns)


@routine
def _multiply(k: Kernel, each: PointProducts, weights: Pointer, rows: Offsets, columns: Offsets) -> None:
    """With few channels, a point's product is too short for a call of its own."""
    for point in k.range(each.points.length, nonempty=True):
        in_samples, in_products = each.points.pair(point)
        arrays = each.samples + in_samples, weights + point * each.weights_per_point, each.products + in_products
        steps = each.steps.part(*each.parts.pair(point))
        gemm_microkernel.emit(k, each.tile, GemmArgs(*arrays, rows, columns, steps, each.stride, beta=each.beta))


class WinogradStep(NamedTuple):
    grids: tuple[TileGrid, ...]
    input_transform: DataTransform
    multiply: PointProducts
    collect: tuple[AxisTransform, ...]
    fallback: Fallback | None
    """None for integers, whose transforms are exact."""

    def __call__(self, k: Kernel, block: Block) -> None:
        bias = block.bias and block.bias.pointer
        if self.fallback is None:
            self._by_transforms(k, block, bias)
            return
        guard = self.fallback.guard
        with k.when(block.fresh):
            flag_outputs(k, guard, block.patch.pointer, block.firsts[0], tuple(block.counts))
        with k.when(guard.rejected < math.prod(block.counts) * guard.phases):
            rounds = guard.rounds[0] != 0
            early_bias = bias and k.pointer(where(rounds, self.fallback.no_bias.address(), bias.address()), bias.dtype)
            self._by_transforms(k, block, early_bias)
            with k.when(rounds):
                counts = tuple(count * axis.phases for count, axis in zip(block.counts, guard.axes, strict=True))
                _round_sums(k, View(block.sums.pointer, block.sums.strides[2:-1]), counts, block.outputs, bias)
        with k.when(guard.rejected > 0):
            self.fallback(k, block)

    def _by_transforms(self, k: Kernel, block: Block, bias: Pointer | None) -> None:
        tiles = [ceil_div(count, grid.multiple) for count, grid in zip(block.counts, self.grids, strict=True)]
        with k.when(block.fresh):
            self.input_transform(k, block.patch.pointer, tiles)
        self.multiply(k, block, [count * grid.interleaved for count, grid in zip(tiles, self.grids, strict=True)])
        *outer, last = over(self.collect, tiles)
        collect = *outer, last._replace(length=block.outputs)
        transform(k, collect, self.multiply.products, block.sums.pointer, bias)
