"""The kernel of every window operation: each element of the result reduces its own sources, and is stored once.

Nothing is packed, zeroed or added to in memory, so a gradient needs no atomics. Vectors run one of three ways:

| along    | a vector holds                         | suits                                    |
|----------|----------------------------------------|------------------------------------------|
| CHANNELS | one position of several channels       | channels-last, and whatever else is left |
| PIXELS   | one phase of several periods of a row  | channels-first                           |
| TAPS     | part of one window                     | wide windows that hardly overlap         |
"""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, Value, convert, join, minimum, routine, where
from faltung.cpu.steps.blocking import Cut, locate
from faltung.cpu.steps.copy import View, load_strided, strided
from faltung.cpu.steps.reductions import Cell, Places, Reduction, State, Term
from faltung.cpu.steps.sources import Rule, Run, Window

# Up to this stride, loading whole vectors and shuffling beats loading each element.
MAX_SHUFFLED_STEP = 4
_CHANNEL_AXIS = 1


class Along(enum.Enum):
    CHANNELS = "channels"
    PIXELS = "pixels"
    TAPS = "taps"


@dataclass(frozen=True)
class Tile:
    along: Along
    lanes: int
    vectors: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


_ONE_ELEMENT = Tile(Along.CHANNELS, 1)


class Interior(NamedTuple):
    """The part of a row in which runs repeat: `periods` periods from result `first` and source `origin` on."""

    first: Index
    origin: Index
    periods: Index
    advance: Index
    """The sources that a period moves on by."""
    phases: tuple[Run, ...]
    """The run of each result in the first period, counted from `origin`."""


class Job(NamedTuple):
    """Views are (N, C, *spatial). Those of columns have an axis for each axis's taps before the spatial ones."""

    reduction: Reduction
    tile: Tile
    order: tuple[Index, ...]
    """The result's axes, outermost loop first."""
    cuts: tuple[Cut, ...]
    """Of these loops. The one that vectors run along counts tiles."""
    rules: tuple[Rule, ...]
    interior: Interior | None
    channels: Index
    sizes: tuple[Index, ...]
    """The spatial sizes over which places are flat."""
    row: Index
    """The length of the result's last axis."""
    inputs: tuple[View, ...]
    results: tuple[View, ...]
    divisors: tuple[Window, ...] = ()
    """For a mean: the windows whose runs are as long as its divisor, by the result's indices."""
    term_divisors: tuple[Window, ...] = ()
    """For a mean's gradient: the same, by the sources' indices."""


class _Source(NamedTuple):
    """A term, or the start of those that later axes tell apart."""

    pointers: Sequence[Pointer]
    distance: Index = 0
    divisor: Index = 1
    fresh: Value | None = None
    """The lanes that no earlier term has shown, if that is not all."""


@routine
def gather(k: Kernel, task: Value, job: Job) -> None:
    starts, lengths = locate(task, job.cuts)
    loops = list(zip(job.order, starts, lengths, strict=True))
    if job.interior is None:
        for indices, runs in _walk(k, job, loops, {}, {}):
            _tile(k, job, indices, runs[:-1], runs[-1:])
        return
    for indices, runs in _walk(k, job, loops[:-1], {}, {}):
        with k.when(starts[-1] == 0):
            _borders(k, job, job.interior, indices, runs)
        for number in k.range(starts[-1], starts[-1] + lengths[-1], nonempty=True):
            _periods(k, job, job.interior, indices, runs, number)


def _walk(
    k: Kernel, job: Job, loops: Sequence[tuple[int, Index, Index]], indices: dict[int, Value], runs: dict[int, Run]
) -> Iterator[tuple[list[Value], list[Run]]]:
    """The result's indices in a block, and their runs. Each run is found in the outermost loop that settles it."""
    if not loops:
        yield [indices[axis] for axis in sorted(indices)], [runs[axis] for axis in sorted(runs)]
        return
    (axis, start, length), rank = loops[0], len(job.rules)
    for index in k.range(start, start + length, nonempty=True):
        tiled = axis == _CHANNEL_AXIS and job.tile.along is Along.CHANNELS
        bound = indices | {axis: _tile_start(index, job.tile, job.channels) if tiled else index}
        found = dict(runs)
        for spatial in range(rank):
            own = range(2 + spatial, len(job.order), rank)
            if axis in own and all(other in bound for other in own):
                found[spatial] = _run(job.rules[spatial], *(bound[other] for other in own))
        yield from _walk(k, job, loops[1:], bound, found)


