"""Numbers and pointers of the machine code, with Python's operators."""

# A comparison of values is a value, where that of ints is a bool.
# mypy: disable-error-code="override,misc"

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from faltung.core.dtypes import BOOL, FLOAT32, FLOAT64, INT64, UINT8, DType
from faltung.core.symbolic import Emitted, Index, maximum
from faltung.cpu.jit.assembly import POINTER, VOID, SsaValue, constant, vector_of

if TYPE_CHECKING:
    from faltung.cpu.jit.kernel import Kernel

_PREDICATES = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


@cache
def ir_type(dtype: DType, lanes: int = 1) -> str:
    """Return LLVM's name for a type. The 16-bit floats are held as their bits, and only converted, moved and stored."""
    floats = {FLOAT32: "float", FLOAT64: "double"}
    return vector_of(floats.get(dtype) or f"i{1 if dtype == BOOL else 8 * dtype.itemsize}", lanes)


@cache
def _mask(*picks: int) -> SsaValue:
    return SsaValue(f"<{len(picks)} x i32>", f"<{', '.join(f'i32 {pick}' for pick in picks)}>")


def _inserted(vector: SsaValue, element: Value, lane: int) -> SsaValue:
    return element.k.builder.emit(vector.type, f"insertelement {vector}, {element.ir}, i32 {lane}")


