"""Scratch memory: a pool of workspaces, each lent to one run at a time, whose threads share it.

The pool holds no lock, so that neither a fork nor a signal handler can find one taken.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np

from faltung.core.allocation import ALIGNMENT, check_allocation
from faltung.core.arrays import numpy_address
from faltung.core.settings import core_count

# From here on a block has pages of its own, which go back to the system with it. `malloc` would keep up to 32 MiB.
_MAPPED_FROM_BYTES = 1 << 20


class MemoryBlock:
    """Aligned bytes, with their address at hand."""

    __slots__ = ("__weakref__", "address", "array", "borrower", "size", "words")

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.address, self.size = array, numpy_address(array), array.nbytes
        self.words = array.data.cast("q")
        self.borrower: weakref.ref[object] | None = None
        """For a workspace: the program whose needs gave it its size."""


def new_block(size: int) -> MemoryBlock:
    """Return at least `size` bytes of zeros."""
    size = max(-(-size // 8) * 8, 8)
    if size < _MAPPED_FROM_BYTES:
        array = np.zeros(size + ALIGNMENT, np.uint8)
        return MemoryBlock(array[-numpy_address(array) % ALIGNMENT :][:size])
    check_allocation(size)
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes: {error.strerror}") from error
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return MemoryBlock(np.frombuffer(pages, np.uint8))


_idle: list[MemoryBlock] = []
"""The workspace that came back last, and so is likeliest to be in the processor's cache, is last."""


def borrow(size: int, program: object) -> MemoryBlock:
    """Lend at least `size` bytes. A workspace that has to grow for `program` is freed with it."""
    try:
        block = _idle.pop()
    except IndexError:
        pass
    else:
        if block.size >= size:
            return block
        del block
    block = new_block(size)
    block.borrower = weakref.ref(program, _free_orphans)
    return block


def give_back(block: MemoryBlock) -> None:
    """Return a workspace to the pool, which keeps no more of them than the cores can use at once."""
    if block.borrower and block.borrower() is not None:
        _idle.append(block)
        del _idle[: -core_count()]


def _free_orphans(borrower: object) -> None:
    for block in _idle.copy():
        if block.borrower is borrower:
            with suppress(ValueError):  # A run has just taken it.
                _idle.remove(block)


def held_bytes() -> int:
    return sum(block.size for block in _idle.copy())


def release() -> None:
    _idle.clear()
