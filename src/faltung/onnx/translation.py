"""Translates ONNX nodes into calls of a `Graph`, each by the converter of its operator."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from faltung.core.dtypes import INT64
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.graph import Graph, Value
from faltung.onnx.errors import blaming
from faltung.onnx.evaluation import Evaluator
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators import CONVERTERS
from faltung.onnx.operators.converter import NodeCall, held_as


class Declined(UnsupportedError):
    """A graph cannot take this node at the sizes at hand."""

    def __init__(self, node: OnnxNode, reason: object) -> None:
        super().__init__(f"{node}: {reason}")
        self.node = node


class Translator:
    """Holds the graph's value for each of a model's names. Those in `sizes` follow from shapes and constants alone."""

    def __init__(self, model: Model, graph: Graph, inputs: Mapping[str, Any], sizes: Container[str] = ()) -> None:
        self.model, self._graph, self._sizes = model, graph, sizes
        self._values: dict[str, Any] = {"": None}
        self._evaluator = Evaluator()
        for name, given in inputs.items():
            dtype = model.tensor_dtype(name)
            self._values[name] = graph.cast(graph.constant(given, dtype), held_as(dtype))

    def translate(self, nodes: Iterable[OnnxNode]) -> None:
        for node in nodes:
            results = self._branch(node) if node.branches else self._convert(node)
            self._values.update((name, each) for name, each in zip(node.outputs, results, strict=False) if name)

    def value(self, name: str) -> Any:
        if name not in self._values:
            self._values[name] = self.tensor(self.model.constants[name])
        return self._values[name]

    def tensor(self, given: Value | np.ndarray) -> Value:
        """Return a parameter as a value of the graph."""
        return self._graph.constant(given, held_as(given.dtype))

    def array(self, given: Value | np.ndarray) -> np.ndarray:
        """Return the elements of a parameter, with type `object` if they follow the sizes."""
        return given if isinstance(given, np.ndarray) else self._evaluator.array(given)

    def take(self, name: str) -> np.ndarray:
        """Return the elements of a value that follows from constants, and forget all that led to it."""
        return Evaluator().array(self._values.pop(name))

    def _convert(self, node: OnnxNode) -> Sequence[Any]:
        converter, constants = CONVERTERS[node.operator], self.model.constants
        given = [
            constants[name] if position in converter.parameters and name in constants else self.value(name)
            for position, name in enumerate(node.inputs)
        ]
        self._graph.names = (node.name,)
        with blaming(node):
            try:
                results = converter.build(self._graph, NodeCall(node, given, self))
            except UnsupportedError as error:
                raise Declined(node, error) from error
            # With its numbers at hand, a size makes a view of a `Gather`, and needs no kernel to be a result.
            if (
                isinstance(results, Value)
                and results.inputs
                and results.dtype == INT64
                and node.outputs[0] in self._sizes
            ):
                results = self._graph.constant(self.array(results))
        return results if isinstance(results, list) else [results]

    def _branch(self, node: OnnxNode) -> list[Any]:
        """Translate the branch that an `If` takes. The plan then serves only runs that take the same."""
        with blaming(node):
            branch = node.branches[branch_number(self.array(self.value(node.inputs[0])))]
        self.translate(branch.nodes)
        return list(map(self.value, branch.outputs))


def branch_number(condition: np.ndarray) -> int:
    """Return which of an `If`'s branches a condition selects."""
    if condition.size != 1:
        raise ShapeError(f"the condition has shape {condition.shape} but must have one element")
    return 0 if condition.item() else 1
