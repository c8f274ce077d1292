"""The rules that come before differentiation, and after it."""

from collections.abc import Sequence

from faltung.graph.build import Graph
from faltung.graph.ir import Node, Value
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import CompositeOp
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.reduce import ProductSums, Reduce
from faltung.graph.passes import weights
from faltung.graph.passes.rewriter import Rewriter, RewriteRule, fills, operands


def _fold_zero_padding(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    padding = node.inputs[0].op
    return weights.fold_padding(graph, node) if isinstance(padding, Pad) and padding.mode == "constant" else None


def _scale_then_shift(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Write a norm's `(x - mean) * scale + bias` as `x * scale + shift`, which is how PyTorch computes it.

    All the gradients of the statistics and the weights then follow from two sums, which one pass over x gives.
    """
    scaled, bias = operands(node.output, "add") or (None, None)
    centred, scale = operands(scaled, "multiply") or (None, None)
    x, mean = operands(centred, "subtract") or (None, None)
    if not (fills(x, node.output) and graph.is_private(scaled) and graph.is_private(centred)):
        return None
    # Where a model spells these steps out itself, PyTorch subtracts first, which keeps more digits.
    if centred.node.names != node.names:
        return None
    if any(fills(each, x) for each in (mean, scale, bias)) or not isinstance(scale, Value):
        return None
    shift = graph.apply("subtract", bias, graph.apply("multiply", mean, scale))
    return None if fills(shift, x) else graph.apply("add", graph.apply("multiply", x, scale), shift)


def _share_sum(graph: Rewriter, node: Node[Reduce]) -> Value | None:
    """Take a sum from the pass that sums the same terms' products with another tensor."""
    (x,) = node.inputs
    readers = graph.readers[x] if node.op.kind == "sum" else ()
    return next((n.output for n in readers if n and n.op == ProductSums(node.op.axes) and n.inputs[0] is x), None)


def before_differentiation(described: Graph, results: Sequence[Value]) -> tuple[Value, ...]:
    """Return values equal to `results`, with no composite operator. The given nodes are changed."""
    graph = Rewriter(described, results)
    graph.sweep([RewriteRule(None, Convolution, _fold_zero_padding)])
    graph.sweep(
        [
            RewriteRule(None, CompositeOp, lambda graph, node: node.op.decompose(graph, node)),
            RewriteRule(None, Elementwise, _scale_then_shift),
        ]
    )
    return graph.results


def after_differentiation(described: Graph, gradients: Sequence[Value]) -> tuple[Value, ...]:
    graph = Rewriter(described, gradients)
    graph.sweep([RewriteRule(None, Reduce, _share_sum)])
    return graph.results
