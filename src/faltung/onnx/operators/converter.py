"""How an operator is described to a graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.shapes import NodeCall


class Converter(NamedTuple):
    build: Callable[[Graph, NodeCall], Any]
    """Returns the first output, or a list of all. It raises `UnsupportedError` for sizes that the graph cannot take."""
    parameters: tuple[int, ...] = ()
    """The inputs whose numbers it reads, as NumPy arrays. The others come as the graph's nodes."""
    supports: Callable[[OnnxNode, Model], bool] = lambda node, model: True
    """Whether the node's attributes and constants allow it."""
    is_view: bool = False
    """Whether it only shows its input in another way."""
    integers: bool = False
    """Whether it takes and gives bytes as well as floats, and takes the int32 of a bias or of a sum."""
    all_outputs: bool = False
    """Whether it gives more than the first."""
