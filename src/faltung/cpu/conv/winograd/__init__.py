"""`winograd`: fewer multiplications than the defining sum, by Cook-Toom transforms nested over the axes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from faltung.core.dtypes import is_float
from faltung.core.problem import Pass
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm, Candidate
from faltung.cpu.blocks.correlation import Correlation
from faltung.cpu.conv.winograd.scheme import WinogradScheme
from faltung.cpu.conv.winograd.tiling import best_nest
from faltung.cpu.jit import ceil_div
from faltung.cpu.micro.product import choose_tile

_MAX_RANK = 3


class Winograd(BlockedAlgorithm):
    name = "winograd"
    exact = False

    def objection(self, c: Correlation) -> str | None:
        if c.problem.kind is Pass.GRAD_WEIGHT:
            return "it does not compute weight gradients"
        if not is_float(c.problem.accumulator):
            return "it is for floats"
        if c.problem.per_element:
            return "it does not bound the error of each element"
        if len(c.problem.axes) > _MAX_RANK:
            return f"it takes up to {_MAX_RANK} spatial axes"
        if any(walk.up * walk.down > 1 and abs(walk.shift_step) > 1 for walk in c.walks):
            return "an axis has both a stride and a dilation"
        if all(walk.taps <= walk.up * walk.down for walk in c.walks):
            return "the windows do not overlap, so there is nothing to save"
        return None if _scheme(c) else "no tile is both accurate enough and small enough for the scratch memory"

    def output_schemes(self, c: Correlation) -> Sequence[Candidate]:
        return [scheme] if (scheme := _scheme(c)) else []


@lru_cache(maxsize=2)
def _scheme(c: Correlation) -> WinogradScheme | None:
    c = replace(c, walks=tuple(walk.aligned() for walk in c.walks))
    tile = choose_tile(1000, ceil_div(c.outputs, c.lanes), c.inputs)
    nest = best_nest(c, tile)
    if nest and not c.is_stream and nest.passes_over_weights(nest.tiles) == 1:
        tile = choose_tile(round(nest.tiles), ceil_div(c.outputs, c.lanes), c.inputs)
    return WinogradScheme(nest, tile) if nest else None
