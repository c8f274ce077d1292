"""Maximum and average pooling. Their gradients gather from the windows that cover a sample, so nothing is scattered."""

from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import BOOL, BY_NAME, INT64, UINT8, DType, accumulator_type, is_float
from faltung.core.geometry import Axis
from faltung.core.windows import WindowProblem
from faltung.cuda.language import Fixed, index_type, jit
from faltung.cuda.program import CudaProgram, DeviceBuffer
from faltung.cuda.steps.dims import CudaDim, follow, most_taps, phases_of, taps_of
from faltung.cuda.steps.padding import scratch_like
from faltung.cuda.steps.sums import Summation, carry, settle
from faltung.cuda.steps.tiling import Tiling, own_tile
from faltung.cuda.steps.views import DeviceView, element, ravel, read, write


class MaximumJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    x: DeviceView
    y: DeviceView
    indices: DeviceView
    sizes: tuple[int, ...]
    dtype: Fixed[DType]
    """The type in which samples are compared."""


@jit
def find_maxima(x: tl.tensor, y: tl.tensor, indices: tl.tensor, job: MaximumJob) -> None:
    """Store each window's maximum, its index, or both. The first of equal numbers wins, and the last NaN."""
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    best, place = tl.zeros(tile.live.shape, job.dtype), tl.zeros(tile.live.shape, tl.int64)
    found = tl.zeros(tile.live_rows.shape, tl.int1)
    for number in range(taps.total):
        positions, real = follow(job.dims, taps, number, tile.live_rows)
        sample = read(element(x, job.x, tile.item, tile.channel, positions), real & tile.live_channels).to(job.dtype)
        wins = real & (~found | (sample > best) | (sample != sample))
        best, place = tl.where(wins, sample, best), tl.where(wins, ravel(positions, job.sizes), place)
        found |= real
    if y is not None:
        write(element(y, job.y, tile.item, tile.channel, tile.positions), best, tile.live)
    if indices is not None:
        write(element(indices, job.indices, tile.item, tile.channel, tile.positions), place, tile.live)


def _dims(problem: WindowProblem, forward: bool) -> tuple[CudaDim, ...]:
    if problem.adaptive:
        return tuple(CudaDim.adaptive(*(axis.size, axis.count)[:: 1 if forward else -1]) for axis in problem.axes)
    return tuple(map(CudaDim.window if forward else CudaDim.adjoint, problem.axes))


def max_pool(
    program: CudaProgram, x: DeviceBuffer, y: DeviceBuffer | None, indices: DeviceBuffer | None, problem: WindowProblem
) -> None:
    result = y or indices
    assert result
    tiling, dims = Tiling.of(result), _dims(problem, forward=True)
    views = DeviceView.of(x), DeviceView.of(result), DeviceView.of(indices or result)
    job = MaximumJob(tiling, dims, *views, x.shape[2:], UINT8 if x.dtype == BOOL else accumulator_type(x.dtype))
    program.launch(find_maxima, tiling.programs, (x, y, indices), job)


class RouteJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    y: DeviceView
    indices: DeviceView
    x: DeviceView
    summation: Summation


@jit
def route_to_maxima(y: tl.tensor, indices: tl.tensor, x: tl.tensor, job: RouteJob) -> None:
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    place = ravel(tile.positions, job.tiling.sizes)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for number in range(taps.total):
        windows, real = follow(job.dims, taps, number, tile.live)
        won = real & (read(element(indices, job.indices, tile.item, tile.channel, windows), real) == place)
        subtotal += tl.where(won, read(element(y, job.y, tile.item, tile.channel, windows), real).to(total.dtype), 0)
        total, subtotal = carry(total, subtotal, number, job.summation)
    write(element(x, job.x, tile.item, tile.channel, tile.positions), settle(total, subtotal, job.summation), tile.live)


def max_pool_grad(
    program: CudaProgram, y: DeviceBuffer, x: DeviceBuffer, result: DeviceBuffer, problem: WindowProblem
) -> None:
    indices = scratch_like(program, x, y.shape[2:], index_type(x.operand.size))
    max_pool(program, x, None, indices, problem)
    dims = _dims(problem, forward=False)
    tiling = Tiling.of(result, phases_of(dims, result.shape[2:]))
    summation = Summation.of(accumulator_type(result.dtype), result.dtype, most_taps(dims))
    job = RouteJob(tiling, dims, DeviceView.of(y), DeviceView.of(indices), DeviceView.of(result), summation)
    program.launch(route_to_maxima, tiling.programs, (y, indices, result), job)


