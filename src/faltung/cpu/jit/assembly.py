"""Writing a function as the text of LLVM's assembly language.

llvmlite's own builder makes an object of each instruction and prints them all afterwards, which takes longer than LLVM
needs to compile them. Here a type is its text, and an instruction is a line as soon as it is emitted.
"""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

POINTER, VOID = "ptr", "void"


class SsaValue(NamedTuple):
    """An operand: a register or a constant."""

    type: str
    text: str

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


def vector_of(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def constant(element: str, numbers: Sequence[float]) -> SsaValue:
    """Return a scalar, or a vector of several numbers."""
    if len(numbers) == 1:
        return SsaValue(element, _literal(element, numbers[0]))
    return SsaValue(
        vector_of(element, len(numbers)), f"<{', '.join(f'{element} {_literal(element, n)}' for n in numbers)}>"
    )


def splat(element: str, number: float, lanes: int) -> SsaValue:
    text = _literal(element, number)
    return SsaValue(element, text) if lanes == 1 else SsaValue(vector_of(element, lanes), f"splat ({element} {text})")


def _literal(element: str, number: float) -> str:
    """A float of either width is written as the bits of a double."""
    if element.startswith("i"):
        return str(int(number))
    exact = ctypes.c_float(float(number)).value if element == "float" else float(number)
    return f"0x{struct.pack('>d', exact).hex()}"


class BasicBlock:
    def __init__(self, label: str) -> None:
        self.label, self.terminator = label, ""
        self.phis: list[Phi] = []
        self.lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join([f"{self.label}:", *map(str, self.phis), *self.lines, self.terminator])


class Phi:
    """A value that depends on the block from which its own is entered."""

    def __init__(self, value: SsaValue) -> None:
        self.value = value
        self._incoming: list[str] = []

    def add(self, value: SsaValue, block: BasicBlock) -> None:
        assert value.type == self.value.type, f"a variable of {self.value.type} is given {value.type}"
        self._incoming.append(f"[{value.text}, %{block.label}]")

    def __str__(self) -> str:
        return f"{self.value.text} = phi {self.value.type} {', '.join(self._incoming)}"


class FunctionWriter:
    """A function that returns nothing. Instructions go to the end of its present `block`."""

    def __init__(self, symbol: str, parameters: Sequence[str]) -> None:
        self.symbol = symbol
        self.parameters = [SsaValue(kind, f"%p{number}") for number, kind in enumerate(parameters)]
        self._blocks: list[BasicBlock] = []
        self._declarations: dict[str, str] = {}
        self._registers = 0
        self.block = self.new_block()

    def module(self, triple: str, attributes: str) -> str:
        """Return the text of a module that defines the function, which ends with its present block."""
        self.block.terminator = "ret void"
        header = f'define void @"{self.symbol}"({", ".join(map(str, self.parameters))}) {attributes} {{'
        lines = f'target triple = "{triple}"', header, *map(str, self._blocks), "}", *self._declarations.values()
        return "\n".join(lines)

    def emit(self, kind: str, instruction: str) -> SsaValue:
        """Add an instruction whose result has this type."""
        if kind == VOID:
            self.block.lines.append(instruction)
            return SsaValue(VOID, "")
        self._registers += 1
        name = f"%v{self._registers}"
        self.block.lines.append(f"{name} = {instruction}")
        return SsaValue(kind, name)

    def binary(self, operation: str, a: SsaValue, b: SsaValue, result: str | None = None) -> SsaValue:
        """Add arithmetic, or a comparison, whose `result` is of another type than its operands."""
        assert a.type == b.type, f"{operation} of {a.type} and {b.type}"
        return self.emit(result or a.type, f"{operation} {a.type} {a.text}, {b.text}")

    def cast(self, operation: str, value: SsaValue, kind: str) -> SsaValue:
        return value if value.type == kind else self.emit(kind, f"{operation} {value} to {kind}")

    def call(self, name: str, returns: str, *arguments: SsaValue) -> SsaValue:
        """Call an intrinsic or another module's function, which is declared as its first call uses it."""
        if name not in self._declarations:
            self._declarations[name] = f'declare {returns} @"{name}"({", ".join(each.type for each in arguments)})'
        return self.emit(returns, f'call {returns} @"{name}"({", ".join(map(str, arguments))})')

    def new_block(self) -> BasicBlock:
        self._blocks.append(BasicBlock(f"b{len(self._blocks)}"))
        return self._blocks[-1]

    def phi(self, kind: str) -> Phi:
        self._registers += 1
        self.block.phis.append(Phi(SsaValue(kind, f"%v{self._registers}")))
        return self.block.phis[-1]

    def jump(self, target: BasicBlock) -> None:
        self.block.terminator = f"br label %{target.label}"

    def branch(self, condition: SsaValue, taken: BasicBlock, otherwise: BasicBlock) -> None:
        self.block.terminator = f"br {condition}, label %{taken.label}, label %{otherwise.label}"

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Within, instructions go to the function's first block."""
        present, self.block = self.block, self._blocks[0]
        yield
        self.block = present
