"""Attention: softmax of the products of queries and keys, as the weights of values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung.core.backend import BoundProblem
from faltung.core.buffers import Views
from faltung.core.chain import Chain, Fused, Ref, Step
from faltung.core.dense import AttentionProblem, UndefinedRows
from faltung.core.dtypes import BOOL, FLOAT32
from faltung.core.errors import ShapeError
from faltung.core.functions import magnifies_subnormals
from faltung.core.precision import Operands
from faltung.core.reference import evaluate_chain
from faltung.core.symbolic import Index, minimum, surely
from faltung.graph import shapes
from faltung.graph.axes import AxisMap, Pointwise, Reduced
from faltung.graph.ir import Node, Order, TensorType, Value
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import EpilogueOp, functions_of
from faltung.graph.ops.matmul import batch_shape, floats, in_batch_of, rows_like, transpose
from faltung.graph.ops.row_norm import RowNorm, evaluate_softmax, normalise

if TYPE_CHECKING:
    from faltung.graph.build import Graph, Operand

# The kernel has a query in each lane, and keeps a panel of queries and one of results in the cache.
_FEWEST_QUERIES, _LARGEST_HEAD = 5, 1024


@dataclass(frozen=True)
class Attention(EpilogueOp):
    """Its inputs are queries, keys, values, the operands of `scores` and the epilogue's, as in an `AttentionProblem`.

    All have one rank, and their batch axes are broadcast.
    """

    scores: Chain
    """What becomes of the products of queries and keys before the softmax."""
    causal: Index | None
    undefined: UndefinedRows
    operands: Operands = Operands.STRICT

    writes_any_strides = True

    def infer(self, inputs: Sequence[Value]) -> Sequence[TensorType]:
        batch = batch_shape(*inputs[: 2 + self.scores.inputs])
        return [TensorType((*batch, inputs[0].shape[-2], inputs[2].shape[-1]), self.dtype)]

    def evaluate(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        queries, keys, values, *operands = inputs[: 2 + self.scores.inputs]
        products = queries.astype(np.float64) @ keys.swapaxes(-1, -2)
        scores = evaluate_chain(self.scores, [products, *operands], FLOAT32).astype(np.float64)
        if self.causal is not None:
            scores = np.where(np.tri(queries.shape[-2], keys.shape[-2], self.causal, bool), scores, -np.inf)
        return [self.evaluate_epilogue(evaluate_softmax(scores, (-1,), self.undefined) @ values, inputs)]

    def axis_map(self, node: Node[Any], position: int, axis: int) -> AxisMap:
        rank = node.output.ndim
        is_query = axis == rank - 2 and position not in (1, 2) and self.causal is None
        if axis < rank - 2 or is_query or position >= 2 + self.scores.inputs:
            return Pointwise(axis)
        return Reduced("attention needs the whole input")

    def memory_order(self, node: Node[Any], orders: Sequence[Order]) -> Sequence[Order]:
        return [rows_like(orders[0])]

    def lower(self, node: Node[Any], inputs: Views, outputs: Views, exact: bool) -> BoundProblem:
        (result,) = outputs
        queries, keys, values = (in_batch_of(each, result) for each in inputs[:3])
        shape = (*result.shape[:-1], keys.shape[-2])
        scores = Fused(self.scores, tuple(each.expanded(shape).desc for each in inputs[3 : 2 + self.scores.inputs]))
        epilogue, _ = self.fused_epilogue(inputs, result)
        flushes = not (exact or magnifies_subnormals(self.epilogue))
        options = scores, self.causal, self.undefined, epilogue, flushes, self.operands
        return BoundProblem(AttentionProblem(queries, keys, values, result.desc, *options), (*inputs, result))

    def describe(self) -> tuple[str, tuple[str, ...]]:
        before = (f"{function} of scores" for function in functions_of(self.scores))
        return "attention" if self.causal is None else "causal attention", (*before, *functions_of(self.epilogue))


def suits_kernel(queries: Value, values: Value) -> bool:
    """Whether the fused kernel beats two products. Where it does not, the scores are no larger than a few inputs."""
    length = queries.shape[-2]
    if shapes.is_empty(queries) or shapes.is_empty(values) or length == 1 or surely(length < _FEWEST_QUERIES):
        return False
    return bool(queries.shape[-1] <= _LARGEST_HEAD and values.shape[-1] <= _LARGEST_HEAD)


def decompose_if_unsuited(graph: "Graph", node: Node[Attention]) -> Value | None:
    """Replace attention by two products and a softmax, as for a decoder's single query."""
    op, (queries, keys, values, *operands) = node.op, node.inputs
    if suits_kernel(queries, values):
        return None
    if op.causal is not None and not any(map(shapes.is_empty, node.inputs)):
        if queries.shape[-2] > 1 or op.causal < 0:
            return None
        seen = minimum(op.causal + 1, keys.shape[-2])
        keys, values = (graph.narrow(each, -2, 0, seen) for each in (keys, values))
        operands = [graph.slice(each, -1, 0, seen) for each in operands]
    with graph.rounding(op.operands):
        scores = graph.add(Elementwise(op.scores, FLOAT32), graph.matmul(queries, transpose(graph, keys)), *operands)
        return graph.matmul(normalise(graph, RowNorm("softmax", (scores.ndim - 1,), 0.0, op.undefined), scores), values)


