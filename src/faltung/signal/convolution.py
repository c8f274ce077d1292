"""Convolutions of two arrays. Each result is a part of the full one."""

import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from faltung.core.allocation import new_array
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import INT64, DType
from faltung.core.errors import ShapeError
from faltung.cpu.filters.unplanned import correlate_small, is_small
from faltung.filters.correlation import correlate_into, correlated
from faltung.filters.inputs import as_numbers, check_type
from faltung.filters.layout import FilterSpec
from faltung.ops.arguments import MAX_RANK, one_of
from faltung.ops.front_ends import is_lazy

_BOUNDARIES = {"fill": "zeros", "pad": "zeros", "wrap": "circular", "circular": "circular"}
_BOUNDARIES |= {"symm": "symmetric", "symmetric": "symmetric"}
Shape: TypeAlias = tuple[int, ...]

_ALGORITHMS = {"auto": "auto", "fft": "auto", "direct": "exact"}
_BACKWARD = (slice(None, None, -1),)
_METHODS, _MODES = tuple(_ALGORITHMS), ("full", "same", "valid")


def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> ArrayLike:
    """Convolve two arrays of equal rank, with zeros beyond their edges.

    `mode` is "full", "same" (the middle of that, in the shape of `in1`) or "valid" (where one array covers the other).
    `method="direct"` uses direct summation; "auto" and "fft" take whichever algorithm is quickest.

    >>> convolve([1, 2, 3], [1, 10])
    array([ 1, 12, 23, 30])
    """
    a, b = samples(in1, "in1"), samples(in2, "in2")
    if a.ndim != b.ndim:
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, but they must have the same number of axes")
    algorithm = _ALGORITHMS[one_of(method, "method", _METHODS)]
    starts, counts = _part_of_full(one_of(mode, "mode", _MODES), a.shape, b.shape)
    if a.ndim == 0:
        return a * b
    dtype = np.promote_types(a.dtype, b.dtype)
    if not (b.size and (a.size or mode == "same")):
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, but mode {mode!r} needs samples in both")
    return convolved_part(a, b, starts, counts, dtype, algorithm) if a.size else a.astype(dtype)


@lru_cache(256)
def _window(
    x: Shape, kernel: Shape, starts: Shape, counts: Shape, algorithm: str
) -> tuple[tuple[slice, ...], FilterSpec]:
    """Return the samples that a part of the full convolution needs, and how they are padded."""
    padding, needed = [], []
    for size, taps, start, count in zip(x, kernel, starts, counts, strict=True):
        first, end = start - (taps - 1), start + count
        padding.append((max(-first, 0), max(end - size, 0)))
        needed.append(slice(max(first, 0), end))
    return tuple(needed), FilterSpec(tuple(padding), algorithm=algorithm)


@lru_cache(256)
def _small_padding(dtype: DType, kernel: Shape, starts: Shape, counts: Shape) -> Shape | None:
    """Return the padding before a part of the full convolution, if that is small enough to need no plan."""
    return (
        tuple(taps - 1 - n for taps, n in zip(kernel, starts, strict=True)) if is_small(dtype, counts, kernel) else None
    )


def convolved_part(
    a: ArrayLike, b: ArrayLike, starts: Shape, counts: Shape, dtype: DType, algorithm: str = "auto", swaps: bool = True
) -> ArrayLike:
    """Return the part of the full convolution that has the shape `counts` and begins at `starts`.

    The kernel is `b`, or if it `swaps`, the smaller array. A NaN in the kernel also meets the other's padding.
    """
    x, kernel = (b, a) if swaps and a.size < b.size else (a, b)
    are_in_memory = type(x) is type(kernel) is np.ndarray
    if 1 in x.shape and dtype.kind in "fc" and algorithm == "auto" and are_in_memory:
        # Where only the kernel has length, its slices are a bank of kernels for the same input.
        banks = [axis for axis, size in enumerate(x.shape) if size == 1 < kernel.shape[axis] == counts[axis]]
        if 0 < len(banks) < x.ndim <= MAX_RANK:
            return _paired_part(x, kernel, starts, counts, dtype, banks)
    if are_in_memory and (before := _small_padding(dtype, kernel.shape, starts, counts)):
        x, kernel, out = x.astype(dtype, copy=False), kernel.astype(dtype, copy=False), np.empty(counts, dtype)
        correlate_small(out, x, _reversed(kernel), before)
        return out
    needed, spec = _window(x.shape, kernel.shape, starts, counts, algorithm)
    return _correlated(x[needed], _reversed(kernel), spec, counts, dtype, a)


