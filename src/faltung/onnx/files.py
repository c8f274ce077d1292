"""Reads a model's file, and parts its tensors from its structure."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from faltung.core.allocation import check_fits
from faltung.onnx import external
from faltung.onnx.errors import ModelError

Source: TypeAlias = str | os.PathLike[str] | bytes

_CONSTANT_TYPES = {"value_float": np.float32, "value_int": np.int64, "value_string": object}


def parse(source: Source) -> onnx.ModelProto:
    """Return the model that a file or bytes hold, without its external data."""
    path = None if isinstance(source, bytes) else Path(source)
    try:
        model = onnx.ModelProto.FromString(source if isinstance(source, bytes) else Path(source).read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path or 'the data'} is damaged, truncated or not an ONNX model: {error}") from error
    if not (model.graph.output and model.opset_import and model.ir_version):
        raise ModelError(f"{path or 'the data'} is truncated or not an ONNX model: it lacks outputs or a version")
    return model


def split(
    model: onnx.ModelProto, path: str | None, replaced: Mapping[str, np.ndarray]
) -> tuple[bytes, dict[str, np.ndarray]]:
    """Return the encoded model without its main graph's initializers and `Constant` nodes, and their values by name.

    External data lies beside `path`. The initializers that are `replaced` are not read.
    """
    weights = take_weights(model.graph, path, replaced)
    for tensor in _tensors([*model.graph.node, *(node for function in model.functions for node in function.node)]):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(_array(tensor, path), tensor.name))
    return model.SerializeToString(), weights


def external_locations(model: onnx.ModelProto) -> list[str]:
    """Return the name of each file of external data that `split` may read."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    constants = [node for node in model.graph.node if node.op_type == "Constant"]
    sparse = [*model.graph.sparse_initializer, *(each.sparse_tensor for node in constants for each in node.attribute)]
    tensors = [*model.graph.initializer, *_tensors(nodes), *(t for each in sparse for t in (each.values, each.indices))]
    return sorted({each.value for tensor in tensors for each in tensor.external_data if each.key == "location"})


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def _tensors(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in subgraphs(node):
            yield from graph.initializer
            yield from _tensors(graph.node)


def take_weights(graph: onnx.GraphProto, path: str | None, replaced: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    weights = {
        tensor.name: _replacement(tensor, replaced[tensor.name]) if tensor.name in replaced else _array(tensor, path)
        for tensor in graph.initializer
    }
    weights |= {tensor.values.name: _dense(tensor, path) for tensor in graph.sparse_initializer}
    del graph.initializer[:], graph.sparse_initializer[:]
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            if len(node.attribute) != 1 or len(node.output) != 1 or node.output[0] in weights:
                raise ModelError(f"Constant node {node.name!r} must have one value, and one output with a new name")
            weights[node.output[0]] = _constant(node, path)
            del graph.node[index]
    return weights


def _replacement(tensor: onnx.TensorProto, value: np.ndarray) -> np.ndarray:
    if value.shape != tuple(tensor.dims) or onnx.helper.np_dtype_to_tensor_dtype(value.dtype) != tensor.data_type:
        raise ModelError(
            f"the options replace {tensor.name!r} of shape {tensor.dims} by {value.dtype} of shape {value.shape}, "
            "but its type and shape must stay"
        )
    return value


def _constant(node: onnx.NodeProto, path: str | None) -> np.ndarray:
    (attribute,) = node.attribute
    if attribute.name == "value":
        return _array(attribute.t, path, node.output[0])
    if attribute.name == "sparse_value":
        return _dense(attribute.sparse_tensor, path)
    try:
        value = np.array(onnx.helper.get_attribute_value(attribute), _CONSTANT_TYPES[attribute.name.removesuffix("s")])
        return np.vectorize(bytes.decode, [object])(value) if value.dtype == object else value
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(f"Constant node {node.name!r} has a bad attribute {attribute.name!r}") from error


def _array(tensor: onnx.TensorProto, path: str | None, name: str = "") -> np.ndarray:
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            data = _external_bytes(tensor, path)
            return numpy_helper.to_array(onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data))
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError, OSError) as error:
        raise ModelError(f"cannot read tensor {name or tensor.name!r} of shape {tensor.dims}: {error}") from error


def _dense(tensor: onnx.SparseTensorProto, path: str | None) -> np.ndarray:
    values, indices, shape = _array(tensor.values, path), _array(tensor.indices, path), tuple(tensor.dims)
    check_fits(f"sparse tensor {tensor.values.name!r}", shape, values.dtype)
    try:
        dense = np.zeros(shape, values.dtype)
        dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"cannot read sparse tensor {tensor.values.name!r}: {error}") from error
    return dense


def _external_bytes(tensor: onnx.TensorProto, path: str | None) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if path is None:
        raise ValueError(f"it is stored in {location!r}, so open the model by its path, or name its folder")
    file = Path(external.locate(path, location))
    offset, size = int(entries.get("offset", 0)), file.stat().st_size
    whole = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entries.get("length", min(whole, size - offset)))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"it takes {length} bytes from byte {offset} of {location!r}, which has {size}")
    with file.open("rb") as data:
        data.seek(offset)
        return data.read(length)
