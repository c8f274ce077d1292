"""From the arguments of the pooling, resampling and patch functions to a `WindowProblem`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from faltung.core import dtypes
from faltung.core.coordinates import Coordinates, scaled_size
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.geometry import Axis, forward_axis
from faltung.core.spec import WindowSpec
from faltung.core.symbolic import Index, ceil_div
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass, WindowProblem, pooling_axis
from faltung.ops import arguments
from faltung.ops.calls import Request, Shape
from faltung.ops.layout import Layout, check_out, data_layout


def spatial_rank(ndim: int, spec: WindowSpec, sizes: Shape = None) -> int:
    """Take the rank from the layout, else from the first argument with an entry for each axis, else from `ndim`."""
    layout, per_axis = spec.layout, (sizes, spec.kernel, spec.stride, spec.padding, spec.dilation, spec.scale)
    if layout is not None:
        rank, source = sum(letter not in "NC" for letter in layout), f"layout {layout!r}"
    else:
        given = [(len(value), f"the argument {value!r}") for value in per_axis if isinstance(value, tuple)]
        rank, source = given[0] if given else (ndim - 2, f"an array of {ndim} axes, taken as (N, C, *spatial),")
    if not 1 <= rank <= arguments.MAX_RANK:
        raise ShapeError(f"{source} gives {max(rank, 0)} spatial axes but there must be 1 to 6")
    return rank


def _image(
    shape: tuple[Index, ...], name: str, spec: WindowSpec, sizes: Shape = None
) -> tuple[Layout, tuple[Index, ...]]:
    """An array's layout and its canonical shape."""
    data = data_layout(spec.layout, spatial_rank(len(shape), spec, sizes), shape, name)
    canonical = data.canonical(TensorDesc.dense(shape, dtypes.BOOL)).shape
    if 0 in canonical[1:]:
        raise ShapeError(f"{name} has shape {shape} but only the batch may be empty")
    return data, canonical


def _axes(make: Any, sizes: Sequence[Index], spec: WindowSpec) -> tuple[Axis, ...]:
    names = "kernel", "stride", "dilation", "padding"
    axes = map(
        make, range(len(sizes)), sizes, *(arguments.per_axis(getattr(spec, name), name, len(sizes)) for name in names)
    )
    return tuple(replace(axis, dilation=1) if axis.taps == 1 else axis for axis in axes)


def _pooling(
    shape: tuple[Index, ...], name: str, spec: WindowSpec
) -> tuple[Layout, tuple[Index, ...], tuple[Index, ...], tuple[Axis, ...]]:
    """The layout, the canonical shapes before and after pooling, and the axes."""
    data, canonical = _image(shape, name, spec)
    axes = _axes(partial(pooling_axis, ceil_mode=spec.ceil_mode), canonical[2:], spec)
    return data, canonical, (*canonical[:2], *(axis.count for axis in axes)), axes


def _check_numeric(operand: TensorDesc, name: str) -> None:
    if operand.dtype == dtypes.BOOL:
        raise DTypeError(f"{name} has type bool, which cannot be summed; convert it to a numeric type")


def _result(
    data: Layout, shape: Sequence[int], leader: TensorDesc, out: TensorDesc | None, dtype: Any = None
) -> TensorDesc:
    dtype = leader.dtype if dtype is None else dtype
    return check_out(out, data.new(shape, dtype, data.keeps_channels_last(leader)))


def _gradient(grad_output: TensorDesc, data: Layout, shape: Sequence[int]) -> TensorDesc:
    """Check `grad_output` against the canonical shape of the forward result, and return it in that order."""
    _check_numeric(grad_output, "grad_output")
    if grad_output.shape != data.shape(shape):
        raise ShapeError(f"grad_output has shape {grad_output.shape} but the output has shape {data.shape(shape)}")
    return data.canonical(grad_output)


def max_pool(spec: WindowSpec, _shape: None, x: TensorDesc, out: TensorDesc | None) -> Request:
    data, _, pooled, axes = _pooling(x.shape, "x", spec)
    y = _result(data, pooled, x, out)
    problem = WindowProblem(WindowPass.MAX_POOL, data.canonical(x), data.canonical(y), axes)
    return _with_indices(problem, data, x, y) if spec.return_indices else Request(problem, (y,))


def _with_indices(problem: WindowProblem, data: Layout, x: TensorDesc, y: TensorDesc) -> Request:
    indices = _result(data, problem.y.shape, x, None, dtypes.INT64)
    return Request(replace(problem, indices=data.canonical(indices)), (y, indices))


def max_pool_grad(
    spec: WindowSpec, _shape: None, grad_output: TensorDesc, x: TensorDesc, out: TensorDesc | None
) -> Request:
    data, shape, pooled, axes = _pooling(x.shape, "x", spec)
    y = _gradient(grad_output, data, pooled)
    result = _result(data, shape, grad_output, out, dtypes.promote(grad_output.dtype, x.dtype))
    problem = WindowProblem(WindowPass.MAX_POOL_GRAD, data.canonical(x), y, axes, grad_x=data.canonical(result))
    return Request(problem, (result,))


