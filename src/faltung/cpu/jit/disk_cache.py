"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it costs a compilation.

A file is the SHA-256 of its name and payload, then the payload.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

LIMIT_BYTES = 128 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
# Listing the folder is dear, so about one write in this many does it.
_WRITES_PER_TRIM = 128


@cache
def _default_folder() -> str:
    return platformdirs.user_cache_dir("faltung")


def folder() -> Path:
    return Path(os.environ.get("FALTUNG_CACHE_DIR") or _default_folder())


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """We execute these files, so nobody else may have been able to write them."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(name: str) -> bytes | None:
    try:
        with open(folder() / (name + _SUFFIX), "rb", buffering=0) as file:
            stored = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except (OSError, RuntimeError):
        return None
    payload = stored[_CHECKSUM_BYTES:]
    return payload if stored[:_CHECKSUM_BYTES] == _checksum(name, payload) else None


def write(name: str, payload: bytes) -> None:
    checksum = _checksum(name, payload)
    with suppress(OSError, RuntimeError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(_SUFFIX, "partial_", folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(checksum + payload)
            os.replace(temporary, folder() / (name + _SUFFIX))
        except BaseException:
            os.unlink(temporary)
            raise
        if checksum[0] % _WRITES_PER_TRIM == 0:
            trim()


def files() -> list[tuple[Path, os.stat_result]]:
    """The cache's files, newest first. Others in the same folder are not ours."""
    found = []
    for path in folder().glob("*" + _SUFFIX):
        with suppress(OSError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime)


def trim(limit: int = LIMIT_BYTES) -> None:
    """Delete the oldest files beyond `limit` bytes."""
    for path, status in files():
        limit -= status.st_size
        if limit < 0:
            path.unlink(missing_ok=True)
