"""A checked model: its nodes in order, its constants, and the type of each value."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from onnx import helper, numpy_helper

from faltung.core.arrays import Array
from faltung.core.cache import cached_property
from faltung.core.dtypes import DType
from faltung.onnx.errors import ModelError
from faltung.onnx.files import subgraphs

SMALL = 64
"""A tensor of up to this many elements can hold shapes, axes or padding."""

QUANTIZED_FORMS = {"QGemm": "Gemm"} | {
    f"QLinear{name}": name
    for name in ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
}
"""The operators of its own that ONNX Runtime's quantiser writes, each with the one whose attributes it has."""

# Before the oldest, operators broadcast by other rules. An operator revised after the newest is left to ONNX Runtime.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 29
_ONNX_ERRORS = (
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError),
    *(RuntimeError, ValueError, IndexError, TypeError),
)


@dataclass(eq=False)
class OnnxNode:
    proto: onnx.NodeProto
    operator: str
    """Its type, or "" unless it is a quantised form or a standard operator in a version that this package knows."""
    version: int
    """The opset in which its operator was last revised."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """An optional input or output that is left out has the name ""."""
    reads: tuple[str, ...]
    """Its inputs, and what its subgraphs take from the main graph."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """With the defaults that the specification gives."""

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.name!r}"

    @property
    def name(self) -> str:
        return str(self.proto.name)

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""


class Model:
    """`structure` and `weights` are what `files.split` returns. The `overridden` initializers become inputs."""

    def __init__(self, structure: onnx.ModelProto, weights: Mapping[str, Array], overridden: Iterable[str] = ()):
        self.constants = {name: value for name, value in weights.items() if name not in overridden}
        self.inputs = {each.name: each for each in structure.graph.input if each.name not in self.constants}
        self.outputs = [each.name for each in structure.graph.output]
        self.coded: dict[str, str] = {}
        """For each weight that is dequantised for a layer, the constant that it is made from."""
        try:
            self.proto = self._standalone(structure)
            self.nodes = _in_order(self._nodes(), {*self.inputs, *self.constants}, self.outputs)
            self.types, self.doubt = self._inferred()
        except _ONNX_ERRORS as error:
            raise ModelError(f"the model is not valid: {error}") from error

    @cached_property
    def sums(self) -> set[str]:
        """The int32 tensors of integer products. Other integers that are wider than a byte are sizes and indices."""
        return {node.outputs[0] for node in self.nodes if node.operator in ("ConvInteger", "MatMulInteger")}

    def dtype(self, name: str) -> DType | None:
        """None if the value is not known to be a tensor."""
        if name in self.constants:
            return self.constants[name].dtype
        return dtype_of(self.types[name]) if name in self.types else None

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """As inferred, with None for what is not known. Inference errs on a few operators' sizes, but not on ranks."""
        if name in self.constants:
            return self.constants[name].shape
        shape = shape_of(self.types[name]) if name in self.types else None
        return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)

    def _inferred(self) -> tuple[dict[str, onnx.TypeProto], str]:
        """The types that the `onnx` package can tell, and its first objection. ONNX Runtime overrules some of those.

        Sizes that a file notes for its inner values and outputs are often stale, so they do not count.
        """
        model = onnx.ModelProto()
        model.CopyFrom(self.proto)
        del model.graph.node[:]
        model.graph.node.extend(node.proto for node in self.nodes)
        _forget_shapes(model.graph)
        _check_output_types(model)
        try:
            graph, doubt = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph, ""
        except onnx.shape_inference.InferenceError as error:
            graph, doubt = onnx.shape_inference.infer_shapes(model).graph, str(error).partition("\n")[0]
        values = (*graph.value_info, *graph.output, *graph.input)
        return {each.name: each.type for each in values if _typed(each)}, doubt

    def _standalone(self, structure: onnx.ModelProto) -> onnx.ModelProto:
        """A model that the `onnx` package works on quickly, in which large constants are inputs."""
        model = onnx.ModelProto()
        model.CopyFrom(structure)
        model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)
        del model.graph.input[:]
        model.graph.input.extend(self.inputs.values())
        for name, value in self.constants.items():
            if value.size <= SMALL:
                model.graph.initializer.append(numpy_helper.from_array(value, name))
            else:
                model.graph.input.append(describe(name, value))
        for each in model.opset_import:
            each.domain = "" if each.domain == "ai.onnx" else each.domain
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        if _opsets(model).get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        return model

    def _nodes(self) -> list[OnnxNode]:
        context, opsets = onnx.checker.C.CheckerContext(), _opsets(self.proto)
        if not all(0 <= version < 1 << 31 for version in (self.proto.ir_version, *opsets.values())):
            raise ModelError(f"the model is damaged: its format is {self.proto.ir_version} and its opsets are {opsets}")
        context.ir_version, context.opset_imports = self.proto.ir_version, opsets
        nodes: list[OnnxNode] = []
        names: set[str] = set()
        for proto in self.proto.graph.node:
            if proto.domain == "ai.onnx":
                proto.domain = ""
            inputs, graphs = tuple(proto.input), subgraphs(proto)
            reads = tuple(dict.fromkeys(filter(None, (*inputs, *(name for g in graphs for name in _free_names(g))))))
            # Errors of the `onnx` package and of ONNX Runtime know a node only by its name.
            proto.name = _unique(str(proto.name or next(filter(None, proto.output), "")), names)
            node = OnnxNode(proto, "", 0, inputs, tuple(proto.output), reads)
            if not all(isinstance(name, str) for name in (proto.op_type, proto.domain, *reads, *node.outputs)):
                raise ModelError(f"{node} is damaged: a name is not text")
            schema = None if proto.domain or graphs else _schema(proto.op_type, opsets.get("", 0))
            if schema and (schema.since_version <= _NEWEST_OPSET or proto.op_type in ("Conv", "ConvTranspose")):
                # The checker refuses all deprecated operators, which files hold nevertheless.
                if not schema.deprecated:
                    onnx.checker.check_node(proto, context)
                node.operator, node.version = proto.op_type, schema.since_version
                node.attributes = _defaults(schema) | {each.name: _value(each) for each in proto.attribute}
            elif proto.domain == "com.microsoft" and proto.op_type in QUANTIZED_FORMS and not graphs:
                plain = _defaults(onnx.defs.get_schema(QUANTIZED_FORMS[proto.op_type]))
                node.attributes = plain | {each.name: _value(each) for each in proto.attribute}
                node.operator, node.version = proto.op_type, node.attributes.get("opset", _NEWEST_OPSET)
            nodes.append(node)
        return nodes