def _run(rule: Any, *indices: Value) -> Run:
    """`indices` are a position, after a tap if the result is columns."""
    return (rule.only(indices[0]) if len(indices) > 1 else rule).run(indices[-1])  # type: ignore[no-any-return]


def _tile_start(number: Value, tile: Tile, size: Index) -> Index:
    """The last tile moves back to fit, and stores some elements again."""
    return number if tile.width == 1 else minimum(number * tile.width, size - tile.width)


def _last_tap(job: Job, indices: Sequence[Value]) -> Sequence[Value]:
    """The tap along the last axis, if the result is columns."""
    rank = len(job.rules)
    return [indices[1 + rank]] if len(job.order) > 2 + rank else []


def _borders(k: Kernel, job: Job, interior: Interior, indices: Sequence[Value], runs: Sequence[Run]) -> None:
    """The ends of a row, an element at a time."""
    inside = interior.periods * len(interior.phases)
    for number in k.range(job.row - inside):
        index = where(number < interior.first, number, number + inside)
        run = _run(job.rules[-1], *_last_tap(job, indices), index)
        _tile(k, job._replace(tile=_ONE_ELEMENT, interior=None), [*indices, index], runs, [run])


def _periods(
    k: Kernel, job: Job, interior: Interior, indices: Sequence[Value], runs: Sequence[Run], number: Value
) -> None:
    """Tile `number` of a row's interior, where no window is clipped."""
    period = _tile_start(number, job.tile, interior.periods)
    origin = interior.origin + period * interior.advance
    phases = [run._replace(first=origin + run.first) for run in interior.phases]
    for tap in _last_tap(job, indices):
        assert isinstance(job.rules[-1], Window)
        phases = [Run(origin + tap * job.rules[-1].dilation, 1)]
    whole = job._replace(divisors=_unclipped(job.divisors), term_divisors=_unclipped(job.term_divisors))
    _tile(k, whole, [*indices, interior.first + period * len(phases)], runs, phases)


def _unclipped(windows: tuple[Window, ...]) -> tuple[Window, ...]:
    return (*windows[:-1], windows[-1]._replace(clipped=False)) if windows else ()


def _tile(k: Kernel, job: Job, indices: Sequence[Value], runs: Sequence[Run], phases: Sequence[Run]) -> None:
    """Compute the tile at `indices`. `runs` are those of all axes but the last, which has one for each phase."""
    reduction, tile, spatial = job.reduction, job.tile, indices[-len(job.rules) :]
    cells = [
        [_cell(k, job, spatial, [*runs, run], phase, vector) for vector in range(tile.vectors)]
        for phase, run in enumerate(phases)
    ]
    states = [[[k.variable(value) for value in reduction.start(cell)] for cell in row] for row in cells]
    plane = _Source([view.at(*indices[:2]).pointer for view in job.inputs])
    for outer in _sources(k, job, plane, runs):
        for run, row, variables in zip(phases, cells, states, strict=True):
            if tile.along is Along.TAPS:
                sources = _strips(k, job, outer, run)
            else:
                sources = _sources(k, job, outer, [run], len(runs), unroll=tile.along is Along.PIXELS)
            for source in sources:
                for vector, (cell, state) in enumerate(zip(row, variables, strict=True)):
                    term = Term(_load(job, source, vector), source.distance, source.divisor)
                    for variable, value in zip(
                        state, reduction.take([v.value for v in state], term, cell), strict=True
                    ):
                        variable.value = value
    divisor = math.prod(window.run(index).length for window, index in zip(job.divisors, spatial, strict=False))
    for vector in range(tile.vectors):
        finished = [
            _finish(job, [variable.value for variable in variables[vector]], row[vector], divisor)
            for row, variables in zip(cells, states, strict=True)
        ]
        for number, view in enumerate(job.results):
            step = view.strides[-1 if tile.along is Along.PIXELS else _CHANNEL_AXIS]
            target = view.at(*indices).pointer + vector * tile.lanes * len(phases) * step
            _store(target, step, [convert(values[number], target.dtype) for values in finished])


