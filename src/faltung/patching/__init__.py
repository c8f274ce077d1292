"""Puts faltung in the place of ONNX Runtime's session and SciPy's filters, for code whose imports cannot change."""

import importlib
import sys
import warnings
from types import ModuleType
from typing import Any, Self

from faltung.core.errors import ShapeError
from faltung.core.originals import replaced
from faltung.patching.imports import ImportWatcher
from faltung.patching.scipy import filter_substitutes

_MODULES = {"onnxruntime": ("onnxruntime",), "scipy": ("scipy.ndimage", "scipy.signal")}


class PatchScope:
    """What `patch` returns. At the end of a `with` block, it undoes what that call added."""

    def __init__(self, packages: list[str]) -> None:
        self._packages = packages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._packages:
            unpatch(*self._packages)


def patch(*packages: str) -> PatchScope:
    """Use faltung for `onnxruntime.InferenceSession` and for the filters of `scipy.ndimage` and `scipy.signal`.

    Name "onnxruntime" or "scipy" to patch only that one. Neither is imported before the program imports it, and a name
    that was imported from one earlier stays the original. A call that faltung refuses goes to the original.
    """
    added = [name for name in _checked(packages) if _watcher.names.isdisjoint(_MODULES[name])]
    for name in (name for package in added for name in _MODULES[package]):
        _watcher.watch(name)
        if name in sys.modules:
            _substitute(importlib.import_module(name))  # This waits if another thread is still importing it.
    return PatchScope(added)


def unpatch(*packages: str) -> None:
    """Undo `patch`, for the named packages or for both. Sessions that are open stay faltung's."""
    for name in (name for package in _checked(packages) for name in _MODULES[package]):
        _watcher.forget(name)
        for module, attribute in [key for key in replaced if key[0] == name]:
            if module in sys.modules:
                setattr(sys.modules[module], attribute, replaced[module, attribute])
            del replaced[module, attribute]


def _checked(packages: tuple[str, ...]) -> list[str]:
    for name in packages:
        if not isinstance(name, str) or name not in _MODULES:
            raise ShapeError(f'the package is {name!r} but must be "onnxruntime" or "scipy"')
    return list(dict.fromkeys(packages or _MODULES))


def _substitute(module: ModuleType) -> None:
    substitutes = _session_substitutes() if module.__name__ == "onnxruntime" else filter_substitutes(module)
    for name, substitute in substitutes.items():
        replaced.setdefault((module.__name__, name), getattr(module, name))
        setattr(module, name, substitute)


def _session_substitutes() -> dict[str, Any]:
    try:
        return importlib.import_module("faltung.patching.session").SUBSTITUTES
    except ImportError as error:
        warnings.warn(f"onnxruntime is not patched: {error}", stacklevel=1)
        return {}


_watcher = ImportWatcher(_substitute)