def _average(kind: WindowPass, x: TensorDesc, y: TensorDesc, axes: tuple[Axis, ...], include: bool) -> WindowProblem:
    if not dtypes.is_float(x.dtype) and (taps := math.prod(axis.taps for axis in axes)) >= 2**31:
        raise ShapeError(f"the window has {taps} taps but an integer average takes fewer than 2**31; use a float type")
    return WindowProblem(kind, x, y, axes, count_include_pad=include)


def avg_pool(spec: WindowSpec, _shape: None, x: TensorDesc, out: TensorDesc | None) -> Request:
    _check_numeric(x, "x")
    data, _, pooled, axes = _pooling(x.shape, "x", spec)
    y = _result(data, pooled, x, out)
    return Request(
        _average(WindowPass.AVG_POOL, data.canonical(x), data.canonical(y), axes, spec.count_include_pad), (y,)
    )


def avg_pool_grad(
    spec: WindowSpec, input_shape: tuple[Index, ...], grad_output: TensorDesc, out: TensorDesc | None
) -> Request:
    data, shape, pooled, axes = _pooling(input_shape, "input_shape", spec)
    y = _gradient(grad_output, data, pooled)
    x = _result(data, shape, grad_output, out)
    return Request(_average(WindowPass.AVG_POOL_GRAD, data.canonical(x), y, axes, spec.count_include_pad), (x,))


def _scaled(sizes: Sequence[Index], scale: Any) -> tuple[Index, ...]:
    factors = arguments.per_axis(scale, "scale", len(sizes))
    counts = tuple(map(scaled_size, sizes, factors))
    for size, factor, count in zip(sizes, factors, counts, strict=True):
        if not 1 <= count <= arguments.MAX_INTEGER:
            raise ShapeError(
                f"the size {size} times scale {factor} is {count} but must be at least 1 and at most 2**48"
            )
    return counts


def _resampled_axes(sizes: Sequence[int], counts: Sequence[int]) -> tuple[Axis, ...]:
    if any(size * count >= 2**62 for size, count in zip(sizes, counts, strict=True)):
        raise ShapeError(f"resampling {tuple(sizes)} to {tuple(counts)} needs indices beyond 64 bits; split the axis")
    return tuple(map(Axis, sizes, counts))


def _resampling(kind: WindowPass, spec: WindowSpec, x: TensorDesc, y: TensorDesc) -> WindowProblem:
    """Make the problem of a resampling or an adaptive pool, from arrays in the canonical order."""
    axes, name = _resampled_axes(x.shape[2:], y.shape[2:]), "x" if kind.is_forward else "grad_output"
    if kind in (WindowPass.UPSAMPLE, WindowPass.UPSAMPLE_GRAD):
        return WindowProblem(kind, x, y, axes)
    if kind not in (WindowPass.LINEAR, WindowPass.LINEAR_GRAD):
        if kind is WindowPass.AVG_POOL:
            _check_numeric(x, name)
        if not dtypes.is_float(x.dtype) and math.prod(ceil_div(axis.size, axis.count) + 1 for axis in axes) >= 2**31:
            raise ShapeError(f"{name} has windows of 2**31 integers or more; use a float type")
        return WindowProblem(kind, x, y, axes, adaptive=True)
    if not dtypes.is_float(x.dtype):
        raise DTypeError(f"{name} has type {x.dtype}, but linear resampling takes floats; convert it with astype")
    if spec.scale is not None and _scaled(x.shape[2:], spec.scale) != y.shape[2:]:
        raise ShapeError(f"scale {spec.scale} does not turn the sizes {x.shape[2:]} into {y.shape[2:]}")
    mode = "align_corners" if spec.align_corners else "half_pixel"
    places = tuple(
        Coordinates.of(axis.size, axis.count, mode, None if axis.count == axis.size else scale)
        for axis, scale in zip(axes, arguments.per_axis(spec.scale, "scale", len(axes)), strict=True)
    )
    if any(
        axis.count * step + axis.size * divisor >= 2**60 for axis, (step, _, divisor) in zip(axes, places, strict=True)
    ):
        raise ShapeError(f"resampling {x.shape[2:]} to {y.shape[2:]} needs indices beyond 64 bits; split the axis")
    return WindowProblem(kind, x, y, axes, coordinates=places)


def resample(kind: WindowPass, spec: WindowSpec, size: Shape, x: TensorDesc, out: TensorDesc | None) -> Request:
    """Describe a resampling or an adaptive pool, which is told the size of its result."""
    data, (batch, channels, *sizes) = _image(x.shape, "x", spec, size)
    shape = (
        batch,
        channels,
        *(_scaled(sizes, spec.scale) if size is None else arguments.per_axis(size, "size", len(sizes))),
    )
    y = _result(data, shape, x, out)
    problem = _resampling(kind, spec, data.canonical(x), data.canonical(y))
    return _with_indices(problem, data, x, y) if spec.return_indices else Request(problem, (y,))


