"""The vocabulary in which kernels are written, and the compiler behind it."""

from faltung.core.symbolic import Index, ceil_div, clamp, dot, maximum, minimum, round_up, where
from faltung.cpu.jit.convert import convert
from faltung.cpu.jit.kernel import Kernel, Sums, Variable
from faltung.cpu.jit.routine import Known, Routine, known_if_one, routine
from faltung.cpu.jit.values import Pointer, Value, join
from faltung.cpu.target import Target, current_target, working_type

__all__ = [
    "Index",
    "Kernel",
    "Known",
    "Pointer",
    "Routine",
    "Sums",
    "Target",
    "Value",
    "Variable",
    "ceil_div",
    "clamp",
    "convert",
    "current_target",
    "dot",
    "join",
    "known_if_one",
    "maximum",
    "minimum",
    "round_up",
    "routine",
    "where",
    "working_type",
]
