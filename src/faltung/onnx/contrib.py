"""The schemas of ONNX Runtime's own operators, which its optimiser and its quantisers write.

The `onnx` package does not know them, so it can neither check such a node nor infer the types that follow it.
"""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx

MICROSOFT, NCHWC = "com.microsoft", "com.microsoft.nchwc"


class ContribSchema(NamedTuple):
    inputs: int
    """The most that a node may have."""
    required: tuple[int, ...]
    """The inputs that it must have."""
    attributes: Mapping[str, Any] = {}
    """The default of each attribute, or an `_Absent` with its type."""
    extends: str = ""
    """The standard operator whose attributes it also has."""
    types: tuple[int, ...] = (0,)
    """For each output, the input whose element type it has."""
    keeps_shape: bool = False
    """Whether its first output has the shape of that input."""


class _Absent(NamedTuple):
    """Stands for the default of an attribute that has none."""

    type: int


_FLOAT = _Absent(onnx.AttributeProto.FLOAT)
_FLOATS, _INTS = _Absent(onnx.AttributeProto.FLOATS), _Absent(onnx.AttributeProto.INTS)
_TYPE_CODES = {float: onnx.AttributeProto.FLOAT, int: onnx.AttributeProto.INT, str: onnx.AttributeProto.STRING}

_GEMM_ACTIVATION = {"activation": ""} | {f"activation_{name}": _FLOAT for name in ("alpha", "beta", "gamma")}
_PRODUCT = {"alpha": 1.0, "transA": 0, "transB": 0, "transBatchA": 0, "transBatchB": 0}
_HEADS = {"num_heads": 0, "scale": 0.0, "unidirectional": 0, "mask_filter_value": -10000.0}
_NORM = {"epsilon": 1e-12}
_LAYOUT = {"channels_last": 0}

_MICROSOFT = {
    "FusedConv": ContribSchema(4, (0, 1), {"activation": "", "activation_params": _FLOATS}, "Conv"),
    "FusedGemm": ContribSchema(3, (0, 1), _GEMM_ACTIVATION, "Gemm"),
    "FusedMatMul": ContribSchema(2, (0, 1), _PRODUCT),
    "TransposeMatMul": ContribSchema(2, (0, 1), _PRODUCT),
    "Gelu": ContribSchema(1, (0,), extends="Gelu", keeps_shape=True),
    "BiasGelu": ContribSchema(2, (0, 1), keeps_shape=True),
    "FastGelu": ContribSchema(2, (0,), keeps_shape=True),
    "QuickGelu": ContribSchema(1, (0,), {"alpha": 1.702}, keeps_shape=True),
    "SkipLayerNormalization": ContribSchema(5, (0, 1, 2), _NORM, types=(0, 2, 2, 0), keeps_shape=True),
    "SkipSimplifiedLayerNormalization": ContribSchema(4, (0, 1, 2), _NORM, types=(0, 2, 2, 0), keeps_shape=True),
    "EmbedLayerNormalization": ContribSchema(9, (0, 2, 3, 5, 6), _NORM | {"mask_index_type": 1}, types=(2, 0, 2)),
    "Attention": ContribSchema(7, (0, 1), _HEADS | {"qkv_hidden_sizes": _INTS}, types=(0, 0)),
    "QAttention": ContribSchema(9, (0, 1, 2, 3, 4), _HEADS, types=(2, 2)),
    "MultiHeadAttention": ContribSchema(10, (0, 1, 2), _HEADS, types=(0, 0, 0)),
    "DynamicQuantizeMatMul": ContribSchema(5, (0, 1, 2)),
    "MatMulIntegerToFloat": ContribSchema(7, (0, 1, 2, 3), types=(2,)),
    "DynamicQuantizeLSTM": ContribSchema(12, (0, 1, 2, 8, 9, 10, 11), extends="LSTM", types=(0, 0, 0)),
    "QuantizeLinear": ContribSchema(3, (0, 1, 2), {"axis": 1}, types=(2,)),
    "DequantizeLinear": ContribSchema(3, (0, 1), {"axis": 1}, types=(1,)),
    "QGemm": ContribSchema(9, (0, 1, 2, 3, 4, 5), extends="Gemm", types=(8,)),
    "QLinearConv": ContribSchema(9, tuple(range(8)), _LAYOUT, "QLinearConv"),
    "NhwcMaxPool": ContribSchema(1, (0,), extends="MaxPool"),
    "QLinearAdd": ContribSchema(8, (0, 1, 3, 4, 6)),
    "QLinearMul": ContribSchema(8, (0, 1, 3, 4, 6)),
    "QLinearConcat": ContribSchema(sys.maxsize, (0, 1, 2, 3), extends="Concat", types=(2,)),
    "QLinearSigmoid": ContribSchema(5, (0, 1, 3), keeps_shape=True),
    "QLinearLeakyRelu": ContribSchema(5, (0, 1, 3), extends="LeakyRelu", keeps_shape=True),
    "QLinearSoftmax": ContribSchema(5, (0, 1, 3), {"opset": 13}, "Softmax", keeps_shape=True),
    "QLinearAveragePool": ContribSchema(5, (0, 1, 3), _LAYOUT, "AveragePool"),
    "QLinearGlobalAveragePool": ContribSchema(5, (0, 1, 3), _LAYOUT),
}
# ONNX Runtime has these two in the standard domain, the first also in opsets that lack it.
_STANDARD = {
    "LayerNormalization": ContribSchema(3, (0, 1), extends="LayerNormalization", types=(0, 1, 1), keeps_shape=True),
    "SimplifiedLayerNormalization": ContribSchema(
        2, (0, 1), extends="LayerNormalization", types=(0, 1), keeps_shape=True
    ),
}
_SCHEMAS = {MICROSOFT: _MICROSOFT, "": _STANDARD}


