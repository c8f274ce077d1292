"""Digests of the library's own code, so that nothing that another version has cached is used."""

import hashlib
import os
import sys
from collections.abc import Iterator
from functools import cache

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


@cache
def source_digest(subpackage: str) -> bytes:
    """Return a digest that changes with the code of a subpackage, such as "cpu"."""
    digest, paths = hashlib.sha256(), list(_files(os.path.join(_PACKAGE, subpackage)))
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.digest() if paths else _archive_digest()


def _files(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (os.path.join(parent, name) for name in sorted(names) if name.endswith((".py", ".pyc")))


@cache
def _archive_digest() -> bytes:
    """A package that has no files of its own lies in a zip archive, or is frozen into the program."""
    archive = getattr(__spec__.loader, "archive", None) or sys.executable
    with open(archive, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
