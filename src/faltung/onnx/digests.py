"""SHA-256 digests of all that a model is made from, which name it in the cache."""

import hashlib
import io
import os
import threading
from contextlib import suppress
from typing import BinaryIO

from faltung.core.settings import allowed_threads, core_count

# Chunks are hashed apart, so that threads can share a large file. The digest does not depend on their number.
_CHUNK_BYTES, _READ_BYTES, _MOST_THREADS = 2 << 20, 256 << 10, 8


def content_digest(source: str | bytes) -> bytes:
    """Return the digest of some bytes, or of a file's."""
    size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
    chunks: list[bytes | None] = [None] * -(-size // _CHUNK_BYTES)
    numbers = iter(range(len(chunks)))

    def work() -> None:
        with suppress(OSError), _opened(source) as file:
            for number in numbers:
                chunks[number] = _chunk_digest(file, number)

    threads = []
    for _ in range(min(allowed_threads(), core_count(), len(chunks) // 2, _MOST_THREADS) - 1):
        with suppress(RuntimeError):  # No more threads can be started.
            thread = threading.Thread(target=work, name="faltung-digest", daemon=True)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if None in chunks:
        raise OSError("the model cannot be read")
    return hashlib.sha256(b"".join(filter(None, chunks))).digest()


def _opened(source: str | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")


def _chunk_digest(file: BinaryIO, number: int) -> bytes:
    digest = hashlib.sha256()
    file.seek(number * _CHUNK_BYTES)
    for _ in range(_CHUNK_BYTES // _READ_BYTES):
        digest.update(file.read(_READ_BYTES))
    return digest.digest()


def revision(path: str) -> tuple[int, ...] | None:
    """Return what changes whenever a file is written or replaced, or None if there is no such file."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
