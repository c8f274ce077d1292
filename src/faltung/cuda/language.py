"""How descriptions travel from the host into a kernel.

A kernel takes its pointers and one job, a tree of named tuples. Fields marked `Fixed` are compiled in and belong to
the layer. The others are run-time arguments, so a new batch size or length reuses the machine code.

Triton turns the constants of a tuple into run-time values when it is assigned to a name. Device functions therefore
pass descriptions on as arguments, and never assign them.
"""

from collections import namedtuple
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeAlias, TypeVar, get_origin, get_type_hints

import numpy as np
import triton
import triton.language as tl

from faltung.core.dtypes import INT32, INT64, DType

T = TypeVar("T")
Fixed: TypeAlias = Annotated[T, "compiled in"]

VECTOR_BYTES = 16
# Half of int32's range leaves room for the overhang of a last tile.
NARROW_LIMIT = 1 << 30
# Where it cannot see that addresses are adjacent, Triton 3.6 lays threads along a tile's first axis, and 3.9 its last.
THREADS_PREFER_LAST_AXIS = not triton.__version__.startswith("3.6.")


def jit(function: Callable[..., Any]) -> Any:
    """`triton.jit`, with a type."""
    return triton.jit(function)


def index_type(*magnitudes: int) -> DType:
    """The narrowest type that holds indices up to these."""
    return INT32 if max(magnitudes) < NARROW_LIMIT else INT64


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@cache
def _fixed_fields(kind: type) -> set[str]:
    return {name for name, hint in get_type_hints(kind, include_extras=True).items() if get_origin(hint) is Annotated}


@cache
def _terminated(kind: Any) -> Any:
    """Triton 3.6 loses the constants of nested tuples across a loop, unless a constant of the outer one follows."""
    return namedtuple(kind.__name__, (*kind._fields, "end"))


def lower(value: Any, fixed: bool = False, stand_ins: bool = False) -> Any:
    """Convert a job, or a part of one, to the form that Triton takes.

    Triton compiles anew wherever a number is 1 or a multiple of 16, even in a tuple that it is told to leave alone. So
    a kernel is compiled for `stand_ins`, which are neither, and that code serves all numbers of the same width.
    """
    if hasattr(value, "_fields"):
        kind: Any = type(value)
        fields = (lower(field, name in _fixed_fields(kind), stand_ins) for name, field in value._asdict().items())
        return _terminated(kind)(*fields, tl.constexpr(0))
    if isinstance(value, tuple):
        return tuple(lower(entry, fixed, stand_ins) for entry in value)
    if isinstance(value, np.dtype):
        value = getattr(tl, value.name)
    if stand_ins and not fixed and type(value) is int:
        return 3 if -(2**31) <= value < 2**31 else 2**40 + 3
    return tl.constexpr(value) if fixed else value
