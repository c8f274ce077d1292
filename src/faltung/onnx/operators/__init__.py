"""The supported operators, each with a converter that describes its nodes to a `Graph`."""

from faltung.onnx.operators import (
    attention,
    dynamic,
    elementwise,
    indexing,
    layers,
    moves,
    norms,
    products,
    quantized,
    recurrent,
    resize,
    shapes,
)
from faltung.onnx.operators.converter import Converter

_MODULES = (
    *(attention, dynamic, elementwise, indexing, layers, moves),
    *(norms, products, quantized, recurrent, resize, shapes),
)
CONVERTERS: dict[str, Converter] = {name: each for module in _MODULES for name, each in module.CONVERTERS.items()}

__all__ = ["CONVERTERS", "Converter"]
