"""Saving multiplications in 1x1 convolutions, which commute with resizing and compose with the layer before them.

Neither rule touches whole weights, whose sums are exact as the model writes them.
"""

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from faltung.core.symbolic import identical
from faltung.core.tensor import with_size
from faltung.graph import shapes
from faltung.graph.ir import Node, Value
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.resize import Resize
from faltung.graph.ops.sources import is_constant
from faltung.graph.ops.views import Reshape
from faltung.graph.passes.rewriter import Rewriter
from faltung.graph.passes.weights import can_scale

# Writing an element and reading it back takes about as long as this many multiply-adds.
_TRAFFIC = 32


def _is_dense(layer: Value) -> bool:
    """Whether a value is a float convolution with one group, whose weights may be combined."""
    op = layer.op
    if not isinstance(op, Convolution) or op.transposed or op.groups > 1 or op.sum_bits is not None:
        return False
    return can_scale(layer.inputs[1]) and is_constant(layer.inputs[2])


def _is_pointwise(node: Node[Any]) -> bool:
    windows = ((axis.taps, axis.stride, axis.before, axis.after) for axis in node.op.axes)
    return all(identical(window, (1, 1, 0, 0)) for window in windows)


def _is_worth_shrinking(graph: Rewriter, part: Value, outputs: int) -> bool:
    """Whether a part is upsampled, and convolving it first saves more than resizing the layer's outputs costs."""
    if not (isinstance(part.op, Resize) and graph.is_private(part)):
        return False
    channels = int(part.shape[1])
    if channels * (outputs // 2 + _TRAFFIC) <= 2 * _TRAFFIC * outputs:
        return False
    return bool(math.prod(part.shape[2:]) >= 2 * math.prod(part.inputs[0].shape[2:]))


def convolve_before_upsampling(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Apply a 1x1 convolution to what is upsampled for it, even if that is one part of a concatenation."""
    x, weight, bias = node.inputs[:3]
    is_joined = isinstance(x.op, Concat) and x.op.axis == 1 and graph.is_private(x)
    parts, outputs = x.inputs if is_joined else (x,), weight.shape[0]
    if not (_is_pointwise(node) and all(shapes.is_static(part.shape[1:2]) for part in parts)):
        return None
    small = [number for number, part in enumerate(parts) if _is_worth_shrinking(graph, part, outputs)]
    if not (small and _is_dense(node.output)):
        return None
    spans = list(itertools.pairwise(itertools.accumulate((part.shape[1] for part in parts), initial=0)))
    terms: list[Value] = []

    def convolved(source: Value, numbers: Sequence[int]) -> Value:
        shape, taken = (outputs, source.shape[1], *weight.shape[2:]), tuple(spans[number] for number in numbers)
        with graph.rounding(node.op.operands):
            return graph.conv(source, graph.derived(shape, _channels, weight, taken), None if terms else bias)

    if others := [number for number in range(len(parts)) if number not in small]:
        terms.append(convolved(graph.concat([parts[number] for number in others], 1), others))
    for number in small:
        terms.append(graph.revised(parts[number].node, [convolved(parts[number].inputs[0], [number])]))
    return reduce(partial(graph.apply, "add"), terms)


def _channels(weight: np.ndarray, spans: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([weight[:, start:stop] for start, stop in spans], 1)


def compose_with_layer_before(graph: Rewriter, node: Node[Convolution]) -> Value | None:
    """Fold a 1x1 convolution into the convolution whose output it reads, if that takes fewer multiplications."""
    x, weight, bias = node.inputs[:3]
    keeps_channels = isinstance(x.op, Reshape) and identical(x.shape[:2], x.inputs[0].shape[:2])
    layer = x.inputs[0] if keeps_channels and graph.is_private(x) else x
    if not (isinstance(layer.op, Convolution) and graph.is_private(layer) and _is_pointwise(node)):
        return None
    if layer.op.operands is not node.op.operands:
        return None
    source, first_weight, first_bias = layer.inputs[:3]
    (outputs, between), terms = weight.shape[:2], math.prod(first_weight.shape[1:])
    if terms * outputs >= (terms + outputs) * between or not (_is_dense(layer) and _is_dense(node.output)):
        return None
    composed = graph.derived((outputs, *first_weight.shape[1:]), _applied, weight, first_weight)
    shifted = graph.derived((outputs,), _applied, weight, first_bias, bias)
    if _is_pointwise(layer.node):
        # With the reshape in front, what follows can still become the epilogue.
        source = graph.reshape(source, with_size(x.shape, 1, terms))
        composed = graph.reshape(composed, with_size(weight.shape, 1, terms))
        return graph.revised(node, (source, composed, shifted), layer.node.names)
    return graph.reshape(graph.revised(layer.node, (source, composed, shifted)), node.output.shape)


def _applied(weight: np.ndarray, operand: np.ndarray, bias: np.ndarray | float = 0.0) -> np.ndarray:
    """Apply a 1x1 convolution along the first axis of another layer's weight or bias, in float64."""
    return np.tensordot(weight.reshape(weight.shape[:2]).astype(np.float64), operand, 1) + bias
