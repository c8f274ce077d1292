"""Rewrites of odd shapes into problems that fill a tile. Each returns those with their buffers, or an empty list."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from faltung.core.chain import Chain, Fused, Ref
from faltung.core.dtypes import is_float
from faltung.core.elementwise import ElementwiseProblem
from faltung.core.geometry import Axis
from faltung.core.problem import ConvProblem, Pass
from faltung.core.symbolic import Index, ceil_div, maximum, minimum
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass, WindowProblem
from faltung.cpu.runtime.memory import Arena, Buffer, Region

Subproblems: TypeAlias = list[tuple[Any, Sequence[Any]]]

_LONG_STRIDE = 16
# The columns may be this many times as large as the operands, and this many elements more.
_MOST_GROWTH, _ALLOWANCE = 6, 1 << 21


def _resized(operand: TensorDesc, axis: int, size: Index, stride: Index | None = None) -> TensorDesc:
    shape, strides = list(operand.shape), list(operand.strides)
    shape[axis], strides[axis] = size, strides[axis] if stride is None else stride
    return TensorDesc(tuple(shape), tuple(strides), operand.dtype)


def _shared(operand: TensorDesc) -> Buffer:
    return Arena(Region.SHARED).take(operand.size, operand.dtype)


def _with_axis(problem: ConvProblem, number: int, axis: Axis, **changes: Any) -> ConvProblem:
    return replace(problem, axes=(*problem.axes[:number], axis, *problem.axes[number + 1 :]), **changes)


def _without_idle_taps(problem: ConvProblem, pointers: Sequence[Any]) -> Subproblems:
    """Drop the outer taps that only ever meet padding, as under a dilation as long as the input."""
    for number, axis in enumerate(problem.axes):
        last_start = (axis.count - 1) * axis.stride - axis.before
        if axis.taps == 1 or axis.dilation == 1:
            continue
        first = maximum(-(last_start // axis.dilation), 0)
        taps = minimum(ceil_div(axis.size + axis.before, axis.dilation), axis.taps) - first
        if (taps > 0) & (2 * taps <= axis.taps):
            first, taps = int(first), int(taps)
            after = axis.after - (axis.taps - taps - first) * axis.dilation
            dilation = axis.dilation if taps > 1 else 1
            trimmed = replace(
                axis, taps=taps, dilation=dilation, before=axis.before - first * axis.dilation, after=after
            )
            weights = pointers[1] + first * problem.w.strides[2 + number]
            w = _resized(problem.w, 2 + number, taps)
            return [(_with_axis(problem, number, trimmed, w=w), [pointers[0], weights, *pointers[2:]])]
    return []


def _phases_as_channels(problem: ConvProblem, pointers: Sequence[Any]) -> Subproblems:
    """Turn a transposed layer with one output channel and a long stride into one with a channel for each phase."""
    number, axis = len(problem.axes) - 1, problem.axes[-1]
    hop = axis.stride if axis.taps < _LONG_STRIDE or axis.count > 1 else axis.taps
    if hop < _LONG_STRIDE or axis.taps % hop or axis.dilation > 1 or problem.x.shape[1] != 1 or axis.before < 0:
        return []
    taps, x, w = axis.taps // hop, problem.x, problem.w
    # The result may end in samples that no window reaches.
    unreached = int(maximum(ceil_div(axis.before + axis.size, hop) - (axis.count + taps - 1), 0))
    frames = axis.count + taps - 1 + unreached
    whole = TensorDesc.dense((*x.shape[:-1], frames * hop), problem.precision.accumulator)
    buffer = _shared(whole)
    framed = _with_axis(
        problem,
        number,
        Axis(frames, axis.count, taps, after=-unreached),
        x=_resized(_resized(whole, -1, frames, hop), 1, hop, 1),
        w=_resized(_resized(w, -1, taps, hop * w.strides[-1]), 1, hop, w.strides[-1]),
        bias=problem.bias and _resized(problem.bias, 0, hop, 0),
        epilogue=Fused(),
    )
    count = len(problem.epilogue.operands)
    cropped = ElementwiseProblem(
        problem.epilogue.chain,
        (whole._replace(shape=x.shape), *problem.epilogue.operands),
        x,
        problem.precision.epilogue_type,
    )
    return [
        (framed, [*pointers[:3], None, *pointers[3 + (count or 1) : -1], buffer]),
        (cropped, [buffer + axis.before, *pointers[3 : 3 + count], pointers[-1]]),
    ]


def _is_mostly_padding(problem: ConvProblem) -> bool:
    """Whether most products of a transposed layer would meet padding.

    A lone window meets none, since its taps are phases. It only counts if packing those is most of the work.
    """

    def doubles(axes: Sequence[Axis]) -> bool:
        return bool(math.prod(axis.size for axis in axes) >= 2 * math.prod(axis.count * axis.stride for axis in axes))

    if not doubles(problem.axes):
        return False
    if doubles([axis for axis in problem.axes if axis.count > 1]):
        return True
    channels = problem.y.shape[1]
    return not problem.prepared and bool(3 * (problem.y.size // channels) <= channels)


def _through_columns(problem: ConvProblem, pointers: Sequence[Any]) -> Subproblems:
    """Turn a transposed layer of a few samples under a wide kernel into a 1x1 layer and a `col2im`."""
    x, w, y, count = problem.x, problem.w, problem.y, len(problem.epilogue.operands)
    counts, entries = y.shape[2:], math.prod(w.shape[1:])
    if entries == w.shape[1] or not _is_mostly_padding(problem):
        return []
    order = sorted(range(len(w.shape) - 1), key=lambda axis: -w.strides[1 + axis])
    within = TensorDesc.dense(w.shape[1:], w.dtype, order if problem.groups == 1 else None).strides
    columns = TensorDesc.dense((y.shape[0], problem.groups * entries, *counts), x.dtype)
    is_dense = all(size == 1 or a == b for size, a, b in zip(w.shape[1:], within, w.strides[1:], strict=True))
    if not is_dense or columns.size > _MOST_GROWTH * (x.size + w.size + y.size) + _ALLOWANCE:
        return []
    flat = TensorDesc((w.shape[0], entries, *[1] * len(counts)), (w.strides[0], *[1] * (1 + len(counts))), w.dtype)
    axes, source = tuple(Axis(n, n) for n in counts), _shared(columns)
    product = replace(problem, x=columns, w=flat, axes=axes, bias=None, epilogue=Fused())
    subproblems: Subproblems = [(product, [*pointers[:2], None, None, *pointers[3 + (count or 1) : -1], source])]
    item, entry, *inner = columns.strides
    strides = item, *(entry * stride for stride in within), *inner
    windows, sums = (
        TensorDesc((*x.shape[:2], *w.shape[2:], *counts), strides, x.dtype),
        TensorDesc.dense(x.shape, x.dtype),
    )
    maps = [(problem.epilogue, pointers[3 : 3 + count])] if problem.epilogue.chain.steps else []
    if problem.bias:
        bias = TensorDesc(x.shape, (0, *problem.bias.strides, *[0] * len(counts)), problem.bias.dtype)
        maps.insert(0, (Fused(Chain(2).then("add", Ref(1)), (bias,)), [pointers[2]]))
    (operand, target), *later = *((sums, _shared(sums)) for _ in maps), (x, pointers[-1])
    subproblems.append((WindowProblem(WindowPass.COL2IM, operand, windows, problem.axes), [source, target]))
    for (fused, others), (result, place) in zip(maps, later, strict=True):
        finishing = ElementwiseProblem(fused.chain, (sums, *fused.operands), result, x.dtype)
        subproblems.append((finishing, [subproblems[-1][1][-1], *others, place]))
    return subproblems


def rewritten(problem: ConvProblem, pointers: Sequence[Any]) -> Subproblems:
    if problem.kind is Pass.GRAD_WEIGHT or problem.padding_mode != "zeros" or problem.fill:
        return []
    subproblems = _without_idle_taps(problem, pointers)
    # The others pass sums through the result's type.
    if (
        subproblems
        or problem.kind is Pass.FORWARD
        or problem.x.dtype != problem.precision.accumulator
        or not is_float(problem.x.dtype)
    ):
        return subproblems
    return [] if problem.in_place else _phases_as_channels(problem, pointers) or _through_columns(problem, pointers)
