"""Filters of one array, a block at a time: it is read once, passes through the cache, and is written once."""

from collections.abc import Sequence

from faltung.core.algorithm import Sole
from faltung.core.filters import FilterProblem
from faltung.cpu.filters.banded import banded_schedule
from faltung.cpu.filters.blocks import filter_stage
from faltung.cpu.filters.polyphase import Polyphase
from faltung.cpu.filters.sliding_ranks import sliding_schedule, suits_network
from faltung.cpu.jit import Pointer
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import Arena, Region


class Filtering(Sole):
    name = "filter"

    def lower(self, problem: FilterProblem, pointers: Sequence[Pointer], builder: Builder) -> None:
        scratch = Arena(Region.SCRATCH)
        if problem.terms[0][0].kind == "rank" and not suits_network(problem):
            schedule = sliding_schedule(problem, scratch)
        else:
            schedule = banded_schedule(problem, pointers[1], scratch)
        builder.add(filter_stage(problem, pointers, schedule, scratch))


FILTERS, POLYPHASE = (Filtering(),), (Polyphase(),)
