"""What the dense kernels share around their arithmetic: dealing out work, and moving blocks to and from scratch."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faltung.core.chain import Chain
from faltung.core.dtypes import FLOAT32
from faltung.core.symbolic import surely
from faltung.core.tensor import TensorDesc
from faltung.cpu.blocks.blocking import Split, unravel
from faltung.cpu.elementwise.loops import CYCLES_PER_TASK
from faltung.cpu.jit import Index, Kernel, Pointer, Value, ceil_div, clamp
from faltung.cpu.micro.copy import Route, View, copy, fill, unguarded_route
from faltung.cpu.micro.epilogue import Epilogue


class WorkItems(NamedTuple):
    """A grid of independent pieces of work, of which a task takes enough to be worth its fixed cost."""

    counts: tuple[Index, ...]
    tasks: Split

    @staticmethod
    def of(counts: Sequence[Index], cycles: Index) -> "WorkItems":
        items = math.prod(counts)
        tasks = clamp(cycles // CYCLES_PER_TASK, 1, items)
        return WorkItems(tuple(counts), Split.of(items, ceil_div(items, tasks)))

    def of_task(self, k: Kernel, task: Value) -> Iterator[list[Index]]:
        """Loop over the indices of the task's items."""
        first, count = self.tasks.block(task)
        for item in k.range(first, first + count, nonempty=True):
            yield unravel(item, self.counts)


class ResultWriter(NamedTuple):
    """Copies a block from scratch into the result, through the epilogue."""

    route: Route
    result: View
    operands: tuple[View, ...]
    epilogue: Epilogue | None

    @staticmethod
    def of(chain: Chain, views: Sequence[View], limits: Sequence[Index], scratch: Sequence[Index]) -> "ResultWriter":
        """`views` are the epilogue's operands and the result. A block spans their last axes, `limits` at most."""
        *operands, result = views
        strides = [view.strides[-len(limits) :] for view in (result, *operands)]
        route = unguarded_route(limits, [strides[0], scratch, *strides[1:]])
        return ResultWriter(route, result, tuple(operands), Epilogue.of(chain, FLOAT32))

    def __call__(self, k: Kernel, block: View, corner: Sequence[Index], counts: Sequence[Index]) -> None:
        result, *operands = (inner_axes(view, corner, len(counts)) for view in (self.result, *self.operands))
        copy(k, self.route, counts, result, block, *operands, epilogue=self.epilogue)


def inner_axes(view: View, corner: Sequence[Index], rank: int = 2) -> View:
    """Return the view of the last `rank` axes that starts at the indices `corner`."""
    return View(view.at(*corner).pointer, view.strides[-rank:])


def batched_views(arrays: Sequence[TensorDesc], pointers: Sequence[Pointer]) -> tuple[list[Index], list[View]]:
    """Return the batch's shape and a view of each stack of matrices, without the batch axes of length 1."""
    shape = arrays[0].shape
    batch = [axis for axis, size in enumerate(shape[:-2]) if not surely(size == 1)]
    strides = [tuple(array.strides[axis] for axis in (*batch, -2, -1)) for array in arrays]
    return [shape[axis] for axis in batch], list(map(View, pointers, strides))


def transposed(view: View) -> View:
    """Exchange the last two axes."""
    *batch, rows, columns = view.strides
    return View(view.pointer, (*batch, columns, rows))


def clear(k: Kernel, target: Pointer, count: Index) -> None:
    """Zero `count` elements, rounded up to whole vectors."""
    fill(k, target, count, k.constant(0, target.dtype))


def smallest_fitting(k: Kernel, count: Index, sizes: Sequence[int]) -> Iterator[int]:
    """Emit a branch for each of the ascending `sizes`. The first that holds `count` runs, or else the last."""
    for case in k.cases(*(count <= size for size in sizes[:-1]), True):
        yield sizes[case]
