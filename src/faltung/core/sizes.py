"""Integers that follow the input's size, so that one plan serves many sizes.

Planning is ordinary Python on ints. Given a `Size` in place of an int, it runs just the same, while a `Trace` records
its arithmetic, and each answer that it has branched on as a guard. For any other sizes that pass the guards, the
recorded arithmetic gives the numbers that planning would, in microseconds.

| Written as | Recorded as |
|---|---|
| `+ - * // %`, comparisons, `minimum`, `maximum`, `where` | Arithmetic. The plan serves any value |
| `if`, `and`, `or`, `min`, `max`, `sorted` | A guard on the comparison |
| `int`, `range`, an index, arithmetic with a float | A guard on the very value |

A choice that only bears on speed looks at `size_class`, which is the same for a wide range of sizes.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

Index: TypeAlias = Any
"""An int or a `Size` while planning, and an int or a 64-bit `Value` while emitting; the same arithmetic serves all."""

# Areas fall into classes this many times as wide as the last. The first ends at the least, and the last has no end.
_BREADTH, _LEAST_AREA, _GREATEST_AREA = 8, 16, 1 << 18
# An axis that is this many times shorter or longer than its even share of the area falls into another class.
_SLENDER = 4


class Op(enum.IntEnum):
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, EQUAL = range(8)
    GUARD = 8
    """The trace serves only sizes for which its operands are equal."""


_FUNCTIONS: Sequence[Callable[[Any, Any], int]] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, min, max),
    lambda a, b: int(a < b),
    lambda a, b: int(a == b),
)


class Trace:
    """A straight-line program on `inputs`. Each entry of `tape` is an operation, its operands and its result."""

    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = [Size(self, number, value, None) for number, value in enumerate(values)]
        self.tape: list[tuple[Op, Index, Index, Size | None]] = []
        self._results: dict[tuple[Any, ...], Size] = {}

    def apply(self, op: Op, a: Index, b: Index) -> Index:
        x, first, usual_x = (a.value, a.key, a.typical) if type(a) is Size else (a, a, a)
        y, second, usual_y = (b.value, b.key, b.typical) if type(b) is Size else (b, b, b)
        if type(first) is int and type(second) is int:
            return _FUNCTIONS[op](x, y)
        result = self._results.get((op, first, second))
        if result is None:
            known = usual_x is not None and usual_y is not None
            typical = _FUNCTIONS[op](usual_x, (usual_y or 1) if op is Op.DIVIDE else usual_y) if known else None
            result = Size(self, len(self.inputs) + len(self._results), _FUNCTIONS[op](x, y), typical)
            self._results[op, first, second] = result
            self.tape.append((op, a, b, result))
        return result.value if type(result.key) is int else result

    def replayed(self, values: Sequence[int]) -> Callable[[Index], int] | None:
        """What each number is for these inputs, or None if they fail a guard. Programs do this natively."""
        known = dict(enumerate(values))

        def value(number: Index) -> int:
            return known[number.number] if type(number) is Size else number

        for op, a, b, result in self.tape:
            if result is not None and (op is not Op.DIVIDE or value(b)):
                known[result.number] = _FUNCTIONS[op](value(a), value(b))
            elif result is not None or value(a) != value(b):
                return None
        return value

    def classify(self, sizes: Sequence[Index]) -> None:
        """Put these inputs, the batch first, in a class. All that is then computed from them shares that class."""
        for size, typical in zip(sizes, size_class(sizes), strict=True):
            if type(size) is Size:
                size.typical = typical


class Size:
    """An integer that a `Trace` follows. A comparison gives 0 or 1. It has no hash, lest a cache outlive its trace."""

    __slots__ = ("key", "number", "trace", "typical", "value")
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, number: int, value: int, typical: int | None) -> None:
        self.trace, self.number, self.value, self.typical = trace, number, value, typical
        self.key: int | tuple[int] = (number,)
        """What tells it from other operands: its number in a tuple, or its value once a guard has fixed that."""

    def __index__(self) -> int:
        if type(self.key) is not int:
            self.trace.tape.append((Op.GUARD, self, self.value, None))
            self.key = self.value
        return self.value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return not int(self == 0)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def _apply(self, op: Op, other: Any, reverse: bool = False) -> Index:
        if type(other) is not Size:
            if isinstance(other, (float, np.floating)):
                return _FUNCTIONS[op](*(int(self), other)[:: -1 if reverse else 1])
            if not isinstance(other, (int, np.integer)):
                return NotImplemented
            other = int(other)
        return self.trace.apply(op, other, self) if reverse else self.trace.apply(op, self, other)

    def __add__(self, other: Any) -> Index:
        if isinstance(other, np.ndarray):
            return np.ones(other.shape, np.int64) * self + other
        return self if type(other) is int and other == 0 else self._apply(Op.ADD, other)

    def __mul__(self, other: Any) -> Index:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        if isinstance(other, np.ndarray):
            return other * self.value if type(self.key) is int else Linear(0 * other, {self.number: (self, other)})
        return self._apply(Op.MULTIPLY, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Index:
        if other is self:
            return 0
        return self if type(other) is int and other == 0 else self._apply(Op.SUBTRACT, other)

    def __rsub__(self, other: Any) -> Index:
        return self._apply(Op.SUBTRACT, other, reverse=True)

    def __floordiv__(self, other: Any) -> Index:
        return self if type(other) is int and other == 1 else self._apply(Op.DIVIDE, other)

    def __rfloordiv__(self, other: Any) -> Index:
        return self._apply(Op.DIVIDE, other, reverse=True)

    def __mod__(self, other: Any) -> Index:
        return 0 if type(other) is int and other == 1 else self - self // other * other

    def __rmod__(self, other: Any) -> Index:
        return other - other // self * self

    def __divmod__(self, other: Any) -> tuple[Index, Index]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Index, Index]:
        return other // self, other % self

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __neg__(self) -> Index:
        return 0 - self

    def __abs__(self) -> Index:
        return maximum(self, -self)

    def __lt__(self, other: Any) -> Index:
        return other is not self and self._apply(Op.LESS, other)

    def __gt__(self, other: Any) -> Index:
        return other is not self and self._apply(Op.LESS, other, reverse=True)

    def __le__(self, other: Any) -> Index:
        return 1 - (self > other)

    def __ge__(self, other: Any) -> Index:
        return 1 - (self < other)

    def __eq__(self, other: Any) -> Index:
        return other is self or self._apply(Op.EQUAL, other)

    def __ne__(self, other: Any) -> Index:
        return NotImplemented if (equal := self.__eq__(other)) is NotImplemented else 1 - equal

    def __and__(self, other: Any) -> Index:
        """Of two comparisons."""
        return minimum(self, other)

    def __or__(self, other: Any) -> Index:
        return maximum(self, other)

    __rand__, __ror__ = __and__, __or__

    def select(self, a: Index, b: Index) -> Index:
        return b + self * (a - b)


class Linear:
    """An array of integers, each a constant plus multiples of some sizes: a table of offsets under unknown strides."""

    __array_ufunc__ = None

    def __init__(self, constant: Any, terms: dict[int, tuple[Size, Any]]) -> None:
        self.constant, self.terms = constant, terms

    @staticmethod
    def combine(function: Callable[..., Any], *arrays: Any) -> Any:
        """Apply a linear function of NumPy arrays, such as a sum, an index or a concatenation."""
        sizes = {n: size for array in arrays if type(array) is Linear for n, (size, _) in array.terms.items()}
        if not sizes:
            return function(*(array.constant if type(array) is Linear else array for array in arrays))
        wholes = [array if type(array) is Linear else Linear(np.asarray(array, np.int64), {}) for array in arrays]
        terms = {
            n: (size, function(*(each.terms[n][1] if n in each.terms else 0 * each.constant for each in wholes)))
            for n, size in sizes.items()
        }
        constant, terms = function(*(each.constant for each in wholes)), {n: t for n, t in terms.items() if t[1].any()}
        if np.ndim(constant) == 0:
            return int(constant) + sum(size * int(factor) for size, factor in terms.values())
        return Linear(constant, terms) if terms else constant

    def __len__(self) -> int:
        return len(self.constant)

    def __getitem__(self, index: Any) -> Any:
        return Linear.combine(lambda array: array[index], self)

    def __add__(self, other: Any) -> Any:
        return Linear.combine(np.add, self, np.ones(1, np.int64) * other if type(other) is Size else other)

    def __mul__(self, factor: int) -> Any:
        return Linear.combine(lambda array: array * factor, self)

    __radd__ = __add__


def concatenate(parts: Sequence[Any]) -> Any:
    """Of arrays of integers, any of which may be `Linear`."""
    return Linear.combine(lambda *arrays: np.concatenate(arrays), *parts)


def surely(condition: Index) -> bool:
    """Whether it holds for all sizes that the trace serves so far. That takes no guard."""
    return (type(condition) is not Size or type(condition.key) is int) and bool(condition)


def identical(a: Sequence[Index], b: Sequence[Index]) -> bool:
    """Whether they are plainly the same at every size. It leaves no guard, and so may miss that they are."""
    return len(a) == len(b) and all(
        x is y or (type(x) is not Size and type(y) is not Size and x == y) for x, y in zip(a, b, strict=True)
    )


def where(condition: Any, a: Index, b: Index) -> Index:
    return condition.select(a, b) if hasattr(condition, "select") else a if condition else b


def minimum(a: Index, b: Index) -> Index:
    """`a` if either is NaN."""
    if a is b:
        return a
    if type(a) is Size or type(b) is Size:
        return a._apply(Op.MINIMUM, b) if type(a) is Size else b._apply(Op.MINIMUM, a)
    return where(b < a, b, a)


def maximum(a: Index, b: Index) -> Index:
    """`a` if either is NaN."""
    if a is b:
        return a
    if type(a) is Size or type(b) is Size:
        return a._apply(Op.MAXIMUM, b) if type(a) is Size else b._apply(Op.MAXIMUM, a)
    return where(b > a, b, a)


def clamp(value: Index, low: Index, high: Index) -> Index:
    return minimum(maximum(value, low), high)


def ceil_div(a: Index, b: Index) -> Index:
    """For `a` above `-b` and a positive `b`."""
    return (a + (b - 1)) // b


def round_up(a: Index, b: Index) -> Index:
    return ceil_div(a, b) * b


def dot(a: Sequence[Index], b: Sequence[Index]) -> Index:
    """The offset of the indices `a` under the strides `b`."""
    return sum(x * y for x, y in zip(a, b, strict=True) if not any(isinstance(n, int) and n == 0 for n in (x, y)))


def present(number: Index) -> int:
    """Its value in the call at hand, with no guard. Only for what no plan depends on, such as a message."""
    return number.value if type(number) is Size else number


def size_class(sizes: Sequence[Index]) -> tuple[int, ...]:
    """The typical member of the class of a batch and its spatial sizes. Ints are as they are, and so is a size of 1."""
    if all(type(size) is not Size or size.typical is not None for size in sizes):
        return tuple(max(size.typical, 2) if type(size) is Size and size > 1 else int(size) for size in sizes)  # type: ignore[type-var,misc]
    batch, *typical = sizes
    if type(batch) is Size:
        batch = int(batch) if batch <= 1 else 4 if batch < 8 else 16
    free = [axis for axis, size in enumerate(typical) if type(size) is Size and size > 1]
    area, edge = math.prod(typical[axis] for axis in free), _LEAST_AREA
    while edge <= _GREATEST_AREA * _BREADTH // 2 and area >= edge:
        edge *= _BREADTH
    room = edge / math.sqrt(_BREADTH)
    for left, axis in reversed(list(enumerate(free, 1))):
        side = room ** (1 / left)
        while left > 1 and typical[axis] * _SLENDER < int(side):
            side /= 2 * _SLENDER
        while left > 1 and side < room and typical[axis] > int(side * _SLENDER):
            side *= 2 * _SLENDER
        typical[axis] = max(round(side), 2)
        room = max(room / typical[axis], 2)
    return batch, *(1 if type(size) is Size else size for size in typical)
