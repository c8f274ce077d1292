"""Telling whether a tree of modules is still as it was traced.

Dynamo has about twenty guards for each module, and on cold caches they take a third as long as a small network does.
A watch stands in for those that it understands, with a few loops in C. It holds no module and no tensor.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from faltung.torch import internals
from faltung.torch.operands import PLAIN_TYPES

_PROPERTIES = Tensor.size, Tensor.stride, attrgetter("dtype"), attrgetter("is_cpu")


def _is_plain(value: Any) -> bool:
    """Whether comparing with it tells all that a trace can have read of it."""
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


class Watch:
    def __init__(self, root: nn.Module) -> None:
        self._root: nn.Module | None = root
        self._settings: dict[tuple[int, str], Any] = {}
        """What the trace has read, by a module's number in the tree and an attribute's name."""
        self._state: Any = None

    def kept_guards(self, guards: Sequence[Any], **_: Any) -> list[bool]:
        """Dynamo's `guard_filter_fn`."""
        assert self._root is not None
        numbers = {id(module): number for number, module in enumerate(internals.tree(self._root).modules)}
        return [not self._covers(internals.guarded(guard, self._root), numbers) for guard in guards]

    def _covers(self, guarded: internals.Guarded | None, numbers: dict[int, int]) -> bool:
        if guarded is None or id(guarded.module) not in numbers:
            return False
        module, attribute = guarded
        if attribute is None:
            return True
        value = vars(module).get(attribute, module)
        is_empty = isinstance(value, dict) and not value
        if is_empty or _is_plain(value):
            self._settings[numbers[id(module)], attribute] = {} if is_empty else value
        return is_empty or _is_plain(value)

    def start(self) -> None:
        """Once the trace is made, and before it runs."""
        assert self._root is not None
        tree, self._root = internals.tree(self._root), None
        self._numbers, self._names = [number for number, _ in self._settings], [name for _, name in self._settings]
        self._kinds = list(dict.fromkeys(map(type, tree.modules)))
        self._state = self._outline(tree), list(self._settings.values())

    def holds(self, tree: internals.Tree) -> bool:
        if self._state is None or self._outline(tree) != self._state[0]:
            return False
        try:
            return list(map(dict.get, map(tree.attributes.__getitem__, self._numbers), self._names)) == self._state[1]
        except (RuntimeError, ValueError):  # An array has taken the place of a number.
            return False

    def _outline(self, tree: internals.Tree) -> list[list[Any]]:
        values = list(chain.from_iterable(map(dict.values, tree.tensors)))
        tensors = [value for value in values if type(value) in PLAIN_TYPES]
        parts: list[Iterable[Any]] = [
            map(type, tree.modules),
            map(attrgetter("forward"), self._kinds),
            map(type, map(dict.get, tree.attributes, repeat("forward"))),
            map(len, tree.attributes),
            chain.from_iterable(tree.attributes),
            map(len, tree.children),
            chain.from_iterable(tree.children),
            map(type, chain.from_iterable(map(dict.values, tree.children))),
            map(len, tree.tensors),
            chain.from_iterable(tree.tensors),
            map(type, values),
            *(map(getter, tensors) for getter in _PROPERTIES),
        ]
        return list(map(list, parts))
