"""The operators that are ours, each as a rule that describes a node to a `Graph`."""

from faltung.onnx.operators import elementwise, layers, moves, quantized, resize
from faltung.onnx.operators.rule import Rule

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | moves.RULES | quantized.RULES | resize.RULES

__all__ = ["RULES", "Rule"]
