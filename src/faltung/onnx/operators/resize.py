"""Nearest and linear resizing, along any axes."""

import math
from typing import Any

import numpy as np

from faltung.core.coordinates import COORDINATE_MODES, ROUNDING_MODES, Coordinates, scaled_size
from faltung.core.dtypes import BYTES
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index
from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import Converter
from faltung.onnx.ratios import pin
from faltung.onnx.shapes import NodeCall, axes_of
from faltung.ops.arguments import MAX_RANK


def _modes(node: OnnxNode) -> tuple[str, str, str]:
    """Of interpolation, coordinates and rounding. Before opset 11 the last two are fixed."""
    get = node.attributes.get
    return get("mode", ""), get("coordinate_transformation_mode", "asymmetric"), get("nearest_mode", "floor")


def _takes(node: OnnxNode, model: Model) -> bool:
    kind, coordinates, rounding = _modes(node)
    plain = not node.attributes.get("antialias") and node.attributes.get("keep_aspect_ratio_policy") in (
        None,
        "stretch",
    )
    kinds = ("nearest",) if model.dtype(node.inputs[0]) in BYTES else ("nearest", "linear")
    return plain and kind in kinds and coordinates in COORDINATE_MODES and rounding in ROUNDING_MODES


def _scaled(size: Index, scale: float) -> Index:
    """ONNX Runtime rounds the product to float32 first, so that 10 times 0.7 is 7."""
    if not 0 < scale < math.inf:
        raise ShapeError(f"a scale is {scale} but must be positive")
    count, (top, bottom) = scaled_size(size, scale), scale.as_integer_ratio()
    if bottom > 1 and count > 0 and ((count + 1) * bottom - size * top) * 2**23 > size * top:
        return count
    return count if bottom == 1 else int(np.float32(int(size)) * np.float32(scale))


def _targets(call: NodeCall) -> dict[int, tuple[Index, float | None]]:
    """The new size of each axis that the node names, and its scale if that is given."""
    shape, early = call.values[0].shape, call.node.version < 11
    scales, sizes = call.numbers(1 if early else 2, "scales") or [], call.numbers(3) or []
    axes = axes_of(call.node.attributes.get("axes") or range(len(shape)), len(shape))
    if sorted((len(scales), len(sizes))) != [0, len(axes)] or any(size < 0 for size in sizes):
        raise ShapeError(
            f"one of scales {scales} and sizes {sizes} must have a positive number for each of axes {axes}"
        )
    if sizes:
        return {axis: (size, None) for axis, size in zip(axes, sizes, strict=True)}
    scales = [float(pin(scale)) for scale in scales]
    if early and min(scales) < 1 and _modes(call.node)[0] == "nearest":
        raise UnsupportedError("this opset does not say how to round")
    return {axis: (_scaled(shape[axis], scale), scale) for axis, scale in zip(axes, scales, strict=True) if scale != 1}


def _resize(graph: Graph, call: NodeCall) -> Any:
    x, targets, (kind, mode, rounding) = call.values[0], _targets(call), _modes(call.node)
    # Two axes that keep their size stand for the batch and the channels.
    kept: list[int] = []
    for axis in range(x.ndim):
        if len(kept) < 2 and (axis not in targets or (targets[axis][1] is None and targets[axis][0] == x.shape[axis])):
            kept.append(axis)
    others = [axis for axis in range(x.ndim) if axis not in kept]
    if not others:
        return x
    counts, places = [], []
    for axis in others:
        count, scale = targets.get(axis, (x.shape[axis], 1.0))
        place = Coordinates.of(x.shape[axis], count, mode, scale)
        counts.append(count)
        places.append(place.rounded(rounding) if kind == "nearest" else place)
    if len(others) > MAX_RANK or not all(x.shape) or not all(counts):
        raise UnsupportedError("x or the result is empty, or has too many axes")
    x, ones = graph.permute(x, order := kept + others), (1,) * (2 - len(kept))
    y = graph.resize(kind, graph.reshape(x, ones + x.shape), counts, places)
    return graph.permute(graph.reshape(y, y.shape[len(ones) :]), np.argsort(order).tolist())


CONVERTERS = dict.fromkeys(("Resize", "Upsample"), Converter(_resize, (1, 2, 3), _takes, integers=True))
