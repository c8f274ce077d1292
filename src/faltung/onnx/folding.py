"""Computes, once, what depends on constants alone."""

from typing import Any

import numpy as np

from faltung.onnx import arithmetic
from faltung.onnx.delegate import evaluate
from faltung.onnx.errors import blaming
from faltung.onnx.model import Model, OnnxNode, needed_by
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.shapes import NodeCall

# Their results differ from run to run, or they are convolutions, which ONNX Runtime is never given.
_NEVER_FOLDED = ("If", "microsoft.", "nchwc.", "Random", "Bernoulli", "Multinomial", "Dropout", "Conv", "QLinearConv")
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")


def fold_constants(model: Model, options: Any) -> None:
    """Replace such nodes by constants. What NumPy does not cover takes a single run of ONNX Runtime."""
    constants, known = model.constants, set(model.constants)
    kept: list[OnnxNode] = []
    left: list[OnnxNode] = []
    weights = {name for node in model.nodes if node.operator in _LAYERS for name in node.inputs[1:]}
    for node in needed_by(model.nodes, model.outputs):
        if known.issuperset(node.reads) and node.outputs[:1] and node.outputs[0] in weights and _is_coded(node, model):
            model.quantized_weights[node.outputs[0]] = node.inputs[0]
            kept.append(node)
            continue
        if not known.issuperset(node.reads) or not _can_fold(node, model):
            kept.append(node)
            continue
        known.update(node.outputs)
        if arithmetic.can_evaluate(node, model) and all(name in constants for name in node.reads):
            with blaming(node):
                call = NodeCall(node, [constants.get(name) for name in node.inputs])
                constants.update(
                    zip(node.outputs, arithmetic.evaluate(call, model.dtype(node.outputs[0])), strict=True)
                )
        else:
            left.append(node)
    used = {*model.outputs, *(name for node in kept for name in node.reads)}
    if wanted := [name for node in left for name in node.outputs if name in used]:
        constants.update(zip(wanted, evaluate(model, left, wanted, options), strict=True))
    model.nodes, model.constants = kept, {name: value for name, value in constants.items() if name in used}


def _is_coded(node: OnnxNode, model: Model) -> bool:
    """A graph must see that a layer's weights are integers."""
    return node.operator == "DequantizeLinear" and CONVERTERS[node.operator].supports(node, model)


def _can_fold(node: OnnxNode, model: Model) -> bool:
    dtypes = [model.dtype(name) for name in node.outputs if name]
    plain = all(isinstance(dtype, np.dtype) and dtype.isbuiltin == 1 for dtype in dtypes)
    foldable = bool(node.operator) and not node.operator.startswith(_NEVER_FOLDED)
    return foldable and (plain or arithmetic.can_evaluate(node, model))
