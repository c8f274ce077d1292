"""The passes, as lists of rules. Each list is one sweep, in which a node meets the first rule that takes it."""

from collections.abc import Callable, Collection, Container, Sequence

from faltung.graph.constants import Constants
from faltung.graph.nodes import Concat, Convolution, GroupNorm, Map, Node, Pad, Permute, Reduce, Reshape, View, Window
from faltung.graph.passes import chains, constants, patterns, quantization, spelling, views, weights
from faltung.graph.passes.editor import Editor, Rule


def _of_floats(rule: Callable[[Editor, Convolution], Node | None]) -> Callable[[Editor, Convolution], Node | None]:
    return lambda editor, node: rule(editor, node) if node.sum_bits is None else None


_CONSTANTS = Rule("constants", (View, Concat, Reduce, Map), constants.fold_constants)
_VIEWS = (
    Rule("views", Reshape, views.join_reshapes),
    Rule("views", Permute, views.join_permutes),
    Rule("views", Concat, views.join_slices),
    Rule("views", Map, views.skip_expand),
    Rule("hoisting", Map, views.hoist_over_views),
    Rule("hoisting", Map, views.hoist_over_concat),
)
# It comes first, since the other rules would fold its patterns into floats. A map has one step.
_QUANTIZE = (
    Rule("integers", (View, Map), quantization.fold_parameters),
    Rule("integers", (View, Window, Pad), quantization.dequantize_later),
    Rule("integers", Convolution, quantization.sum_integers),
    Rule("integers", Map, quantization.tabulate),
    Rule("integers", Map, quantization.quantize_earlier),
)
# Throughout this sweep a map has one step, and a float convolution has no chain.
_SIMPLIFY = (
    _CONSTANTS,
    Rule("constants", Map, constants.drop_identity),
    Rule("activations", Map, patterns.name_activation),
    Rule("norms", GroupNorm, patterns.unflatten_group_norm),
    *_VIEWS,
    Rule("affine", Map, weights.fold_affine_after),
    Rule("padding", Convolution, _of_floats(weights.fold_padding)),
    Rule("affine", Convolution, _of_floats(weights.fold_affine_before)),
    Rule("upsampling", Convolution, _of_floats(weights.fold_upsampling)),
)
_SPELL_PADDING = Rule(None, Pad, spelling.spell_padding)
_MERGE = (
    _CONSTANTS._replace(kinds=View),
    Rule(None, GroupNorm, spelling.spell_group_norm),
    _SPELL_PADDING,
    Rule("chains", Map, chains.merge_maps),
    *_VIEWS,
)
# An epilogue runs once for each element and a prologue may run more often, so epilogues have the first pick.
_SWEEPS = (
    _QUANTIZE,
    _SIMPLIFY,
    _MERGE,
    (Rule("epilogues", Map, chains.fuse_epilogue),),
    (Rule("prologues", Convolution, chains.fuse_prologue),),
)

LAYOUT_PASSES = frozenset({"layout", "placement", "depth first"})
"""Those of `faltung.graph.layout`."""
PASSES = frozenset(rule.name for sweep in _SWEEPS for rule in sweep if rule.name) | LAYOUT_PASSES


def allowed(passes: Collection[str], algorithm: str) -> set[str]:
    """Folded upsampling sums other terms than the definition does."""
    return set(passes) - ({"upsampling"} if algorithm == "exact" else set())


def optimise(results: Sequence[Node], known: Constants, passes: Container[str], pads: bool = False) -> tuple[Node, ...]:
    """Nodes with the values of `results`. The nodes given are changed. With `pads`, those stay whole."""
    editor = Editor(known, results)
    for sweep in _SWEEPS:
        rules = (rule for rule in sweep if not (pads and rule is _SPELL_PADDING))
        editor.sweep([rule for rule in rules if rule.name is None or rule.name in passes])
    return editor.results