def describe(name: str, value: Array) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def dtype_of(kind: onnx.TypeProto) -> DType | None:
    code = kind.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def shape_of(kind: onnx.TypeProto) -> list[int | str | None] | None:
    """Each size is a number, a name or None. Some exporters write -1 for a free size."""
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None for dim in dims
    ]


def needed_by(nodes: Sequence[OnnxNode], names: Iterable[str]) -> list[OnnxNode]:
    """Those of the ordered `nodes` on which the named values depend."""
    wanted, needed = set(names), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            needed.append(node)
    return needed[::-1]


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name += f"_{len(taken)}"
    taken.add(name)
    return name


def _typed(value: onnx.ValueInfoProto) -> bool:
    return value.type.WhichOneof("value") not in (None, "tensor_type") or bool(value.type.tensor_type.elem_type)


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {each.domain: each.version for each in model.opset_import}


@cache
def _schema(operator: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None


@cache
def _defaults(schema: onnx.defs.OpSchema) -> dict[str, Any]:
    return {name: _value(each.default_value) for name, each in schema.attributes.items() if each.default_value.type}


def _value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _free_names(graph: onnx.GraphProto) -> list[str]:
    used = [name for node in graph.node for name in node.input] + [each.name for each in graph.output]
    used += [name for node in graph.node for inner in subgraphs(node) for name in _free_names(inner)]
    own = {each.name for each in (*graph.input, *graph.initializer, *(s.values for s in graph.sparse_initializer))}
    own.update(name for node in graph.node for name in node.output)
    return [name for name in used if name not in own]


def _check_output_types(model: onnx.ModelProto) -> None:
    """Inference would take the file's word for them, so it is asked without. A returned input keeps its type."""
    inputs = {each.name: each.type for each in model.graph.input}
    for output in model.graph.output:
        if output.name in inputs:
            output.type.CopyFrom(inputs[output.name])
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    del bare.graph.output[:]
    inferred = {each.name: dtype_of(each.type) for each in onnx.shape_inference.infer_shapes(bare).graph.value_info}
    for output in filter(_typed, model.graph.output):
        declared, actual = dtype_of(output.type), inferred.get(output.name)
        if declared is not None and actual is not None and declared != actual:
            raise ModelError(f"output {output.name!r} is declared as {declared}, but is computed as {actual}")


def _forget_shapes(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for inner in subgraphs(node):
            _forget_shapes(inner)


def _in_order(nodes: list[OnnxNode], given: set[str], outputs: list[str]) -> list[OnnxNode]:
    """Sort so that values are made before they are read, keeping the file's order where it allows."""
    defined, readers = set(given), defaultdict(list)
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in defined:
                raise ModelError(f"{node} writes {name!r}, which the model defines twice")
            defined.add(name)
        for name in set(node.reads) - given:
            readers[name].append(index)
    for name in (*readers, *outputs):
        if name not in defined:
            reader = f"{nodes[readers[name][0]]} reads" if name in readers else "the model returns"
            raise ModelError(f"{reader} {name!r}, which nothing defines")
    missing = [len(set(node.reads) - given) for node in nodes]
    ready, ordered = [index for index, count in enumerate(missing) if not count], []
    while ready:
        ordered.append(node := nodes[heapq.heappop(ready)])
        for index in (index for name in node.outputs for index in readers.get(name, ())):
            missing[index] -= 1
            if not missing[index]:
                heapq.heappush(ready, index)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, missing, strict=True) if count)
        raise ModelError(f"{stuck} depends on a cycle of nodes")
    return ordered
