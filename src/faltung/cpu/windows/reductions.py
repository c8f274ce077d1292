"""How the sources of a window operation become its result.

A reduction's state is a few vectors. It starts, takes each term in turn, and finishes as one vector for each result.
Where the lanes hold parts of one window, `merge` joins their states first.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from faltung.cpu.jit import Index, Kernel, Value, convert, maximum, where, working_type

State: TypeAlias = list[Value]

# Up to these numbers of terms, even errors of one sign stay within the promised accuracy.
_FLOAT32_TERMS = 256
_FLOAT64_TERMS = 4096
_LOW_HALF = (1 << 32) - 1


class Places(NamedTuple):
    """Flat spatial indices of a vector: lane j has `base + shift + j * step`. Only `base` varies from tile to tile."""

    base: Index
    shift: Index
    step: Index

    def vector(self, k: Kernel, dtype: DType, lanes: int) -> Value:
        base, shift, step = (convert(k.index(number), dtype) for number in self)
        return k.constant(range(lanes), dtype) * step + shift + base


class Cell(NamedTuple):
    """One vector of the result."""

    k: Kernel
    lanes: int
    places: Places
    sources: Places
    """Where each lane's first term lies."""


class WindowTerm(NamedTuple):
    """What one source adds to a reduction."""

    values: Sequence[Value]
    """A vector of each input."""
    distance: Index
    """How many flat indices this term lies after the first."""
    divisor: Index
    weight: Value | None


@dataclass(frozen=True)
class Reduction:
    dtype: DType
    """The type of the state."""
    registers: ClassVar[int] = 1
    adds: ClassVar[bool] = False
    """Whether a term of zero changes nothing. Otherwise a term that comes twice does not."""

    @property
    def widest(self) -> DType:
        return self.dtype

    def start(self, cell: Cell) -> State:
        return [cell.k.constant(0, self.dtype, cell.lanes)] * self.registers

    def take(self, state: State, term: WindowTerm, cell: Cell) -> State:
        return self.merge(state, [convert(term.values[0], self.dtype)])

    def merge(self, state: State, other: State) -> State:
        raise NotImplementedError

    def settle(self, state: State, cell: Cell) -> State:
        """Complete the state after the last term, and before lanes merge."""
        return state

    def finish(self, state: State, divisor: Index) -> State:
        return state


class Copy(Reduction):
    """The reduction that gives its only term, or zero if there is none."""

    def merge(self, state: State, other: State) -> State:
        return other


class Maximum(Reduction):
    def start(self, cell: Cell) -> State:
        least = -math.inf if is_float(self.dtype) else int(np.iinfo(self.dtype).min)
        return [cell.k.constant(least, self.dtype, cell.lanes)]

    def merge(self, state: State, other: State) -> State:
        return [_larger(other[0], state[0])]


def _masked(operation: Callable[[Value, Value], Value], value: Value, condition: Value) -> Value:
    """Combine the bits of `value` with all ones where `condition` holds. Selecting a scalar float would branch."""
    bits = np.dtype(f"i{value.dtype.itemsize}")
    return operation(value.bits(bits), -convert(condition, bits)).bits(value.dtype)


def _larger(value: Value, best: Value) -> Value:
    """Return the larger value, or NaN if either is one. A float with all bits set is a NaN."""
    larger: Value = maximum(best, value)
    return _masked(operator.or_, larger, value != value) if is_float(value.dtype) else larger


def _beats(value: Value, best: Value) -> Value:
    return (value > best) | (value != value) if is_float(value.dtype) else value > best


