"""Rules for sums, means, extremes, variances and lengths."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from faltung.core.dtypes import FLOAT32, INT64
from faltung.graph import Graph, Value
from faltung.graph.shapes import sorted_axes
from faltung.torch.capture.rules.elementwise import apply
from faltung.torch.capture.rules.sizes import require
from faltung.torch.functional import per_axis


def _axes(x: Value, dim: Any) -> Sequence[int]:
    require(not isinstance(dim, bool), "axes by number")
    return sorted_axes((() if dim is None else per_axis(dim, 1)) or range(x.ndim), x.ndim)


def _dropped(graph: Graph, x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _widened(graph: Graph, x: Value) -> Value:
    """PyTorch sums integers and truth values in int64."""
    return x if x.dtype in (FLOAT32, INT64) else graph.cast(x, INT64)


def _reduction(kind: Any) -> Callable[..., Value]:
    def rule(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False, *, keepdims: bool = False) -> Value:
        axes = _axes(input, dim)
        require(kind not in ("max", "min") or all(input.shape[axis] > 0 for axis in axes), "an extreme of something")
        return graph.reduce(kind, _widened(graph, input) if kind == "sum" else input, axes, keepdim or keepdims)

    return rule


def _position(kind: Any) -> Callable[..., Value]:
    def rule(graph: Graph, input: Value, dim: int, keepdim: bool = False) -> Value:
        return graph.arg_reduce(kind, input, dim, keepdim)

    return rule


def _extreme(kind: Any) -> Callable[..., Any]:
    """`max` and `min`, of a whole tensor, of two, or along an axis with the positions."""

    def rule(graph: Graph, input: Value, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Value):
            return apply(f"{kind}imum", graph, input, dim)
        values = _reduction(kind)(graph, input, dim, keepdim)
        return values if dim is None else (values, _position(kind)(graph, input, dim, keepdim))

    return rule


def _var_mean(
    graph: Graph, input: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Value, Value]:
    axes, lost = _axes(input, dim), int(unbiased) if correction is None else correction
    mean, variance = graph.moments(input, axes)
    if lost:
        count = math.prod(input.shape[axis] for axis in axes)
        require(isinstance(lost, int) and count > lost, "a variance of enough samples")
        variance = graph.apply("divide", graph.apply("multiply", variance, count), count - lost)
    return _dropped(graph, variance, axes, keepdim), _dropped(graph, mean, axes, keepdim)


def _std_mean(graph: Graph, *args: Any, **kwargs: Any) -> tuple[Value, Value]:
    variance, mean = _var_mean(graph, *args, **kwargs)
    return graph.apply("sqrt", variance), mean


def length(graph: Graph, input: Value, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Value:
    require(ord in (2, "fro"), "the Euclidean norm")
    return graph.apply("sqrt", graph.reduce("sum", graph.apply("multiply", input, input), _axes(input, dim), keepdim))


def _norm(graph: Graph, input: Value, p: Any = 2, dim: Any = None, keepdim: bool = False, **others: None) -> Value:
    require(all(each is None for each in others.values()), "a norm in the tensor's own type")
    return length(graph, input, p, dim, keepdim)


def _cumsum(graph: Graph, input: Value, dim: int, *, dtype: torch.dtype | None = None) -> Value:
    is_float = dtype is not None and dtype.is_floating_point
    return graph.cumsum(graph.cast(input, FLOAT32) if is_float else _widened(graph, input), dim)


def _diff(graph: Graph, input: Value, *, dim: int = -1, prepend: Value | None = None) -> Value:
    whole = input if prepend is None else graph.concat([prepend, input], dim)
    return apply("subtract", graph, graph.slice(whole, dim, 1), graph.slice(whole, dim, None, -1))


RULES: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in ("sum", "mean", "any", "all")},
    **{f"a{kind}": _reduction(kind) for kind in ("max", "min")},
    **{f"arg{kind}": _position(kind) for kind in ("max", "min")},
    **{kind: _extreme(kind) for kind in ("max", "min")},
    "var_mean": _var_mean,
    "std_mean": _std_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _std_mean(*args, **kwargs)[0],
    "norm": _norm,
    "diff": _diff,
    "linalg_vector_norm": length,
    "cumsum": _cumsum,
}
