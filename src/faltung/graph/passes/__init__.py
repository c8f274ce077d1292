"""The passes, as lists of rules. Each list is one sweep, in which a node meets the first rule that takes it."""

from collections.abc import Container, Sequence

from faltung.graph.constants import Constants
from faltung.graph.nodes import Concat, Convolution, GroupNorm, Map, Node, Pad, Permute, Reduce, Reshape, View
from faltung.graph.passes import chains, constants, patterns, spelling, views, weights
from faltung.graph.passes.editor import Editor, Rule

_CONSTANTS = Rule("constants", (View, Concat, Reduce, Map), constants.fold_constants)
_VIEWS = (
    Rule("views", Reshape, views.join_reshapes),
    Rule("views", Permute, views.join_permutes),
    Rule("views", Concat, views.join_slices),
    Rule("views", Map, views.skip_expand),
    Rule("hoisting", Map, views.hoist_over_views),
    Rule("hoisting", Map, views.hoist_over_concat),
)
# Throughout this sweep a map has one step, and a convolution has no chain.
_SIMPLIFY = (
    _CONSTANTS,
    Rule("constants", Map, constants.drop_identity),
    Rule("activations", Map, patterns.name_activation),
    Rule("norms", GroupNorm, patterns.unflatten_group_norm),
    *_VIEWS,
    Rule("affine", Map, weights.fold_affine_after),
    Rule("padding", Convolution, weights.fold_padding),
    Rule("affine", Convolution, weights.fold_affine_before),
    Rule("upsampling", Convolution, weights.fold_upsampling),
)
_MERGE = (
    _CONSTANTS._replace(kinds=View),
    Rule(None, GroupNorm, spelling.spell_group_norm),
    Rule(None, Pad, spelling.spell_padding),
    Rule("chains", Map, chains.merge_maps),
    *_VIEWS,
)
# An epilogue runs once for each element and a prologue may run more often, so epilogues have the first pick.
_SWEEPS = (
    _SIMPLIFY,
    _MERGE,
    (Rule("epilogues", Map, chains.fuse_epilogue),),
    (Rule("prologues", Convolution, chains.fuse_prologue),),
)

PASSES = frozenset({rule.name for sweep in _SWEEPS for rule in sweep if rule.name} | {"layout", "placement"})
"""The last two are those of `faltung.graph.layout`."""

INEXACT_PASSES = frozenset({"upsampling"})
"""These sum other terms than the definition does."""


def optimise(results: Sequence[Node], known: Constants, passes: Container[str]) -> tuple[Node, ...]:
    """Nodes with the values of `results`. The nodes given are changed."""
    editor = Editor(known, results)
    for sweep in _SWEEPS:
        editor.sweep([rule for rule in sweep if rule.name is None or rule.name in passes])
    return editor.results
