"""Repeated binary dilation or erosion that visits only the neighbours of what has just changed."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from faltung.core.arrays import numpy_address
from faltung.core.dtypes import INT64, UINT8
from faltung.cpu.jit import Index, Kernel, Pointer, routine
from faltung.cpu.runtime.memory import table


@routine
def _search(
    k: Kernel, is_open: Pointer, queue: Pointer, queued: Index, steps: Pointer, count: Index, rounds: Index
) -> None:
    """Close the open elements breadth first, from the `queued` first ones in `queue`, by any of `count` steps."""
    head, tail, left = k.variable(0), k.variable(queued), k.variable(rounds)
    for again in k.loop():
        end = tail.value
        for entry in k.range(head.value, end):
            for step in k.range(count):
                neighbour = queue[entry] + steps[step]
                with k.when(is_open[neighbour] != 0):
                    is_open[neighbour], queue[tail.value] = 0, neighbour
                    tail.value += 1
        head.value, left.value = end, left.value - 1
        again.value = (tail.value > end) & (left.value > 0)


@cache
def _compiled() -> Callable[..., None]:
    return _search.compile(table([], UINT8), table([]), 0, table([]), 0, 0).as_function(*[ctypes.c_int64] * 6)


def reached(frontier: np.ndarray, passable: np.ndarray, steps: np.ndarray, rounds: int) -> np.ndarray:
    """Return the `passable` elements that up to `rounds` steps over such elements lead to from `frontier`.

    Both are bool arrays of one shape, and each row of `steps` is a move along their axes.
    """
    margins = np.abs(steps).max(0).tolist()
    inner = tuple(slice(margin, margin + size) for margin, size in zip(margins, passable.shape, strict=True))
    is_open = np.zeros([size + 2 * margin for margin, size in zip(margins, passable.shape, strict=True)], bool)
    is_open[inner] = frontier
    starts = np.flatnonzero(is_open)
    is_open[inner] = passable
    queue, offsets = np.empty(len(starts) + passable.size, INT64), (steps * is_open.strides).sum(1, INT64)
    queue[: len(starts)] = starts
    _compiled()(numpy_address(is_open), numpy_address(queue), len(starts), numpy_address(offsets), len(offsets), rounds)
    closed: np.ndarray = passable & ~is_open[inner]
    return closed
