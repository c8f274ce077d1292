"""A transform of real blocks, under which their negacyclic convolution is a product of spectra.

A block of 2n numbers is a polynomial modulo z^2n + 1. With its halves as real and imaginary parts, it is that
polynomial modulo z^n - i, which loses nothing. Each level splits every remainder modulo z^m - c into `radix`
remainders modulo z^(m / radix) - r, one for each root r of c, until they are single numbers. Their order does not
matter to a product, so nothing is ever sorted.
"""

import cmath
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from faltung.core.dtypes import DType
from faltung.cpu.jit import Index, Kernel, Pointer, Value, current_target, maximum, routine, where
from faltung.cpu.runtime.memory import table

_RADICES = (4, 2)
# Real and imaginary parts of this many bytes each stay in the first-level cache through all their later levels.
_CHUNK_BYTES = 8 << 10
# Half a page between the real and the imaginary parts keeps them out of each other's cache sets.
_GAP_BYTES = 2 << 10

Level = IntEnum("Level", "RADIX LENGTH SHIFT TWIDDLES", start=0)


@dataclass(frozen=True, eq=False)
class Complex:
    """A vector of complex numbers."""

    real: Value
    imag: Value

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def swapped(self) -> "Complex":
        """i times the conjugate. Swapping before and after a step runs that step with conjugate factors."""
        return Complex(self.imag, self.real)


class SplitComplex(NamedTuple):
    """Complex numbers in memory."""

    real: Pointer
    imag: Pointer

    def at(self, offset: Index) -> "SplitComplex":
        return SplitComplex(self.real + offset, self.imag + offset)

    def load(self, offset: Index) -> Complex:
        return Complex(self.real.vector(offset), self.imag.vector(offset))

    def store(self, offset: Index, value: Complex) -> None:
        self.real[offset], self.imag[offset] = value.real, value.imag


class Transform(NamedTuple):
    points: Index
    """The complex numbers of a spectrum; a block has twice as many real ones."""
    pitch: Index
    """From a spectrum's real parts to its imaginary ones."""
    chunk: Index
    depth: Index
    levels: Pointer
    twiddles: Pointer
    lane_twiddles: Pointer

    @property
    def size(self) -> Index:
        return 2 * self.points

    @property
    def spectrum_size(self) -> Index:
        return 2 * self.pitch

    def planes(self, spectrum: Pointer) -> SplitComplex:
        return SplitComplex(spectrum, spectrum + self.pitch)


def smallest_size(dtype: DType) -> int:
    """A square of vectors, and no less than the steps in which a block is surveyed."""
    return max(2 * current_target().lanes(dtype) ** 2, 64)


