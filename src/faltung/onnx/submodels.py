"""Builds the ONNX models that ONNX Runtime is given: of one delegated subgraph, or of several with a switch."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from faltung.onnx.files import subgraphs
from faltung.onnx.model import dtype_of

# Protobuf holds at most 2 GB, so larger weights than these go to ONNX Runtime beside the model.
_EMBEDDED_BYTES = 1 << 20
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")

_Slot: TypeAlias = tuple[int, int]
"""An output of a switch: an element type, and a number among the outputs of that type."""


@dataclass(eq=False)
class Submodel:
    """Delegated nodes, with all that ONNX Runtime needs to run them."""

    header: onnx.ModelProto
    """The format, opsets and functions of the whole model."""
    nodes: list[onnx.NodeProto]
    inputs: list[onnx.ValueInfoProto]
    outputs: dict[str, int]
    """The element type of each output, or 0 if it is not known to be a tensor."""
    constants: dict[str, np.ndarray]

    @property
    def has_only_tensors(self) -> bool:
        return all(self.outputs.values()) and all(dtype_of(each.type) is not None for each in self.inputs)


@dataclass
class Ports:
    """How a submodel is reached in the model that holds it."""

    inputs: list[str]
    outputs: list[str]
    switches: dict[str, np.ndarray]


@dataclass
class Assembly:
    """A model for ONNX Runtime, the weights that go beside it, and the ports of each of its submodels."""

    model: onnx.ModelProto
    beside: dict[str, np.ndarray]
    ports: list[Ports]


def assemble(parts: Sequence[Submodel], embed_all: bool) -> Assembly:
    """Make one model of `parts`. If there are several, a tree of `If` nodes runs the one that its switches select."""
    assembly = Assembly(onnx.ModelProto(), {}, [])
    assembly.model.CopyFrom(parts[0].header)
    if len(parts) > 1:
        _add_switch(assembly, parts, embed_all)
    else:
        (part,) = parts
        graph = _graph(part, [each for each in part.constants if embed_all or not _is_large(part.constants[each])])
        graph.input.extend(part.inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in part.outputs)
        assembly.model.graph.CopyFrom(graph)
        assembly.beside = {name: value for name, value in part.constants.items() if _is_large(value) and not embed_all}
        assembly.ports.append(Ports([each.name for each in part.inputs], list(part.outputs), {}))
    for name, value in assembly.beside.items():
        kind, place = helper.np_dtype_to_tensor_dtype(value.dtype), onnx.TensorProto.EXTERNAL
        tensor = assembly.model.graph.initializer.add(name=name, dims=value.shape, data_type=kind, data_location=place)
        tensor.external_data.add(key="location", value="beside")
    return assembly


def unseeded_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the random nodes without a seed, which ONNX Runtime would seed by their positions."""
    nodes = (node for each in _nested(graph) for node in each.node if node.op_type in _RANDOM and not node.domain)
    return [node for node in nodes if all(each.name != "seed" for each in node.attribute)]


def _is_large(value: np.ndarray) -> bool:
    return value.nbytes > _EMBEDDED_BYTES and value.dtype.isbuiltin == 1 and value.dtype.kind in "fiu"


def _graph(part: Submodel, embedded: Iterable[str]) -> onnx.GraphProto:
    """Return the nodes of `part` with the `embedded` constants, and with no inputs or outputs.

    Each reader of an int8 constant gets its own copy. ONNX Runtime turns them into uint8 reader by reader, to keep its
    sums from saturating, and fails on one that it has turned already.
    """
    tensors = {name: numpy_helper.from_array(part.constants[name], name) for name in embedded}
    graph = onnx.GraphProto(name="delegated", node=part.nodes, initializer=tensors.values())
    readers: Counter[str] = Counter()
    for node in graph.node:
        for position, name in enumerate(node.input):
            if name in tensors and tensors[name].data_type == onnx.TensorProto.INT8:
                if readers[name]:
                    graph.initializer.append(tensors[name])
                    graph.initializer[-1].name = node.input[position] = f"{name} (copy {readers[name]})"
                readers[name] += 1
    return graph


