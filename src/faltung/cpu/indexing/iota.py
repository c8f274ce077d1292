"""Filling an array with 0, 1, 2 and so on."""

from collections.abc import Sequence

from faltung.core.algorithm import Sole
from faltung.core.indexing import IotaProblem
from faltung.cpu.blocks.blocking import Split
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK
from faltung.cpu.jit import Kernel, Pointer, Value, routine
from faltung.cpu.micro.copy import View
from faltung.cpu.runtime.builder import Builder, Stage


@routine
def _count(k: Kernel, task: Value, job: tuple[Split, View]) -> None:
    split, result = job
    start, length = split.block(task)
    for index in k.range(start, start + length, nonempty=True):
        result.at(index).pointer[0] = index


class IotaAlgorithm(Sole):
    name = "iota"

    def lower(self, problem: IotaProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        split = Split.of(problem.result.size, CYCLES_PER_TASK)
        builder.add(Stage(_count, (split, View(pointers[0], problem.result.strides)), split.blocks, split.size))
