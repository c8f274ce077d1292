"""The rules that come before differentiation, and after it."""

from collections.abc import Sequence

from faltung.core.dtypes import FLOAT64
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Value
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.kinds import CompositeOp
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.reduce import ProductSums, Reduce
from faltung.graph.passes import weights
from faltung.graph.passes.rewriter import Rewriter, RewriteRule, fills, operands


def _fold_zero_padding(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    padding = node.inputs[0].op
    return weights.fold_padding(graph, node) if isinstance(padding, Pad) and padding.mode == "constant" else None


def _is_uniform(operand: Value | float, axes: Sequence[int]) -> bool:
    """Whether an operand is the same for all the terms of a sum over `axes`."""
    return not isinstance(operand, Value) or all(shapes.is_one(operand.shape[axis]) for axis in axes)


def _factor_out(graph: Rewriter, node: Node[Reduce]) -> Value | None:
    """Apply a sign or a common factor to a sum, so that its terms need not be stored."""
    (terms,), axes = node.inputs, node.op.axes
    x, *factors = operands(terms, function := "negate") or operands(terms, function := "multiply") or (None,)
    if node.op.kind != "sum" or not fills(x, terms) or not all(_is_uniform(each, axes) for each in factors):
        return None
    return graph.apply(function, graph.reduce("sum", x, axes), *factors) if x.dtype == terms.dtype else None


def _share_sum(graph: Rewriter, node: Node[Reduce]) -> Value | None:
    """Begin a sum with the pass that sums the same terms' products with another tensor."""
    (x,), axes = node.inputs, set(node.op.axes)
    for reader in graph.readers[x] if node.op.kind == "sum" else ():
        if reader and isinstance(reader.op, ProductSums) and reader.inputs[0] is x and axes >= set(reader.op.axes):
            return graph.reduce("sum", reader.outputs[0], sorted(axes - set(reader.op.axes)))
    return None


def _centre_after_summing(graph: Rewriter, node: Node[ProductSums]) -> Sequence[Value] | None:
    """Sum the products with a norm's `x - mean` without storing that. In float64, the digits that cancel are spare."""
    (gradient, centred), axes = node.inputs, node.op.axes
    x, mean = operands(centred, "subtract") or (None, None)
    if not (fills(x, centred) and x.dtype == centred.dtype and _is_uniform(mean, axes)):
        return None
    total, products = graph.add(ProductSums(axes, FLOAT64), gradient, x).node.outputs
    products = graph.apply("subtract", products, graph.apply("multiply", total, mean))
    return [graph.cast(each, node.op.dtype) for each in (total, products)]


def before_differentiation(described: Graph, results: Sequence[Value]) -> tuple[Value, ...]:
    """Return values equal to `results`, with no composite operator. The given nodes are changed."""
    graph = Rewriter(described, results)
    graph.sweep([RewriteRule(None, Convolution, _fold_zero_padding)])
    graph.sweep([RewriteRule(None, CompositeOp, lambda graph, node: node.op.decompose(graph, node))])
    return graph.results


def after_differentiation(described: Graph, gradients: Sequence[Value]) -> tuple[Value, ...]:
    """Return values equal to `gradients`, in which one pass over a norm's input gives all the sums that it needs."""
    graph = Rewriter(described, gradients)
    graph.sweep([RewriteRule(None, Reduce, _share_sum), RewriteRule(None, Reduce, _factor_out)])
    graph.sweep([RewriteRule(None, ProductSums, _centre_after_summing)])
    return graph.results
