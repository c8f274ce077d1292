"""A function under construction: its loops, branches and variables.

Python's `for` and `if` run while emitting, and so unroll and specialise. `k.range`, `k.when` and `k.cases` are
loops and branches in the machine code; their bodies run once, and must not be left with `break` or `return`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from faltung.core.dtypes import BOOL, FLOAT16, INT32, INT64, DType
from faltung.core.symbolic import Index, minimum
from faltung.cpu.jit.assembly import POINTER, VOID, BasicBlock, FunctionWriter, SsaValue, constant, splat
from faltung.cpu.jit.values import Pointer, Value, ir_type
from faltung.cpu.target import Target

# x86's control word: all exceptions masked, and the bits that only record which have occurred.
_USUAL_MXCSR, _MXCSR_FLAGS = 0x1F80, 0x3F


class Variable:
    """A value that loops and branches may change. It lives until the end of the body that made it."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value


class Sums:
    """A grid of vector variables: a tile of sums that stays in registers."""

    def __init__(self, cells: dict[tuple[int, int], Variable]) -> None:
        self._cells = cells

    def __getitem__(self, cell: tuple[int, int]) -> Value:
        return self._cells[cell].value

    def __setitem__(self, cell: tuple[int, int], value: Value) -> None:
        self._cells[cell].value = value

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._cells)


