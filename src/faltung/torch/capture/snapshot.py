"""A snapshot of all the state that some running Python can read or write.

Code reaches an attribute or a global only by its name. So the snapshot follows, from its roots, every name that the
code which has run so far mentions, and every item of the containers that it meets. It grows before each function
starts, and so holds the state as it was before that function could change it.
"""

import contextvars
import dis
import functools
import gc
import importlib.util
import io
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from faltung.torch.capture.conversions import original_code
from faltung.torch.capture.purity import is_pure, module_of
from faltung.torch.capture.trace import Untraceable

ABSENT = object()
"""The value of a name that a namespace lacks."""

_ATOMS = frozenset(
    {type(None), bool, int, float, complex, bytes, range, CodeType, torch.dtype, torch.device, torch.Size}
)
_CONTAINERS = list, set, deque, CellType, functools.partial, type(functools.cache(int))
_FROZEN_CONTAINERS = tuple, frozenset, MethodType, MappingProxyType, property, classmethod, staticmethod
# Other extension types may hold state that no snapshot sees, as NumPy's random generators do.
_TRANSPARENT_PACKAGES = frozenset(
    {"builtins", "torch", "numpy", "re", "types", "typing", "operator", "collections", "functools", "weakref"}
    | {
        "pybind11_builtins",
        "_abc",
        "_collections",
        "_contextvars",
        "_io",
        "_operator",
        "_thread",
        "_struct",
        "datetime",
    }
)
_LIBRARIES = frozenset({"torch", "numpy", *sys.stdlib_module_names})
_MODULE_BOOKKEEPING = frozenset(vars(nn.Module()))
_IMMUTABLE_TYPE = 1 << 8
_MOST_OBJECTS, _MOST_ARRAY_BYTES = 500_000, 1 << 20


class Binding(NamedTuple):
    """What a namespace or a dictionary held under one key."""

    mapping: dict[Any, Any]
    key: Any
    value: Any


def is_plain(thing: Any) -> bool:
    """Whether an object can never change, and refers to nothing that can."""
    return all(map(is_plain, thing)) if type(thing) is tuple else type(thing) is str or type(thing) in _ATOMS


def is_same(a: Any, b: Any) -> bool:
    """Whether no code can tell two objects apart, other than by `is`. So 1 differs from 1.0, and 0.0 from -0.0."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is CodeType:
        return original_code(a) is original_code(b)
    if kind is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    return repr(a) == repr(b) if kind is float else (kind is str or kind in _ATOMS) and bool(a == b)


def contents(container: Any) -> list[Any]:
    """What a container refers to, in its order. For a dictionary, its keys and then its values."""
    if isinstance(container, dict):
        keys = OrderedDict.keys(container) if isinstance(container, OrderedDict) else dict.keys(container)
        return [*keys, *dict.values(container)]
    return gc.get_referents(container)


def native_base(kind: type) -> type:
    """The first of a class's bases that is not written in Python."""
    return next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE or base.__name__ == "pybind11_object")


