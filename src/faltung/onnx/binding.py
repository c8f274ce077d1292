"""ONNX Runtime's `IOBinding`, for memory on the CPU."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.core.errors import ShapeError, UnsupportedError
from faltung.onnx import ort
from faltung.onnx.interface import ModelSignature
from faltung.onnx.ort_values import ELEMENT_TYPES, array_at, to_ort_value


class IOBinding:
    """The inputs and outputs of `run_with_iobinding`. Memory that is bound is read and written in each run."""

    def __init__(self, session: Any) -> None:
        self._signature: ModelSignature = session._model.signature
        self.inputs: dict[str, Any] = {}
        self.targets: dict[str, Any] = {}
        """For each bound output, the array or `OrtValue` that receives it, or None if each run makes a new one."""
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._signature.checked_input(name, arr_on_cpu)
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        _check_device(name, device_type)
        self.bind_cpu_input(name, _buffer(name, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _check_device(name, device_type)
        self._signature.checked_names([name])
        self.targets[name] = None if buffer_ptr is None else _buffer(name, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        _check_device(name, ortvalue.device_name())
        self._signature.checked_names([name])
        self.targets[name] = ortvalue

    def store(self, results: Sequence[Any]) -> None:
        """Take the results of a run, one for each of `targets`."""
        for (name, target), result in zip(self.targets.items(), results, strict=True):
            if target is not None:
                view = _view(name, target)
                if (view.shape, view.dtype) != (result.shape, result.dtype):
                    raise ShapeError(
                        f"output {name!r} is {result.dtype} of shape {result.shape}, "
                        f"but is bound to {view.dtype} of shape {view.shape}"
                    )
                view[...] = result
            self._results[name] = result if target is None else target

    def get_outputs(self) -> list[Any]:
        kind = ort.package().OrtValue
        return [value if isinstance(value, kind) else to_ort_value(value) for value in self._outputs().values()]

    def copy_outputs_to_cpu(self) -> list[Any]:
        values = self._outputs().items()
        return [copy.deepcopy(_view(name, value) if hasattr(value, "data_ptr") else value) for name, value in values]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Do nothing, since the CPU has no queue to wait for."""

    synchronize_outputs = synchronize_inputs

    def _outputs(self) -> dict[str, Any]:
        for name, target in self.targets.items():
            if target is None and name not in self._results:
                raise ShapeError(f"output {name!r} has no value before run_with_iobinding")
        return {name: self._results[name] if target is None else target for name, target in self.targets.items()}


def _check_device(name: str, device: str) -> None:
    if device != "cpu":
        raise UnsupportedError(f"{name!r} is bound to {device!r}, but faltung.onnx runs on the CPU")


def _buffer(name: str, element_type: Any, shape: Sequence[int] | None, address: int) -> np.ndarray:
    if element_type is None or shape is None or min(shape, default=0) < 0 or not (address or 0 in shape):
        raise ShapeError(f"{name!r} is bound to memory, which needs an address, an element type and a shape")
    dtype = ELEMENT_TYPES.get(element_type, object) if isinstance(element_type, int) else element_type
    if np.dtype(dtype).kind in "OUS":
        raise UnsupportedError(f"{name!r} cannot be bound to memory of the element type {element_type}")
    return array_at(address, tuple(shape), dtype)


def _view(name: str, target: Any) -> np.ndarray:
    if isinstance(target, np.ndarray):
        return target
    return _buffer(name, target.element_type(), target.shape(), target.data_ptr())
