"""Pooling, resampling, patches and their gradients, each planned as one or two gathers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from faltung.core.coordinates import Coordinates
from faltung.core.dtypes import BOOL, INT32, INT64, UINT8, DType, is_float
from faltung.core.geometry import Axis
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass, WindowProblem
from faltung.cpu.blocks.blocking import Split, count_blocks
from faltung.cpu.jit import Index, Known, Pointer, ceil_div, current_target, where, working_type
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import MAX_SHUFFLED_STEP, View
from faltung.cpu.runtime.builder import Builder, Stage
from faltung.cpu.runtime.memory import Arena, Region
from faltung.cpu.windows.gather import Along, GatherJob, GatherTile, Interior, SourceRule, gather
from faltung.cpu.windows.reductions import ArgMaximum, Copy, Maximum, Reduction, summation
from faltung.cpu.windows.regroup import even_windows, merge_whole_axes, split_blocks
from faltung.cpu.windows.resampling import Blend, Blended, Nearest, Repeats
from faltung.cpu.windows.sources import MAX_PHASES, Adaptive, Cover, IndexRange, SlidingWindow, SourceRun, known

# With fewer lanes than this a vector gains too little, and with more its shuffles take too long to compile.
_MIN_LANES, _MAX_LANES = 4, 16
# Finding a tile's runs and entering their loops costs about as much as this many vectors.
_TILE_OVERHEAD = 3
# Vectors side by side along a long row or window. They hide an addition's latency and share the loops' cost.
_CHAINS = 4
# A task's fixed cost is about 1 % of this.
_CYCLES_PER_TASK = 30_000


class _Array(NamedTuple):
    pointer: Pointer
    operand: TensorDesc


class _Work(NamedTuple):
    """One gather, before its vectors and blocks are chosen."""

    reduction: Reduction
    rules: tuple[SourceRule, ...]
    inputs: Sequence[_Array]
    results: Sequence[_Array]
    divisors: tuple[SourceRule, ...] = ()
    term_divisors: tuple[SourceRule, ...] = ()


class WindowGather:
    name = "gather"
    exact = True

    def why_unsupported(self, problem: WindowProblem) -> str | None:
        if not problem.kind.is_forward and any(
            a.count > 1 and a.dilation > 1 and a.stride >= 2**31 for a in problem.axes
        ):
            return "with dilation, the stride must be below 2**31"
        return None

    def cost(self, problem: WindowProblem) -> float:
        return 0

    def lower(self, problem: WindowProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        if not problem.result.size:
            return
        problem = split_blocks(merge_whole_axes(even_windows(problem)), MAX_PHASES)
        arrays = list(map(_Array, pointers, problem.arrays))
        pitches = (*TensorDesc.dense(problem.x.shape[2:], INT64).strides[:-1], Known(1))
        builder.add(*(_stage(work, pitches) for work in _PASSES[problem.kind](problem, arrays)))


WINDOWS = (WindowGather(),)


def _windows(problem: WindowProblem) -> tuple[SourceRule, ...]:
    return tuple(
        Adaptive(axis.size, axis.count) if problem.adaptive and axis.size % axis.count else SlidingWindow.of(axis)
        for axis in problem.axes
    )


def _covers(problem: WindowProblem) -> tuple[SourceRule, ...]:
    pairs = zip(_windows(problem), problem.axes, strict=True)
    return tuple(Adaptive(*rule[::-1]) if isinstance(rule, Adaptive) else Cover.of(axis) for rule, axis in pairs)


def _maximum(problem: WindowProblem, places: bool) -> Maximum:
    dtype = problem.x.dtype
    dtype = working_type(dtype) if is_float(dtype) else UINT8 if dtype == BOOL else dtype
    return ArgMaximum(dtype, INT32 if math.prod(problem.x.shape[2:]) < 2**31 else INT64) if places else Maximum(dtype)


def _sum(rules: Sequence[SourceRule], dtype: DType, exact_mean: bool = False) -> Reduction:
    return summation(dtype, math.prod(rule.longest() for rule in rules), exact_mean)


def _max_pool(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    x, *results = arrays
    return [_Work(_maximum(problem, len(results) > 1), _windows(problem), [x], results[::-1])]


def _max_pool_grad(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    """Find the place of each maximum, and then have each sample sum the windows that chose it."""
    y, x, result = arrays
    maximum, rules = _maximum(problem, places=True), _covers(problem)
    assert isinstance(maximum, ArgMaximum)
    order = (0, *range(2, len(problem.y.shape)), 1) if problem.x.is_channels_last else None
    places = _Array(
        Arena(Region.SHARED).take(problem.y.size, maximum.place),
        TensorDesc.dense(problem.y.shape, maximum.place, order),
    )
    return [
        _Work(maximum, _windows(problem), [x], [places]),
        _Work(_sum(rules, problem.result.dtype), rules, [y, places], [result]),
    ]


def _divisors(problem: WindowProblem) -> tuple[SourceRule, ...]:
    def with_padding(axis: Axis) -> Axis:
        return replace(axis, size=axis.before + axis.size + axis.after, before=0, after=0)

    return _windows(
        replace(problem, axes=tuple(map(with_padding, problem.axes))) if problem.count_include_pad else problem
    )


def _avg_pool(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    (x, y), rules = arrays, _windows(problem)
    return [_Work(_sum(rules, problem.x.dtype, exact_mean=True), rules, [x], [y], _divisors(problem))]


def _adjoint(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    y, x = arrays
    rules = tuple(map(_repeats, problem.axes)) if problem.kind is WindowPass.UPSAMPLE_GRAD else _covers(problem)
    divisors = _divisors(problem) if problem.kind is WindowPass.AVG_POOL_GRAD else ()
    return [_Work(_sum(rules, problem.x.dtype), rules, [y], [x], term_divisors=divisors)]


def _repeats(axis: Axis) -> SourceRule:
    """Return the rule of a nearest upsampling's gradient. At a whole factor it is a window, which needs no division."""
    if axis.count % axis.size:
        return Repeats(axis.count, axis.size)
    factor = int(axis.count // axis.size)
    return SlidingWindow.of(Axis(axis.count, axis.size, factor, factor))._replace(clipped=False)


def _copy(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    bits = np.dtype(f"u{problem.x.dtype.itemsize}")
    x, y = (array._replace(pointer=array.pointer.cast(bits)) for array in arrays)
    if problem.kind is WindowPass.IM2COL:
        return [_Work(Copy(bits), _windows(problem), [x], [y])]
    pairs = zip(
        problem.axes, problem.coordinates or [Coordinates(a.size, 0, a.count) for a in problem.axes], strict=True
    )
    return [_Work(Copy(bits), tuple(Nearest.of(axis.size, axis.count, places) for axis, places in pairs), [x], [y])]


def _linear(problem: WindowProblem, arrays: Sequence[_Array]) -> list[_Work]:
    blends = [Blend.of(a.size, a.count, places) for a, places in zip(problem.axes, problem.coordinates, strict=True)]
    rules: tuple[SourceRule, ...] = tuple(blends) if problem.kind.is_forward else tuple(map(Blended, blends))
    return [_Work(_sum(rules, problem.x.dtype), rules, arrays[:1], arrays[1:])]


_PASSES: dict[WindowPass, Callable[[WindowProblem, Sequence[_Array]], list[_Work]]] = {
    WindowPass.MAX_POOL: _max_pool,
    WindowPass.MAX_POOL_GRAD: _max_pool_grad,
    WindowPass.AVG_POOL: _avg_pool,
    WindowPass.AVG_POOL_GRAD: _adjoint,
    WindowPass.UPSAMPLE: _copy,
    WindowPass.UPSAMPLE_GRAD: _adjoint,
    WindowPass.LINEAR: _linear,
    WindowPass.LINEAR_GRAD: _linear,
    WindowPass.IM2COL: _copy,
    WindowPass.COL2IM: _adjoint,
}


def _interior(work: _Work) -> Interior | None:
    """Return the part of the last axis that vectors of pixels can take, if there is enough of it."""
    rule, columns = work.rules[-1], len(work.inputs[0].operand.shape) > 2 + len(work.rules)
    results, advance = rule.period()
    if isinstance(rule, Adaptive) or (results > MAX_PHASES):
        return None
    span = rule.interior()
    if isinstance(rule, Cover) and not columns and rule.window.windows == 1 and not rule.window.clipped:
        if (rule.window.taps, rule.window.dilation) == (rule.window.size, 1):
            advance, span = 0, IndexRange(0, rule.window.size)
    elif isinstance(rule, Cover) and work.term_divisors:
        span = rule.interior(work.term_divisors[-1].interior())  # type: ignore[union-attr]
    if span.stop - span.start < results * _MIN_LANES:
        return None
    runs = [rule.pattern().run(span.start + phase) for phase in range(results)]
    if len(work.results[0].operand.shape) > 2 + len(work.rules):
        runs = [run._replace(length=1) for run in runs]
    origin, has_taps = runs[0].first, columns or isinstance(rule, (Blend, Blended))
    phases = (run._replace(first=run.first - origin, length=max(run.length, 0), tap=run.tap * has_taps) for run in runs)
    return Interior(
        span.start,
        origin,
        (span.stop - span.start) // results,
        known(advance),
        tuple(SourceRun._make([*map(known, run[:-1]), ()]) for run in phases),
    )


def _narrowed(lanes: int, count: Index) -> int:
    """Halve `lanes` until `count` fills them."""
    return _narrowed(lanes // 2, count) if count < lanes else lanes


def _choose_tile(work: _Work, channels_last: bool) -> tuple[GatherTile, Interior | None]:
    target, reduction, rule = current_target(), work.reduction, work.rules[-1]
    source, channels = work.inputs[0].operand, int(work.results[0].operand.shape[1])
    lanes = min(max(target.lanes(reduction.widest), _MIN_LANES), _MAX_LANES)
    if not (channels_last and channels >= _MIN_LANES):
        interior = _interior(work)
        sparse = interior is None or interior.advance > MAX_SHUFFLED_STEP
        contiguous = isinstance(rule, SlidingWindow) and not rule.clipped and rule.dilation == 1 == source.strides[-1]
        if sparse and contiguous and rule.longest() >= _MIN_LANES and not isinstance(reduction, Copy):
            chains = _CHAINS if reduction.adds and rule.longest() >= 4 * _CHAINS * lanes else 1
            return GatherTile(Along.TAPS, _narrowed(lanes * chains, rule.longest())), None
        if interior:
            unrolled = sum(run.length if isinstance(run.length, Known) else 1 for run in interior.phases)
            small = (
                unrolled <= _CHAINS and _CHAINS * len(interior.phases) * reduction.registers <= target.registers // 2
            )
            vectors = _CHAINS if small and 2 * interior.periods >= 3 * _CHAINS * lanes else 1
            return GatherTile(Along.PIXELS, _narrowed(lanes, interior.periods), vectors), interior
    lanes = _narrowed(lanes, channels)
    dense = all(array.operand.strides[1] == 1 for array in (*work.inputs, *work.results))
    most = min(8, target.registers // 2 // reduction.registers) if dense else 2 if channels_last else 1
    options = range(1, min(most, channels // lanes) + 1)
    vectors = min(options, key=lambda n: ceil_div(channels, n * lanes) * (n + _TILE_OVERHEAD))
    return GatherTile(Along.CHANNELS, lanes, vectors), None


def _has_channels_innermost(operand: TensorDesc) -> bool:
    steps = [abs(stride) for size, stride in zip(operand.shape[2:], operand.strides[2:], strict=True) if size > 1]
    # In columns only the taps may lie between one channel and the next.
    return operand.shape[1] > 1 and (not steps or 0 < abs(operand.strides[1]) < steps[-1])


def _stage(work: _Work, pitches: tuple[Index, ...]) -> Stage:
    arrays, rank = (*work.inputs, *work.results), len(work.rules)
    shape = work.results[0].operand.shape
    channels_last = _has_channels_innermost(max((array.operand for array in arrays), key=lambda operand: operand.size))
    tile, interior = _choose_tile(work, channels_last)
    order = [0, *range(len(shape) - rank, len(shape)), *range(2, len(shape) - rank), 1]
    order, counts = order if channels_last else sorted(order), list(shape)
    lane_axis = 1 if tile.along is Along.CHANNELS else -1
    if interior:
        order.append(order.pop(order.index(len(shape) - 1)))
        counts[-1] = ceil_div(interior.periods, tile.width)
    elif tile.along is Along.CHANNELS:
        counts[1] = ceil_div(shape[1], tile.width)
    terms = 1 if isinstance(work.reduction, Copy) else math.prod(rule.longest() for rule in work.rules)
    moved = sum(array.operand.size * array.operand.dtype.itemsize for array in arrays)
    arithmetic = (terms + 1) * work.reduction.registers * math.prod(shape) // tile.lanes
    cycles = moved // current_machine().costs.bytes_per_cycle + arithmetic
    splits = _splits([counts[axis] for axis in order], ceil_div(cycles + 1, _CYCLES_PER_TASK))
    job = GatherJob(
        work.reduction,
        tile,
        tuple(map(Known, order)),
        splits,
        work.rules,
        interior,
        shape[1],
        pitches,
        shape[-1],
        tuple(_view(array, lane_axis, rank) for array in work.inputs),
        tuple(_view(array, lane_axis, rank) for array in work.results),
        work.divisors,
        work.term_divisors,
    )
    return Stage(gather, job, count_blocks(splits), cycles)


def _view(array: _Array, lane_axis: int, rank: int) -> View:
    """View an array, with the stride along the vectors compiled in if it is small or steps over the taps of columns."""
    strides = list(array.operand.strides)
    step = strides[lane_axis]
    if -1 <= step <= MAX_SHUFFLED_STEP or step == math.prod(array.operand.shape[2:-rank]):
        strides[lane_axis] = Known(step)
    return View(array.pointer, tuple(strides))


def _splits(counts: Sequence[Index], tasks: Index) -> tuple[Split, ...]:
    """Split the outermost loops first, so that a task's memory is in one piece."""
    splits = []
    for count in counts:
        splits.append(Split.of(count, ceil_div(count, tasks)))
        tasks = where(splits[-1].extent == 1, ceil_div(tasks, splits[-1].blocks), 1)
    return tuple(splits)
