"""A graph as one program, for all the sizes that pass its guards. It holds no nodes."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faltung.core.algorithm import PackedWeights
from faltung.core.allocation import Recycler, allocator, check_fits
from faltung.core.arrays import ArrayLike
from faltung.core.dtypes import INT64, UINT8, DType
from faltung.core.tensor import TensorDesc
from faltung.graph.report import StepReport

if TYPE_CHECKING:
    from faltung.cpu.runtime.program import Program, SizedProgram
    from faltung.graph.constants import LazyArray

_TIMED_RUNS = 7
_NO_RECYCLERS: Mapping[int, Recycler] = MappingProxyType({})


class ResultForm(NamedTuple):
    """What is known of a result at every size."""

    form: int | tuple[int, ...]
    """The rank of a tensor that the program computes, or the shape of some integers that follow from the sizes."""
    dtype: DType


class PlannedStep(NamedTuple):
    """One row of a plan's report."""

    report: StepReport
    facts: slice
    """Where its operations and the shape of its output lie among the program's facts."""
    stages: range
    """The stages of the program that compute it. Steps that run depth first share theirs."""


@dataclass(eq=False)
class GraphPlan:
    """A program whose first facts are the shapes of the results, or the integers that they are."""

    program: "Program"
    results: Sequence[ResultForm]
    steps: Sequence[PlannedStep]
    constants: Sequence["LazyArray"]
    """The constants that the program reads."""

    @property
    def bytes(self) -> int:
        return self.program.bytes

    def sized(self, values: Sequence[int]) -> "SizedPlan | None":
        executable = self.program.sized(values)
        return None if executable is None else SizedPlan(self, executable)


class SizedPlan:
    """A graph's plan for one set of sizes."""

    def __init__(self, plan: GraphPlan, executable: "SizedProgram") -> None:
        self.plan, self.executable, self.bytes = plan, executable, executable.bytes
        self._is_computed = [isinstance(form, int) for form, _ in plan.results]
        self._makers: dict[bool, list[Callable[[], ArrayLike]]] = {}
        check_fits("the bytes of all activations", (executable.shared_bytes,), UINT8)

    def __call__(
        self, arrays: Sequence[ArrayLike], packed: PackedWeights, recyclers: Mapping[int, Recycler] = _NO_RECYCLERS
    ) -> list[ArrayLike]:
        """Compute the results, as tensors if any input is one."""
        tensor = any(type(array) is not np.ndarray for array in arrays)
        if (makers := self._makers.get(tensor)) is None:
            makers = self._makers[tensor] = list(self._result_makers(tensor, recyclers))
        results = [make() for make in makers]
        if self.plan.steps:
            self.executable.run((*arrays, *itertools.compress(results, self._is_computed)), packed)
        return results

    def _result_makers(self, tensor: bool, recyclers: Mapping[int, Recycler]) -> Iterator[Callable[[], Any]]:
        facts = iter(self.executable.facts)
        for position, (form, dtype) in enumerate(self.plan.results, -len(self.plan.results)):
            if isinstance(form, int):
                shape = tuple(itertools.islice(facts, form))
                check_fits("a result", shape, dtype)
                if position in recyclers:
                    yield partial(recyclers[position].new_array, shape, dtype)
                else:
                    yield allocator(TensorDesc.dense(shape, dtype), "cpu", tensor)
            else:
                yield np.fromiter(facts, INT64, np.prod(form, dtype=int)).reshape(form).copy

    def steps(self) -> Iterator[StepReport]:
        for step in self.plan.steps:
            flops, *shape = self.executable.facts[step.facts]
            yield replace(step.report, flops=flops, shape=tuple(shape))

    def timed_steps(
        self, arrays: Sequence[ArrayLike], packed: PackedWeights, recyclers: Mapping[int, Recycler]
    ) -> Iterator[StepReport]:
        """The steps, each with its median time over a few whole runs, so that it finds the caches as in a real one.

        Steps that run depth first share their time as they do their operations.
        """
        arrays = (*arrays, *itertools.compress(self(arrays, packed, recyclers), self._is_computed))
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
