"""The kernel of every window operation: each element of the result reduces its own sources, and is stored once.

Nothing is packed, zeroed or added to in memory, so a gradient needs no atomics. Vectors run one of three ways:

| along    | a vector holds                         | suits                                    |
|----------|----------------------------------------|------------------------------------------|
| CHANNELS | one position of several channels       | channels-last, and whatever else is left |
| PIXELS   | one phase of several periods of a row  | channels-first                           |
| TAPS     | part of one window                     | wide windows that hardly overlap         |
"""

import enum
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from faltung.cpu.blocks.blocking import Split, locate
from faltung.cpu.jit import Index, Kernel, Pointer, Value, Variable, clamp, convert, dot, minimum, routine, where
from faltung.cpu.micro.copy import MAX_SHUFFLED_STEP, View, load_strided, store_interleaved, strided
from faltung.cpu.windows.reductions import Cell, Places, Reduction, State, WindowTerm
from faltung.cpu.windows.resampling import Blend, Blended, Nearest, Repeats
from faltung.cpu.windows.sources import Adaptive, Cover, SlidingWindow, SourceRun

SourceRule: TypeAlias = SlidingWindow | Cover | Adaptive | Nearest | Repeats | Blend | Blended

_CHANNEL_AXIS = 1


class Along(enum.Enum):
    CHANNELS = "channels"
    PIXELS = "pixels"
    TAPS = "taps"


@dataclass(frozen=True)
class GatherTile:
    """The register tile: `vectors` vectors of `lanes` elements."""

    along: Along
    lanes: int
    vectors: int = 1

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


_ONE_ELEMENT = GatherTile(Along.CHANNELS, 1)


class Interior(NamedTuple):
    """The part of a row in which runs repeat: `periods` periods from result `first` and source `origin` on."""

    first: Index
    origin: Index
    periods: Index
    advance: Index
    """How many sources lie between one period and the next."""
    phases: tuple[SourceRun, ...]
    """The run of each result in the first period, counted from `origin`."""


class GatherJob(NamedTuple):
    """The arguments of `gather`. Views are (N, C, *spatial), and those of columns (N, C, *taps, *spatial)."""

    reduction: Reduction
    tile: GatherTile
    order: tuple[Index, ...]
    """The result's axes, outermost loop first."""
    splits: tuple[Split, ...]
    """The blocks of each loop. The loop that vectors run along counts tiles."""
    rules: tuple[SourceRule, ...]
    interior: Interior | None
    channels: Index
    pitches: tuple[Index, ...]
    """What a step along each spatial axis adds to a flat index, as a maximum's indices are."""
    row: Index
    """The length of the result's last axis."""
    inputs: tuple[View, ...]
    results: tuple[View, ...]
    divisors: tuple[Any, ...] = ()
    """The windows whose lengths divide a mean, looked up by the result's indices."""
    term_divisors: tuple[Any, ...] = ()
    """The windows whose lengths divide the terms of a mean's gradient, looked up by the sources' indices."""


class _Corner(NamedTuple):
    """Where the loops so far have led. Each adds its own share, so that inner ones repeat no arithmetic."""

    inputs: Sequence[Pointer]
    """The address of the first source in each input."""
    results: Sequence[Pointer]
    indices: dict[int, Index]
    runs: dict[int, SourceRun]
    place: Index = 0
    source_place: Index = 0
    divisor: Index = 1


class _Source(NamedTuple):
    """A term, or the first of those that later axes tell apart."""

    pointers: Sequence[Pointer]
    distance: Index = 0
    divisor: Index = 1
    weight: Value | None = None
    fresh: Value | None = None
    """The lanes that no earlier term has shown, if that is not all."""


@routine
def gather(k: Kernel, task: Value, job: GatherJob) -> None:
    starts, lengths = locate(task, job.splits)
    loops = list(zip(job.order, starts, lengths, strict=True))
    origin = _Corner([view.pointer for view in job.inputs], [view.pointer for view in job.results], {}, {})
    if job.interior is None:
        for corner in _walk(k, job, origin, loops):
            _tile(k, job, corner)
        return
    for row in _walk(k, job, origin, loops[:-1]):
        for number in k.range(starts[-1], starts[-1] + lengths[-1], nonempty=True):
            _periods(k, job, job.interior, row, number)
        with k.when(starts[-1] == 0):
            _borders(k, job, job.interior, row)


