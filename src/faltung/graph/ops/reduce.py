"""Reductions over some axes, which stay with a length of 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT64, DType, is_float
from faltung.core.elementwise import ArgReduceProblem, ReduceProblem
from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Gradients, Node, Order, Shape, TensorType, Value
from faltung.graph.ops.derivatives import Term
from faltung.graph.ops.kinds import KernelOp

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

ReduceKind: TypeAlias = Literal["sum", "prod", "mean", "max", "min"]

_OF_BOOL: dict[str, ReduceKind] = {"any": "max", "sum": "max", "all": "min", "prod": "min"}


def _reduced_type(x: Value, axes: Sequence[int]) -> TensorType:
    return TensorType(tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)), x.dtype)


@dataclass(frozen=True)
class Reduce(KernelOp):
    """A reduction over `axes`, none of which is empty, in the type of its input. Only floats have a mean."""

    kind: ReduceKind
    axes: tuple[int, ...]

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        terms = x.astype(FLOAT64) if is_float(x.dtype) else x
        return [getattr(np, self.kind)(terms, self.axes, keepdims=True).astype(x.dtype)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced(f"a {self.kind} needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(ReduceProblem(self.kind, inputs[0].desc, outputs[0].desc, self.axes), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return self.kind, ()

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        if self.kind not in ("sum", "mean"):
            return super().gradients(graph, node, given, wanted)
        (x,), (gradient,) = node.inputs, given
        share = graph.apply("divide", gradient, count_terms(x, self.axes)) if self.kind == "mean" else gradient
        return [graph.expand(share, x.shape)]


@dataclass(frozen=True)
class Moments(KernelOp):
    """Two outputs from one pass: the mean and the variance over `axes`."""

    axes: tuple[int, ...]

    # The kernel takes one set of strides for both outputs.
    writes_any_strides = False

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)] * 2

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        (x,) = inputs
        return [moment(x, self.axes, np.float64, keepdims=True).astype(x.dtype) for moment in (np.mean, np.var)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a norm needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [orders[0]] * 2

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(ReduceProblem("moments", inputs[0].desc, outputs[0].desc, self.axes), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "moments", ()

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        (x,), (of_mean, of_variance) = node.inputs, given
        count = count_terms(x, self.axes)
        total = Term(graph, of_mean) / count if of_mean else None
        if of_variance:
            spread = (Term(graph, x) - node.output) * (Term(graph, of_variance) * 2.0 / count)
            total = spread + total if total else spread
        return [total and graph.expand(total.value, x.shape)]


@dataclass(frozen=True)
class ProductSums(KernelOp):
    """Two outputs from one pass over inputs of one shape: the sums over `axes` of the first, and of their product."""

    axes: tuple[int, ...]
    dtype: DType = FLOAT32

    # The kernel takes one set of strides for both outputs.
    writes_any_strides = False

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)._replace(dtype=self.dtype)] * 2

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x = inputs[0].astype(FLOAT64)
        return [terms.sum(self.axes, keepdims=True).astype(self.dtype) for terms in (x, x * inputs[1])]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a sum needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [orders[0]] * 2

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        problem = ReduceProblem("products", inputs[0].desc, outputs[0].desc, self.axes, inputs[1].desc)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "sums of products", ()


@dataclass(frozen=True)
class Extremes(KernelOp):
    """Two outputs from one pass: the minimum and the maximum over `axes`, none of which is empty."""

    axes: tuple[int, ...]

    # The kernel takes one set of strides for both outputs.
    writes_any_strides = False

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], self.axes)] * 2

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [extreme(inputs[0], self.axes, keepdims=True) for extreme in (np.min, np.max)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced("a range needs the whole input") if axis in self.axes else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [orders[0]] * 2

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        return BoundProblem(ReduceProblem("extremes", inputs[0].desc, outputs[0].desc, self.axes), (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "extremes", ()


@dataclass(frozen=True)
class ArgReduce(KernelOp):
    """The int64 index of the extreme along `axis`. NaN wins, and a tie goes to the first or else to the `last`."""

    kind: Literal["max", "min"]
    axis: int
    last: bool

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        return [_reduced_type(inputs[0], [self.axis])._replace(dtype=INT64)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        x = inputs[0].astype(FLOAT64) if is_float(inputs[0].dtype) else inputs[0]
        found = getattr(np, f"arg{self.kind}")(np.flip(x, self.axis) if self.last else x, self.axis, keepdims=True)
        return [(x.shape[self.axis] - 1 - found if self.last else found).astype(INT64)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        return Reduced(f"an arg{self.kind} needs the whole input") if axis == self.axis else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return orders

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        problem = ArgReduceProblem(self.kind, inputs[0].desc, outputs[0].desc, self.axis, self.last)
        return BoundProblem(problem, (*inputs, *outputs))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return f"arg{self.kind}", ()


def reduce(
    graph: "Graph", kind: ReduceKind | Literal["any", "all"], x: "Operand", axes: Sequence[int], keepdims: bool = True
) -> Value:
    """Reduce x over some axes, in its own type; "any" and "all" give bool. The mean of integers is truncated."""
    x = graph.cast(x, BOOL) if kind in ("any", "all") else graph.constant(x)
    axes = shapes.sorted_axes(axes, x.ndim)
    reduction: Any = _OF_BOOL.get(kind, kind) if x.dtype == BOOL else kind
    if reduction == "mean" and not is_float(x.dtype):
        total = reduce(graph, "sum", graph.cast(x, UINT64 if x.dtype == UINT64 else INT64), axes)
        y = graph.cast(graph.apply("trunc_divide", total, math.prod(x.shape[axis] for axis in axes)), x.dtype)
    elif any(x.shape[axis] == 0 for axis in axes):
        y = graph.expand(
            graph.constant(np.array(_of_nothing(reduction, x.dtype)), x.dtype), _reduced_type(x, axes).shape
        )
    else:
        y = graph.add(Reduce(reduction, axes), x) if axes else x
    return y if keepdims else _without(graph, y, axes)


def extremes(graph: "Graph", x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Return the minimum and the maximum, from one pass. The axes stay."""
    axes = shapes.sorted_axes(axes, x.ndim)
    if not axes or shapes.is_empty(x):
        return reduce(graph, "min", x, axes), reduce(graph, "max", x, axes)
    least, most = graph.add(Extremes(axes), x).node.outputs
    return least, most


