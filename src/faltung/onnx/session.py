"""The session, with ONNX Runtime's interface."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import onnx

from faltung.core.arrays import Array
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.graph import shapes
from faltung.graph.report import StepReport
from faltung.graph.streaming.stream import NetworkStream, Streamable
from faltung.onnx import files
from faltung.onnx.interface import Input, ModelMetadata, NodeArg
from faltung.onnx.model import Model, describe, shape_of
from faltung.onnx.plan import ModelPlan, plan_model
from faltung.onnx.report import Report
from faltung.ops.stored import Stored

_PROVIDER = "CPUExecutionProvider"
_OVERRIDING_PLANS = 4
_GUESSED_SIZE = 64


class InferenceSession(Stored, kind="onnx.InferenceSession"):
    """Runs an ONNX model, given as a path or as bytes. Threads may share it.

    `sess_options` and `run_options` apply to the nodes that are delegated to ONNX Runtime. `algorithm` is "auto", or
    "exact" for convolutions that use direct summation.
    """

    def __init__(
        self,
        path_or_bytes: files.Source,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        algorithm: str = "auto",
        **ignored: Any,
    ) -> None:
        if algorithm not in ("auto", "exact"):
            raise ShapeError(f'algorithm is {algorithm!r} but must be "auto" or "exact"')
        self.set_providers(providers)
        self._open(*files.read(path_or_bytes), algorithm, sess_options)

    def _open(self, structure: onnx.ModelProto, weights: dict[str, Array], algorithm: str, options: Any) -> None:
        self._structure, self._weights, self._algorithm, self._options = structure, weights, algorithm, options
        model = Model(structure, weights)
        self._plans: BoundedCache[frozenset[str], tuple[ModelPlan, dict[str, Array]]] = BoundedCache(_OVERRIDING_PLANS)
        self._streamables: dict[int, Streamable] = {}
        self._default = self._latest = self._planned(model)
        declared = {each.name: each for each in structure.graph.input}
        # Earlier formats list every initializer as an input.
        overridable = structure.ir_version >= onnx.IR_VERSION_2019_1_22
        self._inputs = {name: Input(each) for name, each in declared.items() if overridable or name not in weights}
        self._required = [name for name in model.inputs if self._inputs[name].kind != "optional_type"]
        self._arguments = [NodeArg.of(name, declared[name].type) for name in self._inputs]
        self._outputs = [NodeArg.of(each.name, _output_type(each, model)) for each in structure.graph.output]
        self._output_names, self._absent = model.outputs, dict.fromkeys(model.inputs)

    def _planned(self, model: Model) -> tuple[ModelPlan, dict[str, Array]]:
        plan = plan_model(model, self._algorithm, self._options)
        return plan, {name: model.constants[name] for name in model.outputs if name in model.constants}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        """Return the named outputs as new arrays, or all of them if none is named."""
        for name in output_names or ():
            if name not in self._output_names:
                raise ShapeError(f"the model has no output {name!r}; its outputs are {self._output_names}")
        return self._run(output_names or self._output_names, input_feed, run_options)

    def _run(
        self, names: Sequence[str], feed: Mapping[str, Any], run_options: Any, steps: list[StepReport] | None = None
    ) -> list[Any]:
        given = self._checked(feed)
        self._latest = plan, constants = self._plan_for(frozenset(name for name in given if name in self._weights))
        values = self._absent | given
        plan.run(values, run_options, steps)
        unowned = constants | given
        return [copy.deepcopy(unowned[name]) if name in unowned else values[name] for name in names]

    def _checked(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise ShapeError(f"the feed is a {type(feed).__name__} but must be a dict with the keys {self._required}")
        for name in feed:
            if name not in self._inputs:
                raise ShapeError(f"the model has no input {name!r}; its inputs are {list(self._inputs)}")
        for name in self._required:
            if name not in feed:
                raise ShapeError(f"the feed lacks input {name!r}")
        return {name: self._inputs[name].checked(value) for name, value in feed.items()}

    def _plan_for(self, overridden: frozenset[str]) -> tuple[ModelPlan, dict[str, Array]]:
        """An initializer is a constant in every run that does not feed it."""
        if not overridden:
            return self._default
        return self._plans.get(overridden) or self._plans.remember(
            overridden, self._planned(Model(self._structure, self._weights, overridden))
        )

    def compile(self, input_feed: Mapping[str, Any]) -> None:
        """Compile the kernels for a feed's sizes. A model that has delegated nodes runs for that."""
        given = self._checked(input_feed)
        self._plan_for(frozenset(given.keys() & self._weights))[0].compile(self._absent | given)

    def report(self, input_feed: Mapping[str, Any] | None = None) -> Report:
        """The steps of the latest run. Given a feed, it runs that, and times each step."""
        steps: list[StepReport] = []
        if input_feed is None:
            steps += self._latest[0].steps()
        else:
            self._run((), input_feed, None, steps)
        return Report(tuple(steps), [node.proto.op_type for node in dict.fromkeys(self._latest[0].delegated())])

    def stream(self, axis: int = 2) -> NetworkStream:
        """For a model of one input and one output, which takes that input in chunks along `axis`."""
        inputs, outputs = self.get_inputs(), self._output_names
        if len(inputs) != 1 or len(outputs) != 1:
            raise UnsupportedError(f"a stream needs one input and one output, not {len(inputs)} and {len(outputs)}")
        region, checker, shape = self._default[0].only_region(), self._inputs[inputs[0].name], inputs[0].shape
        axis = shapes.axis(axis, len(shape))
        network = self._streamables.setdefault(axis, Streamable(region.build_from_floats, axis, self._algorithm))
        # What cannot stream is refused now, unless these sizes are the wrong ones to guess.
        with suppress(ShapeError):
            network.steps(
                [size if isinstance(size, int) else _GUESSED_SIZE if n else 1 for n, size in enumerate(shape)]
            )
        return NetworkStream(
            network,
            lambda chunk: checker.checked(chunk, axis).astype(FLOAT32, copy=False),
            lambda result: result.astype(region.dtypes[0], copy=False),
        )

    def get_inputs(self) -> list[NodeArg]:
        return [each for each in self._arguments if each.name not in self._weights]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [each for each in self._arguments if each.name in self._weights]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._structure)

    def get_session_options(self) -> Any:
        return self._options

    def get_providers(self) -> list[str]:
        return [_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_PROVIDER: {}}

    def set_providers(self, providers: Sequence[Any] | None = None, provider_options: Any = None) -> None:
        """Like ONNX Runtime, it warns of providers that it lacks, and runs on the CPU."""
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        if lacking := [name for name in names if name != _PROVIDER]:
            warnings.warn(f"faltung.onnx runs on the CPU, and not with {', '.join(lacking)}", stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        """`SessionOptions` do not pickle, so a copy has the default ones."""
        structure = self._structure.SerializeToString()
        return {"model": structure, "weights": self._weights, "algorithm": self._algorithm}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._open(onnx.ModelProto.FromString(state["model"]), state["weights"], state["algorithm"], None)


def _output_type(declared: onnx.ValueInfoProto, model: Model) -> onnx.TypeProto:
    if shape_of(declared.type) is not None:
        return declared.type
    if declared.name in model.constants:
        return describe(declared.name, model.constants[declared.name]).type
    return model.types.get(declared.name, declared.type)
