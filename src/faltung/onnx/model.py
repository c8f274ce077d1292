"""A checked model: its nodes in order, its constants, and the type of each value."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from faltung.core.dtypes import DType
from faltung.onnx import contrib, nchwc, scopes
from faltung.onnx.errors import ModelError
from faltung.onnx.files import take_weights
from faltung.onnx.merging import merge_duplicates

SMALL = 64
"""A tensor of up to this many elements can hold shapes, axes or padding."""

# Before the oldest, operators broadcast by other rules. An operator revised after the newest is left to ONNX Runtime.
_OLDEST_OPSET, _NEWEST_OPSET = 7, 29
# ONNX Runtime takes the nodes of these domains from a model that does not import them.
_IMPLIED_OPSETS = {contrib.MICROSOFT: 1, contrib.NCHWC: 1, "ai.onnx.ml": 3}
_PREFIXES = {"": "", contrib.MICROSOFT: "microsoft."}
_ONNX_ERRORS = (
    *(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, onnx.version_converter.ConvertError),
    *(RuntimeError, ValueError, IndexError, TypeError),
)


@dataclass(eq=False)
class OnnxNode:
    proto: onnx.NodeProto
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """An optional input or output that is left out has the name ""."""
    reads: tuple[str, ...]
    """Its inputs, and what its nested graphs take from outside."""
    operator: str = ""
    """Such as "Conv" or "microsoft.FusedConv". It is "" unless this package knows the operator in that version."""
    version: int = 0
    """The opset in which its operator was last revised."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """Its attributes by name, with the defaults that the specification gives."""
    contrib_schema: contrib.ContribSchema | None = None
    branches: tuple["IfBranch", ...] = ()
    """The "then" and the "else" branch of an `If`."""

    def __str__(self) -> str:
        return f"{self.proto.op_type} node {self.name!r}"

    @property
    def name(self) -> str:
        return str(self.proto.name)

    def input(self, position: int) -> str:
        return self.inputs[position] if position < len(self.inputs) else ""

    def inlined(self, number: int) -> list["OnnxNode"]:
        """Return the nodes that do what an `If` does when it takes one of its branches."""
        nodes = list(self.branches[number].nodes)
        for source, name in zip(self.branches[number].outputs, self.outputs, strict=True):
            proto = helper.make_node("Identity", [source], [name], f"{self.name}/{name}")
            nodes += [OnnxNode(proto, (source,), (name,), (source,), "Identity")] if name else []
        return nodes


class IfBranch(NamedTuple):
    """One branch of an `If`. Its values and constants have names that are unique in the whole model."""

    nodes: list[OnnxNode]
    outputs: list[str]


class Model:
    """A model whose functions are inlined and whose types are inferred.

    `structure` and `weights` are what `files.split` returns. The `overridden` initializers become inputs.
    """

    def __init__(self, structure: onnx.ModelProto, weights: Mapping[str, np.ndarray], overridden: Iterable[str] = ()):
        self.constants = {name: value for name, value in weights.items() if name not in overridden}
        self.inputs = {each.name: each for each in structure.graph.input if each.name not in self.constants}
        self.outputs = [each.name for each in structure.graph.output]
        self._node_names: set[str] = set()
        try:
            self.proto = self._standalone(structure)
            self._context, self._opset = _checker_context(self.proto), _opsets(self.proto).get("", 0)
            self.nodes = self._parse_graph(self.proto.graph, {*self.inputs, *self.constants})
            self.types, self.doubt = self._infer_types()
        except _ONNX_ERRORS as error:
            raise ModelError(f"the model is not valid: {error}") from error

    def dtype(self, name: str) -> DType | None:
        """Return a value's element type, or None if it is not known to be a tensor."""
        if name in self.constants:
            return self.constants[name].dtype
        return dtype_of(self.types[name]) if name in self.types else None

    def tensor_dtype(self, name: str) -> DType:
        """Return the element type of a value that is known to be a tensor."""
        dtype = self.dtype(name)
        assert dtype is not None
        return dtype

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        """Return a value's inferred shape, with None for what is not known. A size may be wrong, but not the rank."""
        if name in self.constants:
            return self.constants[name].shape
        shape = shape_of(self.types[name]) if name in self.types else None
        return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)

    def flattened(self, nodes: Iterable[OnnxNode] | None = None) -> Iterator[OnnxNode]:
        """Yield a model without `If` that has the same types: each runs both branches, and passes on the first."""
        for node in self.nodes if nodes is None else nodes:
            if node.branches:
                yield from self.flattened([*node.branches[1].nodes, *node.inlined(0)])
            else:
                yield node

    def _standalone(self, structure: onnx.ModelProto) -> onnx.ModelProto:
        """Return the model in one scope and a supported opset. Its constants are only in `self.constants`."""
        model = onnx.ModelProto()
        model.CopyFrom(structure)
        model.ir_version = max(model.ir_version, onnx.IR_VERSION_2019_1_22)
        graph = model.graph
        if model.functions:
            scopes.inline_functions(model)
            self.constants |= take_weights(graph, None, {})
        self.constants |= scopes.open_branches(graph, self.constants)
        for each in model.opset_import:
            each.domain = "" if each.domain == "ai.onnx" else each.domain
        domains = {node.domain for node in scopes.walk(graph.node)}
        if contrib.NCHWC in domains:
            nchwc.unblock(graph, self.constants, _opsets(model).get("", 0))
            domains.add(contrib.MICROSOFT)
        for domain in sorted(domains.intersection(_IMPLIED_OPSETS).difference(_opsets(model))):
            model.opset_import.add(domain=domain, version=_IMPLIED_OPSETS[domain])
        del graph.input[:]
        graph.input.extend(self.inputs.values())
        if _opsets(model).get("", _OLDEST_OPSET) < _OLDEST_OPSET:
            self._declare_constants(graph, self.constants)
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
            self.constants |= take_weights(model.graph, None, {})
            del model.graph.input[len(self.inputs) :]
        return model

    def _declare_constants(self, graph: onnx.GraphProto, names: Iterable[str]) -> None:
        """Make constants known to the `onnx` package, which works faster if the large ones are inputs."""
        for name in names:
            if (value := self.constants[name]).size <= SMALL:
                graph.initializer.append(numpy_helper.from_array(value, name))
            else:
                graph.input.append(describe(name, value))

    def _parse_graph(self, graph: onnx.GraphProto, given: set[str]) -> list[OnnxNode]:
        outputs = [each.name for each in graph.output]
        nodes = _in_order(list(map(self._parse_node, graph.node)), given, outputs)
        small = {
            name: value for name in given if (value := self.constants.get(name)) is not None and value.size <= SMALL
        }
        return merge_duplicates(nodes, outputs, small)

    def _parse_node(self, proto: onnx.NodeProto) -> OnnxNode:
        if proto.domain == "ai.onnx":
            proto.domain = ""
        inputs, outputs, graphs = tuple(proto.input), tuple(proto.output), scopes.nested_graphs(proto)
        outer = [name for graph in graphs for name in scopes.free_names(graph)] if graphs else []
        # Errors of the `onnx` package and of ONNX Runtime know a node only by its name.
        proto.name = scopes.unique(str(proto.name or next(filter(None, outputs), "")), self._node_names)
        node = OnnxNode(proto, inputs, outputs, tuple(dict.fromkeys(filter(None, (*inputs, *outer)))))
        if set(map(type, (proto.op_type, proto.domain, *node.reads, *outputs))) != {str}:
            raise ModelError(f"{node} is damaged: a name is not text")
        if not graphs:
            self._identify(node)
        elif both := scopes.branches(proto):
            node.operator = "If"
            node.branches = tuple(
                IfBranch(self._parse_graph(graph, set(outer)), [each.name for each in graph.output]) for graph in both
            )
        return node

    def _identify(self, node: OnnxNode) -> None:
        """Check a node against the schema of its operator, and fill in what follows from that."""
        proto, operator = node.proto, node.proto.op_type
        schema = None if proto.domain else _schema(operator, self._opset)
        if schema and (schema.since_version <= _NEWEST_OPSET or operator in ("Conv", "ConvTranspose")):
            # The checker refuses all deprecated operators, which files hold nevertheless.
            if not schema.deprecated:
                onnx.checker.check_node(proto, self._context)
            if operator == "ConvTranspose":
                self._drop_leading_output_sizes(node)
            node.version, defaults = schema.since_version, _defaults(schema)
        elif not schema and (own := contrib.schema_of(proto)):
            inherited = _defaults(onnx.defs.get_schema(own.extends)) if own.extends else {}
            node.version, node.contrib_schema, defaults = _NEWEST_OPSET, own, inherited | contrib.defaults(own)
        else:
            return
        node.operator = _PREFIXES[proto.domain] + operator
        node.attributes = defaults | {each.name: _value(each) for each in proto.attribute}
        node.version = node.attributes.get("opset", node.version)

    def _drop_leading_output_sizes(self, node: OnnxNode) -> None:
        """Some exporters put the batch and the channels in the `output_shape` of a transposed convolution."""
        attributes, weight = {each.name: each.ints for each in node.proto.attribute}, self.constants.get(node.inputs[1])
        rank = len(attributes.get("kernel_shape", ())) if weight is None else weight.ndim - 2
        if rank and len(attributes.get("output_shape", ())) == rank + 2:
            del attributes["output_shape"][:2]

    def _infer_types(self) -> tuple[dict[str, onnx.TypeProto], str]:
        """Return the types that the `onnx` package can tell, and its first objection, which ONNX Runtime may overrule.

        What a file notes for its inner values and outputs is often stale, so inference does not see it.
        """
        model = onnx.ModelProto(ir_version=self.proto.ir_version, opset_import=self.proto.opset_import)
        model.graph.input.extend(self.inputs.values())
        reads = dict.fromkeys(name for node in self.nodes for name in node.reads if name in self.constants)
        self._declare_constants(model.graph, reads)
        any_shape = scopes.unique("any shape", {*self.inputs, *self.constants})
        model.graph.input.append(helper.make_tensor_value_info(any_shape, onnx.TensorProto.INT64, [None]))
        _fill_for_inference(model.graph, self.nodes, any_shape)
        try:
            graph, doubt = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph, ""
        except onnx.shape_inference.InferenceError as error:
            graph, doubt = onnx.shape_inference.infer_shapes(model).graph, str(error).partition("\n")[0]
        types = {each.name: each.type for each in _noted_values(graph) if _typed(each)}
        for output in self.proto.graph.output:
            if _typed(output) and output.name not in self.inputs and output.name not in self.constants:
                declared = dtype_of(output.type)
                actual = dtype_of(types.setdefault(output.name, without_shape(output.type)))
                if declared is not None and actual is not None and declared != actual:
                    raise ModelError(f"output {output.name!r} is declared as {declared}, but is computed as {actual}")
        return types, doubt


