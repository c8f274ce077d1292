"""Calls back when certain modules have been imported."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A finder that leaves the search to the others, and calls `imported(module)` once a watched module has run."""

    def __init__(self, imported: Callable[[ModuleType], None]) -> None:
        self.names: set[str] = set()
        self._imported = imported

    def watch(self, name: str) -> None:
        self.names.add(name)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def forget(self, name: str) -> None:
        self.names.discard(name)
        if not self.names and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path, target):
                if spec.loader:
                    spec.loader = _ReportingLoader(spec.loader, self._report)  # type: ignore[assignment]
                return spec
        return None

    def _report(self, module: ModuleType) -> None:
        if module.__name__ in self.names:
            self._imported(module)


class _ReportingLoader:
    def __init__(self, loader: Any, report: Callable[[ModuleType], None]) -> None:
        self._loader, self._report = loader, report

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._report(module)
