"""Transforming a channels-last patch, tile by tile, into a value at each point."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.pack import Patch
from faltung.cpu.conv.winograd.tiling import AxisTiling
from faltung.cpu.jit import Index, Kernel, Pointer, current_target, round_up
from faltung.cpu.micro.copy import padded_pitch
from faltung.cpu.micro.transform import AxisTransform, Repeat, over, transform
from faltung.cpu.runtime.memory import Arena


class PointStrides(NamedTuple):
    """The strides along one axis of transformed samples or of products. A phase may also be one of several grids."""

    tile: Index
    phase: Index
    point: Index


class DataTransform(NamedTuple):
    """The transform of a patch into `values`, whose axes are the points, each axis's tiles and phases, the channels."""

    passes: tuple[AxisTransform, ...]
    extras: tuple[Index, ...]
    """The tiles that the later pieces of a filter read, beyond those with outputs."""
    values: Pointer

    @staticmethod
    def plan(
        arena: Arena, axes: Sequence[AxisTiling], patch: Patch, tiles: Sequence[Index], channels: int, kind: str
    ) -> tuple["DataTransform", list[PointStrides]]:
        dtype = patch.view.pointer.dtype
        lanes = current_target().lanes(dtype)
        channels = round_up(channels, lanes)
        shape = [n for a, t in zip(axes, tiles, strict=True) for n in (t + a.pieces - 1, a.grids * a.input_phases)]
        inner = TensorDesc.dense([*shape, channels if channels <= 2 * lanes else padded_pitch(channels, dtype)], dtype)
        outer = TensorDesc.dense([*(axis.cook_toom.products for axis in axes), padded_pitch(inner.size, dtype)], dtype)
        strides, passes = list(map(PointStrides, inner.strides[::2], inner.strides[1::2], outer.strides)), []
        for number, (axis, sample, target) in enumerate(zip(axes, patch.view.strides[1:], strides, strict=True)):
            cook_toom, is_last = axis.cook_toom, number == len(axes) - 1
            apart, pitch = axis.grids * axis.dim.down * sample, padded_pitch(sample + lanes, dtype)
            between = arena.take(cook_toom.products * pitch, dtype) if cook_toom.products > 1 and not is_last else None
            each_tile = Repeat(0, cook_toom.results * apart, target.tile)
            phases = Repeat.of(axis.grids * axis.input_phases, sample, target.phase)
            length = channels if is_last else sample
            passes.append(
                AxisTransform(cook_toom, kind, each_tile, phases, apart, target.point, length, between, pitch)
            )
        return DataTransform(
            tuple(passes), tuple(axis.pieces - 1 for axis in axes), arena.take(outer.size, dtype)
        ), strides

    def __call__(self, k: Kernel, patch: Pointer, tiles: Sequence[Index]) -> None:
        read = [count + extra for count, extra in zip(tiles, self.extras, strict=True)]
        transform(k, over(self.passes, read), patch, self.values)


def transformed_size(axes: Sequence[AxisTiling], tiles: Sequence[int]) -> int:
    """Return how many transformed values each channel has."""
    each = zip(axes, tiles, strict=True)
    return math.prod(a.cook_toom.products * (n + a.pieces - 1) * a.grids * a.input_phases for a, n in each)
