"""An algorithm as a choice among schemes, for all three passes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.runtime.program import Program
from faltung.cpu.steps.correlation import Correlation, correlation_of

# Beyond these the tables, or the smallest block, would outgrow the scratch limit.
_MAX_PHASES = 4096
_MAX_WINDOW = 1 << 17
# Every block looks at all of the padding.
_MAX_BORDER = 1 << 16


class Candidate(Protocol):
    @property
    def cost(self) -> float: ...

    def plan(self) -> Program: ...


class BlockedAlgorithm:
    name: str
    exact = True

    def declines(self, problem: ConvProblem) -> str | None:
        c = correlation_of(problem)
        if any(sum(walk.border) > _MAX_BORDER for walk in c.walks):
            return f"an axis has more than {_MAX_BORDER} samples of padding to fold back"
        if c.phases > _MAX_PHASES:
            return f"the stride has more than {_MAX_PHASES} phases"
        if math.prod(walk.taps if walk.up == 1 else max(walk.taps, walk.reach) for walk in c.walks) > _MAX_WINDOW:
            return f"one window spans more than {_MAX_WINDOW} samples"
        return self.objection(c)

    def cost(self, problem: ConvProblem) -> float:
        return _best(self, problem).cost

    def plan(self, problem: ConvProblem) -> Program:
        return _best(self, problem).plan()

    def objection(self, c: Correlation) -> str | None:
        return None

    def output_schemes(self, c: Correlation) -> Sequence[Candidate]:
        raise NotImplementedError

    def weight_schemes(self, c: Correlation) -> Sequence[Candidate]:
        raise NotImplementedError


@lru_cache(maxsize=8)
def _best(algorithm: BlockedAlgorithm, problem: ConvProblem) -> Candidate:
    schemes = algorithm.weight_schemes if problem.kind is Pass.GRAD_WEIGHT else algorithm.output_schemes
    return min(schemes(correlation_of(problem)), key=lambda scheme: scheme.cost)
