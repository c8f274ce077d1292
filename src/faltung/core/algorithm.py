"""The protocol that algorithms follow, and the choice among them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from faltung.core.cache import BoundedCache
from faltung.core.errors import UnsupportedError

ALGORITHM_NAMES = ("generic", "direct", "depthwise", "im2col", "col2im", "winograd", "fft")

PackedWeights: TypeAlias = BoundedCache[Hashable, Any]
"""Where a layer keeps the forms of its weights that plans have made."""


class Problem(Protocol):
    """A frozen description of some work."""

    @property
    def flops(self) -> int: ...


class Plan(Protocol):
    """A problem made ready to run, any number of times and from any thread."""

    @property
    def workspace_bytes(self) -> int: ...

    def run(self, arrays: Sequence[Any], packed: PackedWeights | None) -> None:
        """Compute the results, which come last in `arrays`.

        Each entry is None, a NumPy array or a tensor. Only its address counts: the problem has its shape and
        strides. `packed` is given if and only if the problem is prepared.
        """


P = TypeVar("P", contravariant=True)


class Algorithm(Protocol[P]):
    @property
    def name(self) -> str: ...

    @property
    def exact(self) -> bool:
        """Whether it computes the defining sum."""

    def declines(self, problem: P) -> str | None:
        """The reason why it cannot take the problem, if there is one."""

    def cost(self, problem: P) -> float:
        """An estimate of the time, in a unit that the back end's algorithms share."""

    def plan(self, problem: P) -> Plan: ...


class Backend(Protocol):
    """The module `faltung.cpu` or `faltung.cuda`."""

    def algorithms_for(self, problem: Any, device: str) -> Sequence[Algorithm[Any]]: ...

    def workspace_bytes(self) -> int: ...

    def release_workspace(self) -> None: ...


@dataclass(frozen=True)
class Explanation:
    """Which algorithm takes a problem, and why the others do not."""

    algorithm: str
    workspace_bytes: int
    flops: int
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.algorithm}: {self.flops:,} FLOP, {self.workspace_bytes:,} bytes of workspace"]
        return "\n".join(lines + [f"  not {name}: {reason}" for name, reason in self.declined.items()])


def choose(candidates: Sequence[Algorithm[Any]], problem: Problem, wanted: str) -> tuple[Plan, Explanation]:
    """Plan with the cheapest of the candidates that `wanted` allows: a name, "auto" or "exact"."""
    costs, declined = {}, {}
    for candidate in candidates:
        if wanted not in ("auto", "exact", candidate.name):
            declined[candidate.name] = f"{wanted} is forced"
        elif wanted == "exact" and not candidate.exact:
            declined[candidate.name] = "it does not compute the defining sum"
        elif reason := candidate.declines(problem):
            declined[candidate.name] = reason
        else:
            costs[candidate] = candidate.cost(problem)
    if not costs:
        reason = declined.get(wanted, "this device does not have it")
        raise UnsupportedError(f'algorithm "{wanted}" cannot take this problem: {reason}. Use algorithm="auto".')
    best = min(costs, key=costs.__getitem__)
    for other, cost in costs.items():
        if other is not best:
            declined[other.name] = f"its estimated cost is {cost / max(costs[best], 1e-9):.2f} times as high"
    plan = best.plan(problem)
    return plan, Explanation(best.name, plan.workspace_bytes, problem.flops, declined)
