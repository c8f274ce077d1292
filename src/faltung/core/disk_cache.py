"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it costs a compilation, and one warning.

A file is named for its kernel and processor. It holds the SHA-256 of the kernel's name and payload, then the payload.
"""

import hashlib
import os
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs

LIMIT_BYTES = 128 << 20
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
# Listing the folder is dear, so about one write in this many does it.
_WRITES_PER_TRIM = 128

_warned = False


@cache
def _default_folder() -> str:
    return platformdirs.user_cache_dir("faltung")


def folder() -> Path:
    """Raises RuntimeError if it lies in a home folder that cannot be found."""
    return Path(os.environ.get("FALTUNG_CACHE_DIR") or _default_folder()).expanduser()


def _path(name: str, processor: str) -> Path:
    return folder() / f"{name}.{processor}{_SUFFIX}"


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def _distrust(status: os.stat_result) -> str | None:
    """We execute these files, so nobody else may have been able to write them, but for root, as in an image."""
    if not hasattr(os, "geteuid"):
        return None
    if status.st_uid not in (0, os.geteuid()):
        return f"it has kernels that belong to user {status.st_uid}, and this process runs as user {os.geteuid()}"
    if status.st_mode & 0o022:
        return f"it has kernels that other users may write to (mode {status.st_mode & 0o777:o})"
    return None


def _failure(action: str, error: Exception) -> str:
    return f"it cannot be {action} ({getattr(error, 'strerror', None) or error})"


def _processors(path: Path) -> set[str]:
    try:
        parts = [name.split(".") for name in os.listdir(path) if name.endswith(_SUFFIX)]
    except OSError:
        return set()
    return {each[1] for each in parts if len(each) == 3}


def _foreign(others: set[str], processor: str) -> str:
    return f"it has kernels for another processor ({', '.join(sorted(others))}; this is {processor})"


def _warn(reason: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        message = f"faltung compiles kernels again, instead of using its cache in {describe_folder()}: {reason}"
        warnings.warn(f"{message}. FALTUNG_CACHE_DIR can name another folder.", RuntimeWarning, stacklevel=1)


@cache
def _warn_if_foreign(path: Path, processor: str) -> None:
    """Machines may share a folder. It is worth a word only to one that finds nothing there for itself."""
    found = _processors(path)
    if found and processor not in found:
        _warn(_foreign(found, processor))


def read(name: str, processor: str) -> bytes | None:
    try:
        with open(_path(name, processor), "rb", buffering=0) as file:
            reason, stored = _distrust(os.fstat(file.fileno())), file.read()
    except FileNotFoundError:
        _warn_if_foreign(folder(), processor)
        return None
    except (OSError, RuntimeError) as error:
        reason = _failure("read", error)
    if reason:
        _warn(reason)
        return None
    payload = stored[_CHECKSUM_BYTES:]
    return payload if stored[:_CHECKSUM_BYTES] == _checksum(name, payload) else None


def _new_file() -> tuple[int, str]:
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return tempfile.mkstemp(_SUFFIX, "partial_", folder())


def write(name: str, processor: str, payload: bytes) -> None:
    checksum = _checksum(name, payload)
    try:
        descriptor, temporary = _new_file()
        try:
            with open(descriptor, "wb") as file:
                file.write(checksum + payload)
            os.replace(temporary, _path(name, processor))
        except BaseException:
            os.unlink(temporary)
            raise
    except (OSError, RuntimeError) as error:
        _warn(_failure("written to", error))
        return
    if checksum[0] % _WRITES_PER_TRIM == 0:
        with suppress(OSError):
            trim()


def describe_folder() -> str:
    try:
        return str(folder())
    except RuntimeError:
        return os.environ.get("FALTUNG_CACHE_DIR") or "the user's cache folder"


def objections(processor: str) -> list[str]:
    """Each reason why kernels in the folder are not used, or new ones are not kept."""
    reasons = []
    for path, status in files():
        reasons.append(_distrust(status) or (None if os.access(path, os.R_OK) else "it has unreadable kernels"))
    try:
        if others := _processors(folder()) - {processor}:
            reasons.append(_foreign(others, processor))
        descriptor, temporary = _new_file()
        try:
            with open(descriptor, "wb") as file:
                file.write(bytes(_CHECKSUM_BYTES))
        finally:
            os.unlink(temporary)
    except (OSError, RuntimeError) as error:
        reasons.append(_failure("written to", error))
    return list(dict.fromkeys(filter(None, reasons)))


def files() -> list[tuple[Path, os.stat_result]]:
    """The cache's files, newest first. Others in the same folder are not ours."""
    found = []
    with suppress(OSError, RuntimeError):
        for path in folder().glob("*" + _SUFFIX):
            with suppress(OSError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime)


def publish() -> None:
    """Let every user read the folder, such as the one who serves from an image that root has built."""
    for path in (folder(), *(path for path, _ in files())):
        path.chmod(0o755 if path.is_dir() else 0o644)


def trim() -> None:
    """Delete the oldest files beyond the limit."""
    room = LIMIT_BYTES
    for path, status in files():
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
