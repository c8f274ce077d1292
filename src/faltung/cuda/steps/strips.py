"""Reusing loads: a thread takes a strip of neighbouring results, and a run of taps along the same axis.

Four results under three taps read six samples instead of twelve, and each weight once.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton.language as tl

from faltung.cuda.language import Fixed, ceil_div, jit
from faltung.cuda.program import DeviceBuffer
from faltung.cuda.steps.tiling import CudaTile, moved
from faltung.cuda.steps.views import DeviceView, element, lies_along_channels, read
from faltung.cuda.steps.walks import PhaseTaps, Walk, source_of


class Strip(NamedTuple):
    axis: Fixed[int]
    results: Fixed[int]
    run: Fixed[int]
    runs: Fixed[tuple[int, ...]]
    """Along each axis. Along the others, a run is one tap."""
    offsets: Fixed[tuple[int, ...]]
    """Of the samples that a run reads, from its first."""
    uses: Fixed[tuple[int, ...]]
    """Which of those each result takes for each tap."""
    ragged: Fixed[bool]
    """Whether a run can reach beyond its phase's taps."""

    @staticmethod
    def of(walks: Sequence[Walk], like: DeviceBuffer, results: int, longest: int) -> "Strip":
        """Where threads lie along the last axis, strips run along the one before, if that has several taps."""
        axis = len(walks) - 1
        if axis and not lies_along_channels(like) and walks[axis - 1].most_taps > 1:
            axis -= 1
        walk = walks[axis]
        runs = ceil_div(walk.most_taps, longest)
        run = ceil_div(walk.most_taps, runs)
        places = [result * walk.stride + tap * walk.hop for result in range(results) for tap in range(run)]
        offsets = sorted(set(places))
        counts = tuple(runs if number == axis else each.most_taps for number, each in enumerate(walks))
        ragged = runs * run * walk.tap_step != walk.taps
        return Strip(axis, results, run, counts, tuple(offsets), tuple(map(offsets.index, places)), ragged)

    @property
    def lengths(self) -> list[int]:
        """As a `Tiling` takes them."""
        return [self.results if axis == self.axis else 1 for axis in range(len(self.runs))]

    @property
    def loads(self) -> float:
        """Of samples, for each product."""
        return len(self.offsets) / len(self.uses)

    @property
    def steps(self) -> int:
        return math.prod(self.runs)

    def guarded(self, walks: Sequence[Walk]) -> tuple[Walk, ...]:
        """The last strip, and the last run, may reach beyond samples that have no padding."""
        is_open = walks[self.axis].mode == "valid" and len(self.uses) > 1
        return tuple(
            walk._replace(mode="zeros") if is_open and n == self.axis else walk for n, walk in enumerate(walks)
        )


@jit
def first_steps(strip: Strip, runs: tl.tuple) -> tl.tuple:
    """From the number of a run along each axis to that of its first tap."""
    steps = ()  # type: tl.tuple
    for axis in tl.static_range(len(runs)):
        steps = steps + (runs[axis] * strip.run if axis == strip.axis else runs[axis],)
    return steps


@jit
def read_run(
    source: tl.tensor,
    view: DeviceView,
    walks: tl.tuple,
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
        positions, real = source_of(walks, taps, steps, live, strip.axis, strip.offsets[number])
        if view.inner == len(steps) + 1 and (
            walks[len(steps) - 1].mode == "zeros" or walks[len(steps) - 1].mode == "valid"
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