def _correlated(
    x: ArrayLike, kernel: ArrayLike, spec: FilterSpec, counts: Shape, dtype: DType, like: ArrayLike
) -> ArrayLike:
    # Bools are counted, so that a result is true if any of its terms is.
    sums = INT64 if dtype.kind == "b" else dtype
    if type(x) is type(kernel) is np.ndarray:
        return correlated(x, kernel, spec, counts, sums).astype(dtype, copy=False)
    return importlib.import_module("faltung.dask").correlate(x, kernel, spec, sums, like).astype(dtype)


def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> ArrayLike:
    """`convolve` with `in2` reversed and conjugated.

    >>> correlate([1, 2, 3], [1, 10], "valid")
    array([21, 32])
    """
    b = _reversed(samples(in2, "in2"))
    return convolve(in1, b.conj() if b.dtype.kind == "c" else b, mode, method)


def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> ArrayLike:
    """`convolve` in floats along `axes`, by default all. The other axes broadcast. It takes the quickest algorithm.

    >>> fftconvolve([[1, 2], [3, 4]], [[1, 10]], axes=1)
    array([[ 1., 12., 20.],
           [ 3., 34., 40.]])
    """
    a, b, mode = samples(in1, "in1"), samples(in2, "in2"), one_of(mode, "mode", _MODES)
    if a.ndim != b.ndim:
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, but they must have the same number of axes")
    if a.ndim == 0 or not (a.size and b.size):
        return a * b if a.ndim == 0 else np.array([])
    dtype = np.result_type(
        *(np.promote_types(each.dtype, "f") if each.dtype.kind in "fc" else float for each in (a, b))
    )
    given = range(a.ndim) if axes is None else np.atleast_1d(axes).tolist()
    if (
        not given
        or not all(type(n) is int and -a.ndim <= n < a.ndim for n in given)
        or len({n % a.ndim for n in given}) < len(given)
    ):
        raise ShapeError(f"axes is {axes!r} but must name some of {a.ndim} axes, each at most once")
    long = [axis for axis in range(a.ndim) if min(a.shape[axis], b.shape[axis]) > 1]
    paired = [axis for axis in long if axis not in {n % a.ndim for n in given}]
    if any(a.shape[axis] != b.shape[axis] for axis in paired):
        raise ShapeError(f"in1 has shape {a.shape} and in2 {b.shape}, which do not broadcast beside axes {axes!r}")
    if mode == "valid":
        _part_of_full(mode, *(tuple(each.shape[axis] for axis in long) for each in (a, b)))
    return _in_pairs(a, b, mode, paired, dtype)


def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> ArrayLike:
    """The same as `fftconvolve`, which works in overlapping blocks wherever that pays."""
    return fftconvolve(in1, in2, mode, axes)


def _in_pairs(a: ArrayLike, b: ArrayLike, mode: str, paired: Sequence[int], dtype: DType) -> ArrayLike:
    """Convolve so that along the `paired` axes each slice of one array meets just that of the other."""
    if paired and (is_lazy(a) or is_lazy(b) or a.ndim > MAX_RANK):
        slices = [(*[slice(None)] * paired[0], slice(n, n + 1)) for n in range(a.shape[paired[0]])]
        return np.concatenate([_in_pairs(a[each], b[each], mode, paired[1:], dtype) for each in slices], paired[0])
    parts = [
        ((0,), (m,)) if axis in paired else _part_of_full(mode, (m,), (n,))
        for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True))
    ]
    starts, counts = (tuple(part[0] for part in side) for side in zip(*parts, strict=True))
    return _paired_part(a, b, starts, counts, dtype, paired) if paired else convolved_part(a, b, starts, counts, dtype)


