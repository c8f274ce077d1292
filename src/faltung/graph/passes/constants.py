"""Computing ahead what depends on no input, such as a batch norm's scale or a normalised weight."""

import math
from typing import Any

import numpy as np

from faltung.graph import shapes
from faltung.graph.ir import Node, Value
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.sources import constant_array, is_constant
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# Broadcasting may make a constant this large, however small its sources are.
_FREE_ELEMENTS = 1 << 16
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def fold_constants(graph: Rewriter, node: Node[Any]) -> Value | None:
    """Replace a node of constants by its NumPy meaning, unless that takes far more memory than its inputs."""
    if not (
        all(map(is_constant, node.inputs)) and shapes.is_static(node.output.shape) and shapes.is_static_op(node.op)
    ):
        return None
    room = max(_FREE_ELEMENTS, sum(math.prod(each.shape) for each in node.inputs))
    return graph.folded(node) if 0 < math.prod(node.output.shape) <= room else None


def drop_identity(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Skip a step that changes nothing, such as a product with ones."""
    result, function = node.output, node.op.chain.steps[0].function
    given = operands(result, function)
    if not given:
        return None
    if function == "identity" and fills(given[0], result) and given[0].dtype == result.dtype:
        return node.inputs[0]
    if function not in _NEUTRAL:
        return None
    for x, other in (given, given[::-1])[: 2 if function in ("add", "multiply") else 1]:
        if is_constant(other) and math.prod(other.shape) <= _FREE_ELEMENTS:
            other = constant_array(other)
        is_neutral = not isinstance(other, Value) and np.all(other == _NEUTRAL[function])
        if is_neutral and isinstance(x, Value) and fills(x, result) and x.dtype == result.dtype:
            return x
    return None
