"""Scratch memory: one grow-only buffer for each calling thread, which its helpers share."""

import threading
import weakref
from typing import NamedTuple

from faltung.core.allocation import aligned_bytes
from faltung.core.arrays import Array, numpy_address


class Block(NamedTuple):
    memory: Array
    address: int
    size: int


def new_block(size: int) -> Block:
    memory = aligned_bytes(size)
    return Block(memory, numpy_address(memory), size)


_EMPTY = Block(None, 0, 0)


class _Holder:
    block = _EMPTY


class _Local(threading.local):
    def __init__(self) -> None:
        self.holder = _Holder()
        _holders.add(weakref.ref(self.holder, _holders.discard))


_holders: set[weakref.ref[_Holder]] = set()
_local = _Local()


def reserve(size: int) -> Block:
    """This thread's workspace, of at least `size` bytes. It stays valid while the caller holds it."""
    holder = _local.holder
    block = holder.block
    if block.size < size:
        holder.block = block = _EMPTY
        holder.block = block = new_block(size)
    return block


def _live_holders() -> list[_Holder]:
    return [holder for reference in _holders.copy() if (holder := reference())]


def held_bytes() -> int:
    return sum(holder.block.size for holder in _live_holders())


def release() -> None:
    for holder in _live_holders():
        holder.block = _EMPTY
