"""Nodes that run one by one on NumPy arrays: convolutions in float64, and arithmetic on the shapes of a run."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.errors import ShapeError
from faltung.onnx import arithmetic
from faltung.onnx.errors import blaming
from faltung.onnx.model import Model
from faltung.onnx.partition import Subgraph
from faltung.onnx.placement import CONVOLUTIONS
from faltung.onnx.shapes import NodeCall
from faltung.onnx.windows import convolution_options, skipped_samples
from faltung.ops.conv import conv, conv_transpose


class Interpreter:
    def __init__(self, model: Model, subgraph: Subgraph, algorithm: str) -> None:
        self._model, self._piece, self._algorithm = model, subgraph, algorithm

    def run(self, values: Sequence[np.ndarray], run_options: Any = None) -> Sequence[np.ndarray]:
        known, constants = dict(zip(self._piece.inputs, values, strict=True)), self._model.constants
        for node in self._piece.nodes:
            call = NodeCall(node, [known.get(name, constants.get(name)) for name in node.inputs])
            with blaming(node):
                if node.operator in CONVOLUTIONS:
                    known[node.outputs[0]] = _convolve(call, self._algorithm)
                else:
                    results = arithmetic.evaluate(call, self._model.dtype(node.outputs[0]))
                    known.update((name, y.copy()) for name, y in zip(node.outputs, results, strict=True) if name)
        return [known[name] for name in self._piece.outputs]


def _convolve(call: NodeCall, algorithm: str) -> np.ndarray:
    (x, weight), bias = call.values[:2], call.input(2)
    options: dict[str, Any] = convolution_options(call.node, x.shape, weight.shape) | {"algorithm": algorithm}
    if call.node.operator == "Conv":
        x = x[:, :, *(slice(n, None) for n in skipped_samples(call.node, x.shape[2:], weight.shape[2:]))]
        return np.ascontiguousarray(conv(x, weight, bias, **options))
    crop = np.array(options.pop("crop"))
    y = conv_transpose(x, weight, padding=np.maximum(crop, 0).tolist(), **options)
    y = np.pad(y, [(0, 0), (0, 0), *np.maximum(-crop, 0)])
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ShapeError(f"bias has shape {bias.shape} but must have shape ({y.shape[1]},)")
    return y if bias is None else y + bias.reshape(-1, *[1] * len(crop))
