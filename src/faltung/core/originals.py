"""Access to the packages whose interfaces the front ends copy, whether or not `faltung.patch` is in force."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

replaced: dict[tuple[str, str], Any] = {}
"""The object that `faltung.patch` has displaced, by the names of its module and its attribute."""


def original(module: str, name: str) -> Any:
    """Import `module`, and return what its attribute `name` is without a patch."""
    current = getattr(importlib.import_module(module), name)
    return replaced.get((module, name), current)


def forward_submodules(front_end: str, package: str) -> None:
    """Make each submodule of `package` importable as one of `front_end`, unless that has its own of the name."""
    sys.meta_path.insert(0, _AliasImporter(front_end, package))


class _AliasImporter:
    def __init__(self, front_end: str, package: str) -> None:
        self._front_end, self._package = front_end, package

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith(f"{self._front_end}."):
            return None
        child = name.removeprefix(f"{self._front_end}.").partition(".")[0]
        if PathFinder.find_spec(f"{self._front_end}.{child}", sys.modules[self._front_end].__path__):
            return None
        if not importlib.util.find_spec(self._aliased(name)):
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever `sys.modules` holds once the module has run.
        sys.modules[module.__name__] = importlib.import_module(self._aliased(module.__name__))

    def _aliased(self, name: str) -> str:
        return self._package + name.removeprefix(self._front_end)
