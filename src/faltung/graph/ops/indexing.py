"""Gather and scatter, which pick elements by indices that are data. Every index is checked when the graph runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import BufferView, Views
from faltung.core.dtypes import BOOL, INT32, INT64, UINT64, is_float
from faltung.core.errors import DTypeError, OutOfRangeError, ShapeError
from faltung.core.indexing import GatherProblem, IndexedAxis, ScatterProblem, Selection
from faltung.core.symbolic import Index, SymInt, identical
from faltung.core.tensor import TensorDesc
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.constants import SMALL
from faltung.graph.ir import Node, Order, Shape, TensorType, Value
from faltung.graph.ops.elementwise import function_for
from faltung.graph.ops.kinds import KernelOp
from faltung.graph.ops.sources import array_of, constant_array, is_constant

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

ScatterReduction: TypeAlias = Literal["add", "multiply", "minimum", "maximum"]


@dataclass(frozen=True)
class Subscript:
    """How index tensors pick a *selection* from x. They have the selection's rank, and are broadcast to its shape."""

    axes: tuple[int | None, ...]
    """For each axis of x, the selection's axis that runs along it; or None where the next index tensor picks."""
    negative: bool
    """Whether an index from -size to -1 counts from the end."""
    message: str
    """What the error says of an index that is out of range."""

    def shape(self, x: Shape, indices: Sequence[Shape]) -> Shape:
        """Return the shape of the selection."""
        followed = dict(zip(self.axes, x, strict=True))
        return tuple(followed.get(axis, size) for axis, size in enumerate(shapes.broadcast(indices)))

    def in_numpy(self, x: Sequence[int], indices: Sequence[np.ndarray], shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        """Return NumPy's advanced index for a selection of `shape` from an array of shape `x`."""
        given, counts = (each.astype(INT64) for each in indices), np.indices(shape, sparse=True)
        picks = np.broadcast_arrays(*(next(given) if axis is None else counts[axis] for axis in self.axes))
        if any(np.any((each >= n) | (each < -n * self.negative)) for each, n in zip(picks, x, strict=True)):
            raise OutOfRangeError(self.message)
        return tuple(picks)

    def lower(self, x: BufferView, indices: Views, shape: Shape) -> Selection:
        followed = dict(zip(self.axes, x.strides, strict=True))
        origins = TensorDesc(shape, tuple(followed.get(axis, 0) for axis in range(len(shape))), x.dtype)
        indexed = (axis for axis, followed_by in enumerate(self.axes) if followed_by is None)
        axes = tuple(
            IndexedAxis(view.expanded(shape).desc, x.shape[axis], x.strides[axis])
            for axis, view in zip(indexed, indices, strict=True)
        )
        return Selection(origins, axes, self.negative, self.message)


@dataclass(frozen=True)
class Gather(KernelOp):
    """The selection from x. Its inputs are x and the index tensors."""

    subscript: Subscript

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        x, *indices = inputs
        return [TensorType(self.subscript.shape(x.shape, [each.shape for each in indices]), x.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, *indices = inputs
        shape = self.subscript.shape(x.shape, [each.shape for each in indices])
        return [np.asarray(x[self.subscript.in_numpy(x.shape, indices, shape)], x.dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        followed_by = axis if position else self.subscript.axes[axis]
        return Reduced("an index may pick from the whole input") if followed_by is None else Pointwise(followed_by)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        rank = node.output.ndim
        return [orders[0] if node.inputs[0].ndim == rank else tuple(range(rank))]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        selection = self.subscript.lower(inputs[0], inputs[1:], outputs[0].shape)
        return BoundProblem(GatherProblem(selection, outputs[0].desc), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "gather", ()


@dataclass(frozen=True)
class Scatter(KernelOp):
    """x with a selection replaced by updates, in row-major order. Its inputs are x, the indices and the updates."""

    subscript: Subscript
    reduction: str | None
    """The function that combines an element with an update, if that does not replace it."""

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [inputs[0].type]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x, *indices, updates = inputs
        result, picks = x.copy(), self.subscript.in_numpy(x.shape, indices, updates.shape)
        if self.reduction:
            getattr(np, self.reduction).at(result, picks, updates)
        else:
            result[picks] = updates
        return [result]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        x, updates = node.inputs[0], node.inputs[-1]
        pairs = ((of_x, of_updates) for of_x, of_updates in enumerate(self.subscript.axes) if of_updates is not None)
        for of_x, of_updates in pairs:
            if axis == (of_updates if position else of_x) and identical([x.shape[of_x]], [updates.shape[of_updates]]):
                return Pointwise(of_x)
        return Reduced("a scatter may write anywhere along the axis")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders[:1]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (x, *indices, updates), (result,) = inputs, outputs
        selection = self.subscript.lower(result, indices, updates.shape)
        problem = ScatterProblem(x.desc, selection, updates.desc, result.desc, self.reduction)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "scatter", (self.reduction,) if self.reduction else ()


def take(graph: "Graph", x: "Operand", indices: "Operand", axis: int, negative: bool = True) -> Value:
    """Replace one axis of x by the axes of `indices`, as `numpy.take` and ONNX's Gather do."""
    x, indices = graph.constant(x), _checked_indices(graph, indices)
    axis = shapes.axis(axis, x.ndim)
    if picked := _as_slice(indices, x.shape[axis], negative):
        part = graph.narrow(x, axis, *picked)
        return graph.reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return index(graph, x, [indices], axis, negative)


def index(graph: "Graph", x: "Operand", indices: Sequence["Operand"], axis: int = 0, negative: bool = True) -> Value:
    """Return NumPy's `x[:, i, j]`, with one index tensor for each of some consecutive axes from `axis` on."""
    x = graph.constant(x)
    return _gather(graph, x, *_consecutive(graph, x, indices, shapes.axis(axis, x.ndim), negative))


def take_along(graph: "Graph", x: "Operand", indices: "Operand", axis: int, negative: bool = True) -> Value:
    """Pick along one axis by indices of x's rank, as `torch.gather` and ONNX's GatherElements do."""
    x, indices = graph.constant(x), _checked_indices(graph, indices)
    subscript = _along(graph, x, indices, axis, negative)
    for followed in (each for each in subscript.axes if each is not None):
        x = graph.narrow(x, followed, 0, indices.shape[followed])
    return _gather(graph, x, subscript, [indices])


def gather_nd(graph: "Graph", x: "Operand", indices: "Operand", batch_dims: int = 0) -> Value:
    """Pick by tuples that lie along the last axis of `indices`, as ONNX's GatherND does."""
    x, indices = graph.constant(x), _checked_indices(graph, indices)
    columns = _columns(graph, x, indices, batch_dims)
    outer, inner = indices.ndim - 1, x.ndim - batch_dims - len(columns)
    axes = (*range(batch_dims), *[None] * len(columns), *range(outer, outer + inner))
    picks = [graph.reshape(column, (*column.shape, *[1] * inner)) for column in columns]
    return _gather(graph, x, _subscript(graph, x, axes, negative=True), picks)


def index_put(
    graph: "Graph",
    x: "Operand",
    indices: Sequence["Operand"],
    updates: "Operand",
    axis: int = 0,
    reduction: ScatterReduction | None = None,
    negative: bool = True,
) -> Value:
    """Return x with the elements that `index` would pick replaced by `updates`, which are broadcast to them."""
    x, updates = graph.constant(x), graph.constant(updates)
    subscript, picks = _consecutive(graph, x, indices, shapes.axis(axis, x.ndim), negative)
    shape = subscript.shape(x.shape, [each.shape for each in picks])
    if not shapes.same(shapes.broadcast([updates.shape, shape]), shape):
        raise ShapeError(f"the updates have shape {updates.shape}, but the indices pick a part of shape {shape}")
    return _scatter(graph, x, subscript, picks, graph.expand(updates, shape), reduction)


def scatter_along(
    graph: "Graph",
    x: "Operand",
    indices: "Operand",
    updates: "Operand",
    axis: int,
    reduction: ScatterReduction | None = None,
    negative: bool = True,
) -> Value:
    """Return x with the elements that `take_along` would pick replaced by `updates`, as ONNX's ScatterElements does."""
    x, indices, updates = graph.constant(x), _checked_indices(graph, indices), graph.constant(updates)
    if not shapes.same(updates.shape, indices.shape):
        raise ShapeError(f"the updates have shape {updates.shape}, but the indices have shape {indices.shape}")
    return _scatter(graph, x, _along(graph, x, indices, axis, negative), [indices], updates, reduction)


def scatter_nd(
    graph: "Graph", x: "Operand", indices: "Operand", updates: "Operand", reduction: ScatterReduction | None = None
) -> Value:
    """Return x with the elements that `gather_nd` would pick replaced by `updates`, as ONNX's ScatterND does."""
    x, indices, updates = graph.constant(x), _checked_indices(graph, indices), graph.constant(updates)
    columns = _columns(graph, x, indices, 0)
    if not shapes.same(updates.shape, shape := (*indices.shape[:-1], *x.shape[len(columns) :])):
        raise ShapeError(f"the updates have shape {updates.shape}, but the indices pick a part of shape {shape}")
    return index_put(graph, x, columns, updates, 0, reduction)


def checked_divisor(graph: "Graph", divisor: Value) -> Value:
    """Return the same integers, and raise if one of them is 0: at once if they are known, and else in the run."""
    message = "an integer is divided by zero"
    if (known := array_of(divisor)) is not None:
        if not known.all():
            raise OutOfRangeError(message)
        return divisor
    # The divisor is the only row of a table, in which each zero asks for the second row.
    table = graph.reshape(divisor, (1, *divisor.shape))
    rows = graph.cast(graph.apply("equal", divisor, 0), INT32)
    subscript = Subscript((None, *range(divisor.ndim)), False, _blamed(graph, message))
    return graph.add(Gather(subscript), table, rows)


def _checked_indices(graph: "Graph", given: "Operand") -> Value:
    indices = graph.from_sizes(given) if isinstance(given, (int, SymInt)) else graph.constant(given)
    if is_float(indices.dtype) or indices.dtype in (BOOL, UINT64):
        raise DTypeError(f"the indices have type {indices.dtype}, but must be integers that int64 holds")
    return indices


def _as_slice(indices: Value, size: Index, negative: bool) -> tuple[Index, int, int] | None:
    """Return the start, count and step, if some constant indices are evenly spaced and within an axis of `size`."""
    if not (is_constant(indices) and indices.ndim <= 1 and 0 < math.prod(indices.shape) <= SMALL):
        return None
    picks: list[int] = constant_array(indices).ravel().tolist()
    first, last, step = picks[0], picks[-1], picks[1] - picks[0] if picks[1:] else 1
    if not step or picks != list(range(first, first + len(picks) * step, step)) or (first < 0) != (last < 0):
        return None
    if first >= 0:
        return (first, len(picks), step) if max(first, last) < size else None
    return (size + first, len(picks), step) if negative and -min(first, last) <= size else None


def _subscript(graph: "Graph", x: Value, axes: tuple[int | None, ...], negative: bool) -> Subscript:
    described = [
        f"axis {axis}" + f" of length {x.shape[axis]}" * shapes.is_static([x.shape[axis]])
        for axis, followed_by in enumerate(axes)
        if followed_by is None
    ]
    return Subscript(axes, negative, _blamed(graph, f"an index is out of range for {' or '.join(described)}"))


def _blamed(graph: "Graph", message: str) -> str:
    """Prefix an error's message with the names of the nodes that are being built."""
    return f"{', '.join(graph.names)}: {message}" if graph.names else message


def _consecutive(
    graph: "Graph", x: Value, indices: Sequence["Operand"], first: int, negative: bool
) -> tuple[Subscript, list[Value]]:
    """Return the subscript of index tensors on the axes from `first` on, and those tensors in the selection's rank."""
    given = [_checked_indices(graph, each) for each in indices]
    inner = x.ndim - first - len(given)
    if not given or inner < 0:
        raise ShapeError(f"x has shape {x.shape}, so {len(given)} indices do not fit its axes from {first} on")
    end = first + len(shapes.broadcast([each.shape for each in given]))
    axes = (*range(first), *[None] * len(given), *range(end, end + inner))
    picks = [graph.reshape(each, (*[1] * (end - each.ndim), *each.shape, *[1] * inner)) for each in given]
    return _subscript(graph, x, axes, negative), picks


def _along(graph: "Graph", x: Value, indices: Value, axis: int, negative: bool) -> Subscript:
    axis = shapes.axis(axis, x.ndim)
    others = [other for other in range(x.ndim) if other != axis]
    if indices.ndim != x.ndim or any(indices.shape[other] > x.shape[other] for other in others):
        raise ShapeError(f"the indices have shape {indices.shape}, which beside axis {axis} must fit within {x.shape}")
    return _subscript(graph, x, tuple(None if each == axis else each for each in range(x.ndim)), negative)


def _columns(graph: "Graph", x: Value, indices: Value, batch_dims: int) -> list[Value]:
    """Split tuples of indices, which lie along the last axis, into one index tensor for each of their places."""
    fits = 0 <= batch_dims < indices.ndim and 1 <= indices.shape[-1] <= x.ndim - batch_dims
    if not (fits and shapes.same(x.shape[:batch_dims], indices.shape[:batch_dims])):
        raise ShapeError(
            f"indices of shape {indices.shape} do not fit x of shape {x.shape} with {batch_dims} batch axes"
        )
    columns = (graph.narrow(indices, indices.ndim - 1, place, 1) for place in range(indices.shape[-1]))
    return [graph.reshape(column, indices.shape[:-1]) for column in columns]


def _gather(graph: "Graph", x: Value, subscript: Subscript, indices: Sequence[Value]) -> Value:
    add = graph.move if all(map(is_constant, indices)) else graph.add
    return add(Gather(subscript), x, *indices)


def _scatter(
    graph: "Graph", x: Value, subscript: Subscript, indices: Sequence[Value], updates: Value, reduction: str | None
) -> Value:
    if shapes.is_empty(updates):
        return x
    if shapes.is_empty(x):
        raise OutOfRangeError(subscript.message)
    op = Scatter(subscript, reduction and function_for(reduction, x.dtype))
    return graph.add(op, x, *indices, graph.cast(updates, x.dtype))
