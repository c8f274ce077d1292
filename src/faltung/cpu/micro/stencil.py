"""Tile: sums over taps alone, for channels that do not mix.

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
    """Of those four."""
    positions: Offsets
    """Of each tile's first output: into the patch and into the sums."""
    spacing: tuple[Index, Index]
    """Of a tile's outputs, likewise."""
    chains: tuple[Offsets, ...]
    """For each length, each chain's first tap: into the weights and into the patch."""
    tap_stride: Index
    """Between the weights of a chain."""
    epilogue: Epilogue | None = None


@routine
def stencil_microkernel(k: Kernel, line: StencilTile, stencil: StencilArgs) -> None:
    if line.along_channels:
        for in_patch, in_sums in stencil.positions.each(k):
            for channel in k.range(0, stencil.channels, k.lanes(stencil.patch.dtype), nonempty=True):
                sum_tile(k, line, stencil, [channel] * 4, in_patch, in_sums)
    else:
        for channel in k.range(stencil.channels, nonempty=True):
            offsets = [channel * stride for stride in stencil.channel_strides]
            for in_patch, in_sums in stencil.positions.each(k):
                sum_tile(k, line, stencil, offsets, in_patch, in_sums)


def sum_tile(
    k: Kernel, line: StencilTile, stencil: StencilArgs, offsets: Sequence[Index], in_patch: Index, in_sums: Index
) -> None:
    patch, weights, dtype = stencil.patch + offsets[0] + in_patch, stencil.weights + offsets[1], stencil.patch.dtype
    totals = k.zeros(line.vectors, 1, dtype)
    for length, chains in zip(line.chains, stencil.chains, strict=True):
        if not line.subtotals:
            _add_chains(k, line, stencil, totals, patch, weights, chains, length)
            continue
        for first in k.range(0, chains.length, KC // length):
            sums, part = (
                k.zeros(line.vectors, 1, dtype),
                chains.part(first, minimum(KC // length, chains.length - first)),
            )
            _add_chains(k, line, stencil, sums, patch, weights, part, length)
            for cell in sums:
                totals[cell] += sums[cell]
    bias = _load(line, stencil.bias + offsets[2]) if stencil.bias else None
    for output, target in enumerate(strided(stencil.sums + offsets[3] + in_sums, stencil.spacing[1], line.vectors)):
        total = totals[output, 0] if bias is None else totals[output, 0] + bias
        target[0] = finish(total, stencil.epilogue, target.dtype)


def _add_chains(
    k: Kernel,
    line: StencilTile,
    stencil: StencilArgs,
    sums: Sums,
    patch: Pointer,
    weights: Pointer,
    chains: Offsets,
    length: int,
) -> None:
    for in_weights, in_patch in chains.each(k):
        taps = [_load(line, tap) for tap in strided(weights + in_weights, stencil.tap_stride, length)]
        for place, source in enumerate(strided(patch + in_patch, stencil.spacing[0], line.vectors + length - 1)):
            sample = source.vector()
            for tap, weight in enumerate(taps):
                if 0 <= place - tap < line.vectors:
                    sums[place - tap, 0] = line.dot.add(sums[place - tap, 0], weight, sample)


def _load(line: StencilTile, pointer: Pointer) -> Value:
    return pointer.vector() if line.along_channels else pointer.broadcast()