class Value(Emitted):
    """A scalar, or a vector of `lanes` elements. A Python number or a scalar beside a vector is broadcast."""

    __slots__ = ("dtype", "ir", "k", "lanes")

    def __init__(self, k: Kernel, value: SsaValue, dtype: DType, lanes: int = 1) -> None:
        self.k, self.ir, self.dtype, self.lanes = k, value, dtype, lanes

    def __bool__(self) -> bool:
        raise TypeError("this value is not known while emitting; branch on it with k.when or k.cases")

    def like(self, value: SsaValue) -> Value:
        return Value(self.k, value, self.dtype, self.lanes)

    def matched(self, other: Value | float) -> tuple[Value, Value]:
        """Return this value and `other`, with one type and width."""
        if not isinstance(other, Value):
            return self, self.k.constant(other, self.dtype, self.lanes)
        lanes = max(self.lanes, other.lanes)
        return self.broadcast(lanes), other.broadcast(lanes)

    def _apply(self, integer: str, real: str, other: Value | float, reverse: bool = False) -> Value:
        a, b = self.matched(other)[:: -1 if reverse else 1]
        if self.dtype.kind == "f":
            # `contract` lets a product and the sum that takes it become one fused instruction.
            return a.like(self.k.builder.binary(f"{real} contract" if self.k.contracts else real, a.ir, b.ir))
        return a.like(self.k.builder.binary(integer, a.ir, b.ir))

    def _is(self, other: object, number: int) -> bool:
        return isinstance(other, int) and other == number and self.dtype.kind != "f"

    def __add__(self, other: Value | float) -> Value:
        return self if self._is(other, 0) else self._apply("add", "fadd", other)

    def __sub__(self, other: Value | float) -> Value:
        return self if self._is(other, 0) else self._apply("sub", "fsub", other)

    def __rsub__(self, other: float) -> Value:
        return self._apply("sub", "fsub", other, reverse=True)

    def __mul__(self, other: Value | float) -> Value:
        return self if self._is(other, 1) else self._apply("mul", "fmul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self._apply("", "fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self._apply("", "fdiv", other, reverse=True)

    def __floordiv__(self, other: Value | int) -> Value:
        """Divide, rounding toward zero, which is Python's rule only for what is not negative."""
        return self if self._is(other, 1) else self._apply("udiv" if self.dtype.kind == "u" else "sdiv", "", other)

    def __mod__(self, other: Value | int) -> Value:
        """Return the remainder, which has the sign of `self`."""
        return self._apply("urem" if self.dtype.kind == "u" else "srem", "", other)

    def __neg__(self) -> Value:
        return self.like(self.k.builder.emit(self.ir.type, f"fneg {self.ir}")) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.k.intrinsic("fabs", self) if self.dtype.kind == "f" else maximum(self, -self)

    def __and__(self, other: Value | int) -> Value:
        return self if other is True else self._apply("and", "", other)

    def __or__(self, other: Value | int) -> Value:
        return self if other is False else self._apply("or", "", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._apply("xor", "", other)

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __lshift__(self, other: Value | int) -> Value:
        return self._apply("shl", "", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._apply("lshr" if self.dtype.kind == "u" else "ashr", "", other)

    __radd__ = __add__
    __rmul__ = __mul__
    __rand__ = __and__
    __ror__ = __or__

    def _compare(self, relation: str, other: Value | float) -> Value:
        a, b = self.matched(other)
        predicate, kind = _PREDICATES[relation], self.dtype.kind
        if kind == "f":
            operation = "fcmp une" if predicate == "ne" else f"fcmp o{predicate}"
        else:
            operation = f"icmp {'' if predicate in ('eq', 'ne') else 's' if kind == 'i' else 'u'}{predicate}"
        return Value(self.k, self.k.builder.binary(operation, a.ir, b.ir, vector_of("i1", a.lanes)), BOOL, a.lanes)

    def __lt__(self, other: Value | float) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Value | float) -> Value:
        return self._compare(">=", other)

    def __eq__(self, other: Value | float) -> Value:
        return self._compare("==", other)

    def __ne__(self, other: Value | float) -> Value:
        return self._compare("!=", other)

    def __getitem__(self, lane: int) -> Value:
        if self.lanes == 1:
            return self
        return Value(
            self.k, self.k.builder.emit(ir_type(self.dtype), f"extractelement {self.ir}, i32 {lane}"), self.dtype
        )

    def pinned(self) -> Value:
        """Return this value, computed before any later load, lest LLVM start so many loads that registers spill."""
        if self.lanes * self.dtype.itemsize > self.k.target.register_bytes:
            return self
        kind = "v" if self.k.target.is_x86 else "w"
        return self.like(
            self.k.builder.emit(self.ir.type, f'call {self.ir.type} asm sideeffect "", "={kind},0"({self.ir})')
        )

    def select(self, a: Value | float, b: Value | float) -> Value:
        """Return `a` in the lanes in which this comparison holds, and `b` in the others."""
        if isinstance(a, Value):
            a, b = a.matched(b)
        elif isinstance(b, Value):
            b, a = b.matched(a)
        else:
            a, b = self.k.constant(a), self.k.constant(b)
        a, b = (value.broadcast(max(self.lanes, value.lanes)) for value in (a, b))
        return a.like(self.k.builder.emit(a.ir.type, f"select {self.ir}, {a.ir}, {b.ir}"))

    def bits(self, dtype: DType) -> Value:
        """Return the same bits, read as another type."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return Value(self.k, self.k.builder.cast("bitcast", self.ir, ir_type(dtype, lanes)), dtype, lanes)

    def broadcast(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        first = _inserted(SsaValue(ir_type(self.dtype, lanes), "undef"), self, 0)
        return Value(self.k, first, self.dtype, lanes).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Return the lanes that `picks` names; those of `other` are numbered after this vector's."""
        second, kind = self if other is None else other, f"<{len(picks)} x {ir_type(self.dtype)}>"
        shuffled = self.k.builder.emit(kind, f"shufflevector {self.ir}, {second.ir}, {_mask(*picks)}")
        return Value(self.k, shuffled, self.dtype, len(picks))

    def halves(self) -> tuple[Value, Value]:
        half = self.lanes // 2
        if half == 1:
            return self[0], self[1]
        return self.shuffle(range(half)), self.shuffle(range(half, self.lanes))

    def sum(self) -> Value:
        """Add the lanes, by halves."""
        if self.lanes == 1:
            return self
        low, high = self.halves()
        return (low + high).sum()

    def any(self) -> Value:
        """Whether any lane of a comparison holds."""
        packed = self.k.builder.cast("bitcast", self.ir, f"i{self.lanes}")
        return Value(self.k, self.k.builder.emit("i1", f"icmp ne {packed}, 0"), BOOL)


def join(parts: Sequence[Value]) -> Value:
    """Return one vector made of scalars, or from vectors of one width, in order."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if first.lanes == 1:
        vector = SsaValue(ir_type(first.dtype, len(parts)), "undef")
        for lane, part in enumerate(parts):
            vector = _inserted(vector, part, lane)
        return Value(first.k, vector, first.dtype, len(parts))
    if len(parts) % 2:
        return join([*parts, first]).shuffle(range(len(parts) * first.lanes))
    return join([a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)])


class Pointer:
    """An address of elements of one type. Offsets count elements, and nothing has to be aligned."""

    def __init__(self, k: Kernel, address: SsaValue, dtype: DType) -> None:
        self.k, self.ir, self.dtype = k, address, UINT8 if dtype == BOOL else dtype

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = f"i64 {offset}" if type(offset) is int else self.k.index(offset).ir
        moved = self.k.builder.emit(POINTER, f"getelementptr {ir_type(self.dtype)}, {self.ir}, {index}")
        return Pointer(self.k, moved, self.dtype)

    def __getitem__(self, offset: Index) -> Value:
        return self.vector(offset, 1)

    def __setitem__(self, offset: Index, value: Value | float) -> None:
        """Store a scalar, or a whole vector from `offset` on."""
        stored = value if isinstance(value, Value) else self.k.constant(value, self.dtype)
        assert stored.dtype == self.dtype, f"{stored.dtype} stored through a pointer to {self.dtype}"
        self.k.builder.emit(VOID, f"store {stored.ir}, {(self + offset).ir}, align 1")

    def vector(self, offset: Index = 0, lanes: int | None = None) -> Value:
        """Load `lanes` elements, by default a register's worth."""
        lanes = lanes or self.k.lanes(self.dtype)
        kind = ir_type(self.dtype, lanes)
        loaded = self.k.builder.emit(kind, f"load {kind}, {(self + offset).ir}, align 1")
        return Value(self.k, loaded, self.dtype, lanes)

    def fixed(self, offset: int) -> Value:
        """Load an element that never changes, ahead of all loops. The pointer is one of the routine's arguments."""
        with self.k.builder.at_entry():
            return self[offset]

    def broadcast(self, offset: Index = 0) -> Value:
        """Load one element into every lane of a register."""
        return self[offset].broadcast(self.k.lanes(self.dtype))

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.k, self.ir, dtype)

    def address(self) -> Value:
        return Value(self.k, self.k.builder.cast("ptrtoint", self.ir, "i64"), INT64)

    def prefetch(self, offset: Index = 0) -> None:
        """Ask for a cache line. This is a hint, not an access: any address will do."""
        read, into_second_level, data = (constant("i32", [number]) for number in (0, 2, 1))
        self.k.builder.call("llvm.prefetch.p0", VOID, (self + offset).ir, read, into_second_level, data)

    def atomic(self, operation: str, value: Index) -> Value:
        """Apply "add", "and", "min" or "xchg" to a 64-bit word, and return what it held."""
        instruction = f"atomicrmw {operation} {self.ir}, {self.k.index(value).ir} seq_cst"
        return Value(self.k, self.k.builder.emit("i64", instruction), INT64)

    def atomic_load(self) -> Value:
        return Value(self.k, self.k.builder.emit("i64", f"load atomic i64, {self.ir} seq_cst, align 8"), INT64)

    def compare_and_swap(self, expected: Index, value: Index) -> Value:
        """Whether the word held `expected`, and so holds `value` now."""
        instruction = f"cmpxchg {self.ir}, {self.k.index(expected).ir}, {self.k.index(value).ir} seq_cst seq_cst"
        outcome = self.k.builder.emit("{i64, i1}", instruction)
        return Value(self.k, self.k.builder.emit("i1", f"extractvalue {outcome}, 1"), BOOL)
