"""The protocol that algorithms follow, and the choice among them."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from faltung.core.cache import BoundedCache
from faltung.core.errors import UnsupportedError
from faltung.core.symbolic import Index

ALGORITHM_NAMES = ("generic", "direct", "depthwise", "im2col", "col2im", "winograd", "fft")

# Winograd's forms take up to 7 times the weights, and a spectrum of a few weights takes a megabyte.
_FORMS_PER_WEIGHT, _LEAST_ROOM = 12, 8 << 20


class PackedWeights(BoundedCache[Hashable, Any]):
    """Where a layer or a model keeps the forms of its weights that plans have made."""

    def __init__(self, weight_bytes: int) -> None:
        super().__init__(_FORMS_PER_WEIGHT * weight_bytes + _LEAST_ROOM)


class Problem(Protocol):
    """A frozen description of some work."""

    @property
    def flops(self) -> Index: ...


P = TypeVar("P", contravariant=True)
A = TypeVar("A", bound="Algorithm[Any]")


class Algorithm(Protocol[P]):
    """What `choose` asks of a candidate. On the CPU, the one chosen then gets `lower(problem, pointers, builder)`."""

    @property
    def name(self) -> str: ...

    @property
    def exact(self) -> bool:
        """Whether it uses direct summation: it adds the definition's own products, unlike Winograd and FFT."""

    def why_unsupported(self, problem: P) -> str | None:
        """The reason why it cannot take the problem, if there is one."""

    def cost(self, problem: P) -> float:
        """An estimate of the time, in a unit that the back end's algorithms share."""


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


def choose(candidates: Sequence[A], problem: Problem, wanted: str) -> tuple[A, dict[str, str]]:
    """The cheapest of the candidates that `wanted` allows (a name, "auto" or "exact"), and why not the others."""
    costs, declined = {}, {}
    for candidate in candidates:
        if wanted not in ("auto", "exact", candidate.name):
            declined[candidate.name] = f"{wanted} is forced"
        elif wanted == "exact" and not candidate.exact:
            declined[candidate.name] = "it does not use direct summation"
        elif reason := candidate.why_unsupported(problem):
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
    return best, declined


class Sole:
    """The only algorithm for its kind of problem."""

    exact = True

    def why_unsupported(self, problem: Any) -> str | None:
        return None

    def cost(self, problem: Any) -> float:
        return 0
