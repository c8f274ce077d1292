"""The cache folder, and the kernels in it. Whatever goes wrong with it costs a compilation, and one warning.

Files are replaced whole and never changed, so processes can share them without a lock. Each holds the SHA-256 of its
name and payload, then the payload. A kernel's file is named for the kernel and the processor.
"""

import hashlib
import os
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import BinaryIO

LIMIT_BYTES = 128 << 20
"""Of all kernels."""
HOST_SUFFIX, _KERNEL_SUFFIX = ".host", ".kernel"
_CHECKSUM_BYTES = 32
# Listing the folder is dear, so about one write in this many does it.
_WRITES_PER_TRIM = 128

_warned = False


class CacheError(Exception):
    """The cache cannot be used. Its text is a clause about the folder, such as "it cannot be read"."""


@cache
def _default_folder() -> str:
    import platformdirs

    return platformdirs.user_cache_dir("faltung")


def describe_folder() -> str:
    try:
        return os.path.expanduser(os.environ.get("FALTUNG_CACHE_DIR") or _default_folder())
    except RuntimeError:
        return "~"


def folder() -> str:
    if (path := describe_folder()).startswith("~"):
        raise CacheError("it lies in a home folder that cannot be found")
    return path


def _checksum(name: str, payload: bytes) -> bytes:
    digest = hashlib.sha256(name.encode())
    digest.update(payload)
    return digest.digest()


def _distrust(status: os.stat_result) -> str | None:
    """We execute these files, so nobody else may have been able to write them, but for root, as in an image."""
    if not stat.S_ISREG(status.st_mode):
        return "it has entries that are not plain files"
    if not hasattr(os, "geteuid"):
        return None
    if status.st_uid not in (0, os.geteuid()):
        return f"it has files that belong to user {status.st_uid}, and this process runs as user {os.geteuid()}"
    if status.st_mode & 0o022:
        return f"it has files that other users may write to (mode {status.st_mode & 0o777:o})"
    return None


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o600)


@contextmanager
def reading(name: str) -> Iterator[BinaryIO | None]:
    """Open a file that can be trusted, or give None if there is none. `name` is relative to the folder."""
    try:
        with open(os.path.join(folder(), name), "rb", buffering=0, opener=_without_blocking) as file:
            if reason := _distrust(os.fstat(file.fileno())):
                raise CacheError(reason)
            yield file
    except FileNotFoundError:
        yield None
    except OSError as error:
        raise CacheError(f"it cannot be read ({error.strerror or error})") from error


@contextmanager
def writing(name: str) -> Iterator[BinaryIO]:
    """Open a private file, which takes `name` once it is whole."""
    path = os.path.join(folder(), name)
    temporary = os.path.join(os.path.dirname(path), f"partial_{os.urandom(8).hex()}{_KERNEL_SUFFIX}")
    try:
        for parent in dict.fromkeys((folder(), os.path.dirname(path))):
            os.makedirs(parent, 0o700, exist_ok=True)
        try:
            with open(temporary, "xb", opener=_without_blocking) as file:
                yield file
            os.replace(temporary, path)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
    except OSError as error:
        raise CacheError(f"it cannot be written to ({error.strerror or error})") from error


def read_file(name: str) -> bytes | None:
    """Return a file's payload, or None if the file is missing or damaged."""
    with reading(name) as file:
        checksum, payload = (file.read(_CHECKSUM_BYTES), file.read()) if file else (b"", b"")
    return payload if checksum and checksum == _checksum(name, payload) else None


def write_file(name: str, payload: bytes) -> None:
    with writing(name) as file:
        file.write(_checksum(name, payload))
        file.write(payload)


def warn(reason: object) -> None:
    """Say, once in a process, why the cache is of no use."""
    global _warned
    if not _warned:
        _warned = True
        message = f"faltung plans and compiles again, instead of using its cache in {describe_folder()}: {reason}"
        warnings.warn(f"{message}. FALTUNG_CACHE_DIR can name another folder.", RuntimeWarning, stacklevel=1)