def _score_chain(scale: float, softcap: float, mask: Value | None) -> Chain:
    chain = Chain(1 if mask is None else 2).then("multiply", scale / (softcap or 1))
    if softcap:
        chain = chain.then("tanh").then("multiply", softcap)
    if mask is not None and mask.dtype == BOOL:
        return Chain(2, (*chain.steps, Step("select", (Ref(1), chain.result, -math.inf))))
    return chain if mask is None else chain.then("add", Ref(1))


def attention(
    graph: "Graph",
    q: "Operand",
    k: "Operand",
    v: "Operand",
    *,
    scale: float | None = None,
    mask: "Operand | None" = None,
    causal: Index | None = None,
    softcap: float = 0.0,
    masked_rows_are_zero: bool = True,
) -> Value:
    """Attend from q (..., H, L, D) to k (..., G, S, D) and v (..., G, S, Dv), where G divides H.

    `scale` is 1 / sqrt(D) by default. `mask` is broadcast to (..., H, L, S): a float one is added after the scale and
    the `softcap`, and a boolean one is true where a key is seen. With `causal`, query i sees keys up to i + `causal`.
    A query that sees no key gives zeros, or else NaN.
    """
    q, k, v = floats(graph, q), floats(graph, k), floats(graph, v)
    given = [q, k, v] if mask is None else [q, k, v, graph.constant(mask)]
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit each other")
    rank = max(each.ndim for each in given)
    inputs, lengths = [graph.ranked(each, rank) for each in given], (q.shape[-2], k.shape[-2])
    if mask is not None and not shapes.same(shapes.broadcast([inputs[3].shape[-2:], lengths]), lengths):
        raise ShapeError(
            f"the mask has shape {given[3].shape}, but there are {lengths[0]} queries and {lengths[1]} keys"
        )
    if scale is None:
        scale = 1 / math.sqrt(max(int(q.shape[-1]), 1))
    undefined = UndefinedRows.ZERO_IF_MASKED if masked_rows_are_zero else UndefinedRows.NAN
    scores = _score_chain(float(scale), float(softcap), None if mask is None else inputs[3])
    op = Attention(scores, causal, undefined, graph.operands)
    heads, groups = (inputs[0].shape[-3], inputs[1].shape[-3]) if rank > 2 else (1, 1)
    if heads == groups or heads == 1 or groups <= 1:
        return graph.add(op, *inputs)
    if heads % groups:
        raise ShapeError(f"keys have {groups} heads, which does not divide the queries' {heads}")

    def grouped(x: Value) -> Value:
        split = (groups, heads // groups) if x.shape[-3] == heads else (x.shape[-3], 1)
        return graph.reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))

    result = graph.add(op, *map(grouped, inputs))
    return graph.reshape(result, (*result.shape[:-4], heads, *result.shape[-2:]))
