"""Small correlations, by one routine for each type, rank and padding mode, which takes all sizes at run time.

Planning a call takes milliseconds, and even finding its plan takes longer than a few thousand products. So these are
summed at once on the calling thread: the whole input is padded into scratch, and correlated there as one flat row.
"""

import ctypes
import itertools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from faltung.core.arrays import numpy_address
from faltung.core.dtypes import FLOAT32, FLOAT64, INT64, DType
from faltung.core.filters import PassKind
from faltung.cpu.filters.passes import joiner
from faltung.cpu.filters.patch import RowPacking, pack_rows
from faltung.cpu.jit import Index, Kernel, Known, Pointer, Value, convert, dot, minimum, routine
from faltung.cpu.micro.copy import View, fill, plan_route
from faltung.cpu.micro.dot import PLAIN
from faltung.cpu.micro.gemm import KC
from faltung.cpu.runtime.memory import table

_TYPES, _MOST_AXES = {FLOAT32, FLOAT64, INT64}, 3
# Up to this many bytes of samples times taps, a plan and its threads would save no more than they cost.
_MOST_WORK = 1 << 24
# Packing and storing a sample cost as much as this many taps.
_COPY_TAPS = 24
_TILE = 8
# Room behind the patch for a tile of the widest vectors, in words.
_SLACK_WORDS = (_TILE + 1) * 8
# A route that is planned for this stride and length serves any.
_ANY = 1 << 20
_pack_addresses = struct.Struct("4Q").pack


def _list_taps(
    k: Kernel, weights: View, counts: Sequence[Index], patch: View, keeps_zeros: Value, taps: Pointer
) -> Value:
    """Write each tap's offset in the patch and its weight to two words of `taps`, and return the number of words."""
    listed = k.variable(0)
    for indices in k.grid(counts):
        entry, weight = taps + listed.value, weights.at(*indices).pointer[0]
        entry[0], (entry + 1).cast(weight.dtype)[0] = dot(indices, patch.strides), weight
        listed.value += 2 * convert((weight != 0) | keeps_zeros, INT64)
    return listed.value


