"""Recognising functions and norms that exporters write as several primitives.

A match only reads the nodes in between. One that has other readers stays for them.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from faltung.graph import shapes
from faltung.graph.ir import Node, Value
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.group_norm import GroupNorm
from faltung.graph.ops.sources import is_constant
from faltung.graph.ops.views import Reshape
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# No product that spells an activation nests deeper.
_DEPTH = 3


def _is(value: Any, number: float) -> bool:
    """Whether an operand is that number, to float32's precision."""
    return isinstance(value, float) and math.isclose(value, number, rel_tol=3e-7)


def _beside(value: Any, function: str, number: float) -> Any:
    """x, if `value` is the sum or the product of x and `number`."""
    given = operands(value, function)
    if function == "multiply" and (quotient := operands(value, "divide")) and _is(quotient[1], 1 / number):
        return quotient[0]
    return next((x for x, other in (given, given[::-1]) if _is(other, number)), None) if given else None


def _only(value: Any, function: str, *numbers: float) -> Any:
    """x, if `value` is `function(x, *numbers)`."""
    given = operands(value, function)
    return given[0] if given and all(map(_is, given[1:], numbers)) else None


def _factors(value: Any, whole: Any = None, depth: int = _DEPTH) -> tuple[float, list[Value]]:
    """A product's constant and its other factors. `whole` is not taken apart."""
    if isinstance(value, float):
        return value, []
    if value is not whole and depth:
        if given := operands(value, "multiply"):
            (a, first), (b, second) = (_factors(each, whole, depth - 1) for each in given)
            return a * b, first + second
        if (given := operands(value, "divide")) and isinstance(given[1], float) and given[1]:
            constant, factors = _factors(given[0], whole, depth - 1)
            return constant / given[1], factors
    return 1.0, [value]


def _cubic(value: Any) -> Any:
    """x, if `value` is `x + 0.044715 * x**3`."""
    given = operands(value, "add")
    for x, term in (given, given[::-1]) if given else ():
        constant, factors = _factors(term, x)
        is_cube = factors == [x] * 3 or (len(factors) == 1 and _only(factors[0], "power", 3) is x)
        if is_cube and _is(constant, 0.044715):
            return x
    return None


def _gates(gate: Value) -> Iterator[tuple[str, float, Any]]:
    """Each activation that is `constant * x * gate`, with that constant and x. Where x is None, it is not."""
    yield "silu", 1, _only(gate, "sigmoid")
    yield "hardswish", 1, _only(gate, "hardsigmoid", 1 / 6, 0.5)
    yield "hardswish", 1 / 6, _beside(_only(gate, "relu6") or _only(gate, "clip", 0, 6), "add", 3)
    yield "mish", 1, _only(_only(gate, "tanh"), "softplus")
    if odd := _beside(gate, "add", 1):
        yield "gelu", 0.5, _beside(_only(odd, "erf"), "multiply", math.sqrt(0.5))
        yield "gelu_tanh", 0.5, _cubic(_beside(_only(odd, "tanh"), "multiply", math.sqrt(2 / math.pi)))


def name_activation(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Replace a product that spells a gated activation, such as `x * sigmoid(x)`, by that one function."""
    if node.op.chain.steps[0].function not in ("multiply", "divide"):
        return None
    for gate in _factors(node.output)[1]:
        for function, wanted, x in _gates(gate):
            if isinstance(x, Value) and fills(x, node.output):
                constant, factors = _factors(node.output, x)
                if _is(constant, wanted) and factors in ([x, gate], [gate, x]):
                    graph.names = (*gate.node.names, *node.names)
                    return graph.apply(function, x)
    return None


def unflatten_group_norm(graph: Rewriter, node: Node[GroupNorm]) -> Value | None:
    """A norm of (N, groups, -1) is one of the image itself, which no view could flatten if it is channels-last."""
    flat, *affine = node.inputs
    if not isinstance(flat.op, Reshape) or not all(map(is_constant, affine)):
        return None
    x = flat.inputs[0]
    if x.ndim < 2 or shapes.is_empty(x) or x.shape[0] != flat.shape[0] or x.shape[1] % flat.shape[1]:
        return None
    channels = int(x.shape[1])
    weight, bias = (graph.derived([channels], np.repeat, each, channels // each.shape[0]) for each in affine)
    return graph.reshape(graph.group_norm(x, node.op.groups, weight, bias, node.op.epsilon), flat.shape)
