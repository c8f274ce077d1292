"""Telling quickly whether the state in a snapshot is still the same."""

import gc
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain, repeat, starmap
from operator import attrgetter, call, is_
from typing import Any

from torch import Tensor

from faltung.torch import internals
from faltung.torch.capture.snapshot import ABSENT, Snapshot, is_plain, is_same
from faltung.torch.capture.stamps import Stamps
from faltung.torch.capture.trace import Untraceable

_PROPERTIES = type, Tensor.size, Tensor.stride, attrgetter("dtype"), attrgetter("device"), attrgetter("requires_grad")


def _is_tensor(thing: Any) -> bool:
    return issubclass(type(thing), Tensor)


class _Expectation:
    """A list of values as it has to stay. Of a tensor it keeps only the class, so another may take its place."""

    def __init__(self, values: list[Any]) -> None:
        self.places = [place for place, value in enumerate(values) if _is_tensor(value)]
        self._kinds = [type(values[place]) for place in self.places]
        self._values = [None if _is_tensor(value) else value for value in values]
        self._counts = list(map(is_, values, self._values))

    def holds(self, values: list[Any]) -> bool:
        if len(values) != len(self._values) or list(map(type, map(values.__getitem__, self.places))) != self._kinds:
            return False
        if list(map(is_, values, self._values)) == self._counts:
            return True
        triples = zip(values, self._values, self._counts, strict=True)
        return all(is_same(value, expected) for value, expected, counts in triples if counts and value is not expected)


class _Dictionaries:
    """Compares some of a snapshot's dictionaries: namespaces by the names that the code mentions, and others whole."""

    def __init__(self, snapshot: Snapshot, includes: Callable[[dict[Any, Any]], bool], instances: list[Any]) -> None:
        bindings = [binding for binding in snapshot.bindings.values() if includes(binding.mapping)]
        self._mappings, self._keys = [each.mapping for each in bindings], [each.key for each in bindings]
        self._names, self._instances = frozenset(snapshot.names), instances
        self._namespaces = [pair for pair in snapshot.namespaces if includes(pair[0])]
        self._growing = [namespace for namespace, _ in self._namespaces]
        self._lengths = list(map(len, self._growing))
        self._whole = [each for each, _ in snapshot.containers if isinstance(each, dict) and includes(each)]
        self._sizes = list(map(dict.__len__, self._whole))
        self._filled = [each for each in self._whole if dict.__len__(each)]
        self._expectation = _Expectation(self._values())
        self.all = [*self._mappings, *self._growing, *self._whole]
        pairs = [
            *zip(self._mappings, self._keys, strict=True),
            *((d, key) for d in self._filled for key in dict.keys(d)),
        ]
        self.tensor_places = [(mapping, key) for mapping, key in pairs if _is_tensor(dict.get(mapping, key))]

    def hold(self) -> bool:
        if list(map(dict.__len__, self._whole)) != self._sizes:
            return False
        if (lengths := list(map(len, self._growing))) != self._lengths:
            # A new name that the code does not mention is noted, and costs nothing more.
            if not all(self._names.isdisjoint(namespace.keys() - known) for namespace, known in self._namespaces):
                return False
            self._lengths = lengths
        return self._expectation.holds(self._values())

    def _values(self) -> list[Any]:
        return [
            *map(dict.get, self._mappings, self._keys, repeat(ABSENT)),
            *map(type, self._instances),
            *chain.from_iterable(map(dict.keys, self._filled)),
            *chain.from_iterable(map(dict.values, self._filled)),
        ]


def _is_busy(mapping: dict[Any, Any]) -> bool:
    """Whether a dictionary holds a program's own globals, which are written to too often for a stamp to hold."""
    if not dict.__contains__(mapping, "__builtins__"):
        return mapping is sys.modules
    package = str(mapping.get("__name__")).partition(".")[0]
    return package not in sys.stdlib_module_names and "-packages" not in str(mapping.get("__file__"))


