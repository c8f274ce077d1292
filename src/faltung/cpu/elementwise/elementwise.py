"""A chain over whole arrays: the copy routine, with the chain as its epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.algorithm import Sole
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.functions import chain_cost
from faltung.core.symbolic import surely
from faltung.cpu.blocks.blocking import Split, count_blocks, locate
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK, loops_over, split_loops
from faltung.cpu.jit import Kernel, Pointer, Value, ceil_div, routine
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy, plan_route
from faltung.cpu.micro.epilogue import Epilogue
from faltung.cpu.runtime.builder import Builder, Stage


class _ElementwiseJob(NamedTuple):
    splits: tuple[Split, ...]
    views: tuple[View, ...]
    """The result's view, and then each input's."""
    route: Route
    epilogue: Epilogue | None


@routine
def _apply_chain(k: Kernel, task: Value, job: _ElementwiseJob) -> None:
    k.is_glue()
    starts, counts = locate(task, job.splits)
    copy(k, job.route, counts, *(view.at(*starts) for view in job.views), epilogue=job.epilogue)


def lower_elementwise(problem: ElementwiseProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
    machine, result, dtype = current_machine(), problem.result, problem.working_type
    loops = loops_over(range(len(result.shape)), (result, *problem.inputs))
    sides = list(zip(*(loop.strides for loop in loops), strict=True))
    moving = result.size * result.dtype.itemsize * min(len(sides), 3) // machine.costs.bytes_per_cycle
    cycles = moving + result.size * chain_cost(problem.chain) // (2 * machine.target.lanes(dtype))
    splits = split_loops(loops, ceil_div(cycles + 1, CYCLES_PER_TASK))
    route = plan_route([loop.length for loop in loops], sides, [surely(split.blocks == 1) for split in splits])
    views = tuple(map(View, (pointers[-1], *pointers[:-1]), sides))
    job = _ElementwiseJob(splits, views, route, Epilogue.of(problem.chain, dtype))
    builder.add(Stage(_apply_chain, job, count_blocks(splits), cycles))


class ElementwiseAlgorithm(Sole):
    name = "elementwise"
    lower = staticmethod(lower_elementwise)
