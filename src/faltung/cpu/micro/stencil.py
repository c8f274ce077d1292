"""The depthwise microkernel, which sums over taps alone.

A tile is a line of evenly spaced output vectors. Taps that are spaced in the same way form a chain, in which every
input vector serves several outputs: a chain of h taps on a tile of n takes n * h multiply-adds but n + h - 1 loads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, Sums, Value, minimum, routine
from faltung.cpu.micro.copy import strided
from faltung.cpu.micro.dot import DotProduct
from faltung.cpu.micro.epilogue import Epilogue, finish
from faltung.cpu.micro.gemm import KC
from faltung.cpu.micro.offsets import Offsets


@dataclass(frozen=True)
class StencilTile:
    dot: DotProduct
    vectors: int
    chains: tuple[int, ...]
    """The lengths that chains have."""
    along_channels: bool
    """Whether a vector holds channels, each with its own weight, or positions that share one."""
    subtotals: bool = False
    """Whether there are so many taps that float32 needs them summed in parts."""


class StencilArgs(NamedTuple):
    patch: Pointer
    weights: Pointer
    bias: Pointer | None
    sums: Pointer
    channels: Index
    channel_strides: tuple[Index, Index, Index, Index]
    """The strides between channels in the patch, the weights, the bias and the sums."""
    positions: Offsets
    """For each tile, the offsets of its first output in the patch and in the sums."""
    spacing: tuple[Index, Index]
    """The strides between a tile's outputs, in the patch and in the sums."""
    chains: tuple[Offsets, ...]
    """A table for each length of chain, with the offsets of each first tap in the weights and in the patch."""
    tap_stride: Index
    """The stride between the weights of a chain."""
    epilogue: Epilogue | None = None


@routine
def stencil_microkernel(k: Kernel, tile: StencilTile, args: StencilArgs) -> None:
    if tile.along_channels:
        for in_patch, in_sums in args.positions.each(k):
            for channel in k.range(0, args.channels, k.lanes(args.patch.dtype), nonempty=True):
                sum_tile(k, tile, args, [channel] * 4, in_patch, in_sums)
    else:
        for channel in k.range(args.channels, nonempty=True):
            offsets = [channel * stride for stride in args.channel_strides]
            for in_patch, in_sums in args.positions.each(k):
                sum_tile(k, tile, args, offsets, in_patch, in_sums)


def sum_tile(
    k: Kernel, tile: StencilTile, args: StencilArgs, offsets: Sequence[Index], in_patch: Index, in_sums: Index
) -> None:
    patch, weights, dtype = args.patch + offsets[0] + in_patch, args.weights + offsets[1], args.patch.dtype
    totals = k.zeros(tile.vectors, 1, dtype)
    for length, chains in zip(tile.chains, args.chains, strict=True):
        if not tile.subtotals:
            _add_chains(k, tile, args, totals, patch, weights, chains, length)
            continue
        for first in k.range(0, chains.length, KC // length):
            sums, part = (
                k.zeros(tile.vectors, 1, dtype),
                chains.part(first, minimum(KC // length, chains.length - first)),
            )
            _add_chains(k, tile, args, sums, patch, weights, part, length)
            for cell in sums:
                totals[cell] += sums[cell]
    bias = _load(tile, args.bias + offsets[2]) if args.bias else None
    for output, target in enumerate(strided(args.sums + offsets[3] + in_sums, args.spacing[1], tile.vectors)):
        total = totals[output, 0] if bias is None else totals[output, 0] + bias
        target[0] = finish(total, args.epilogue, target.dtype)


def _add_chains(
    k: Kernel,
    tile: StencilTile,
    args: StencilArgs,
    sums: Sums,
    patch: Pointer,
    weights: Pointer,
    chains: Offsets,
    length: int,
) -> None:
    for in_weights, in_patch in chains.each(k):
        taps = [_load(tile, tap) for tap in strided(weights + in_weights, args.tap_stride, length)]
        for place, source in enumerate(strided(patch + in_patch, args.spacing[0], tile.vectors + length - 1)):
            sample = source.vector()
            for tap, weight in enumerate(taps):
                if 0 <= place - tap < tile.vectors:
                    sums[place - tap, 0] = tile.dot.add(sums[place - tap, 0], weight, sample)


def _load(tile: StencilTile, pointer: Pointer) -> Value:
    return pointer.vector() if tile.along_channels else pointer.broadcast()
