"""Products of two stacks of matrices. A product with a weight is a convolution instead, which packs that once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import BufferView, Views
from faltung.core.dense import MatmulProblem
from faltung.core.dtypes import FLOAT32
from faltung.core.errors import DTypeError, ShapeError
from faltung.core.precision import Operands
from faltung.core.tensor import TensorDesc
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Gradients, Node, Order, Shape, TensorType, Value
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import EpilogueOp, ViewOp, functions_of
from faltung.graph.ops.reduce import sum_to
from faltung.graph.ops.sources import is_constant

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

# Exporters put no more operators than this between a stored weight and its product.
_WEIGHT_DEPTH = 8


@dataclass(frozen=True)
class Matmul(EpilogueOp):
    """The product of (..., M, K) and (..., K, N), which have one rank and whose batch axes are broadcast."""

    operands: Operands = Operands.STRICT

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        left, right = inputs[:2]
        return [TensorType((*batch_shape(left, right), left.shape[-2], right.shape[-1]), self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return [self.evaluate_epilogue(inputs[0].astype(np.float64) @ inputs[1], inputs)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        is_summed = position < 2 and axis == node.output.ndim - 1 - position
        return Reduced("a matrix product sums over the streamed axis") if is_summed else Pointwise(axis)

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [rows_like(orders[0])]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (result,) = outputs
        epilogue, _ = self.fused_epilogue(inputs, result)
        left, right = (in_batch_of(each, result) for each in inputs[:2])
        return BoundProblem(MatmulProblem(left, right, result.desc, epilogue, self.operands), (*inputs, result))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        return "matmul", functions_of(self.epilogue)

    def gradients(self, graph: "Graph", node: Node[Any], given: Gradients, wanted: Sequence[bool]) -> Gradients:
        (left, right), (gradient,) = node.inputs, given
        with graph.rounding(self.operands):
            products = graph.matmul(gradient, transpose(graph, right)), graph.matmul(transpose(graph, left), gradient)
        return [sum_to(graph, product, each.shape) for product, each in zip(products, node.inputs, strict=True)]


def batch_shape(*stacks: Value) -> Shape:
    """Broadcast all but the last two axes of some stacks of matrices."""
    return shapes.broadcast([each.shape[:-2] for each in stacks])


def in_batch_of(stack: BufferView, result: BufferView) -> TensorDesc:
    """Describe a stack of matrices, broadcast to the batch axes of `result`."""
    return stack.expanded((*result.shape[:-2], *stack.shape[-2:])).desc


def rows_like(order: Order) -> Order:
    """Return `order` with the last axis innermost. Heads that were split off a layer's output then join as a view."""
    last = len(order) - 1
    return *(axis for axis in order if axis != last), last


def floats(graph: "Graph", operand: "Operand") -> Value:
    """Return an operand as a value, which must be float32: the dense kernels read nothing else."""
    value = graph.constant(operand)
    if value.dtype != FLOAT32:
        raise DTypeError(f"an operand of shape {value.shape} is {value.dtype}, but this operator takes only float32")
    return value


def transpose(graph: "Graph", x: Value) -> Value:
    """Exchange the last two axes."""
    return graph.permute(x, (*range(x.ndim - 2), -1, -2))


def _is_fixed(value: Value, depth: int = _WEIGHT_DEPTH) -> bool:
    """Whether a value is a constant, or the passes will make it one."""
    folds = depth > 0 and isinstance(value.op, (ViewOp, Elementwise, Concat))
    return is_constant(value) or (folds and all(_is_fixed(each, depth - 1) for each in value.inputs))


def _is_weight(value: Value) -> bool:
    return all(map(shapes.is_one, value.shape[:-2])) and shapes.is_static(value.shape) and _is_fixed(value)


def matmul(graph: "Graph", a: "Operand", b: "Operand") -> Value:
    """`numpy.matmul`, with its rules for vectors and for broadcasting."""
    a, b = floats(graph, a), floats(graph, b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(f"the shapes {a.shape} and {b.shape} do not fit a matrix product")
    rank = max(a.ndim, b.ndim, 2)
    left = graph.ranked(a, rank)
    right = graph.ranked(b if b.ndim > 1 else graph.reshape(b, (*b.shape, 1)), rank)
    shape = (*batch_shape(left, right), *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if shapes.is_empty(a) or shapes.is_empty(b):
        return graph.expand(0.0, shape)
    if _is_weight(right):
        product = graph.linear(left, transpose(graph, graph.reshape(right, right.shape[-2:])))
    elif _is_weight(left):
        product = transpose(graph, graph.linear(transpose(graph, right), graph.reshape(left, left.shape[-2:])))
    else:
        product = graph.add(Matmul(graph.operands), left, right)
    return graph.reshape(product, shape)