class Kernel:
    """A native function while it is emitted. Routines take it as their first argument, `k`."""

    def __init__(self, builder: FunctionWriter, target: Target) -> None:
        self.target = target
        self.builder = builder
        self.optimise = self.contracts = True
        self.callees: dict[str, Any] = {}
        self._variables: list[Variable] = []

    def lanes(self, dtype: DType) -> int:
        return self.target.lanes(dtype)

    def is_glue(self) -> None:
        """Say that this function only does sums of indices between calls. It then compiles five times as fast."""
        self.optimise = False

    @contextmanager
    def rounding_each_step(self) -> Iterator[None]:
        """Within, no product fuses with a sum, so that every processor gives the same bits."""
        before, self.contracts = self.contracts, False
        yield
        self.contracts = before

    def constant(self, number: float | Sequence[float], dtype: DType = INT64, lanes: int = 1) -> Value:
        """Return a value with one number in every lane, or with a number for each."""
        assert dtype != FLOAT16 or number == 0, "a float16 is held as its bits"
        if isinstance(number, Sequence):
            return Value(self, constant(ir_type(dtype), number), dtype, len(number))
        return Value(self, splat(ir_type(dtype), number, lanes), dtype, lanes)

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, BOOL if type(number) is bool else INT64)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.builder.cast("inttoptr", address.ir, POINTER), dtype)

    def variable(self, initial: Index) -> Variable:
        self._variables.append(Variable(self.index(initial)))
        return self._variables[-1]

    def zeros(self, rows: int, columns: int, dtype: DType) -> Sums:
        zero = self.constant(0, dtype, self.lanes(dtype))
        return Sums({(row, column): self.variable(zero) for row in range(rows) for column in range(columns)})

    def loop(self) -> Iterator[Variable]:
        """Run the body, and again for as long as it sets the variable that it is given to true."""
        builder, outer = self.builder, list(self._variables)
        entry, body = builder.block, builder.new_block()
        builder.jump(body)
        builder.block = body
        merges = [builder.phi(variable.value.ir.type) for variable in outer]
        for variable, merge in zip(outer, merges, strict=True):
            merge.add(variable.value.ir, entry)
            variable.value = variable.value.like(merge.value)
        again = self.variable(False)
        yield again
        for variable, merge in zip(outer, merges, strict=True):
            merge.add(variable.value.ir, builder.block)
        done = builder.new_block()
        builder.branch(again.value.ir, body, done)
        builder.block = done
        self._variables = outer

    def range(
        self, first: Index, stop: Index | None = None, step: Index = 1, *, nonempty: bool = False
    ) -> Iterator[Value]:
        """Python's `range` with a positive step. `nonempty` promises one turn, which saves a test."""
        first, stop = (0, first) if stop is None else (first, stop)
        with self.when(nonempty or first < stop):
            counter = self.variable(first)
            for again in self.loop():
                yield counter.value
                counter.value += step
                again.value = counter.value < stop
            self._variables.remove(counter)

    def times(self, count: Index) -> Iterator[Index]:
        """A `range` of at least one turn, which is no loop at all if that is known to be the only one."""
        yield from [0] if isinstance(count, int) and count == 1 else self.range(count, nonempty=True)

    def grid(self, counts: Sequence[Index]) -> Iterator[tuple[Value, ...]]:
        """Yield the indices of nested loops, the last innermost."""
        if not counts:
            yield ()
            return
        for index in self.range(counts[0]):
            for inner in self.grid(counts[1:]):
                yield index, *inner

    def cover(self, count: Index, width: int) -> Iterator[Value]:
        """Yield the starts of blocks that cover `count`, at least `width`. The last moves back to fit, and overlaps."""
        last = count - width
        for start in self.range(0, count, width, nonempty=True):
            yield start if width == 1 else minimum(start, last)

    def lanes_where(self, mask: Value) -> Iterator[Value]:
        """Yield the numbers of the lanes in which a comparison holds."""
        packed = self.builder.cast("zext", self.builder.cast("bitcast", mask.ir, f"i{mask.lanes}"), "i64")
        left = self.variable(Value(self, packed, INT64))
        with self.when(left.value != 0):
            for again in self.loop():
                yield left.value.like(self.builder.call("llvm.cttz.i64", "i64", left.value.ir, self.index(True).ir))
                left.value &= left.value - 1
                again.value = left.value != 0
        self._variables.remove(left)

    def cases(self, *conditions: Index) -> Iterator[int]:
        """Give each case's number for its body. The first whose condition holds runs; end with True for "else"."""
        builder, outer = self.builder, list(self._variables)
        initial = [variable.value for variable in outer]
        exits = []
        for number, condition in enumerate(conditions):
            if condition is False:
                continue
            otherwise = None
            if isinstance(condition, Value):
                body, otherwise = builder.new_block(), builder.new_block()
                builder.branch(condition.ir, body, otherwise)
                builder.block = body
            yield number
            self._variables = list(outer)
            if otherwise is None:
                break
            exits.append((builder.block, [variable.value for variable in outer]))
            builder.block = otherwise
            for variable, value in zip(outer, initial, strict=True):
                variable.value = value
        if exits:
            self._merge(outer, [*exits, (builder.block, [variable.value for variable in outer])])

    def _merge(self, variables: list[Variable], exits: list[tuple[BasicBlock, list[Value]]]) -> None:
        builder = self.builder
        done = builder.new_block()
        for block, _ in exits:
            builder.block = block
            builder.jump(done)
        builder.block = done
        for number, variable in enumerate(variables):
            if any(values[number] is not variable.value for _, values in exits):
                merge = builder.phi(variable.value.ir.type)
                for block, values in exits:
                    merge.add(values[number].ir, block)
                variable.value = variable.value.like(merge.value)

    @contextmanager
    def when(self, condition: Index) -> Iterator[None]:
        for _ in self.cases(self.index(False) if condition is False else condition):
            yield

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Apply an element-wise function of LLVM's to floats, such as "fabs" or "copysign"."""
        first = operands[0]
        suffix = f"v{first.lanes}" * (first.lanes > 1) + f"f{8 * first.dtype.itemsize}"
        return first.like(self.builder.call(f"llvm.{name}.{suffix}", first.ir.type, *(o.ir for o in operands)))

    def call_address(self, address: Value, *words: Index) -> None:
        """Call a C function whose arguments are all integers or pointers."""
        function, arguments = self.pointer(address, INT64).ir, [str(self.index(word).ir) for word in words]
        self.builder.emit(VOID, f"call void {function.text}({', '.join(arguments)})")

    def clock(self) -> Value:
        """Read a counter that ticks `clock_rate()` times in a second."""
        return Value(self, self.builder.call("llvm.readcyclecounter", ir_type(INT64)), INT64)

    def clock_rate(self) -> Value:
        """Return the ticks of `clock` in a second. Arm tells them; on x86 they are taken to be the usual frequency."""
        if not self.target.is_arm:
            return self.constant(2_500_000_000)
        register = SsaValue("metadata", '!{!"cntfrq_el0"}')
        return Value(self, self.builder.call("llvm.read_register.i64", ir_type(INT64), register), INT64)

    @contextmanager
    def flushing(self, words: Pointer) -> Iterator[None]:
        """Within, x86 takes subnormal numbers for zero, and does not slow down on them. It needs two 32-bit words."""
        if self.target.is_x86:
            self.builder.call("llvm.x86.sse.stmxcsr", VOID, words.ir)
            words[1] = words[0] | 0x8040
            self.builder.call("llvm.x86.sse.ldmxcsr", VOID, (words + 1).ir)
        yield
        if self.target.is_x86:
            self.builder.call("llvm.x86.sse.ldmxcsr", VOID, words.ir)

    @contextmanager
    def default_float_mode(self) -> Iterator[None]:
        """Within, floats round to nearest and keep subnormals, whatever mode the thread's owner has set."""
        usual = _USUAL_MXCSR if self.target.is_x86 else 0
        before = self._float_mode()
        differs = before & ~(_MXCSR_FLAGS if self.target.is_x86 else 0) != usual
        with self.when(differs):
            self._set_float_mode(self.constant(usual, before.dtype))
        yield
        with self.when(differs):
            self._set_float_mode(before)

    def _float_mode(self) -> Value:
        if self.target.is_arm:
            return Value(self, self.builder.call("llvm.aarch64.get.fpcr", ir_type(INT64)), INT64)
        if not self.target.is_x86:
            return self.constant(0)
        word = self._stack_word()
        self.builder.call("llvm.x86.sse.stmxcsr", VOID, word.ir)
        return word[0]

    def _set_float_mode(self, mode: Value) -> None:
        if self.target.is_arm:
            self.builder.call("llvm.aarch64.set.fpcr", VOID, mode.ir)
        elif self.target.is_x86:
            word = self._stack_word()
            word[0] = mode
            self.builder.call("llvm.x86.sse.ldmxcsr", VOID, word.ir)

    def _stack_word(self) -> Pointer:
        with self.builder.at_entry():
            return Pointer(self, self.builder.emit(POINTER, "alloca i32"), INT32)

    def pause(self) -> None:
        """Tell the processor that this is a spin wait."""
        if self.target.is_x86:
            self.builder.call("llvm.x86.sse2.pause", VOID)
        elif self.target.is_arm:
            self.builder.call("llvm.aarch64.isb", VOID, constant("i32", [15]))
