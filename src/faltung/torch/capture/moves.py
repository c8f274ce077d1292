"""Rules for functions that move, repeat or drop elements, or tell sizes."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from faltung.core.symbolic import Index, SymInt, ceil_div, minimum
from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.torch.capture.elementwise import require


def _listed(numbers: Sequence[Any]) -> list[Index]:
    """Given one by one, or as one sequence."""
    found = list(numbers[0] if len(numbers) == 1 and isinstance(numbers[0], (tuple, list)) else numbers)
    require(all(type(each) in (int, SymInt) for each in found), "integers as sizes")
    return found


def _reshape(graph: Graph, input: Value, *shape: Any) -> Value:
    return graph.reshape(input, _listed(shape))


def _flatten(graph: Graph, input: Value, start_dim: int = 0, end_dim: int = -1) -> Value:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    return graph.reshape(input, (*input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]))


def _unflatten(graph: Graph, input: Value, dim: int, sizes: Sequence[Index]) -> Value:
    axis = axis_of(dim, input.ndim)
    return graph.reshape(input, (*input.shape[:axis], *sizes, *input.shape[axis + 1 :]))


def _squeeze(graph: Graph, input: Value, dim: Any = None) -> Value:
    axes = range(input.ndim) if dim is None else [axis_of(each, input.ndim) for each in _listed([dim])]
    return graph.reshape(input, [size for axis, size in enumerate(input.shape) if axis not in axes or size != 1])


def _unsqueeze(graph: Graph, input: Value, dim: int) -> Value:
    axis = axis_of(dim, input.ndim + 1)
    return graph.reshape(input, (*input.shape[:axis], 1, *input.shape[axis:]))


def _transpose(graph: Graph, input: Value, dim0: int, dim1: int) -> Value:
    order, first, second = list(range(input.ndim)), axis_of(dim0, input.ndim), axis_of(dim1, input.ndim)
    order[first], order[second] = second, first
    return graph.permute(input, order)


def _expand(graph: Graph, input: Value, *sizes: Any) -> Value:
    return graph.expand(input, [1 if size == -1 else size for size in _listed(sizes)])


def _split(graph: Graph, input: Value, split_size: Any, dim: int = 0) -> tuple[Value, ...]:
    axis, sizes = axis_of(dim, input.ndim), split_size
    if not isinstance(sizes, (tuple, list)):
        require(sizes > 0, "parts that are not empty")
        sizes = [minimum(sizes, input.shape[axis] - n * sizes) for n in range(ceil_div(input.shape[axis], sizes))]
    return tuple(graph.narrow(input, axis, at, size) for at, size in zip(accumulate([0, *sizes]), sizes, strict=False))


def _chunk(graph: Graph, input: Value, chunks: int, dim: int = 0) -> tuple[Value, ...]:
    return _split(graph, input, ceil_div(input.shape[dim], chunks), dim)


def _narrow(graph: Graph, input: Value, dim: int, start: Index, length: Index) -> Value:
    start, length = _listed([start, length])
    return graph.narrow(input, axis_of(dim, input.ndim), start + input.shape[dim] if start < 0 else start, length)


def _getitem(graph: Graph, x: Any, index: Any) -> Any:
    if not isinstance(x, Value):
        return x[index]
    entries, axis = index if isinstance(index, tuple) else (index,), 0
    for entry in entries:
        if entry is Ellipsis:
            axis = x.ndim - sum(each is not None for each in entries[[e is ... for e in entries].index(True) + 1 :])
        elif entry is None:
            x, axis = _unsqueeze(graph, x, axis), axis + 1
        elif isinstance(entry, slice):
            x, axis = graph.slice(x, axis, entry.start, entry.stop, entry.step or 1), axis + 1
        else:
            x = _squeeze(graph, _narrow(graph, x, axis, entry, 1), axis)
    return x


def _flip(graph: Graph, input: Value, *axes: Any, dims: Sequence[int] = ()) -> Value:
    for axis in _listed(axes or [dims]):
        input = graph.slice(input, axis, step=-1)
    return input


def _same(graph: Graph, input: Value, *_: Any, **options: Any) -> Value:
    """Only if the result has the type of the input, and lies on the CPU."""
    return input


def _dropout(graph: Graph, input: Value, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    require(not training, "dropout that is switched off")
    return input


DROPOUTS = dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _dropout)
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("contiguous", "clone", "detach", "to", "float", "type_as"), _same),
    **dict.fromkeys(("view", "reshape"), _reshape),
    **dict.fromkeys(("view_as", "reshape_as"), lambda graph, input, other: graph.reshape(input, other.shape)),
    **dict.fromkeys(("cat", "concat", "concatenate"), lambda graph, tensors, dim=0: graph.concat(tensors, dim)),
    "stack": lambda graph, tensors, dim=0: graph.concat([_unsqueeze(graph, each, dim) for each in tensors], dim),
    "size": lambda graph, input, dim=None: input.shape if dim is None else input.shape[dim],
    "permute": lambda graph, input, *order, dims=(): graph.permute(input, _listed(order or [dims])),
    "t": lambda graph, input: graph.permute(input, range(input.ndim)[::-1]),
    "expand_as": lambda graph, input, other: graph.expand(input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose": _transpose,
    "expand": _expand,
    "split": _split,
    "chunk": _chunk,
    "narrow": _narrow,
    "getitem": _getitem,
    "flip": _flip,
}
