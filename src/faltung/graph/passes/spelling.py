"""Spelling out, in nodes that have kernels, those that are kept whole only for other rules to recognise."""

import numpy as np

from faltung.core.symbolic import Index, identical
from faltung.graph import shapes
from faltung.graph.nodes import GroupNorm, Node, Pad
from faltung.graph.passes.editor import Editor


def spell_group_norm(editor: Editor, node: GroupNorm) -> Node:
    """One pass finds each channel's moments. Applying them is a map like any other, which a convolution can absorb."""
    x, weight, bias = node.inputs
    apply, (batch, channels), ones = editor.apply, x.shape[:2], [1] * (x.ndim - 2)
    mean, variance = editor.moments(x, range(2, x.ndim))
    if channels != node.groups:
        grouped, shape = (batch, node.groups, channels // node.groups), mean.shape
        own, variance = editor.reshape(mean, grouped), editor.reshape(variance, grouped)
        mean = editor.reduce("mean", own, [2])
        variance = editor.reduce("mean", apply("add", variance, apply("power", apply("subtract", own, mean), 2)), [2])
        mean, variance = (editor.reshape(editor.expand(each, grouped), shape) for each in (mean, variance))
    weight, bias = (editor.reshape(each, (1, channels, *ones)) for each in (weight, bias))
    scale = apply("multiply", editor.inverse_root(variance, node.epsilon), weight)
    return apply("add", apply("multiply", apply("subtract", x, mean), scale), bias)


def spell_padding(editor: Editor, node: Pad) -> Node:
    """As a part of a concatenation, the input is written straight into its place."""
    (x,) = node.inputs
    for axis, (before, after) in enumerate(node.amounts):
        if not identical((before, after), (0, 0)):
            x = _padded(editor, node, x, axis, before, after)
    return x


def _padded(editor: Editor, node: Pad, x: Node, axis: int, before: Index, after: Index) -> Node:
    size = x.shape[axis]
    if node.mode == "constant" or node.mode == "edge" or size <= 1:
        value = np.array(node.value, x.dtype)
        ends = [value if node.mode == "constant" else editor.narrow(x, axis, at, min(size, 1)) for at in (0, size - 1)]
        head, tail = (
            editor.expand(end, shapes.with_size(x.shape, axis, count))
            for end, count in zip(ends, (before, after), strict=True)
        )
    elif before < size and after < size:
        starts, step = ((before, size - 2), -1) if node.mode == "reflect" else ((size - before, 0), 1)
        head, tail = (
            editor.narrow(x, axis, at, count, step) for at, count in zip(starts, (before, after), strict=True)
        )
    else:
        period = x if node.mode == "wrap" else editor.concat([x, editor.narrow(x, axis, size - 2, size - 2, -1)], axis)
        outer, length, inner = x.shape[:axis], period.shape[axis], x.shape[axis + 1 :]
        start, count = -before % length, before + size + after
        turns = (start + count) // length + 1
        repeated = editor.expand(editor.reshape(period, (*outer, 1, length, *inner)), (*outer, turns, length, *inner))
        return editor.narrow(editor.reshape(repeated, (*outer, turns * length, *inner)), axis, start, count)
    return editor.concat([head, x, tail], axis)
