"""The tile step: transform the patch, multiply at each point, and collect the outputs."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.cpu.blocks.sweep import Block
from faltung.cpu.conv.direct import ProductStep
from faltung.cpu.conv.winograd.filters import Panel
from faltung.cpu.jit import Index, Kernel, Pointer, ceil_div, where
from faltung.cpu.micro.offsets import Offsets, Positions
from faltung.cpu.micro.product import Product, Stride, Tile, multiply
from faltung.cpu.micro.screen import Places, unfit_samples
from faltung.cpu.micro.transform import AxisPass, transform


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


class Grid(NamedTuple):
    """The tiles of one axis."""

    grain: Index
    interleaved: Index
    extra: Index
    """The tiles that the later pieces of a filter read, beyond those with outputs."""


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
    stride: Stride

    def __call__(self, k: Kernel, block: Block, tiles: Sequence[Index]) -> None:
        rows = self.tiles.of_box(k, tiles)
        columns = self.outputs.part(0, ceil_div(block.outputs, k.lanes(self.samples.dtype)))
        for point in k.range(self.points.length, nonempty=True):
            in_samples, in_products = self.points.pair(point)
            samples, products = self.samples + in_samples, self.products + in_products
            weights = block.weights.pointer + point * self.weights_per_point
            steps = self.steps.part(*self.parts.pair(point))
            multiply(k, self.tile, Product(samples, weights, products, rows, columns, steps, self.stride, add=0))


class WinogradStep(NamedTuple):
    grids: tuple[Grid, ...]
    spread: tuple[AxisPass, ...]
    multiply: PointProducts
    collect: tuple[AxisPass, ...]
    fallback: Fallback

    def __call__(self, k: Kernel, block: Block) -> None:
        fallback = self.fallback
        with k.when(block.fresh):
            fallback.verdict[0] = where(unfit_samples(k, block.patch.pointer, fallback.places, fallback.verdict), 1, 0)
        for case in k.cases((fallback.verdict[0] | fallback.weights_verdict[0]) == 0, True):
            (self._by_transforms, fallback)[case](k, block)

    def _by_transforms(self, k: Kernel, block: Block) -> None:
        tiles = [ceil_div(count, grid.grain) for count, grid in zip(block.counts, self.grids, strict=True)]
        with k.when(block.fresh):
            read = [count + grid.extra for count, grid in zip(tiles, self.grids, strict=True)]
            transform(k, _over(self.spread, read), block.patch.pointer, self.multiply.samples)
        self.multiply(k, block, [count * grid.interleaved for count, grid in zip(tiles, self.grids, strict=True)])
        *outer, last = _over(self.collect, tiles)
        collect = *outer, last._replace(length=block.outputs)
        transform(k, collect, self.multiply.products, block.sums.pointer, block.bias and block.bias.pointer)


def _over(passes: Sequence[AxisPass], tiles: Sequence[Index]) -> tuple[AxisPass, ...]:
    return tuple(axis._replace(tiles=axis.tiles._replace(times=n)) for axis, n in zip(passes, tiles, strict=True))
