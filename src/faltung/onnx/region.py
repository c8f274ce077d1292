"""A region: a subgraph of a model that runs as one `faltung.graph.Network`, and so as one native call.

Whenever the network needs a new plan, it has the converters in `operators/` describe the nodes to a `Graph`.
"""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from faltung.core.dtypes import BYTES
from faltung.core.errors import FaltungError
from faltung.core.precision import Operands
from faltung.graph import BY_VALUE, FIXED, Graph
from faltung.graph.group import NetworkGroup
from faltung.graph.region import GraphRegion
from faltung.graph.report import StepReport
from faltung.graph.serialize import short_digest
from faltung.onnx.model import Model
from faltung.onnx.partition import Subgraph
from faltung.onnx.placement import Placements
from faltung.onnx.records import RegionOutline
from faltung.onnx.translation import Translator

Fallback = TypeVar("Fallback")


class OnnxRegion(GraphRegion[Fallback], Generic[Fallback]):
    """Runs a subgraph's nodes. If its sizes are `fixed` from run to run, it plans for just those."""

    def __init__(
        self,
        model: Model,
        subgraph: Subgraph,
        placements: Placements,
        group: NetworkGroup,
        fixed: bool,
        fall_back: Callable[[FaltungError], Fallback],
    ) -> None:
        self.build = partial(_describe, model, subgraph, placements.sizes, group.numerics.operands)
        self.dtypes = [model.dtype(name) for name in subgraph.outputs]
        self._input_types = [(model.shape(name), model.dtype(name)) for name in subgraph.inputs]
        declared = [
            BY_VALUE
            if name in placements.by_value or name in placements.sizes
            else FIXED
            if fixed
            else model.shape(name)
            for name in subgraph.inputs
        ]
        nodes = [(node.outputs, placements.nodes[node]) for node in subgraph.nodes]
        name = short_digest((subgraph.inputs, subgraph.outputs, declared, nodes))
        self.outline = RegionOutline(subgraph.inputs, subgraph.outputs, declared, name)
        super().__init__(group.add(name, self.build, declared), fall_back)

    def build_from_floats(self, graph: Graph, x: Any) -> list[Any]:
        """Describe the subgraph to a stream, whose chunks are float32."""
        ((_, dtype),) = self._input_types
        return self.build(graph, graph.quantize(x, 1, 0, dtype) if dtype is not None and dtype in BYTES else x)

    def steps(self) -> Sequence[StepReport]:
        """Return the steps of the latest run. Before any, they are known only if the model fixes its sizes."""
        if self.network.latest:
            return self.network.steps()
        if BY_VALUE in self.network.declared or any(shape is None or None in shape for shape, _ in self._input_types):
            return ()
        return self.network.steps([np.empty(*each) for each in self._input_types])


def _describe(
    model: Model, subgraph: Subgraph, sizes: Container[str], operands: Operands, graph: Graph, *inputs: Any
) -> list[Any]:
    graph.operands = operands
    translator = Translator(model, graph, dict(zip(subgraph.inputs, inputs, strict=True)), sizes)
    translator.translate(subgraph.nodes)
    return [graph.cast(translator.value(name), model.tensor_dtype(name)) for name in subgraph.outputs]