class StateGuard:
    """Compares the state with a snapshot. It holds neither the root nor any tensor, and a like one may take a place."""

    def __init__(self, snapshot: Snapshot, root: Any, used: Sequence[Tensor]) -> None:
        """The state must be as in the snapshot. `used` are its tensors that the trace reads."""
        instances = [each for each in snapshot.instances if each is not root]
        self._busy = _Dictionaries(snapshot, _is_busy, [])
        self._settled = _Dictionaries(snapshot, lambda mapping: not _is_busy(mapping), instances)
        self._stamps = Stamps(self._settled.all, instances)
        self._stamp = self._stamps.read()
        containers = [container for container, _ in snapshot.containers]
        self._ordered = [each for each in containers if isinstance(each, OrderedDict) and dict.__len__(each) > 1]
        self._others = [each for each in containers if not isinstance(each, dict)]
        self._sized = [each for each in self._others if type(each) in (list, set)]
        self._frozen_tensors, self._queries = snapshot.frozen_tensors, [query for query, _ in snapshot.queries]
        self._expectation = _Expectation(others := self._other_values(root))

        places = self._busy.tensor_places + self._settled.tensor_places
        self._mappings, self._keys = [mapping for mapping, _ in places], [key for _, key in places]
        tensors, first = self._tensors(others), dict[int, int]()
        firsts = [first.setdefault(id(tensor), place) for place, tensor in enumerate(tensors)]
        self._ties = [(earlier, place) for place, earlier in enumerate(firsts) if earlier != place]
        """Places that hold one tensor. The trace cannot tell from which it was read."""
        self._attributes = [
            (place, name, value)
            for place in first.values()
            for name, value in vars(tensors[place]).items()
            if name in snapshot.names
        ]
        """The attributes that have been set on tensors, and that the code may read."""
        if not all(is_plain(value) for _, _, value in self._attributes):
            raise Untraceable("it may read an object that has been set on a tensor")
        if any(id(tensor) not in first for tensor in used):
            raise Untraceable("it uses a tensor from a place that cannot be checked")
        self._used = [first[id(tensor)] for tensor in used]
        self._properties = [list(map(getter, used)) for getter in _PROPERTIES]
        self._are_alike = internals.tensor_guard(used)

    def tensors(self, root: Any) -> list[Tensor] | None:
        """What now stands in the places of the used tensors, or None if anything else has changed."""
        if (stamp := self._stamps.read()) is None or stamp != self._stamp:
            if not self._settled.hold():
                return None
            self._stamp = stamp
        if not (self._busy.hold() and self._expectation.holds(others := self._other_values(root))):
            return None
        tensors = self._tensors(others)
        used = list(map(tensors.__getitem__, self._used))
        if any(tensors[first] is not tensors[other] for first, other in self._ties) or not self._have_their_forms(used):
            return None
        attributes = ((vars(tensors[place]).get(name, ABSENT), value) for place, name, value in self._attributes)
        return used if all(starmap(is_same, attributes)) else None

    def _other_values(self, root: Any) -> list[Any]:
        return [
            type(root),
            *chain.from_iterable(map(OrderedDict.keys, self._ordered)),
            *map(len, self._sized),
            *gc.get_referents(*self._others),
            *self._frozen_tensors,
            *map(call, self._queries),
        ]

    def _tensors(self, others: list[Any]) -> list[Any]:
        return [*map(dict.get, self._mappings, self._keys), *map(others.__getitem__, self._expectation.places)]

    def _have_their_forms(self, used: list[Tensor]) -> bool:
        if self._are_alike(*used):
            return True
        try:
            if [list(map(getter, used)) for getter in _PROPERTIES] != self._properties:
                return False
        except (TypeError, RuntimeError):  # Something that is not a dense tensor has taken the place of one.
            return False
        self._are_alike = internals.tensor_guard(used)
        return True
