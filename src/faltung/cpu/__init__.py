"""The CPU back end: kernels emitted through LLVM for the processor at hand."""

from collections.abc import Sequence
from typing import Any

from faltung.core.algorithm import Explanation, choose
from faltung.core.operand import Operand
from faltung.core.problem import ConvProblem
from faltung.core.sizes import Index, Trace
from faltung.core.windows import WindowProblem
from faltung.cpu.blocks.feed import feed
from faltung.cpu.conv import CONVOLUTIONS
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Buffer, array_buffer
from faltung.cpu.runtime.program import Executable, Program
from faltung.cpu.runtime.workspace import held_bytes as workspace_bytes
from faltung.cpu.runtime.workspace import release as release_workspace
from faltung.cpu.windows import WINDOWS

__all__ = ["ALGORITHMS", "FOLLOWS_SIZES", "lower", "plan", "plan_with_feed", "release_workspace", "workspace_bytes"]

ALGORITHMS: dict[type, Sequence[Any]] = {ConvProblem: CONVOLUTIONS, WindowProblem: WINDOWS}
FOLLOWS_SIZES = True


def lower(problem: Any, pointers: Sequence[Buffer | None], builder: Builder, algorithm: str = "auto") -> Explanation:
    """Add the stages that solve `problem` on the arrays at `pointers`. The workspace is the whole program's to tell."""
    best, declined = choose(ALGORITHMS[type(problem)], problem, algorithm)
    best.lower(problem, pointers, builder)
    return Explanation(best.name, 0, problem.flops, declined)


def _in_order(problem: Any) -> list[Buffer | None]:
    return [operand and array_buffer(position, operand.dtype) for position, operand in enumerate(problem.arrays)]


def plan(
    problem: Any, algorithm: str, device: str, trace: Trace | None, facts: Sequence[Index]
) -> tuple[Program, Explanation]:
    builder = Builder(trace)
    explanation = lower(problem, _in_order(problem), builder, algorithm)
    return builder.program(facts), explanation


def plan_with_feed(problem: ConvProblem, algorithm: str, joined: Operand, chunk: Operand, time: int) -> Executable | None:
    """A plan that runs on two more arrays: the buffer `joined`, which holds the layer's input, and `chunk`.

    It copies the chunk to the buffer's end, runs the layer, and moves what is still needed to the buffer's start.
    """
    builder = Builder()
    lower(problem, _in_order(problem), builder, algorithm)
    feed(builder, len(problem.arrays), joined, chunk, time)
    return builder.program().sized()
