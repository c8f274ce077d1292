"""Rules that make a tensor or convert one. Each takes the type of the result first, since PyTorch has worked it out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from faltung.core.dtypes import FLOAT32, parse_dtype
from faltung.core.symbolic import Index, maximum
from faltung.graph import Graph, Value
from faltung.torch.capture.rules.elementwise import operand
from faltung.torch.capture.rules.moves import listed
from faltung.torch.capture.rules.sizes import is_integer, require


def _converted(dtype: torch.dtype, graph: Graph, input: Value, /, *_: Any, **options: Any) -> Value:
    """A graph holds half types as float32, after rounding to them."""
    require(isinstance(input, Value), "a tensor here")
    wanted = np.dtype(bool) if dtype is torch.bool else parse_dtype(dtype, "dtype")
    result = input if input.dtype == wanted else graph.cast(input, wanted)
    return graph.cast(result, FLOAT32) if dtype.is_floating_point and wanted != FLOAT32 else result


def _full(dtype: torch.dtype, graph: Graph, /, size: Sequence[Index], fill_value: Any, **options: Any) -> Value:
    if isinstance(fill_value, (int, float)):
        element = torch.full((), fill_value, dtype=dtype)
        return graph.expand(
            graph.constant((element.float() if dtype.is_floating_point else element).numpy()), listed([size])
        )
    value = graph.from_sizes(fill_value) if is_integer(fill_value) else operand(graph, fill_value)
    return graph.expand(_converted(dtype, graph, graph.reshape(value, ())), listed([size]))


def _filled(value: int) -> Callable[..., Value]:
    return lambda dtype, graph, /, *sizes, size=(), **options: _full(dtype, graph, listed(sizes or [size]), value)


def _filled_like(value: int) -> Callable[..., Value]:
    return lambda dtype, graph, input, /, **options: _full(dtype, graph, input.shape, value)


def _as_method(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda dtype, graph, input, /, *args, **kwargs: rule(dtype, graph, *args, **kwargs)


def _arange(dtype: torch.dtype, graph: Graph, /, *bounds: Any, **options: Any) -> Value:
    given = dict(
        zip(("end",) if len(bounds) == 1 and "end" not in options else ("start", "end", "step"), bounds, strict=False)
    )
    start, end, step = (
        (given | options).get(name, default) for name, default in (("start", 0), ("end", 0), ("step", 1))
    )
    require(all(map(is_integer, (start, end, step))) and step > 0 and end >= start, "a rising range of integers")
    return _converted(dtype, graph, graph.arange(maximum(end - start + step - 1, 0) // step, start, step))


def _tensor(dtype: torch.dtype, graph: Graph, /, data: Sequence[Index], **options: Any) -> Value:
    require(isinstance(data, (tuple, list)), "a list of sizes")
    return _converted(dtype, graph, graph.from_sizes(listed([data])))


_CONVERSIONS = "to", "type", "type_as", "float", "half", "bfloat16", "long", "int", "bool", "byte", "as_tensor"
RULES: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(_CONVERSIONS, _converted),
    "full": _full,
    "zeros": _filled(0),
    "ones": _filled(1),
    "new_full": _as_method(_full),
    "new_zeros": _as_method(_filled(0)),
    "new_ones": _as_method(_filled(1)),
    "full_like": lambda dtype, graph, input, /, fill_value, **options: _full(dtype, graph, input.shape, fill_value),
    "fill": lambda dtype, graph, input, value: _full(dtype, graph, input.shape, value),
    "zero": _filled_like(0),
    "zeros_like": _filled_like(0),
    "ones_like": _filled_like(1),
    "arange": _arange,
    "tensor": _tensor,
}
