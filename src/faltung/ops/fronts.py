"""Where a front registers the calls that it must see: those that PyTorch tracks, and those on Dask's arrays.

A caller can pass such an array without having imported its front, so a front is loaded when it is first asked for.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

Library: TypeAlias = Literal["torch", "dask"]


class Front(NamedTuple):
    claims: Callable[[Sequence[Any]], bool]
    """Whether a call with these inputs is the front's."""
    invoke: Callable[..., Any]
    """Takes such a call, with the arguments of `dispatch.invoke`."""


_registered: dict[Library, Front] = {}


def register(library: Library, front: Front) -> None:
    _registered[library] = front


def front_of(library: Library) -> Front:
    if library not in _registered:
        importlib.import_module(f"faltung.{library}")
    return _registered[library]


def is_lazy(array: object) -> bool:
    """Whether it is Dask's, which this does not import."""
    return type(array).__module__.startswith("dask.")
