"""Nodes that run in ONNX Runtime, which is imported only once a model needs it."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import onnx
from onnx import helper

from faltung.core.dtypes import INT64
from faltung.core.errors import FaltungError
from faltung.onnx.declarations import parse_type
from faltung.onnx.errors import ModelError, RunError
from faltung.onnx.host import DelegateHost
from faltung.onnx.model import SMALL, Model, OnnxNode, describe, without_shape
from faltung.onnx.ort_values import EXTENDED_TYPES, to_array, to_ort_value
from faltung.onnx.submodels import Submodel


class Delegate:
    """Runs some nodes of a model in the `host`'s session."""

    def __init__(
        self, model: Model, nodes: Sequence[OnnxNode], inputs: Sequence[str], outputs: Sequence[str], host: DelegateHost
    ) -> None:
        self._host = host
        declared = [_declared(model, name) for name in inputs]
        if any(node.operator == "Resize" and node.input(3) for node in nodes):
            # Given the rank of x, ONNX Runtime's inference refuses `sizes` of a length that it does not know.
            declared = [helper.make_value_info(each.name, without_shape(each.type)) for each in declared]
        self._part = part = _submodel(model, nodes, declared, outputs)
        self._extended_inputs = [each.type.tensor_type.elem_type in EXTENDED_TYPES for each in part.inputs]
        self._has_extended_outputs = not EXTENDED_TYPES.keys().isdisjoint(part.outputs.values())
        host.add(part)

    def run(self, values: Sequence[Any], run_options: Any = None) -> Sequence[Any]:
        session, ports, _ = self._host.find(self._part)
        if any(self._extended_inputs):
            values = [to_ort_value(v) if wrap else v for v, wrap in zip(values, self._extended_inputs, strict=True)]
        feed = dict(zip(ports.inputs, values, strict=True)) | ports.switches
        try:
            if not self._has_extended_outputs:
                return session.run(ports.outputs, feed, run_options)
            feed = {name: each if hasattr(each, "data_ptr") else to_ort_value(each) for name, each in feed.items()}
            return [to_array(each).copy() for each in session.run_with_ort_values(ports.outputs, feed, run_options)]
        except Exception as error:  # Its errors share no other base.
            raise RunError(str(error)) from error


def evaluate(model: Model, nodes: Sequence[OnnxNode], outputs: Sequence[str], host: DelegateHost) -> Sequence[Any]:
    """Run nodes that read only constants, in a session that is dropped afterwards."""
    return Delegate(model, nodes, [], outputs, DelegateHost(host.config)).run([])


def complete_types(model: Model, host: DelegateHost) -> None:
    """Ask ONNX Runtime for the types that follow nodes which the `onnx` package does not know, or objects to."""
    _ask_for_types(model, model.nodes, model.doubt, host)
    if any(node.branches for node in model.nodes):
        # If a branch is valid only where it is taken, its types stay unknown, and its `If` is delegated.
        with suppress(FaltungError):
            _ask_for_types(model, list(model.flattened()), "", host)


def _ask_for_types(model: Model, nodes: Sequence[OnnxNode], doubt: str, host: DelegateHost) -> None:
    unknown = [name for node in nodes for name in node.outputs if name and name not in model.types]
    if not (unknown or doubt):
        return
    large = [describe(name, value) for name, value in model.constants.items() if value.size > SMALL]
    wanted = unknown or [name for name in nodes[-1].outputs if name]
    try:
        part = _submodel(model, nodes, [*model.inputs.values(), *large], wanted)
        session = host.open_alone(part, optimise=False).session
    except FaltungError as error:
        if doubt:
            raise ModelError(f"the model is not valid: {doubt}") from error
        raise
    for output in session.get_outputs():
        kind = model.types[output.name] = parse_type(output.type)
        # It gives an unknown rank as it gives a scalar.
        for size in output.shape if kind.HasField("tensor_type") else ():
            kind.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)


def _declared(model: Model, name: str) -> onnx.ValueInfoProto:
    """ONNX Runtime holds a feed to its declared sizes, so an inner value declares only its rank.

    The length of a list of sizes stays, since it tells the rank of what is reshaped by it, which a `Scan` must know.
    """
    if name in model.inputs:
        return model.inputs[name]
    value = helper.make_value_info(name, model.types[name])
    dims = value.type.tensor_type.shape.dim
    is_shape = model.dtype(name) == INT64 and len(dims) == 1 and 0 < dims[0].dim_value <= SMALL
    for dim in () if is_shape else dims:
        dim.Clear()
    return value


def _submodel(
    model: Model, nodes: Sequence[OnnxNode], inputs: list[onnx.ValueInfoProto], outputs: Sequence[str]
) -> Submodel:
    whole, given = model.proto, {each.name for each in inputs}
    reads = [name for node in nodes for name in node.reads if name not in given]
    return Submodel(
        onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions),
        [node.proto for node in nodes],
        inputs,
        {name: model.types[name].tensor_type.elem_type if name in model.types else 0 for name in outputs},
        {name: model.constants[name] for name in reads if name in model.constants},
    )
