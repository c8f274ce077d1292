"""The arguments of a call, as the inputs of a trace and as the key under which traces are looked up."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from faltung.torch.capture.trace import Untraceable
from faltung.torch.operands import PLAIN_TYPES, cpu_autocast_type

_CONSTANTS = frozenset({type(None), bool, str, torch.dtype, torch.device})


class Arguments:
    """A call's arguments: dense tensors, numbers and constants, in tuples, lists and dicts. No others can be traced."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.inputs: list[Any] = []
        """Each tensor once, and each int and float."""
        self._sizes: list[Any] = []
        self._positions: dict[int, int] = {}
        self.form: Hashable = cpu_autocast_type(), self._form(args), self._form(kwargs) if kwargs else None
        """All that any trace depends on: autocast, the nesting, the constants, and each tensor's type and order."""
        self.sizes = tuple(self._sizes)
        """What only a pinned trace depends on: shapes, strides and numbers."""

    def _form(self, thing: Any) -> Any:
        kind = type(thing)
        if kind in PLAIN_TYPES:
            return self._tensor_form(thing)
        if kind is tuple or kind is list or kind is torch.Size:
            return kind, *map(self._form, thing)
        if kind is dict:
            return kind, *thing, *map(self._form, thing.values())
        if kind is int or kind is float:
            self.inputs.append(thing)
            self._sizes.append(repr(thing))
            return kind
        if kind in _CONSTANTS:
            return kind, thing
        raise Untraceable(f"an argument is a {kind.__name__}")

    def _tensor_form(self, tensor: Tensor) -> Hashable:
        if (position := self._positions.setdefault(id(tensor), len(self.inputs))) < len(self.inputs):
            return position
        if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            raise Untraceable("an argument is not a dense tensor on the CPU")
        self.inputs.append(tensor)
        shape, strides = tensor.shape, tensor.stride()
        self._sizes.append((shape, strides))
        # An axis of one element may stand anywhere in memory, so only the first may turn into a longer one.
        longer = [axis for axis in range(len(shape)) if axis == 0 or shape[axis] != 1]
        order = sorted(longer, key=lambda axis: -strides[axis] if shape[axis] != 1 else -(1 << 62))
        return type(tensor), tensor.dtype, len(shape), 0 in shape, tensor.requires_grad, *order, *vars(tensor)

    @property
    def units(self) -> tuple[bool, ...]:
        """For each tensor, whether its first axis has one element."""
        return tuple(each.shape[:1] == (1,) for each in self.inputs if isinstance(each, Tensor))

    def is_unchanged(self) -> bool:
        try:
            now = Arguments(self.args, self.kwargs)
        except Untraceable:
            return False
        return now.form == self.form and list(map(id, now.inputs)) == list(map(id, self.inputs))

    def with_numbers(self, numbers: Iterator[Any]) -> tuple[Any, Any]:
        """The arguments and the keywords, with the next of `numbers` in the place of each int and float."""
        return _replaced(self.args, numbers.__next__), _replaced(self.kwargs, numbers.__next__)


def _replaced(thing: Any, number: Callable[[], Any]) -> Any:
    kind = type(thing)
    if kind is tuple or kind is list or kind is torch.Size:
        return kind([_replaced(part, number) for part in thing])
    if kind is dict:
        return {key: _replaced(part, number) for key, part in thing.items()}
    return number() if kind is int or kind is float else thing
