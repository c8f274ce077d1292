"""Arrays with any strides, laid against pages that may not be touched: one element too far ends the process."""

import ctypes
import mmap
import sys

import numpy as np

VIEWS = ("contiguous", "channels_last", "sliced", "sliced_last", "permuted", "reversed", "scattered")
# All ones is NaN in every float type, so a gap that is read shows in the result.
_POISON = 0xFF


def _protect(memory, readable=False):
    start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    if sys.platform == "win32":
        assert ctypes.windll.kernel32.VirtualProtect(start, size, 2 if readable else 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert not ctypes.CDLL(None).mprotect(start, size, mmap.PROT_READ if readable else 0)


def view_strides(shape, view, rng):
    """Strides, in elements, of one of `VIEWS`."""
    order = list(range(len(shape)))
    if view in ("channels_last", "sliced_last") and len(shape) > 2:
        order = [0, *order[2:], 1]
    elif view in ("permuted", "scattered"):
        rng.shuffle(order)
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        if view == "scattered" and step < 10**6:
            step *= int(rng.integers(1, 3))
        strides[axis] = -step if view in ("reversed", "scattered") and rng.random() < 0.5 else step
        step *= max(shape[axis], 1) + (int(rng.integers(3)) if view in ("sliced", "sliced_last", "scattered") else 0)
    return strides


class Guarded:
    """`array` holds `values`, and its last byte (or its first) lies next to a guard page. Gaps are poisoned."""

    def __init__(self, values, strides=None, *, at_end=True, writable=False):
        values = np.asarray(values)
        strides = view_strides(values.shape, "contiguous", None) if strides is None else strides
        strides = [stride * values.itemsize for stride in strides]
        reaches = [max(size - 1, 0) * stride for size, stride in zip(values.shape, strides, strict=True)]
        span, page = sum(map(abs, reaches)) + values.itemsize, mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, -(-span // page) * page + 2 * page), np.uint8)
        self._memory = whole[page:-page]
        self._memory[:] = _POISON
        self._offset = (self._memory.size - span if at_end else 0) - sum(min(reach, 0) for reach in reaches)
        self.array = np.ndarray(values.shape, values.dtype, self._memory, self._offset, strides)
        self.array[...] = values
        _protect(whole[:page])
        _protect(whole[-page:])
        if not writable:
            self.array.flags.writeable = False
            _protect(self._memory, readable=True)

    def assert_gaps_untouched(self):
        memory, array = self._memory.copy(), self.array
        np.ndarray((*array.shape, array.itemsize), np.uint8, memory, self._offset, (*array.strides, 1))[...] = _POISON
        assert (memory == _POISON).all(), "bytes between or beside the elements were written"


def guarded(values, view="contiguous", *, at_end=True, writable=False, seed=0):
    """A copy of `values` against a guard page, laid out as one of `VIEWS`."""
    strides = view_strides(np.shape(values), view, np.random.default_rng(seed))
    return Guarded(values, strides, at_end=at_end, writable=writable).array
