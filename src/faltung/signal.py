"""`convolve` and `correlate` of `scipy.signal`, with its signatures, centring and result types."""

import importlib
from typing import Any

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import Array
from faltung.core.dtypes import INT64
from faltung.core.errors import ShapeError
from faltung.ops.arguments import one_of
from faltung.ops.filter_layout import Window
from faltung.ops.filters import as_numbers, check_type, correlate_into
from faltung.ops.fronts import is_lazy

__all__ = ["convolve", "correlate"]

_ALGORITHMS = {"auto": "auto", "fft": "auto", "direct": "exact"}
_METHODS, _MODES = tuple(_ALGORITHMS), ("full", "same", "valid")


def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Convolve two arrays of equal rank, with zeros beyond their edges.

    `mode` is "full", "same" (the middle of that, in the shape of `in1`) or "valid" (where one array covers the other).
    `method="direct"` computes the defining sums; "auto" and "fft" take whichever algorithm is quickest.

    >>> convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    a, b = _samples(in1, "in1"), _samples(in2, "in2")
    if a.ndim != b.ndim:
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, but they must have the same number of axes")
    algorithm = _ALGORITHMS[one_of(method, "method", _METHODS)]
    starts, counts = _part_of_full(one_of(mode, "mode", _MODES), a.shape, b.shape)
    if a.ndim == 0:
        return a * b
    dtype = np.promote_types(a.dtype, b.dtype)
    if not (b.size and (a.size or mode == "same")):
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, but mode {mode!r} needs samples in both")
    if not a.size:
        return a.astype(dtype)

    x, kernel = (a, b) if a.size >= b.size else (b, a)
    padding, needed = [], []
    for size, taps, start, count in zip(x.shape, kernel.shape, starts, counts, strict=True):
        first, end = start - (taps - 1), start + count
        padding.append((max(-first, 0), max(end - size, 0)))
        needed.append(slice(max(first, 0), end))
    # Bools are counted, so that a result is true if any of its terms is.
    sums, window = INT64 if dtype.kind == "b" else dtype, Window(tuple(padding), algorithm=algorithm)
    x, kernel = x[tuple(needed)], _reversed(kernel)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return correlate_into(new_array(counts, sums), x, kernel, window).astype(dtype, copy=False)
    return importlib.import_module("faltung.dask").correlate(x, kernel, window, sums, like=a).astype(dtype)


def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """`convolve` with `in2` reversed and conjugated.

    >>> correlate([1, 2, 3], [1, 10], "valid")
    array([21, 32])
    """
    b = _reversed(_samples(in2, "in2"))
    return convolve(in1, b.conj() if b.dtype.kind == "c" else b, mode, method)


def _samples(array: Any, name: str) -> Array:
    if type(array) is np.ndarray or not is_lazy(array):
        return as_numbers(array, name)
    importlib.import_module("faltung.dask").check(array, None, name)
    return array.astype(check_type(array.dtype, name))


def _reversed(array: Array) -> Array:
    return array[(slice(None, None, -1),) * array.ndim] if array.ndim else array


def _part_of_full(mode: str, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[list[int], list[int]]:
    """Where the result starts in the full convolution of these shapes, and its shape."""
    pairs = list(zip(a, b, strict=True))
    if mode == "full":
        return [0] * len(a), [m + n - 1 for m, n in pairs]
    if mode == "same":
        return [(n - 1) // 2 for n in b], list(a)
    if any(m < n for m, n in pairs) and any(m > n for m, n in pairs):
        raise ShapeError(f'in1 has shape {a} and in2 {b}, but mode "valid" needs one to cover the other on every axis')
    return [min(m, n) - 1 for m, n in pairs], [abs(m - n) + 1 for m, n in pairs]
