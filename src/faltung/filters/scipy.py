"""Access to SciPy itself, for the names and the filters that faltung lacks."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from faltung.core.errors import UnsupportedError
from faltung.core.originals import forward_submodules, original


def forwarder(module: str) -> Callable[[str], Any]:
    """Make SciPy's submodules importable from our `module`, and return a `__getattr__` for its other names."""
    forward_submodules(f"faltung.{module}", f"scipy.{module}")

    def forward(name: str) -> Any:
        if name.startswith("_") or not importlib.util.find_spec("scipy"):
            hint = "" if name.startswith("_") else "; the rest of its names are SciPy's, which is not installed"
            raise AttributeError(f"module 'faltung.{module}' has no attribute {name!r}{hint}")
        return getattr(importlib.import_module(f"scipy.{module}"), name)

    return forward


@lru_cache(16)
def scipy_signal(name: str, purpose: str) -> Any:
    """Return SciPy's own function, also under `faltung.patch`."""
    if not importlib.util.find_spec("scipy"):
        raise UnsupportedError(f"{purpose} needs SciPy, which is not installed")
    return original("scipy.signal", name)
