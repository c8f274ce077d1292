"""PyTorch's functions and methods that are ours, each as a rule that describes a call to a `Graph`.

A rule takes the graph and then the call's arguments, with nodes for tensors. Arguments that it does not know raise a
`TypeError`, and values that it does not take an `UnsupportedError`. Either leaves the call to PyTorch.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import fx
from torch.nn import functional

from faltung.torch import internals
from faltung.torch.capture import elementwise, layers, moves

Rule: TypeAlias = Callable[..., Any]

ARITHMETIC = {name for name in elementwise.RULES if name.lstrip("i") in ("add", "sub", "mul", "truediv", "div")}
LAYERS = layers.KERNELS.keys()
DROPOUTS = tuple(getattr(functional, name) for name in moves.DROPOUTS)

_METHODS: dict[str, Rule] = elementwise.RULES | moves.RULES | layers.REDUCTIONS
_METHODS |= {f"{name}_": rule for name, rule in elementwise.RULES.items()}
# Where `torch` and `torch.nn.functional` both have a layer, their arguments differ.
_FUNCTIONS: dict[Any, Rule] = {
    getattr(owner, name): rule
    for owners, rules in (
        ((torch, functional, operator), _METHODS),
        ((functional,), layers.KERNELS | layers.OTHERS | moves.DROPOUTS),
    )
    for name, rule in rules.items()
    for owner in owners
    if callable(getattr(owner, name, None)) and (owner, name) != (operator, "concat")
} | {internals.native_pad: layers.OTHERS["pad"], internals.native_weight_norm: layers.weight_norm}


def name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target)) if node.op.startswith("call") else ""


def rule_for(node: fx.Node) -> Rule | None:
    if node.op == "call_method":
        return _METHODS.get(name_of(node))
    return _FUNCTIONS.get(node.target) if node.op == "call_function" else None
