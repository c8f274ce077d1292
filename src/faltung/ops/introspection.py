"""What the library has, what it would do, and what it holds."""

import sys
from typing import Any, NamedTuple

from faltung.core.algorithm import ALGORITHM_NAMES, Explanation
from faltung.core.arrays import ArrayLike
from faltung.core.backend import Backend, backend_for
from faltung.core.settings import state
from faltung.ops import conv, dispatch


class CacheInfo(NamedTuple):
    compiled: int
    loaded_from_disk: int
    workspace_bytes: int


def algorithms() -> tuple[str, ...]:
    """The names that `algorithm=` can force."""
    return ALGORITHM_NAMES


def explain(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike = None,
    *,
    transposed: bool = False,
    residual: ArrayLike = None,
    **options: Any,
) -> Explanation:
    """Say how `conv`, or `conv_transpose`, would compute this call, without computing it."""
    operation = conv.CONV_TRANSPOSE if transposed else conv.CONV
    return dispatch.prepare(operation, (x, weight, bias, residual), conv.layer_spec(transposed, options)).explanation


def _loaded_backends() -> list[Backend]:
    return [backend_for(name) for name in ("cpu", "cuda") if f"faltung.{name}" in sys.modules]


def cache_info() -> CacheInfo:
    """How many CPU kernels this process compiled and loaded, and how much scratch memory it holds."""
    held = sum(backend.workspace_bytes() for backend in _loaded_backends())
    return CacheInfo(state.compiled, state.loaded_from_disk, held)


def release_workspace() -> None:
    """Free all scratch memory but that of calls in progress."""
    for backend in _loaded_backends():
        backend.release_workspace()
