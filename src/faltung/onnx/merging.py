"""Common subexpression elimination. Exporters repeat the same arithmetic on shapes for every use of a size."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from faltung.onnx.model import OnnxNode

RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
"""The beginnings of the operators whose results differ from node to node and from run to run."""


def merge_duplicates(
    nodes: Sequence["OnnxNode"], outputs: Iterable[str], small_constants: Mapping[str, np.ndarray]
) -> list["OnnxNode"]:
    """Return the ordered `nodes` without those that repeat or pass on a value. Their readers read that value."""
    pinned = {*outputs, *(name for node in nodes if not node.operator or node.branches for name in node.reads)}
    aliases: dict[str, str] = {}
    constants: dict[Hashable, str] = {}
    for name in (name for node in nodes for name in node.inputs if name in small_constants):
        value = small_constants[name]
        aliases[name] = constants.setdefault((value.dtype, value.shape, value.tobytes()), name)
    kept, known = [], dict[Hashable, "OnnxNode"]()
    for node in nodes:
        if not node.operator or node.branches:
            kept.append(node)
            continue
        if (inputs := tuple([aliases.get(name, name) for name in node.inputs])) != node.inputs:
            node.proto.input[:] = node.inputs = inputs
            node.reads = tuple(dict.fromkeys(filter(None, inputs)))
        attributes = [each.SerializeToString() for each in node.proto.attribute]
        first = known.setdefault((node.operator, inputs, *attributes, *map(bool, node.outputs)), node)
        is_copy = node.operator == "Identity"
        if (is_copy or first is not node) and pinned.isdisjoint(node.outputs) and not node.operator.startswith(RANDOM):
            aliases.update(zip(node.outputs, inputs if is_copy else first.outputs, strict=True))
        else:
            kept.append(node)
    return kept
