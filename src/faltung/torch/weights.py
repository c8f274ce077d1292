"""Telling whether weights have been written to, by whatever way, since something was made from them.

A storage that is marked copy-on-write loses the mark when anything asks to write to it, and asking for the mark costs
next to nothing. Memory that others could write to without asking takes no mark. If it is mapped from a file, the
system knows which pages have been written to. Any other is summed in every call.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from faltung.core.dtypes import parse_dtype
from faltung.torch import internals
from faltung.torch.mapped_files import MappedFile, files_behind

# Words this far apart share a sum. It is a prime, so that filters which change places do not keep their sums.
_SUMS = 1021


class _Mark:
    """One spell of a storage as copy-on-write. Whoever marks the storage again ends it, for all who hold it."""

    __slots__ = ("holds",)

    def __init__(self, holds: bool) -> None:
        self.holds = holds


_marks: weakref.WeakKeyDictionary[Any, _Mark] = weakref.WeakKeyDictionary()
_holds = attrgetter("holds")


def _mark(tensor: Tensor, sharers: int) -> _Mark:
    """Mark a tensor's storage, if it can be. `sharers` is the number of tensors that are known to lie in it."""
    storage = tensor.untyped_storage()
    if mark := _marks.get(storage):
        if mark.holds and internals.is_copy_on_write(tensor):
            return mark
        mark.holds = False
    mark = _marks[storage] = _Mark(internals.mark_copy_on_write(tensor, sharers))
    return mark


def _checksum(tensor: Tensor) -> bytes:
    """Sum a tensor's bytes from its first element to its last, on PyTorch's threads."""
    size = _extent(tensor)
    if size < 4 * 8 * _SUMS:
        return bytes(_memory(tensor, size))
    memory, start = _memory(tensor, size), -internals.address(tensor) % 8
    rows = ((size - start) // (8 * _SUMS) - 1) | 1  # An even number of changes of sign would cancel.
    words = torch.frombuffer(memory, dtype=torch.int64, offset=start, count=rows * _SUMS)
    sums = words.view(rows, _SUMS).sum(0).numpy().tobytes()
    return bytes(memory[:start] + sums + memory[start + rows * 8 * _SUMS :])


class WeightWatch:
    """Watches tensors on the CPU without keeping them alive. `on_release` is called when one's memory is freed."""

    def __init__(self, tensors: Sequence[Tensor], on_release: Callable[[Any], None]) -> None:
        storages = [tensor.untyped_storage() for tensor in tensors]
        self._storages = [weakref.ref(storage, on_release) for storage in storages]
        sharers: dict[int, set[int]] = {}
        for tensor, storage in zip(tensors, storages, strict=True):
            sharers.setdefault(id(storage), set()).add(id(tensor))
        self._sharers = [len(sharers[id(storage)]) for storage in storages]
        self._addresses = list(map(internals.address, tensors))
        self._marks = list(map(_mark, tensors, self._sharers))
        self._checksums = list(map(_checksum, tensors))
        self._mapped: defaultdict[MappedFile, dict[int, slice]] = defaultdict(dict)
        """For each file, the pages of each tensor in it, by the tensor's position."""
        unmarked = [position for position, mark in enumerate(self._marks) if not mark.holds]
        spans = [(self._addresses[each], self._addresses[each] + _extent(tensors[each])) for each in unmarked]
        for position, span, file in zip(unmarked, spans, files_behind(spans), strict=True):
            if file:
                self._mapped[file][position] = file.pages(*span)
        in_files = {position for pages in self._mapped.values() for position in pages}
        self._is_in_memory = [position not in in_files for position in range(len(tensors))]

    def changed(self, tensors: Sequence[Tensor]) -> list[int]:
        """The positions of the tensors that differ from the watched ones, whose shapes, strides and types they have."""
        addresses = list(map(internals.address, tensors))
        if addresses != self._addresses:
            return [position for position, address in enumerate(addresses) if address != self._addresses[position]]
        suspects: list[int] = []
        marks, marked = compress(self._marks, self._is_in_memory), compress(tensors, self._is_in_memory)
        if not (all(map(_holds, marks)) and all(map(internals.is_copy_on_write, marked))):
            suspects += compress(range(len(tensors)), self._is_in_memory)
        for file, pages in self._mapped.items():
            if (written := file.written_pages()) is None or written.any():
                suspects += [position for position in pages if written is None or written[pages[position]].any()]
        return [position for position in suspects if self._was_written(position, tensors[position])]

    def _was_written(self, position: int, tensor: Tensor) -> bool:
        if self._marks[position].holds and internals.is_copy_on_write(tensor):
            return False
        if tensor.untyped_storage() is not self._storages[position]():
            return True
        mark = _mark(tensor, self._sharers[position])
        if _checksum(tensor) != self._checksums[position]:
            return True
        self._marks[position] = mark
        return False


def _extent(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _memory(tensor: Tensor, size: int) -> Any:
    return (ctypes.c_char * size).from_address(internals.address(tensor))


def borrowed(tensor: Tensor) -> np.ndarray:
    """A tensor's memory as an array that does not own it. Unlike `Tensor.numpy`, it leaves the storage as it is."""
    dtype = np.dtype(bool) if tensor.dtype is torch.bool else parse_dtype(tensor.dtype, "weight")
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tuple(tensor.shape), dtype, _memory(tensor, _extent(tensor)), 0, strides)
