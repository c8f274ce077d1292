"""Rules for functions that move, repeat or drop elements, or tell sizes."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from faltung.core.symbolic import Index, SymInt, ceil_div, minimum
from faltung.core.tensor import with_size
from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.torch.capture.rules.sizes import check, require


def listed(numbers: Sequence[Any]) -> list[Index]:
    """Given one by one, or as one sequence."""
    found = list(numbers[0] if len(numbers) == 1 and isinstance(numbers[0], (tuple, list)) else numbers)
    require(all(type(each) in (int, SymInt) for each in found), "integers as sizes")
    return found


def _reshape(graph: Graph, input: Value, *sizes: Any, shape: Sequence[Index] = ()) -> Value:
    return graph.reshape(input, listed(sizes or [shape]))


def _flatten(graph: Graph, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    return graph.reshape(input, (*input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]))


def _unflatten(graph: Graph, input: Value, dim: int, sizes: Sequence[Index]) -> Value:
    axis = axis_of(dim, input.ndim)
    return graph.reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def squeeze(graph: Graph, input: Value, dim: Any = None) -> Value:
    axes = range(input.ndim) if dim is None else [axis_of(each, input.ndim) for each in listed([dim])]
    return graph.reshape(input, [size for axis, size in enumerate(input.shape) if axis not in axes or size != 1])


def unsqueeze(graph: Graph, input: Value, dim: int) -> Value:
    axis = axis_of(dim, input.ndim + 1)
    return graph.reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def transpose(graph: Graph, input: Value, dim0: int, dim1: int) -> Value:
    order, first, second = list(range(input.ndim)), axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    order[first], order[second] = second, first
    return graph.permute(input, order)


def _expand(graph: Graph, input: Value, *sizes: Any) -> Value:
    wanted = [1 if size == -1 else size for size in listed(sizes)]
    result = graph.expand(input, wanted)
    # The graph broadcasts both ways, and PyTorch only the tensor.
    fits = (size == -1 or size == found for size, found in zip(listed(sizes), result.shape, strict=False))
    check(len(wanted) == result.ndim and all(fits), "sizes that the tensor expands to")
    return result


def _repeat(graph: Graph, input: Value, *repeats: Any) -> Value:
    counts = listed(repeats)
    sizes = (*[1] * (len(counts) - input.ndim), *input.shape)
    require(len(counts) == len(sizes), "a count for each axis")
    for axis, count in enumerate(counts):
        input = _repeated(graph, graph.reshape(input, sizes), axis, count, is_inner=False)
        sizes = input.shape
    return input


def _repeated(graph: Graph, x: Value, axis: int, count: Index, is_inner: bool) -> Value:
    """`count` copies along an axis: of each element if `is_inner`, or else of the whole."""
    if type(count) is int and count == 1:
        return x
    spread = unsqueeze(graph, x, axis + is_inner)
    copies = graph.expand(spread, with_size(spread.shape, axis + is_inner, count))
    return graph.reshape(copies, with_size(x.shape, axis, x.shape[axis] * count))


def _repeat_interleave(graph: Graph, input: Value, repeats: Index, dim: int) -> Value:
    return _repeated(graph, input, axis_of(dim, input.ndim), listed([repeats])[0], is_inner=True)


def _roll(graph: Graph, input: Value, shifts: Any, dims: Any) -> Value:
    for shift, dim in zip(listed([shifts]), listed([dims]), strict=True):
        axis = axis_of(dim, input.ndim)
        require(input.shape[axis] > 0, "an axis that is not empty")
        cut = -shift % input.shape[axis]
        parts = graph.narrow(input, axis, cut, input.shape[axis] - cut), graph.narrow(input, axis, 0, cut)
        input = graph.concat(parts, axis)
    return input


def _movedim(graph: Graph, input: Value, source: Any, destination: Any) -> Value:
    moved, places = ([axis_of(axis, input.ndim) for axis in listed([each])] for each in (source, destination))
    order = [axis for axis in range(input.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return graph.permute(input, order)


def select(graph: Graph, input: Value, dim: int, index: Index) -> Value:
    return squeeze(graph, narrow(graph, input, dim, index, 1), dim)


def _unbind(graph: Graph, input: Value, dim: int = 0) -> tuple[Value, ...]:
    return tuple(select(graph, input, dim, index) for index in range(input.shape[dim]))


def _meshgrid(graph: Graph, *tensors: Any, indexing: str | None = None) -> tuple[Value, ...]:
    lines = list(tensors[0] if isinstance(tensors[0], (tuple, list)) else tensors)
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else list(range(len(lines)))
    shape = [math.prod(lines[axis].shape) for axis in axes]
    alone = [with_size((1,) * len(lines), axis, shape[axis]) for axis in axes]
    return tuple(graph.expand(graph.reshape(line, each), shape) for line, each in zip(lines, alone, strict=True))


def _concat(graph: Graph, tensors: Sequence[Value], dim: int = 0, *, axis: int | None = None) -> Value:
    tensors = [each for each in tensors if each.ndim != 1 or each.shape[0] != 0] or tensors  # PyTorch skips these.
    require(len({each.dtype for each in tensors}) == 1, "parts of one type")
    return graph.concat(tensors, dim if axis is None else axis)


def _split(graph: Graph, input: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    axis, sizes = axis_of(dim, input.ndim), split_size
    if not isinstance(sizes, (tuple, list)):
        require(sizes > 0, "parts that are not empty")
        sizes = [minimum(sizes, input.shape[axis] - n * sizes) for n in range(ceil_div(input.shape[axis], sizes))]
    else:
        check(all(size >= 0 for size in listed([sizes])) and sum(sizes) == input.shape[axis], "parts that add up")
    return tuple(graph.narrow(input, axis, at, size) for at, size in zip(accumulate([0, *sizes]), sizes, strict=False))


def _chunk(graph: Graph, input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return _split(graph, input, ceil_div(input.shape[dim], chunks), dim)


def narrow(graph: Graph, input: Value, dim: int, start: Index, length: Index) -> Value:
    start, length = listed([start, length])
    axis = axis_of(dim, input.ndim)
    start = start + input.shape[axis] if start < 0 else start
    check(start >= 0 and length >= 0 and start + length <= input.shape[axis], "elements that exist")
    return graph.narrow(input, axis, start, length)


def _flip(graph: Graph, input: Value, *axes: Any, dims: Sequence[int] = ()) -> Value:
    for axis in listed(axes or [dims]):
        input = graph.slice(input, axis, step=-1)
    return input


def _same(graph: Graph, input: Value, *, memory_format: Any = None) -> Value:
    return input


def _dropout(graph: Graph, input: Value, p: float = 0.5, training: bool = True) -> Value:
    require(not training or p == 0, "dropout that is switched off")
    return input


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("contiguous", "clone", "detach", "data", "cpu", "pos"), _same),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _dropout),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), transpose),
    **dict.fromkeys(("movedim", "moveaxis"), _movedim),
    **dict.fromkeys(("t", "T"), lambda graph, input: graph.permute(input, range(input.ndim)[::-1])),
    **dict.fromkeys(("numel", "nelement"), lambda graph, input: math.prod(input.shape)),
    **dict.fromkeys(("expand", "broadcast_to"), _expand),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda graph, input, other: graph.reshape(input, other.shape)),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concat),
    "stack": lambda graph, tensors, dim=0: _concat(graph, [unsqueeze(graph, each, dim) for each in tensors], dim),
    "size": lambda graph, input, dim=None: input.shape if dim is None else input.shape[dim],
    "permute": lambda graph, input, *order, dims=(): graph.permute(input, listed(order or [dims])),
    "expand_as": lambda graph, input, other: _expand(graph, input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": squeeze,
    "unsqueeze": unsqueeze,
    "chunk": _chunk,
    "narrow": narrow,
    "flip": _flip,
    "repeat": _repeat,
    "repeat_interleave": _repeat_interleave,
    "roll": _roll,
    "select": select,
    "unbind": _unbind,
    "meshgrid": _meshgrid,
    "mT": lambda graph, input: transpose(graph, input, -1, -2),
    "shape": lambda graph, input: input.shape,
    "len": lambda graph, input: input.shape[0],
    "rank": lambda graph, input: input.ndim,
}
