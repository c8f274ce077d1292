"""Memory for results."""

import ctypes
import math
import mmap
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from faltung.core.arrays import Adopted, numpy_address
from faltung.core.cores import container_memory
from faltung.core.dtypes import DType
from faltung.core.errors import ShapeError
from faltung.core.tensor import TensorDesc

ALIGNMENT = 64
# A vector store that straddles cache lines costs double, which outweighs aligning from about here on.
_ALIGN_FROM_BYTES = 1 << 16
# From here on NumPy asks for huge pages, which fault in eight times as fast as PyTorch's small ones.
_HUGE_FROM_BYTES = 1 << 22


@cache
def _memory_bytes() -> int:
    """Return the memory that the process may use. Beyond a container's limit it would be killed, not refused."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 2**47
    return min(installed, container_memory() or installed)


def check_fits(what: str, shape: Sequence[int], dtype: DType) -> None:
    if math.prod(shape) * dtype.itemsize > _memory_bytes():
        raise ShapeError(
            f"{what} would have shape {tuple(shape)}, which this machine's memory cannot hold "
            f"({_memory_bytes() / 2**30:.1f} GiB are open to this process)"
        )


def check_allocation(size: int) -> None:
    """Raise the `MemoryError` that NumPy would if the machine had no more memory than the process may use."""
    if size > _memory_bytes():
        raise MemoryError(f"cannot allocate {size:,} bytes: this process may use {_memory_bytes():,}")


def aligned_bytes(count: int) -> np.ndarray:
    buffer = np.empty(count + ALIGNMENT, np.uint8)
    start = -numpy_address(buffer) % ALIGNMENT
    return buffer[start : start + count]


def _aligned(shape: Sequence[int], dtype: DType, strides: list[int] | None, size: int) -> np.ndarray:
    check_allocation(size)
    buffer = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, -numpy_address(buffer) % ALIGNMENT, strides)


def new_array(shape: Sequence[int], dtype: DType) -> np.ndarray:
    """A contiguous, uninitialised ndarray."""
    size = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if size < _ALIGN_FROM_BYTES else _aligned(shape, dtype, None, size)


@cache
def _tensor_maker(dtype: DType, device: str) -> Any:
    torch = sys.modules["torch"]
    return partial(torch.empty_strided, dtype=getattr(torch, dtype.name), device=torch.device(device))


def _on_huge_pages(make: Callable[[], Any], size: int) -> Any:
    """A tensor in PyTorch's own memory, so that its storage can be resized, with the advice that NumPy would give."""
    check_allocation(size)
    tensor = make()
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(size - skipped), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def _madvise() -> Any:
    return ctypes.CDLL(None).madvise


def allocator(result: TensorDesc, device: str, tensor: bool) -> Callable[[], Adopted]:
    """Return a function that makes a new, uninitialised array as the dense `result` describes it."""
    shape, strides, dtype = result
    size = math.prod(shape) * dtype.itemsize
    if tensor:
        make = partial(_tensor_maker(dtype, device), shape, strides)
        return make if device != "cpu" or size < _HUGE_FROM_BYTES else partial(_on_huge_pages, make, size)
    steps = [stride * dtype.itemsize for stride in strides]
    if size < _ALIGN_FROM_BYTES:
        return lambda: np.ndarray(shape, dtype, None, 0, steps)
    return partial(_aligned, shape, dtype, steps, size)


class Recycler:
    """Allocates a large array for each step of a loop, in the memory of an earlier one that is gone.

    Memory that is freed goes back to the system, and its pages would fault again. A recycler keeps one spare buffer.
    """

    def __init__(self) -> None:
        self._spare: deque[np.ndarray] = deque(maxlen=1)

    def new_array(self, shape: Sequence[int], dtype: DType) -> np.ndarray:
        """A contiguous, uninitialised ndarray."""
        count = math.prod(shape)
        buffer = self._take_spare(count * dtype.itemsize)
        if buffer is None:
            check_allocation(count * dtype.itemsize)
            buffer = aligned_bytes(count * dtype.itemsize)
        # A view refers to the array that owns its memory, but never past an object of another kind. So all keep this.
        lent = np.frombuffer(buffer.data, dtype, count)
        weakref.finalize(lent, self._spare.append, buffer).atexit = False
        return lent.reshape(shape)

    def _take_spare(self, size: int) -> np.ndarray | None:
        try:
            buffer = self._spare.pop()
        except IndexError:
            return None
        return buffer if size <= len(buffer) <= 2 * size else None
