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
    """The names that `algorithm=` can force.

    - generic: one sum for each element of the result, for any rank, type and strides. It is far slower than the others.
      Direct summation falls to it beyond 2^18 taps or 4096 stride phases, and where one window outgrows the scratch
      memory.
    - direct: a register-tiled implicit matrix product; if transposed, one for each stride phase.
    - depthwise: for one input channel in each group, with any multiplier.
    - im2col: a matrix product after unfolding, in bounded tiles. It takes no transposed convolution or input gradient.
    - col2im: a matrix product before folding, for transposed convolutions and input gradients.
    - winograd: fewer multiplications, up to rank 3. It takes quantised layers where it is exact.
    - fft: fewer multiplications for long kernels. It takes only floats, and no weight gradient.

    All but the last two sum directly, and "exact" chooses among those. Nothing is timed, so a choice is repeatable.
    """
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
    """Say how `conv`, or `conv_transpose`, would compute this call, without computing it.

    It compiles nothing. The result prints, and has `algorithm`, `flops`, `workspace_bytes` and `declined`, the reason
    against each other algorithm.
    """
    operation = conv.CONV_TRANSPOSE if transposed else conv.CONV
    return dispatch.prepare(operation, (x, weight, bias, residual), conv.layer_spec(transposed, options)).explanation


def _loaded_backends() -> list[Backend]:
    return [backend_for(name) for name in ("cpu", "cuda") if f"faltung.{name}" in sys.modules]


def cache_info() -> CacheInfo:
    """How many CPU kernels this process compiled and loaded, and how much scratch memory it holds.

    The fields are `compiled`, `loaded_from_disk` and `workspace_bytes`.
    """
    held = sum(backend.workspace_bytes() for backend in _loaded_backends())
    return CacheInfo(state.compiled, state.loaded_from_disk, held)


def release_workspace() -> None:
    """Free all scratch memory but that of calls in progress."""
    for backend in _loaded_backends():
        backend.release_workspace()