def describe(name: str, value: np.ndarray) -> onnx.ValueInfoProto:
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


def _checker_context(model: onnx.ModelProto) -> Any:
    context, opsets = onnx.checker.C.CheckerContext(), _opsets(model)
    if not all(0 <= version < 1 << 31 for version in (model.ir_version, *opsets.values())):
        raise ModelError(f"the model is damaged: its format is {model.ir_version} and its opsets are {opsets}")
    context.ir_version, context.opset_imports = model.ir_version, opsets
    return context


def _fill_for_inference(graph: onnx.GraphProto, nodes: Sequence[OnnxNode], any_shape: str) -> None:
    """Give `graph` these nodes in their order, with standard operators in place of ONNX Runtime's own."""
    del graph.node[:]
    _forget_shapes(graph)
    for node in nodes:
        if node.contrib_schema:
            graph.node.extend(contrib.typed_like(node.proto, node.contrib_schema, any_shape))
            continue
        graph.node.append(node.proto)
        if node.branches:
            for inner, branch in zip(scopes.branches(graph.node[-1]), node.branches, strict=True):
                _fill_for_inference(inner, branch.nodes, any_shape)
        elif not node.operator:
            for inner in scopes.nested_graphs(graph.node[-1]):
                _forget_shapes(inner)


def _noted_values(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Yield the values of a graph and of its branches whose types are noted."""
    for node in graph.node:
        if node.op_type == "If":
            for inner in scopes.branches(node):
                yield from _noted_values(inner)
    yield from (*graph.value_info, *graph.output, *graph.input)


def without_shape(kind: onnx.TypeProto) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, None) if kind.HasField("tensor_type") else kind


def _forget_shapes(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for inner in scopes.nested_graphs(node):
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
