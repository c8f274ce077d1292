"""A model's inputs and outputs as ONNX Runtime presents them, and the checking of a feed."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from faltung.core.errors import DTypeError, ShapeError
from faltung.onnx.errors import ModelError
from faltung.onnx.model import dtype_of, shape_of


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]
    """A free size is its name, or None."""

    @staticmethod
    def of(name: str, kind: onnx.TypeProto) -> "NodeArg":
        return NodeArg(name, _spelled(kind), shape_of(kind) or [])


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @staticmethod
    def of(model: onnx.ModelProto) -> "ModelMetadata":
        texts = (model.producer_name, model.graph.name, model.domain, model.doc_string, model.graph.doc_string)
        return ModelMetadata(*texts, model.model_version, {each.key: each.value for each in model.metadata_props})


class Input:
    def __init__(self, declared: onnx.ValueInfoProto) -> None:
        self.name, self.kind = declared.name, declared.type.WhichOneof("value")
        self._dtype, self._shape = dtype_of(declared.type), shape_of(declared.type)

    def checked(self, value: Any, free_axis: int | None = None) -> Any:
        """Sequences, maps and strings reach only ONNX Runtime, which checks them itself."""
        if self._dtype is None:
            return value
        array = value if type(value) is np.ndarray else self._converted(value)
        if array.dtype != self._dtype and not (self._dtype == np.dtype(object) and array.dtype.kind in "US"):
            raise DTypeError(f"input {self.name!r} has type {array.dtype} but the model takes {self._dtype}")
        shape = self._shape and [None if axis == free_axis else size for axis, size in enumerate(self._shape)]
        if shape is not None and (
            len(shape) != array.ndim
            or any(isinstance(wanted, int) and wanted != size for wanted, size in zip(shape, array.shape, strict=True))
        ):
            raise ShapeError(f"input {self.name!r} has shape {array.shape} but the model takes {shape}")
        return array if array.flags.aligned else array.copy()

    def _converted(self, value: Any) -> Any:
        """Lists take the input's type. An `OrtValue` and a PyTorch tensor both have `numpy`."""
        try:
            if value is None or isinstance(value, np.ma.MaskedArray):
                raise TypeError(f"it is {'None' if value is None else 'masked'}")
            if isinstance(value, (list, tuple)):
                return np.array(value, self._dtype)
            return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise DTypeError(f"input {self.name!r} must be an array of {self._dtype}: {error}") from error


def _spelled(kind: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        if code not in onnx.TensorProto.DataType.values():
            raise ModelError(f"the model declares a value of the unknown element type {code}")
        return str(onnx.TensorProto.DataType.Name(code)).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(kind.sparse_tensor_type.elem_type)})"
    return f"tensor({element(kind.tensor_type.elem_type)})"
