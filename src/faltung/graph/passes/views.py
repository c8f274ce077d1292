"""Getting views out of the way: joining them, and moving element-wise work to the other side."""

from faltung.graph import shapes
from faltung.graph.nodes import Concat, Constant, Convolution, Expand, GroupNorm, Map, Node, Permute, Reshape, Slice
from faltung.graph.passes.editor import Editor, fills

_HOSTS = (Convolution, GroupNorm, Map)


def join_reshapes(editor: Editor, node: Reshape) -> Node | None:
    (x,) = node.inputs
    if isinstance(x, Reshape):
        return editor.revised(node, inputs=x.inputs)
    return x if shapes.same(x.shape, node.shape) else None


def join_permutes(editor: Editor, node: Permute) -> Node | None:
    (x,) = node.inputs
    return editor.permute(x.inputs[0], [x.order[axis] for axis in node.order]) if isinstance(x, Permute) else None


def join_slices(editor: Editor, node: Concat) -> Node | None:
    """Parts that were split off side by side are one part, which their producer can write in place."""

    def is_run(part: Node) -> bool:
        return isinstance(part, Slice) and part.axis == node.axis and part.step == 1

    for index, (a, b) in enumerate(zip(node.inputs, node.inputs[1:], strict=False)):
        if is_run(a) and is_run(b) and a.inputs == b.inputs:
            assert isinstance(a, Slice) and isinstance(b, Slice)
            if a.start + a.shape[node.axis] == b.start:
                both = editor.narrow(a.inputs[0], node.axis, a.start, a.shape[node.axis] + b.shape[node.axis])
                return editor.concat([*node.inputs[:index], both, *node.inputs[index + 2 :]], node.axis)
    return None


def skip_expand(editor: Editor, node: Map) -> Node | None:
    """A map broadcasts for itself."""
    inputs = tuple(each.inputs[0] if isinstance(each, Expand) else each for each in node.inputs)
    return None if inputs == node.inputs else editor.revised(node, inputs=inputs)


def _host(editor: Editor, node: Node) -> tuple[Node, list[Node]] | None:
    """What could absorb a map of `node`, and the views from `node` back to it. Nothing else reads any of them."""
    views: list[Node] = []
    while editor.is_private(node) and isinstance(node, (Permute, Reshape)):
        views.append(node)
        (node,) = node.inputs
    return (node, views) if editor.is_private(node) and isinstance(node, _HOSTS) else None


def hoist_over_views(editor: Editor, node: Map) -> Node | None:
    """Apply a map before the permutes and reshapes that part it from a host, such as a linear layer."""
    hosts = {each: found for each in node.inputs if (found := _host(editor, each)) and fills(each, node)}
    if not hosts or not all(views for _, views in hosts.values()) or shapes.is_empty(node):
        return None
    source, (host, views) = next(iter(hosts.items()))
    inputs = []
    for each in node.inputs:
        moved = host if each is source else _before(editor, each, views)
        if moved is None:
            return None
        inputs.append(moved)
    result: Node = editor.revised(node, inputs=tuple(inputs), shape=host.shape)
    editor.names = ()
    for view in reversed(views):
        result = editor.revised(view, inputs=(result,))
    return result


def _before(editor: Editor, operand: Node, views: list[Node]) -> Node | None:
    """The operand with the views undone, unless that could take a copy or it is broadcast along part of an axis."""
    for view in views:
        if isinstance(view, Permute):
            operand = editor.permute(operand, shapes.inverse(view.order))
            continue
        old = view.inputs[0].shape
        shape = [1] * len(old)
        for before, after in shapes.matching_axes(old, view.shape):
            if all(shapes.is_one(operand.shape[axis]) for axis in after):
                continue
            if any(operand.shape[axis] != view.shape[axis] for axis in after):
                return None
            if len(after) > 1 and not isinstance(operand, Constant):
                return None
            for axis in before:
                shape[axis] = old[axis]
        operand = editor.reshape(operand, shape)
    return operand


def hoist_over_concat(editor: Editor, node: Map) -> Node | None:
    """Apply a function to each part of a concatenation, if each has a host for it."""
    if len(node.inputs) != 1 or not isinstance(whole := node.inputs[0], Concat):
        return None
    if not (editor.is_private(whole) and fills(whole, node) and all(_host(editor, part) for part in whole.inputs)):
        return None
    parts = {part: editor.revised(node, inputs=(part,), shape=part.shape) for part in whole.inputs}
    editor.names = ()
    return editor.revised(whole, inputs=tuple(parts[part] for part in whole.inputs))