def _add_switch(assembly: Assembly, parts: Sequence[Submodel], embed_all: bool) -> None:
    """Give `assembly` a graph that runs one of `parts`. Their inputs have defaults, so a run feeds only its own."""
    graph, levels = assembly.model.graph, (len(parts) - 1).bit_length()
    slots = sorted({slot for part in parts for slot in _slots(part)})
    branches = []
    for number, part in enumerate(parts):
        prefix = f"{number}/"
        # ONNX Runtime turns int8 weights into uint8 only in the graph that reads them.
        outer = {n: v for n, v in part.constants.items() if _is_large(v) and v.dtype != np.int8 and not embed_all}
        branch = _graph(part, [name for name in part.constants if name not in outer])
        _add_prefix(branch, prefix)
        _add_results(branch, {slot: prefix + name for slot, name in _slots(part).items()}, slots, number)
        branches.append(branch)
        for each in part.inputs:
            _add_optional_input(graph, prefix + each.name, each.type.tensor_type)
        assembly.beside |= {prefix + name: value for name, value in outer.items()}
        switches = {f"bit {level}": np.array(bool(number >> level & 1)) for level in range(levels)}
        results = [_slot_name("result", slot) for slot in _slots(part)]
        assembly.ports.append(Ports([prefix + each.name for each in part.inputs], results, switches))
    for level in range(levels):
        graph.input.append(helper.make_tensor_value_info(f"bit {level}", onnx.TensorProto.BOOL, []))
        pairs = [branches[start : start + 2] for start in range(0, len(branches), 2)]
        labels = ["result" if level == levels - 1 else f"choice {level} {number}" for number in range(len(pairs))]
        branches = [_choice(pair, f"bit {level}", label, slots) for pair, label in zip(pairs, labels, strict=True)]
    graph.MergeFrom(branches[0])


def _choice(pair: Sequence[onnx.GraphProto], switch: str, label: str, slots: Sequence[_Slot]) -> onnx.GraphProto:
    """Return a graph that runs the second of a pair if `switch` is true, and otherwise the first."""
    if len(pair) == 1:
        return pair[0]
    results = [helper.make_tensor_value_info(_slot_name(label, slot), slot[0], None) for slot in slots]
    node = helper.make_node("If", [switch], [each.name for each in results], else_branch=pair[0], then_branch=pair[1])
    return onnx.GraphProto(name=label, node=[node], output=results)


def _slots(part: Submodel) -> dict[_Slot, str]:
    kinds = list(part.outputs.values())
    return {(kind, kinds[:position].count(kind)): name for position, (name, kind) in enumerate(part.outputs.items())}


def _slot_name(label: str, slot: _Slot) -> str:
    return f"{label} {slot[0]} {slot[1]}"


def _add_results(branch: onnx.GraphProto, results: dict[_Slot, str], slots: Sequence[_Slot], number: int) -> None:
    """Have a branch fill every slot, with an empty tensor where it has no result."""
    for slot in slots:
        name = results.get(slot, _slot_name(f"unused {number}", slot))
        if slot not in results:
            branch.initializer.add(name=name, dims=[0], data_type=slot[0])
        branch.output.append(helper.make_tensor_value_info(name, slot[0], None))


def _add_optional_input(graph: onnx.GraphProto, name: str, kind: onnx.TypeProto.Tensor) -> None:
    rank = len(kind.shape.dim) if kind.HasField("shape") else None
    graph.input.append(helper.make_tensor_value_info(name, kind.elem_type, None if rank is None else [None] * rank))
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    default = np.full([0] * (1 if rank is None else rank), "" if dtype.kind == "O" else 0, dtype)
    graph.initializer.append(numpy_helper.from_array(default, name))


def _add_prefix(graph: onnx.GraphProto, prefix: str) -> None:
    """Rename every value, since one submodel's result is another's input."""
    for each in _nested(graph):
        del each.value_info[:]
        for value in (*each.input, *each.output, *each.initializer, *(s.values for s in each.sparse_initializer)):
            value.name = prefix + value.name
        for node in each.node:
            node.input[:] = [name and prefix + name for name in node.input]
            node.output[:] = [name and prefix + name for name in node.output]


def _nested(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _nested(inner)
