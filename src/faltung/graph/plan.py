"""A graph as one program, for all the sizes that its trace serves."""

import itertools
import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung import cpu
from faltung.core.algorithm import PackedWeights
from faltung.core.allocation import allocator, check_fits
from faltung.core.arrays import Array
from faltung.core.dtypes import INT64, UINT8
from faltung.core.symbolic import Index, ShapeEnv, hint
from faltung.core.tensor import TensorDesc
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.program import SizedProgram
from faltung.graph.constants import Constants
from faltung.graph.layout import Layout
from faltung.graph.lower import problem_of
from faltung.graph.nodes import Node
from faltung.graph.passes import optimise
from faltung.graph.report import StepReport, describe

_TIMED_RUNS = 7


class _Step(NamedTuple):
    report: StepReport
    ndim: int
    stages: range
    """Steps that run depth first have the same."""


class Plan:
    """A result is a node, or an array of integers that follow from the sizes."""

    def __init__(
        self,
        results: Sequence[Any],
        inputs: int,
        shape_env: ShapeEnv | None,
        constants: Constants,
        algorithm: str,
        passes: Container[str],
    ) -> None:
        nodes = optimise([each for each in results if isinstance(each, Node)], constants, passes)
        layout, builder, facts = Layout(nodes, inputs, constants, passes), Builder(shape_env), list[Index]()
        for each in results:
            facts += each.shape if isinstance(each, Node) else each.ravel().tolist()
        self.forms = [(each.ndim, each.dtype) if isinstance(each, Node) else (each.shape, INT64) for each in results]
        """A node's number of axes, or the shape of some integers; and the type."""
        self.first_step_fact, self.steps, self.constants = len(facts), list[_Step](), layout.constants
        for task in layout.tasks:
            check_fits(", ".join(task.node.names) or "a result", list(map(hint, task.target.shape)), task.node.dtype)
        for line in layout.lines():
            problems = [problem_of(task, algorithm == "exact") for task in line]
            pairs = [(problem, [place and place.buffer for place in places]) for problem, places in problems]
            tasks = iter(line)
            for choices in cpu.lower_line(pairs, builder, algorithm):
                stages = range(self.steps[-1].stages.stop if self.steps else 0, len(builder.stages))
                for choice, task in zip(choices, tasks, strict=False):
                    facts += choice.flops, *task.target.shape
                    report = describe(task.node, choice.algorithm, depth_first=len(choices) > 1)
                    self.steps.append(_Step(report, task.node.ndim, stages))
        self.program = builder.program(facts)

    def sized(self, values: Sequence[int], tensor: bool) -> "Run | None":
        executable = self.program.sized(values)
        return None if executable is None else Run(self, executable, tensor)


class Run:
    """A plan for one set of sizes."""

    def __init__(self, plan: Plan, executable: SizedProgram, tensor: bool) -> None:
        self.plan, self.executable = plan, executable
        self._makers: list[Callable[[], Array]] = []
        self._is_node = [isinstance(form, int) for form, _ in plan.forms]
        facts = iter(executable.facts)
        for form, dtype in plan.forms:
            if isinstance(form, int):
                shape = tuple(itertools.islice(facts, form))
                check_fits("a result", shape, dtype)
                self._makers.append(allocator(TensorDesc.dense(shape, dtype), "cpu", tensor))
            else:
                self._makers.append(np.fromiter(facts, INT64, np.prod(form, dtype=int)).reshape(form).copy)
        check_fits("the bytes of all activations", (executable.shared_bytes,), UINT8)

    def __call__(self, arrays: Sequence[Array], packed: PackedWeights) -> list[Array]:
        results = [make() for make in self._makers]
        if self.plan.steps:
            self.executable.run((*arrays, *itertools.compress(results, self._is_node)), packed)
        return results

    def steps(self) -> Iterator[StepReport]:
        facts = iter(self.executable.facts[self.plan.first_step_fact :])
        for report, ndim, _ in self.plan.steps:
            yield replace(report, flops=next(facts), shape=tuple(itertools.islice(facts, ndim)))

    def timed_steps(self, arrays: Sequence[Array], packed: PackedWeights) -> Iterator[StepReport]:
        """Each has its median over a few whole runs, in which it finds the caches as the step before has left them.

        Steps that run depth first share their time as they do their operations.
        """
        arrays = (*arrays, *itertools.compress(self(arrays, packed), self._is_node))
        pairs = zip(self.plan.steps, self.steps(), strict=True)
        parts = [
            (stages, [report for _, report in part])
            for stages, part in itertools.groupby(pairs, lambda pair: pair[0].stages)
        ]
        seconds = np.zeros((len(parts), _TIMED_RUNS))
        for turn, (number, (stages, _)) in itertools.product(range(_TIMED_RUNS), enumerate(parts)):
            start = time.perf_counter()
            self.executable.run(arrays, packed, stages)
            seconds[number, turn] = time.perf_counter() - start
        for (_, reports), median in zip(parts, np.median(seconds, axis=1).tolist(), strict=True):
            flops = sum(report.flops for report in reports)
            yield from (
                replace(each, seconds=median * (each.flops / flops if flops else 1 / len(reports))) for each in reports
            )
