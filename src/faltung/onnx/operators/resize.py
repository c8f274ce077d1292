"""Nearest and linear resizing along any axes, with the sizes and the samples that ONNX Runtime picks."""

import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from faltung.core.coordinates import COORDINATE_MODES, ROUNDING_MODES, Coordinates, FloatCoordinates
from faltung.core.dtypes import FLOAT32, is_float
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index, SymInt, hint, surely
from faltung.graph import Graph
from faltung.onnx import floats
from faltung.onnx.floats import SymFloat
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import PLAIN_TYPES, Converter, NodeCall
from faltung.onnx.operators.shapes import axes_of
from faltung.ops.arguments import MAX_RANK

# Under a scale whose denominator is at most this, float32 picks the exact samples of a million elements or more.
_SHORT_DENOMINATOR = 8
_LARGEST_TERM = 2**48


class _Modes(NamedTuple):
    interpolation: Any
    coordinates: str
    rounding: str
    """Before opset 11 it is "", which rounds up when shrinking and down otherwise."""


class _Target(NamedTuple):
    """The new size of an axis. Its scale is `top / bottom`."""

    length: Index
    top: Index
    bottom: Index


def _modes(node: OnnxNode) -> _Modes:
    get = node.attributes.get
    return _Modes(get("mode", ""), get("coordinate_transformation_mode", "asymmetric"), get("nearest_mode", ""))


def _supports(node: OnnxNode, model: Model) -> bool:
    modes, dtype = _modes(node), model.dtype(node.inputs[0])
    if node.attributes.get("antialias") or node.attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    kinds = ("nearest", "linear") if dtype is not None and is_float(dtype) else ("nearest",)
    return (
        modes.interpolation in kinds
        and modes.coordinates in COORDINATE_MODES
        and modes.rounding in (*ROUNDING_MODES, "")
    )


def _by_scale(size: Index, scale: Any) -> _Target:
    """ONNX Runtime rounds the product to float32 first, so that 10 times 0.7 is 7."""
    if not (scale.top > 0 if type(scale) is SymFloat else 0 < scale < math.inf):
        raise ShapeError(f"a scale is {floats.pin(scale)} but must be positive")
    top, bottom = floats.terms(scale)
    if top > _LARGEST_TERM or bottom > _LARGEST_TERM:
        raise UnsupportedError(f"a scale of {floats.pin(scale)} is extreme")
    if type(bottom) is int and bottom == 1:
        return _Target(size * top, top, bottom)
    length = floats.as_float(size, FLOAT32)
    product = None if length is None else floats.combine(operator.mul, length, scale, FLOAT32)
    if product is None:
        product = np.float32(int(size)) * np.float32(floats.pin(scale))
    return _Target(product.floor() if type(product) is SymFloat else int(product), top, bottom)


def _by_size(size: Index, count: Index) -> _Target:
    """A whole factor counts only if it is so at every size, since a guard on it would split the plans."""
    factor = hint(count) // max(hint(size), 1)
    is_whole = factor > 0 and (surely(count == size * factor) or count == size)
    return _Target(count, factor, 1) if is_whole else _Target(count, count, size)


def _resize(graph: Graph, call: NodeCall) -> Any:
    x = call.values[0]
    scales, sizes = call.numbers(1 if call.node.version < 11 else 2, "scales"), call.numbers(3)
    axes = axes_of(call.node.attributes.get("axes") or range(x.ndim), x.ndim)
    if sorted((len(scales), len(sizes))) != [0, len(axes)] or any(size < 0 for size in sizes):
        raise ShapeError(
            f"one of scales {scales} and sizes {sizes} must have a positive number for each of axes {axes}"
        )
    targets = [_Target(size, 1, 1) for size in x.shape]
    for axis, given in zip(axes, sizes or scales, strict=True):
        targets[axis] = (_by_size if sizes else _by_scale)(x.shape[axis], given)
    return _resized(graph, x, targets, _modes(call.node))


def _resized(graph: Graph, x: Any, targets: Sequence[_Target], modes: _Modes) -> Any:
    # Whatever the scales are, ONNX Runtime copies an input whose shape stays.
    if all(target.length == size for target, size in zip(targets, x.shape, strict=True)):
        return x
    # Two axes that stay as they are stand for the batch and the channels.
    kept = [axis for axis, target in enumerate(targets) if target.top == target.bottom][:2]
    others = [axis for axis in range(x.ndim) if axis not in kept]
    counts = [targets[axis].length for axis in others]
    if len(others) > MAX_RANK or not all(x.shape[axis] for axis in (*kept[1:], *others)) or not all(counts):
        raise UnsupportedError("x or the result is empty, or has too many axes")
    places = [_coordinates(x.shape[axis], targets[axis], modes) for axis in others]
    x, ones = graph.permute(x, order := kept + others), (1,) * (2 - len(kept))
    y = graph.resize(modes.interpolation, graph.reshape(x, ones + x.shape), counts, places)
    return graph.permute(graph.reshape(y, y.shape[len(ones) :]), np.argsort(order).tolist())


def _coordinates(size: Index, target: _Target, modes: _Modes) -> Coordinates | FloatCoordinates:
    """Exact coordinates are preferred where they come to the same, since they repeat, fold and stream."""
    count, top, bottom = target
    if top == bottom:
        return Coordinates(1, 0, 1)
    rounded = FloatCoordinates.of(size, count, modes.coordinates, top, bottom)
    places = rounded.exact() if _is_exact(rounded, modes.interpolation) else rounded
    if modes.interpolation != "nearest":
        return places
    return places.rounded(modes.rounding or ("ceil" if top < bottom else "floor"))


def _is_exact(places: FloatCoordinates, interpolation: str) -> bool:
    """Whether float32 gives the very places, or for nearest resizing the very samples, of exact arithmetic."""
    if SymInt in map(type, places):
        return False
    scale = Fraction(places.top, places.bottom)
    if not places.multiplier:
        return True
    if scale.denominator.bit_count() > 1:
        return False
    if (scale / places.multiplier).numerator.bit_count() == 1:
        return True
    return interpolation == "nearest" and scale.denominator * places.multiplier <= _SHORT_DENOMINATOR


CONVERTERS = dict.fromkeys(("Resize", "Upsample"), Converter(_resize, (1, 2, 3), _supports, PLAIN_TYPES))
