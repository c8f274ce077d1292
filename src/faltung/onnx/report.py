"""What a session does, step by step."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from faltung.graph.network import Network
from faltung.graph.report import StepReport, tabulate
from faltung.onnx.model import Model
from faltung.onnx.partition import Executor, Subgraph

_NAMED_OPERATORS = 4


@dataclass(frozen=True)
class SessionReport:
    steps: tuple[StepReport, ...]
    delegated: list[str]
    """The operator type of each node that is left to ONNX Runtime."""
    plans: int = 0
    """How many plans the session has made."""
    loaded_plans: int = 0
    """How many it has found in the cache."""
    plan_cause: str = ""
    """The nodes whose sizes asked for the latest plan that it made, or another reason."""

    @classmethod
    def of(cls, steps: Iterable[StepReport], delegated: list[str], networks: Sequence[Network]) -> Self:
        latest = max(networks, key=lambda network: network.planned_at, default=None)
        made, loaded = sum(each.plans_made for each in networks), sum(each.plans_loaded for each in networks)
        return cls(tuple(steps), delegated, made, loaded, latest.latest_cause if latest else "")

    @property
    def planning(self) -> str:
        cause = f"; the latest was made for {self.plan_cause}" if self.plans else ""
        return f"Plans: {self.plans} made, {self.loaded_plans} loaded{cause}"

    @property
    def delegation(self) -> str:
        counts = ", ".join(f"{count} {operator}" for operator, count in Counter(self.delegated).most_common())
        return f"Left to ONNX Runtime: {counts or 'nothing'}"

    def __str__(self) -> str:
        steps = tabulate(self.steps) if self.steps else "The steps depend on sizes that only a run tells."
        return f"{steps}\n{self.planning}\n{self.delegation}"


def whole_step(model: Model, subgraph: Subgraph, seconds: float | None) -> StepReport:
    """Describe a subgraph that runs in ONNX Runtime or in Python as one step."""
    operators = [operator for operator, _ in Counter(node.proto.op_type for node in subgraph.nodes).most_common()]
    return StepReport(
        "delegated" if subgraph.executor is Executor.RUNTIME else "eager",
        "onnxruntime" if subgraph.executor is Executor.RUNTIME else "",
        str(model.dtype(subgraph.outputs[0]) or ""),
        fused=(*operators[:_NAMED_OPERATORS], *["..."] * (len(operators) > _NAMED_OPERATORS)),
        names=tuple(node.name for node in subgraph.nodes),
        seconds=seconds,
    )
