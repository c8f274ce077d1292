"""Rules for norms and softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from faltung.graph import Graph, Value
from faltung.graph.shapes import axis as axis_of
from faltung.graph.shapes import same
from faltung.torch.capture.rules.reductions import length
from faltung.torch.capture.rules.sizes import require


def _affine(graph: Graph, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else graph.apply("multiply", x, weight)
    return x if bias is None else graph.apply("add", x, bias)


def _batch_norm(
    graph: Graph,
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not training:
        return graph.batch_norm(input, weight, bias, running_mean, running_var, eps)
    require(running_mean is running_var is None, "a batch norm that gathers no statistics")
    return _batch_norm_with_statistics(graph, input, weight, bias, eps)[0]


def _batch_norm_with_statistics(graph: Graph, x: Value, weight: Any, bias: Any, eps: float) -> tuple[Value, ...]:
    count = x.shape[0] * math.prod(x.shape[2:])
    require(count > 1, "more than one sample")
    mean, variance = (graph.reshape(each, (-1,)) for each in graph.moments(x, [0, *range(2, x.ndim)]))
    unbiased = graph.apply("divide", graph.apply("multiply", variance, count), count - 1)
    return graph.batch_norm(x, weight, bias, mean, variance, eps), mean, unbiased


def _instance_norm(
    graph: Graph,
    input: Value,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Value | None = None,
    bias: Value | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Value:
    if not use_input_stats:
        return graph.batch_norm(input, weight, bias, running_mean, running_var, eps)
    require(running_mean is running_var is None, "an instance norm that gathers no statistics")
    return graph.group_norm(input, int(input.shape[1]), weight, bias, eps)


def _group_norm(
    graph: Graph, input: Value, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return graph.group_norm(input, int(num_groups), weight, bias, eps)


def _last_axes(x: Value, shape: Sequence[int]) -> range:
    require(same(x.shape[-len(shape) :], tuple(shape)), "a norm over the last axes")
    return range(x.ndim - len(shape), x.ndim)


def _layer_norm(
    graph: Graph, input: Value, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    return _affine(graph, graph.layer_norm(input, _last_axes(input, normalized_shape), eps), weight, bias)


def _rms_norm(
    graph: Graph, input: Value, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Value:
    epsilon = torch.finfo(torch.float32).eps if eps is None else eps
    return _affine(graph, graph.rms_norm(input, _last_axes(input, normalized_shape), epsilon), weight, None)


def _weight_norm(graph: Graph, v: Value, g: Value, dim: int = 0) -> Value:
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != axis_of(dim, v.ndim)]
    require(axes, "a weight of two axes or more")
    return graph.apply("multiply", v, graph.apply("divide", g, length(graph, v, 2, axes, keepdim=True)))


def _normalize(graph: Graph, input: Value, p: float = 2, dim: Any = 1, eps: float = 1e-12, out: None = None) -> Value:
    return graph.apply("divide", input, graph.apply("maximum", length(graph, input, p, dim, keepdim=True), eps))


def _softmax(
    logarithmic: bool, graph: Graph, input: Value, dim: int, dtype: Any = None, *, _stacklevel: int = 3
) -> Value:
    require(dim is not None, "a softmax that names its axis")
    return graph.softmax(input, [dim], logarithmic)


RULES: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "batch_norm_with_statistics": _batch_norm_with_statistics,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "_weight_norm": _weight_norm,
    "normalize": _normalize,
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
}
