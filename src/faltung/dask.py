"""Convolutions of Dask arrays: each chunk gets a halo from its neighbours, and is then convolved in memory.

The public functions come here by themselves when they are given a Dask array.

Arguments are checked at once. Every stride, dilation and border mode works. Each task gets the whole weights and bias,
and `residual` is rechunked to match the result.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.array.overlap import ensure_minimum_chunksize, overlap

from faltung.core import arrays
from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import DType, parse_dtype
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.core.geometry import Axis
from faltung.core.settings import run_limits
from faltung.core.spec import ConvSpec
from faltung.core.tensor import TensorDesc
from faltung.filters.correlation import correlate_into
from faltung.filters.inputs import as_numbers
from faltung.filters.layout import FilterSpec
from faltung.ops import front_ends
from faltung.ops.calls import Operation
from faltung.ops.conv import CONV, CONV_TRANSPOSE
from faltung.ops.dispatch import invoke
from faltung.ops.layout import data_layout


class _ChunkPart(NamedTuple):
    """How to convolve a chunk with its halo along one axis, and which of the outputs are the chunk's own."""

    padding: tuple[int, int]
    """The padding before and after. For a transposed convolution: 0, and the output padding."""
    first: int
    outputs: int
    spare: int
    """The number of outputs after the chunk's own."""


class _ChunkSplit(NamedTuple):
    chunks: tuple[int, ...]
    halo: tuple[int, int]
    parts: tuple[_ChunkPart, ...]
    wrapped: tuple[int, int] = (0, 0)
    """The samples from the far end that are joined to each end beforehand."""


def _at_least(least: int, chunks: tuple[int, ...]) -> tuple[int, ...]:
    """Merge chunks until none is shorter than `least`."""
    return (sum(chunks),) if sum(chunks) <= least else tuple(ensure_minimum_chunksize(least, chunks))


def _with_halos(chunks: Sequence[int], halo: tuple[int, int]) -> list[tuple[int, int]]:
    edges = [0, *itertools.accumulate(chunks)]
    return [(max(start - halo[0], 0), min(end + halo[1], edges[-1])) for start, end in itertools.pairwise(edges)]


