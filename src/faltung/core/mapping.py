"""Mapping files into memory through the C library. Python's own `mmap` keeps a file descriptor open for each."""

import ctypes
import mmap
import os
import sys
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from faltung.core.arrays import numpy_address


@cache
def system_function(name: str, returns: Any, *parameters: Any) -> Any:
    """Return a function of the C library, or on Windows of kernel32, given the ctypes of its result and parameters."""
    library = ctypes.CDLL("kernel32" if sys.platform == "win32" else None)
    return ctypes.CFUNCTYPE(returns, *parameters, use_errno=True)((name, library))


def map_pages(size: int, access: int, flags: int, descriptor: int) -> int:
    """Call POSIX's `mmap`, and return the address."""
    call = system_function("mmap", c_int64, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
    if (start := call(None, size, access, flags, descriptor, 0)) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(start)


def unmap_pages(start: int, size: int) -> None:
    system_function("munmap", c_int, c_void_p, c_size_t)(start, size)


def map_file(descriptor: int, size: int) -> np.ndarray:
    """Return a file's bytes, read-only. They outlast the file's name, and processes that map them share the memory."""
    if sys.platform == "win32":
        return np.frombuffer(mmap.mmap(descriptor, size, access=mmap.ACCESS_READ), np.uint8)
    start = map_pages(size, mmap.PROT_READ, mmap.MAP_PRIVATE, descriptor)
    pages = (ctypes.c_char * size).from_address(start)
    # Daemon threads may still read them at exit.
    weakref.finalize(pages, unmap_pages, start, size).atexit = False
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8)


def release_pages(mapped: np.ndarray) -> None:
    """Take a part of what `map_file` returned out of the resident set. It comes back from the file when it is read."""
    if sys.platform != "win32":
        start, before = numpy_address(mapped), numpy_address(mapped) % mmap.PAGESIZE
        advise = system_function("madvise", c_int, c_void_p, c_size_t, c_int)
        advise(start - before, before + mapped.nbytes, mmap.MADV_DONTNEED)
