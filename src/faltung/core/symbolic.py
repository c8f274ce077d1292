"""Symbolic integers, which follow the input's size so that one plan serves many sizes.

Planning is ordinary Python on ints. Given a `SymInt` in place of an int, it runs just the same, while a `ShapeEnv`
records its arithmetic, and each answer that it has branched on as a guard. For any other sizes that pass the guards,
the recorded arithmetic gives the numbers that planning would, in microseconds.

| Written as | Recorded as |
|---|---|
| `+ - * // %`, comparisons, `minimum`, `maximum`, `where` | Arithmetic. The plan serves any value |
| `if`, `and`, `or`, `min`, `max`, `sorted` | A guard on the comparison |
| `int`, `range`, an index, arithmetic with a float | A guard on the very value |

A choice that only bears on speed looks at `faltung.core.buckets`, whose answer is the same for many sizes.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

import numpy as np

Index: TypeAlias = int
"""An int or a `SymInt` while planning, and an int or a 64-bit `Value` while emitting."""

# To a type checker, `SymInt` and `Value` are kinds of int, as PyTorch's sizes are. At run time they are not.
if TYPE_CHECKING:
    IntLike = int

    class Emitted(int, float):  # type: ignore[misc]
        """The base of the JIT's `Value`. Arithmetic between one and any number gives another."""
else:
    IntLike = Emitted = object

E = TypeVar("E", bound=Emitted)

# Sums of a few such numbers stay far inside the 64 bits in which kernels index.
MAX_INTEGER = 2**48


class SymOp(enum.IntEnum):
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MINIMUM, MAXIMUM, LESS, EQUAL = range(8)
    GUARD = 8
    """The plan serves only sizes for which its operands are equal."""

    def of(self, a: int, b: int) -> int:
        return _FUNCTIONS[self](a, b)


_FUNCTIONS: Sequence[Callable[[Any, Any], int]] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, min, max),
    lambda a, b: int(a < b),
    lambda a, b: int(a == b),
)
_UFUNCS = np.add, np.subtract, np.multiply, np.floor_divide, np.minimum, np.maximum, np.less, np.equal


class ShapeEnv:
    """A straight-line program on `inputs`. Each entry of `tape` is an operation, its operands and its result."""

    def __init__(self, values: Sequence[int]) -> None:
        self.inputs = [SymInt(self, number, value, None) for number, value in enumerate(values)]
        self.tape: list[tuple[SymOp, Index, Index, SymInt | None]] = []
        self._results: dict[tuple[Any, ...], SymInt] = {}
        self.origin: tuple[str, ...] = ()
        """The names of the model's operators that are being planned, which new guards are attributed to."""
        self.guard_origins: list[tuple[str, ...]] = []
        self.groups: dict[int, tuple[Sequence[Index], Any]] = {}
        """In a network, for each input's number, the sizes with which it shares a bucket, and their bucketing."""
        self.representatives: dict[int, int] = {}

    def apply(self, op: SymOp, a: Index, b: Index) -> Index:
        x, first = (a.value, a.key) if type(a) is SymInt else (a, a)
        y, second = (b.value, b.key) if type(b) is SymInt else (b, b)
        if type(first) is int and type(second) is int:
            return _FUNCTIONS[op](x, y)
        result = self._results.get((op, first, second))
        if result is None:
            result = SymInt(self, len(self.inputs) + len(self._results), _FUNCTIONS[op](x, y), (op, a, b))
            self._results[op, first, second] = result
            self.tape.append((op, a, b, result))
        return result.value if type(result.key) is int else result

    def replayed(self, values: Sequence[int]) -> Callable[[Index], int] | None:
        """What each number is for these inputs, or None if they fail a guard. Programs do this natively."""
        value, failed = self._replay(values)
        return value if failed is None else None

    def blame(self, values: Sequence[int]) -> tuple[str, ...] | None:
        """The origin of the first guard that these inputs fail, or None if they pass all."""
        failed = self._replay(values)[1]
        return None if failed is None else self.guard_origins[failed]

    def _replay(self, values: Sequence[int]) -> tuple[Callable[[Index], int], int | None]:
        known, guards = dict(enumerate(values)), 0

        def value(number: Index) -> int:
            return known[number.number] if type(number) is SymInt else number

        for op, a, b, result in self.tape:
            if result is not None:
                # A divisor is 0 only for inputs that a guard refuses.
                known[result.number] = _FUNCTIONS[op](value(a), (value(b) or 1) if op is SymOp.DIVIDE else value(b))
            elif value(a) == value(b):
                guards += 1
            else:
                return value, guards
        return value, None

    def guards_passed(self, values: np.ndarray) -> tuple[np.ndarray, int]:
        """For each value of the only input, how many guards it passes before one fails; and how many there are."""
        needed, tape = set[int](), []
        for entry in reversed(self.tape):
            if entry[3] is None or entry[3].number in needed:
                needed.update(operand.number for operand in entry[1:3] if type(operand) is SymInt)
                tape.append(entry)
        known, passed, guards = {0: values}, np.zeros(len(values), np.int64), 0
        for op, a, b, result in reversed(tape):
            x, y = (known[each.number] if type(each) is SymInt else min(max(each, -(2**62)), 2**62) for each in (a, b))
            if result is None:
                passed, guards = passed + ((passed == guards) & (x == y)), guards + 1
            else:
                known[result.number] = _UFUNCS[op](x, np.where(y == 0, 1, y) if op is SymOp.DIVIDE else y).astype(
                    np.int64
                )
        return passed, guards


