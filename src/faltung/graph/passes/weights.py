"""Folding a convolution's neighbours into its weights, bias and geometry.

Weights are never written: a fold derives new ones, so a weight that two layers share stays right for both.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.core.coordinates import Coordinates, FloatCoordinates
from faltung.core.dtypes import FLOAT32
from faltung.core.geometry import Axis
from faltung.core.symbolic import identical
from faltung.graph import shapes
from faltung.graph.ir import Node, Value
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.group_norm import GroupNorm
from faltung.graph.ops.pad import PADDING_MODES, Pad
from faltung.graph.ops.resize import Resize
from faltung.graph.ops.sources import Constant, constant_array, is_constant
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# Within this and its reciprocal, a factor cannot push a weight that was sound out of float32's range.
_GREATEST_FACTOR = 2.0**40


class _Affine(NamedTuple):
    """`source` times `numbers` if it `scales`, else plus `numbers`. There is one number for each channel."""

    source: Value
    scales: bool
    numbers: np.ndarray


def _affine(value: Value) -> _Affine | None:
    if not isinstance(value.op, Elementwise) or value.ndim < 2 or not shapes.is_static(value.shape[1:2]):
        return None
    function = value.op.chain.steps[0].function
    if function not in ("add", "subtract", "multiply", "divide") or not (given := operands(value, function)):
        return None
    source, other = given
    if function in ("add", "multiply") and (isinstance(source, float) or is_constant(source)):
        source, other = other, source
    if is_constant(other) and math.prod(other.shape) == other.shape[1]:
        other = constant_array(other).ravel()
    if isinstance(other, Value) or not fills(source, value) or not source.dtype == value.dtype == FLOAT32:
        return None
    numbers = np.broadcast_to(np.asarray(other, np.float64), value.shape[1])
    with np.errstate(divide="ignore"):
        numbers = -numbers if function == "subtract" else 1 / numbers if function == "divide" else numbers
    scales, sizes = function in ("multiply", "divide"), np.abs(numbers[numbers != 0])
    is_tame = np.all(sizes <= _GREATEST_FACTOR) and not (scales and np.any(sizes < 1 / _GREATEST_FACTOR))
    return _Affine(source, scales, numbers) if is_tame else None


def can_scale(weight: Value) -> bool:
    """Whole weights stay as they are, since a factor would blur sums that are exact."""
    return isinstance(weight.op, Constant) and not weight.op.value.is_whole


def fold_affine_after(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Fold a scale or a shift of each channel into the convolution or the group norm before it."""
    if not any(isinstance(each.op, (Convolution, GroupNorm)) for each in node.inputs):
        return None
    if not (affine := _affine(node.output)):
        return None
    layer, scales, numbers = affine
    if not isinstance(layer.op, (Convolution, GroupNorm)) or not graph.is_private(layer):
        return None
    (x, weight, bias), is_norm = layer.inputs, isinstance(layer.op, GroupNorm)
    if not is_constant(bias) or (scales and not (is_constant(weight) if is_norm else can_scale(weight))):
        return None
    if scales:
        leading = not (isinstance(layer.op, Convolution) and layer.op.transposed)
        weight = graph.derived(weight.shape, _scaled, weight, graph.constant(numbers), layer.op.groups, leading)
    bias = graph.derived(bias.shape, np.multiply if scales else np.add, bias, graph.constant(numbers))
    return graph.revised(layer.node, (x, weight, bias))


