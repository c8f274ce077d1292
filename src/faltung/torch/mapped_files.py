"""Telling cheaply that memory which is mapped from a file has not been written to. Checkpoints are loaded that way.

Under a private mapping, the first write to a page gives the process a copy of its own. Linux shows which pages those
are, at 8 bytes a page.
"""

import mmap
import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

# The three highest bits of a page's entry say that it is present, that it is swapped out, and that it is a file's.
_FLAGS_SHIFT, _UNLOADED, _OF_FILE = 61, 0, 1


def _version(path: str) -> tuple[int, ...] | None:
    """A change to the file itself shows in pages that have not been written to."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


class MappedFile(NamedTuple):
    """A range of addresses that a file is mapped to privately."""

    start: int
    stop: int
    path: str
    version: tuple[int, ...] | None

    def written_pages(self) -> np.ndarray | None:
        """For each page, whether it may differ from what the file held at first. None if all may."""
        first, count = self.start // mmap.PAGESIZE, (self.stop - self.start) // mmap.PAGESIZE
        with suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
            flags = np.frombuffer(os.pread(table.fileno(), 8 * count, 8 * first), np.uint64) >> _FLAGS_SHIFT
            if len(flags) == count and _version(self.path) == self.version:
                return (flags != _UNLOADED) & (flags & _OF_FILE == 0)
        return None

    def pages(self, start: int, stop: int) -> slice:
        return slice((start - self.start) // mmap.PAGESIZE, -((self.start - stop) // mmap.PAGESIZE))


def files_behind(spans: Sequence[tuple[int, int]]) -> list[MappedFile | None]:
    """For each range of addresses, the mapping that holds it, cut down to the pages that these ranges need."""
    files: list[MappedFile | None] = [None] * len(spans)
    for start, stop, path, inode in _private_mappings() if spans else ():
        inside = [place for place, (low, high) in enumerate(spans) if start <= low and high <= stop]
        if inside and (version := _version(path)) and version[0] == inode:
            low, high = min(spans[place][0] for place in inside), max(spans[place][1] for place in inside)
            file = MappedFile(low - low % mmap.PAGESIZE, high + -high % mmap.PAGESIZE, path, version)
            for place in inside:
                files[place] = file
    return files


def _private_mappings() -> list[tuple[int, int, str, int]]:
    if sys.platform != "linux":
        return []
    found = []
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for addresses, access, _, _, inode, *path in (line.rstrip("\n").split(maxsplit=5) for line in maps):
            if path and access == "rw-p" and inode != "0":
                start, stop = (int(each, 16) for each in addresses.split("-"))
                found.append((start, stop, path[0], int(inode)))
    return found
