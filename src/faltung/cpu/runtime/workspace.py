"""Scratch memory: one grow-only buffer for each calling thread, which its helpers share."""

import threading
import weakref
from typing import Any, NamedTuple

from faltung.core.allocation import aligned_bytes
from faltung.core.arrays import numpy_address


class Block(NamedTuple):
    words: Any
    address: int
    size: int


def new_block(size: int) -> Block:
    memory = aligned_bytes(-(-size // 8) * 8)
    return Block(memory.data.cast("q"), numpy_address(memory), size)


_EMPTY = Block(None, 0, 0)


class _Holder:
    block = _EMPTY
    lent: Block | None = None

    def borrow(self, size: int) -> Block:
        """At least `size` bytes. A signal handler that calls us in the middle of a call gets a block of its own."""
        if self.lent is not None:
            return new_block(size)
        block = self.block
        if block.size < size:
            self.block = block = _EMPTY
            self.block = block = new_block(size)
        self.lent = block
        return block

    def give_back(self, block: Block) -> None:
        if self.lent is block:
            self.lent = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.holder = _Holder()
        _holders.add(weakref.ref(self.holder, _holders.discard))


_holders: set[weakref.ref[_Holder]] = set()
local = _Local()


def _live_holders() -> list[_Holder]:
    return [holder for reference in _holders.copy() if (holder := reference())]


def held_bytes() -> int:
    return sum(holder.block.size for holder in _live_holders())


def release() -> None:
    for holder in _live_holders():
        holder.block, holder.lent = _EMPTY, None
