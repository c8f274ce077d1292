"""Putting linked machine code into memory from which it can run. No page is ever writable and executable at once."""

import ctypes
import errno
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache, partial
from typing import NamedTuple

from faltung.core.errors import UnsupportedError
from faltung.core.mapping import map_pages, system_function, unmap_pages


class Image(NamedTuple):
    """Machine code that can run from any address that starts a page."""

    code: bytes
    entries: dict[str, int]
    """The offset of each function."""
    imports: dict[str, int]
    """For each function that it calls and does not hold: the offset of the word that takes its address."""


class LoadedImage:
    """An image in executable memory, which is freed with this object."""

    def __init__(self, image: Image, known: Mapping[str, int] | None = None) -> None:
        """Imports that are not among the `known` addresses come from the C library."""
        code = bytearray(image.code or b"\0")
        for name, offset in image.imports.items():
            struct.pack_into("<Q", code, offset, known[name] if known and name in known else _c_function(name))
        start, free = _executable_copy(bytes(code))
        # Daemon threads may still be in this code at exit.
        weakref.finalize(self, free).atexit = False
        self.addresses = {name: start + offset for name, offset in image.entries.items()}


def symbol_address(library: str | None, name: str) -> int:
    """Return the address of a function of a shared library, or of this process if that is None; 0 if there is none."""
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), c_void_p).value or 0
    except (OSError, AttributeError, TypeError):
        return 0


@cache
def _c_function(name: str) -> int:
    for library in ("ucrtbase", "ntdll") if sys.platform == "win32" else (None,):
        if address := symbol_address(library, name):
            return address
    raise UnsupportedError(f"a kernel calls {name}, which the C library lacks")


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"faltung runs machine code of its own making, and the system forbids this process to ({cause}). Allow "
        "executable memory, as with MemoryDenyWriteExecute=no under systemd, or SELinux's execmem."
    )


if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20

    def _executable_copy(code: bytes) -> tuple[int, Callable[[], object]]:
        """Return the address of the copy, and a function that frees it."""
        allocate = system_function("VirtualAlloc", c_void_p, c_void_p, c_size_t, c_uint32, c_uint32)
        protect = system_function("VirtualProtect", c_int, c_void_p, c_size_t, c_uint32, c_void_p)
        if not (start := allocate(None, len(code), _COMMIT_AND_RESERVE, _READ_WRITE)):
            raise MemoryError("there is no memory for a kernel's code")
        free = partial(system_function("VirtualFree", c_int, c_void_p, c_size_t, c_uint32), start, 0, _RELEASE)
        ctypes.memmove(start, code, len(code))
        if not protect(start, len(code), _EXECUTE_READ, ctypes.byref(c_uint32())):
            free()
            raise _refusal("VirtualProtect failed")
        system_function("FlushInstructionCache", c_int, c_int64, c_void_p, c_size_t)(-1, start, len(code))
        return start, free

else:

    def _executable_copy(code: bytes) -> tuple[int, Callable[[], object]]:
        """Return the address of the copy, and a function that frees it."""
        try:
            start = map_pages(len(code), mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1)
            ctypes.memmove(start, code, len(code))
            protect = system_function("mprotect", c_int, c_void_p, c_size_t, c_int)
            if protect(start, len(code), mmap.PROT_READ | mmap.PROT_EXEC):
                unmap_pages(start, len(code))
                start = _map_as_file(code)
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise MemoryError("there is no memory for a kernel's code") from error
            raise _refusal(str(error.strerror)) from error
        if sys.platform == "darwin":  # Linux does this itself.
            system_function("sys_icache_invalidate", None, c_void_p, c_size_t)(start, len(code))
        return start, partial(unmap_pages, start, len(code))

    def _map_as_file(code: bytes) -> int:
        """Where memory that was writable may not become executable, a file may still be mapped as a library is."""
        if not hasattr(os, "memfd_create"):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        with open(os.memfd_create("faltung-kernels"), "wb") as file:
            file.write(code)
            file.flush()
            return map_pages(len(code), mmap.PROT_READ | mmap.PROT_EXEC, mmap.MAP_PRIVATE, file.fileno())
