"""The numbers of graph values that follow from constants and sizes, such as the shape that a `Reshape` reads.

Each operator's NumPy meaning computes them. An array that follows the sizes has type `object`, and holds `SymInt`s or
`SymFloat`s. Where an operator cannot keep those, they are pinned, and the plan serves only sizes that give the same.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.chain import Ref, Step
from faltung.core.dtypes import BOOL, INT64, DType, is_float
from faltung.core.errors import ShapeError
from faltung.core.symbolic import Index, SymInt, clamp, maximum, minimum, where
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.indexing import Gather
from faltung.graph.ops.kinds import ViewOp
from faltung.graph.ops.reduce import Reduce
from faltung.onnx import floats
from faltung.onnx.floats import SymFloat, pin

_SYMBOLIC = frozenset({SymInt, SymFloat})


class Evaluator:
    """Computes values on demand, and each node once."""

    def __init__(self) -> None:
        self._outputs: dict[Node[Any], Sequence[np.ndarray]] = {}

    def array(self, value: Value) -> np.ndarray:
        """Return the elements of a value that depends on no input's data."""
        if not value.node.inputs:
            return value.op.evaluate(())[0]
        with np.errstate(all="ignore"):
            for node in in_order([value], self._outputs):
                self._outputs[node] = _evaluate(node, [self._outputs[each.node][each.index] for each in node.inputs])
        return self._outputs[value.node][value.index]


def _evaluate(node: Node[Any], arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    if not arrays:
        return node.op.evaluate(())
    shape, dtype = node.types[0]
    check_fits("the result", tuple(map(int, shape)), dtype)
    if any(each.dtype == object for each in arrays) and (result := _symbolically(node, arrays)) is not None:
        return [result if not _SYMBOLIC.isdisjoint(map(type, result.flat)) else result.astype(dtype)]
    plain = [_pinned(array, value.dtype) for array, value in zip(arrays, node.inputs, strict=True)]
    return [np.asarray(each) for each in node.op.evaluate(plain)]


def _pinned(array: np.ndarray, dtype: DType) -> np.ndarray:
    return np.array([pin(each) for each in array.flat], dtype).reshape(array.shape) if array.dtype == object else array


def _symbolically(node: Node[Any], arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return a node's output with no input pinned but indices, or None if its operator cannot do that."""
    op = node.op
    if isinstance(op, (ViewOp, Concat)):
        return np.asarray(op.evaluate(arrays)[0], object)
    if isinstance(op, Gather):
        indices = (_pinned(each, INT64) for each in arrays[1:])
        return np.asarray(op.evaluate([arrays[0], *indices])[0], object)
    if isinstance(op, Reduce) and op.kind in _REDUCTIONS and node.output.dtype.kind == "i":
        return np.asarray(
            np.frompyfunc(_REDUCTIONS[op.kind], 2, 1, identity=None).reduce(arrays[0], op.axes, keepdims=True)
        )
    if not isinstance(op, Elementwise) or len(op.chain.steps) != 1:
        return None
    (step,) = op.chain.steps
    given = [arrays[each.number] if isinstance(each, Ref) else each for each in step.arguments]
    result = np.asarray(
        np.frompyfunc(partial(_element, step), len(given), 1)(*(np.asarray(x, object) for x in given)), object
    )
    return None if any(each is None for each in result.flat) else result


def _element(step: Step, *arguments: Any) -> Any:
    """Apply a step to one element of each argument. Return None if that takes pinning."""
    dtype, name = step.compute_type(np.dtype(np.float32)), step.function
    types = [BOOL if name == "select" and not position else dtype for position in range(len(arguments))]
    numbers = list(map(_cast, arguments, types))
    if any(each is None for each in numbers):
        return None
    if name == "identity":
        return numbers[0]
    if is_float(dtype):
        return _of_floats(name, numbers, dtype)
    return (
        _cast(_OF_INTEGERS[name](*numbers), BOOL if name in _COMPARISONS else dtype) if name in _OF_INTEGERS else None
    )


def _cast(number: Any, dtype: DType) -> Any:
    if type(number) is SymFloat:
        if is_float(dtype):
            return floats.converted(number, dtype)
        number = number.top if dtype == BOOL else number.truncate()
    if is_float(dtype):
        return floats.as_float(number, dtype)
    if dtype == BOOL:
        return (number != 0) + 0
    if type(number) is not SymInt:
        return np.array(number).astype(dtype).item()
    # The shape environment itself checks that all its numbers fit 64 bits.
    limits = np.iinfo(dtype)
    return (
        number if (limits.bits == 64 and limits.min) or (number >= limits.min) & (number <= limits.max >> 1) else None
    )


def _of_floats(name: str, numbers: Sequence[Any], dtype: DType) -> Any:
    first = numbers[0]
    if name in _ARITHMETIC:
        return floats.combine(_ARITHMETIC[name], *numbers, dtype)  # type: ignore[call-arg]
    if name == "negate":
        return floats.combine(operator.mul, first, -1.0, dtype)
    if name in _ROUNDINGS:
        whole = _ROUNDINGS[name](first) if type(first) is SymFloat else getattr(np, name)(first)
        return floats.as_float(whole, dtype)
    if name == "select":
        return numbers[1] if first else numbers[2]
    if name == "clip":
        raised = _of_floats("maximum", numbers[:2], dtype)
        return None if raised is None else _of_floats("minimum", (raised, numbers[2]), dtype)
    if name not in (*_COMPARISONS, "minimum", "maximum") or (difference := floats.compare(*numbers)) is None:
        return None
    if name in _COMPARISONS:
        return _COMPARISONS[name](difference, 0) + 0
    return first if (difference < 0 if name == "minimum" else difference > 0) else numbers[1]


def _floor_divide(a: Index, b: Index) -> Index:
    if b == 0:
        raise ShapeError("an integer is divided by zero")
    return a // b


def _trunc_divide(a: Index, b: Index) -> Index:
    return _floor_divide(a, b) if (a < 0) == (b < 0) else -_floor_divide(-a, b)


_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}
_ROUNDINGS = {"floor": SymFloat.floor, "ceil": SymFloat.ceil, "trunc": SymFloat.truncate, "round": SymFloat.round}
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}
_REDUCTIONS = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    **{name: _ARITHMETIC[name] for name in ("add", "subtract", "multiply")},
    "trunc_divide": _trunc_divide,
    "fmod": lambda a, b: a - _trunc_divide(a, b) * b,
    "remainder": lambda a, b: a - _floor_divide(a, b) * b,
    "negate": operator.neg,
    "abs": abs,
    "relu": partial(maximum, 0),
    "minimum": minimum,
    "maximum": maximum,
    "clip": clamp,
    "select": where,
    "logical_and": minimum,
    "logical_or": maximum,
    "logical_xor": operator.ne,
    "logical_not": lambda x: 1 - x,
}
