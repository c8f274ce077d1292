"""The element types, and the rules that give a result's and a sum's type."""

import importlib
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from faltung.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]


def _bfloat16() -> DType:
    """Return `ml_dtypes`' bfloat16, or else a stand-in with its name and size, which is all that GPU tensors need."""
    try:
        scalar: type[np.generic] = importlib.import_module("ml_dtypes").bfloat16
        return np.dtype(scalar)
    except ImportError:
        return np.dtype((type("bfloat", (np.void,), {}), 2))


BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = _bfloat16()
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

BYTES = (INT8, UINT8)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INTEGERS, BOOL)}
_TAKEN: dict[Any, DType] = {dtype: dtype for dtype in BY_NAME.values()}


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "iub"


def parse_dtype(given: Any, name: str) -> DType:
    """Return the type that `given`, a NumPy or PyTorch type or a name, stands for."""
    is_torch = type(given).__module__ == "torch"
    if (is_torch or isinstance(given, np.dtype)) and given in _TAKEN:
        return _TAKEN[given]
    try:
        label = str(given).removeprefix("torch.") if is_torch else np.dtype(given).name
    except (TypeError, ValueError):
        label = repr(given)
    if label not in BY_NAME:
        raise DTypeError(f"{name} has type {label}; use float16, bfloat16, float32, float64 or an integer type")
    return _TAKEN.setdefault(given, BY_NAME[label]) if is_torch else BY_NAME[label]


def promote(*dtypes: DType) -> DType:
    """NumPy's promotion, in which bfloat16 ranks with float16 and the two together give float32."""
    common: DType = reduce(np.promote_types, (FLOAT16 if dtype == BFLOAT16 else dtype for dtype in dtypes))
    if is_float(common) and not any(map(is_float, dtypes)):
        raise DTypeError("no integer type holds both uint64 and a signed integer; convert one of them with astype")
    if common == FLOAT16 and BFLOAT16 in dtypes:
        return FLOAT32 if FLOAT16 in dtypes else BFLOAT16
    return BY_NAME[common.name]


def accumulator_type(*dtypes: DType) -> DType:
    """The type in which operands and a result of these types are summed."""
    common = promote(*dtypes)
    return promote(common, FLOAT32) if is_float(common) else common
