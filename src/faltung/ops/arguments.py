"""Checks for the options that operations share."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from faltung.core.arrays import is_tensor
from faltung.core.chain import ACTIVATIONS
from faltung.core.errors import ShapeError
from faltung.core.geometry import PADDING_NAMES, Padding
from faltung.core.spec import Activation, Paddings, Steps
from faltung.core.symbolic import MAX_INTEGER as MAX_INTEGER

PerAxis: TypeAlias = int | Sequence[int]
PaddingArgument: TypeAlias = int | str | Sequence[int | str | Sequence[int]]
ActivationArgument: TypeAlias = str | tuple[str, float] | None

MAX_RANK = 6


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


def flag(value: Any, name: str) -> bool:
    if is_sequence(value) or value not in (False, True):
        raise ShapeError(f"{name} is {value!r} but must be True or False")
    return bool(value)


def frozen(value: Any) -> Any:
    """An option as a hashable value that its owner cannot change."""
    if is_sequence(value):
        return tuple(map(frozen, value))
    return value.item() if is_array(value) else value


def parse_steps(value: Any, name: str, least: int = 1) -> Steps:
    return tuple(integer(entry, name, least) for entry in value) if is_sequence(value) else integer(value, name, least)


def per_axis(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    """A spec's option, with an entry for each axis."""
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        hint = ". Write uneven padding as [(before, after), ...]" * (name == "padding")
        raise ShapeError(f"{name} is {value!r} but must be one value, or one for each of {rank} spatial axes{hint}")
    return value


def parse_shape(value: Any, name: str) -> tuple[int, ...]:
    if not is_sequence(value):
        raise ShapeError(f"{name} is {value!r} but must be a sequence of sizes")
    return tuple(integer(size, f"a size in {name}", 0) for size in value)


def one_of(value: Any, name: str, choices: Sequence[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ShapeError(f"{name} is {value!r} but must be one of {', '.join(map(repr, choices))}")
    return value


def parse_padding(value: Any) -> Paddings:
    def plain(entry: Any) -> int | str:
        return one_of(entry, "padding", PADDING_NAMES) if isinstance(entry, str) else integer(entry, "padding", 0)

    def one_axis(entry: Any) -> Padding:
        if not is_sequence(entry):
            return plain(entry)
        if len(entry) != 2:
            raise ShapeError(f"padding has the entry {entry!r}, which must be an integer, a name or (before, after)")
        return integer(entry[0], "padding", 0), integer(entry[1], "padding", 0)

    return tuple(map(one_axis, value)) if is_sequence(value) else plain(value)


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
