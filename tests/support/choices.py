"""Planning by lot. Each processor prefers other schedules, tiles and blocks, and all of them must be right."""

import math
import random
from contextlib import contextmanager
from functools import wraps

import pytest

from faltung.core.cache import cached_property
from faltung.cpu.blocks import blocked_algorithm, blocking, depth_first, schedule, weight_gradient
from faltung.cpu.conv.depthwise import StencilSchedule
from faltung.cpu.conv.winograd.tiling import Nest
from faltung.cpu.jit import ceil_div, round_up
from faltung.cpu.micro.gemm import Tile
from faltung.ops import calls


def forget_choices():
    blocked_algorithm._choose.cache_clear()
    depth_first._best_bands.cache_clear()
    calls._cache.clear()


@contextmanager
def random_choices(seed):
    """Within this, planning takes any of its options. A seed gives the same ones for the same calls."""
    source = random.Random(seed)

    def distorted(estimate):
        return wraps(estimate)(lambda *args: estimate(*args) * 4 ** source.uniform(-1, 1))

    def any_extents(sizes, multiples, smallest, estimate, cache_bytes):
        for _ in range(20):
            parts = (ceil_div(size, source.choice([1, 1, 2, 3, 4, 8])) for size in sizes)
            extents = list(map(min, sizes, map(round_up, parts, multiples)))
            if (found := estimate(extents)).footprint <= blocking.MAX_SCRATCH_BYTES / 2 and found.cycles < math.inf:
                return extents, found
        return blocking.choose_extents(sizes, multiples, smallest, estimate, cache_bytes)

    with pytest.MonkeyPatch.context() as patch:
        for kind in schedule.Schedule, weight_gradient.WeightGradient:
            patch.setattr(kind, "cost", cached_property(distorted(kind.cost.compute)))
        patch.setattr(StencilSchedule, "rank", property(distorted(StencilSchedule.rank.fget)))
        patch.setattr(Tile, "cycles", distorted(Tile.cycles))
        patch.setattr(Nest, "rough_cycles", distorted(Nest.rough_cycles))
        for module in schedule, weight_gradient, depth_first:
            patch.setattr(module, "choose_extents", any_extents)
        forget_choices()
        try:
            yield
        finally:
            forget_choices()
