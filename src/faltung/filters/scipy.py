"""The way to the names that SciPy's modules have and ours lack."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any


def forwarder(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`."""

    def forward(name: str) -> Any:
        if name.startswith("_") or not importlib.util.find_spec("scipy"):
            hint = "" if name.startswith("_") else "; the rest of its names are SciPy's, which is not installed"
            raise AttributeError(f"module 'faltung.{module}' has no attribute {name!r}{hint}")
        return getattr(importlib.import_module(f"scipy.{module}"), name)

    return forward