@routine
def _sum_in_place(k: Kernel, averages: bool, patch: Pointer, length: Index, taps: Pointer, words: Index) -> None:
    """Replace each sample by the sum over the window that starts at it, adding the taps in parts for accuracy.

    If it `averages`, all weights are equal, and the sum is divided by their total.
    """
    lanes = k.lanes(patch.dtype)
    for at in k.range(0, length, _TILE * lanes, nonempty=True):
        totals = k.zeros(_TILE, 1, patch.dtype)
        for first in k.range(0, words, 2 * KC):
            sums = k.zeros(_TILE, 1, patch.dtype)
            for tap in k.range(first, minimum(first + 2 * KC, words), 2, nonempty=True):
                samples, weight = patch + (at + taps[tap]), (taps + (tap + 1)).cast(patch.dtype).broadcast()
                for cell in sums:
                    sums[cell] = PLAIN[patch.dtype].add(sums[cell], samples.vector(cell[0] * lanes), weight)
            for cell in sums:
                totals[cell] += sums[cell]
        for cell in totals:
            if averages:
                totals[cell] /= (taps + 1).cast(patch.dtype).broadcast() * convert(k.index(words // 2), patch.dtype)
            patch[at + cell[0] * lanes] = totals[cell]


@routine
def _join_in_place(k: Kernel, kind: PassKind, patch: Pointer, length: Index, taps: Pointer, words: Index) -> None:
    """Replace each sample by the maximum or the minimum of the window that starts at it."""
    for at in k.range(0, length, k.lanes(patch.dtype), nonempty=True):
        extreme = k.variable(patch.vector(at + taps[0]))
        for tap in k.range(2, words, 2):
            extreme.value = joiner(kind)(extreme.value, patch.vector(at + taps[tap]))
        patch[at] = extreme.value


def _store(k: Kernel, out: View, patch: View, outputs: Sequence[Index]) -> None:
    (*outer, length), lanes = outputs, k.lanes(out.pointer.dtype)
    for indices in k.grid(outer):
        target, sums = out.at(*indices).pointer, patch.at(*indices).pointer
        for case in k.cases((out.strides[-1] == 1) & (length >= lanes), True):
            for at in k.cover(length, 1 if case else lanes):
                target[at * out.strides[-1]] = sums[at] if case else sums.vector(at)


@routine
def _correlate(
    k: Kernel,
    kind: PassKind,
    dtype: DType,
    rank: int,
    mode: str,
    has_dense_rows: bool,
    words: Pointer,
    addresses: Pointer,
) -> None:
    """Take the sizes as `_prepared` packs them, and the addresses of the result, the input, the weights and scratch."""
    positions = itertools.count(1)

    def read(count: int) -> list[Value]:
        return [words[next(positions)] for _ in range(count)]

    (keeps_zeros, pairs), pair_strides = read(2), read(3)
    before, outputs, sizes, counts, *byte_strides = (read(rank) for _ in range(7))
    spans, taps = [n + count - 1 for n, count in zip(outputs, counts, strict=True)], k.pointer(addresses[3], INT64)
    border = taps + 2 * math.prod(counts)
    patch = View((border + 2 * spans[-1]).cast(dtype), tuple(math.prod(spans[n + 1 :]) for n in range(rank)))
    route = plan_route([_ANY, 1], [(1, 1), (1 if has_dense_rows else _ANY, 1)], [False, True], follow=1)
    for pair in k.range(pairs, nonempty=True):
        out, x, weights = (
            View(
                k.pointer(addresses[n] + pair * pair_strides[n], dtype),
                tuple(stride // dtype.itemsize for stride in strides),
            )
            for n, strides in enumerate(byte_strides)
        )
        # Rows are packed with an outer axis and one of channels.
        source, target = (View(view.pointer, (0, *view.strides, 1)) for view in (x, patch))
        rows = RowPacking(
            source, target, (1, *sizes), (mode,) * (rank + 1), Known(1), route, None, words.cast(dtype), border
        )
        pack_rows(k, rows, (0, *(-amount for amount in before)), (1, *spans))
        fill(k, patch.pointer + math.prod(spans), _TILE * k.lanes(dtype), k.constant(0, dtype))
        listed = _list_taps(k, weights, counts, patch, keeps_zeros != 0, taps)
        length = dot([n - 1 for n in outputs], patch.strides) + 1
        if kind in ("maximum", "minimum"):
            _join_in_place(k, kind, patch.pointer, length, taps, listed)
        else:
            _sum_in_place(k, kind == "add", patch.pointer, length, taps, listed)
        _store(k, out, patch, outputs)


@cache
def _compiled(
    kind: PassKind, dtype: DType, rank: int, mode: str, has_dense_rows: bool
) -> Callable[[bytes, bytes], None]:
    code = _correlate.compile(kind, dtype, Known(rank), mode, has_dense_rows, table([]), table([]))
    return code.as_function(ctypes.c_char_p, ctypes.c_char_p)


@lru_cache(256)
def _prepared(
    kind: PassKind,
    dtype: DType,
    before: tuple[int, ...],
    mode: str,
    fill: Any,
    keeps_zeros: bool,
    paired: bool,
    *layouts: tuple[int, ...],
) -> tuple[Callable[[bytes, bytes], None], bytes, int] | None:
    """Return the routine, its sizes and the words of its scratch, or None if any strides split elements.

    `layouts` are the shapes of the result, the input and the weights, and then their strides.
    """
    if math.gcd(*layouts[3], *layouts[4], *layouts[5]) % dtype.itemsize:
        return None
    pairs = (layouts[0][0], *(strides[0] for strides in layouts[3:])) if paired else (1, 0, 0, 0)
    if paired:
        before, layouts = before[1:], tuple(each[1:] for each in layouts)
    (outputs, _, taps, _, strides, _), words = layouts, (keeps_zeros, *pairs, *before, *itertools.chain(*layouts))
    scratch = 2 * (math.prod(taps) + outputs[-1] + taps[-1]) + math.prod(map(operator.add, outputs, taps))
    sizes = struct.pack(f"{'q' if dtype == INT64 else dtype.char}{len(words)}q", fill, *words)
    return _compiled(kind, dtype, len(taps), mode, strides[-1] == dtype.itemsize), sizes, scratch + _SLACK_WORDS


@lru_cache(256)
def is_small(dtype: DType, outputs: tuple[int, ...], taps: tuple[int, ...]) -> bool:
    """Whether `correlate_small` takes this type, and is the quickest way for a result and a kernel of these shapes."""
    spans = products = 1
    for count, length in zip(outputs, taps, strict=True):
        spans *= count + length - 1
        products *= length
    return (
        spans * (products + _COPY_TAPS) * dtype.itemsize <= _MOST_WORK
        and dtype in _TYPES
        and 0 < len(taps) <= _MOST_AXES
    )


def correlate_small(
    out: np.ndarray,
    x: np.ndarray,
    weights: np.ndarray,
    before: tuple[int, ...],
    mode: str = "zeros",
    fill: Any = 0,
    keeps_zeros: bool = True,
    paired: bool = False,
    kind: PassKind = "weighted",
) -> None:
    """Correlate arrays of one type and rank that are not empty. A zero weight spreads NaN only if it `keeps_zeros`.

    Weights of type uint16 are fractions of 65536.
    If the arrays are `paired`, each slice of `x` along the first axis has that slice of the weights as its kernel.
    The `kind` "add" gives the mean under equal weights; "maximum" and "minimum" take the weights as a footprint.
    """
    layouts = out.shape, x.shape, weights.shape, out.strides, x.strides, weights.strides
    if prepared := _prepared(kind, x.dtype, before, mode, fill, keeps_zeros, paired, *layouts):
        function, sizes, words = prepared
        scratch = np.empty(words, INT64)
        addresses = numpy_address(out), numpy_address(x), numpy_address(weights), numpy_address(scratch)
        function(sizes, _pack_addresses(*addresses))
    else:
        sums = np.empty(out.shape, out.dtype)
        correlate_small(sums, x.copy(), weights.copy(), before, mode, fill, keeps_zeros, paired, kind)
        out[...] = sums
