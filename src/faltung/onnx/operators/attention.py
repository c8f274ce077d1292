"""Attention, as the standard and ONNX Runtime's own operators write it, and rotary embeddings."""

import math
from functools import partial, reduce
from typing import Any

from faltung.core.dtypes import BOOL, INT32, INT64
from faltung.core.errors import ShapeError, UnsupportedError
from faltung.core.symbolic import Index
from faltung.graph import Graph
from faltung.onnx.model import Model, OnnxNode
from faltung.onnx.operators.converter import FLOATS, Converter, NodeCall
from faltung.onnx.operators.layers import onto

_TYPES = FLOATS | {BOOL, INT32, INT64}


def _split_heads(graph: Graph, x: Any, heads: int) -> Any:
    """Return (batch, heads, length, size) for x of (batch, length, heads * size). With four axes it is so already."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads:
        raise ShapeError(f"an input of shape {x.shape} does not divide into {heads} heads")
    return graph.permute(graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _join_heads(graph: Graph, y: Any) -> Any:
    batch, heads, length, size = y.shape
    return graph.reshape(graph.permute(y, (0, 2, 1, 3)), (batch, length, heads * size))


def _after(graph: Graph, past: Any, present: Any) -> Any:
    return present if past is None else graph.concat([past, present], 2)


def _attention(graph: Graph, call: NodeCall) -> Any:
    (q, k, v, mask, past_keys, past_values, lengths), attributes = call.inputs(7), call.node.attributes
    queries = _split_heads(graph, q, attributes.get("q_num_heads", 0))
    keys, values = (
        _after(graph, past, _split_heads(graph, x, attributes.get("kv_num_heads", 0)))
        for past, x in ((past_keys, k), (past_values, v))
    )
    offset = 0 if past_keys is None else past_keys.shape[2]
    if mask is not None and mask.shape[-1] < keys.shape[2]:
        amounts = [(0, 0)] * (mask.ndim - 1) + [(0, keys.shape[2] - mask.shape[-1])]
        mask = graph.pad(mask, amounts, "constant", 0 if mask.dtype == BOOL else -math.inf)
    for visible in _visible_keys(graph, call.node, queries.shape[2], keys.shape[2], offset, lengths):
        hidden = False if mask is None or mask.dtype == BOOL else -math.inf
        mask = visible if mask is None else graph.apply("select", visible, mask, hidden)
    causal = offset if attributes["is_causal"] and lengths is None else None
    options = {"scale": attributes.get("scale"), "softcap": max(attributes["softcap"], 0.0)}
    y = graph.attention(queries, keys, values, mask=mask, causal=causal, **options)
    return [y if q.ndim == 4 else _join_heads(graph, y), keys, values]


def _visible_keys(graph: Graph, node: OnnxNode, queries: Index, keys: Index, offset: Any, lengths: Any) -> list[Any]:
    """Return the masks that sliding windows and the `lengths` of a padded cache make."""
    behind, ahead = (node.attributes.get(f"{side}_window_size", -1) for side in ("left", "right"))
    if lengths is None and behind < 0 and ahead < 0:
        return []
    f, key, masks = graph.apply, graph.arange(keys), []
    if lengths is not None:
        lengths = graph.reshape(lengths, (-1, 1, 1, 1))
        masks.append(f("less", key, lengths))
        offset, ahead = f("subtract", lengths, queries), 0 if node.attributes["is_causal"] else ahead
    distance = f("subtract", key, f("add", graph.reshape(graph.arange(queries), (queries, 1)), offset))
    masks += [f("less_equal", distance, ahead)] if ahead >= 0 else []
    masks += [f("greater_equal", distance, -behind)] if behind >= 0 else []
    return [reduce(partial(f, "logical_and"), masks)]


def _has_plain_mask(node: OnnxNode, model: Model) -> bool:
    return not node.input(3) or model.dtype(node.input(3)) in {*FLOATS, BOOL}


def _padding_bias(graph: Graph, node: OnnxNode, mask: Any, batch: Index, keys: Index) -> Any:
    """Return what ONNX Runtime adds to the scores for a mask of zeros and ones, or of ends and maybe starts."""
    f = graph.apply
    if mask.ndim in (2, 3):
        visible = f("greater", graph.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])), 0)
    elif mask.ndim == 1 and mask.shape[0] in (batch, 2 * batch):
        bounds, key = graph.reshape(mask, (-1, 1, 1, 1)), graph.arange(keys, dtype=INT32)
        visible = f("less", key, graph.narrow(bounds, 0, 0, batch))
        if mask.shape[0] != batch:
            visible = f("logical_and", visible, f("greater_equal", key, graph.narrow(bounds, 0, batch, batch)))
    else:
        raise UnsupportedError(f"its mask has shape {mask.shape}")
    return f("select", visible, 0.0, node.attributes["mask_filter_value"])


def _multi_head(graph: Graph, node: OnnxNode, q: Any, k: Any, v: Any, mask: Any, bias: Any, past: Index) -> Any:
    if mask is not None:
        padding = _padding_bias(graph, node, mask, q.shape[0], k.shape[2])
        bias = padding if bias is None else graph.apply("add", bias, padding)
    causal = past if node.attributes["unidirectional"] == 1 and q.shape[2] > 1 else None
    y = graph.attention(q, k, v, scale=node.attributes["scale"] or None, mask=bias, causal=causal)
    return _join_heads(graph, y)


def packed_attention(graph: Graph, node: OnnxNode, projected: Any, mask: Any, past: Any, bias: Any) -> Any:
    """Attend with queries, keys and values that lie side by side. The cache holds keys and values on a first axis."""
    widths = node.attributes.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    if len(widths) != 3 or min(widths) < 1 or sum(widths) != projected.shape[-1]:
        raise ShapeError(f"the projection has shape {projected.shape}, which does not split into {widths}")
    parts = (graph.narrow(projected, projected.ndim - 1, sum(widths[:n]), width) for n, width in enumerate(widths))
    q, k, v = (_split_heads(graph, part, node.attributes["num_heads"]) for part in parts)
    if past is not None:
        k, v = (
            _after(graph, graph.reshape(graph.slice(past, 0, n, n + 1), past.shape[1:]), x)
            for n, x in enumerate((k, v))
        )
    y = _multi_head(graph, node, q, k, v, mask, bias, 0 if past is None else past.shape[3])
    return [y, graph.concat([graph.reshape(x, (1, *x.shape)) for x in (k, v)], 0)] if any(node.outputs[1:]) else y


def _projecting_attention(graph: Graph, call: NodeCall) -> Any:
    x, weight, bias, mask, past, attention_bias = call.inputs(6)
    projected = onto(graph, "add", graph.matmul(x, weight), bias)
    return packed_attention(graph, call.node, projected, mask, past, attention_bias)


def _multi_head_attention(graph: Graph, call: NodeCall) -> Any:
    *projections, bias, mask, attention_bias, past_keys, past_values = call.inputs(8)
    if bias is not None:
        if any(x.ndim != 3 for x in projections):
            raise UnsupportedError("it has a bias for keys that are already split into heads")
        start = 0
        for number, x in enumerate(projections):
            projections[number] = onto(graph, "add", x, graph.slice(bias, 0, start, start + x.shape[2]))
            start += x.shape[2]
    q, k, v = (_split_heads(graph, x, call.node.attributes["num_heads"]) for x in projections)
    k, v, past = _after(graph, past_keys, k), _after(graph, past_values, v), past_keys and past_keys.shape[2]
    return [_multi_head(graph, call.node, q, k, v, mask, attention_bias, past or 0), k, v]


def _rotary_embedding(graph: Graph, call: NodeCall) -> Any:
    (given, *tables, positions), attributes, f = call.inputs(4), call.node.attributes, graph.apply
    x = _split_heads(graph, given, attributes.get("num_heads", 0))
    width = attributes["rotary_embedding_dim"] or x.shape[3]
    if width % 2 or not 0 < width <= x.shape[3]:
        raise ShapeError(f"it cannot rotate {width} of the {x.shape[3]} elements of a head")
    tables = tables if positions is None else [graph.take(table, positions, 0, negative=False) for table in tables]
    # The two halves of each pair get an axis of their own.
    pairs, axis = ((width // 2, 2), 4) if attributes["interleaved"] else ((2, width // 2), 3)
    spread = (width // 2, 1) if attributes["interleaved"] else (1, width // 2)
    cos, sin = (graph.reshape(table, (-1, 1, x.shape[2], *spread)) for table in tables)
    paired = graph.reshape(graph.narrow(x, 3, 0, width), (*x.shape[:3], *pairs))
    a, b = graph.narrow(paired, axis, 0, 1), graph.narrow(paired, axis, 1, 1)
    halves = (
        f("subtract", f("multiply", a, cos), f("multiply", b, sin)),
        f("add", f("multiply", a, sin), f("multiply", b, cos)),
    )
    y = graph.reshape(graph.concat(halves, axis), (*x.shape[:3], width))
    y = y if width == x.shape[3] else graph.concat([y, graph.slice(x, 3, width)], 3)
    return y if given.ndim == 4 else _join_heads(graph, y)


CONVERTERS = {
    "Attention": Converter(_attention, (), _has_plain_mask, _TYPES, outputs=(0, 1, 2)),
    "RotaryEmbedding": Converter(_rotary_embedding, types=_TYPES),
    "microsoft.Attention": Converter(_projecting_attention, (), lambda node, _: not node.input(6), _TYPES, None),
    "microsoft.MultiHeadAttention": Converter(
        _multi_head_attention, (), lambda node, _: not any(node.inputs[8:]), _TYPES, None
    ),
}
