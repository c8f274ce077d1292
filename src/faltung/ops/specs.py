"""From the options as a caller writes them to a spec. Options that were seen before take one look-up."""

import math
import numbers
from collections.abc import Callable
from operator import is_
from typing import Any, TypeVar

import numpy as np

from faltung.core.algorithm import ALGORITHM_NAMES
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import parse_dtype
from faltung.core.errors import ShapeError
from faltung.core.geometry import PADDING_MODES
from faltung.core.spec import ConvSpec, WindowSpec
from faltung.ops.arguments import flag, integer, is_sequence, one_of, parse_activation, parse_padding, parse_steps

S = TypeVar("S")

_SPECS_KEPT = 2048
_IMMUTABLE = (int, float, str, type(None), type, np.generic, np.dtype)
_parsed: BoundedCache[Any, Any] = BoundedCache(_SPECS_KEPT)


def _types(value: Any) -> Any:
    return [_types(entry) if isinstance(entry, tuple) else type(entry) for entry in value]


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE) or (type(value).__module__, type(value).__name__) == ("torch", "dtype")


def _remembered(parse: Callable[..., S], *given: Any) -> S:
    """Parse options, or look them up. 1.0 equals 1 and has its hash, so a hit counts only if the types match too."""
    try:
        earlier, types, spec = _parsed[parse, given]
        if all(map(is_, earlier, given)) or types == _types(given):
            return spec
    except (KeyError, TypeError, ValueError):
        pass
    parsed = parse(*given)
    if _is_immutable(given):
        _parsed.remember((parse, given), (given, _types(given), parsed))
    return parsed


def conv_spec(
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    padding_mode: Any = "zeros",
    activation: Any = None,
    layout: Any = None,
    weight_layout: Any = None,
    dtype: Any = None,
    algorithm: Any = "auto",
    tf32: Any = False,
) -> ConvSpec:
    geometry = stride, padding, output_padding, dilation, groups, padding_mode
    return _remembered(_parse_conv, *geometry, activation, layout, weight_layout, dtype, algorithm, tf32)


def _parse_conv(*options: Any) -> ConvSpec:
    given = ConvSpec(*options)
    return ConvSpec(
        stride=parse_steps(given.stride, "stride"),
        padding=parse_padding(given.padding),
        output_padding=parse_steps(given.output_padding, "output_padding", 0),
        dilation=parse_steps(given.dilation, "dilation"),
        groups=integer(given.groups, "groups", 1),
        padding_mode=one_of(given.padding_mode, "padding_mode", PADDING_MODES),
        activation=parse_activation(given.activation),
        layout=_letters(given.layout, "layout"),
        weight_layout=_letters(given.weight_layout, "weight_layout"),
        dtype=None if given.dtype is None else parse_dtype(given.dtype, "dtype"),
        algorithm=one_of(given.algorithm, "algorithm", ("auto", "exact", *ALGORITHM_NAMES)),
        tf32=flag(given.tf32, "tf32"),
    )


def window_spec(
    kernel: Any = 1,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: Any = False,
    count_include_pad: Any = True,
    return_indices: Any = False,
    scale: Any = None,
    layout: Any = None,
    align_corners: Any = False,
) -> WindowSpec:
    geometry = kernel, stride, padding, dilation, ceil_mode
    return _remembered(_parse_window, *geometry, count_include_pad, return_indices, scale, layout, align_corners)


def _parse_window(*options: Any) -> WindowSpec:
    given = WindowSpec(*options)
    return WindowSpec(
        kernel=parse_steps(given.kernel, "kernel"),
        stride=parse_steps(given.stride, "stride"),
        padding=parse_padding(given.padding),
        dilation=parse_steps(given.dilation, "dilation"),
        ceil_mode=flag(given.ceil_mode, "ceil_mode"),
        count_include_pad=flag(given.count_include_pad, "count_include_pad"),
        return_indices=flag(given.return_indices, "return_indices"),
        scale=None if given.scale is None else _scale(given.scale),
        layout=_letters(given.layout, "layout"),
        align_corners=flag(given.align_corners, "align_corners"),
    )


def _letters(value: Any, name: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise ShapeError(f"{name} is {value!r} but must name the axes with distinct capital letters, in a string")


def _scale(value: Any) -> float | tuple[float, ...]:
    factors = list(value) if is_sequence(value) else [value]
    if not all(isinstance(factor, numbers.Real) and 0 < float(factor) < math.inf for factor in factors):
        raise ShapeError(f"scale is {value!r} but must be a positive number, or one for each spatial axis")
    return tuple(map(float, factors)) if is_sequence(value) else float(value)
