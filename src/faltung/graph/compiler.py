"""From a described graph to a plan: the passes, the layout in memory, and a problem for each kernel call.

Each node's `KernelOp.lower` states its problem, and `faltung.cpu.lowering` turns that into stages of one program.
"""

from collections.abc import Container, Sequence
from contextlib import nullcontext

import numpy as np

from faltung.core.allocation import check_fits
from faltung.core.backend import ProgramBuilder, graph_backend
from faltung.core.dtypes import INT64
from faltung.core.progress import with_progress
from faltung.core.symbolic import Index, hint
from faltung.graph.build import Graph
from faltung.graph.ir import Value
from faltung.graph.layout import KernelCall, MemoryLayout
from faltung.graph.passes import optimise
from faltung.graph.passes.bfloat16 import narrow_activations
from faltung.graph.plan import GraphPlan, PlannedStep, ResultForm
from faltung.graph.report import StepReport


def compile_graph(
    graph: Graph,
    results: Sequence[Value | np.ndarray],
    inputs: int,
    algorithm: str,
    passes: Container[str],
    compiles: bool,
) -> GraphPlan:
    """Plan a graph of that many `inputs`. A result that is an array holds integers which follow from the sizes.

    If it `compiles`, other cores compile the first kernels while the later ones are planned.
    """
    values = optimise(graph, [each for each in results if isinstance(each, Value)], passes)
    values = tuple(narrow_activations(values)) if "bfloat16" in passes else values
    graph.names = ("the layout in memory",)
    layout, builder = MemoryLayout(values, inputs, passes), graph_backend().program_builder(graph.shape_env)
    forms, steps, facts = list[ResultForm](), list[PlannedStep](), list[Index]()
    for each in results:
        facts += each.shape if isinstance(each, Value) else each.ravel().tolist()
        forms.append(ResultForm(each.ndim, each.dtype) if isinstance(each, Value) else ResultForm(each.shape, INT64))
    for node, _, outputs in layout.calls:
        for output in outputs:
            check_fits(", ".join(node.names) or "a result", list(map(hint, output.shape)), output.dtype)
    with builder.compiling() if compiles else nullcontext():
        for line in with_progress(list(layout.lines()), "planning and compiling"):
            steps += _lower_line(graph, line, builder, algorithm, facts)
            if compiles:
                builder.compile_ahead()
        return GraphPlan(builder.program(facts), forms, steps, layout.constants)


def _lower_line(
    graph: Graph, line: Sequence[KernelCall], builder: ProgramBuilder, algorithm: str, facts: list[Index]
) -> list[PlannedStep]:
    """Add a line of calls to the program. Their FLOPs and shapes go into `facts`, which each sized plan evaluates."""
    steps = []
    graph.names = line[0].node.names
    problems = [node.op.lower(node, inputs, outputs, algorithm == "exact") for node, inputs, outputs in line]
    calls, done = iter(line), 0
    for stages, choices in builder.lower(problems, algorithm):
        for choice, (node, _, (output, *_)) in zip(choices, calls, strict=False):
            operation, fused = node.op.describe()
            types = " to ".join(dict.fromkeys([*(each.dtype.name for each in node.inputs[:1]), output.dtype.name]))
            name = "" if choice.algorithm == "elementwise" else choice.algorithm
            report = StepReport(operation, name, types, fused=fused, names=node.names, depth_first=len(choices) > 1)
            steps.append(PlannedStep(report, slice(len(facts), len(facts) + 1 + len(output.shape)), stages))
            facts += choice.flops, *output.shape
        done += len(choices)
        graph.names = line[min(done, len(line) - 1)].node.names
    return steps
