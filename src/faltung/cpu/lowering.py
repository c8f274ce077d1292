"""From problems to the stages of a program: one problem alone, or all those of a graph.

`lower` takes the cheapest of a problem's `ALGORITHMS`, which adds stages to a `Builder`. A stage is a number of
independent tasks that one routine does. Most convolutions go on from `conv/direct.py` through `blocks/`, whose
docstring is a map, to the microkernel in `micro/gemm.py`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from faltung.core.algorithm import Explanation, choose
from faltung.core.backend import BoundProblem, Lowered
from faltung.core.buffers import ArgumentBuffer, BufferView, ConstantBuffer, TemporaryBuffer
from faltung.core.dense import AttentionProblem, MatmulProblem, RecurrentProblem, RowProblem
from faltung.core.elementwise import ArgReduceProblem, CumSumProblem, ElementwiseProblem, ReduceProblem
from faltung.core.filters import FilterProblem, PartitionedProblem, PolyphaseProblem
from faltung.core.problem import ConvProblem, FedProblem, Pass
from faltung.core.symbolic import Index, ShapeEnv
from faltung.core.windows import WindowProblem
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.depth_first import BlockedLayer, divide, lower_bands
from faltung.cpu.blocks.feed import feed
from faltung.cpu.conv import CONVOLUTIONS
from faltung.cpu.conv.fft.partitioned import PARTITIONED
from faltung.cpu.conv.rewrites import rewritten
from faltung.cpu.dense import ATTENTION, MATMUL, RECURRENCE, ROWS
from faltung.cpu.elementwise import ARG_REDUCTIONS, CUMULATIVE_SUMS, ELEMENTWISE, REDUCTIONS
from faltung.cpu.filters import FILTERS, POLYPHASE
from faltung.cpu.indexing import INDEXING
from faltung.cpu.jit import compiler
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Arena, Buffer, Region, array_buffer, table
from faltung.cpu.runtime.program import Program
from faltung.cpu.windows import WINDOWS

ALGORITHMS: dict[type, Sequence[Any]] = {
    ConvProblem: CONVOLUTIONS,
    WindowProblem: WINDOWS,
    ElementwiseProblem: ELEMENTWISE,
    ArgReduceProblem: ARG_REDUCTIONS,
    CumSumProblem: CUMULATIVE_SUMS,
    ReduceProblem: REDUCTIONS,
    MatmulProblem: MATMUL,
    RowProblem: ROWS,
    AttentionProblem: ATTENTION,
    RecurrentProblem: RECURRENCE,
    FilterProblem: FILTERS,
    PolyphaseProblem: POLYPHASE,
    PartitionedProblem: PARTITIONED,
    **INDEXING,
}


def lower(problem: Any, pointers: Sequence[Buffer | None], builder: Builder, algorithm: str = "auto") -> Explanation:
    """Choose an algorithm for `problem`, and add the stages that solve it on the arrays at `pointers`."""
    if isinstance(problem, FedProblem):
        *inputs, joined, chunk, result = pointers
        assert joined and chunk
        explanation = lower(problem.layer, [*inputs, result], builder, algorithm)
        feed(builder, problem, joined, chunk)
        return explanation
    if isinstance(problem, ConvProblem) and algorithm in ("auto", "exact") and (pieces := rewritten(problem, pointers)):
        choices = [lower(*piece, builder, algorithm) for piece in pieces]
        return replace(choices[0], flops=problem.flops)
    representative = problem.representative if isinstance(problem, ConvProblem) else problem
    best, declined = choose(ALGORITHMS[type(problem)], representative, algorithm)
    best.lower(problem, pointers, builder)
    return Explanation(best.name, 0, problem.flops, declined)


def plan(
    problem: Any, algorithm: str, device: str, shape_env: ShapeEnv | None, facts: Sequence[Index]
) -> tuple[Program, Explanation]:
    """The program for one problem, whose arrays are a run's arguments."""
    builder = Builder(shape_env)
    pointers = [operand and array_buffer(position, operand.dtype) for position, operand in enumerate(problem.arrays)]
    explanation = lower(problem, pointers, builder, algorithm)
    return builder.program(facts), explanation


class GraphLowering:
    """The CPU's `ProgramBuilder`. It runs neighbouring convolutions depth first where that is cheaper."""

    def __init__(self, shape_env: ShapeEnv | None) -> None:
        self._builder = Builder(shape_env)
        self._starts: dict[ConstantBuffer | TemporaryBuffer, Buffer] = {}

    def lower(self, line: Sequence[BoundProblem], algorithm: str) -> Iterator[Lowered]:
        calls: list[tuple[Any, list[Buffer | None]]] = [
            (problem, [view and self._pointer(view) for view in views]) for problem, views in line
        ]
        layers = [_as_layer(problem, algorithm) if len(line) > 1 else None for problem, _ in calls]
        for part, bands in divide(layers):
            first, (problem, pointers) = len(self._builder.stages), calls[part.start]
            if bands is None:
                choices = [
                    lower(problem, pointers, self._builder, algorithm if type(problem) is ConvProblem else "auto")
                ]
            else:
                lower_bands(bands, [Arrays.of(*calls[number]) for number in part], self._builder)
                names = (layer.algorithm.name for layer in layers[part.start : part.stop] if layer)
                choices = [Explanation(name, 0, line[n].problem.flops, {}) for n, name in zip(part, names, strict=True)]
            yield Lowered(range(first, len(self._builder.stages)), choices)

    def compile_ahead(self) -> None:
        self._builder.compile_ahead()

    def compiling(self) -> AbstractContextManager[object]:
        return compiler.batch()

    def program(self, facts: Sequence[Index]) -> Program:
        return self._builder.program(facts)

    def _pointer(self, view: BufferView) -> Buffer:
        buffer = view.buffer
        if isinstance(buffer, ArgumentBuffer):
            return array_buffer(buffer.position, view.dtype) + view.offset
        if buffer not in self._starts:
            if isinstance(buffer, TemporaryBuffer):
                self._starts[buffer] = Arena(Region.SHARED).take(buffer.count, buffer.dtype)
            else:
                is_symbolic = buffer.array.dtype == object
                self._starts[buffer] = table(buffer.array.ravel().tolist() if is_symbolic else buffer.array, view.dtype)
                if buffer.identity is not None:
                    self._builder.identify(self._starts[buffer], buffer.identity)
        return self._starts[buffer] + view.offset


program_builder = GraphLowering


def _as_layer(problem: Any, algorithm: str) -> BlockedLayer | None:
    """Return a problem as a layer that could run depth first, if it is a forward pass on the macrokernel."""
    if not (isinstance(problem, ConvProblem) and problem.kind is Pass.FORWARD):
        return None
    best, _ = choose(CONVOLUTIONS, problem.representative, algorithm)
    return BlockedLayer(best, problem.representative) if isinstance(best, BlockedAlgorithm) else None
