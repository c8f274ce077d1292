"""Memory for results."""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from faltung.core.arrays import Array, as_tensor, numpy_address
from faltung.core.operand import Operand

ALIGNMENT = 64
# A vector store that straddles cache lines costs double, which outweighs aligning from about here on.
_ALIGN_FROM_BYTES = 1 << 16
# From here on NumPy asks for huge pages, which fault in eight times as fast as PyTorch's small ones.
_HUGE_FROM_BYTES = 1 << 22


def aligned_bytes(count: int) -> Array:
    buffer = np.empty(count + ALIGNMENT, np.uint8)
    start = -numpy_address(buffer) % ALIGNMENT
    return buffer[start : start + count]


def allocator(result: Operand, device: str, tensor: bool) -> Callable[[], Array]:
    """Return a function that makes a new, uninitialised array as the dense `result` describes it."""
    shape, dtype, size = result.shape, result.dtype, result.size * result.dtype.itemsize
    strides = tuple(stride * dtype.itemsize for stride in result.strides)

    def aligned() -> Array:
        buffer = np.empty(size + ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, buffer, -numpy_address(buffer) % ALIGNMENT, strides)

    if not tensor:
        return partial(np.empty, shape, dtype) if size < _ALIGN_FROM_BYTES and result.is_contiguous else aligned
    if device == "cpu" and size >= _HUGE_FROM_BYTES:
        return lambda: as_tensor(aligned())
    torch = sys.modules["torch"]
    return partial(
        torch.empty_strided, shape, result.strides, dtype=getattr(torch, dtype.name), device=torch.device(device)
    )