@lru_cache(maxsize=16)
def plan_transform(size: int, dtype: DType) -> Transform:
    """For blocks of `size` real numbers, a power of two."""
    lanes, points = current_target().lanes(dtype), size // 2
    halvings = (points // lanes).bit_length() - 1
    angles, length = np.array([math.pi / 2]), points
    levels, twiddles = [], np.empty(0)
    for radix in [2] * (halvings % 2) + [4] * (halvings // 2):
        levels.append((radix, length, length.bit_length() - 1, twiddles.size))
        twiddles = np.append(twiddles, _root_powers(angles, radix))
        angles, length = (angles[:, None] + 2 * math.pi * np.arange(radix)).ravel() / radix, length // radix
    by_lane = _root_powers(angles, lanes).reshape(-1, lanes, 2 * (lanes - 1)).transpose(0, 2, 1)
    gap = _GAP_BYTES // dtype.itemsize
    pitch = points + gap * (points > gap)
    chunk = min(points, _CHUNK_BYTES // dtype.itemsize)
    return Transform(points, pitch, chunk, len(levels), table(levels), table(twiddles, dtype), table(by_lane, dtype))


def _root_powers(angles: np.ndarray, radix: int) -> np.ndarray:
    """For each c = exp(i angle), the powers 1 to `radix - 1` of its first root, as real and imaginary parts."""
    return np.exp(1j * np.outer(angles / radix, np.arange(1, radix))).view(np.float64)


def _evaluate(terms: Sequence[Complex]) -> list[Complex]:
    """The polynomial with these coefficients, at each root of unity in turn."""
    if len(terms) == 1:
        return list(terms)
    low, high = [], []
    for number, (even, odd) in enumerate(zip(_evaluate(terms[::2]), _evaluate(terms[1::2]), strict=True)):
        if 4 * number == len(terms):
            low.append(Complex(even.real - odd.imag, even.imag + odd.real))
            high.append(Complex(even.real + odd.imag, even.imag - odd.real))
            continue
        if number:
            root = cmath.exp(2j * math.pi * number / len(terms))
            odd *= Complex(odd.real.matched(root.real)[1], odd.real.matched(root.imag)[1])
        low.append(even + odd)
        high.append(even - odd)
    return low + high


def _twist(terms: Sequence[Complex], twiddles: Iterable[Complex]) -> list[Complex]:
    return [terms[0], *(term * twiddle for term, twiddle in zip(terms[1:], twiddles, strict=True))]


def _butterfly(terms: Sequence[Complex], twiddles: Iterable[Complex], inverse: bool) -> list[Complex]:
    """Split one remainder into several, or merge them into that one times their number."""
    if not inverse:
        return _evaluate(_twist(terms, twiddles))
    return [term.swapped() for term in _twist(_evaluate([term.swapped() for term in terms]), twiddles)]


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors, by exchanging ever wider parts between pairs of them."""
    lanes, width = len(rows), 1
    while width < lanes:
        lower = [lane - width + lanes if lane & width else lane for lane in range(lanes)]
        upper = [pick + width for pick in lower]
        rows = [rows[i & ~width].shuffle(upper if i & width else lower, rows[i | width]) for i in range(lanes)]
        width *= 2
    return rows


def _across_vectors(
    k: Kernel,
    transform: Transform,
    level: Pointer,
    source: SplitComplex,
    target: SplitComplex,
    span: Sequence[Value],
    inverse: bool,
) -> None:
    """One level, for the remainders within `span`. Their parts are whole vectors, which share their twiddles."""
    length, lanes = level[Level.LENGTH], k.lanes(source.real.dtype)
    for case in k.cases(level[Level.RADIX] == _RADICES[0], True):
        radix = _RADICES[case]
        part = length >> (radix.bit_length() - 1)
        sources, targets = ([planes.at(part * number) for number in range(radix)] for planes in (source, target))
        roots, shift = transform.twiddles + level[Level.TWIDDLES], level[Level.SHIFT]
        for start in k.range(span[0], span[1], length, nonempty=True):
            powers = roots + (start >> shift) * (2 * (radix - 1))
            twiddles = [Complex(powers.broadcast(2 * n), powers.broadcast(2 * n + 1)) for n in range(radix - 1)]
            for at in k.range(start, start + part, lanes, nonempty=True):
                terms = _butterfly([planes.load(at) for planes in sources], twiddles, inverse)
                for planes, term in zip(targets, terms, strict=True):
                    planes.store(at, term)


def _within_vectors(k: Kernel, transform: Transform, spectrum: SplitComplex, start: Value, inverse: bool) -> None:
    """A chunk's last level. Each remainder is one vector, so a square of them is transposed to give each a lane."""
    lanes = k.lanes(spectrum.real.dtype)
    for at in k.range(start, start + transform.chunk, lanes * lanes, nonempty=True):
        square = spectrum.at(at)
        powers = transform.lane_twiddles + (at >> (lanes.bit_length() - 1)) * (2 * (lanes - 1))
        # Registers are short here, so each twiddle is loaded as it is used, and one plane is transposed at a time.
        twiddles = map(SplitComplex(powers, powers + lanes).load, range(0, 2 * lanes * (lanes - 1), 2 * lanes))
        rows = range(0, lanes * lanes, lanes)
        real, imag = ((list if inverse else _transpose)([plane.vector(row) for row in rows]) for plane in square)
        terms = _butterfly(list(map(Complex, real, imag)), twiddles, inverse)
        for plane, parts in (square.real, [term.real for term in terms]), (square.imag, [term.imag for term in terms]):
            for row, part in zip(rows, _transpose(parts) if inverse else parts, strict=True):
                plane[row] = part


def _levels_due(
    k: Kernel, transform: Transform, block: Pointer, spectrum: Pointer, edge: Value, inverse: bool
) -> Iterator[tuple[Pointer, SplitComplex, Value]]:
    """The levels with a remainder that starts or ends at `edge`: where it lies unsplit, and how much to work on."""
    for turn in k.range(transform.depth, nonempty=True):
        number = transform.depth - 1 - turn if inverse else turn
        level = transform.levels + number * len(Level)
        with k.when((edge & (level[Level.LENGTH] - 1)) == 0):
            real = k.pointer(where(number == 0, block.address(), spectrum.address()), block.dtype)
            unsplit = SplitComplex(real, real + where(number == 0, transform.points, transform.pitch))
            yield level, unsplit, maximum(level[Level.LENGTH], transform.chunk)


@routine
def forward(k: Kernel, transform: Transform, block: Pointer, spectrum: Pointer) -> None:
    """Set `spectrum` to that of `block`, depth first."""
    planes = transform.planes(spectrum)
    for start in k.range(0, transform.points, transform.chunk, nonempty=True):
        for level, unsplit, length in _levels_due(k, transform, block, spectrum, start, inverse=False):
            _across_vectors(k, transform, level, unsplit, planes, (start, start + length), inverse=False)
        _within_vectors(k, transform, planes, start, inverse=False)


@routine
def backward(k: Kernel, transform: Transform, spectrum: Pointer, block: Pointer) -> None:
    """Set `block` to `transform.points` times the block that has this spectrum, which is overwritten."""
    planes = transform.planes(spectrum)
    for start in k.range(0, transform.points, transform.chunk, nonempty=True):
        end = start + transform.chunk
        _within_vectors(k, transform, planes, start, inverse=True)
        for level, unsplit, length in _levels_due(k, transform, block, spectrum, end, inverse=True):
            _across_vectors(k, transform, level, planes, unsplit, (end - length, end), inverse=True)


def multiply(k: Kernel, transform: Transform, target: Pointer, a: Pointer, b: Pointer, add: Value) -> None:
    """Set the spectrum `target`, which may be `a`, to the product of two; or add that to it.

    The spectra of many channels' weights come from memory, one after another, so the one behind `b` is asked for.
    """
    sums, first, second = map(transform.planes, (target, a, b))
    for case in k.cases(add, True):
        for at in k.range(0, transform.points, k.lanes(target.dtype), nonempty=True):
            for plane in second:
                plane.prefetch(at + transform.spectrum_size)
            product = first.load(at) * second.load(at)
            sums.store(at, sums.load(at) + product if case == 0 else product)