class SymInt(IntLike):
    """An integer that a `ShapeEnv` follows. A comparison gives 0 or 1. It has no hash, so no cache can keep it."""

    __slots__ = ("definition", "key", "number", "shape_env", "value")
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self, shape_env: ShapeEnv, number: int, value: int, definition: tuple[SymOp, Index, Index] | None
    ) -> None:
        self.shape_env, self.number, self.value, self.definition = shape_env, number, value, definition
        self.key: int | tuple[int] = (number,)
        """What tells it from other operands: its number in a tuple, or its value once a guard has fixed that."""

    def __index__(self) -> int:
        if type(self.key) is not int:
            self.shape_env.tape.append((SymOp.GUARD, self, self.value, None))
            self.shape_env.guard_origins.append(self.shape_env.origin)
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

    def _apply(self, op: SymOp, other: Any, reverse: bool = False) -> Index:
        if type(other) is not SymInt:
            if isinstance(other, (float, np.floating)):
                return _FUNCTIONS[op](*(int(self), other)[:: -1 if reverse else 1])
            if not isinstance(other, (int, np.integer)):
                return NotImplemented  # type: ignore[no-any-return]
            other = int(other)
        return self.shape_env.apply(op, other, self) if reverse else self.shape_env.apply(op, self, other)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return np.ones(other.shape, np.int64) * self + other
        return self if type(other) is int and other == 0 else self._apply(SymOp.ADD, other)

    def __mul__(self, other: Any) -> Any:
        if type(other) is int and other in (0, 1):
            return self if other else 0
        if isinstance(other, np.ndarray):
            return other * self.value if type(self.key) is int else SymArray(0 * other, {self.number: (self, other)})
        return self._apply(SymOp.MULTIPLY, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Index:
        if other is self:
            return 0
        return self if type(other) is int and other == 0 else self._apply(SymOp.SUBTRACT, other)

    def __rsub__(self, other: Any) -> Index:
        return self._apply(SymOp.SUBTRACT, other, reverse=True)

    def __floordiv__(self, other: Any) -> Index:
        return self if type(other) is int and other == 1 else self._apply(SymOp.DIVIDE, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return self._apply(SymOp.DIVIDE, other, reverse=True)

    def __mod__(self, other: Index) -> Index:
        return 0 if type(other) is int and other == 1 else self - self // other * other

    def __rmod__(self, other: Index) -> Index:
        multiple: Index = other // self * self
        return other - multiple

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

    def __lt__(self, other: Any) -> Any:
        return other is not self and self._apply(SymOp.LESS, other)

    def __gt__(self, other: Any) -> Any:
        return other is not self and self._apply(SymOp.LESS, other, reverse=True)

    def __le__(self, other: Any) -> Any:
        return 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        return 1 - (self < other)

    def __eq__(self, other: Any) -> Any:
        return other is self or self._apply(SymOp.EQUAL, other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if (equal := self.__eq__(other)) is NotImplemented else 1 - equal

    def __and__(self, other: Index) -> Index:
        """The conjunction of two comparisons, which are 0 or 1."""
        return minimum(self, other)

    def __or__(self, other: Index) -> Index:
        return maximum(self, other)

    __rand__, __ror__ = __and__, __or__

    def select(self, a: Index, b: Index) -> Index:
        change: Index = self * (a - b)
        return b + change


class SymArray:
    """An array of integers, each a constant plus multiples of some sizes: a table of offsets under unknown strides."""

    __array_ufunc__ = None

    def __init__(self, constant: Any, terms: dict[int, tuple[SymInt, Any]]) -> None:
        self.constant, self.terms = constant, terms

    @staticmethod
    def combine(function: Callable[..., Any], *arrays: Any) -> Any:
        """Apply a linear function of NumPy arrays, such as a sum, an index or a concatenation."""
        sizes = {n: size for array in arrays if type(array) is SymArray for n, (size, _) in array.terms.items()}
        if not sizes:
            return function(*(array.constant if type(array) is SymArray else array for array in arrays))
        wholes = [array if type(array) is SymArray else SymArray(np.asarray(array, np.int64), {}) for array in arrays]
        terms = {
            n: (size, function(*(each.terms[n][1] if n in each.terms else 0 * each.constant for each in wholes)))
            for n, size in sizes.items()
        }
        constant, terms = function(*(each.constant for each in wholes)), {n: t for n, t in terms.items() if t[1].any()}
        if np.ndim(constant) == 0:
            return int(constant) + sum(size * int(factor) for size, factor in terms.values())
        return SymArray(constant, terms) if terms else constant

    def __len__(self) -> int:
        return len(self.constant)

    def __getitem__(self, index: Any) -> Any:
        return SymArray.combine(lambda array: array[index], self)

    def __add__(self, other: Any) -> Any:
        return SymArray.combine(np.add, self, np.ones(1, np.int64) * other if type(other) is SymInt else other)

    def __mul__(self, factor: int) -> Any:
        return SymArray.combine(lambda array: array * factor, self)

    __radd__ = __add__


def concatenate(parts: Sequence[Any]) -> Any:
    """Of arrays of integers, any of which may be `SymArray`."""
    return SymArray.combine(lambda *arrays: np.concatenate(arrays), *parts)


def factors_of(size: Index) -> list[Index]:
    """The numbers that a size was computed as the product of, or else just itself."""
    if type(size) is SymInt and size.definition and size.definition[0] is SymOp.MULTIPLY:
        return [*factors_of(size.definition[1]), *factors_of(size.definition[2])]
    return [size]


def surely(condition: Index) -> bool:
    """Whether a condition holds for all sizes that pass the guards so far. Asking adds no guard."""
    return (type(condition) is not SymInt or type(condition.key) is int) and bool(condition)


def identical(a: Sequence[Index], b: Sequence[Index]) -> bool:
    """Whether they are plainly the same at every size. It leaves no guard, and so may miss that they are."""
    return len(a) == len(b) and all(
        x is y or (type(x) is not SymInt and type(y) is not SymInt and x == y) for x, y in zip(a, b, strict=True)
    )


@overload
def where(condition: E, a: float, b: float) -> E: ...
@overload
def where(condition: Index, a: E, b: float) -> E: ...
@overload
def where(condition: Index, a: float, b: E) -> E: ...
@overload
def where(condition: Index, a: Index, b: Index) -> Index: ...
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, with no guard and no branch."""
    return condition.select(a, b) if hasattr(condition, "select") else a if condition else b


@overload
def minimum(a: E, b: float) -> E: ...
@overload
def minimum(a: float, b: E) -> E: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Any, b: Any) -> Any:
    """The smaller of two numbers, with no guard and no branch. If either is NaN, it is `a`."""
    if a is b:
        return a
    if type(a) is SymInt or type(b) is SymInt:
        return a._apply(SymOp.MINIMUM, b) if type(a) is SymInt else b._apply(SymOp.MINIMUM, a)
    return where(b < a, b, a)


@overload
def maximum(a: E, b: float) -> E: ...
@overload
def maximum(a: float, b: E) -> E: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Any, b: Any) -> Any:
    """The larger of two numbers, with no guard and no branch. If either is NaN, it is `a`."""
    if a is b:
        return a
    if type(a) is SymInt or type(b) is SymInt:
        return a._apply(SymOp.MAXIMUM, b) if type(a) is SymInt else b._apply(SymOp.MAXIMUM, a)
    return where(b > a, b, a)


@overload
def clamp(value: E, low: float, high: float) -> E: ...
@overload
def clamp(value: Index, low: Index, high: Index) -> Index: ...
def clamp(value: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(value, low), high)


def ceil_div(a: Index, b: Index) -> Index:
    """For `a` above `-b` and a positive `b`."""
    return (a + (b - 1)) // b


def round_up(a: Index, b: Index) -> Index:
    return ceil_div(a, b) * b


def dot(a: Sequence[Index], b: Sequence[Index]) -> Index:
    """The offset of the indices `a` under the strides `b`."""
    return sum(x * y for x, y in zip(a, b, strict=True) if not any(isinstance(n, int) and n == 0 for n in (x, y)))


def hint(number: Index) -> int:
    """Its value in the call at hand, with no guard. Only for what no plan depends on, such as a message."""
    return number.value if type(number) is SymInt else number