def _walk(k: Kernel, job: GatherJob, corner: _Corner, loops: Sequence[tuple[int, Index, Index]]) -> Iterator[_Corner]:
    if not loops:
        yield corner
        return
    axis, start, length = loops[0]
    tiled = axis == _CHANNEL_AXIS and job.tile.along is Along.CHANNELS
    for index in k.range(start, start + length, nonempty=True):
        inner = _enter(job, corner, axis, _tile_start(index, job.tile, job.channels) if tiled else index)
        yield from _walk(k, job, inner, loops[1:])


def _enter(job: GatherJob, corner: _Corner, axis: int, index: Index, run: SourceRun | None = None) -> _Corner:
    """Move to `index` on an axis of the result. That settles a run, in columns once its tap is known as well."""
    corner = corner._replace(
        results=_moved(corner.results, job.results, axis, index), indices=corner.indices | {axis: index}
    )
    if axis <= _CHANNEL_AXIS:
        return corner._replace(inputs=_moved(corner.inputs, job.inputs, axis, index))
    spatial = (axis - 2) % len(job.rules)
    *taps, position = (corner.indices.get(own) for own in range(2 + spatial, len(job.order), len(job.rules)))
    if position is None or any(tap is None for tap in taps):
        return corner
    rule: Any = job.rules[spatial]
    run = run or (rule.only(*taps) if taps else rule).run(position)
    return corner._replace(
        inputs=_stepped(job, corner.inputs, spatial, run.first, run.tap),
        runs=corner.runs | {spatial: run},
        place=corner.place + position * job.pitches[spatial],
        source_place=corner.source_place + run.first * job.pitches[spatial],
        divisor=corner.divisor * job.divisors[spatial].run(position).length if job.divisors else 1,
    )


def _moved(pointers: Sequence[Pointer], views: Sequence[View], axis: int, count: Index) -> list[Pointer]:
    return [pointer + dot([count], [view.strides[axis]]) for pointer, view in zip(pointers, views, strict=True)]


def _stepped(job: GatherJob, inputs: Sequence[Pointer], spatial: int, samples: Index, taps: Index) -> list[Pointer]:
    """Move along a spatial axis of the inputs, and along its taps if they are columns."""
    if len(job.inputs[0].strides) > 2 + len(job.rules):
        inputs = _moved(inputs, job.inputs, 2 + spatial, taps)
    return _moved(inputs, job.inputs, spatial - len(job.rules), samples)


def _tile_start(number: Value, tile: GatherTile, size: Index) -> Index:
    """Return where a tile starts. The last moves back to fit, and stores some elements again."""
    return number if tile.width == 1 else minimum(number * tile.width, size - tile.width)


def _borders(k: Kernel, job: GatherJob, interior: Interior, row: _Corner) -> None:
    """Compute the ends of a row, an element at a time."""
    inside, job = interior.periods * len(interior.phases), job._replace(tile=_ONE_ELEMENT, interior=None)
    for number in k.range(job.row - inside):
        _tile(k, job, _enter(job, row, job.order[-1], where(number < interior.first, number, number + inside)))


def _periods(k: Kernel, job: GatherJob, interior: Interior, row: _Corner, number: Value) -> None:
    """Compute tile `number` of a row's interior, where no window is clipped."""
    period, rule = _tile_start(number, job.tile, interior.periods), job.rules[-1]
    origin = interior.origin + period * interior.advance
    if isinstance(rule, SlidingWindow) and len(job.order) > 2 + len(job.rules):
        origin += row.indices[1 + len(job.rules)] * rule.dilation
    job = job._replace(divisors=_unclipped(job.divisors), term_divisors=_unclipped(job.term_divisors))
    _tile(k, job, _enter(job, row, job.order[-1], interior.first + period * len(interior.phases), SourceRun(origin, 1)))


def _unclipped(windows: tuple[SlidingWindow, ...]) -> tuple[SlidingWindow, ...]:
    return (*windows[:-1], windows[-1]._replace(clipped=False)) if windows else ()