def arg_reduce(
    graph: "Graph", kind: Literal["max", "min"], x: "Operand", axis: int, keepdims: bool = True, last: bool = False
) -> Value:
    """Return the index of the maximum or the minimum along an axis: the first of equals, or else the `last`."""
    x = graph.constant(x)
    axis = shapes.axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise ShapeError(f"x has shape {x.shape}, so axis {axis} has no {kind}imum")
    y = graph.add(ArgReduce(kind, axis, last), x)
    return y if keepdims else _without(graph, y, [axis])


def count_terms(x: Value, axes: Sequence[int]) -> Index:
    return math.prod(x.shape[axis] for axis in axes)


def _broadcast_axes(shape: Shape, whole: Shape) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size is not whole[axis] and size != whole[axis])


def sum_to(graph: "Graph", x: Value, shape: Shape) -> Value:
    """Sum x over the axes along which `shape` is broadcast to it."""
    return reduce(graph, "sum", x, _broadcast_axes(shape, x.shape))


def sum_of_products(graph: "Graph", x: Value, factor: Value, shape: Shape) -> Value:
    """`sum_to` of x times a factor that is broadcast to it, without storing the products where the factor is whole."""
    axes = _broadcast_axes(shape, x.shape)
    if axes and factor.dtype == x.dtype and not _broadcast_axes(factor.shape, x.shape):
        return graph.add(ProductSums(axes), x, factor).node.outputs[1]
    return sum_to(graph, graph.apply("multiply", x, factor), shape)


def _without(graph: "Graph", x: Value, axes: Sequence[int]) -> Value:
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _of_nothing(kind: ReduceKind, dtype: DType) -> float:
    least, most = (False, True) if dtype == BOOL else (-math.inf, math.inf)
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    return {"sum": 0, "prod": 1, "mean": math.nan, "max": least, "min": most}[kind]