class Snapshot:
    def __init__(self, is_opaque: Callable[[Any], bool]) -> None:
        """An object for which `is_opaque` holds is compared by identity, and is not looked into."""
        self._is_opaque = is_opaque
        self.names: set[str] = set()
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.namespaces: list[tuple[dict[str, Any], frozenset[str]]] = []
        """The namespaces in which a new name could hide another, each with the names that it had."""
        self.containers: list[tuple[Any, list[Any]]] = []
        self.instances: list[Any] = []
        self.functions: list[FunctionType] = []
        """The functions that have run."""
        self.tensors: dict[int, Tensor] = {}
        self.frozen_tensors: list[Tensor] = []
        """The tensors that lie in tuples, where no other can take their place."""
        self.queries: list[tuple[Callable[[], Any], Any]] = []
        """State that only a call tells, each with its answer."""
        self._generators: list[tuple[random.Random, Any]] = []
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = []
        self._holders: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        self._functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        self._entered: dict[int, CodeType] = {}
        self._mentioned: set[str] = set()
        self._libraries: set[int] = set()

    def has(self, thing: Any) -> bool:
        return id(thing) in self._seen

    def add(self, *roots: Any) -> None:
        self._pending += roots
        while self._pending:
            thing = self._pending.pop()
            if type(thing) is str:
                self._learn([thing])
            elif type(thing) not in _ATOMS:
                self._visit(thing)
        self._libraries.clear()
        if len(self._seen) > _MOST_OBJECTS:
            raise Untraceable(f"its Python can reach more than {_MOST_OBJECTS} objects")

    def enter(self, frame: FrameType) -> None:
        """Take in all that a function can reach. It is about to start."""
        code = original_code(frame.f_code)
        if id(code) in self._entered:
            return
        self._entered[id(code)] = code
        self._mentioned = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
        self._learn([code.co_name, *code.co_names])
        for name in code.co_names:
            self._bind(frame.f_globals, name)
        for function in self._functions.pop(id(code), ()):
            self._open_function(function)
        self.add(*(each for each in code.co_consts if type(each) in (str, tuple)), *_imported(frame))
        self._mentioned = set()

    def reveal(self, frame: FrameType) -> None:
        """Take in every attribute of a function's variables, and of their parts. It computes the name of one."""
        near = list(frame.f_locals.values())
        near += [part for each in near if self.has(each) for part in _attributes(each).values()]
        self._learn([each for each in near if type(each) is str])
        for each in filter(self.has, near):
            self._learn(_attributes(each).keys() - _MODULE_BOOKKEEPING)
        self.add()

    def ask(self, query: Callable[[], Any]) -> None:
        self.queries.append((query, answer := query()))
        self._pending.append(answer)

    def changes(self) -> Iterator[Binding | Any]:
        """Each binding that has another value by now, with its old one, and each container with other contents."""
        for binding in self.bindings.values():
            if not is_same(dict.get(binding.mapping, binding.key, ABSENT), binding.value):
                yield binding
        for namespace, names in self.namespaces:
            yield from (Binding(namespace, name, ABSENT) for name in namespace.keys() - names)
        for container, before in self.containers:
            now = contents(container)
            if len(now) == len(before) and all(map(is_same, now, before)):
                continue
            keys = before[: len(before) // 2]
            if type(container) is dict and len(now) == len(before) and all(map(is_same, now, keys)):
                triples = zip(keys, before[len(keys) :], now[len(keys) :], strict=True)
                yield from (Binding(container, key, old) for key, old, new in triples if not is_same(old, new))
            else:
                yield container
        yield from (query for query, answer in self.queries if not is_same(query(), answer))

    def has_drawn(self) -> bool:
        """Whether one of Python's generators has moved on. Between calls they may, so `changes` leaves them out."""
        return any(random.Random.getstate(each) != state for each, state in self._generators)

    def undo(self) -> bool:
        """Put back what has changed, and tell whether anything had."""
        changes, before = list(self.changes()), {id(container): items for container, items in self.containers}
        for change in changes:
            if type(change) is Binding and change.value is ABSENT:
                change.mapping.pop(change.key, None)
            elif type(change) is Binding:
                change.mapping[change.key] = change.value
            elif id(change) in before:
                _refill(change, before[id(change)])
        return bool(changes)

    def _learn(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.names:
                self.names.add(name)
                for namespace in self._holders.pop(name, ()):
                    self._bind(namespace, name)

    def _bind(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) not in self.bindings:
            self.bindings[id(namespace), name] = Binding(namespace, name, dict.get(namespace, name, ABSENT))
        self._pending.append(self.bindings[id(namespace), name].value)

    def _open_namespace(self, namespace: dict[str, Any]) -> None:
        self._seen[id(namespace)] = namespace
        self.namespaces.append((namespace, frozenset(namespace)))
        for name in list(namespace):
            if name in self.names:
                self._bind(namespace, name)
            else:
                self._holders[name].append(namespace)

    def _open_container(self, container: Any) -> None:
        self.containers.append((container, items := contents(container)))
        self._pending += items

    def _open_function(self, function: FunctionType) -> None:
        self.functions.append(function)
        self.queries.append((functools.partial(getattr, function, "__code__"), function.__code__))
        if function.__defaults__:
            self.ask(functools.partial(getattr, function, "__defaults__"))
        self._pending += function.__closure__, function.__kwdefaults__

    def _visit(self, thing: Any) -> None:
        kind = type(thing)
        if issubclass(kind, ModuleType) and str(vars(thing).get("__name__")).partition(".")[0] in _LIBRARIES:
            if thing.__name__.startswith("numpy.random"):
                raise Untraceable("it draws random numbers with NumPy")
            self._visit_library(vars(thing))
        elif thing is sys.modules:
            self._visit_library(thing)
        elif id(thing) not in self._seen:
            self._seen[id(thing)] = thing
            if issubclass(kind, Tensor):
                self.tensors[id(thing)] = thing
                self._open_namespace(vars(thing))
            elif issubclass(kind, type):
                self._visit_class(thing)
            elif not self._is_opaque(thing):
                self._visit_object(thing)

    def _visit_library(self, namespace: dict[str, Any]) -> None:
        """A library has so many names that only those count which the code that refers to it mentions.

        If an object refers to it, and so any code may, all the names so far count.
        """
        if id(namespace) not in self._libraries:
            self._libraries.add(id(namespace))
            for name in namespace.keys() & (self._mentioned or self.names):
                self._bind(namespace, name)

    def _visit_class(self, kind: type) -> None:
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            self._open_namespace(gc.get_referents(vars(kind))[0])
            self._pending += kind.__bases__

    def _visit_object(self, thing: Any) -> None:
        kind, base = type(thing), native_base(type(thing))
        is_iterator = hasattr(base, "__next__") and not isinstance(thing, io.IOBase)
        is_foreign = base.__module__.partition(".")[0] not in _TRANSPARENT_PACKAGES or "random" in base.__module__
        if is_iterator or is_foreign or (base.__name__ == "pybind11_object" and not hasattr(kind, "__members__")):
            raise Untraceable(f"it can reach an object of type {kind.__name__}, whose work cannot be seen")
        if kind is functools.partial and type(thing.func) is type(len):  # Its calls pass the audit unseen.
            module = module_of(thing.func)
            if not (module.startswith("torch") or is_pure(module, thing.func.__name__)):
                raise Untraceable(f"it can reach a partial call of {thing.func.__name__}")
        if kind is FunctionType:
            if id(code := original_code(thing.__code__)) in self._entered:
                self._open_function(thing)
            else:
                self._functions[id(code)].append(thing)
        elif issubclass(kind, (dict, *_CONTAINERS)) or slotted_classes(kind):
            self._open_container(thing)
        elif issubclass(kind, _FROZEN_CONTAINERS):
            self._pending += (items := gc.get_referents(thing))
            self.frozen_tensors += [item for item in items if issubclass(type(item), Tensor)]
        elif issubclass(kind, (np.ndarray, bytearray, memoryview)):
            self._visit_array(thing)
        elif issubclass(kind, random.Random):  # A draw through `map` or `sorted` passes the audit unseen.
            self._generators.append((thing, random.Random.getstate(thing)))
        elif kind is contextvars.ContextVar:
            self.ask(functools.partial(thing.get, None))
        elif issubclass(kind, weakref.ref):
            self.ask(thing)
        elif kind is type(len) and not isinstance(thing.__self__, ModuleType):
            self._pending.append(thing.__self__)
        if kind is not base:
            self._pending.append(kind)
        if (attributes := _attributes(thing, ABSENT)) is not ABSENT:
            self.instances.append(thing)
            self._open_namespace(attributes)

    def _visit_array(self, array: Any) -> None:
        if np.asarray(array).nbytes > _MOST_ARRAY_BYTES or np.asarray(array).dtype.hasobject:
            raise Untraceable("it can reach an array that is too large to compare in each call")
        self.ask(lambda: (np.shape(array), np.asarray(array).dtype.str, np.asarray(array).tobytes()))


def slotted_classes(kind: type) -> list[type]:
    return [each for each in kind.__mro__ if vars(each).get("__slots__")]


def _attributes(thing: Any, default: Any = MappingProxyType({})) -> Any:
    """An object's `__dict__`, without running any code of its class."""
    try:
        found = native_base(type(thing)).__getattribute__(thing, "__dict__")  # type: ignore[call-arg]
    except (AttributeError, TypeError):
        return default
    return found if type(found) is dict else default


def _imported(frame: FrameType) -> list[ModuleType]:
    """The modules that a function's own `import` statements give it."""
    code, names = frame.f_code, list[str]()
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, step in zip(steps, steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):
                    name = importlib.util.resolve_name("." * level.argval + step.argval, frame.f_globals["__package__"])
                    names += name, name.partition(".")[0]
    return [sys.modules[name] for name in names if name in sys.modules]


def _refill(container: Any, before: list[Any]) -> None:
    if type(container) is CellType and before:
        container.cell_contents = before[0]
    elif type(container) is list:
        container[:] = before[::-1]  # The collector lists a list from its end.
    elif type(container) in (set, deque):
        container.clear()
        (container.update if type(container) is set else container.extend)(before)
    elif type(container) is OrderedDict or type(container) is dict:
        container.clear()
        container.update(zip(before, before[len(before) // 2 :], strict=False))
    elif hasattr(container, "cache_clear"):
        container.cache_clear()
