"""The CPU back end: kernels emitted through LLVM for the processor at hand.

`lower` takes the cheapest of a problem's `ALGORITHMS`, which adds stages to a `Builder`. A stage is a number of
independent tasks that one routine does. Most convolutions go on from `conv/direct.py` through `blocks/`, whose
docstring is a map, to the microkernel in `micro/gemm.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from faltung.core.algorithm import Explanation, choose
from faltung.core.dense import AttentionProblem, MatmulProblem, RecurrentProblem, RowProblem
from faltung.core.elementwise import ArgReduceProblem, CumSumProblem, MapProblem, ReduceProblem
from faltung.core.filters import FilterProblem, PolyphaseProblem
from faltung.core.problem import ConvProblem, FedProblem, Pass
from faltung.core.symbolic import Index, ShapeEnv
from faltung.core.windows import WindowProblem
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocked_algorithm import BlockedAlgorithm
from faltung.cpu.blocks.depth_first import BlockedLayer, divide, lower_bands
from faltung.cpu.blocks.feed import feed
from faltung.cpu.conv import CONVOLUTIONS
from faltung.cpu.conv.rewrites import rewritten
from faltung.cpu.dense import ATTENTION, MATMUL, RECURRENCE, ROWS
from faltung.cpu.elementwise import ARG_REDUCTIONS, CUMULATIVE_SUMS, ELEMENTWISE, REDUCTIONS
from faltung.cpu.filters import FILTERS, POLYPHASE
from faltung.cpu.indexing import INDEXING
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Buffer, array_buffer
from faltung.cpu.runtime.program import Program
from faltung.cpu.runtime.workspace import held_bytes as workspace_bytes
from faltung.cpu.runtime.workspace import release as release_workspace
from faltung.cpu.windows import WINDOWS

__all__ = [
    "ALGORITHMS",
    "FEEDS",
    "FOLLOWS_SIZES",
    "lower",
    "lower_line",
    "plan",
    "release_workspace",
    "workspace_bytes",
]

ALGORITHMS: dict[type, Sequence[Any]] = {
    ConvProblem: CONVOLUTIONS,
    WindowProblem: WINDOWS,
    MapProblem: ELEMENTWISE,
    ArgReduceProblem: ARG_REDUCTIONS,
    CumSumProblem: CUMULATIVE_SUMS,
    ReduceProblem: REDUCTIONS,
    MatmulProblem: MATMUL,
    RowProblem: ROWS,
    AttentionProblem: ATTENTION,
    RecurrentProblem: RECURRENCE,
    FilterProblem: FILTERS,
    PolyphaseProblem: POLYPHASE,
    **INDEXING,
}
FOLLOWS_SIZES = FEEDS = True


def lower(problem: Any, pointers: Sequence[Buffer | None], builder: Builder, algorithm: str = "auto") -> Explanation:
    """Add the stages that solve `problem` on the arrays at `pointers`. The workspace is the whole program's to tell."""
    if isinstance(problem, FedProblem):
        *inputs, joined, chunk, result = pointers
        explanation = lower(problem.layer, [*inputs, result], builder, algorithm)
        feed(builder, problem, joined, chunk)  # type: ignore[arg-type]
        return explanation
    if isinstance(problem, ConvProblem) and algorithm in ("auto", "exact") and (pieces := rewritten(problem, pointers)):
        choices = [lower(*piece, builder, algorithm) for piece in pieces]
        return replace(choices[0], flops=problem.flops)
    representative = problem.representative if isinstance(problem, ConvProblem) else problem
    best, declined = choose(ALGORITHMS[type(problem)], representative, algorithm)
    best.lower(problem, pointers, builder)
    return Explanation(best.name, 0, problem.flops, declined)


def lower_line(
    line: Sequence[tuple[Any, Sequence[Buffer | None]]], builder: Builder, algorithm: str
) -> Iterator[list[Explanation]]:
    """`lower` for problems of which only the next reads each one's result, as its first operand.

    It yields as soon as it has added the stages of a problem, or of several that run depth first.
    """
    layers = [_as_layer(problem, algorithm) if len(line) > 1 else None for problem, _ in line]
    for part, bands in divide(layers):
        if bands is None:
            problem, pointers = line[part.start]
            yield [lower(problem, pointers, builder, algorithm if isinstance(problem, ConvProblem) else "auto")]
        else:
            lower_bands(bands, [Arrays.of(*line[number]) for number in part], builder)
            yield [Explanation(layers[number].algorithm.name, 0, line[number][0].flops, {}) for number in part]  # type: ignore[union-attr]


def _as_layer(problem: Any, algorithm: str) -> BlockedLayer | None:
    if not (isinstance(problem, ConvProblem) and problem.kind is Pass.FORWARD):
        return None
    best, _ = choose(CONVOLUTIONS, problem.representative, algorithm)
    return BlockedLayer(best, problem.representative) if isinstance(best, BlockedAlgorithm) else None


def _in_order(problem: Any) -> list[Buffer | None]:
    return [operand and array_buffer(position, operand.dtype) for position, operand in enumerate(problem.arrays)]


def plan(
    problem: Any, algorithm: str, device: str, shape_env: ShapeEnv | None, facts: Sequence[Index]
) -> tuple[Program, Explanation]:
    builder = Builder(shape_env)
    explanation = lower(problem, _in_order(problem), builder, algorithm)
    return builder.program(facts), explanation