class Counted(NamedTuple):
    """Along an axis, an average counts the taps that lie in `[low, high)` of the padded samples.

    An adaptive one has a stride of 0, and in place of those two its samples and its windows.
    """

    low: int
    high: int
    taps: Fixed[int]
    stride: Fixed[int]
    dilation: Fixed[int]
    index_type: Fixed[DType]


class AverageJob(NamedTuple):
    tiling: Tiling
    dims: tl.tuple
    source: DeviceView
    result: DeviceView
    counted: tl.tuple
    summation: Summation


@jit
def _taps_below(counted: Counted, window: tl.tensor, limit: tl.tensor) -> tl.tensor:
    room = tl.maximum(limit - window.to(counted.index_type) * counted.stride, 0)
    return tl.minimum(tl.cdiv(room, counted.dilation), counted.taps)


@jit
def _divisor(counted: tl.tuple, windows: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """The number of taps that an average counts, or 1 for a window that does not exist."""
    divisor = tl.cast(1, dtype)
    for axis in tl.static_range(len(windows)):
        if counted[axis].stride == 0:
            whole = windows[axis].to(counted[axis].index_type) * counted[axis].low
            taps = tl.cdiv(whole + counted[axis].low, counted[axis].high) - whole // counted[axis].high
        else:
            below = _taps_below(counted[axis], windows[axis], counted[axis].low)
            taps = _taps_below(counted[axis], windows[axis], counted[axis].high) - below
        divisor = divisor * tl.maximum(taps, 1).to(dtype)
    return divisor


@jit
def _share(values: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Divide floats or integers. Triton's integer division rounds toward zero."""
    return values / divisor if values.dtype.is_floating() else values // divisor


@jit
def average_windows(x: tl.tensor, y: tl.tensor, job: AverageJob) -> None:
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    divisor = _divisor(job.counted, tile.positions, job.summation.dtype)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal, whole = total, total
    for number in range(taps.total):
        positions, real = follow(job.dims, taps, number, tile.live)
        sample = read(element(x, job.source, tile.item, tile.channel, positions), real).to(total.dtype)
        if x.dtype.element_ty == total.dtype and total.dtype.is_int():
            # No wider type holds this sum, so quotients and remainders are summed apart.
            whole += sample // divisor
            sample %= divisor
        total, subtotal = carry(total, subtotal + sample, number, job.summation)
    total = settle(total, subtotal, job.summation)
    average = _share(total, divisor)
    if total.dtype.is_int():
        average, rest = average + whole, total % divisor
        average += ((average < 0) & (rest > 0)).to(total.dtype) - ((average > 0) & (rest < 0)).to(total.dtype)
    write(element(y, job.result, tile.item, tile.channel, tile.positions), average, tile.live)


@jit
def spread_averages(y: tl.tensor, x: tl.tensor, job: AverageJob) -> None:
    tile = own_tile(job.tiling)
    taps = taps_of(job.dims, tile.places, tile.phases)
    total = tl.zeros(tile.live.shape, job.summation.dtype)
    subtotal = total
    for number in range(taps.total):
        windows, real = follow(job.dims, taps, number, tile.live)
        gradient = read(element(y, job.source, tile.item, tile.channel, windows), real).to(total.dtype)
        subtotal += _share(gradient, _divisor(job.counted, windows, job.summation.dtype))
        total, subtotal = carry(total, subtotal, number, job.summation)
    total = settle(total, subtotal, job.summation)
    write(element(x, job.result, tile.item, tile.channel, tile.positions), total, tile.live)


def _counted(axis: Axis, problem: WindowProblem) -> Counted:
    if problem.adaptive:
        return Counted(axis.size, axis.count, 0, 0, 0, index_type((axis.size + 1) * (axis.count + 1)))
    end = axis.before + axis.size
    low, high = (0, end + axis.after) if problem.count_include_pad else (axis.before, end)
    return Counted(low, high, axis.taps, axis.stride, axis.dilation, index_type(high + axis.extent + axis.stride))


def average(program: CudaProgram, source: DeviceBuffer, result: DeviceBuffer, problem: WindowProblem) -> None:
    dims = _dims(problem, forward := problem.kind.is_forward)
    tiling, dtype = Tiling.of(result, phases_of(dims, result.shape[2:]), elements=512), result.dtype
    if is_float(dtype):
        summation = Summation.of(accumulator_type(dtype), dtype, most_taps(dims))
    else:
        summation = Summation(dtype if dtype == BY_NAME["uint64"] else INT64, 0)
    counted = tuple(_counted(axis, problem) for axis in problem.axes)
    job = AverageJob(tiling, dims, DeviceView.of(source), DeviceView.of(result), counted, summation)
    program.launch(average_windows if forward else spread_averages, tiling.programs, (source, result), job)
