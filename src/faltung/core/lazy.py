"""Packages that import their modules on first use, so that a process pays only for the parts that it needs."""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def lazy_names(package: str, *modules: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for a package, which finds the rest of its `__all__` in these modules, or as them.

    They are imported in order, up to the first that has the name.
    """
    names = vars(sys.modules[package])

    def find(name: str) -> Any:
        for module_name in modules if name in names["__all__"] else ():
            module = importlib.import_module(f"{package}.{module_name}")
            for each in (names["__all__"] - names.keys()) & vars(module).keys():
                if not isinstance(value := vars(module)[each], ModuleType):
                    names[each] = value
            if name in names:
                break
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return names[name]

    return find
