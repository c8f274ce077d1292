"""Reverse-mode differentiation of a graph. Each operator gives its own vector-Jacobian product, `Op.gradients`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from faltung.core.dtypes import FLOAT32, is_float
from faltung.core.errors import UnsupportedError
from faltung.core.symbolic import Index, hint, identical
from faltung.graph import shapes
from faltung.graph.build import Graph
from faltung.graph.ir import Node, Value, in_order
from faltung.graph.ops.pad import Pad


class Backward(NamedTuple):
    """The nodes that compute gradients. They read the values of the forward pass directly."""

    gradients: list[Value | None]
    """None for a source on which no result with a gradient depends."""
    groups: list[list[Node[Any]]]
    """The new nodes, in a list for each forward node that gave rise to some."""


def dependents(nodes: Iterable[Node[Any]], sources: Collection[Value]) -> set[Value]:
    """The sources, and the float values of `nodes` that depend on one through floats."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(each for each in node.outputs if is_float(each.dtype))
    return found


def differentiate(graph: Graph, seeds: Iterable[tuple[Value, Value]], sources: Sequence[Value]) -> Backward:
    """Find the gradients of `sources`, given pairs of a result and its gradient.

    Raises `UnsupportedError` if an operator between them has no gradient.
    """
    terms: defaultdict[Value, list[Value]] = defaultdict(list)
    for result, gradient in seeds:
        terms[result].append(gradient)
    nodes = list(in_order(terms, {each.node for each in sources}))
    active, known, groups = dependents(nodes, sources), {*nodes, *(each.node for each in sources)}, []
    for node in reversed(nodes):
        if not any(each in active and each in terms for each in node.outputs):
            continue
        values = (each for each in (*node.inputs, *node.outputs) if each in active)
        if any(each.dtype != FLOAT32 or shapes.is_empty(each) for each in values):
            raise UnsupportedError(f"{node} has gradients only for float32 tensors that are not empty")
        graph.names = tuple(f"{name} backward" for name in node.names)
        given = [_total(graph, terms.pop(each, ())) for each in node.outputs]
        wanted = [each in active for each in node.inputs]
        pairs = zip(node.inputs, node.op.gradients(graph, node, given, wanted), strict=True)
        found = [(value, gradient) for value, gradient in pairs if gradient and value in active]
        groups.append(list(in_order([gradient for _, gradient in found], known)))
        known.update(groups[-1])
        for value, gradient in found:
            terms[value].append(gradient)
    return Backward([_total(graph, terms.get(each, ())) for each in sources], groups)


def _total(graph: Graph, terms: Sequence[Value]) -> Value | None:
    if len(terms) < 2:
        return terms[0] if terms else None
    return _joined(graph, terms) or reduce(partial(graph.apply, "add"), terms)


def _joined(graph: Graph, terms: Sequence[Value]) -> Value | None:
    """The gradients of slices that tile a tensor are padded with zeros, and their sum is a concatenation."""
    starts: dict[Value, Mapping[int, Index]] = {}
    for term in terms:
        if not (isinstance(term.op, Pad) and term.op.mode == "constant" and term.op.value == 0):
            return None
        starts[term] = {axis: ends[0] for axis, ends in enumerate(term.op.amounts) if not identical(ends, (0, 0))}
    axes = {axis for each in starts.values() for axis in each}
    if len(axes) != 1:
        return None
    (axis,), end = axes, 0
    ordered = sorted(terms, key=lambda term: hint(starts[term][axis]))
    for term in ordered:
        if starts[term][axis] != end:
            return None
        end += term.inputs[0].shape[axis]
    return graph.concat([term.inputs[0] for term in ordered], axis) if end == terms[0].shape[axis] else None
