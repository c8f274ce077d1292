"""Operators in NumPy, for folding constants and for the arithmetic on shapes that exporters write.

While a region is traced, an array that depends on its sizes has type `object` and holds `SymInt`s or `SymFloat`s.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import numpy_helper

from faltung.core.allocation import check_fits
from faltung.core.arrays import Array
from faltung.core.dtypes import BOOL, BY_NAME, DType, is_float
from faltung.core.errors import ShapeError
from faltung.core.symbolic import SymInt, maximum, minimum, where
from faltung.graph.shapes import axis as axis_of
from faltung.onnx import floats, shapes
from faltung.onnx.floats import SymFloat, pin
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.shapes import NodeCall, Span

MEASURING = ("Shape", "Size")
"""These read only the shape of their input."""
GROWING = {"ConstantOfShape": slice(0, 1), "Expand": slice(1, 2), "Range": slice(0, 3)}
"""For the operators whose result can have any size, the inputs that set it."""


def can_evaluate(node: OnnxNode, model: Model) -> bool:
    names = node.outputs if node.operator in MEASURING else filter(None, (*node.inputs, *node.outputs))
    return node.operator in _RULES and all(str(model.dtype(name)) in BY_NAME for name in names)


def evaluate(call: NodeCall, dtype: Any) -> list[Array]:
    """The node's results, which have the type `dtype`."""
    with np.errstate(all="ignore"):
        results = _RULES[call.node.operator](call, dtype)
        return [_settled(result, dtype) for result in (results if isinstance(results, list) else [results])]


def pinned(array: Array, dtype: Any) -> Array:
    """As plain numbers. The plan then serves only the sizes at hand."""
    return np.array([pin(each) for each in array.flat], dtype).reshape(array.shape) if array.dtype == object else array


def _settled(result: Any, dtype: DType) -> Array:
    array = np.asarray(result, object if isinstance(result, (SymInt, SymFloat)) else None)
    if array.dtype == object and any(isinstance(each, (SymInt, SymFloat)) for each in array.flat):
        return array
    return array.astype(dtype, copy=False)


def _each(function: Callable[..., Any], *arrays: Array) -> Any:
    return np.frompyfunc(function, len(arrays), 1)(*(np.asarray(array, object) for array in arrays))


def _elementwise(plain: Callable[..., Any], whole: Any = None, real: Any = None) -> Callable[[NodeCall, DType], Any]:
    """`plain` works on arrays. `whole` works on `SymInt`s and `real` on `SymFloat`s; without them, those are pinned."""

    def rule(call: NodeCall, dtype: DType) -> Any:
        arrays = call.values
        check_fits("the result", np.broadcast_shapes(*(array.shape for array in arrays)), dtype)
        if all(array.dtype != object for array in arrays):
            return plain(*arrays)
        if not any(isinstance(each, SymFloat) for array in arrays for each in array.flat):
            return _each(whole, *arrays) if whole else plain(*(pinned(array, np.int64) for array in arrays))
        kind = next(each.dtype for array in arrays for each in array.flat if isinstance(each, SymFloat))
        result = _each(partial(real, dtype=kind), *arrays) if real else None
        if all(each is not None for each in np.ravel(result)):
            return result
        return plain(*(pinned(each, kind) for each in arrays))

    return rule


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[NodeCall, DType], Any]:
    return _elementwise(function, function, partial(floats.combine, function))


def _truncating(a: Any, b: Any) -> Any:
    if b == 0:
        raise ShapeError("an integer is divided by zero")
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _divide(a: Array, b: Array) -> Array:
    if is_float(a.dtype):
        return a / b
    if not b.all():
        raise ShapeError("an integer is divided by zero")
    return (a - np.fmod(a, b)) // b


def _modulo(call: NodeCall, dtype: DType) -> Any:
    if call.node.attributes["fmod"]:
        return _elementwise(np.fmod)(call, dtype)
    return _elementwise(np.mod, operator.mod)(call, dtype)


def _rounding(plain: Callable[[Any], Any], method: Callable[[SymFloat], Any]) -> Callable[[NodeCall, DType], Any]:
    def real(x: Any, dtype: DType) -> Any:
        return floats.as_float(method(x), dtype) if isinstance(x, SymFloat) else plain(x)

    return _elementwise(plain, None, real)


def _folding(plain: Callable[[Any, Any], Any], whole: Callable[[Any, Any], Any]) -> Callable[[NodeCall, DType], Any]:
    return _elementwise(lambda *arrays: reduce(plain, arrays), lambda *sizes: reduce(whole, sizes))


