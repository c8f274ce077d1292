"""Recognising attention where a model spells it as a product, element-wise work, a softmax and another product.

Each of those may be transposed, and may see the batch and the heads in another shape.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from faltung.core.chain import Chain, Ref, Step
from faltung.core.dtypes import FLOAT32
from faltung.graph import shapes
from faltung.graph.ir import Node, Shape, Value
from faltung.graph.ops.attention import Attention, suits_kernel
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.matmul import Matmul, transpose
from faltung.graph.ops.row_norm import RowNorm
from faltung.graph.ops.views import Permute, Reshape
from faltung.graph.passes.chains import joined
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# A larger factor, or its reciprocal, may be there to keep the products within float32's range.
_GREATEST_FACTOR = 1024


class _Scores(NamedTuple):
    """A value with an element for each query and key, on the way between the two products."""

    value: Value
    transposed: bool
    """Whether the keys' axis comes before the queries'."""

    def upright(self, graph: Rewriter, operand: Value) -> Value:
        return transpose(graph, operand) if self.transposed else operand


def _source(graph: Rewriter, value: Value, transposed: bool) -> _Scores | None:
    """Look through transposes and reshapes of the batch. Give None if anything on the way has other readers."""
    if not graph.is_private(value) or value.dtype != FLOAT32:
        return None
    rank = value.ndim
    if isinstance(value.op, Permute) and value.op.order == (*range(rank - 2), rank - 1, rank - 2):
        return _source(graph, value.inputs[0], not transposed)
    if isinstance(value.op, Reshape) and shapes.same(value.shape[-2:], value.inputs[0].shape[-2:]):
        return _source(graph, value.inputs[0], transposed)
    return _Scores(value, transposed)


def _products(graph: Rewriter, scores: _Scores) -> tuple[_Scores, Chain, Sequence[Value]] | None:
    """Return the product that the scores come from, the chain that leads from it to them, and that chain's operands."""
    value = scores.value
    if isinstance(value.op, Matmul):
        return scores, Chain(), ()
    for each in value.inputs if isinstance(value.op, Elementwise) else ():
        found = _source(graph, each, scores.transposed)
        if found and isinstance(found.value.op, Matmul) and fills(each, value):
            others = [other for other in value.inputs if other is not each]
            return found, joined((each, *others), value.node), others
    return None


def _unscaled(graph: Rewriter, value: Value) -> tuple[Value, float]:
    """Take a constant factor off queries or keys, since it costs nothing among the scores."""
    if not graph.is_private(value):
        return value, 1.0
    if isinstance(value.op, (Permute, Reshape)):
        source, factor = _unscaled(graph, value.inputs[0])
        return value if source is value.inputs[0] else graph.add(value.op, source), factor
    product, quotient = operands(value, "multiply"), operands(value, "divide")
    for x, number in (pair for pair in (product, product[::-1], quotient) if pair):
        if isinstance(number, float) and 1 / _GREATEST_FACTOR <= abs(number) <= _GREATEST_FACTOR and x.dtype == FLOAT32:
            return x, 1 / number if quotient else number
    return value, 1.0


def _after_scale(chain: Chain, factor: float) -> Chain:
    """Return the chain that first multiplies its first input by `factor`."""
    if factor == 1:
        return chain

    def moved(ref: Ref) -> Ref:
        return Ref(chain.inputs) if ref.number == 0 else Ref(ref.number + (ref.number >= chain.inputs))

    steps = (
        replace(step, arguments=tuple(moved(each) if isinstance(each, Ref) else each for each in step.arguments))
        for step in chain.steps
    )
    return Chain(chain.inputs, (Step("multiply", (Ref(0), factor)), *steps))


def _rebatched(graph: Rewriter, stack: Value, old: Shape, new: Shape) -> Value:
    """Give a stack of matrices that is broadcast to the batch shape `old` the batch shape `new`."""
    if shapes.same(old, new):
        return stack
    return graph.reshape(graph.expand(stack, (*old, *stack.shape[-2:])), (*new, *stack.shape[-2:]))


def fuse_attention(graph: Rewriter, node: Node[Matmul]) -> Value | None:
    """Replace the product of a softmax and the values by attention, so that the scores never reach memory."""
    return _fuse(graph, node, transposed=False) or _fuse(graph, node, transposed=True)


def _fuse(graph: Rewriter, node: Node[Matmul], transposed: bool) -> Value | None:
    """If `transposed`, the softmax is the right operand."""
    weights, values = node.inputs[:: -1 if transposed else 1]
    found = _source(graph, weights, transposed)
    if not (found and isinstance(softmax := found.value.op, RowNorm) and softmax.kind == "softmax"):
        return None
    if softmax.axes != (found.value.ndim - 1 - found.transposed,) or weights is values:
        return None
    scores = _source(graph, found.value.inputs[0], found.transposed)
    if not (scores and (origin := _products(graph, scores))):
        return None
    product, chain, others = origin
    if product.value.node.op.operands is not node.op.operands:
        return None
    (queries, first), (keys, second) = (_unscaled(graph, each) for each in product.value.inputs)
    if product.transposed:
        queries, keys = transpose(graph, keys), queries
    else:
        keys = transpose(graph, keys)
    values, batch = transpose(graph, values) if transposed else values, scores.value.shape[:-2]
    if not (shapes.same(weights.shape[:-2], node.output.shape[:-2]) and suits_kernel(queries, values)):
        return None
    inputs = (
        *(_rebatched(graph, each, product.value.shape[:-2], batch) for each in (queries, keys)),
        _rebatched(graph, values, weights.shape[:-2], batch),
        *(scores.upright(graph, each) for each in others),
    )
    parts = product.value.node, scores.value.node, found.value.node, node
    graph.names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    result = graph.add(
        Attention(_after_scale(chain, first * second), None, softmax.undefined, node.op.operands), *inputs
    )
    graph.names = ()
    result = _rebatched(graph, result, batch, weights.shape[:-2])
    return transpose(graph, result) if transposed else result
