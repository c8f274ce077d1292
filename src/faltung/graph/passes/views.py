"""Getting views out of the way: joining them, and moving element-wise work to the other side."""

import itertools

from faltung.core.tensor import TensorDesc, matching_axes
from faltung.graph import shapes
from faltung.graph.ir import Node, Shape, Value
from faltung.graph.ops.concat import Concat
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.group_norm import GroupNorm
from faltung.graph.ops.kinds import EpilogueOp
from faltung.graph.ops.sources import is_constant
from faltung.graph.ops.views import Expand, Permute, Reshape, Slice
from faltung.graph.passes.rewriter import Rewriter, fills

# The operators that can absorb the element-wise work after them.
_HOSTS = (EpilogueOp, GroupNorm, Elementwise)
_Factors = list[list[tuple[int, int]]]
"""For each axis of a view, the factors of its source's axes that it runs over, each as a stride and a size."""


def join_reshapes(graph: Rewriter, node: Node[Reshape]) -> Value | None:
    (x,) = node.inputs
    if isinstance(x.op, Reshape):
        return graph.revised(node, x.inputs)
    return x if shapes.same(x.shape, node.op.shape) else None


def join_permutes(graph: Rewriter, node: Node[Permute]) -> Value | None:
    (x,) = node.inputs
    if not isinstance(x.op, Permute):
        return None
    return graph.permute(x.inputs[0], [x.op.order[axis] for axis in node.op.order])


def join_regroupings(graph: Rewriter, node: Node[Reshape]) -> Value | None:
    """Make one copy of reshapes and permutes that would take several, as in cutting an image into patches."""
    views = [node.output]
    while isinstance((x := views[0].inputs[0]).op, (Permute, Reshape)) and graph.is_private(x):
        views.insert(0, x)
    if not all(shapes.is_static(each.shape) for each in (x, *views)) or shapes.is_empty(x):
        return None
    if sum(map(_joins_axes, views)) < 2:
        return None
    whole = TensorDesc.dense(x.shape, x.dtype)
    axes: _Factors | None = [[(stride, size)] * (size > 1) for size, stride in zip(*whole[:2], strict=True)]
    for view in views:
        if axes is not None:
            axes = [axes[n] for n in view.op.order] if isinstance(view.op, Permute) else _regrouped(axes, view.shape)
    if axes is None:
        return None
    factors = [factor for axis in axes for factor in axis]
    in_source = sorted(factors, reverse=True)
    split = graph.reshape(x, [size for _, size in in_source])
    return graph.reshape(graph.permute(split, [in_source.index(factor) for factor in factors]), node.output.shape)


def _joins_axes(view: Value) -> bool:
    runs = matching_axes(view.inputs[0].shape, view.shape) if isinstance(view.op, Reshape) else []
    return any(len(before) > 1 for before, _ in runs)


def _regrouped(axes: _Factors, shape: Shape) -> _Factors | None:
    """Deal the factors out to the axes of another shape. None if one would have to be split unevenly."""
    pending, regrouped = [factor for axis in axes for factor in axis], _Factors()
    for wanted in shape:
        regrouped.append([])
        while wanted > 1:
            stride, size = pending.pop(0)
            taken = min(size, wanted)
            if max(size, wanted) % taken:
                return None
            regrouped[-1].append((stride * size // taken, taken))
            pending[:0] = [(stride, size // taken)] * (size > taken)
            wanted //= taken
    return regrouped


def join_slices(graph: Rewriter, node: Node[Concat]) -> Value | None:
    """Parts that were split off side by side are one part, which their producer can write in place."""
    axis = node.op.axis
    for index, (a, b) in enumerate(itertools.pairwise(node.inputs)):
        if not (isinstance(a.op, Slice) and isinstance(b.op, Slice) and a.inputs == b.inputs):
            continue
        if a.op.axis == b.op.axis == axis and a.op.step == b.op.step == 1 and a.op.start + a.op.count == b.op.start:
            both = graph.narrow(a.inputs[0], axis, a.op.start, a.op.count + b.op.count)
            return graph.concat([*node.inputs[:index], both, *node.inputs[index + 2 :]], axis)
    return None


def expand_later(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Compute on what an input repeats, since element-wise work broadcasts for itself."""
    inputs = tuple(each.inputs[0] if isinstance(each.op, Expand) else each for each in node.inputs)
    return None if inputs == node.inputs else graph.expand(graph.revised(node, inputs), node.output.shape)


def _host(graph: Rewriter, value: Value) -> tuple[Value, list[Value]] | None:
    """What could absorb element-wise work on `value`, and the views from `value` back to it, all private."""
    views: list[Value] = []
    while graph.is_private(value) and isinstance(value.op, (Permute, Reshape)):
        views.append(value)
        (value,) = value.inputs
    return (value, views) if graph.is_private(value) and isinstance(value.op, _HOSTS) else None


def hoist_over_views(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Apply a chain before the permutes and reshapes that part it from a host, such as a linear layer."""
    hosts = {each: found for each in node.inputs if (found := _host(graph, each)) and fills(each, node.output)}
    if not hosts or not all(views for _, views in hosts.values()) or shapes.is_empty(node.output):
        return None
    source, (host, views) = next(iter(hosts.items()))
    inputs = []
    for each in node.inputs:
        moved = host if each is source else _before(graph, each, views)
        if moved is None:
            return None
        inputs.append(moved)
    result = graph.revised(node, inputs)
    graph.names = ()
    for view in reversed(views):
        result = graph.revised(view.node, [result])
    return result


def _before(graph: Rewriter, operand: Value, views: list[Value]) -> Value | None:
    """The operand with the views undone, unless that could take a copy or it is broadcast along part of an axis."""
    for view in views:
        if isinstance(view.op, Permute):
            operand = graph.permute(operand, shapes.inverse(view.op.order))
            continue
        old = view.inputs[0].shape
        shape = [1] * len(old)
        for before, after in matching_axes(old, view.shape):
            if all(shapes.is_one(operand.shape[axis]) for axis in after):
                continue
            if any(operand.shape[axis] != view.shape[axis] for axis in after):
                return None
            if len(after) > 1 and not is_constant(operand):
                return None
            for axis in before:
                shape[axis] = old[axis]
        operand = graph.reshape(operand, shape)
    return operand


def hoist_over_concat(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Apply a function to each part of a concatenation, if each has a host for it."""
    whole = node.inputs[0]
    if len(node.inputs) != 1 or not isinstance(whole.op, Concat):
        return None
    if not (graph.is_private(whole) and all(_host(graph, part) for part in whole.inputs)):
        return None
    parts = {part: graph.revised(node, [part]) for part in whole.inputs}
    graph.names = ()
    return graph.revised(whole.node, [parts[part] for part in whole.inputs])
