"""Tensors whose values are computed when they are first needed, so that what follows can join the computation.

A `Deferred` has a shape, a type and a device but no memory. Operations that can be fused give a new one, whose
recipe does all the work so far in one call. If the program has dropped the earlier ones by the time a value is
needed, that recipe runs. If it still holds one, that one is computed, and PyTorch applies the later steps to it.
So nothing is computed twice, and no trace has to predict what the program does. A computed `Deferred` turns into a
plain tensor in place, wherever the program has put it.
"""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from faltung.core.errors import UnsupportedError
from faltung.torch import internals
from faltung.torch.snapshot import mark

Reads: TypeAlias = tuple[tuple[Tensor, Hashable], ...]
"""The tensors that a recipe reads, each with its `mark`. The fusing mode sees all writes but those of native code."""

_UNSEEN_WRITE = (
    "TorchScript, an extension or another thread wrote to an input of a frozen convolution before its result was "
    "used. Call accelerate(model, freeze=True, fuse=False)."
)


class _Local(threading.local):
    pending: "list[weakref.ref[Deferred]] | None" = None
    """The tensors deferred since the last flush, oldest first; None unless a frozen model is running."""


local = _Local()


def _nobody() -> None:
    return None


class Node:
    """One value: `recipe.run()`, which is also `step(value of parent)`."""

    __slots__ = ("dtype", "has_child", "owner", "parent", "reads", "recipe", "shape", "step", "value")

    def __init__(
        self,
        recipe: Any,
        shape: torch.Size,
        dtype: torch.dtype,
        reads: Reads,
        parent: "Node | None" = None,
        step: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.recipe, self.shape, self.dtype, self.parent, self.step = recipe, shape, dtype, parent, step
        self.reads = reads
        self.owner: Callable[[], Deferred | None] = _nobody
        self.value: Tensor | None = None
        self.has_child = False

    def evaluate(self) -> Tensor:
        if self.value is None:
            for tensor, before in self.reads:
                if mark(tensor) != before:
                    raise UnsupportedError(_UNSEEN_WRITE)
            ancestor = self.parent
            while ancestor is not None and ancestor.value is None and ancestor.owner() is None:
                ancestor = ancestor.parent
            if ancestor is None:
                self.value = self.recipe.run()
            else:
                assert self.parent is not None and self.step is not None
                with torch.no_grad():
                    self.value = self.step(self.parent.evaluate())
            self.recipe = self.parent = self.step = None
            self.reads = ()
        return self.value


class Deferred(Tensor):
    node: Node

    # These answer without a trip through the function mode.
    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self.node.shape

    def dim(self) -> int:
        return len(self.node.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached outside the fusing mode: on another thread, or if `settle` had to leave a stand-in."""
        args, kwargs = internals.map_instances(Deferred, settle, (args, kwargs or {}))
        with internals.no_function_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++, as by TorchScript. Its references rule out `settle`, and its operator may write."""
        with internals.no_function_modes():
            for reference in local.pending or ():
                if (deferred := reference()) is not None and type(deferred) is Deferred:
                    deferred.node.evaluate()
            args, kwargs = internals.map_instances(
                Deferred, lambda deferred: deferred.node.evaluate(), (args, kwargs or {})
            )
            return func(*args, **kwargs)


def defer(node: Node, strides: tuple[int, ...] | None, device: torch.device) -> Tensor:
    assert local.pending is not None
    deferred: Deferred = internals.tensor_without_memory(Deferred, node.shape, strides, dtype=node.dtype, device=device)
    deferred.node = node
    node.owner = reference = weakref.ref(deferred)
    local.pending.append(reference)
    return deferred


def extend(
    deferred: Any, recipe: Any, step: Callable[[Tensor], Tensor], in_place: bool = False, reads: Reads = ()
) -> Tensor:
    """The tensor `step(deferred)`, of the same shape, which `recipe` computes at one go. `step` does not write."""
    parent = deferred.node
    node = Node(recipe, parent.shape, parent.dtype, parent.reads + reads, parent, step)
    parent.has_child = True
    if not in_place:
        return defer(node, recipe.strides, recipe.device)
    node.owner, parent.owner = parent.owner, _nobody
    deferred.node = node
    return deferred


def open_recipe(tensor: object) -> Any:
    """The recipe of a tensor that is deferred and that nothing else builds on yet, or else None."""
    if type(tensor) is Deferred and not tensor.node.has_child:
        return tensor.node.recipe
    return None


def settle(tensor: Tensor) -> Tensor:
    """Return a plain tensor with the value of `tensor`: the same object, unless C++ code holds on to a `Deferred`."""
    if type(tensor) is not Deferred:
        return tensor
    node = tensor.node
    with internals.no_function_modes():
        is_shared = node.value is not None
        if torch.is_inference_mode_enabled() and not tensor.is_inference():
            # The program got this tensor outside the mode, and may write to it there.
            with torch.inference_mode(False), torch.no_grad():
                return settle(tensor)
        value = node.evaluate()
        if internals.count_references(tensor) > 1:
            return value
        if is_shared:
            value = value.detach()
        # As `torch.utils.swap_tensors` does, which takes ten times as long and refuses our weak reference.
        del tensor.node
        tensor.__class__ = Tensor  # type: ignore[assignment]
        internals.swap_contents(tensor, value)
    node.value = tensor
    return tensor


def flush() -> None:
    """Compute every deferred tensor that the program still holds, before something may change what it reads."""
    pending = local.pending
    if pending:
        for reference in pending:
            if (deferred := reference()) is not None:
                settle(deferred)
        pending.clear()
