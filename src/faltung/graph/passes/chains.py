"""Merging maps into chains, and running those inside their neighbours."""

from collections.abc import Sequence
from dataclasses import replace

from faltung.core.chain import Chain, Ref, Step
from faltung.core.functions import chain_cost
from faltung.graph import shapes
from faltung.graph.nodes import Convolution, Map, Node
from faltung.graph.passes.editor import Editor, fills, operands

# A longer chain saves little more, and runs out of registers for its values and addresses.
_MOST_STEPS, _MOST_INPUTS = 16, 6
# Up to this many instructions, a function costs less in each of several convolutions than in a pass of its own.
_CHEAP = 6


def joined(inputs: Sequence[Node], *maps: Map) -> Chain:
    """The steps of `maps`, one after another. Each reads `inputs` and earlier maps."""
    refs, steps = {node: Ref(number) for number, node in enumerate(inputs)}, list[Step]()
    for node in maps:
        values = [refs[each] for each in node.inputs]
        for step in node.chain.steps:
            arguments = tuple(values[each.number] if isinstance(each, Ref) else each for each in step.arguments)
            values.append(Ref(len(inputs) + len(steps)))
            steps.append(replace(step, arguments=arguments))
        refs[node] = values[-1]
    return Chain(len(inputs), tuple(steps))


def _others(node: Map, first: Node) -> tuple[Node, ...]:
    return tuple(each for each in dict.fromkeys(node.inputs) if each is not first)


def merge_maps(editor: Editor, node: Map) -> Node | None:
    """A map that is broadcast stays apart, since merging would repeat its work. Each reader dequantises for itself."""
    for inner in node.inputs:
        if (
            isinstance(inner, Map)
            and (editor.is_private(inner) or operands(inner, "dequantize"))
            and fills(inner, node)
        ):
            inputs = tuple(dict.fromkeys((*inner.inputs, *_others(node, inner))))
            if len(inputs) <= _MOST_INPUTS and len(inner.chain.steps) + len(node.chain.steps) <= _MOST_STEPS:
                return editor.revised(node, inputs=inputs, chain=joined(inputs, inner, node), names=inner.names)
    return None


def fuse_epilogue(editor: Editor, node: Map) -> Node | None:
    """No other operand can depend on the host, since the map is its only reader."""
    for host in node.inputs:
        if isinstance(host, Convolution) and not host.epilogue.steps and editor.is_private(host) and fills(host, node):
            others = _others(node, host)
            epilogue = joined((host, *others), node)
            return editor.revised(host, inputs=(*host.inputs, *others), epilogue=epilogue, dtype=node.dtype)
    return None


def fuse_prologue(editor: Editor, node: Convolution) -> Node | None:
    """Only if every reader of the map can do the same, so that it needs no pass of its own."""
    source, weight, bias, *later = node.inputs
    if not isinstance(source, Map) or node.prologue.steps:
        return None
    readers = editor.readers[source]
    if not all(isinstance(each, Convolution) and source not in each.inputs[1:] for each in readers):
        return None
    if len(readers) > 1 and chain_cost(source.chain) > _CHEAP:
        return None
    for x in source.inputs:
        others = _others(source, x)
        if all(shapes.is_one(size) for each in others for size in each.shape[2:]) and fills(x, source):
            inputs = (x, weight, bias, *others, *later)
            return editor.revised(node, inputs=inputs, prologue=joined((x, *others), source), names=source.names)
    return None
