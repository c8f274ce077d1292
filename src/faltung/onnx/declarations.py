"""Converts between the types that a model declares and ONNX Runtime's way of presenting them."""

import onnx
from onnx import helper

from faltung.onnx.errors import ModelError
from faltung.onnx.interface import ModelMetadata, ModelSignature, NodeArg
from faltung.onnx.model import Model, describe, dtype_of, shape_of

# Shape inference invents such names for the sizes that it cannot tell.
_INVENTED = "unk__"


def signature_of(structure: onnx.ModelProto, model: Model) -> ModelSignature:
    """Describe a model whose types are complete. `structure` is its file without the weights."""
    graph = structure.graph
    declared = {each.name: _node_arg(each.name, each.type) for each in graph.input}
    # Earlier formats list every initializer as an input.
    overridable = structure.ir_version >= onnx.IR_VERSION_2019_1_22
    texts = (structure.producer_name, graph.name, structure.domain, structure.doc_string, graph.doc_string)
    return ModelSignature(
        inputs={name: each for name, each in declared.items() if name in model.inputs},
        overridable={name: each for name, each in declared.items() if overridable and name not in model.inputs},
        outputs={each.name: _output(each, model) for each in graph.output},
        dtypes={each.name: dtype for each in graph.input if (dtype := dtype_of(each.type)) is not None},
        metadata=ModelMetadata(*texts, structure.model_version, {e.key: e.value for e in structure.metadata_props}),
        listed_outputs=tuple(each.name for each in graph.output),
    )


def parse_type(text: str) -> onnx.TypeProto:
    """Return the type that ONNX Runtime spells as `text`, such as "seq(tensor(float))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "map":
        key, value = inner.split(",", 1)
        return helper.make_map_type_proto(onnx.TensorProto.DataType.Value(key.upper()), parse_type(value))
    if kind == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if kind == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value((inner or kind).upper()), None)


def _node_arg(name: str, kind: onnx.TypeProto) -> NodeArg:
    return NodeArg(name, _spelled(kind), shape_of(kind) or [])


def _output(declared: onnx.ValueInfoProto, model: Model) -> NodeArg:
    """Complete an output's declaration with what follows from the inputs."""
    name = declared.name
    inferred = describe(name, model.constants[name]).type if name in model.constants else model.types.get(name)
    stated = shape_of(declared.type)
    found = [None if str(size).startswith(_INVENTED) else size for size in (inferred and shape_of(inferred)) or ()]
    if stated is None:
        return NodeArg(name, _spelled(inferred or declared.type), found)
    if len(found) == len(stated):
        stated = [new if old is None or isinstance(new, int) else old for old, new in zip(stated, found, strict=True)]
    return NodeArg(name, _spelled(declared.type), stated)


def _spelled(kind: onnx.TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({_element(kind.tensor_type.elem_type)})"


def _element(code: int) -> str:
    if code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"the model declares a value of the unknown element type {code}")
    return str(onnx.TensorProto.DataType.Name(code)).lower()