def _tile(k: Kernel, job: GatherJob, corner: _Corner) -> None:
    """Compute and store one tile: `tile.vectors` cells for each phase, with their states in registers."""
    reduction, tile, last = job.reduction, job.tile, len(job.rules) - 1
    phases = job.interior.phases if job.interior else [corner.runs[last]]
    cells = [[_cell(k, job, corner, phase, vector) for vector in range(tile.vectors)] for phase in range(len(phases))]
    states = [[[k.variable(value) for value in reduction.start(cell)] for cell in row] for row in cells]
    for outer in _outer_sources(k, job, _Source(corner.inputs), corner.runs, last):
        for run, row, row_states in zip(phases, cells, states, strict=True):
            for source in _last_sources(k, job, outer, run):
                for vector, (cell, state) in enumerate(zip(row, row_states, strict=True)):
                    term = WindowTerm(_load(job, source, vector), source.distance, source.divisor, source.weight)
                    for variable, value in zip(state, reduction.take(_values(state), term, cell), strict=True):
                        variable.value = value
    for vector in range(tile.vectors):
        finished = [
            _finish(job, _values(row_states[vector]), row[vector], corner.divisor)
            for row, row_states in zip(cells, states, strict=True)
        ]
        for number, (pointer, view) in enumerate(zip(corner.results, job.results, strict=True)):
            step = view.strides[-1 if job.interior else _CHANNEL_AXIS]
            target = pointer + vector * tile.lanes * len(phases) * step
            _store(target, step, [convert(values[number], target.dtype) for values in finished])


def _values(variables: Sequence[Variable]) -> State:
    return [variable.value for variable in variables]


def _cell(k: Kernel, job: GatherJob, corner: _Corner, phase: int, vector: int) -> Cell:
    if job.interior is None:
        result_step, source_step = 0, int(job.tile.along is Along.TAPS)
    else:
        result_step, source_step = len(job.interior.phases), job.interior.advance
    lane = vector * job.tile.lanes
    places = Places(corner.place, phase + lane * result_step, result_step)
    return Cell(k, job.tile.lanes, places, Places(corner.source_place, lane * source_step, source_step))


def _along(
    k: Kernel, job: GatherJob, start: _Source, spatial: int, run: SourceRun, unroll: bool = False
) -> Iterator[_Source]:
    """Loop over the sources of a run that begins at `start`."""
    rule = job.rules[spatial]
    unroll = unroll or (isinstance(rule, Blend) and spatial >= len(job.rules) - 2)
    unrolled = isinstance(run.length, int) and (unroll or run.length == 1)
    numbers: Iterable[Index] = range(run.length) if unrolled else k.range(run.length)
    for number in numbers:
        offset, divisor = number * run.step, start.divisor
        if job.term_divisors:
            divisor *= job.term_divisors[spatial].run(run.first + offset).length
        pointers = _stepped(job, start.pointers, spatial, offset, number * run.tap_step)
        weight = start.weight
        if isinstance(rule, (Blend, Blended)):
            tap, whole = k.index(run.tap + number * run.tap_step), k.index(rule.places.divisor)
            share = whole - abs(clamp(tap, *run.ends) if run.ends else tap)
            share = convert(share, job.reduction.dtype) / convert(whole, job.reduction.dtype)
            weight = share if weight is None else weight * share
        yield _Source(pointers, start.distance + offset * job.pitches[spatial], divisor, weight)


def _outer_sources(
    k: Kernel, job: GatherJob, start: _Source, runs: dict[int, SourceRun], axes: int
) -> Iterator[_Source]:
    """Loop over the sources of the first `axes` spatial axes, in row-major order."""
    if not axes:
        yield start
        return
    for outer in _outer_sources(k, job, start, runs, axes - 1):
        yield from _along(k, job, outer, axes - 1, runs[axes - 1])


def _last_sources(k: Kernel, job: GatherJob, start: _Source, run: SourceRun) -> Iterator[_Source]:
    last = len(job.rules) - 1
    if job.tile.along is Along.TAPS:
        return _strips(k, job, start, run.length)
    if job.interior:
        start = start._replace(pointers=_stepped(job, start.pointers, last, run.first, run.tap))
    return _along(k, job, start, last, run, unroll=job.interior is not None)


def _strips(k: Kernel, job: GatherJob, start: _Source, length: Index) -> Iterator[_Source]:
    """Loop over vectors that cover a contiguous run. The last moves back to fit."""
    lanes, (pointer,) = job.tile.lanes, start.pointers
    for offset in k.range(0, length - lanes, lanes):
        yield _Source([pointer + offset], start.distance + offset)
    seen = convert(k.index(-length & (lanes - 1)), job.reduction.dtype)
    fresh = k.constant(range(lanes), seen.dtype) >= seen if job.reduction.adds else None
    yield _Source([pointer + (length - lanes)], start.distance + (length - lanes), fresh=fresh)


def _load(job: GatherJob, source: _Source, vector: int) -> list[Value]:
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


def _finish(job: GatherJob, state: State, cell: Cell, divisor: Index) -> State:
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
        store_interleaved(target, phases)
