"""Rules about shapes whose sizes are ints or `SymInt`s. Comparing two sizes leaves a guard, unless a rule says not."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

from faltung.core.errors import ShapeError
from faltung.core.geometry import Axis
from faltung.core.symbolic import Index, SymInt
from faltung.graph.nodes import Constant, Node, Shape
from faltung.ops import arguments

T = TypeVar("T")
# Fewer channels than this do not fill a vector, so such an array keeps its pixels innermost.
_FEWEST_CHANNELS_LAST = 8


def same(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


def is_static(sizes: Iterable[Index]) -> bool:
    return not any(type(size) is SymInt for size in sizes)


def is_empty(node: Node) -> bool:
    return not all(node.shape)


def is_one(size: Index) -> bool:
    """At every size, and so without a guard."""
    return type(size) is not SymInt and size == 1


def is_number(node: Node) -> bool:
    """Whether a chain can hold it. Chains are told apart by equality, which fails for NaN and for -0.0."""
    if not isinstance(node, Constant) or math.prod(node.shape) != 1:
        return False
    return abs(value := number(node)) > 0 or str(value) == "0.0"


def number(node: Node) -> float:
    assert isinstance(node, Constant)
    return float(node.value.compute().item())


def with_size(shape: Shape, axis: int, size: Index) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def one_each(entries: Iterable[T], count: int, name: str) -> tuple[T, ...]:
    entries = tuple(entries)
    if len(entries) != count:
        raise ShapeError(f"{name} is {entries} but needs an entry for each of {count} axes")
    return entries


def axis(given: Index, rank: int) -> int:
    if not -rank <= (index := operator.index(given)) < rank:
        raise ShapeError(f"an array of {rank} axes has no axis {index}")
    return index % rank


def sorted_axes(given: Sequence[Index], rank: int) -> tuple[int, ...]:
    axes = sorted({axis(each, rank) for each in given})
    if len(axes) != len(given):
        raise ShapeError(f"the axes {tuple(given)} name one twice")
    return tuple(axes)


def _plain(size: Index) -> Index:
    return size if type(size) is SymInt else operator.index(size)


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        whole = 1
        for size in sizes:
            if is_one(whole):
                whole = size
            elif not (is_one(size) or size == whole or size == 1):
                if whole != 1:
                    raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
                whole = size
        result.append(_plain(whole))
    return tuple(result)


def reshaped(old: Shape, wanted: Sequence[Index]) -> Shape:
    """`wanted`, with its -1 worked out. Sizes on both sides cancel first, so that what is static stays an int."""
    new = [_plain(size) for size in wanted]
    open_axes = [index for index, size in enumerate(new) if size < 0]
    had, asked = list(old), []
    for size in (size for index, size in enumerate(new) if index not in open_axes):
        twin = next((index for index, each in enumerate(had) if each is size), None)
        if twin is None or size == 0:
            asked.append(size)
        else:
            del had[twin]
    total, given = math.prod(had), math.prod(asked)
    if len(open_axes) == 1 and new[open_axes[0]] == -1 and given != 0 and total % given == 0:
        new[open_axes[0]] = total // given
    elif open_axes or total != given:
        raise ShapeError(f"an array of shape {old} cannot take the shape {tuple(wanted)}")
    return tuple(new)


def matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape. Axes of length 1 are in none.

    The array is not empty.
    """
    olds, news = ([index for index, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        had, has = old[before[0]], new[after[0]]
        while olds or news:
            if had == has:
                break
            if had < has:
                before.append(olds.pop(0))
                had *= old[before[-1]]
            else:
                after.append(news.pop(0))
                has *= new[after[-1]]
        runs.append((before, after))
    return runs


def check_image(shape: Shape) -> int:
    """Return its number of spatial axes."""
    if not 1 <= len(shape) - 2 <= arguments.MAX_RANK:
        raise ShapeError(f"x has shape {shape} but needs a batch, channels and 1 to 6 spatial axes")
    if not all(shape[1:]):
        raise ShapeError(f"x has shape {shape} but only the batch may be empty")
    return len(shape) - 2


def check_convolution(x: Shape, weight: Shape, groups: int, transposed: bool) -> tuple[int, int]:
    """Return the number of spatial axes, and of the result's channels."""
    rank, groups = check_image(x), arguments.integer(groups, "groups", 1)
    if len(weight) != len(x) or not all(weight):
        raise ShapeError(f"weight has shape {weight}, which does not fit x of shape {x}")
    leading, per_group = int(weight[0]), int(weight[1])
    if leading % groups:
        raise ShapeError(f"weight has shape {weight}, whose first size groups={groups} does not divide")
    channels, filters = (leading, per_group * groups) if transposed else (per_group * groups, leading)
    if x[1] != channels:
        raise ShapeError(f"x has {x[1]} channels (shape {x}) but weight expects {channels} (groups={groups})")
    return rank, filters


def resampled_axes(shape: Shape, counts: Sequence[Index]) -> tuple[Axis, ...]:
    axes = tuple(map(Axis, shape[2:], map(_plain, one_each(counts, check_image(shape), "the result's size"))))
    if any(axis.count < 1 for axis in axes):
        raise ShapeError(f"the result's size is {tuple(counts)}, but only the batch may be empty")
    return axes


def image_order(node: Node) -> tuple[int, ...]:
    if node.ndim < 3 or not is_static(node.shape[1:2]) or node.shape[1] < _FEWEST_CHANNELS_LAST:
        return tuple(range(node.ndim))
    return (0, *range(2, node.ndim), 1)
