"""Conversions between NumPy arrays and ONNX Runtime's `OrtValue`s."""

import ctypes
import math
from typing import Any

import ml_dtypes
import numpy as np

from faltung.core.errors import DTypeError
from faltung.onnx import ort

EXTENDED_TYPES = {
    16: np.dtype(ml_dtypes.bfloat16),
    17: np.dtype(ml_dtypes.float8_e4m3fn),
    18: np.dtype(ml_dtypes.float8_e4m3fnuz),
    19: np.dtype(ml_dtypes.float8_e5m2),
    20: np.dtype(ml_dtypes.float8_e5m2fnuz),
    24: np.dtype(ml_dtypes.float8_e8m0fnu),
}
"""The element types that ONNX Runtime cannot exchange with NumPy by itself, by their numbers in ONNX."""

_NUMPY_TYPES = {
    1: "f4",
    2: "u1",
    3: "i1",
    4: "u2",
    5: "i2",
    6: "i4",
    7: "i8",
    9: "?",
    10: "f2",
    11: "f8",
    12: "u4",
    13: "u8",
}
ELEMENT_TYPES = {number: np.dtype(code) for number, code in _NUMPY_TYPES.items()} | EXTENDED_TYPES
ELEMENT_NUMBERS = {dtype: number for number, dtype in ELEMENT_TYPES.items()}


def to_ort_value(value: Any) -> Any:
    """Wrap an array, without a copy if it is contiguous."""
    if not isinstance(value, np.ndarray) or value.dtype.kind in "OUS":
        raise DTypeError(f"only an array of numbers can become an OrtValue, and not {value!r:.60}")
    array, factory = np.asarray(value, order="C"), ort.package().OrtValue
    if (number := ELEMENT_NUMBERS.get(array.dtype)) in EXTENDED_TYPES:
        return factory.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), number)
    return factory.ortvalue_from_numpy(array)


def to_array(value: Any) -> np.ndarray:
    """Return the elements of an `OrtValue`, which may share its memory."""
    dtype = EXTENDED_TYPES.get(value.element_type())
    return value.numpy() if dtype is None else array_at(value.data_ptr(), value.shape(), dtype).copy()


def array_at(address: int, shape: Any, dtype: Any) -> np.ndarray:
    """View memory that somebody else keeps alive as a contiguous array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address) if size else bytearray(), dtype).reshape(shape)
