"""What a session does, step by step."""

from collections import Counter
from dataclasses import dataclass

from faltung.graph.report import StepReport, tabulate
from faltung.onnx.model import Model
from faltung.onnx.partition import Executor, Subgraph

_NAMED_OPERATORS = 4


@dataclass(frozen=True)
class Report:
    steps: tuple[StepReport, ...]
    delegated: list[str]
    """The operator type of each node that is left to ONNX Runtime."""

    @property
    def delegation(self) -> str:
        counts = ", ".join(f"{count} {operator}" for operator, count in Counter(self.delegated).most_common())
        return f"Left to ONNX Runtime: {counts or 'nothing'}"

    def __str__(self) -> str:
        steps = tabulate(self.steps) if self.steps else "The steps depend on sizes that only a run tells."
        return f"{steps}\n{self.delegation}"


def whole_step(model: Model, subgraph: Subgraph, seconds: float | None) -> StepReport:
    """A subgraph that is not a graph, as one step."""
    operators = [operator for operator, _ in Counter(node.proto.op_type for node in subgraph.nodes).most_common()]
    return StepReport(
        "delegated" if subgraph.executor is Executor.RUNTIME else "node by node",
        "onnxruntime" if subgraph.executor is Executor.RUNTIME else "",
        str(model.dtype(subgraph.outputs[0]) or ""),
        fused=(*operators[:_NAMED_OPERATORS], *["..."] * (len(operators) > _NAMED_OPERATORS)),
        names=tuple(node.name for node in subgraph.nodes),
        seconds=seconds,
    )
