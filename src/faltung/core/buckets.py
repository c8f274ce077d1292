"""Buckets of sizes. A choice that only bears on speed is made once, for a representative of the whole bucket.

A single operation has buckets of its own. In a network, every size has the representative that follows from those of
the inputs, so that all layers share the few boundaries of the inputs' buckets.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.core.symbolic import Index, ShapeEnv, SymInt, SymOp


class Bucketing(NamedTuple):
    """The first bucket of areas ends at `least_area`, and each further one is `breadth` times as wide."""

    least_area: int
    breadth: int


NARROW = Bucketing(16, 8)
"""For single operations, whose plans are quickly made, and for the short chunks of streams."""
WIDE = Bucketing(800, 16)
"""For networks, where a new plan stalls a request. Images of half to twice the usual side of 224 share one bucket."""

# The bucket that holds this area has no end.
_GREATEST_AREA = 1 << 21
# An axis that is this many times shorter or longer than its even share of the area falls into another bucket.
_SLENDER = 4


def bucket_of(sizes: Sequence[Index]) -> tuple[int, ...]:
    """The representative of a batch and its spatial sizes. Ints stay as they are, and so does a size of 1."""
    if not any(map(follows_inputs, sizes)):
        return _classify(sizes, NARROW)
    return tuple(max(_representative(size), 2) if type(size) is SymInt and size > 1 else int(size) for size in sizes)


def group_inputs(shape_env: ShapeEnv, sizes: Sequence[Index], bucketing: Bucketing) -> None:
    """Let these inputs of a network, the batch first, fall into a bucket together."""
    shape_env.groups.update((size.number, (sizes, bucketing)) for size in sizes if type(size) is SymInt)


def follows_inputs(size: Index) -> bool:
    """Whether a size takes its bucket from the inputs of a network."""
    return type(size) is SymInt and bool(size.shape_env.groups)


def _representative(size: SymInt) -> int:
    """A size's value at the representatives of the inputs. Only the inputs that it depends on get guards."""
    shape_env, pending = size.shape_env, [size]
    known = shape_env.representatives
    while pending:
        if (top := pending.pop()).number in known:
            continue
        if top.definition is None:
            _classify_group(shape_env, *shape_env.groups[top.number])
        elif unknown := [each for each in top.definition[1:] if type(each) is SymInt and each.number not in known]:
            pending += top, *unknown
        else:
            a, b = (known[each.number] if type(each) is SymInt else each for each in top.definition[1:])
            op = top.definition[0]
            known[top.number] = op.of(a, (b or 1) if op is SymOp.DIVIDE else b)
    return known[size.number]


def _classify_group(shape_env: ShapeEnv, sizes: Sequence[Index], bucketing: Bucketing) -> None:
    origin, shape_env.origin = shape_env.origin, ()
    for size, representative in zip(sizes, _classify(sizes, bucketing), strict=True):
        if type(size) is SymInt:
            shape_env.representatives[size.number] = representative
    shape_env.origin = origin


def _classify(sizes: Sequence[Index], bucketing: Bucketing) -> tuple[int, ...]:
    """Find the bucket of some sizes, with a guard on each of its boundaries, and return its representative."""
    batch, *sides = sizes
    if type(batch) is SymInt:
        batch = int(batch) if batch <= 1 else 4 if batch < 8 else 16
    free = [axis for axis, size in enumerate(sides) if type(size) is SymInt and size > 1]
    area, edge = math.prod(sides[axis] for axis in free), bucketing.least_area
    while edge < _GREATEST_AREA and area >= edge:
        edge *= bucketing.breadth
    room = edge / math.sqrt(bucketing.breadth)
    for left, axis in reversed(list(enumerate(free, 1))):
        side = room ** (1 / left)
        while left > 1 and sides[axis] * _SLENDER < int(side):
            side /= 2 * _SLENDER
        while left > 1 and side < room and sides[axis] > int(side * _SLENDER):
            side *= 2 * _SLENDER
        sides[axis] = max(round(side), 2)
        room = max(room / sides[axis], 2)
    return batch, *(1 if type(size) is SymInt else size for size in sides)
