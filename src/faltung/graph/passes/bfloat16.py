"""Keeping an activation in bfloat16, where all its readers would round it anyway and can then read it in place."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from faltung.core.backend import graph_backend
from faltung.core.dtypes import BFLOAT16, FLOAT32
from faltung.core.precision import Operands
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.ops.conv import Convolution
from faltung.graph.ops.elementwise import Elementwise
from faltung.graph.ops.kinds import EpilogueOp, ViewOp

# With fewer channels on either side, a layer may well be faster in float32.
_FEWEST_CHANNELS = 16


def _rounds(reader: Node[Any], value: Value) -> bool:
    """Whether the reader is a matrix product in bfloat16. Where windows overlap, Winograd in float32 may win."""
    op = reader.op
    if not (isinstance(op, Convolution) and op.operands is Operands.BFLOAT16 and op.sum_bits is None):
        return False
    if op.prologue.steps or op.groups > 1 or value in reader.inputs[1:]:
        return False
    channels = int(value.shape[1]), int(reader.output.shape[1])
    return channels[0] % 2 == 0 and min(channels) >= _FEWEST_CHANNELS and all(a.taps <= a.stride for a in op.axes)


def narrow_activations(results: Sequence[Value]) -> Sequence[Value]:
    """Return the results of a graph in which such activations are written as bfloat16."""
    nodes = list(in_order(results))
    may_round = any(isinstance(node.op, Convolution) and node.op.operands is Operands.BFLOAT16 for node in nodes)
    if not (may_round and graph_backend().gains_by_bfloat16()):
        return results
    is_rounded: defaultdict[Value, bool] = defaultdict(lambda: True, dict.fromkeys(results, False))
    for node in reversed(nodes):
        passes_on = isinstance(node.op, ViewOp) and is_rounded[node.output]
        for value in node.inputs:
            is_rounded[value] &= passes_on or _rounds(node, value)
    new: dict[Value, Value] = {}
    for node in nodes:
        op = node.op
        if isinstance(op, (EpilogueOp, Elementwise)) and op.dtype == FLOAT32 and is_rounded[node.output]:
            op = op if isinstance(op, Convolution) and op.sum_bits is not None else replace(op, dtype=BFLOAT16)
        new.update(zip(node.outputs, Node(op, [new[each] for each in node.inputs], node.names).outputs, strict=True))
    return [new[each] for each in results]
