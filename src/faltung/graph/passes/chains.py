"""Merging element-wise nodes into chains, and running those inside their neighbours."""

from collections.abc import Sequence
from dataclasses import replace

from faltung.core.chain import Chain, Ref, Step
from faltung.core.functions import chain_cost
from faltung.graph import shapes
from faltung.graph.ir import Node, Value
from faltung.graph.ops.conv import Convolution, ConvWeightGradient
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import EpilogueOp
from faltung.graph.passes.rewriter import Rewriter, fills, operands

# A longer chain saves little more, and runs out of registers for its values and addresses.
_MOST_STEPS, _MOST_INPUTS = 16, 6
# Up to this many instructions, a function costs less in each of several convolutions than in a pass of its own.
_CHEAP = 6
PROLOGUE_HOSTS = Convolution, ConvWeightGradient


def joined(inputs: Sequence[Value], *nodes: Node[Elementwise]) -> Chain:
    """One chain with the steps of `nodes`, one after another. Each reads only `inputs` and earlier nodes."""
    refs, steps = {value: Ref(number) for number, value in enumerate(inputs)}, list[Step]()
    for node in nodes:
        values = [refs[each] for each in node.inputs]
        for step in node.op.chain.steps:
            arguments = tuple(values[each.number] if isinstance(each, Ref) else each for each in step.arguments)
            values.append(Ref(len(inputs) + len(steps)))
            steps.append(replace(step, arguments=arguments))
        refs[node.output] = values[-1]
    return Chain(len(inputs), tuple(steps))


def _others(node: Node[Elementwise], first: Value) -> tuple[Value, ...]:
    return tuple(each for each in dict.fromkeys(node.inputs) if each is not first)


def merge_chains(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Compute an element-wise input inside the node. Each reader dequantises for itself.

    An input that is broadcast stays apart, since merging would repeat its work.
    """
    for inner in node.inputs:
        if not isinstance(inner.op, Elementwise):
            continue
        if (graph.is_private(inner) or operands(inner, "dequantize")) and fills(inner, node.output):
            inputs, producer = tuple(dict.fromkeys((*inner.inputs, *_others(node, inner)))), inner.node
            if len(inputs) <= _MOST_INPUTS and len(inner.op.chain.steps) + len(node.op.chain.steps) <= _MOST_STEPS:
                return graph.revised(node, inputs, producer.names, chain=joined(inputs, producer, node))
    return None


def fuse_epilogue(graph: Rewriter, node: Node[Elementwise]) -> Value | None:
    """Make a chain the epilogue of an input's kernel. No other operand depends on that, since it has one reader."""
    for host in node.inputs:
        is_free = isinstance(host.op, EpilogueOp) and not host.op.epilogue.steps
        if is_free and graph.is_private(host) and fills(host, node.output):
            others = _others(node, host)
            epilogue = joined((host, *others), node)
            return graph.revised(host.node, (*host.inputs, *others), epilogue=epilogue, dtype=node.op.dtype)
    return None


def fuse_prologue(graph: Rewriter, node: Node[Convolution | ConvWeightGradient]) -> Value | None:
    """Apply a chain while a convolution packs its input, if every reader of the chain can do the same."""
    source, first = node.inputs[0], 3 if isinstance(node.op, Convolution) else 2
    if not isinstance(source.op, Elementwise) or node.op.prologue.steps:
        return None
    readers = graph.readers[source]
    if not all(each and isinstance(each.op, PROLOGUE_HOSTS) and source not in each.inputs[1:] for each in readers):
        return None
    if len(readers) > 1 and chain_cost(source.op.chain) > _CHEAP:
        return None
    for x in source.inputs:
        others = _others(source.node, x)
        if all(shapes.is_one(size) for each in others for size in each.shape[2:]) and fills(x, source):
            prologue = joined((x, *others), source.node)
            inputs = x, *node.inputs[1:first], *others, *node.inputs[first:]
            return graph.revised(node, inputs, source.node.names, prologue=prologue)
    return None
