"""Where a front end registers the calls that it must see: those that PyTorch tracks, and those on Dask's arrays.

A caller can pass such an array without having imported its front end, so that is loaded on first use.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Library: TypeAlias = Literal["torch", "dask"]


class FrontEnd(NamedTuple):
    claims: Callable[[Sequence[Any]], bool]
    """Whether a call with these inputs is the front end's."""
    invoke: Callable[..., Any]
    """Runs a call that it claims, given the arguments of `dispatch.invoke`."""


_registered: dict[Library, FrontEnd] = {}


def register(library: Library, front_end: FrontEnd) -> None:
    _registered[library] = front_end


def front_end_of(library: Library) -> FrontEnd:
    if library not in _registered:
        importlib.import_module(f"faltung.{library}")
    return _registered[library]


def is_lazy(array: object) -> bool:
    """Whether an array is Dask's, found without importing Dask."""
    return type(array).__module__.startswith("dask.")