def fold_scale_before(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Fold a scale of each channel into the convolution after it.

    A shift is left to the prologue. It often centres the data, and behind the sum it would cancel their digits.
    """
    x, weight, bias = node.inputs[:3]
    if node.op.sum_bits is not None or not graph.is_private(x):
        return None
    if not ((affine := _affine(x)) and affine.scales and can_scale(weight)):
        return None
    factors = graph.constant(affine.numbers)
    weight = graph.derived(weight.shape, _scaled, weight, factors, node.op.groups, node.op.transposed)
    return graph.revised(node, (affine.source, weight, bias), x.node.names)


def _scaled(weight: np.ndarray, factors: np.ndarray, groups: int, leading: bool) -> np.ndarray:
    """Scale a weight. The factors run along its leading axis, or else along its second, group after group."""
    if leading:
        return weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
    grouped = weight.reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    return (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def fold_padding(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Let a convolution do the padding before it."""
    layer, padded = node.op, node.inputs[0]
    if not isinstance(pad := padded.op, Pad) or layer.transposed or layer.sum_bits is not None:
        return None
    (x,), mode = padded.inputs, PADDING_MODES[pad.mode]
    if shapes.is_empty(x) or any(map(any, pad.amounts[:2])) or (mode == "zeros" and pad.value != 0):
        return None
    has_padding = not all(identical((axis.before, axis.after), (0, 0)) for axis in layer.axes)
    if has_padding and not mode == layer.padding_mode == "zeros":
        return None
    axes = []
    for axis, size, (before, after) in zip(layer.axes, x.shape[2:], pad.amounts[2:], strict=True):
        # A convolution reflects or wraps only once.
        if mode in ("reflect", "circular") and (before >= size or after >= size):
            return None
        axes.append(replace(axis, size=size, before=axis.before + before, after=axis.after + after))
    return graph.revised(node, (x, *node.inputs[1:]), padded.node.names, axes=tuple(axes), padding_mode=mode)


def fold_upsampling(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Add ahead the taps that lie on copies of one sample: 2x upsampling and 3x3 taps become a transposed 4x4.

    The zeros around the copies are copies of zeros around the samples, so the borders agree.
    """
    layer, (upsampled, weight, bias) = node.op, node.inputs[:3]
    if not (isinstance(resize := upsampled.op, Resize) and resize.kind == "nearest" and graph.is_private(upsampled)):
        return None
    if layer.transposed or layer.padding_mode != "zeros" or layer.sum_bits is not None or not is_constant(weight):
        return None
    axes = []
    for axis, resized, places in zip(layer.axes, resize.axes, resize.coordinates, strict=True):
        copies, reach = _copies(resized, places), axis.taps - 1
        if not copies or axis.stride > 1 or axis.dilation > 1 or axis.before > reach or axis.after > reach:
            return None
        axes.append(Axis(axis.count, resized.size, reach + copies, copies, 1, reach - axis.before, reach - axis.after))
    taps, strides = [axis.taps for axis in axes], tuple(axis.stride for axis in axes)
    if math.prod(taps) >= math.prod(strides) * math.prod(weight.shape[2:]):
        return None
    shape = (weight.shape[1] * layer.groups, weight.shape[0] // layer.groups, *taps)
    inputs = (*upsampled.inputs, graph.derived(shape, _spread, weight, strides, layer.groups), bias)
    return graph.revised(node, inputs, upsampled.node.names, axes=tuple(axes), transposed=True)


def _copies(axis: Axis, places: Coordinates | FloatCoordinates) -> int | None:
    """How often each sample is repeated, if that is all that the resizing does."""
    if isinstance(places, FloatCoordinates):
        return None
    for copies in (2, 1, 3, 4):
        if axis.count == copies * axis.size and places.divisor == copies * places.step:
            return copies if 0 <= places.offset < places.step else None
    return None


def _spread(weight: np.ndarray, copies: tuple[int, ...], groups: int) -> Any:
    """The transposed layer's weight: flipped, summed over each shift among the copies, and with channels exchanged."""
    taps = weight.shape[2:]
    flipped = np.flip(weight, tuple(range(2, weight.ndim)))
    total = np.zeros((*weight.shape[:2], *(a + b - 1 for a, b in zip(taps, copies, strict=True))), np.float32)
    for shift in np.ndindex(copies):
        total[:, :, *(slice(start, start + count) for start, count in zip(shift, taps, strict=True))] += flipped
    grouped = total.reshape(groups, -1, *total.shape[1:]).swapaxes(1, 2)
    return np.ascontiguousarray(grouped).reshape(-1, *grouped.shape[2:])
