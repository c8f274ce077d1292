"""Conversion between element types. Floats round once, to nearest even; integers wrap."""

from faltung.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT16,
    UINT32,
    UINT64,
    DType,
    is_float,
)
from faltung.core.symbolic import Index, where
from faltung.cpu.jit.assembly import vector_of
from faltung.cpu.jit.values import Value, ir_type

_HALVES = (FLOAT16, BFLOAT16)


def convert(value: Index, dtype: DType) -> Value:
    """Convert a value. A float becomes an integer by truncation, or some integer if 64 bits do not hold it."""
    assert isinstance(value, Value), "a constant needs `k.index` first"
    if value.dtype == dtype:
        return value
    if value.dtype in _HALVES:
        return convert(_widen_half(value), dtype)
    if dtype in _HALVES:
        single = _round_to_odd(value) if value.dtype == FLOAT64 else convert(value, FLOAT32)
        return _round_to_bfloat16(single) if dtype == BFLOAT16 else _round_to_float16(single)
    wider = dtype.itemsize > value.dtype.itemsize or value.dtype == BOOL
    if is_float(value.dtype):
        if is_float(dtype):
            return _cast("fpext" if wider else "fptrunc", value, dtype)
        if dtype == UINT64:  # The upper half of its range has the bits of the negative numbers.
            value = value - where(value >= 2.0**63, value.k.constant(2.0**64, value.dtype), 0)
            return _cast("fptosi", where((value >= -(2.0**63)) & (value < 2.0**63), value, 0), INT64).bits(UINT64)
        return convert(_cast("fptosi", where(abs(value) < 2.0**63, value, 0), INT64), dtype)
    signed = value.dtype.kind == "i"
    if is_float(dtype):
        return _cast("sitofp" if signed else "uitofp", value, dtype)
    return _cast("trunc" if not wider else "sext" if signed else "zext", value, dtype)


def truncate_bounded(value: Value, dtype: DType = INT32) -> Value:
    """Truncate a float that is sure to fit a signed type. Few processors have a vector instruction for 64 bits."""
    return _cast("fptosi", value, dtype)


def _cast(instruction: str, value: Value, dtype: DType) -> Value:
    cast = value.k.builder.cast(instruction, value.ir, ir_type(dtype, value.lanes))
    return Value(value.k, cast, dtype, value.lanes)


def _widen_half(value: Value) -> Value:
    k = value.k
    if value.dtype == FLOAT16 and k.target.converts_half:
        return _cast("fpext", value.like(k.builder.cast("bitcast", value.ir, vector_of("half", value.lanes))), FLOAT32)
    bits = convert(value.bits(UINT16), UINT32)
    if value.dtype == BFLOAT16:
        return (bits << 16).bits(FLOAT32)
    shifted = (bits & 0x7FFF) << 13
    finite = (shifted.bits(FLOAT32) * 2.0**112).bits(UINT32)
    magnitude: Value = where(shifted >= 0x7C00 << 13, shifted | 0x7F800000, finite)
    return (magnitude | ((bits & 0x8000) << 16)).bits(FLOAT32)


def _round_to_odd(value: Value) -> Value:
    """A float32 that rounds to 16 bits as the float64 itself would."""
    nearest = convert(value, FLOAT32)
    back = convert(nearest, FLOAT64)
    truncated = nearest.bits(UINT32) - convert(abs(back) > abs(value), UINT32)
    return (truncated | convert(back != value, UINT32)).bits(FLOAT32)


def _round_to_bfloat16(value: Value) -> Value:
    bits = value.bits(UINT32)
    rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
    return convert(where(value == value, rounded, 0x7FC0), UINT16).bits(BFLOAT16)


def _round_to_float16(value: Value) -> Value:
    k = value.k
    if k.target.converts_half:
        # Left to look through it to a float64 sum, LLVM narrows that at one go, by a library call that we cannot link.
        value = value.pinned() if value.lanes == 1 else value
        half = k.builder.cast("fptrunc", value.ir, vector_of("half", value.lanes))
        return Value(k, half, FLOAT16, value.lanes).bits(FLOAT16)
    size = abs(value)
    bits = size.bits(UINT32)
    # Adding 0.5 leaves a subnormal's ten bits, rounded, at the bottom of the sum.
    subnormal = (size + 0.5).bits(UINT32) - 0x3F000000
    normal = (bits - (112 << 23) + ((bits >> 13) & 1) + 0xFFF) >> 13
    magnitude = where(size < 2.0**-14, subnormal, where(size < 2.0**16, normal, 0x7C00))
    signed = where(value == value, magnitude, 0x7E00) | ((value.bits(UINT32) >> 16) & 0x8000)
    return convert(signed, UINT16).bits(FLOAT16)
