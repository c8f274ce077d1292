"""A model's inputs and outputs as ONNX Runtime presents them, and the checking of a feed. All of it is plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faltung.core.dtypes import DType
from faltung.core.errors import DTypeError, ShapeError, UnsupportedError
from faltung.onnx.ort_values import to_array


@dataclass(frozen=True)
class NodeArg:
    """An input or an output of a model."""

    name: str
    type: str
    """The type as ONNX Runtime spells it, such as "tensor(float)"."""
    shape: list[int | str | None]
    """A free size is its name, or None. The list is empty for a scalar, and if the rank is not known."""


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class ModelSignature:
    """What a session shows of its model, and holds a feed to."""

    inputs: dict[str, NodeArg]
    overridable: dict[str, NodeArg]
    """The initializers that a feed may replace."""
    outputs: dict[str, NodeArg]
    dtypes: dict[str, DType]
    """The element type of each input and overridable initializer that is a tensor."""
    metadata: ModelMetadata
    listed_outputs: tuple[str, ...]
    """The names of the outputs as the model lists them, which may be more than once."""

    def checked_names(self, names: Sequence[str] | None) -> Sequence[str]:
        """Return the names of the wanted outputs, which are all if none is named."""
        for name in names or ():
            if name not in self.outputs:
                raise ShapeError(f"the model has no output {name!r}; its outputs are {list(self.outputs)}")
        return names or self.listed_outputs

    def checked_feed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(feed, Mapping):
            raise ShapeError(f"the feed is a {type(feed).__name__} but must be a dict with the keys {[*self.inputs]}")
        for name, each in self.inputs.items():
            if name not in feed and not each.type.startswith("optional"):
                raise ShapeError(f"the feed lacks input {name!r}; it has {list(feed)}")
        return {name: self.checked_input(name, value) for name, value in feed.items()}

    def checked_input(self, name: str, value: Any, free_axis: int | None = None) -> Any:
        """Return a value as an array that fits the input. Sequences and maps are left for ONNX Runtime to check."""
        declared = self.inputs.get(name) or self.overridable.get(name)
        if declared is None:
            raise ShapeError(f"the model has no input {name!r}; its inputs are {[*self.inputs, *self.overridable]}")
        if (dtype := self.dtypes.get(name)) is None:
            return value
        array = value if type(value) is np.ndarray else _converted(name, value, dtype)
        if array.dtype != dtype and not (dtype.kind == "O" and array.dtype.kind in "US"):
            raise DTypeError(f"input {name!r} has type {array.dtype} but the model takes {dtype}")
        # Like ONNX Runtime, it takes any shape for an input that is declared as a scalar.
        if declared.shape and not _fits(array.shape, declared.shape, free_axis):
            raise ShapeError(f"input {name!r} has shape {array.shape} but the model takes {declared.shape}")
        return array if array.flags.aligned else array.copy()


def _fits(shape: Sequence[int], declared: Sequence[int | str | None], free_axis: int | None) -> bool:
    if len(shape) != len(declared):
        return False
    for axis, wanted in enumerate(declared):
        if wanted != shape[axis] and isinstance(wanted, int) and axis != free_axis:
            return False
    return True


def _converted(name: str, value: Any, dtype: DType) -> Any:
    """Make an array of a list, which takes the input's type, an `OrtValue` or a PyTorch tensor."""
    try:
        if value is None or isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"it is {'None' if value is None else 'masked'}")
        if isinstance(value, (list, tuple)):
            return np.array(value, dtype)
        if hasattr(value, "device_name"):
            if value.device_name() != "cpu":
                raise UnsupportedError(f"input {name!r} is on {value.device_name()}, but faltung.onnx runs on the CPU")
            return to_array(value)
        return np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise DTypeError(f"input {name!r} must be an array of {dtype}: {error}") from error
