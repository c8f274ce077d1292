"""Telling in microseconds that thousands of dictionaries are untouched, and that objects keep their classes.

Up to Python 3.12, a dictionary has a word that changes whenever it is written to. Python 3.13 still has the word, but
sets an object's attributes without changing it. There and later, every dictionary counts as touched, and the caller
compares its contents.
"""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_WORD = 8
# An object's header ends with its class. In a dictionary, the length and the version follow.
_CLASS, _VERSION = object.__basicsize__ - _WORD, object.__basicsize__ + _WORD


def _version_of(dictionary: dict[Any, Any]) -> int:
    return ctypes.c_uint64.from_address(id(dictionary) + _VERSION).value


def _has_versions() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13) or sys.maxsize < 2**32:
        return False
    probe = {"key": 0}
    before, probe["key"] = _version_of(probe), 1
    return _version_of(probe) > before and ctypes.c_uint64.from_address(id(probe) + _CLASS).value == id(dict)


_HAS_VERSIONS = _has_versions()


class Stamps:
    """Reads the versions of dictionaries and the classes of objects. It keeps all alive, so each word stays valid."""

    def __init__(self, dictionaries: Sequence[dict[Any, Any]], objects: Sequence[Any]) -> None:
        self._kept = dictionaries, objects, list(map(type, objects))
        addresses = sorted({*(id(each) + _VERSION for each in dictionaries), *(id(each) + _CLASS for each in objects)})
        self._words: np.ndarray | None = None
        if _HAS_VERSIONS and addresses:
            self._places = (np.array(addresses, np.intp) - addresses[0]) // _WORD
            span: Any = (ctypes.c_uint64 * 1).from_address(addresses[0])
            self._words = np.lib.stride_tricks.as_strided(np.frombuffer(span, np.uint64), (self._places[-1] + 1,))

    def read(self) -> bytes | None:
        """Equal to an earlier reading only if nothing has been touched since. None if that cannot be told."""
        return None if self._words is None else self._words.take(self._places).tobytes()
