"""Odd shapes, said again as problems that fill a tile. Each rewrite gives those with their arrays, or nothing."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from faltung.core.chain import Chain, Fused, Ref
from faltung.core.dtypes import is_float
from faltung.core.elementwise import MapProblem
from faltung.core.geometry import Axis
from faltung.core.operand import Operand
from faltung.core.problem import ConvProblem, Pass
from faltung.core.sizes import Index, ceil_div, maximum, minimum
from faltung.cpu.runtime.memory import Arena, Region, table

Pieces: TypeAlias = list[tuple[Any, Sequence[Any]]]

_LONG_STRIDE = 16
_FEW_SAMPLES, _MANY_TAPS = 8, 16


def _resized(operand: Operand, axis: int, size: Index, stride: Index = None) -> Operand:
    shape, strides = list(operand.shape), list(operand.strides)
    shape[axis], strides[axis] = size, strides[axis] if stride is None else stride
    return Operand(tuple(shape), tuple(strides), operand.dtype)


def _with_axis(problem: ConvProblem, number: int, axis: Axis, **changes: Any) -> ConvProblem:
    return replace(problem, axes=(*problem.axes[:number], axis, *problem.axes[number + 1 :]), **changes)


def _without_idle_taps(problem: ConvProblem, pointers: Sequence[Any]) -> Pieces:
    """Under a dilation as long as the input, the outer taps only ever meet padding."""
    for number, axis in enumerate(problem.axes):
        last_start = (axis.count - 1) * axis.stride - axis.before
        if axis.taps == 1 or not (last_start < 0 or axis.extent - axis.before > axis.size):
            continue
        first = int(maximum(ceil_div(-last_start, axis.dilation), 0))
        taps = int(minimum(ceil_div(axis.size + axis.before, axis.dilation), axis.taps)) - first
        if 0 < 2 * taps <= axis.taps and axis.dilation > 1:
            after = axis.after - (axis.taps - taps - first) * axis.dilation
            dilation = axis.dilation if taps > 1 else 1
            trimmed = replace(
                axis, taps=taps, dilation=dilation, before=axis.before - first * axis.dilation, after=after
            )
            weights = pointers[1] + first * problem.w.strides[2 + number]
            w = _resized(problem.w, 2 + number, taps)
            return [(_with_axis(problem, number, trimmed, w=w), [pointers[0], weights, *pointers[2:]])]
    return []


def _phases_as_channels(problem: ConvProblem, pointers: Sequence[Any]) -> Pieces:
    """With one output channel and a long stride, each step of the stride is a channel of a layer without one."""
    number, axis = len(problem.axes) - 1, problem.axes[-1]
    hop = axis.stride if axis.taps < _LONG_STRIDE or axis.count > 1 else axis.taps
    if hop < _LONG_STRIDE or axis.taps % hop or axis.dilation > 1 or problem.x.shape[1] != 1 or axis.after < 0:
        return []
    taps, x, w = axis.taps // hop, problem.x, problem.w
    frames = axis.count + taps - 1
    whole = Operand.dense((*x.shape[:-1], frames * hop), problem.accumulator)
    buffer = Arena(Region.SHARED).take(whole.size, whole.dtype)
    framed = _with_axis(
        problem,
        number,
        Axis(frames, axis.count, taps),
        x=_resized(_resized(whole, -1, frames, hop), 1, hop, 1),
        w=_resized(_resized(w, -1, taps, hop * w.strides[-1]), 1, hop, w.strides[-1]),
        bias=problem.bias and _resized(problem.bias, 0, hop, 0),
        epilogue=Fused(),
    )
    count = len(problem.epilogue.operands)
    cropped = MapProblem(problem.epilogue.chain, (whole._replace(shape=x.shape), *problem.epilogue.operands), x)
    return [
        (framed, [*pointers[:3], None, *pointers[3 + (count or 1) : -1], buffer]),
        (cropped, [buffer + axis.before, *pointers[3 : 3 + count], pointers[-1]]),
    ]


def _sample_by_sample(problem: ConvProblem, pointers: Sequence[Any]) -> Pieces:
    """A few samples under a long kernel are mostly padding. Alone, each adds its kernel to a part of the result."""
    x, y = problem.x, problem.y
    for number, axis in enumerate(problem.axes):
        if axis.taps < _MANY_TAPS or problem.epilogue.chain.steps or problem.bias or problem.prologue.chain.steps:
            continue
        if not 1 < axis.count <= min(_FEW_SAMPLES, axis.taps // (4 * axis.stride)) or axis.before or axis.after:
            continue
        zeros = x._replace(strides=(0,) * len(x.shape))
        pieces: Pieces = [(MapProblem(Chain(), (zeros,), x), [table([0], x.dtype), pointers[-1]])]
        part, adding = _resized(x, 2 + number, axis.extent), Chain(2).then("add", Ref(1))
        changes: Any = {
            "x": part,
            "y": _resized(y, 2 + number, 1),
            "epilogue": Fused(adding, (part,)),
            "in_place": True,
        }
        lone = _with_axis(problem, number, replace(axis, size=axis.extent, count=1), **changes)
        for sample in range(axis.count):
            target = pointers[-1] + sample * axis.stride * x.strides[2 + number]
            pieces.append((lone, [pointers[0] + sample * y.strides[2 + number], pointers[1], None, target, target]))
        return pieces
    return []


def rewritten(problem: ConvProblem, pointers: Sequence[Any]) -> Pieces:
    if problem.kind is Pass.GRAD_WEIGHT or problem.padding_mode != "zeros" or problem.fill:
        return []
    pieces = _without_idle_taps(problem, pointers)
    # The others pass sums through the result's type.
    if (
        pieces
        or problem.kind is Pass.FORWARD
        or problem.x.dtype != problem.accumulator
        or not is_float(problem.x.dtype)
    ):
        return pieces
    return ([] if problem.in_place else _phases_as_channels(problem, pointers)) or _sample_by_sample(problem, pointers)
