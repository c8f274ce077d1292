"""Computing ahead what depends on no input, such as a batch norm's scale or a normalised weight."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from faltung.core.chain import Ref, Step
from faltung.graph import shapes
from faltung.graph.nodes import Concat, Constant, Expand, Map, Node, Permute, Reduce, Reshape, Slice
from faltung.graph.passes.editor import Editor, fills, operands


def _dequantize(x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, out: np.ndarray) -> np.ndarray:
    return np.multiply(np.subtract(x, zero_point, dtype=np.float32), scale, out=out)


# Any other function of constants is left to the kernels.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    name: getattr(np, name)
    for name in (
        *("add", "subtract", "multiply", "divide", "minimum", "maximum"),
        *("abs", "reciprocal", "sqrt", "exp", "log", "power", "tanh"),
    )
} | {"negate": np.negative, "identity": np.positive, "dequantize": _dequantize}
# Broadcasting may make a constant this large, however small its sources are.
_FREE_ELEMENTS = 1 << 16
_NEUTRAL = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}


def fold_constants(editor: Editor, node: Node) -> Node | None:
    if not all(isinstance(each, Constant) for each in node.inputs) or not shapes.is_static(node.shape):
        return None
    size = math.prod(node.shape)
    if size > max(_FREE_ELEMENTS, sum(math.prod(each.shape) for each in node.inputs)) or not size:
        return None
    derived = partial(editor.derived, node.shape, dtype=node.dtype)
    match node:
        case Reshape():
            return derived(np.reshape, *node.inputs, node.shape)
        case Permute():
            return derived(np.transpose, *node.inputs, node.order)
        case Expand():
            return derived(np.broadcast_to, *node.inputs, node.shape)
        case Slice() if shapes.is_static([node.start]):
            return derived(_slice, *node.inputs, node.axis, node.start, node.step, node.shape)
        case Concat():
            return derived(_concatenate, node.axis, *node.inputs)
        case Reduce() if node.kind != "moments":
            return derived(_reduce, *node.inputs, node.kind, node.axes)
        case Map() if node.chain.steps[0].function in _FUNCTIONS:
            (step,) = node.chain.steps
            return derived(_apply, step, node.shape, *node.inputs)
    return None


def drop_identity(editor: Editor, node: Map) -> Node | None:
    """Multiplying by ones, and the like."""
    function = node.chain.steps[0].function
    given = operands(node, function)
    if function == "identity" and fills(given[0], node) and given[0].dtype == node.dtype:
        return given[0]
    if function not in _NEUTRAL:
        return None
    for x, other in (given, given[::-1])[: 2 if function in ("add", "multiply") else 1]:
        if isinstance(other, Constant) and math.prod(other.shape) <= _FREE_ELEMENTS:
            other = other.value.compute()
        if (
            not isinstance(other, Node)
            and np.all(other == _NEUTRAL[function])
            and fills(x, node)
            and x.dtype == node.dtype
        ):
            return x
    return None


def _slice(x: np.ndarray, axis: int, start: int, step: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.moveaxis(np.moveaxis(x, axis, 0)[start::step][: shape[axis]], 0, axis)


def _concatenate(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def _reduce(x: np.ndarray, kind: str, axes: tuple[int, ...]) -> Any:
    return getattr(np, kind)(x.astype(np.float64), axes, keepdims=True)


def _apply(step: Step, shape: tuple[int, ...], *inputs: np.ndarray) -> np.ndarray:
    arguments: Any = step.arguments
    given = (inputs[each.number] if isinstance(each, Ref) else np.float32(each) for each in arguments)
    return _FUNCTIONS[step.function](*given, out=np.empty(shape, np.float32))
