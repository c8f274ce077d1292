"""Reusing loads: a thread takes a strip of neighbouring results, and a run of taps along the same axis.

Four results under three taps read six samples instead of twelve, and each weight once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.cuda.language import Fixed, ceil_div, jit
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.dims import CudaDim, PhaseTaps, source_of
from faltung.cuda.steps.tiling import CudaTile, moved
from faltung.cuda.steps.views import DeviceView, element, lies_along_channels, read


class Strip(NamedTuple):
    axis: Fixed[int]
    results: Fixed[int]
    run: Fixed[int]
    runs: Fixed[tuple[int, ...]]
    """The number of runs along each axis. Off the strip's axis, a run is one tap."""
    offsets: Fixed[tuple[int, ...]]
    """The offsets of the samples that a run reads, from its first."""
    uses: Fixed[tuple[int, ...]]
    """For each result and tap, the index of its sample in `offsets`."""
    ragged: Fixed[bool]
    """Whether a run can reach beyond its phase's taps."""

    @staticmethod
    def of(dims: Sequence[CudaDim], like: DeviceBuffer, results: int, longest: int) -> "Strip":
        """Lay a strip along the last axis, or the one before if threads take the last and that has several taps."""
        axis = len(dims) - 1
        if axis and not lies_along_channels(like) and dims[axis - 1].most_taps > 1:
            axis -= 1
        dim = dims[axis]
        runs = ceil_div(dim.most_taps, longest)
        run = ceil_div(dim.most_taps, runs)
        places = [result * dim.stride + tap * dim.hop for result in range(results) for tap in range(run)]
        offsets = sorted(set(places))
        counts = tuple(runs if number == axis else each.most_taps for number, each in enumerate(dims))
        ragged = runs * run * dim.tap_step != dim.taps
        return Strip(axis, results, run, counts, tuple(offsets), tuple(map(offsets.index, places)), ragged)

    @property
    def lengths(self) -> list[int]:
        """The strip's length along each axis, as a `Tiling` takes it."""
        return [self.results if axis == self.axis else 1 for axis in range(len(self.runs))]

    @property
    def loads(self) -> float:
        """The samples loaded for each product."""
        return len(self.offsets) / len(self.uses)

    @property
    def steps(self) -> int:
        return math.prod(self.runs)

    def guarded(self, dims: Sequence[CudaDim]) -> tuple[CudaDim, ...]:
        """Add a bounds check along the strip's axis: the last strip may reach beyond unpadded samples."""
        is_open = dims[self.axis].mode == "valid" and len(self.uses) > 1
        return tuple(dim._replace(mode="zeros") if is_open and n == self.axis else dim for n, dim in enumerate(dims))


@jit
def first_steps(strip: Strip, runs: tl.tuple) -> tl.tuple:
    """Turn a run's index along each axis into that of its first tap."""
    steps = ()  # type: tl.tuple
    for axis in tl.static_range(len(runs)):
        steps = steps + (runs[axis] * strip.run if axis == strip.axis else runs[axis],)
    return steps


@jit
def read_run(
    source: tl.tensor,
    view: DeviceView,
    dims: tl.tuple,
    strip: Strip,
    tile: CudaTile,
    taps: PhaseTaps,
    steps: tl.tuple,
    channel: tl.tensor,
    live: tl.tensor,
    fill: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tuple:
    samples = ()  # type: tl.tuple
    for number in tl.static_range(len(strip.offsets)):
        positions, real = source_of(dims, taps, steps, live, strip.axis, strip.offsets[number])
        if view.inner == len(steps) + 1 and (
            dims[len(steps) - 1].mode == "zeros" or dims[len(steps) - 1].mode == "valid"
        ):
            # Kept apart from the row's address, the distance along it becomes part of the instruction.
            along = positions[len(steps) - 1] - taps.starts[len(steps) - 1]
            pointers = element(source, view, tile.item, channel, moved(positions, len(steps) - 1, -along))
            pointers += along.to(tl.int64)
        else:
            pointers = element(source, view, tile.item, channel, positions)
        sample = read(pointers, real & tile.live_channels).to(dtype)
        if fill != 0:
            sample = tl.where(real, sample, tl.full((1, 1), fill, dtype))
        samples = samples + (sample,)
    return samples
