"""Rules for indexing, by numbers, slices and tensors of integers."""

from collections.abc import Callable
from typing import Any

from faltung.core.tensor import with_size
from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.torch.capture.rules.elementwise import operand
from faltung.torch.capture.rules.moves import select, unsqueeze
from faltung.torch.capture.rules.sizes import is_integer, require


def _entries(x: Value, index: Any) -> list[Any]:
    """The index as a list without an ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    require(
        not any(isinstance(each, (bool, list, tuple)) for each in entries), "numbers, slices and tensors as indices"
    )
    for place, entry in enumerate(entries):
        if entry is Ellipsis:
            count = x.ndim - sum(each is not None and each is not Ellipsis for each in entries)
            return [*entries[:place], *[slice(None)] * count, *entries[place + 1 :]]
    return entries


def _sliced(graph: Graph, x: Value, axis: int, entry: slice) -> Value:
    require(all(each is None or is_integer(each) for each in (entry.start, entry.stop, entry.step)), "integer bounds")
    # A slice that takes everything would stand between a padding and its convolution, and rename the axis's size.
    if entry.step is None and not entry.start and (entry.stop is None or entry.stop >= x.shape[axis]):
        return x
    return graph.slice(x, axis, entry.start, entry.stop, 1 if entry.step is None else entry.step)


def _getitem(graph: Graph, x: Value, index: Any) -> Value:
    axis, tensors = 0, dict[int, Value]()
    for entry in _entries(x, index):
        if entry is None:
            x = unsqueeze(graph, x, axis)
        elif isinstance(entry, slice):
            x = _sliced(graph, x, axis, entry)
        elif isinstance(entry, Value):
            require(entry.dtype.kind == "i", "tensors of integers as indices")
            tensors[axis] = entry
        else:
            x, axis = select(graph, x, axis, entry), axis - 1
        axis += 1
    if not tensors:
        return x
    require(max(tensors) - min(tensors) < len(tensors), "tensors that index neighbouring axes")
    return graph.index(x, list(tensors.values()), min(tensors))


def _setitem(graph: Graph, x: Value, index: Any, value: Any) -> Value:
    """The tensor with a box replaced, as concatenations of the box and what lies around it."""
    entries = _entries(x, index)
    require(all(is_integer(each) or (isinstance(each, slice) and each.step is None) for each in entries), "a box")
    target, value = _getitem(graph, x, index), graph.constant(operand(graph, value))
    box = graph.expand(value if value.dtype == x.dtype else graph.cast(value, x.dtype), target.shape)
    require(
        box.ndim == target.ndim and all(a == b for a, b in zip(box.shape, target.shape, strict=True)), "a fitting value"
    )

    def replaced(whole: Value, axis: int) -> Value:
        if axis == len(entries):
            return graph.reshape(box, whole.shape)
        entry, size = entries[axis], whole.shape[axis]
        if isinstance(entry, slice):
            start = 0 if entry.start is None else graph.slice(whole, axis, None, entry.start).shape[axis]
            count = _sliced(graph, whole, axis, entry).shape[axis]
        else:
            start, count = entry + size if entry < 0 else entry, 1
        parts = [
            graph.narrow(whole, axis, 0, start),
            replaced(graph.narrow(whole, axis, start, count), axis + 1),
            graph.narrow(whole, axis, start + count, size - start - count),
        ]
        return graph.concat([part for part in parts if part.shape[axis] > 0] or parts[:1], axis)

    return replaced(x, 0)


def _embedding(
    graph: Graph, input: Value, weight: Value, *, max_norm: float | None = None, **for_gradients: Any
) -> Value:
    require(max_norm is None, "an embedding that leaves its weights alone")
    return graph.take(weight, input, 0, negative=False)


def _gather(graph: Graph, input: Value, dim: int, index: Value) -> Value:
    axis = axis_of(dim, input.ndim)
    for other, size in enumerate(with_size(index.shape, axis, input.shape[axis])):
        require(size <= input.shape[other], "an index no larger than the tensor")
        input = graph.narrow(input, other, 0, size)
    return graph.take_along(input, index, axis, negative=False)


RULES: dict[str, Callable[..., Value]] = {
    "getitem": _getitem,
    "setitem": _setitem,
    "embedding": _embedding,
    "gather": _gather,
    "index_select": lambda graph, input, dim, index: graph.take(
        input, graph.reshape(index, (-1,)), dim, negative=False
    ),
    "tril": lambda graph, input, diagonal=0: graph.triangle(input, diagonal, upper=False),
    "triu": lambda graph, input, diagonal=0: graph.triangle(input, diagonal, upper=True),
}
