"""Telling, in a few loops of C, whether the state in a snapshot is still the same."""

import gc
from collections import OrderedDict
from collections.abc import Sequence
from itertools import chain, repeat, starmap
from operator import attrgetter, call, is_
from typing import Any

from torch import Tensor

from faltung.torch.capture.snapshot import ABSENT, Snapshot, is_plain, is_same
from faltung.torch.capture.trace import Untraceable

_PROPERTIES = Tensor.size, Tensor.stride, attrgetter("dtype"), attrgetter("device")


class StateGuard:
    """It holds neither the root nor any tensor. Another tensor of the same shape, strides and type may take a place."""

    def __init__(self, snapshot: Snapshot, root: Any, used: Sequence[Tensor]) -> None:
        """The state must be as in the snapshot. `used` are its tensors that the trace reads."""
        self._names = frozenset(snapshot.names)
        self._mappings = [binding.mapping for binding in snapshot.bindings.values()]
        self._keys = [binding.key for binding in snapshot.bindings.values()]
        self._namespaces = [namespace for namespace, _ in snapshot.namespaces]
        self._known_names = [names for _, names in snapshot.namespaces]
        self._lengths = list(map(len, self._namespaces))
        self._instances = [each for each in snapshot.instances if each is not root]
        self._frozen_tensors = snapshot.frozen_tensors
        self._queries = [query for query, _ in snapshot.queries]

        containers = [container for container, _ in snapshot.containers]
        dictionaries = [each for each in containers if isinstance(each, dict)]
        self._empty = [each for each in dictionaries if type(each) in (dict, OrderedDict) and not each]
        self._dictionaries = [each for each in dictionaries if each or type(each) not in (dict, OrderedDict)]
        self._ordered = [each for each in self._dictionaries if isinstance(each, OrderedDict)]
        self._others = [each for each in containers if not isinstance(each, dict)]
        self._sized = self._dictionaries + [each for each in self._others if type(each) in (list, set)]
        self._sizes = list(map(len, self._sized))

        values = self._values(root)
        self._places = [place for place, value in enumerate(values) if issubclass(type(value), Tensor)]
        self._expected = [None if issubclass(type(value), Tensor) else value for value in values]
        self._pattern = list(map(is_, values, self._expected))
        first: dict[int, int] = {}
        firsts = [first.setdefault(id(values[place]), place) for place in self._places]
        self._ties = [pair for pair in zip(firsts, self._places, strict=True) if pair[0] != pair[1]]
        """Places that hold one tensor. The trace cannot tell from which it was read."""
        self._attributes = [
            (place, name, value)
            for place in first.values()
            for name, value in vars(values[place]).items()
            if name in self._names
        ]
        """Those that have been set on tensors, and that the code may read."""
        if not all(is_plain(value) for _, _, value in self._attributes):
            raise Untraceable("it may read an object that has been set on a tensor")
        if any(id(tensor) not in first for tensor in used):
            raise Untraceable("it uses a tensor from a place that cannot be checked")
        self._used = [first[id(tensor)] for tensor in used]
        self._properties = self._properties_of(values, list(used))

    def tensors(self, root: Any) -> list[Tensor] | None:
        """What now stands in the places of the used tensors, or None if anything else has changed."""
        if any(self._empty) or list(map(len, self._sized)) != self._sizes:
            return None
        if list(map(len, self._namespaces)) != self._lengths and self._gained_a_name():
            return None
        values = self._values(root)
        is_identical = len(values) == len(self._expected) and list(map(is_, values, self._expected)) == self._pattern
        if not (is_identical or self._are_equal(values)):
            return None
        if any(values[first] is not values[other] for first, other in self._ties):
            return None
        used = list(map(values.__getitem__, self._used))
        try:
            if self._properties_of(values, used) != self._properties:
                return None
        except (TypeError, RuntimeError):  # Something that is not a dense tensor has taken the place of one.
            return None
        attributes = ((vars(values[place]).get(name, ABSENT), value) for place, name, value in self._attributes)
        return used if all(starmap(is_same, attributes)) else None

    def _values(self, root: Any) -> list[Any]:
        return [
            type(root),
            *map(dict.get, self._mappings, self._keys, repeat(ABSENT)),
            *map(type, self._instances),
            *chain.from_iterable(map(dict.keys, self._dictionaries)),
            *chain.from_iterable(map(dict.values, self._dictionaries)),
            *chain.from_iterable(map(OrderedDict.keys, self._ordered)),
            *gc.get_referents(*self._others),
            *self._frozen_tensors,
            *map(call, self._queries),
        ]

    def _properties_of(self, values: list[Any], used: list[Tensor]) -> list[list[Any]]:
        kinds = list(map(type, map(values.__getitem__, self._places)))
        return [kinds, *(list(map(getter, used)) for getter in _PROPERTIES)]

    def _gained_a_name(self) -> bool:
        """Whether a namespace has a new name that the code mentions. Any other is noted, and costs nothing more."""
        lengths = list(map(len, self._namespaces))
        for namespace, known, now, before in zip(
            self._namespaces, self._known_names, lengths, self._lengths, strict=True
        ):
            if now != before and not self._names.isdisjoint(namespace.keys() - known):
                return True
        self._lengths = lengths
        return False

    def _are_equal(self, values: list[Any]) -> bool:
        if len(values) != len(self._expected):
            return False
        triples = zip(values, self._expected, self._pattern, strict=True)
        return all(is_same(value, expected) for value, expected, counts in triples if counts and value is not expected)
