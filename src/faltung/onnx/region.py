"""Nodes that are ours, as one graph and one native call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import BYTES, FLOAT32, INT32, DType
from faltung.core.errors import UnsupportedError
from faltung.graph import BY_VALUE, FIXED, Graph, Network
from faltung.graph.report import StepReport
from faltung.onnx import arithmetic
from faltung.onnx.errors import blaming
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.partition import Subgraph
from faltung.onnx.placement import Placement, is_index
from faltung.onnx.shapes import NodeCall


class Declined(UnsupportedError):
    """A graph cannot take this node at the sizes at hand."""

    def __init__(self, node: OnnxNode) -> None:
        super().__init__("a graph cannot take it")
        self.node = node


class Region:
    def __init__(
        self, model: Model, subgraph: Subgraph, placements: dict[OnnxNode, Placement], algorithm: str, fixed: bool
    ) -> None:
        """If the sizes are `fixed` from run to run, it plans for just those."""
        self.build, inferred = partial(_trace, model, subgraph, placements), map(model.shape, subgraph.inputs)
        self._inferred = [BY_VALUE if is_index(n, model) else s for n, s in zip(subgraph.inputs, inferred, strict=True)]
        self._carried = [_carried(model.dtype(name)) for name in subgraph.inputs]
        self.dtypes = [model.dtype(name) for name in subgraph.outputs]
        declared = [FIXED if fixed and each is not BY_VALUE else each for each in self._inferred]
        self._network = Network(self.build, declared, algorithm)

    def run(self, values: Sequence[ArrayLike], run_options: Any = None) -> Sequence[ArrayLike]:
        network, arrays = self._bind(values)
        results = network.run(arrays)
        return [result.astype(dtype, copy=False) for result, dtype in zip(results, self.dtypes, strict=True)]

    def compile(self, values: Sequence[ArrayLike]) -> None:
        network, arrays = self._bind(values)
        network.compile(arrays)

    def build_from_floats(self, graph: Graph, x: Any) -> list[Any]:
        """For a stream, whose chunks are float32."""
        return self.build(graph, graph.quantize(x, 1, 0, self._carried[0]) if self._carried[0] in BYTES else x)

    def timed_steps(self, values: Sequence[ArrayLike]) -> Sequence[StepReport]:
        network, arrays = self._bind(values)
        return network.timed_steps(arrays)

    def steps(self) -> Sequence[StepReport]:
        """Those of the latest run. Before any, they are known only if the model fixes its sizes."""
        if self._network.latest:
            return self._network.steps()
        if not all(isinstance(shape, tuple) and None not in shape for shape in self._inferred):
            return ()
        network, arrays = self._bind([np.empty(*each) for each in zip(self._inferred, self._carried, strict=True)])
        return network.steps(arrays)

    def _bind(self, values: Sequence[ArrayLike]) -> tuple[Network, list[ArrayLike]]:
        given = zip(values, self._inferred, self._carried, strict=True)
        return self._network, [x if kind is BY_VALUE else x.astype(dtype, copy=False) for x, kind, dtype in given]


def _carried(dtype: Any) -> DType:
    return dtype if dtype is not None and dtype in (*BYTES, INT32) else FLOAT32


def _trace(
    model: Model, subgraph: Subgraph, placements: dict[OnnxNode, Placement], graph: Graph, *inputs: Any
) -> list[Any]:
    """A value is a node of the graph, or a NumPy array if it follows from constants and sizes."""
    values = model.constants | dict(zip(subgraph.inputs, inputs, strict=True))
    for node in subgraph.nodes:
        given = [values.get(name) for name in node.inputs]
        with blaming(node):
            if placements[node] in (Placement.MEASURE, Placement.ARITHMETIC):
                results = arithmetic.evaluate(NodeCall(node, given), model.dtype(node.outputs[0]))
            else:
                graph.names, rule = (node.name,), CONVERTERS[node.operator]
                for position, value in enumerate(given):
                    if isinstance(value, np.ndarray) and position not in rule.parameters:
                        array = arithmetic.pinned(value, model.dtype(node.inputs[position]))
                        given[position] = graph.constant(array.astype(FLOAT32) if array.dtype == bool else array)
                try:
                    results = rule.build(graph, NodeCall(node, given))
                except UnsupportedError as error:
                    raise Declined(node) from error
        made = zip(node.outputs, results if isinstance(results, list) else [results], strict=False)
        values.update((name, result) for name, result in made if name)
    return [values[name] for name in subgraph.outputs]
