"""Computes, once, what depends on constants alone."""

from collections.abc import Container, Iterable, Sequence

import numpy as np

from faltung.core.errors import FaltungError
from faltung.graph import Graph
from faltung.graph.constants import Constants
from faltung.onnx import delegate
from faltung.onnx.errors import blaming
from faltung.onnx.host import DelegateHost
from faltung.onnx.merging import RANDOM
from faltung.onnx.model import IfBranch, Model, OnnxNode, needed_by
from faltung.onnx.placement import is_supported
from faltung.onnx.translation import Declined, Translator, branch_number

# Their results differ from run to run, or they are or may hold layers, for which NumPy is slow.
_NEVER_FOLDED = (*RANDOM, "Conv", "QLinearConv", "LSTM", "GRU", "RNN", "If", "microsoft.")
_LAYERS = (
    *("Conv", "ConvTranspose", "MatMul", "Gemm"),
    *("microsoft.FusedConv", "microsoft.FusedMatMul", "microsoft.FusedGemm"),
)


def fold_constants(model: Model, host: DelegateHost) -> None:
    """Replace such nodes by constants, and drop the constants that nothing reads any more."""
    model.nodes = _fold(model, model.nodes, model.outputs, host)
    used = _read_by(model.nodes, model.outputs)
    model.constants = {name: value for name, value in model.constants.items() if name in used}


def _fold(model: Model, nodes: Sequence[OnnxNode], outputs: Sequence[str], host: DelegateHost) -> list[OnnxNode]:
    """Return the nodes that stay. What a graph cannot evaluate takes a single run of ONNX Runtime."""
    nodes, known = needed_by(nodes, outputs), set(model.constants)
    read = _read_by(nodes, outputs)
    weights = _weights(nodes)
    translator = Translator(model, Graph(Constants()), {})
    kept: list[OnnxNode] = []
    left: list[OnnxNode] = []
    pending = nodes[::-1]
    while pending:
        node = pending.pop()
        if node.branches and node.inputs[0] in model.constants:
            with blaming(node):
                inlined = node.inlined(branch_number(model.constants[node.inputs[0]]))
            weights |= _weights(inlined)
            pending += inlined[::-1]
        elif not known.issuperset(node.reads) or not node.operator or node.operator.startswith(_NEVER_FOLDED):
            kept.append(node)
        elif node.operator == "DequantizeLinear" and node.outputs[0] in weights and is_supported(node, model, read):
            kept.append(node)  # A graph must see that a layer's weights are integers.
        elif all(name in model.constants for name in node.reads) and _evaluate(node, model, read, translator):
            known.update(node.outputs)
        elif all(_is_array(model, name) for name in node.outputs if name):
            known.update(node.outputs)
            left.append(node)
        else:
            kept.append(node)
    used = _read_by(kept, outputs)
    if wanted := [name for node in left for name in node.outputs if name in used]:
        model.constants.update(zip(wanted, delegate.evaluate(model, left, wanted, host), strict=True))
    for node in kept:
        node.branches = tuple(_fold_branch(model, branch, host) for branch in node.branches)
    return kept


def _fold_branch(model: Model, branch: IfBranch, host: DelegateHost) -> IfBranch:
    """A branch need only be valid where it is taken, so one that fails stays as it is, and fails in those runs."""
    before = dict(model.constants)
    try:
        return IfBranch(_fold(model, *branch, host), branch.outputs)
    except FaltungError:
        model.constants = before
        return branch


def _weights(nodes: Iterable[OnnxNode]) -> set[str]:
    return {name for node in nodes if node.operator in _LAYERS for name in node.inputs[1:]}


def _evaluate(node: OnnxNode, model: Model, read: Container[str], translator: Translator) -> bool:
    """Add a node's results to the model's constants, and return whether a graph could compute them."""
    if node.operator == "Identity":
        model.constants[node.outputs[0]] = model.constants[node.inputs[0]]
        return True
    if not is_supported(node, model, read):
        return False
    try:
        translator.translate([node])
    except Declined:
        return False
    with blaming(node), np.errstate(all="ignore"):
        for name in node.outputs:
            if name and name in read:
                model.constants[name] = translator.take(name).astype(model.dtype(name), copy=False)
    return True


def _is_array(model: Model, name: str) -> bool:
    return (dtype := model.dtype(name)) is not None and dtype.isbuiltin == 1


def _read_by(nodes: Iterable[OnnxNode], outputs: Iterable[str]) -> set[str]:
    names = set(outputs)
    for node in nodes:
        names.update(node.reads, *(_read_by(*branch) for branch in node.branches))
    return names