def _paired_part(
    x: np.ndarray, kernel: np.ndarray, starts: Shape, counts: Shape, dtype: DType, paired: Sequence[int]
) -> np.ndarray:
    """Compute `convolved_part` for each index of the `paired` axes, which become the groups of one convolution."""
    inner = [axis for axis in range(x.ndim) if axis not in paired]

    def stacked(array: np.ndarray) -> np.ndarray:
        shape = [count if axis in paired else array.shape[axis] for axis, count in enumerate(counts)]
        return np.broadcast_to(array, shape).transpose(*paired, *inner).reshape(-1, *(shape[axis] for axis in inner))

    x, kernel = sorted(map(stacked, (x, kernel)), key=lambda each: -each.size)
    part = (tuple(each[axis] for axis in inner) for each in (starts, counts))
    needed, spec = _window(x.shape[1:], kernel.shape[1:], *part, "auto")
    spec, out = spec._replace(padding=((0, 0), *spec.padding), paired=True), new_array(counts, dtype)
    moved = out.transpose(*paired, *inner)
    sums = moved.reshape(-1, *moved.shape[len(paired) :])
    correlate_into(sums, x[(slice(None), *needed)], _reversed(kernel)[::-1], spec)
    if not np.may_share_memory(sums, out):  # The paired axes do not lie together in the result.
        moved[...] = sums.reshape(moved.shape)
    return out


def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> ArrayLike:
    """`convolve` of two matrices. Beyond its edges `in1` has `fillvalue`, or else it is "wrap"ped or "symm"etric.

    >>> convolve2d([[1, 2, 3]], [[1, 1]], "same", "wrap")
    array([[4, 3, 5]])
    """
    return _two_dimensional(samples(in1, "in1"), _reversed(samples(in2, "in2")), mode, boundary, fillvalue, 1)


def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> ArrayLike:
    """`convolve2d` with `in2` reversed and conjugated. For an even size, "same" starts one sample later."""
    b = samples(in2, "in2")
    return _two_dimensional(samples(in1, "in1"), b.conj() if b.dtype.kind == "c" else b, mode, boundary, fillvalue, 0)


def _two_dimensional(x: ArrayLike, kernel: ArrayLike, mode: str, boundary: str, fill: Any, earlier: int) -> ArrayLike:
    if not x.ndim == kernel.ndim == 2 or not (x.size and kernel.size):
        raise ShapeError(f"in1 has shape {x.shape} and in2 {kernel.shape}, but both must be matrices with samples")
    dtype, border = (
        np.promote_types(x.dtype, kernel.dtype),
        _BOUNDARIES[one_of(boundary, "boundary", tuple(_BOUNDARIES))],
    )
    starts, counts = _part_of_full(one_of(mode, "mode", _MODES), x.shape, kernel.shape)
    starts = tuple((taps - earlier) // 2 for taps in kernel.shape) if mode == "same" else starts
    fill = np.asarray(fill if border == "zeros" else 0)
    if fill.size != 1 or fill.dtype.kind not in "biufc" or (fill.dtype.kind == "c" and dtype.kind != "c"):
        raise ShapeError(f"fillvalue is {fill!r} but must be one number that {dtype} can hold")
    if mode == "valid" or (border == "zeros" and not fill.any()):
        return convolved_part(x, _reversed(kernel), starts, counts, dtype, "auto")
    spec = _window(x.shape, kernel.shape, starts, counts, "auto")[1]
    return _correlated(x, kernel, spec._replace(mode=border, fill=fill.astype(dtype).item()), counts, dtype, x)


def samples(array: Any, name: str) -> ArrayLike:
    """Return an argument as an ndarray or a Dask array, of a type that the filters take."""
    if type(array) is np.ndarray or not is_lazy(array):
        return as_numbers(array, name)
    importlib.import_module("faltung.dask").check(array, None, name)
    return array.astype(check_type(array.dtype, name))


def _reversed(array: ArrayLike) -> ArrayLike:
    return array[_BACKWARD * array.ndim] if array.ndim else array


@lru_cache(256)
def _part_of_full(mode: str, a: Shape, b: Shape) -> tuple[Shape, Shape]:
    """Return where the result starts in the full convolution of these shapes, and its shape."""
    pairs = list(zip(a, b, strict=True))
    if mode == "full":
        return (0,) * len(a), tuple(m + n - 1 for m, n in pairs)
    if mode == "same":
        return tuple((n - 1) // 2 for n in b), a
    if any(m < n for m, n in pairs) and any(m > n for m, n in pairs):
        raise ShapeError(f'in1 has shape {a} and in2 {b}, but mode "valid" needs one to cover the other on every axis')
    return tuple(min(m, n) - 1 for m, n in pairs), tuple(abs(m - n) + 1 for m, n in pairs)
