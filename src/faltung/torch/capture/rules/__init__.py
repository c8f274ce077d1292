"""PyTorch's functions and methods that a graph takes, each as a rule that describes a call to it.

A rule takes the graph and then the call's arguments, with values for tensors. Arguments that it does not know raise a
`TypeError`, and values that it does not take an `UnsupportedError`. Either leaves the call to PyTorch. A rule is found
by the function's name, so one serves a function, its method, its operator and its form in place.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from faltung.core.errors import UnsupportedError
from faltung.torch.capture.rules import (
    creation,
    elementwise,
    indexing,
    layers,
    moves,
    norms,
    products,
    recurrence,
    reductions,
    sizes,
)
from faltung.torch.capture.trace import TracedCall

ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div", "rdiv"})
LAYERS = frozenset(layers.KERNELS)
"""The convolutions, pools and resizings."""
KERNELS = frozenset({*LAYERS, *products.RULES, *recurrence.RULES, "embedding", "batch_norm_with_statistics"})
"""A graph is worth its compilation if it has one of these."""
MOVES = frozenset({*moves.RULES, *layers.RULES, *indexing.RULES})
"""Where PyTorch copies for one of these, a graph may read the original."""

_RULES: dict[str, Callable[..., Any]] = {
    **elementwise.RULES,
    **indexing.RULES,
    **layers.KERNELS,
    **layers.RULES,
    **moves.RULES,
    **norms.RULES,
    **products.RULES,
    **recurrence.RULES,
    **reductions.RULES,
}
# In `torch` these names have functions with other arguments than in `torch.nn.functional`, which is written in Python.
_ONLY_IN_PYTHON = frozenset({"batch_norm", "instance_norm", "embedding"})

# Their rules give PyTorch's value, but another gradient: at a zero, for one row, or where PyTorch passes on none.
_OTHER_GRADIENT = frozenset(
    {"detach", "data", "embedding", "norm", "linalg_vector_norm", "normalize", "std", "std_mean"}
)


def has_same_gradient(call: TracedCall) -> bool:
    """Whether differentiating the call's rule gives PyTorch's gradient everywhere, even at a bound."""
    if call.name == "hardtanh":
        return (call.kwargs.get("min_val"), call.kwargs.get("max_val")) == (0, 6) or call.args[1:] == (0, 6)
    if call.name.startswith(("clamp", "clip")):
        return not any(each.is_tensor for each in call.reads[1:])
    return call.name not in _OTHER_GRADIENT


def has_rule(name: str) -> bool:
    return name in _RULES or name in creation.RULES


def rule_for(call: TracedCall, is_on_numbers: bool, is_stream: bool) -> Callable[..., Any]:
    """`is_on_numbers` says that none of the call's operands is a value of the graph.

    A stream has no end, so its arithmetic on sizes stays exact beyond the 2**24 at which float32 would round.
    """
    name, result = call.name, call.makes[0] if call.makes else None
    dtype = result.example.dtype if result and result.is_tensor else None
    if is_on_numbers and name in sizes.RULES and not (result and dtype and result.example.shape):
        return partial(sizes.RULES[name], torch.float64 if is_stream and dtype is torch.float32 else dtype)
    if dtype and name in creation.RULES:
        return partial(creation.RULES[name], dtype)
    if call.function is Tensor.where:
        return lambda graph, input, condition, other: _RULES["where"](graph, condition, input, other)
    if name not in _RULES or (name in _ONLY_IN_PYTHON and not inspect.isfunction(call.function)):
        raise UnsupportedError(f"{name} has no rule")
    return partial(_without_inplace, _RULES[name]) if "inplace" in call.kwargs else _RULES[name]


def _without_inplace(rule: Callable[..., Any], *args: Any, inplace: bool, **kwargs: Any) -> Any:
    return rule(*args, **kwargs)
