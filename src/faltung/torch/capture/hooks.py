"""Forward hooks that only take notes, such as one that appends a layer's result to a list.

A trace cannot stand in for such a hook, so it calls it. That is sound for a hook that has no branch and returns
nothing: it then writes to the same places in every call, and the first call shows that the model reads none of them.
"""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import nn

from faltung.torch import internals
from faltung.torch.capture.audit import is_own, profiling
from faltung.torch.capture.snapshot import Binding, Snapshot
from faltung.torch.capture.trace import Untraceable

_STORES = frozenset({"STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF"})
_NOTING_CALLS = frozenset({"append", "extend", "insert", "update", "setdefault", "__setitem__", "put", "print"})


def _code_of(hook: Any) -> CodeType | None:
    while isinstance(hook, functools.partial):
        hook = hook.func
    return getattr(hook, "__code__", None) or getattr(type(hook).__call__, "__code__", None)


def _has_branches(code: CodeType) -> bool:
    return any("JUMP_" in step.opname and "IF" in step.opname for step in dis.get_instructions(code))


def _takes_notes(hook: Any) -> bool:
    if (code := _code_of(hook)) is None or _has_branches(code):
        return False
    return not _NOTING_CALLS.isdisjoint(code.co_names) or any(
        each.opname in _STORES for each in dis.get_instructions(code)
    )


def needed_arguments(hook: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook's arguments, with None for each that it never looks at, so that no graph has to write it out."""
    code = _code_of(hook)
    assert code
    mentioned = {*code.co_cellvars}
    for step in dis.get_instructions(code):
        mentioned.update(step.argval if type(step.argval) is tuple else [step.argval] if "FAST" in step.opname else ())
    parameters = list(inspect.signature(hook, follow_wrapped=False).parameters.values())[: len(arguments)]
    if "locals" in code.co_names or any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return arguments
    return tuple(value if each.name in mentioned else None for each, value in zip(parameters, arguments, strict=True))


def noting_hooks(root: Any) -> list[Binding]:
    """Each hook of a module, or of one within it, that only takes notes, with its place."""
    modules = root.modules() if isinstance(root, nn.Module) else ()
    tables = (table for module in modules for table in internals.forward_hooks(module))
    return [Binding(table, key, hook) for table in tables for key, hook in table.items() if _takes_notes(hook)]


@contextmanager
def diverted(hooks: list[Binding], divert: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `divert(hook, *arguments)` runs in the place of each hook."""
    stand_ins = [functools.partial(divert, hook) for _, _, hook in hooks]
    for (table, key, _), stand_in in zip(hooks, stand_ins, strict=True):
        table[key] = stand_in
    try:
        yield
    finally:
        for (table, key, hook), stand_in in zip(hooks, stand_ins, strict=True):
            if table.get(key) is stand_in:
                table[key] = hook


class HookAudit:
    """Runs a hook, and finds the places that it writes to."""

    def __init__(self, is_opaque: Callable[[Any], bool]) -> None:
        self._snapshot = Snapshot(is_opaque)
        self._is_running = False
        self.objection: Untraceable | None = None

    def run(self, hook: Any, arguments: tuple[Any, ...]) -> Any:
        self._attempt(self._snapshot.add, hook, arguments[0])
        with profiling(self):
            self._is_running = True
            try:
                result = hook(*arguments)
            finally:
                self._is_running = False
        if result is not None:
            self.objection = Untraceable("a hook both has a side effect and returns a value")
        return result

    def changes(self) -> list[Any]:
        return list(self._snapshot.changes())

    def reaches(self, place: tuple[int, Any]) -> bool:
        """Whether the hook can read a place: the `id` of a dictionary, and a key."""
        return place in self._snapshot.bindings or any(id(each) == place[0] for each, _ in self._snapshot.containers)

    def __call__(self, frame: FrameType, event: str, _: Any) -> None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if self._is_running and event == "call" and not is_own(frame) and package not in ("torch", "numpy"):
            self._attempt(self._snapshot.enter, frame)
            if _has_branches(frame.f_code):
                self.objection = Untraceable("a hook has a side effect that may differ from call to call")

    def _attempt(self, function: Callable[..., None], *arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            self.objection = Untraceable.of(error)
