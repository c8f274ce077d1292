"""Turning writes in place into new values, where nothing else can see the tensor that is written."""

import operator
from collections import defaultdict
from typing import Any

from torch import Tensor, fx

from faltung.torch import internals
from faltung.torch.capture.operators import DROPOUTS, name_of, rule_for

_ASSIGNMENTS = operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow
# After one of these, the example of an earlier node has the later shape or flags.
_RESHAPING = {
    f"{name}_" for name in ["squeeze", "unsqueeze", "t", "transpose", "swapaxes", "swapdims", "resize", "resize_as"]
} | {*("set_", "as_strided_", "detach_", "requires_grad_")}


def writes(node: fx.Node) -> bool:
    """Of a node that has a rule: whether it overwrites its first argument."""
    if node.target in _ASSIGNMENTS:
        return isinstance(internals.example(node), Tensor)
    position = {"hardtanh": 3, "leaky_relu": 2, "elu": 2, "celu": 2}.get(name_of(node), 1)
    flags = node.kwargs.get("inplace"), *node.args[position : position + 1]
    is_activation = getattr(node.target, "__module__", "") == "torch.nn.functional" and node.target not in DROPOUTS
    return name_of(node).endswith("_") or (is_activation and any(flag is True for flag in flags))


def changes_shapes(graph: fx.Graph) -> bool:
    return any(name_of(node) in _RESHAPING or "out" in node.kwargs for node in graph.nodes)


def _tensors(node: fx.Node) -> list[Tensor]:
    value = internals.example(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    return [each for each in values if isinstance(each, Tensor) and internals.is_fake(each)]


class Aliases:
    """Which nodes give the same tensor, and which the same memory."""

    def __init__(self, graph: fx.Graph) -> None:
        self._stand_ins: dict[int, Any] = {}
        for node in graph.nodes:
            # The example of an idle dropout is a copy, but the real result is the argument.
            if rule_for(node) and node.all_input_nodes and (node.target in DROPOUTS or writes(node)):
                for result, source in zip(_tensors(node), _tensors(node.all_input_nodes[0]), strict=False):
                    self._stand_ins[id(result)] = self._real(source)
                    self._stand_ins[id(result.untyped_storage())] = self._real(source.untyped_storage())

    def _real(self, thing: Any) -> Any:
        return self._stand_ins.get(id(thing), thing)

    def tensor(self, node: fx.Node) -> int:
        return id(self._real(internals.example(node)))

    def memory(self, node: fx.Node) -> set[int]:
        dense = (each for each in _tensors(node) if not (each.is_sparse or each.is_mkldnn))
        return {id(self._real(each.untyped_storage())) for each in dense}

    def is_view(self, node: fx.Node) -> bool:
        return any(self.memory(node) & self.memory(source) for source in node.all_input_nodes)


def functionalise(graph: fx.Graph, aliases: Aliases) -> set[fx.Node]:
    """Return the writes that may as well make a new tensor. Whatever reads the old one later now reads theirs."""
    place = {node: number for number, node in enumerate(graph.nodes)}
    sharing: defaultdict[int, list[fx.Node]] = defaultdict(list)
    free = set()
    for node in graph.nodes:
        earlier = [each for memory in aliases.memory(node) for each in sharing[memory]]
        if earlier and rule_for(node) and writes(node) and rule_for(earlier[0]):
            same = {each for each in earlier if aliases.tensor(each) == aliases.tensor(node)}
            later = {(each, user) for each in earlier for user in each.users if place[user] > place[node]}
            if all(each in same for each, _ in later):
                free.add(node)
                for each, user in later:
                    user.replace_input_with(each, node)
        for memory in aliases.memory(node):
            sharing[memory].append(node)
    return free
