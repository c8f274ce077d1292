"""Checks for the options that operations share."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from faltung.core.arrays import is_tensor
from faltung.core.errors import ShapeError
from faltung.core.geometry import PADDING_NAMES, Padding
from faltung.core.problem import ACTIVATIONS, Activation

PerAxis: TypeAlias = int | Sequence[int]
PaddingArgument: TypeAlias = int | str | Sequence[int | str | Sequence[int]]
ActivationArgument: TypeAlias = str | tuple[str, float] | None

MAX_RANK = 6
# Sums of a few such numbers stay far inside the 64 bits in which kernels index.
MAX_INTEGER = 2**48


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list, range)) or (is_array(value) and value.ndim > 0)


def integer(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ShapeError(f"{name} is {value!r} but must be an integer") from None
    if not least <= number <= MAX_INTEGER:
        raise ShapeError(f"{name} is {number} but must be at least {least} and at most 2**48")
    return number


def _entries(value: Any, name: str, rank: int, hint: str = "") -> Sequence[Any]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ShapeError(f"{name} is {value!r} but must be one value, or one for each of {rank} spatial axes{hint}")
    return list(value)


def per_axis(value: Any, name: str, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(integer(entry, name, least) for entry in _entries(value, name, rank))


def parse_shape(value: Any, name: str) -> tuple[int, ...]:
    if not is_sequence(value):
        raise ShapeError(f"{name} is {value!r} but must be a sequence of sizes")
    return tuple(integer(size, f"a size in {name}", 0) for size in value)


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ShapeError(f"{name} is {value!r} but must be one of {', '.join(map(repr, choices))}")
    return value


def parse_padding(value: Any, rank: int) -> tuple[Padding, ...]:
    def one_axis(entry: Any) -> Padding:
        if isinstance(entry, str):
            return one_of(entry, "padding", PADDING_NAMES)
        if is_sequence(entry) and len(entry) != 2:
            raise ShapeError(f"padding has the entry {entry!r}, which must be an integer, a name or (before, after)")
        before, after = entry if is_sequence(entry) else (entry, entry)
        return integer(before, "padding", 0), integer(after, "padding", 0)

    return tuple(map(one_axis, _entries(value, "padding", rank, ". Write uneven padding as [(before, after), ...]")))


def parse_activation(value: Any) -> Activation | None:
    if value is None:
        return None
    if not is_sequence(value):
        return Activation(one_of(value, "activation", ACTIVATIONS))
    if (
        len(value) != 2
        or value[0] != "leaky_relu"
        or not (isinstance(value[1], numbers.Real) and math.isfinite(value[1]))
    ):
        raise ShapeError(f'activation is {value!r} but only ("leaky_relu", slope) takes a parameter, a finite number')
    return Activation("leaky_relu", float(value[1]))
