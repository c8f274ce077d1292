"""`winograd`: fewer multiplications than direct summation, by Cook-Toom transforms nested over the axes."""

from collections.abc import Sequence
from dataclasses import replace

from faltung.core.dtypes import is_float
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.conv.winograd.gradient import WinogradGradient
from faltung.cpu.conv.winograd.schedule import WinogradSchedule, aligned
from faltung.cpu.conv.winograd.tiling import best_nest
from faltung.cpu.jit import ceil_div
from faltung.cpu.micro.dot import PAIRS
from faltung.cpu.micro.gemm import LONG_SIDE, choose_tile

_MAX_RANK = 3


class Winograd(BlockedAlgorithm):
    name = "winograd"
    exact = False
    too_large = "no tile is both accurate enough and small enough for the scratch memory"

    def why_unsuitable(self, c: Correlation) -> str | None:
        if not (is_float(c.precision.accumulator) or c.precision.is_quantized):
            return "it is for floats"
        if c.precision.is_quantized and (PAIRS not in c.dots or c.inputs % PAIRS.k_pack):
            return "it needs pairs of channels, and an instruction that multiplies them"
        if c.precision.is_componentwise:
            return "it does not bound the error of each element"
        if len(c.problem.axes) > _MAX_RANK:
            return f"it takes up to {_MAX_RANK} spatial axes"
        if any(dim.up * dim.down > 1 and abs(dim.shift_step) > 1 for dim in c.dims):
            return "an axis has both a stride and a dilation"
        if all(dim.taps <= dim.up * dim.down for dim in c.dims):
            return "the windows do not overlap, so there is nothing to save"
        return None

    def output_schedules(self, c: Correlation) -> Sequence[WinogradSchedule]:
        c = c.with_dot(PAIRS) if c.precision.is_quantized else c
        tile = choose_tile(c.dot, LONG_SIDE, ceil_div(c.outputs, c.lanes), c.input_packs)
        tile = replace(tile, shortens=True, in_panels=True)
        return [WinogradSchedule(nest, tile)] if (nest := best_nest(aligned(c), tile)) else []

    def weight_schedules(self, c: Correlation) -> Sequence[WinogradGradient]:
        tile = choose_tile(c.dot, LONG_SIDE, ceil_div(c.outputs, c.lanes), c.input_packs)
        return [WinogradGradient(nest)] if (nest := best_nest(c, tile)) else []