def _cell(k: Kernel, job: Job, spatial: Sequence[Value], runs: Sequence[Run], phase: int, vector: int) -> Cell:
    if job.interior is None:
        result_step, source_step = 0, int(job.tile.along is Along.TAPS)
    else:
        result_step, source_step = len(job.interior.phases), job.interior.advance
    lane = vector * job.tile.lanes
    places = Places(_flat(spatial, job.sizes) + (phase + lane * result_step), result_step)
    sources = Places(_flat([run.first for run in runs], job.sizes) + lane * source_step, source_step)
    return Cell(k, job.tile.lanes, places, sources)


def _flat(indices: Sequence[Index], sizes: Sequence[Index]) -> Index:
    return indices[-1] + _flat(indices[:-1], sizes[:-1]) * sizes[-1] if len(indices) > 1 else indices[0]


def _sources(
    k: Kernel, job: Job, start: _Source, runs: Sequence[Run], axis: int = 0, unroll: bool = False
) -> Iterator[_Source]:
    """Every combination of the runs of the spatial axes from `axis` on, in row-major order."""
    if not runs:
        yield start
        return
    run, rank = runs[0], len(job.rules)
    unrolled = isinstance(run.length, int) and (unroll or run.length == 1)
    numbers: Iterable[Index] = range(run.length) if unrolled else k.range(run.length)
    for number in numbers:
        sample, pointers = run.first + number * run.step, []
        for pointer, view in zip(start.pointers, job.inputs, strict=True):
            if len(view.strides) > 2 + rank:
                pointer += (run.tap + number * run.tap_step) * view.strides[2 + axis]
            stride = view.strides[axis - rank]
            pointers.append(pointer + run.first * stride + number * (run.step * stride))
        distance = start.distance + number * (run.step * math.prod(job.sizes[axis + 1 :]))
        divisor = start.divisor * job.term_divisors[axis].run(sample).length if job.term_divisors else 1
        yield from _sources(k, job, _Source(pointers, distance, divisor), runs[1:], axis + 1)


def _strips(k: Kernel, job: Job, start: _Source, run: Run) -> Iterator[_Source]:
    """Vectors that cover a contiguous run. The last moves back to fit."""
    lanes, pointer = job.tile.lanes, start.pointers[0] + run.first
    last = run.length - lanes
    for offset in k.range(0, last, lanes):
        yield _Source([pointer + offset], start.distance + offset)
    seen = convert(k.index((0 - run.length) & (lanes - 1)), job.reduction.dtype)
    fresh = k.constant(range(lanes), seen.dtype) >= seen if job.reduction.adds else None
    yield _Source([pointer + last], start.distance + last, fresh=fresh)


def _load(job: Job, source: _Source, vector: int) -> list[Value]:
    lanes, values = job.tile.lanes, []
    for pointer, view in zip(source.pointers, job.inputs, strict=True):
        if job.interior is None:
            step = 1 if job.tile.along is Along.TAPS else view.strides[_CHANNEL_AXIS]
        else:
            step = view.strides[-1] * job.interior.advance
        shuffled = isinstance(step, int) and -1 <= step <= MAX_SHUFFLED_STEP
        value = load_strided(pointer + vector * lanes * step, step if shuffled else pointer.k.index(step), lanes)
        values.append(value if source.fresh is None else where(source.fresh, convert(value, job.reduction.dtype), 0))
    return values


def _finish(job: Job, state: State, cell: Cell, divisor: Index) -> State:
    state = job.reduction.settle(state, cell)
    while job.tile.along is Along.TAPS and state[0].lanes > 1:
        low, high = zip(*(value.halves() for value in state), strict=True)
        state = job.reduction.merge(list(low), list(high))
    return job.reduction.finish(state, divisor)


def _store(target: Pointer, step: Index, phases: Sequence[Value]) -> None:
    """Interleave the phases, and store them `step` apart."""
    count, lanes = len(phases), phases[0].lanes
    if not (isinstance(step, int) and step == 1):
        for place, element in enumerate(strided(target, step, count * lanes)):
            element[0] = phases[place % count][place // count]
    elif count == 1:
        target[0] = phases[0]
    else:
        joined = join(phases)
        for start in range(0, count * lanes, lanes):
            target[start] = joined.shuffle([at % count * lanes + at // count for at in range(start, start + lanes)])
