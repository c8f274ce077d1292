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
from faltung.core.windows import WindowPass
from faltung.graph import shapes
from faltung.graph.nodes import Constant, Convolution, GroupNorm, Map, Node, Pad, Window
from faltung.graph.passes.editor import Editor, fills, operands

# Within this, a factor cannot push a weight that was sound out of float32's range.
_GREATEST_FACTOR = 2.0**40
# A shift before a convolution often centres the data. Moved behind the sum, a large one would cancel its digits.
_GREATEST_EARLY_SHIFT = 4.0
_PADDING_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


class _Affine(NamedTuple):
    """`source` times `numbers` if it `scales`, else plus `numbers`. There is one for each channel."""

    source: Node
    scales: bool
    numbers: np.ndarray


def _affine(node: Node) -> _Affine | None:
    if not isinstance(node, Map) or node.ndim < 2 or not shapes.is_static(node.shape[1:2]):
        return None
    function = node.chain.steps[0].function
    if function not in ("add", "subtract", "multiply", "divide"):
        return None
    source, other = operands(node, function)
    if function in ("add", "multiply") and isinstance(source, (Constant, float)):
        source, other = other, source
    if isinstance(other, Constant) and math.prod(other.shape) == other.shape[1]:
        other = other.value.compute().ravel()
    if isinstance(other, Node) or not fills(source, node):
        return None
    numbers = np.broadcast_to(np.asarray(other, np.float64), node.shape[1])
    with np.errstate(divide="ignore"):
        numbers = -numbers if function == "subtract" else 1 / numbers if function == "divide" else numbers
    is_tame = np.all(np.abs(numbers) <= _GREATEST_FACTOR)
    return _Affine(source, function in ("multiply", "divide"), numbers) if is_tame else None


def fold_affine_after(editor: Editor, node: Map) -> Node | None:
    """A scale or a shift of each channel of a convolution or a group norm."""
    if not any(isinstance(each, (Convolution, GroupNorm)) for each in node.inputs) or not (affine := _affine(node)):
        return None
    layer, scales, numbers = affine
    if not isinstance(layer, (Convolution, GroupNorm)) or not editor.is_private(layer) or layer.dtype != FLOAT32:
        return None
    x, weight, bias = layer.inputs
    if not isinstance(bias, Constant) or (scales and not isinstance(weight, Constant)):
        return None
    if scales:
        leading = isinstance(layer, GroupNorm) or not layer.transposed
        weight = editor.derived(weight.shape, _scaled, weight, editor.constant(numbers), layer.groups, leading)
    bias = editor.derived(bias.shape, np.multiply if scales else np.add, bias, editor.constant(numbers))
    return editor.revised(layer, inputs=(x, weight, bias))


def fold_affine_before(editor: Editor, node: Convolution) -> Node | None:
    """A shift is folded only if every tap of every window lies on a shifted sample, which zero padding is not."""
    x, weight, bias = node.inputs
    if not (isinstance(weight, Constant) and editor.is_private(x) and (affine := _affine(x))):
        return None
    numbers = editor.constant(affine.numbers)
    if affine.scales:
        weight = editor.derived(weight.shape, _scaled, weight, numbers, node.groups, node.transposed)
    elif (
        node.transposed
        or not isinstance(bias, Constant)
        or np.any(np.abs(affine.numbers) > _GREATEST_EARLY_SHIFT)
        or (node.padding_mode == "zeros" and _has_padding(node))
    ):
        return None
    else:
        bias = editor.derived(bias.shape, _shifted, bias, weight, numbers, node.groups)
        if not np.isfinite(bias.value.compute()).all():  # type: ignore[attr-defined]
            return None
    return editor.revised(node, inputs=(affine.source, weight, bias), names=x.names)


def _scaled(weight: np.ndarray, factors: np.ndarray, groups: int, leading: bool) -> np.ndarray:
    """The factors run along the weight's leading axis, or else along its second, group after group."""
    if leading:
        return weight * factors.reshape(-1, *[1] * (weight.ndim - 1))
    grouped = weight.reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    return (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def _shifted(bias: np.ndarray, weight: np.ndarray, shifts: np.ndarray, groups: int) -> np.ndarray:
    terms = _scaled(weight, shifts, groups, leading=False)
    return bias + terms.reshape(len(bias), -1).sum(1, np.float64)


def _has_padding(node: Convolution) -> bool:
    """At some size. It leaves no guard."""
    return not all(identical((axis.before, axis.after), (0, 0)) for axis in node.axes)


def fold_padding(editor: Editor, node: Convolution) -> Node | None:
    pad = node.inputs[0]
    if not isinstance(pad, Pad) or node.transposed or shapes.is_empty(x := pad.inputs[0]):
        return None
    mode = _PADDING_MODES[pad.mode]
    if any(map(any, pad.amounts[:2])) or (mode == "zeros" and pad.value != 0):
        return None
    if _has_padding(node) and not mode == node.padding_mode == "zeros":
        return None
    axes = []
    for axis, size, (before, after) in zip(node.axes, x.shape[2:], pad.amounts[2:], strict=True):
        # A convolution reflects or wraps only once.
        if mode in ("reflect", "circular") and (before >= size or after >= size):
            return None
        axes.append(replace(axis, size=size, before=axis.before + before, after=axis.after + after))
    return editor.revised(node, inputs=(x, *node.inputs[1:]), axes=tuple(axes), padding_mode=mode, names=pad.names)


def fold_upsampling(editor: Editor, node: Convolution) -> Node | None:
    """Taps that lie on copies of one sample are added ahead: 2x upsampling and 3x3 taps become a transposed 4x4.

    The zeros around the copies are copies of zeros around the samples, so the borders agree.
    """
    resize, weight, bias = node.inputs
    if not (isinstance(resize, Window) and resize.kind is WindowPass.UPSAMPLE and editor.is_private(resize)):
        return None
    if node.transposed or node.padding_mode != "zeros" or not isinstance(weight, Constant):
        return None
    axes = []
    for axis, resized, places in zip(node.axes, resize.axes, resize.coordinates, strict=True):
        copies, reach = _copies(resized, places), axis.taps - 1
        if not copies or axis.stride > 1 or axis.dilation > 1 or axis.before > reach or axis.after > reach:
            return None
        axes.append(Axis(axis.count, resized.size, reach + copies, copies, 1, reach - axis.before, reach - axis.after))
    taps, strides = [axis.taps for axis in axes], tuple(axis.stride for axis in axes)
    if math.prod(taps) >= math.prod(strides) * math.prod(weight.shape[2:]):
        return None
    shape = (weight.shape[1] * node.groups, weight.shape[0] // node.groups, *taps)
    inputs = (*resize.inputs, editor.derived(shape, _spread, weight, strides, node.groups), bias)
    return editor.revised(node, inputs=inputs, axes=tuple(axes), transposed=True, names=resize.names)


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
