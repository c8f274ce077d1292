"""A function under construction: its loops, branches and variables.

Python's `for` and `if` run while emitting, and so unroll and specialise. `k.range`, `k.when` and `k.cases` are
loops and branches in the machine code; their bodies run once, and must not be left with `break` or `return`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from faltung.core.dtypes import BOOL, INT32, INT64, DType
from faltung.core.symbolic import Index, minimum
from faltung.cpu.jit.values import POINTER, Pointer, Value, ir_type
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
    def __init__(self, function: Any, target: Target) -> None:
        self.target = target
        self.builder = ir.IRBuilder(function.append_basic_block())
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
        """One number in every lane, or a number for each."""
        numbers = number if isinstance(number, Sequence) else [number] * lanes
        elements = [ir.Constant(ir_type(dtype), float(n) if dtype.kind == "f" else int(n)) for n in numbers]
        value = elements[0] if len(elements) == 1 else ir.Constant(ir_type(dtype, len(elements)), elements)
        return Value(self, value, dtype, len(elements))

    def index(self, number: Index) -> Value:
        return number if isinstance(number, Value) else self.constant(number, BOOL if type(number) is bool else INT64)

    def pointer(self, address: Value, dtype: DType) -> Pointer:
        return Pointer(self, self.builder.inttoptr(address.ir, POINTER), dtype)

    def variable(self, initial: Index) -> Variable:
        self._variables.append(Variable(self.index(initial)))
        return self._variables[-1]

    def zeros(self, rows: int, columns: int, dtype: DType) -> Sums:
        zero = self.constant(0, dtype, self.lanes(dtype))
        return Sums({(row, column): self.variable(zero) for row in range(rows) for column in range(columns)})

    def loop(self) -> Iterator[Variable]:
        """Run the body, and again for as long as it sets the variable that it is given to true."""
        builder, outer = self.builder, list(self._variables)
        entry, body = builder.block, builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        merges = [builder.phi(variable.value.ir.type) for variable in outer]
        for variable, merge in zip(outer, merges, strict=True):
            merge.add_incoming(variable.value.ir, entry)
            variable.value = variable.value.like(merge)
        again = self.variable(False)
        yield again
        for variable, merge in zip(outer, merges, strict=True):
            merge.add_incoming(variable.value.ir, builder.block)
        done = builder.append_basic_block()
        builder.cbranch(again.value.ir, body, done)
        builder.position_at_end(done)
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
        """Nested loops, the last innermost."""
        if not counts:
            yield ()
            return
        for index in self.range(counts[0]):
            for inner in self.grid(counts[1:]):
                yield index, *inner

    def cover(self, count: Index, width: int) -> Iterator[Value]:
        """Starts of blocks that cover `count`, at least `width`. The last moves back to fit, and overlaps."""
        last = count - width
        for start in self.range(0, count, width, nonempty=True):
            yield start if width == 1 else minimum(start, last)

    def lanes_where(self, mask: Value) -> Iterator[Value]:
        """The numbers of the lanes in which a comparison holds."""
        packed = self.builder.zext(self.builder.bitcast(mask.ir, ir.IntType(mask.lanes)), ir_type(INT64))
        left = self.variable(Value(self, packed, INT64))
        with self.when(left.value != 0):
            for again in self.loop():
                yield left.value.like(self.builder.cttz(left.value.ir, self.index(True).ir))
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
                body, otherwise = builder.append_basic_block(), builder.append_basic_block()
                builder.cbranch(condition.ir, body, otherwise)
                builder.position_at_end(body)
            yield number
            self._variables = list(outer)
            if otherwise is None:
                break
            exits.append((builder.block, [variable.value for variable in outer]))
            builder.position_at_end(otherwise)
            for variable, value in zip(outer, initial, strict=True):
                variable.value = value
        if exits:
            self._merge(outer, [*exits, (builder.block, [variable.value for variable in outer])])

    def _merge(self, variables: list[Variable], exits: list[tuple[Any, list[Value]]]) -> None:
        builder = self.builder
        done = builder.append_basic_block()
        for block, _ in exits:
            builder.position_at_end(block)
            builder.branch(done)
        builder.position_at_end(done)
        for number, variable in enumerate(variables):
            if any(values[number] is not variable.value for _, values in exits):
                merge = builder.phi(variable.value.ir.type)
                for block, values in exits:
                    merge.add_incoming(values[number].ir, block)
                variable.value = variable.value.like(merge)

    @contextmanager
    def when(self, condition: Index) -> Iterator[None]:
        for _ in self.cases(self.index(False) if condition is False else condition):
            yield

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """An element-wise function of LLVM's on floats, such as "fabs" or "copysign"."""
        first = operands[0]
        suffix = f"v{first.lanes}" * (first.lanes > 1) + f"f{8 * first.dtype.itemsize}"
        return first.like(self.call_intrinsic(f"llvm.{name}.{suffix}", first.ir.type, *(o.ir for o in operands)))

    def call_intrinsic(self, name: str, returns: Any, *arguments: Any) -> Any:
        return self.builder.call(self.declare(name, returns, [argument.type for argument in arguments]), arguments)

    def declare(self, name: str, returns: Any, parameters: Sequence[Any]) -> Any:
        module = self.builder.module
        return module.globals.get(name) or ir.Function(module, ir.FunctionType(returns, parameters), name)

    def call_address(self, address: Value, *words: Index) -> None:
        """Call a C function whose arguments are all integers or pointers."""
        signature = ir.FunctionType(ir.VoidType(), [ir_type(INT64)] * len(words))
        function = self.builder.inttoptr(address.ir, signature.as_pointer())
        self.builder.call(function, [self.index(word).ir for word in words])

    def clock(self) -> Value:
        """A counter that ticks `clock_rate()` times in a second."""
        return Value(self, self.call_intrinsic("llvm.readcyclecounter", ir_type(INT64)), INT64)

    def clock_rate(self) -> Value:
        """Arm tells it. On x86 it is the processor's nominal frequency, which is taken to be the usual one."""
        if not self.target.is_arm:
            return self.constant(2_500_000_000)
        register = self.builder.module.add_metadata(["cntfrq_el0"])
        return Value(self, self.call_intrinsic("llvm.read_register.i64", ir_type(INT64), register), INT64)

    @contextmanager
    def flushing(self, words: Pointer) -> Iterator[None]:
        """Within, x86 takes subnormal numbers for zero, and does not slow down on them. It needs two 32-bit words."""
        if self.target.is_x86:
            self.call_intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), words.ir)
            words[1] = words[0] | 0x8040
            self.call_intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), (words + 1).ir)
        yield
        if self.target.is_x86:
            self.call_intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), words.ir)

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
            return Value(self, self.call_intrinsic("llvm.aarch64.get.fpcr", ir_type(INT64)), INT64)
        if not self.target.is_x86:
            return self.constant(0)
        word = self._stack_word()
        self.call_intrinsic("llvm.x86.sse.stmxcsr", ir.VoidType(), word.ir)
        return word[0]

    def _set_float_mode(self, mode: Value) -> None:
        if self.target.is_arm:
            self.call_intrinsic("llvm.aarch64.set.fpcr", ir.VoidType(), mode.ir)
        elif self.target.is_x86:
            word = self._stack_word()
            word[0] = mode
            self.call_intrinsic("llvm.x86.sse.ldmxcsr", ir.VoidType(), word.ir)

    def _stack_word(self) -> Pointer:
        with self.builder.goto_entry_block():
            word = self.builder.alloca(ir_type(INT32))
        word.type = POINTER
        return Pointer(self, word, INT32)

    def pause(self) -> None:
        """Tell the processor that this is a spin wait."""
        if self.target.is_x86:
            self.call_intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        elif self.target.is_arm:
            self.call_intrinsic("llvm.aarch64.isb", ir.VoidType(), ir.Constant(ir.IntType(32), 15))
