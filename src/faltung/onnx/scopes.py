"""Brings a model's nested scopes into one namespace: inlines its functions, and opens the branches of `If`.

The `onnx` package's inliner drops the defaults of attributes, and importing `onnx-ir` takes almost twice as long as
importing `onnx`, which a small model would feel at every start.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx

from faltung.onnx.errors import ModelError
from faltung.onnx.files import subgraphs, take_weights

_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
# Functions that call each other twice over describe a number of nodes that is exponential in the file's size.
_DEEPEST_CALL, _MOST_NODES = 100, 1 << 20


def nested_graphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return subgraphs(node) if node.op_type in _CONTROL_FLOW or node.domain else []


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield these nodes, and those of the graphs that are nested in them."""
    for node in nodes:
        yield node
        for graph in nested_graphs(node):
            yield from walk(graph.node)


def free_names(graph: onnx.GraphProto) -> list[str]:
    """Return the names that a nested graph reads from the scopes around it."""
    used = [name for node in graph.node for name in node.input] + [each.name for each in graph.output]
    used += [name for node in graph.node for inner in nested_graphs(node) for name in free_names(inner)]
    own = set(_defined(graph))
    return [name for name in used if name not in own]


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """Return the "then" and the "else" graph of a well-formed `If`, and nothing for any other node."""
    if node.op_type != "If" or node.domain not in ("", "ai.onnx") or len(node.input) != 1 or not node.input[0]:
        return []
    graphs = {each.name: each.g for each in node.attribute if len(each.g.output) == len(node.output)}
    both = [graphs[name] for name in ("then_branch", "else_branch") if name in graphs and not graphs[name].input]
    return both if len(both) == 2 and all(each.name for graph in both for each in graph.output) else []


def unique(name: str, taken: set[str]) -> str:
    """Return `name`, or a longer one if it is taken, and take it."""
    while name in taken:
        name += f"_{len(taken)}"
    taken.add(name)
    return name


def open_branches(graph: onnx.GraphProto, outer: Iterable[str]) -> dict[str, np.ndarray]:
    """Give the values of every branch names that nothing else has, and take the constants out of it."""
    pending = [branch for node in graph.node if node.op_type == "If" for branch in branches(node)]
    taken = {*outer, *_defined(graph)} if pending else set()
    constants: dict[str, np.ndarray] = {}
    while pending:
        branch = pending.pop()
        names = {name: unique(name, taken) for name in _defined(branch) if name}
        if any(old != new for old, new in names.items()):
            _rename_graph(branch, lambda name: names.get(name, name))  # noqa: B023
        constants |= take_weights(branch, None, {})
        pending += [inner for node in branch.node for inner in branches(node)]
    return constants


def inline_functions(model: onnx.ModelProto) -> None:
    """Replace each call of one of the model's functions by its body, and import the domains that the body needs."""
    imported = {each.domain for each in model.opset_import}
    for each in (each for function in model.functions for each in function.opset_import):
        if each.domain not in imported:
            imported.add(each.domain)
            model.opset_import.append(each)
    _Inliner(model).inline(model.graph, 0)
    del model.functions[:]


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self._taken = {name for node in walk(model.graph.node) for name in (*node.input, *node.output)}
        self._nodes = 0

    def inline(self, graph: onnx.GraphProto, depth: int) -> None:
        nodes = list(self._expanded(graph.node, depth))
        del graph.node[:]
        graph.node.extend(nodes)

    def _expanded(self, nodes: Iterable[onnx.NodeProto], depth: int) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            self._nodes += 1
            if depth > _DEEPEST_CALL or self._nodes > _MOST_NODES:
                raise ModelError(f"the model's functions call themselves, or expand to over {_MOST_NODES} nodes")
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                yield from self._expanded(self._body(node, function), depth + 1)
                continue
            for graph in nested_graphs(node):
                self.inline(graph, depth)
            yield node

    def _body(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> Iterable[onnx.NodeProto]:
        """Return a function's nodes, with the values and attributes of one call."""
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"node {call.name!r} has more inputs or outputs than function {function.name!r}")
        scope = call.name or function.name
        names = dict.fromkeys(("", *function.input), "") | dict(zip(function.input, call.input, strict=False))
        results = [(formal, name) for formal, name in zip(function.output, call.output, strict=False) if name]
        names = dict(results) | names

        def renamed(name: str) -> str:
            if name not in names:
                names[name] = unique(f"{scope}/{name}", self._taken)
            return names[name]

        body = onnx.GraphProto(node=function.node)
        _rename_graph(body, renamed)
        given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
        for node in list(walk(body.node)):
            node.name = node.name and f"{scope}/{node.name}"
            _bind_attributes(node, given)
        copies = [(names[formal], name) for formal, name in results if names[formal] != name]
        return [*body.node, *(onnx.NodeProto(op_type="Identity", input=[a], output=[b]) for a, b in copies)]


def _bind_attributes(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """Resolve references to a function's attributes. One that has neither a value nor a default is left out."""
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]


def _defined(graph: onnx.GraphProto) -> list[str]:
    given = (*graph.input, *graph.initializer, *(each.values for each in graph.sparse_initializer))
    return [each.name for each in given] + [name for node in graph.node for name in node.output]


def _rename_graph(graph: onnx.GraphProto, renamed: Callable[[str], str]) -> None:
    sparse = (each.values for each in graph.sparse_initializer)
    for each in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        each.name = renamed(each.name)
    for node in graph.node:
        node.input[:] = map(renamed, list(node.input))
        node.output[:] = map(renamed, list(node.output))
        for inner in nested_graphs(node):
            _rename_graph(inner, renamed)