def _resampled_gradient(
    spec: WindowSpec, shape: tuple[Index, ...], name: str, grad_output: TensorDesc
) -> tuple[Layout, tuple[Index, ...], TensorDesc]:
    """Return the layout, the canonical shape of the forward input, and `grad_output` in that order."""
    data, shape = _image(shape, name, spec)
    if len(grad_output.shape) != len(data.letters):
        raise ShapeError(f"grad_output has shape {grad_output.shape} but needs as many axes as {data.shape(shape)}")
    counts = _image(grad_output.shape, "grad_output", spec)[1][2:]
    return data, shape, _gradient(grad_output, data, (*shape[:2], *counts))


def resample_grad(
    kind: WindowPass, spec: WindowSpec, input_shape: tuple[Index, ...], grad_output: TensorDesc, out: TensorDesc | None
) -> Request:
    data, shape, y = _resampled_gradient(spec, input_shape, "input_shape", grad_output)
    x = _result(data, shape, grad_output, out)
    return Request(_resampling(kind, spec, data.canonical(x), y), (x,))


def adaptive_max_pool_grad(
    spec: WindowSpec, _shape: None, grad_output: TensorDesc, x: TensorDesc, out: TensorDesc | None
) -> Request:
    data, shape, y = _resampled_gradient(spec, x.shape, "x", grad_output)
    result = _result(data, shape, grad_output, out, dtypes.promote(grad_output.dtype, x.dtype))
    problem = _resampling(WindowPass.MAX_POOL_GRAD, spec, data.canonical(x), y)
    return Request(replace(problem, grad_x=data.canonical(result)), (result,))


def _column_letters(data: Layout) -> str:
    """Return the layout of an image's columns, whose positions stand where its first spatial axis does."""
    return "".join(letter for letter in data.letters if letter not in data.spatial_letters[1:])


def _unfolded(columns: TensorDesc, axes: Sequence[Axis]) -> TensorDesc:
    """View columns (N, C * taps, positions) as (N, C, *taps, *counts)."""
    taps, counts = [axis.taps for axis in axes], [axis.count for axis in axes]
    shape, strides = [columns.shape[0]], [columns.strides[0]]
    for stride, parts in zip(columns.strides[1:], ([columns.shape[1] // math.prod(taps), *taps], counts), strict=True):
        shape += parts
        strides += [stride * step for step in TensorDesc.dense(parts, columns.dtype).strides]
    return TensorDesc(tuple(shape), tuple(strides), columns.dtype)


def im2col(spec: WindowSpec, _shape: None, x: TensorDesc, out: TensorDesc | None) -> Request:
    data, (batch, channels, *sizes) = _image(x.shape, "x", spec)
    axes = _axes(forward_axis, sizes, spec)
    flat = data_layout(letters := _column_letters(data), 1, (0,) * len(letters), "the result")
    shape = batch, channels * math.prod(axis.taps for axis in axes), math.prod(axis.count for axis in axes)
    y = check_out(out, flat.new(shape, x.dtype, data.keeps_channels_last(x)))
    return Request(WindowProblem(WindowPass.IM2COL, data.canonical(x), _unfolded(flat.canonical(y), axes), axes), (y,))


def col2im(spec: WindowSpec, output_size: Shape, columns: TensorDesc, out: TensorDesc | None) -> Request:
    _check_numeric(columns, "columns")
    rank = spatial_rank(len(columns.shape), spec, output_size)
    if len(columns.shape) not in (2, 3):
        raise ShapeError(f"columns has shape {columns.shape} but must be (N, C * taps, positions), or that without N")
    data = data_layout(spec.layout, rank, (0,) * (len(columns.shape) - 1 + rank), "the result")
    flat = data_layout(_column_letters(data), 1, columns.shape, "columns")
    sizes = arguments.per_axis(output_size, "output_size", rank)
    axes = _axes(forward_axis, sizes, spec)
    batch, rows, positions = flat.canonical(columns).shape
    taps, counts = math.prod(axis.taps for axis in axes), tuple(axis.count for axis in axes)
    if rows % taps or not rows or positions != math.prod(counts):
        raise ShapeError(
            f"columns has {rows} rows and {positions} positions (shape {columns.shape}) but needs a positive multiple "
            f"of {taps} rows, one for each tap, and {math.prod(counts)} positions, for {counts} windows over {sizes}"
        )
    x = check_out(out, data.new((batch, rows // taps, *sizes), columns.dtype, flat.keeps_channels_last(columns)))
    return Request(
        WindowProblem(WindowPass.COL2IM, data.canonical(x), _unfolded(flat.canonical(columns), axes), axes), (x,)
    )
