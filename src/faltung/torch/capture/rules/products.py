"""Rules for matrix products and attention."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung.core.dtypes import FLOAT32
from faltung.graph import Graph, Value
from faltung.torch.capture.rules.moves import transpose, unsqueeze
from faltung.torch.capture.rules.sizes import require


def _matmul(graph: Graph, input: Value, other: Value) -> Value:
    require(input.dtype == other.dtype == FLOAT32, "products of floats")
    return graph.matmul(input, other)


def _linear(graph: Graph, input: Value, weight: Value, bias: Value | None = None) -> Value:
    require(input.dtype == weight.dtype == FLOAT32, "products of floats")
    return graph.linear(input, weight, bias)


def _add_product(
    graph: Graph, input: Value, first: Value, second: Value, *, beta: float = 1, alpha: float = 1
) -> Value:
    product = _matmul(graph, first, second)
    product = product if alpha == 1 else graph.apply("multiply", product, float(alpha))
    if beta == 0:
        return product
    return graph.apply("add", product, input if beta == 1 else graph.apply("multiply", input, float(beta)))


def _einsum(graph: Graph, equation: str, *operands: Any) -> Value:
    """Of one or two tensors, in which no letter is repeated."""
    tensors = list(operands[0] if isinstance(operands[0], (tuple, list)) else operands)
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    require(arrow and len(terms) == len(tensors) <= 2, "an einsum of two tensors that names its result")
    hidden = [x.ndim - len(term) + 3 if "..." in term else 0 for x, term in zip(tensors, terms, strict=True)]
    digits = "0123456789"[: max(hidden)]
    terms = [term.replace("...", digits[len(digits) - count :]) for term, count in zip(terms, hidden, strict=True)]
    wanted = wanted.replace("...", digits)
    require(all(len(set(term)) == len(term) for term in terms), "an einsum without diagonals")
    for position, (term, other) in enumerate(zip(terms, [*terms[1:], terms[0]] if terms[1:] else [""], strict=True)):
        summed = [axis for axis, letter in enumerate(term) if letter not in wanted + other]
        tensors[position] = graph.reduce("sum", tensors[position], summed, keepdims=False)
        terms[position] = "".join(letter for letter in term if letter in wanted + other)
    result, letters = (tensors[0], terms[0]) if len(terms) == 1 else _contracted(graph, tensors, terms, wanted)
    return graph.permute(result, [letters.index(letter) for letter in wanted])


def _contracted(graph: Graph, tensors: Sequence[Value], terms: Sequence[str], wanted: str) -> tuple[Value, str]:
    """The product of two tensors over the letters that both have and the result lacks, with its own letters."""
    batch = [letter for letter in terms[0] if letter in terms[1] and letter in wanted]
    inner = [letter for letter in terms[0] if letter not in wanted]
    rows, columns = ([letter for letter in term if letter not in batch + inner] for term in terms)
    sizes = [dict(zip(term, x.shape, strict=True)) for term, x in zip(terms, tensors, strict=True)]
    require(all(sizes[0][letter] == sizes[1][letter] for letter in inner), "summed axes of one size")

    def matrices(position: int, *groups: list[str]) -> Value:
        x = graph.permute(tensors[position], [terms[position].index(each) for each in (*batch, *groups[0], *groups[1])])
        return graph.reshape(
            x, (*x.shape[: len(batch)], *(math.prod(map(sizes[position].__getitem__, g)) for g in groups))
        )

    product = _matmul(graph, matrices(0, rows, inner), matrices(1, inner, columns))
    shape = (*product.shape[:-2], *(sizes[0][each] for each in rows), *(sizes[1][each] for each in columns))
    return graph.reshape(product, shape), "".join((*batch, *rows, *columns))


def _attention(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Value:
    require(dropout_p == 0, "attention without dropout")
    factor = None if scale is None else float(scale)
    return graph.attention(query, key, value, scale=factor, mask=attn_mask, causal=0 if is_causal else None)


def _additive(graph: Graph, mask: Value) -> Value:
    """In `MultiheadAttention`, True keeps a query from a key."""
    return graph.apply("select", mask, -math.inf, 0.0) if mask.dtype == np.bool_ else mask


def _multi_head_attention(
    graph: Graph,
    query: Value,
    key: Value,
    value: Value,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Value,
    in_proj_bias: Value | None,
    bias_k: None,
    bias_v: None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Value,
    out_proj_bias: Value | None,
    *,
    training: bool = True,
    key_padding_mask: Value | None = None,
    need_weights: bool = True,
    attn_mask: Value | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: None = None,
    static_v: None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Value, Value | None]:
    """The tensors are (length, batch, features)."""
    require(bias_k is bias_v is static_k is static_v is None and not add_zero_attn, "attention over the given keys")
    require(query.ndim == 3 and not (training and dropout_p), "batched attention without dropout")
    (length, batch, _), width = query.shape, embed_dim_to_check
    weights = [q_proj_weight, k_proj_weight, v_proj_weight]

    def heads(part: int, x: Value) -> Value:
        weight = weights[part] if use_separate_proj_weight else graph.narrow(in_proj_weight, 0, part * width, width)
        bias = None if in_proj_bias is None else graph.narrow(in_proj_bias, 0, part * width, width)
        projected = _linear(graph, transpose(graph, x, 0, 1), weight, bias)
        return transpose(graph, graph.reshape(projected, (batch, x.shape[0], num_heads, width // num_heads)), 1, 2)

    queries, keys, values = map(heads, range(3), (query, key, value))
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if attn_mask is None or is_causal else _additive(graph, attn_mask)
    if mask is not None and mask.ndim == 3:
        mask = graph.reshape(mask, (batch, num_heads, *mask.shape[1:]))
    if key_padding_mask is not None:
        padding = unsqueeze(graph, unsqueeze(graph, _additive(graph, key_padding_mask), 1), 1)
        mask = padding if mask is None else graph.apply("add", mask, padding)
    mixed = graph.attention(
        queries, keys, values, mask=mask, causal=0 if is_causal else None, masked_rows_are_zero=not need_weights
    )
    merged = graph.reshape(transpose(graph, mixed, 1, 2), (batch, length, width))
    result = transpose(graph, _linear(graph, merged, out_proj_weight, out_proj_bias), 0, 1)
    if not need_weights:
        return result, None
    scores = graph.matmul(graph.apply("multiply", queries, (width // num_heads) ** -0.5), transpose(graph, keys, 2, 3))
    shares = graph.softmax(scores if mask is None else graph.apply("add", scores, mask), [3])
    return result, graph.reduce("mean", shares, [1], keepdims=False) if average_attn_weights else shares


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot", "vdot"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "linear": _linear,
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head_attention,
}
