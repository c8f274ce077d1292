"""A model that has been read and planned. A session imports `onnx` only through this module.

`model.py` checks the model, and `plan.py` cuts it into subgraphs and runs them.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx

from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.model_cache import ModelFolder
from faltung.core.precision import Numerics
from faltung.graph import shapes
from faltung.graph.group import NetworkGroup
from faltung.graph.report import StepReport
from faltung.onnx.declarations import signature_of
from faltung.onnx.errors import ModelError
from faltung.onnx.host import DelegateHost
from faltung.onnx.model import Model, shape_of
from faltung.onnx.options import SessionConfig
from faltung.onnx.plan import ModelPlan, plan_model
from faltung.onnx.records import Contents, SavedRoute
from faltung.onnx.report import SessionReport

if TYPE_CHECKING:
    from faltung.graph.streaming.stream import NetworkStream, Streamable

_VARIANTS = 4
_GUESSED_SIZE = 64


class _PlannedModel(NamedTuple):
    plan: ModelPlan
    group: NetworkGroup
    constant_outputs: dict[str, np.ndarray]


class LoadedModel:
    """Runs checked feeds. Its plans are saved in `folder`, if it has one in the cache.

    A feed that replaces an initializer, or that has axes where a scalar is declared, is planned as a variant.
    """

    def __init__(
        self, contents: Contents, numerics: Numerics, config: SessionConfig, folder: ModelFolder | None
    ) -> None:
        structure = onnx.ModelProto.FromString(contents.structure)
        self._structure, self._weights, self._numerics, self._config = structure, contents.weights, numerics, config
        model, self.folder = Model(structure, contents.weights), folder
        self._default = self._latest = self._planned(model, NetworkGroup(numerics, folder))
        self.signature = signature_of(structure, model)
        self._absent = dict.fromkeys(model.inputs)
        self._scalars = [each.name for each in structure.graph.input if shape_of(each.type) == []]
        self._variants: BoundedCache[tuple[Any, ...], _PlannedModel | None] = BoundedCache(_VARIANTS)
        self._streamables: dict[int, Streamable] = {}

    @property
    def route(self) -> SavedRoute:
        """What a later session needs to run the saved plans without parsing the model."""
        return SavedRoute(self.signature, self._default.constant_outputs, self._scalars, self._default.plan.outlines())

    def state(self) -> dict[str, Any]:
        return {"model": self._structure.SerializeToString(), "weights": self._weights} | self._numerics._asdict()

    def run(
        self, names: Sequence[str], feed: dict[str, Any], run_options: Any, steps: list[StepReport] | None
    ) -> list[Any]:
        """Return the named outputs as new values. If there are `steps`, add each step with its time."""
        (plan, _, constants), feed = self._select(feed)
        values = self._absent | feed
        plan.run(values, run_options, steps)
        unowned = constants | feed
        return [copy.deepcopy(unowned[name]) if name in unowned else values[name] for name in names]

    def compile(self, feed: dict[str, Any]) -> None:
        planned, feed = self._select(feed)
        planned.plan.compile(self._absent | feed)

    def report(self, steps: Sequence[StepReport] | None) -> SessionReport:
        """Report on the latest run, whose `steps` may have been timed."""
        plan = self._latest.plan
        listed = list(plan.steps() if steps is None else steps)
        delegated = [node.proto.op_type for node in dict.fromkeys(plan.delegated())]
        return SessionReport.of(listed, delegated, self._latest.group.networks)

    def stream(self, axis: int) -> "NetworkStream":
        from faltung.graph.streaming.stream import NetworkStream, Streamable

        inputs, outputs = self.signature.inputs, self.signature.outputs
        if len(inputs) != 1 or len(outputs) != 1:
            raise UnsupportedError(f"a stream needs one input and one output, not {len(inputs)} and {len(outputs)}")
        region, (declared,) = self._default.plan.only_region(), inputs.values()
        axis = shapes.axis(axis, len(declared.shape))
        network = self._streamables.setdefault(
            axis, Streamable(region.build_from_floats, axis, self._numerics.algorithm)
        )
        # What cannot stream is refused now, unless these sizes are the wrong ones to guess.
        with suppress(ShapeError):
            network.steps(
                [size if isinstance(size, int) else _GUESSED_SIZE if n else 1 for n, size in enumerate(declared.shape)]
            )
        return NetworkStream(
            network,
            lambda chunk: self.signature.checked_input(declared.name, chunk, axis).astype(FLOAT32, copy=False),
            lambda result: result.astype(region.dtypes[0], copy=False),
        )

    def _planned(self, model: Model, group: NetworkGroup) -> _PlannedModel:
        host = DelegateHost(self._config)
        plan = plan_model(model, host, group)
        host.open()
        return _PlannedModel(
            plan, group, {name: model.constants[name] for name in model.outputs if name in model.constants}
        )

    def _select(self, feed: dict[str, Any]) -> tuple[_PlannedModel, dict[str, Any]]:
        """Return the plan for a feed, and the feed as that plan takes it."""
        overridden = frozenset(feed.keys() & self.signature.overridable.keys())
        ranks = {name: feed[name].ndim for name in self._scalars if name in feed and feed[name].ndim}
        planned = self._variant(overridden, ranks) if overridden or ranks else self._default
        if planned is None:
            # Some nodes are valid only with scalars, for which ONNX Runtime's kernels take any single element.
            for name in ranks:
                if feed[name].size != 1:
                    raise ShapeError(f"input {name!r} has shape {feed[name].shape} but the model takes a scalar")
            return self._select(feed | {name: feed[name].reshape(()) for name in ranks})
        self._latest = planned
        return planned, feed

    def _variant(self, overridden: frozenset[str], ranks: dict[str, int]) -> _PlannedModel | None:
        """Plan with initializers as inputs, and with other ranks for scalars. Return None if those do not fit."""
        key = (overridden, *ranks.items())
        with suppress(KeyError):
            return self._variants[key]
        structure = copy.deepcopy(self._structure)
        for each in structure.graph.input:
            for _ in range(ranks.get(each.name, 0)):
                each.type.tensor_type.shape.dim.add()
        try:
            model = Model(structure, self._weights, overridden)
            return self._variants.remember(key, self._planned(model, self._default.group.variant()))
        except (ModelError, ShapeError):
            if not ranks:
                raise
            return self._variants.remember(key, None)
