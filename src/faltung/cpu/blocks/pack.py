"""Packing of the input: the samples that a block needs are copied to scratch, padded and in the working type.

Only this step knows the input's strides, type and padding mode.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from faltung.core.dtypes import DType
from faltung.cpu.jit import (
    Index,
    Kernel,
    Pointer,
    Value,
    ceil_div,
    clamp,
    current_target,
    known_if_one,
    minimum,
    routine,
    where,
)
from faltung.cpu.micro.copy import Route, View, copy, fill, padded_pitch, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.micro.offsets import remember
from faltung.cpu.micro.padding import resolve
from faltung.cpu.runtime.memory import Arena, table


class Runs(NamedTuple):
    """The samples that a patch holds along one axis: run r has those at `origin + r * spacing + i * step`."""

    number: Index
    spacing: Index
    length: Index
    step: Index

    @property
    def samples(self) -> Index:
        return self.number * self.length

    @property
    def last(self) -> Index:
        """How far the last sample is from the origin."""
        return (self.number - 1) * self.spacing + (self.length - 1) * self.step

    def locate(self, shift: Any) -> tuple[Any, Any]:
        """Return the run of the sample `shift` after the origin, and its place in that. `shift` may be an array."""
        if self.spacing == 1 and self.number <= self.step:
            return shift % self.step, shift // self.step
        return shift // self.spacing, 0 * shift


class Patch(NamedTuple):
    """The packed input of a block, and how to fill it. Its axes are (channel, batch, *spatial)."""

    source: View
    sizes: tuple[Index, ...]
    runs: tuple[Runs, ...]
    view: View
    """The patch itself, in the thread's scratch."""
    run_strides: tuple[Index, ...]
    size: Index
    planes: Index
    """The number of channels if they are outermost, and otherwise 1."""
    mode: str
    route: Route
    mirror_route: Route | None
    """The copy for segments that a padding mode reverses or repeats."""
    fill: Pointer
    state: Pointer | None
    """The padding that this thread's patch holds already, if the mode is "zeros" and there is any."""
    prologue: Epilogue | None
    operands: tuple[View, ...]
    """The prologue's further inputs, which do not vary along the spatial axes."""

    def offsets(self, axis: int, shifts: Any) -> Any:
        """Return the offsets in the patch of the samples that lie `shifts` after the origin of an axis."""
        run, place = self.runs[axis].locate(shifts)
        return run * self.run_strides[axis] + place * self.view.strides[axis + 1]


def by_channel(view: View) -> View:
    """View an (N, C, *spatial) array as (C, N, *spatial), where the batch is one more axis of positions."""
    return View(view.pointer, (view.strides[1], view.strides[0], *view.strides[2:]))


def plan_patch(
    arena: Arena,
    source: View,
    sizes: Sequence[Index],
    channels: int,
    runs: Sequence[Runs],
    dtype: DType,
    *,
    channels_last: bool,
    whole: Sequence[bool],
    padded: bool,
    mode: str = "zeros",
    fill_value: float | Pointer = 0,
    prologue: Epilogue | None = None,
    operands: Sequence[View] = (),
) -> Patch:
    """Lay out a patch of up to `channels` channels.

    `whole` says, for the channels and each axis, whether every pack copies the full count. Reading a few
    vectors beyond any run is safe.
    """
    lanes = current_target().lanes(dtype)
    step = channels if channels <= 2 * lanes else padded_pitch(channels, dtype)
    step, strides, run_strides = step if channels_last else 1, list[Index](), list[Index]()
    for axis in reversed(runs):
        strides.insert(0, step)
        step *= axis.length
        run_strides.insert(0, step)
        step *= axis.number
    channel_stride = 1 if channels_last else where(step > 4 * lanes, padded_pitch(step, dtype), step)
    size = (step if channels_last else channels * channel_stride) + 2 * lanes
    view = View(arena.take(size + 16 * lanes, dtype), (channel_stride, *strides))
    limits = [channels, *(axis.length for axis in runs)]
    steps = [source.strides[0], *(stride * axis.step for stride, axis in zip(source.strides[1:], runs, strict=True))]
    mirrors = mode != "zeros"
    others = [operand.strides for operand in operands]
    route = plan_route(limits, (view.strides, steps, *others), () if mirrors else whole, follow=1)
    # Where a mode walks an axis backwards or stands still, no stride along it can be compiled in.
    unknown = [steps[0], *(abs(stride) * 64 + 64 for stride in steps[1:])]
    mirror_route = plan_route(limits, (view.strides, unknown, *others)) if mirrors else None
    value = fill_value if isinstance(fill_value, Pointer) else table(np.array([fill_value]).astype(dtype), dtype)
    state = arena.take_state(len(runs)) if padded and not mirrors else None
    return Patch(
        source,
        tuple(sizes),
        tuple(Runs(known_if_one(r.number), known_if_one(r.spacing), r.length, known_if_one(r.step)) for r in runs),
        view,
        tuple(run_strides),
        size,
        1 if channels_last else channels,
        mode,
        route,
        mirror_route,
        value,
        state,
        prologue,
        tuple(operands),
    )