def _split_forward(axis: Axis, chunks: tuple[int, ...], circular: bool) -> _ChunkSplit:
    """Give each output to the chunk that holds one fixed place of its window, so that "same" keeps the chunks."""
    # The chunks at the ends hold all that the padding mirrors, and every chunk has an output.
    chunks = _at_least(max(axis.extent + axis.stride - 1, axis.before + 1, axis.after + 1), chunks)
    anchor, wrapped = min(axis.before, axis.extent - 1), (0, 0)
    if circular and len(chunks) > 1:
        wrapped = axis.before, max(axis.after, 0)
        chunks = chunks[0] + wrapped[0], *chunks[1:-1], chunks[-1] + wrapped[1]
        axis = replace(axis, size=sum(chunks), before=0, after=0)
    halo = anchor, axis.extent - 1 - anchor
    edges = [-((anchor - axis.before - edge) // axis.stride) for edge in itertools.accumulate(chunks[:-1])]
    parts = []
    for (low, high), (first, end) in zip(
        _with_halos(chunks, halo), itertools.pairwise([0, *edges, axis.count]), strict=True
    ):
        skipped, before = divmod(low + axis.before, axis.stride) if low else (0, axis.before)
        after = axis.after if high == axis.size else 0
        made = (before + high - low + after - axis.extent) // axis.stride + 1
        parts.append(_ChunkPart((before, after), first - skipped, end - first, made + skipped - end))
    return _ChunkSplit(chunks, halo, tuple(parts), wrapped)


def _split_transposed(axis: Axis, chunks: tuple[int, ...]) -> _ChunkSplit:
    """Give each output of a transposed convolution to the chunk of the last sample that can reach it."""
    chunks = _at_least((max(axis.before, axis.after) + axis.extent) // axis.stride + 1, chunks)
    halo = (axis.extent - 1) // axis.stride, 0
    edges = [axis.before, *(edge * axis.stride for edge in itertools.accumulate(chunks[:-1])), axis.before + axis.size]
    parts = []
    for (low, high), (first, end) in zip(_with_halos(chunks, halo), itertools.pairwise(edges), strict=True):
        spare = (high - 1) * axis.stride + axis.extent - end
        parts.append(_ChunkPart((0, max(-spare, 0)), first - low * axis.stride, end - first, max(spare, 0)))
    return _ChunkSplit(chunks, halo, tuple(parts))


def _exchange_halos(x: ArrayLike, splits: dict[int, _ChunkSplit]) -> ArrayLike:
    for dimension, split in splits.items():
        if any(split.wrapped):
            leading, (before, after) = (slice(None),) * dimension, split.wrapped
            ends = x[(*leading, slice(x.shape[dimension] - before, None))], x[(*leading, slice(after))]
            x = da.concatenate([ends[0], x, ends[1]], dimension)
    x = x.rechunk({dimension: split.chunks for dimension, split in splits.items()})
    depths = {dimension: split.halo for dimension, split in splits.items() if len(split.chunks) > 1 and any(split.halo)}
    return overlap(x, depths, "none", allow_rechunk=False) if depths else x


def _result_chunks(x: ArrayLike, splits: dict[int, _ChunkSplit]) -> list[tuple[int, ...]]:
    return [
        tuple(part.outputs for part in splits[dimension].parts) if dimension in splits else chunks
        for dimension, chunks in enumerate(x.chunks)
    ]


def _run_block(
    convolve: Callable[..., ArrayLike], splits: dict[int, _ChunkSplit], *blocks: ArrayLike, block_id: Sequence[int] = ()
) -> ArrayLike:
    """Convolve one chunk and crop it. Dask fills the cores with tasks, so each keeps to its own thread."""
    parts = {dimension: split.parts[block_id[dimension]] for dimension, split in splits.items()}
    with run_limits(threads=1):
        result = convolve(parts, *blocks)
    own = {dimension: slice(part.first, part.first + part.outputs) for dimension, part in parts.items()}
    return result[tuple(own.get(dimension, slice(None)) for dimension in range(result.ndim))]


def _map(
    convolve: Callable[..., ArrayLike],
    splits: dict[int, _ChunkSplit],
    chunks: Sequence[tuple[int, ...]],
    dtype: DType,
    *inputs: Any,
) -> ArrayLike:
    x, *others = inputs
    task, meta = partial(_run_block, convolve, splits), np.empty((0,) * x.ndim, dtype)
    return da.map_blocks(task, _exchange_halos(x, splits), *others, chunks=tuple(chunks), meta=meta, token="faltung")


def _chunked_like(result: ArrayLike, original: ArrayLike) -> ArrayLike:
    """Give each axis that kept its length the original's chunks, as writing to a store without a lock needs."""
    if not isinstance(original, da.Array):
        return result
    axes = enumerate(zip(original.chunks, result.shape, strict=True))
    return result.rechunk({dimension: chunks for dimension, (chunks, length) in axes if sum(chunks) == length})


def check(x: ArrayLike, out: Any, name: str) -> None:
    if out is not None:
        raise DTypeError(f"the result of a Dask array is lazy, and cannot go to {name}; use dask.array.store")
    if any(map(math.isnan, x.shape)):
        raise ShapeError(f"the array has shape {x.shape}, which is not known; call compute_chunk_sizes() on it")


def _whole(array: Any, name: str) -> tuple[Any, TensorDesc | None]:
    """Return an array that every task takes entire as one node of the graph, and its description."""
    if array is None:
        return None, None
    array = array if isinstance(array, da.Array) else _as_numpy(array, name)
    return _node(array), _described(array, name)


def _node(array: ArrayLike) -> Any:
    if isinstance(array, da.Array):
        return array.rechunk(-1).to_delayed().item()
    return dask.delayed(np.array(array), pure=True)


def _as_numpy(array: Any, name: str) -> ArrayLike:
    array = arrays.adopt(array, name)
    return arrays.as_numpy(array) if arrays.is_tensor(array) else array


def _described(array: ArrayLike, name: str) -> TensorDesc:
    return TensorDesc.dense(array.shape, parse_dtype(array.dtype, name))


def _convolve_block(
    transposed: bool,
    spec: ConvSpec,
    parts: dict[int, _ChunkPart],
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    residual: ArrayLike,
) -> ArrayLike:
    padding = tuple(part.padding for part in parts.values())
    if transposed:
        spec = spec._replace(padding=0, output_padding=tuple(after for _, after in padding))
    else:
        spec = spec._replace(padding=padding, any_padding=True)
    margins = [(parts[number].first, parts[number].spare) if number in parts else (0, 0) for number in range(x.ndim)]
    if residual is not None and np.any(margins):
        residual = np.pad(residual, margins)
    return invoke(CONV_TRANSPOSE if transposed else CONV, (x, weight, bias, residual), None, spec)


def apply(operation: Operation, inputs: Sequence[Any], out: Any, spec: Any, *_: object) -> ArrayLike:
    """Run `conv` or `conv_transpose` lazily. Every argument is checked now."""
    if operation not in (CONV, CONV_TRANSPOSE):
        raise UnsupportedError(f"{operation.name} does not take Dask arrays; pass the result of compute()")
    x, weight, bias, residual = inputs
    check(x, out, "out")
    spec = spec._replace(prepared=False)
    (weight, weight_operand), (bias, bias_operand) = _whole(weight, "weight"), _whole(bias, "bias")
    if residual is not None:
        residual = da.asarray(_as_numpy(residual, "residual") if arrays.is_tensor(residual) else residual)
    operands = (
        _described(x, "x"),
        weight_operand,
        bias_operand,
        None if residual is None else _described(residual, "residual"),
    )
    problem, (result,) = operation.describe(spec, None, *operands, None)[:2]

    order = data_layout(spec.layout, len(problem.axes), x.shape, "x").order
    channels, *spatial = (dimension for dimension in order[1:] if dimension is not None)
    transposed, circular = operation is CONV_TRANSPOSE, problem.padding_mode == "circular"
    splits = {
        dimension: _split_transposed(axis, x.chunks[dimension])
        if transposed
        else _split_forward(axis, x.chunks[dimension], circular)
        for dimension, axis in zip(spatial, problem.axes, strict=True)
    }
    x = x.rechunk({channels: -1})
    chunks = _result_chunks(x, splits)
    chunks[channels] = (result.shape[channels],)
    residual = None if residual is None else residual.rechunk(tuple(chunks))
    task = partial(_convolve_block, transposed, spec)
    return _chunked_like(_map(task, splits, chunks, result.dtype, x, weight, bias, residual), inputs[0])


front_ends.register("dask", front_ends.FrontEnd(lambda inputs: front_ends.is_lazy(inputs[0]), apply))


def _correlate_block(
    window: FilterSpec, dtype: DType, parts: dict[int, _ChunkPart], x: ArrayLike, weights: ArrayLike
) -> ArrayLike:
    window = window._replace(padding=tuple(parts[axis].padding if axis in parts else (0, 0) for axis in range(x.ndim)))
    out = new_array(window.result_shape(x.shape, weights.shape), dtype)
    return correlate_into(out, as_numbers(x, "input"), weights, window)


def correlate(x: ArrayLike, weights: ArrayLike, window: FilterSpec, dtype: DType, like: ArrayLike) -> ArrayLike:
    """Correlate lazily. Either array may be Dask's; every task takes all of `weights`."""
    x, shape = da.asarray(x), window.result_shape(x.shape, weights.shape)
    if not x.size:
        return _chunked_like(da.zeros(shape, dtype=dtype), like)
    axes = zip(x.shape, shape, weights.shape, window.padding, strict=True)
    splits = {
        dimension: _split_forward(
            Axis(size, count, taps, 1, 1, *padding), x.chunks[dimension], window.mode == "circular"
        )
        for dimension, (size, count, taps, padding) in enumerate(axes)
        if taps > 1
    }
    task = partial(_correlate_block, window, dtype)
    return _chunked_like(_map(task, splits, _result_chunks(x, splits), dtype, x, _node(weights)), like)


def _filter_block(
    function: Callable[[ArrayLike, ArrayLike], Any],
    reaches: Sequence[Any],
    dtype: DType,
    parts: dict[int, _ChunkPart],
    x: ArrayLike,
) -> ArrayLike:
    """Filter one chunk with its halo, and drop what lies before the chunk's outputs."""
    function(out := new_array(x.shape, dtype), as_numbers(x, "input"))
    return out[
        tuple(
            slice(reach.before - parts[axis].padding[0], None) if axis in parts else slice(None)
            for axis, reach in enumerate(reaches)
        )
    ]


def filtered(
    function: Callable[[ArrayLike, ArrayLike], Any], x: ArrayLike, reaches: Sequence[Any], dtype: DType
) -> ArrayLike:
    """Run `function(out, x)` lazily, for a filter that keeps the shape. `reaches` has the `AxisHalo` of each axis."""
    if not x.size:
        return da.zeros(x.shape, dtype=dtype, chunks=x.chunks)
    splits = {
        dimension: _split_forward(Axis(size, size, before + after + 1, 1, 1, before, after), chunks, mode == "circular")
        for dimension, (size, chunks, (before, after, mode)) in enumerate(zip(x.shape, x.chunks, reaches, strict=True))
        if before + after
    }
    task = partial(_filter_block, function, reaches, dtype)
    return _chunked_like(_map(task, splits, _result_chunks(x, splits), dtype, x), x)


def along_whole_axis(
    function: Callable[[ArrayLike], ArrayLike], x: ArrayLike, axis: int, length: int, dtype: DType
) -> ArrayLike:
    """Lazily apply a function that needs the whole of `axis`, and gives it `length`."""
    chunks, meta = (*x.chunks[:axis], (length,), *x.chunks[axis + 1 :]), np.empty((0,) * x.ndim, dtype)
    task = partial(_run_block, lambda _, block: function(block), {})
    return _chunked_like(da.map_blocks(task, x.rechunk({axis: -1}), chunks=chunks, meta=meta, token="faltung"), x)
