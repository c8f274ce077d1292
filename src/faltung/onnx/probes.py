"""Reads what `SessionOptions` and `RunOptions` hide, by having ONNX Runtime apply them to models without nodes.

The models are encoded here, so that a session with options need not import `onnx`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from faltung.core.dtypes import DType
from faltung.onnx import ort
from faltung.onnx.errors import RunError
from faltung.onnx.ort_values import ELEMENT_NUMBERS, to_array, to_ort_value

_FLOAT, _IR_VERSION, _OPSET = 1, 7, 13


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, value: int | str | bytes) -> bytes:
    """Encode one field of a protocol buffer. Its number is that in onnx.proto."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _empty_tensor(name: str, element_type: int = _FLOAT) -> bytes:
    return _field(1, 0) + _field(2, element_type) + _field(8, name)


def _empty_input(name: str, symbol: str, denotation: str) -> bytes:
    """Declare a float tensor of shape (0, symbol)."""
    shape = _field(1, _field(1, 0)) + _field(1, _field(2, symbol) + _field(3, denotation))
    return _field(1, name) + _field(2, _field(1, _field(1, _FLOAT) + _field(2, shape)))


def _model(outputs: Iterable[str], initializers: Iterable[bytes] = (), inputs: Iterable[bytes] = ()) -> bytes:
    graph = [_field(2, "probe"), *(_field(5, each) for each in initializers), *(_field(11, each) for each in inputs)]
    graph += [_field(12, _field(1, name)) for name in outputs]
    return _field(1, _IR_VERSION) + _field(7, b"".join(graph)) + _field(8, _field(2, _OPSET))


EMPTY_MODEL = _model(["probe"], [_empty_tensor("probe")])


def is_accepted(options: Any, tensors: Mapping[str, bytes] | None = None) -> bool:
    """Whether a model opens that holds only these encoded `TensorProto`s."""
    try:
        ort.open_session(_model(tensors, tensors.values()) if tensors else EMPTY_MODEL, options)
    except Exception:  # Its errors share no other base.
        return False
    return True


def apply_options(
    options: Any, dimensions: Sequence[tuple[str, str]], names: Iterable[str], external: Mapping[str, bytes]
) -> tuple[dict[tuple[str, str], int], dict[str, np.ndarray]]:
    """Return the sizes that `options` give to free dimensions, and the values that they give to named initializers.

    A dimension is a name and a denotation. `external` has encoded `TensorProto`s, which ONNX Runtime loads.
    """
    tensors = {name: external.get(name) or _empty_tensor(name) for name in names}
    prefix = "x" * (1 + max(map(len, tensors), default=0))
    inputs = {f"{prefix}{number}": each for number, each in enumerate(dimensions)}
    declared = [_empty_input(name, *each) for name, each in inputs.items()]
    options.graph_optimization_level = ort.package().GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.open_session(_model([*inputs, *tensors], tensors.values(), declared), options)
    shapes = {each.name: each.shape for each in session.get_inputs()}
    sizes = {each: shapes[name][1] for name, each in inputs.items() if isinstance(shapes[name][1], int)}
    feed = {name: to_ort_value(np.empty((0, sizes.get(each, 1)), np.float32)) for name, each in inputs.items()}
    values = session.run_with_ort_values(list(tensors), feed) if tensors else []
    found = zip(tensors, values, strict=True)
    return sizes, {name: to_array(each).copy() for name, each in found if name in external or each.shape() != [0]}


class AdapterProbe:
    """Reads the weights that `RunOptions.add_active_adapter` feeds to overridable initializers of these types."""

    def __init__(self, dtypes: Mapping[str, DType], options: Any) -> None:
        numbers = {name: ELEMENT_NUMBERS[dtype] for name, dtype in dtypes.items() if dtype in ELEMENT_NUMBERS}
        defaults = [_empty_tensor(name, number) for name, number in numbers.items()]
        inputs = [_field(1, name) + _field(2, _field(1, _field(1, number))) for name, number in numbers.items()]
        self._names = list(numbers)
        self._session = ort.open_session(_model(numbers, defaults, inputs), options) if numbers else None

    def weights(self, run_options: Any) -> dict[str, Any]:
        try:
            values = self._session.run(self._names, {}, run_options) if self._session else []
        except Exception as error:
            raise RunError(str(error)) from error
        return {name: value for name, value in zip(self._names, values, strict=True) if value.shape != (0,)}