def schema_of(node: onnx.NodeProto) -> ContribSchema | None:
    """Return the schema of a node's operator, if it is listed here and the node conforms to it."""
    schema = _SCHEMAS.get(node.domain, {}).get(node.op_type)
    if schema is None or not (node.output and node.output[0]) or len(node.output) > len(schema.types):
        return None
    if len(node.input) > schema.inputs or not all(any(node.input[at : at + 1]) for at in schema.required):
        return None
    inherited: Mapping[str, Any] = onnx.defs.get_schema(schema.extends).attributes if schema.extends else {}
    codes = {name: each.type.value for name, each in inherited.items()}
    codes |= {name: _TYPE_CODES.get(type(each)) or each.type for name, each in schema.attributes.items()}
    given = {each.name: each.type for each in node.attribute}
    has_required = all(name in given for name, each in inherited.items() if each.required)
    return schema if has_required and given.items() <= codes.items() else None


def defaults(schema: ContribSchema) -> dict[str, Any]:
    return {name: value for name, value in schema.attributes.items() if not isinstance(value, _Absent)}


def typed_like(node: onnx.NodeProto, schema: ContribSchema, any_shape: str) -> list[onnx.NodeProto]:
    """Return standard nodes from which type inference learns a node's outputs. `any_shape` is an unknown shape."""
    if node.op_type in ("FusedConv", "FusedGemm"):
        plain = [each for each in node.attribute if each.name not in schema.attributes]
        return [
            onnx.NodeProto(
                op_type=schema.extends, name=node.name, input=node.input[:3], output=node.output, attribute=plain
            )
        ]
    nodes = []
    for number, (name, position) in enumerate(zip(node.output, schema.types, strict=False)):
        # A QGemm without a zero point for its result gives floats, like its scales.
        source = "".join(node.input[position : position + 1]) or node.input[1]
        if name and schema.keeps_shape and not number:
            nodes.append(onnx.NodeProto(op_type="Identity", input=[source], output=[name]))
        elif name:
            nodes.append(onnx.NodeProto(op_type="Reshape", input=[source, any_shape], output=[name]))
    return nodes
