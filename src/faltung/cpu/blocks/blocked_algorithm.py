"""The base of the algorithms that run on the macrokernel. Each offers some schedules, and the cheapest is taken."""

import math
from collections.abc import Sequence
from functools import lru_cache

from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.blocks.blocking import MAX_SCRATCH_BYTES
from faltung.cpu.blocks.correlation import Correlation, correlation_of
from faltung.cpu.blocks.schedule import Schedule
from faltung.cpu.blocks.sizing import lower_macrokernel
from faltung.cpu.blocks.weight_gradient import WeightGradient
from faltung.cpu.jit import Pointer
from faltung.cpu.machine import Machine, current_machine
from faltung.cpu.runtime.builder import Builder

# Beyond these a plan's tables would be too large.
_MAX_PHASES = 4096
_MAX_TAPS = 1 << 18
# Every block looks at all of the padding.
_MAX_BORDER = 1 << 16


class BlockedAlgorithm:
    """A subclass lists its schedules. `lower` hands the cheapest to `sizing.py`, which adds the macrokernel's stage."""

    name: str
    exact = True
    too_large = "its smallest block would outgrow the scratch memory"

    def why_unsupported(self, problem: ConvProblem) -> str | None:
        choice = _choose(self, problem, current_machine())
        return choice if isinstance(choice, str) else None

    def cost(self, problem: ConvProblem) -> float:
        choice = _choose(self, problem, current_machine())
        return math.inf if isinstance(choice, str) else choice.cost

    def schedule(self, problem: ConvProblem) -> Schedule | WeightGradient:
        choice = _choose(self, problem.representative, current_machine())
        assert not isinstance(choice, str)
        return choice

    def lower(self, problem: ConvProblem, pointers: Sequence[Pointer | None], builder: Builder) -> None:
        choice = self.schedule(problem)
        c = correlation_of(Arrays.of(problem, pointers), choice.c.arrangement)
        if isinstance(choice, Schedule):
            lower_macrokernel(choice, c, builder)
        else:
            choice.lower(c, builder)

    def why_unsuitable(self, c: Correlation) -> str | None:
        """Return why this algorithm cannot take a correlation, or None. The macrokernel's limits are checked apart."""
        return None

    def output_schedules(self, c: Correlation) -> Sequence[Schedule]:
        """List the candidates for a forward pass or an input gradient."""
        raise NotImplementedError

    def weight_schedules(self, c: Correlation) -> Sequence[WeightGradient]:
        """List the candidates for a weight gradient."""
        raise NotImplementedError


@lru_cache(maxsize=256)
def _choose(algorithm: BlockedAlgorithm, problem: ConvProblem, machine: Machine) -> Schedule | WeightGradient | str:
    """Return the cheapest schedule that fits the scratch memory, or why there is none."""
    c = correlation_of(Arrays.of(problem))
    if any(sum(dim.border) > _MAX_BORDER for dim in c.dims):
        return f"an axis has more than {_MAX_BORDER} samples of padding to add back"
    if c.phases > _MAX_PHASES:
        return f"the stride has more than {_MAX_PHASES} phases"
    if c.taps > _MAX_TAPS:
        return f"the kernel has more than {_MAX_TAPS} taps"
    if reason := algorithm.why_unsuitable(c):
        return reason
    schedules: Sequence[Schedule | WeightGradient]
    schedules = algorithm.weight_schedules(c) if problem.kind is Pass.GRAD_WEIGHT else algorithm.output_schedules(c)
    fitting = [each for each in schedules if each.estimate(each.smallest).footprint <= MAX_SCRATCH_BYTES]
    return min(fitting, key=lambda schedule: schedule.cost) if fitting else algorithm.too_large
