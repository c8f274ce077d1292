"""The operators that are ours, each as a rule that describes a node to a `Graph`."""

from faltung.onnx.operators import elementwise, layers, moves, quantized, resize
from faltung.onnx.operators.converter import Converter

CONVERTERS: dict[str, Converter] = (
    elementwise.CONVERTERS | layers.CONVERTERS | moves.CONVERTERS | quantized.CONVERTERS | resize.CONVERTERS
)

__all__ = ["CONVERTERS", "Converter"]
