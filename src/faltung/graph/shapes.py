"""Rules about shapes whose sizes are ints or `SymInt`s. Comparing two sizes leaves a guard, unless a rule says not."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import TypeVar

from faltung.core.errors import ShapeError
from faltung.core.geometry import Axis
from faltung.core.symbolic import Index, SymInt, factors_of, identical
from faltung.graph.ir import Op, Order, Shape, Value
from faltung.ops import arguments

T = TypeVar("T")
# Fewer channels than this do not fill a vector, so such an array keeps its pixels innermost.
_FEWEST_CHANNELS_LAST = 8


def same(a: Sequence[Index], b: Sequence[Index]) -> bool:
    return len(a) == len(b) and all(x == y for x, y in zip(a, b, strict=True))


def is_static(sizes: Iterable[Index]) -> bool:
    return not any(type(size) is SymInt for size in sizes)


def is_static_op(op: Op) -> bool:
    """Whether no attribute of an operator follows the sizes. Only then can it be hashed."""
    try:
        hash(op)
    except TypeError:
        return False
    return True


def is_empty(value: Value) -> bool:
    return not all(value.shape)


def is_one(size: Index) -> bool:
    """Whether a size is 1 in every run, which takes no guard to tell."""
    return type(size) is not SymInt and size == 1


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
    if len(shapes) == 1:
        return tuple(map(_plain, shapes[0]))
    rank, result = max(map(len, shapes)), []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        whole = 1
        for size in sizes:
            if is_one(whole):
                whole = size
            elif not (size is whole or is_one(size) or size == whole or size == 1):
                if whole != 1:
                    raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
                whole = size
        result.append(_plain(whole))
    return tuple(result)


def reshaped(old: Shape, wanted: Sequence[Index]) -> Shape:
    """`wanted`, with its -1 worked out. Factors on both sides cancel first, so that what is static stays an int."""
    new = [_plain(size) for size in wanted]
    open_axes = [index for index, size in enumerate(new) if size < 0]
    had, asked = [factor for size in old for factor in factors_of(size)], []
    for size in (each for index, whole in enumerate(new) if index not in open_axes for each in factors_of(whole)):
        twin = next((index for index, each in enumerate(had) if identical([each], [size])), None)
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


def check_image(shape: Shape) -> int:
    """Check the shape of a layer's input, and return its number of spatial axes."""
    if not 1 <= len(shape) - 2 <= arguments.MAX_RANK:
        raise ShapeError(f"x has shape {shape} but needs a batch, channels and 1 to 6 spatial axes")
    if not all(shape[1:]):
        raise ShapeError(f"x has shape {shape} but only the batch may be empty")
    return len(shape) - 2


def check_convolution(x: Shape, weight: Shape, groups: int, transposed: bool) -> tuple[int, int]:
    """Check a convolution's operands, and return the number of spatial axes and of the result's channels."""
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


def image_order(shape: Shape) -> Order:
    """The order in memory that a convolution likes best: channels last, if they can fill a vector."""
    if len(shape) < 3 or not is_static(shape[1:2]) or shape[1] < _FEWEST_CHANNELS_LAST:
        return tuple(range(len(shape)))
    return (0, *range(2, len(shape)), 1)


def leading_order(inputs: Sequence[Value], orders: Sequence[Order]) -> Order:
    """The order of the input that is least broadcast, and among equals of one that a convolution has laid out."""
    plain = tuple(range(inputs[0].ndim))
    ranks = [(-sum(map(is_one, each.shape)), order != plain) for each, order in zip(inputs, orders, strict=True)]
    return orders[ranks.index(max(ranks))]
