"""How an ONNX operator is described to a graph."""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faltung.core.dtypes import BFLOAT16, BOOL, BYTES, FLOAT16, FLOAT32, FLOAT64, INT32, DType
from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode

if TYPE_CHECKING:
    from faltung.onnx.translation import Translator

FLOATS = frozenset({FLOAT32, FLOAT16, BFLOAT16})
"""A graph holds all of these as float32. As in ONNX Runtime, only a `Cast` and the model's outputs round to 16 bits."""
INTEGERS = frozenset(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = FLOATS | INTEGERS | {FLOAT64}
PLAIN_TYPES = NUMBERS | {BOOL}
QUANTIZED_TYPES = frozenset({FLOAT32, INT32, *BYTES})


def held_as(dtype: DType) -> DType:
    """Return the type in which a graph holds a tensor of the model."""
    return FLOAT32 if dtype in FLOATS else dtype


class NodeCall(NamedTuple):
    """A node with the values of its inputs. One that is left out is None."""

    node: OnnxNode
    values: Sequence[Any]
    translator: "Translator"

    @property
    def dtype(self) -> DType:
        """The type that the model gives the first output."""
        return self.translator.model.tensor_dtype(self.node.outputs[0])

    def input(self, position: int) -> Any:
        return self.values[position] if position < len(self.values) else None

    def inputs(self, count: int) -> list[Any]:
        return [*self.values[:count], *[None] * (count - len(self.values))]

    def numbers(self, position: int, attribute: str = "") -> list[Any]:
        """Return the elements of a parameter, or of the attribute that it was in earlier opsets. Without, none."""
        if (given := self.input(position)) is not None:
            return list(self.translator.array(given).ravel().tolist())
        given = self.node.attributes.get(attribute, [])
        return given if isinstance(given, list) else [given]

    def with_values(self, *values: Any) -> "NodeCall":
        return self._replace(values=values)


class Converter(NamedTuple):
    """Describes the nodes of one operator to a graph."""

    build: Callable[[Graph, NodeCall], Any]
    """Returns the first output, or a list of outputs. It raises `UnsupportedError` at sizes that it cannot take."""
    parameters: tuple[int, ...] = ()
    """The inputs whose numbers it needs while planning, such as a shape. The others are tensors of the graph."""
    supports: Callable[[OnnxNode, Model], bool] = lambda node, model: True
    """Whether a node's attributes and constants allow it."""
    types: Collection[DType] = FLOATS
    """The element types that its tensors may have."""
    outputs: Collection[int] | None = (0,)
    """The outputs that it gives, or None for all. A node of which another is read is delegated."""
    is_view: bool = False
    """Whether it costs nothing where its result is read, and so is best placed there."""
