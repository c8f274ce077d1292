"""What a patched `scipy.ndimage` or `scipy.signal` holds in the place of each filter that faltung has."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from faltung.core.errors import FaltungError
from faltung.core.originals import original, replaced

_PLAIN_ARRAYS = (np.ndarray, np.memmap)


class PatchedFilter:
    """Calls faltung's filter, and SciPy's for what faltung refuses or once the patch has ended."""

    def __init__(self, module: str, name: str) -> None:
        self._key, self._original = (module, name), original(module, name)
        functools.update_wrapper(self, self._original, updated=())
        self._filter: Callable[..., Any] = getattr(_front_end(module), name)
        self.__module__ = _front_end(module).__name__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._key in replaced and not any(map(_is_foreign_array, (*arguments, *keywords.values()))):
            try:
                return self._filter(*arguments, **keywords)
            except (FaltungError, TypeError, ValueError, NotImplementedError):
                pass  # SciPy takes the call, or raises the error that its callers expect.
        return self._original(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return PatchedFilter, self._key

    def __repr__(self) -> str:
        return f"<faltung's {'.'.join(self._key)}>"


def filter_substitutes(module: ModuleType) -> dict[str, PatchedFilter]:
    """Return a substitute for each function that both this module of SciPy and faltung's counterpart have."""
    names = [name for name in _front_end(module.__name__).__all__ if callable(vars(module).get(name))]
    return {name: PatchedFilter(module.__name__, name) for name in names}


def _front_end(module: str) -> ModuleType:
    return importlib.import_module(module.replace("scipy", "faltung"))


def _is_foreign_array(value: Any) -> bool:
    """Whether faltung would answer in kind, as with a tensor or a Dask array, where SciPy has rules of its own."""
    kind = type(value)
    return kind not in _PLAIN_ARRAYS and hasattr(kind, "__array__") and not isinstance(value, np.generic)
