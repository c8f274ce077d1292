"""The passes, as lists of rules. Each list is one sweep, in which a node meets the first rule that takes it."""

from collections.abc import Collection, Container, Sequence

from faltung.graph.build import Graph
from faltung.graph.ir import Node, Value
from faltung.graph.ops.attention import Attention, decompose_if_unsuited
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.cumsum import CumSum
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.group_norm import GroupNorm
from faltung.graph.ops.indexing import Gather, Scatter
from faltung.graph.ops.iota import Iota
from faltung.graph.ops.kinds import CompositeOp, ViewOp
from faltung.graph.ops.matmul import Matmul
from faltung.graph.ops.pad import Pad
from faltung.graph.ops.pool import Pool
from faltung.graph.ops.reduce import ArgReduce, Reduce
from faltung.graph.ops.resize import Resize
from faltung.graph.ops.row_norm import RowNorm
from faltung.graph.ops.views import Permute, Reshape
from faltung.graph.passes import attention, chains, constants, norms, patterns, pointwise, quantization, views, weights
from faltung.graph.passes.rewriter import Rewriter, RewriteRule


def _decompose(graph: Rewriter, node: Node[CompositeOp]) -> Value | Sequence[Value]:
    return node.op.decompose(graph, node)


def _decompose_but_padding(graph: Rewriter, node: Node[CompositeOp]) -> Value | Sequence[Value] | None:
    return None if isinstance(node.op, Pad) else _decompose(graph, node)


_FOLDABLE = (ViewOp, Concat, Elementwise, Reduce, ArgReduce, RowNorm, CumSum, Iota, Gather, Scatter)
_VIEWS = (
    RewriteRule("views", Reshape, views.join_reshapes),
    RewriteRule("views", Permute, views.join_permutes),
    RewriteRule("views", Concat, views.join_slices),
    RewriteRule("views", Elementwise, views.expand_later),
    RewriteRule("hoisting", Elementwise, views.hoist_over_views),
    RewriteRule("hoisting", Elementwise, views.hoist_over_concat),
)
# It comes first, since the other rules would fold its patterns into floats. An element-wise node has one step.
_QUANTIZE = (
    RewriteRule("integers", (ViewOp, Elementwise), quantization.fold_parameters),
    RewriteRule("integers", (ViewOp, Pool, Resize, Pad, Gather), quantization.dequantize_later),
    RewriteRule("integers", Convolution, quantization.sum_integers),
    RewriteRule("integers", Elementwise, quantization.tabulate),
    RewriteRule("integers", Elementwise, quantization.quantize_earlier),
)
# Throughout this sweep an element-wise node has one step, and a float convolution has no chain.
_SIMPLIFY = (
    RewriteRule("constants", _FOLDABLE, constants.fold_constants),
    RewriteRule("constants", Elementwise, constants.drop_identity),
    RewriteRule("activations", Elementwise, patterns.name_activation),
    RewriteRule("norms", GroupNorm, patterns.unflatten_group_norm),
    RewriteRule("norms", Elementwise, norms.name_row_norm),
    RewriteRule("attention", Elementwise, norms.absorb_nan_guard),
    *_VIEWS,
    RewriteRule("affine", Elementwise, weights.fold_affine_after),
    RewriteRule("padding", Convolution, weights.fold_padding),
    RewriteRule("affine", Convolution, weights.fold_scale_before),
    RewriteRule("upsampling", Convolution, weights.fold_upsampling),
)
# It follows the folding of scales and shifts, which would otherwise stand between the layers.
_REASSOCIATE = (
    RewriteRule("pointwise", Convolution, pointwise.convolve_before_upsampling),
    RewriteRule("pointwise", Convolution, pointwise.compose_with_layer_before),
)
_MERGE = (
    RewriteRule("constants", ViewOp, constants.fold_constants),
    RewriteRule("chains", Elementwise, chains.merge_chains),
    RewriteRule(None, Attention, decompose_if_unsuited),
    RewriteRule("attention", Matmul, attention.fuse_attention),
    *_VIEWS,
)
# An epilogue runs once for each element and a prologue may run more often, so epilogues have the first pick.
_FUSE = (
    (RewriteRule("epilogues", Elementwise, chains.fuse_epilogue),),
    (RewriteRule("prologues", chains.PROLOGUE_HOSTS, chains.fuse_prologue),),
    # No rule needs to recognise views after this.
    (RewriteRule("views", Reshape, views.join_regroupings),),
)

LAYOUT_PASSES = frozenset({"layout", "placement", "depth first"})
"""The passes of `faltung.graph.layout`."""
_SWEEPS = _QUANTIZE, _SIMPLIFY, _REASSOCIATE, _MERGE, *_FUSE
PASSES = LAYOUT_PASSES | {"bfloat16"} | {rule.name for sweep in _SWEEPS for rule in sweep if rule.name}


def allowed(passes: Collection[str], algorithm: str) -> set[str]:
    """The passes that an algorithm allows. Those that combine weights sum other terms than the definition does."""
    return set(passes) - ({"upsampling", "pointwise"} if algorithm == "exact" else set())


def optimise(
    described: Graph, results: Sequence[Value], passes: Container[str], keep_padding: bool = False
) -> tuple[Value, ...]:
    """Return values equal to `results`, computed by operators that have kernels. The given nodes are changed."""
    graph = Rewriter(described, results)
    decompose = RewriteRule(None, CompositeOp, _decompose_but_padding if keep_padding else _decompose)
    for sweep in (_QUANTIZE, _SIMPLIFY, _REASSOCIATE, (decompose, *_MERGE), *_FUSE):
        if rules := [rule for rule in sweep if rule.name is None or rule.name in passes]:
            graph.sweep(rules)
    return graph.results
