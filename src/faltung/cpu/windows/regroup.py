"""Rewrites of a window problem onto other axes, along whose last one vectors run better. Flat indices are unchanged."""

from collections.abc import Callable
from dataclasses import replace

from faltung.core.geometry import Axis
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass, WindowProblem


def _regrouped(
    problem: WindowProblem, axes: tuple[Axis, ...], change: Callable[[TensorDesc], TensorDesc]
) -> WindowProblem:
    indices, grad_x = (operand and change(operand) for operand in (problem.indices, problem.grad_x))
    return replace(problem, axes=axes, x=change(problem.x), y=change(problem.y), indices=indices, grad_x=grad_x)


def even_windows(problem: WindowProblem) -> WindowProblem:
    """Turn the windows of an adaptive pool into plain ones, on each axis that they divide."""

    def plain(axis: Axis) -> Axis:
        if axis.count == 1:
            return Axis(axis.size, 1, axis.size)
        return (
            axis if axis.size % axis.count else Axis(axis.size, axis.count, taps := int(axis.size // axis.count), taps)
        )

    return replace(problem, axes=tuple(map(plain, problem.axes))) if problem.adaptive else problem


def _is_whole(axis: Axis) -> bool:
    """Whether an axis has one window, over all samples and nothing else."""
    return (axis.count, axis.taps, axis.dilation, axis.before) == (1, axis.size, 1, 0)


def merge_whole_axes(problem: WindowProblem) -> WindowProblem:
    """Turn a global window over rows that lie back to back into one long row."""
    if (
        problem.kind in (WindowPass.IM2COL, WindowPass.COL2IM)
        or problem.coordinates
        or sum(map(_is_whole, problem.axes[-2:])) < 2
    ):
        return problem
    if any(image and image.strides[-2] != image.strides[-1] * image.shape[-1] for image in (problem.x, problem.grad_x)):
        return problem

    def merged(image: TensorDesc) -> TensorDesc:
        shape = (*image.shape[:-2], image.shape[-2] * image.shape[-1])
        return TensorDesc(shape, (*image.strides[:-2], image.strides[-1]), image.dtype)

    size = merged(problem.x).shape[-1]
    return merge_whole_axes(_regrouped(problem, (*problem.axes[:-2], Axis(size, 1, size)), merged))


def split_blocks(problem: WindowProblem, above: int) -> WindowProblem:
    """Where each source fills its own block of more than `above` results, turn the blocks into rows."""
    *outer, axis = problem.axes
    if problem.kind is WindowPass.UPSAMPLE and not problem.coordinates and not axis.count % axis.size:
        blocks, inner = axis.size, Axis(1, axis.count // axis.size)
    elif problem.kind in (WindowPass.MAX_POOL_GRAD, WindowPass.AVG_POOL_GRAD) and axis.taps > above and _is_tiled(axis):
        blocks, inner = axis.count, Axis(axis.taps, 1, axis.taps)
    else:
        return problem
    if blocks == 1 or max(inner.size, inner.count) <= above:
        return problem

    def split(image: TensorDesc) -> TensorDesc:
        length, step = image.shape[-1] // blocks, image.strides[-1]
        return TensorDesc((*image.shape[:-1], blocks, length), (*image.strides[:-1], length * step, step), image.dtype)

    return _regrouped(problem, (*outer, Axis(blocks, blocks), inner), split)


def _is_tiled(axis: Axis) -> bool:
    """Whether each sample lies in just one window."""
    return (axis.size, axis.stride, axis.dilation, axis.before) == (axis.count * axis.taps, axis.taps, 1, 0)
