"""Nodes that run in ONNX Runtime, as one sub-model. It is imported only once a model needs it."""

import re
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from faltung.core.errors import FaltungError, UnsupportedError
from faltung.core.settings import get_num_threads
from faltung.onnx.errors import ModelError, RunError
from faltung.onnx.model import SMALL, Model, OnnxNode, describe

_BUILT_IN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_COPIED_OPTIONS = (
    *("graph_optimization_level", "intra_op_num_threads", "use_deterministic_compute"),
    *("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "logid"),
)
# Protobuf holds at most 2 GB, so larger weights than these go to ONNX Runtime beside the sub-model.
_EMBEDDED_BYTES = 1 << 20
_FATAL = 4


class Delegate:
    def __init__(
        self,
        model: Model,
        nodes: Sequence[OnnxNode],
        inputs: Sequence[str],
        outputs: Sequence[str],
        options: Any = None,
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, list(inputs), list(outputs)
        self._session = _open(model, nodes, [_declared(model, name) for name in inputs], outputs, options)

    def run(self, values: Sequence[Any], run_options: Any = None) -> Sequence[Any]:
        try:
            return self._session.run(self.outputs, dict(zip(self.inputs, values, strict=True)), run_options)
        except Exception as error:  # Its errors share no other base.
            raise RunError(str(error)) from error


def complete_types(model: Model, options: Any) -> None:
    """Ask ONNX Runtime for the types that follow nodes which the `onnx` package does not know, or objects to."""
    unknown = [name for node in model.nodes for name in node.outputs if name and name not in model.types]
    if not (unknown or model.doubt):
        return
    large = [describe(name, value) for name, value in model.constants.items() if value.size > SMALL]
    wanted = unknown or [name for name in model.nodes[-1].outputs if name]
    try:
        session = _open(model, model.nodes, [*model.inputs.values(), *large], wanted, options, optimise=False)
    except FaltungError as error:
        if model.doubt:
            raise ModelError(f"the model is not valid: {model.doubt}") from error
        raise
    for output in session.get_outputs():
        kind = model.types[output.name] = _parsed(output.type)
        # It gives an unknown rank as it gives a scalar.
        for size in output.shape if kind.HasField("tensor_type") else ():
            kind.tensor_type.shape.dim.add(dim_value=size if isinstance(size, int) else None)


def _parsed(text: str) -> onnx.TypeProto:
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "map":
        key, value = inner.split(",", 1)
        return helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), _parsed(value))
    if kind in ("seq", "optional"):
        return (helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto)(_parsed(inner))
    return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value((inner or kind).upper()), None)


def _declared(model: Model, name: str) -> onnx.ValueInfoProto:
    """ONNX Runtime holds a feed to its declared sizes, so an inner value declares only its rank."""
    if name in model.inputs:
        return model.inputs[name]
    value = helper.make_value_info(name, model.types[name])
    for dim in value.type.tensor_type.shape.dim:
        dim.Clear()
    return value


def _open(
    model: Model,
    nodes: Sequence[OnnxNode],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str],
    options: Any,
    optimise: bool = True,
) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise UnsupportedError(f"{nodes[0]} needs ONNX Runtime: pip install onnxruntime") from error

    # Operators that a user has registered come only with the user's own options.
    borrowed = options is not None and any(node.proto.domain not in _BUILT_IN_DOMAINS for node in nodes)
    settings = options if borrowed else _settings(onnxruntime.SessionOptions(), options)
    if not (optimise or borrowed):
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    part = onnx.ModelProto(
        ir_version=model.proto.ir_version, opset_import=model.proto.opset_import, functions=model.proto.functions
    )
    part.graph.name = "delegated"
    part.graph.node.extend(node.proto for node in nodes)
    part.graph.input.extend(inputs)
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    given, beside = {each.name for each in inputs}, {}
    for name in dict.fromkeys(name for node in nodes for name in node.reads):
        if (value := model.constants.get(name)) is None or name in given:
            continue
        if borrowed or value.nbytes <= _EMBEDDED_BYTES or value.dtype.kind not in "fiu":
            part.graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            beside[name] = onnxruntime.OrtValue.ortvalue_from_numpy(value if value.flags.c_contiguous else value.copy())
            kind, place = helper.np_dtype_to_tensor_dtype(value.dtype), onnx.TensorProto.EXTERNAL
            tensor = part.graph.initializer.add(name=name, dims=value.shape, data_type=kind, data_location=place)
            tensor.external_data.add(key="location", value="beside")
    if beside:
        settings.add_external_initializers(list(beside), list(beside.values()))
    try:
        session = onnxruntime.InferenceSession(
            part.SerializeToString(), settings, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:
        lacking = re.search("NOT_IMPLEMENTED|not a registered|under development|Unsupported model IR", str(error))
        raise (UnsupportedError if lacking else ModelError)(f"ONNX Runtime refuses its nodes: {error}") from error
    session.weights_beside = beside  # It may go on reading them.
    return session


def _settings(settings: Any, given: Any) -> Any:
    for name in _COPIED_OPTIONS if given is not None else ():
        setattr(settings, name, getattr(given, name))
    settings.intra_op_num_threads = settings.intra_op_num_threads or get_num_threads()
    # Its errors come back as exceptions, and threads that spun on after its run would take the cores from ours.
    settings.log_severity_level = _FATAL
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    # Without this, its sums of bytes saturate on processors that lack VNNI.
    settings.add_session_config_entry("session.x64quantprecision", "1")
    return settings
