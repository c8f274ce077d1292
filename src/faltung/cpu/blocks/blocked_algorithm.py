"""An algorithm as a choice among schemes, for all three passes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from faltung.cpu.blocks.arrays import Arrays
from faltung.cpu.jit import Pointer
from faltung.core.problem import ConvProblem, Pass
from faltung.cpu.blocks.blocking import MAX_SCRATCH_BYTES, Estimate
from faltung.cpu.blocks.correlation import Correlation, correlation_of
from faltung.cpu.runtime.builder import Builder

# Beyond these a plan's tables would be too large.
_MAX_PHASES = 4096
_MAX_TAPS = 1 << 18
# Every block looks at all of the padding.
_MAX_BORDER = 1 << 16


class Candidate(Protocol):
    @property
    def cost(self) -> float: ...

    @property
    def smallest(self) -> list[int]: ...

    def estimate(self, block: Sequence[int]) -> Estimate: ...

    def lower(self, builder: Builder) -> None: ...


class BlockedAlgorithm:
    name: str
    exact = True

    def declines(self, problem: ConvProblem) -> str | None:
        c = correlation_of(Arrays.of(problem))
        if any(sum(walk.border) > _MAX_BORDER for walk in c.walks):
            return f"an axis has more than {_MAX_BORDER} samples of padding to add back"
        if c.phases > _MAX_PHASES:
            return f"the stride has more than {_MAX_PHASES} phases"
        if c.taps > _MAX_TAPS:
            return f"the kernel has more than {_MAX_TAPS} taps"
        return self.objection(c) or (
            None if _best(self, problem) else "its smallest block would outgrow the scratch memory"
        )

    def cost(self, problem: ConvProblem) -> float:
        return best.cost if (best := _best(self, problem)) else math.inf

    def lower(self, problem: ConvProblem, pointers: Sequence[Pointer | None], builder: Builder) -> None:
        best = _ranked(self, correlation_of(Arrays.of(problem, pointers)))
        assert best
        best.lower(builder)

    def objection(self, c: Correlation) -> str | None:
        return None

    def output_schemes(self, c: Correlation) -> Sequence[Candidate]:
        raise NotImplementedError

    def weight_schemes(self, c: Correlation) -> Sequence[Candidate]:
        raise NotImplementedError


@lru_cache(maxsize=8)
def _best(algorithm: BlockedAlgorithm, problem: ConvProblem) -> Candidate | None:
    return _ranked(algorithm, correlation_of(Arrays.of(problem)))


def _ranked(algorithm: BlockedAlgorithm, c: Correlation) -> Candidate | None:
    schemes = algorithm.weight_schemes if c.problem.kind is Pass.GRAD_WEIGHT else algorithm.output_schemes
    ranked = sorted(schemes(c), key=lambda scheme: scheme.cost)
    return next((each for each in ranked if each.estimate(each.smallest).footprint <= MAX_SCRATCH_BYTES), None)
