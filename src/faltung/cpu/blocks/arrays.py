"""A convolution's arrays, as views of their buffers."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.problem import ConvProblem
from faltung.cpu.jit import Pointer
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.builder import Builder, Packing
from faltung.cpu.runtime.memory import array_buffer


class Arrays(NamedTuple):
    problem: ConvProblem
    first: View
    second: View
    bias: View | None
    operands: tuple[View, ...]
    """The epilogue's further inputs."""
    prologue_operands: tuple[View, ...]
    result: View

    @staticmethod
    def of(problem: ConvProblem, pointers: Sequence[Pointer | None] | None = None) -> "Arrays":
        """Pair a problem's descriptors with buffers. Without `pointers` they get dummies, which do for an estimate."""
        pointers = pointers or [operand and array_buffer(0, operand.dtype) for operand in problem.arrays]
        pairs = zip(pointers, problem.arrays, strict=True)
        first, second, *others, result = (View(at, each.strides) for at, each in pairs if at and each)
        bias, count = others.pop(0) if problem.bias else None, len(problem.epilogue.operands)
        return Arrays(problem, first, second, bias, tuple(others[:count]), tuple(others[count:]), result)

    def pack(self, builder: Builder, packing: Packing) -> None:
        """Have the weights packed: once for all if they are constants, and otherwise in every run."""
        builder.pack(packing, (self.second.pointer, self.bias and self.bias.pointer) if self.problem.prepared else None)