class _Segment(NamedTuple):
    """Consecutive places of one run that come from evenly spaced samples."""

    offset: Index
    length: Index
    sample: Index
    step: Index


def pack(
    k: Kernel,
    patch: Patch,
    channel: Index,
    channels: Index,
    origins: Sequence[Index],
    lengths: Sequence[Index] | None = None,
) -> None:
    """Fill the patch with `channels` channels from `channel` on, and the samples from `origins` on.

    With `lengths`, only so much of each axis's runs is filled.
    """
    if patch.state is not None:
        _write_padding(k, patch, patch.state, origins)
    if lengths:
        patch = patch._replace(runs=tuple(runs._replace(length=n) for runs, n in zip(patch.runs, lengths, strict=True)))
    for segments in _segments(k, patch, origins):
        target = View(patch.view.pointer + sum(segment.offset for segment in segments), patch.view.strides)
        start = patch.source.at(channel, *(segment.sample for segment in segments)).pointer
        steps = (segment.step * stride for segment, stride in zip(segments, patch.source.strides[1:], strict=True))
        source = View(start, (patch.source.strides[0], *steps))
        counts = channels, *(segment.length for segment in segments)
        operands = [operand.at(channel, segments[0].sample) for operand in patch.operands]
        if patch.mirror_route is None:
            copy(k, patch.route, counts, target, source, *operands, epilogue=patch.prologue)
            continue
        moves = patch.route.moves
        compiled_in = [patch.route.loops[loop][0] for loop in (moves.column, moves.row) if loop is not None]
        rising = [segments[axis - 1].step > 0 for axis in compiled_in if axis]
        for case in k.cases(_all(rising), True):
            route = (patch.route, patch.mirror_route)[case]
            copy(k, route, counts, target, source, *operands, epilogue=patch.prologue)


def _all(conditions: Sequence[Index]) -> Index:
    return conditions[0] & _all(conditions[1:]) if conditions else True


def _write_padding(k: Kernel, patch: Patch, state: Pointer, origins: Sequence[Index]) -> None:
    """Write constant padding: into the whole patch at first, and later at the ends of axes whose padding has moved."""
    is_new, rows = state[0] == 0, 1
    with k.when(is_new):
        fill(k, patch.view.pointer, patch.size, patch.fill[0])
    for axis, (origin, runs, size) in enumerate(zip(origins, patch.runs, patch.sizes, strict=True)):
        is_inside, stride = (origin >= 0) & (origin + runs.last < size), patch.view.strides[axis + 1]
        with k.when(remember(state + axis, [where(is_inside, 2, 2 * origin + 1)]) & ~(is_inside | is_new)):
            counts, strides = (patch.planes, rows), (patch.view.strides[0], runs.number * patch.run_strides[axis])
            for run in k.times(runs.number):
                first, last = samples_of(origin + run * runs.spacing, runs, size)
                for low, high in (0, first), (last, runs.length):
                    start = patch.view.pointer + (run * patch.run_strides[axis] + low * stride)
                    _fill_rows(k, View(start, strides), counts, (high - low) * stride, patch.fill[0])
        rows *= runs.samples


@routine
def _fill_rows(k: Kernel, target: View, counts: tuple[Index, Index], length: Index, value: Value) -> None:
    with k.when(length > 0):
        for indices in k.grid(counts):
            fill.emit(k, target.at(*indices).pointer, length, value)


def samples_of(origin: Index, runs: Runs, size: Index) -> tuple[Index, Index]:
    """Return the range of a run's places that are not padding: the first, and the one past the last."""
    first, last = (clamp(ceil_div(end - origin, runs.step), 0, runs.length) for end in (0, size))
    return first, last


def _segments(k: Kernel, patch: Patch, origins: Sequence[Index], axis: int = 0) -> Iterator[list[_Segment]]:
    """Loop over all combinations of a segment of each axis from `axis` on."""
    if axis == len(origins):
        yield []
        return
    runs, size, stride = patch.runs[axis], patch.sizes[axis], patch.view.strides[axis + 1]
    for run in k.times(runs.number):
        origin, offset = origins[axis] + run * runs.spacing, run * patch.run_strides[axis]
        for segment in _run_segments(k, origin, runs, size, patch.mode if axis else "zeros"):
            for inner in _segments(k, patch, origins, axis + 1):
                yield [segment._replace(offset=offset + segment.offset * stride), *inner]


def _run_segments(k: Kernel, origin: Index, runs: Runs, size: Index, mode: str) -> Iterator[_Segment]:
    if mode == "zeros":
        first, last = samples_of(origin, runs, size)
        with k.when(first < last):
            yield _Segment(first, last - first, origin + first * runs.step, runs.step)
        return
    place = k.variable(0)
    for again in k.loop():
        source = resolve(origin + place.value * runs.step, size, mode)
        length = minimum(ceil_div(source.length, runs.step), runs.length - place.value)
        yield _Segment(place.value, length, source.first, source.direction * runs.step)
        place.value += length
        again.value = place.value < runs.length
