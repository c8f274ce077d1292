"""A model's pieces, run one after the other."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from faltung.core.cache import BoundedCache
from faltung.core.dtypes import is_float
from faltung.core.errors import UnsupportedError
from faltung.graph.report import StepReport
from faltung.onnx.delegate import Delegate, complete_types
from faltung.onnx.folding import fold_constants
from faltung.onnx.interpreter import Interpreter
from faltung.onnx.model import SMALL, Model, Node
from faltung.onnx.operators import RULES
from faltung.onnx.partition import Piece, Runner, partition
from faltung.onnx.region import Declined, Region
from faltung.onnx.report import whole_step
from faltung.onnx.roles import CONVOLUTIONS, Role, assign_roles

_SIZED_BY_DATA = ("", "NonZero", "Unique", "Compress", "NonMaxSuppression", "Range", "Cast")
_REMEMBERED_REFUSALS = 64


class Settings(NamedTuple):
    algorithm: str
    options: Any
    """The user's `SessionOptions`, or None."""
    fixed: bool = False
    """Whether every value is expected to have the same shape in every run."""


class Plan:
    def __init__(self, model: Model, roles: dict[Node, Role], outputs: Sequence[str], settings: Settings) -> None:
        pieces = partition(roles, outputs, model.constants)
        self._stages = [_Stage(model, piece, roles, settings) for piece in pieces]
        last_readers = {name: piece for piece in pieces for name in piece.inputs}
        self._spent = [
            [name for name in piece.inputs if last_readers[name] is piece and name not in outputs] for piece in pieces
        ]

    def run(self, values: dict[str, Any], run_options: Any = None, steps: list[StepReport] | None = None) -> None:
        """Add the outputs to `values`, and take from it what is spent. If there are `steps`, add each with its time."""
        for stage, spent in zip(self._stages, self._spent, strict=True):
            stage.run(values, run_options, steps)
            for name in spent:
                del values[name]

    def compile(self, values: dict[str, Any]) -> None:
        """A model in pieces tells its inner sizes only by running."""
        if len(self._stages) == 1 and isinstance(region := self._stages[0].runner, Region):
            with suppress(Declined):
                region.compile([values[name] for name in self._stages[0].piece.inputs])
                return
        self.run(values)

    def steps(self) -> Iterator[StepReport]:
        """Those of the latest run."""
        for stage in self._stages:
            yield from stage.steps()

    def delegated(self) -> Iterator[Node]:
        for stage in self._stages:
            yield from stage.delegated()

    def only_region(self) -> Region:
        """For a stream."""
        foreign = [node for stage in self._stages if not isinstance(stage.runner, Region) for node in stage.piece.nodes]
        if len(self._stages) == 1 and isinstance(region := self._stages[0].runner, Region):
            return region
        blamed = next((node for node in foreign if node.operator not in RULES), foreign[0] if foreign else "the model")
        raise UnsupportedError(f"{blamed} cannot stream: it does not run in our graph")


def plan_model(model: Model, algorithm: str, options: Any) -> Plan:
    complete_types(model, options)
    fold_constants(model, options)
    roles = assign_roles(model)
    dtypes, shapes = map(model.dtype, model.inputs), map(model.shape, model.inputs)
    fixed = (
        all(dtype is not None and (is_float(dtype) or dtype.itemsize == 1) for dtype in dtypes)
        and all(shape is not None and None not in shape for shape in shapes)
        and not any(role is Role.FOREIGN and node.operator in _SIZED_BY_DATA for node, role in roles.items())
    )
    return Plan(model, roles, model.outputs, Settings(algorithm, options, fixed))


class _Stage:
    """One piece. At sizes where its graph declines a node, a plan that delegates that operator stands in."""

    def __init__(self, model: Model, piece: Piece, roles: dict[Node, Role], settings: Settings) -> None:
        self._model, self.piece, self._roles, self._settings = model, piece, roles, settings
        self.runner: Delegate | Region | Interpreter
        if piece.runner is Runner.RUNTIME:
            self.runner = Delegate(model, piece.nodes, piece.inputs, piece.outputs, settings.options)
        elif piece.runner is Runner.GRAPH:
            self.runner = Region(model, piece, roles, settings.algorithm, settings.fixed)
        else:
            self.runner = Interpreter(model, piece, settings.algorithm)
        self._stand_ins: dict[str, Plan] = {}
        self._refusals: BoundedCache[tuple[Any, ...], Plan] = BoundedCache(_REMEMBERED_REFUSALS)
        self._latest: Plan | None = None

    def run(self, values: dict[str, Any], run_options: Any, steps: list[StepReport] | None) -> None:
        given = [values[name] for name in self.piece.inputs]
        stand_in = self._refusals.get(_sizes(given)) if self._refusals else None
        if stand_in is None:
            try:
                start = time.perf_counter()
                values.update(zip(self.piece.outputs, self.runner.run(given, run_options), strict=True))
            except Declined as refusal:
                stand_in = self._refusals.remember(_sizes(given), self._stand_in(refusal.node.operator))
        self._latest = stand_in
        if stand_in:
            own = dict(zip(self.piece.inputs, given, strict=True))
            stand_in.run(own, run_options, steps)
            values.update((name, own[name]) for name in self.piece.outputs)
        elif steps is not None:
            steps += self._steps(given, time.perf_counter() - start)

    def steps(self) -> Sequence[StepReport]:
        try:
            return list(self._latest.steps()) if self._latest else self._steps(None, None)
        except Declined as refusal:
            self._latest = self._stand_in(refusal.node.operator)
            return self.steps()

    def delegated(self) -> Sequence[Node]:
        if self.piece.runner is Runner.RUNTIME:
            return self.piece.nodes
        return list(self._latest.delegated()) if self._latest else ()

    def _steps(self, given: Sequence[Any] | None, seconds: float | None) -> Sequence[StepReport]:
        if isinstance(self.runner, Region):
            return self.runner.steps() if given is None else self.runner.timed_steps(given)
        return [whole_step(self._model, self.piece, seconds)]

    def _stand_in(self, operator: str) -> Plan:
        if operator not in self._stand_ins:
            instead = Role.LONE_CONVOLUTION if operator in CONVOLUTIONS else Role.FOREIGN
            roles = {node: self._roles[node] for node in self.piece.nodes}
            roles |= {
                node: instead for node in roles if node.operator == operator and roles[node] is not Role.ARITHMETIC
            }
            self._stand_ins[operator] = Plan(self._model, roles, self.piece.outputs, self._settings)
        return self._stand_ins[operator]


def _sizes(values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        value.tobytes() if value.dtype.kind == "i" and value.size <= SMALL else value.shape for value in values
    )