def _cast(call: NodeCall, dtype: DType) -> Any:
    def convert(x: Any) -> Any:
        if isinstance(x, SymFloat) and x.dtype == dtype:
            return x
        if isinstance(x, SymFloat) and dtype.kind == "i":
            x = x.truncate()
        if type(x) is SymInt and dtype == BOOL:
            return x != 0
        if type(x) is SymInt and is_float(dtype) and (real := floats.as_float(x, dtype)) is not None:
            return real
        if type(x) is SymInt and dtype.kind == "i" and (dtype.itemsize == 8 or abs(x) <= np.iinfo(dtype).max):
            return x
        return np.array(pin(x)).astype(dtype).item()

    x = call.values[0]
    return _each(convert, x) if x.dtype == object else x


def _where(call: NodeCall, dtype: DType) -> Any:
    condition, a, b = call.values
    if condition.dtype == object and not is_float(dtype):
        return _each(where, condition, a, b)
    return np.where(pinned(condition, bool), a, b)


def _shape(call: NodeCall, dtype: DType) -> Array:
    attributes = call.node.attributes
    return np.array(call.values[0].shape[attributes.get("start", 0) : attributes.get("end")], object)


def _take(x: Array, spans: Sequence[Span]) -> Array:
    for axis, start, length, step in spans:
        x = x[(slice(None),) * axis + (slice(int(start), None, step),)][(slice(None),) * axis + (slice(int(length)),)]
    return x


def _gather(call: NodeCall, dtype: DType) -> Any:
    x, indices = call.values
    return np.take(x, pinned(indices, np.int64), axis_of(call.node.attributes["axis"], x.ndim))


def _product(call: NodeCall, dtype: DType) -> Any:
    x, attributes = call.values[0], call.node.attributes
    axes = call.numbers(1, "axes") or ([] if attributes.get("noop_with_empty_axes") else range(x.ndim))
    x = pinned(x, dtype) if is_float(dtype) else x
    return np.prod(x, tuple(shapes.axes_of(axes, x.ndim)), keepdims=bool(attributes["keepdims"]))


def fill_value(node: OnnxNode) -> Array:
    """That of a `ConstantOfShape`."""
    value = node.attributes.get("value")
    return np.zeros((), np.float32) if value is None else numpy_helper.to_array(value).reshape(())


def _expanded(x: Array, sizes: Array, dtype: DType) -> Array:
    shape = np.broadcast_shapes(x.shape, tuple(pinned(sizes, np.int64).ravel().tolist()))
    check_fits("the result", shape, dtype)
    return np.broadcast_to(x, shape)


def _range(call: NodeCall, dtype: DType) -> Array:
    start, limit, delta = (pinned(each, dtype).item() for each in call.values)
    count = max(math.ceil((limit - start) / delta), 0)
    check_fits("the result", (count,), dtype)
    return start + np.arange(count) * delta


_RULES: dict[str, Callable[[NodeCall, DType], Any]] = {
    "Shape": _shape,
    "Size": lambda call, _: math.prod(call.values[0].shape),
    "Add": _binary(operator.add),
    "Sub": _binary(operator.sub),
    "Mul": _binary(operator.mul),
    "Div": _elementwise(_divide, _truncating, partial(floats.combine, operator.truediv)),
    "Mod": _modulo,
    "Neg": _elementwise(operator.neg, operator.neg, partial(floats.combine, operator.mul, -1.0)),
    "Abs": _elementwise(abs, abs),
    "Sqrt": _elementwise(np.sqrt),
    "Reciprocal": _elementwise(np.reciprocal),
    "Floor": _rounding(np.floor, SymFloat.floor),
    "Ceil": _rounding(np.ceil, SymFloat.ceil),
    "Min": _folding(np.minimum, minimum),
    "Max": _folding(np.maximum, maximum),
    "Equal": _elementwise(operator.eq, operator.eq),
    "Less": _elementwise(operator.lt, operator.lt),
    "LessOrEqual": _elementwise(operator.le, operator.le),
    "Greater": _elementwise(operator.gt, operator.gt),
    "GreaterOrEqual": _elementwise(operator.ge, operator.ge),
    "And": _elementwise(np.logical_and, minimum),
    "Or": _elementwise(np.logical_or, maximum),
    "Not": _elementwise(np.logical_not, lambda x: 1 - x),
    "Where": _where,
    "Cast": _cast,
    "CastLike": _cast,
    "ReduceProd": _product,
    "Gather": _gather,
    "Concat": lambda call, _: np.concatenate(call.values, call.node.attributes["axis"]),
    "Slice": lambda call, _: _take(call.values[0], shapes.sliced(call, call.values[0].shape)),
    "Split": lambda call, _: [_take(call.values[0], [span]) for span in shapes.parts(call, call.values[0].shape)],
    "Transpose": lambda call, _: call.values[0].transpose(shapes.permutation(call.node, call.values[0].ndim)),
    "ConstantOfShape": lambda call, dtype: _expanded(fill_value(call.node), call.values[0], dtype),
    "Expand": lambda call, dtype: _expanded(call.values[0], call.values[1], dtype),
    "Range": _range,
    **dict.fromkeys(
        shapes.RESHAPING, lambda call, _: call.values[0].reshape(shapes.reshaped(call, call.values[0].shape))
    ),
}
