"""What a patched `scipy.ndimage` or `scipy.signal` holds in the place of each filter that faltung has."""

import functools
import importlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from faltung.core.errors import FaltungError
from faltung.core.originals import original, replaced

_PLAIN_TYPES = {np.ndarray, np.memmap, int, float, bool, str, tuple, list, type(None)}
_REFUSALS = FaltungError, TypeError, ValueError, NotImplementedError


class PatchedFilter:
    """Calls faltung's filter, and SciPy's for what faltung refuses or once the patch has ended."""

    def __init__(self, module: str, name: str) -> None:
        self._key, self._original = (module, name), original(module, name)
        functools.update_wrapper(self, self._original, updated=())
        self._filter: Callable[..., Any] = getattr(_front_end(module), name)
        self.__module__ = _front_end(module).__name__
        names = list(inspect.signature(self._filter).parameters)
        self._output_place = names.index("output") if "output" in names else len(names)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values()) if keywords else arguments
        if self._key in replaced and (
            _PLAIN_TYPES.issuperset(map(type, values)) or not any(map(_is_foreign_array, values))
        ):
            output = arguments[self._output_place] if len(arguments) > self._output_place else keywords.get("output")
            try:
                if isinstance(output, np.ndarray) and _overlaps_another(output, values):
                    return self._filter_by_way_of_a_copy(output, arguments, keywords)
                return self._filter(*arguments, **keywords)
            except _REFUSALS:
                pass  # SciPy takes the call, or raises the error that its callers expect.
        return self._original(*arguments, **keywords)

    def _filter_by_way_of_a_copy(
        self, output: np.ndarray, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> np.ndarray:
        """Write to `output` only once the result is complete, so that a refusal leaves SciPy the inputs intact."""
        result, place = np.empty_like(output), self._output_place
        if len(arguments) > place:
            self._filter(*arguments[:place], result, *arguments[place + 1 :], **keywords)
        else:
            self._filter(*arguments, **keywords | {"output": result})
        output[...] = result
        return output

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


def _overlaps_another(output: np.ndarray, values: tuple[Any, ...]) -> bool:
    """Whether `output`, which is one of `values`, may share memory with any other of them."""
    return sum(np.may_share_memory(output, each) for each in values if isinstance(each, np.ndarray)) > 1


def _is_foreign_array(value: Any) -> bool:
    """Whether faltung would answer in kind, as with a tensor or a Dask array, where SciPy has rules of its own."""
    kind = type(value)
    return kind not in _PLAIN_TYPES and hasattr(kind, "__array__") and not isinstance(value, np.generic)
