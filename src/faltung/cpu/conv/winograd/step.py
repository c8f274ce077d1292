"""The tile step: transform the patch, multiply at each point, and collect the outputs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.blocks.macrokernel import Block
from faltung.cpu.conv.direct import GemmStep
from faltung.cpu.conv.winograd.filters import Panel
from faltung.cpu.conv.winograd.screening import Screen, sort_outputs
from faltung.cpu.conv.winograd.spreading import Spread
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div
from faltung.cpu.micro.gemm import GemmArgs, Tile, Unroll, gemm_microkernel
from faltung.cpu.micro.offsets import Offsets, Positions
from faltung.cpu.micro.transform import AxisPass, over, transform


class Fallback(NamedTuple):
    """Direct summation, on the same patch, for the outputs that fail the screening."""

    screen: Screen
    panel: Panel
    step: GemmStep

    def __call__(self, k: Kernel, block: Block) -> None:
        dtype = block.sums.pointer.dtype
        with k.when(self.screen.lengths[0] > 0):
            self.panel.load(k, [*block.firsts, 0], [1, block.outputs, block.channels])
        for number in k.range(self.step.phase_count, nonempty=True):
            doubtful, blank = self.screen.positions(number)
            phase = self.step._replace(phases=self.step.phases + 3 * number, phase_count=1)
            # The bias is added apart, so that the product is the very routine that the transformed tiles use.
            with k.when(doubtful.length > 0):
                phase(k, block._replace(weights=self.panel.view, positions=doubtful, bias=None))
            for positions in (blank, doubtful) if block.bias else (blank,):
                for _, place in positions.each(k):
                    sums = block.sums.pointer + (place + phase.phases[2])
                    for at in k.range(0, block.outputs, k.lanes(dtype), nonempty=True):
                        total = k.constant(0, dtype, k.lanes(dtype)) if positions is blank else sums.vector(at)
                        sums[at] = total + block.bias.pointer.vector(at) if block.bias else total


class Grid(NamedTuple):
    """The tiles of one axis."""

    multiple: Index
    interleaved: Index


class PointProducts(NamedTuple):
    """A product for each point and output phase, from the transformed samples into `products`."""

    tile: Tile
    samples: Pointer
    products: Pointer
    points: Offsets
    """Into those two, in the order of the weights."""
    weights_per_point: Index
    tiles: Positions
    outputs: Offsets
    steps: Offsets
    parts: Offsets
    """For each point: the first of its steps, and their number."""
    stride: Unroll

    def __call__(self, k: Kernel, block: Block, tiles: Sequence[Index]) -> None:
        rows = self.tiles.of_box(k, tiles)
        columns = self.outputs.part(0, ceil_div(block.outputs, k.lanes(self.products.dtype)))
        for point in k.range(self.points.length, nonempty=True):
            in_samples, in_products = self.points.pair(point)
            samples, products = self.samples + in_samples, self.products + in_products
            weights = block.weights.pointer + point * self.weights_per_point
            steps = self.steps.part(*self.parts.pair(point))
            gemm_microkernel(
                k, self.tile, GemmArgs(samples, weights, products, rows, columns, steps, self.stride, beta=0)
            )


class WinogradStep(NamedTuple):
    grids: tuple[Grid, ...]
    spread: Spread
    multiply: PointProducts
    collect: tuple[AxisPass, ...]
    fallback: Fallback | None
    """Integers need none."""

    def __call__(self, k: Kernel, block: Block) -> None:
        if self.fallback is None:
            self._by_transforms(k, block)
            return
        screen = self.fallback.screen
        with k.when(block.fresh):
            sort_outputs(k, screen, block.patch.pointer, block.firsts[0], tuple(block.counts))
        with k.when(screen.spoilt < math.prod(block.counts) * screen.phases):
            self._by_transforms(k, block)
        with k.when(screen.spoilt > 0):
            self.fallback(k, block)

    def _by_transforms(self, k: Kernel, block: Block) -> None:
        tiles = [ceil_div(count, grid.multiple) for count, grid in zip(block.counts, self.grids, strict=True)]
        with k.when(block.fresh):
            self.spread(k, block.patch.pointer, tiles)
        self.multiply(k, block, [count * grid.interleaved for count, grid in zip(tiles, self.grids, strict=True)])
        *outer, last = over(self.collect, tiles)
        collect = *outer, last._replace(length=block.outputs)
        transform(k, collect, self.multiply.products, block.sums.pointer, block.bias and block.bias.pointer)