@dataclass(frozen=True)
class ArgMaximum(Maximum):
    """A maximum whose state is its index and its value. As in PyTorch, it is the first of equals, or the last NaN."""

    place: DType
    registers = 2

    @property
    def widest(self) -> DType:
        return max(self.dtype, self.place, key=lambda dtype: dtype.itemsize)

    def start(self, cell: Cell) -> State:
        return [cell.k.constant(0, self.place, cell.lanes), *super().start(cell)]

    def take(self, state: State, term: WindowTerm, cell: Cell) -> State:
        value, distance = convert(term.values[0], self.dtype), convert(cell.k.index(term.distance), self.place)
        return [where(_beats(value, state[1]), distance, state[0]), _larger(value, state[1])]

    def settle(self, state: State, cell: Cell) -> State:
        return [state[0] + cell.sources.vector(cell.k, self.place, cell.lanes), state[1]]

    def merge(self, state: State, other: State) -> State:
        wins = where(other[0] > state[0], _beats(other[1], state[1]), ~_beats(state[1], other[1]))
        return [where(wins, new, old) for old, new in zip(state, other, strict=True)]


class Sum(Reduction):
    """A sum, which a divisor at the end makes a mean. Where terms have divisors, each is divided instead."""

    adds = True

    def take(self, state: State, term: WindowTerm, cell: Cell) -> State:
        return self.merge(state, self.parts(self.addend(term, cell)))

    def addend(self, term: WindowTerm, cell: Cell) -> Value:
        value = convert(term.values[0], self.dtype)
        if len(term.values) > 1:
            places = term.values[1]
            value = _masked(operator.and_, value, places == cell.places.vector(cell.k, places.dtype, cell.lanes))
        if term.weight is not None:
            return value * term.weight
        if _is_one(term.divisor):
            return value
        divisor = convert(cell.k.index(term.divisor), self.dtype)
        return value * (1 / divisor) if is_float(self.dtype) else value // divisor

    def parts(self, value: Value) -> State:
        return [value]

    def merge(self, state: State, other: State) -> State:
        return [a + b for a, b in zip(state, other, strict=True)]

    def finish(self, state: State, divisor: Index) -> State:
        (total,) = state
        if _is_one(divisor):
            return state
        divisor = convert(total.k.index(divisor), self.dtype)
        return [total / divisor if is_float(self.dtype) else total // divisor]


def _is_one(divisor: Index) -> bool:
    return isinstance(divisor, int) and divisor == 1


class CompensatedSum(Sum):
    """A float sum, and the rounding errors that it made."""

    registers = 2

    def parts(self, value: Value) -> State:
        return [value, value.k.constant(0, self.dtype, value.lanes)]

    def merge(self, state: State, other: State) -> State:
        total = state[0] + other[0]
        taken = total - state[0]
        return [total, state[1] + (other[1] + ((state[0] - (total - taken)) + (other[0] - taken)))]

    def finish(self, state: State, divisor: Index) -> State:
        total, error = state
        return super().finish([where(abs(error) < math.inf, total + error, total)], divisor)


class SplitMean(Sum):
    """The exact mean of fewer than 2**31 integers of 64 bits, from the sums of their halves."""

    registers = 2

    def parts(self, value: Value) -> State:
        return [value >> 32, value & _LOW_HALF]

    def finish(self, state: State, divisor: Index) -> State:
        divisor = convert(state[0].k.index(divisor), self.dtype)
        high, low = state[0] + (state[1] >> 32), state[1] & _LOW_HALF
        # Long division rounds down, so a negative sum first moves up by just less than the divisor.
        low += where(high < 0, divisor - 1, 0)
        upper = where(high < 0, high - (divisor - 1), high) // divisor
        return [(upper << 32) + (((high - upper * divisor) << 32) + low) // divisor]


def summation(dtype: DType, terms: Index, exact_mean: bool) -> Sum:
    """Choose the cheapest sum of `terms` values that loses nothing that a result of type `dtype` could show."""
    if dtype == FLOAT64:
        return Sum(FLOAT64) if terms <= _FLOAT64_TERMS else CompensatedSum(FLOAT64)
    if is_float(dtype):
        return Sum(FLOAT32 if terms <= _FLOAT32_TERMS else FLOAT64)
    if not exact_mean:
        return Sum(dtype if dtype.itemsize >= 4 else working_type(dtype))
    if dtype.itemsize == 8:
        return SplitMean(dtype)
    return Sum(INT32 if terms * 256**dtype.itemsize < 2**31 else INT64)
