"""The arrays that the filters take."""

from typing import Any

import numpy as np

from faltung.core.arrays import refuse_masked
from faltung.core.dtypes import BY_NAME, DType
from faltung.core.errors import DTypeError

_TYPES = {*BY_NAME.values(), np.dtype(np.complex64), np.dtype(np.complex128)}


def check_type(dtype: DType, name: str) -> DType:
    """Refuse a type that no filter takes, and return any other in this machine's byte order."""
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in _TYPES:
        raise DTypeError(
            f"{name} has type {dtype}; use bool, an integer type, or a float of up to 64 bits, real or complex"
        )
    return native


def as_numbers(array: Any, name: str) -> np.ndarray:
    if type(array) is np.ndarray and array.dtype in _TYPES:
        return array
    refuse_masked(array, name)
    numbers = np.asarray(array)
    return numbers.astype(check_type(numbers.dtype, name), copy=False)