def entries(suffix: str, subfolder: str = "") -> list[os.DirEntry[str]]:
    """List what has this suffix. Anything else in the same folder is not ours."""
    try:
        with os.scandir(os.path.join(folder(), subfolder)) as listing:
            return [entry for entry in listing if entry.name.endswith(suffix)]
    except (OSError, CacheError):
        return []


def _processors() -> set[str]:
    names = [entry.name.split(".") for entry in entries(_KERNEL_SUFFIX)]
    return {parts[1] for parts in names if len(parts) == 3}


def _foreign(others: set[str], processor: str) -> str:
    return f"it has kernels for another processor ({', '.join(sorted(others))}; this is {processor})"


@cache
def _warn_if_foreign(path: str, processor: str) -> None:
    """Machines may share a folder. It is worth a word only to one that finds nothing there for itself."""
    found = _processors()
    if found and processor not in found:
        warn(_foreign(found, processor))


def read(name: str, processor: str) -> bytes | None:
    """Return a kernel, if the cache has a sound one."""
    try:
        if (payload := read_file(f"{name}.{processor}{_KERNEL_SUFFIX}")) is None:
            _warn_if_foreign(folder(), processor)
    except CacheError as error:
        warn(error)
        return None
    return payload


def write(name: str, processor: str, payload: bytes) -> None:
    """Keep a kernel, if the cache will take it."""
    try:
        write_file(f"{name}.{processor}{_KERNEL_SUFFIX}", payload)
    except CacheError as error:
        warn(error)
        return
    if _checksum(name, payload)[0] % _WRITES_PER_TRIM == 0:
        trim()


def files() -> list[tuple[str, os.stat_result]]:
    """Return the path and the status of each kernel, newest first."""
    found = []
    for entry in entries(_KERNEL_SUFFIX):
        with suppress(OSError):
            found.append((entry.path, entry.stat()))
    return sorted(found, key=lambda file: -file[1].st_mtime)


def trim() -> None:
    """Delete the oldest kernels beyond the limit."""
    room = LIMIT_BYTES
    for path, status in files():
        room -= status.st_size
        if room < 0:
            with suppress(OSError):
                os.unlink(path)


def why_unused(processor: str) -> list[str]:
    """Return each reason why kernels in the folder are not used, or new ones are not kept."""
    reasons = []
    for path, status in files():
        reasons.append(_distrust(status) or (None if os.access(path, os.R_OK) else "it has unreadable kernels"))
    if others := _processors() - {processor}:
        reasons.append(_foreign(others, processor))
    probe = f"probe_{os.urandom(8).hex()}{_KERNEL_SUFFIX}"
    try:
        write_file(probe, b"")
        os.unlink(os.path.join(folder(), probe))
    except CacheError as error:
        reasons.append(str(error))
    return list(dict.fromkeys(filter(None, reasons)))


def create_for_all() -> None:
    """Create the folder so that every user may read it, as an image needs. One that exists keeps its mode."""
    try:
        if not os.path.isdir(folder()):
            os.makedirs(folder())
            os.chmod(folder(), 0o755)
    except CacheError as error:
        raise FileNotFoundError(f"the cache in {describe_folder()} cannot be used: {error}") from error


def add_permissions(entry: os.DirEntry[str], permissions: int) -> None:
    """Let more users read an entry, if it is this user's own and no link."""
    status = entry.stat(follow_symlinks=False)
    if hasattr(os, "geteuid") and status.st_uid == os.geteuid() and not entry.is_symlink():
        os.chmod(entry.path, stat.S_IMODE(status.st_mode) | permissions)


def publish() -> None:
    """Let all who can enter the folder read this user's kernels, such as the one who serves from root's image."""
    for entry in (*entries(_KERNEL_SUFFIX), *entries(HOST_SUFFIX)):
        with suppress(FileNotFoundError):
            add_permissions(entry, 0o044)
