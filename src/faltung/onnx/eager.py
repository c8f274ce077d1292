"""Nodes that are one call in Python: a convolution that a graph cannot take, as in float64, and `NonZero`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.errors import ShapeError
from faltung.onnx.errors import blaming
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.partition import Subgraph
from faltung.onnx.windows import convolution_options, skipped_samples
from faltung.ops.conv import conv, conv_transpose


class EagerNode:
    """Runs a subgraph of one node."""

    def __init__(self, model: Model, subgraph: Subgraph, algorithm: str) -> None:
        (self._node,), self._inputs, self._algorithm = subgraph.nodes, subgraph.inputs, algorithm
        self._constants = {name: model.constants[name] for name in self._node.reads if name in model.constants}

    def run(self, values: Sequence[np.ndarray], run_options: Any = None) -> Sequence[np.ndarray]:
        known = self._constants | dict(zip(self._inputs, values, strict=True))
        given = [known[name] for name in self._node.inputs if name]
        if self._node.operator == "NonZero":
            return [np.array(np.nonzero(np.atleast_1d(given[0])), np.int64)]
        with blaming(self._node):
            return [_convolve(self._node, self._algorithm, *given)]


def _convolve(node: OnnxNode, algorithm: str, x: np.ndarray, weight: np.ndarray, bias: Any = None) -> np.ndarray:
    options: dict[str, Any] = convolution_options(node, x.shape, weight.shape) | {"algorithm": algorithm}
    if node.operator == "Conv":
        x = x[:, :, *(slice(start, None) for start in skipped_samples(node, x.shape[2:], weight.shape[2:]))]
        return np.ascontiguousarray(conv(x, weight, bias, **options))
    crop = np.array(options.pop("crop"))
    y = conv_transpose(x, weight, padding=np.maximum(crop, 0).tolist(), **options)
    y = np.pad(y, [(0, 0), (0, 0), *np.maximum(-crop, 0)])
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ShapeError(f"bias has shape {bias.shape} but must have shape ({y.shape[1]},)")
    return np.asarray(y if bias is None else y + bias.reshape(-1, *[1] * len(crop)))
