"""Copying a box of any rank between any strides and types: the body of every pack and every store.

A `Route` is planned from the strides. It says which loops to nest, and how each side's vectors are formed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from faltung.core.dtypes import BYTES, DType
from faltung.core.functions import chain_cost
from faltung.core.symbolic import SymInt, surely
from faltung.core.tensor import SHORT_STRIDE
from faltung.cpu.jit import Index, Kernel, Pointer, Value, current_target, dot, join, routine, working_type
from faltung.cpu.micro.epilogue import Epilogue, finish, finish_together

# Up to this stride, loading whole vectors and shuffling beats loading each element.
MAX_SHUFFLED_STEP = SHORT_STRIDE
# Shuffles are cheapest within 16 bytes, on every processor.
_QUAD_BYTES = 16
_NARROW_LANES = 4
# A chain of this many instructions waits for its own results, unless it runs on several vectors at once.
_LONG_CHAIN = 12
_WIDTHS = (16, 8, _NARROW_LANES)


class View(NamedTuple):
    """An array as a kernel sees it: the address of element zero, and strides in elements."""

    pointer: Pointer
    strides: tuple[Index, ...]

    def at(self, *indices: Index) -> "View":
        """The view that starts at these indices of the leading axes."""
        return View(self.pointer + dot(indices, self.strides[: len(indices)]), self.strides)


@dataclass(frozen=True)
class Access:
    """How one side of a copy lies along the loop that vectors run along."""

    step: int | None
    """The stride along that loop, if it is worth compiling in."""
    across: bool = False
    """Whether it is instead contiguous along the row loop, and so is read in blocks and transposed."""


@dataclass(frozen=True)
class Moves:
    """The constants of a copy's innermost loops: which is vectorised, and how each side is read or written."""

    column: int
    """The loop that vectors run along."""
    row: int | None
    """The loop along which blocks are transposed or interleaved, if any."""
    accesses: tuple[Access, ...]
    """One for the target, one for the source, and one for each operand of the epilogue."""
    weave: int = 0
    """The length of the row loop, if the target is contiguous along it and it is shorter than a vector."""
    widths: tuple[int, ...] = _WIDTHS[:1]
    """The lanes that vectors may have. The widest that a row has room for is used, and else single elements."""


@dataclass(frozen=True)
class Route:
    """The loop nest of a copy."""

    loops: tuple[tuple[int, ...], ...]
    """The axes that each loop runs over, outermost first. Several axes share a loop if they lie back to back."""
    moves: Moves

    def takes_any_count(self, axis: int) -> bool:
        """Whether the copy stays right with a smaller count along an axis that it was told is whole."""
        is_woven = self.moves.weave and self.moves.row is not None and axis in self.loops[self.moves.row]
        return not is_woven and all(axis not in loop[1:] for loop in self.loops)


def plan_route(
    limits: Sequence[Index], strides: Sequence[Sequence[Index]], whole: Sequence[bool] = (), follow: int = 0
) -> Route:
    """Plan a copy whose counts are at most `limits`, and equal to them on the axes that are `whole`.

    `strides` has the target's, the source's and each operand's. The loops walk side number `follow` in the order of its
    addresses; that should be the side that is not in the cache.
    """
    whole = whole or [False] * len(limits)
    axes = [axis for axis, limit in enumerate(limits) if not surely(limit <= 1)] or [len(limits) - 1]
    loops: list[tuple[int, ...]] = []
    for axis in sorted(axes, key=lambda axis: -abs(strides[follow][axis])):
        if loops and whole[axis] and all(side[loops[-1][-1]] == side[axis] * limits[axis] for side in strides):
            loops[-1] += (axis,)
        else:
            loops.append((axis,))
    target, *sources = ([side[loop[-1]] for loop in loops] for side in strides)
    lengths = [math.prod(limits[axis] for axis in loop) for loop in loops]
    column, *outer = sorted(range(len(loops)), key=lambda loop: abs(target[loop]))
    fixed = all(whole[axis] for axis in loops[column]) and type(lengths[column]) is not SymInt
    if outer and target[column] == 1 and fixed and target[outer[0]] == lengths[column] < 2 * _NARROW_LANES:
        accesses = (Access(lengths[column]), *(_access(side[outer[0]]) for side in sources))
        return Route(tuple(loops), Moves(outer[0], column, accesses, weave=lengths[column]))
    if lengths[column] < _NARROW_LANES and outer:
        column = next((loop for loop in outer if lengths[loop] >= _NARROW_LANES), column)
    widths = _widths(lengths[column], all(whole[axis] for axis in loops[column]))
    reads, row = [_access(side[column]) for side in sources], None
    for number, side in enumerate(sources):
        contiguous = [loop for loop in outer if side[loop] == 1 and lengths[loop] >= _NARROW_LANES and loop != column]
        if reads[number].step is None and contiguous and row in (None, contiguous[0]):
            reads[number], row = Access(None, across=True), contiguous[0]
    return Route(tuple(loops), Moves(column, row, (Access(1 if target[column] == 1 else None), *reads), widths=widths))


def _widths(length: Index, whole: bool) -> tuple[int, ...]:
    """Return the vector widths to compile for a row. A symbolic length gets all, so no size compiles anything new."""
    usable = [width for width in _WIDTHS if width <= max(current_target().vector_bytes // 4, _NARROW_LANES)]
    if type(length) is SymInt:
        return tuple(usable)
    # Padding can take a few samples off a row that is not whole.
    return (next((width for width in usable if width <= length - 2 * (not whole)), _NARROW_LANES),)


def unguarded_route(limits: Sequence[Index], strides: Sequence[Sequence[Index]]) -> Route:
    """Plan as `plan_route` does, but only from what holds at every size, so that it leaves no guard.

    The loops keep the order of the axes, but for the two that a block of vectors spans.
    """
    target, *sources = ([None if type(step) is SymInt else step for step in side] for side in strides)
    axes = [axis for axis, limit in enumerate(limits) if not surely(limit <= 1)] or [len(limits) - 1]
    long = [axis for axis in axes if not surely(limits[axis] < _NARROW_LANES)] or axes
    column = max(long, key=lambda axis: (target[axis] == 1, sources[0][axis] == 1, axis))
    reads, row = [], None
    for side in sources:
        read = Access(None) if (step := side[column]) is None else _access(step)
        contiguous = [axis for axis in long if side[axis] == 1 and axis != column and row in (None, axis)]
        if read.step is None and contiguous:
            read, row = Access(None, across=True), contiguous[0]
        reads.append(read)
    order = sorted(axes, key=lambda axis: (axis == column, axis == row))
    widest = min(_WIDTHS[0], current_target().vector_bytes // 4)
    widths = (widest,) if surely(limits[column] % widest == 0) else (widest, _NARROW_LANES)
    accesses = Access(1 if target[column] == 1 else None), *reads
    moves = Moves(len(order) - 1, None if row is None else len(order) - 2, accesses, widths=widths)
    return Route(tuple((axis,) for axis in order), moves)


def any_strides_route(limits: Sequence[Index], sides: int) -> Route:
    """A slow route that assumes nothing, for the odd ends of a block."""
    loops = tuple((axis,) for axis, limit in enumerate(limits) if not surely(limit <= 1)) or ((0,),)
    return Route(loops, Moves(len(loops) - 1, None, (Access(None),) * sides, widths=()))


def _access(stride: Index) -> Access:
    return Access(int(stride) if -1 <= stride <= MAX_SHUFFLED_STEP else None)


def copy(
    k: Kernel,
    route: Route,
    counts: Sequence[Index],
    target: View,
    source: View,
    *operands: View,
    epilogue: Epilogue | None = None,
) -> None:
    """Set `target` to `epilogue(source, *operands)`. Counts are at least 1.

    Nothing outside the box is written. Some elements are written twice, so the target must not be among the inputs.
    """
    sides = target, source, *operands
    views = tuple(View(side.pointer, tuple(side.strides[loop[-1]] for loop in route.loops)) for side in sides)
    _copy(k, route.moves, tuple(math.prod(counts[axis] for axis in loop) for loop in route.loops), views, epilogue)


@routine
def _copy(
    k: Kernel, moves: Moves, counts: tuple[Index, ...], views: tuple[View, ...], epilogue: Epilogue | None
) -> None:
    dtype = working_type(epilogue.accumulator if epilogue else views[0].pointer.dtype)
    shapes = _block_shapes(moves, k.lanes(dtype), _QUAD_BYTES // dtype.itemsize)
    ways = [(moves, *shape) for shape in shapes]
    if moves.row is None and len(shapes) > 1 and (bundle := _bundle(k, moves, views, epilogue, shapes[0][1])):
        outer = [loop for loop in range(len(counts)) if loop != moves.column]
        ways.insert(0, (replace(moves, row=outer[-1]), *bundle) if outer else (moves, 1, math.prod(bundle)))
    if len(shapes) > 1 and _is_plain_and_narrow(moves, views, epilogue):
        ways.insert(0, (moves, 1, k.lanes(views[0].pointer.dtype)))
    fits = [
        (counts[way.column] >= columns) & (rows == 1 or counts[way.row or 0] >= rows)
        for way, rows, columns in ways[:-1]
    ]
    for case in k.cases(*fits, True):
        way, rows, columns = ways[case]
        for target, *sources in _blocks(k, way, counts, views, rows, columns):
            sides = zip(sources, way.accesses[1:], strict=False)
            blocks = [_load_block(source, way, access, rows, columns) for source, access in sides]
            _store_block(target, way, _finished(blocks, epilogue, target.pointer.dtype))


def _is_plain_and_narrow(moves: Moves, views: Sequence[View], epilogue: Epilogue | None) -> bool:
    """Whether contiguous elements below 32 bits are just moved or rounded, so that they can fill whole registers."""
    target, source = (view.pointer.dtype for view in views[:2])
    only_rounds = bool(epilogue and epilogue.flushes and not epilogue.chain.steps)
    is_plain = (only_rounds or (not epilogue and target == source)) and all(each.step == 1 for each in moves.accesses)
    return is_plain and moves.row is None and target.itemsize < 4


def _bundle(
    k: Kernel, moves: Moves, views: Sequence[View], epilogue: Epilogue | None, lanes: int
) -> tuple[int, int] | None:
    """The rows and columns to move together, if one vector at a time would leave the processor idle."""
    if any(view.pointer.dtype in BYTES for view in views[:2]) and all(each.step in (0, 1) for each in moves.accesses):
        return k.target.vector_bytes // _QUAD_BYTES, _QUAD_BYTES
    return (k.target.registers // 8, lanes) if epilogue and chain_cost(epilogue.chain) >= _LONG_CHAIN else None


def _finished(blocks: Sequence[list[Value]], epilogue: Epilogue | None, dtype: DType) -> list[Value]:
    if epilogue and (dtype in BYTES or chain_cost(epilogue.chain) >= _LONG_CHAIN):
        return finish_together(blocks, epilogue, dtype)
    return [finish(x, epilogue, dtype, rest) for x, *rest in zip(*blocks, strict=True)]


def _block_shapes(moves: Moves, lanes: int, quad: int) -> list[tuple[int, int]]:
    """List the shapes of the blocks to move at a time, from the usual one down to a single element."""
    rows, widths = moves.weave or (1 if moves.row is None else quad), {min(lanes, width) for width in moves.widths}
    return [*((rows, width) for width in sorted(widths, reverse=True)), (1, 1)]


def _blocks(
    k: Kernel, moves: Moves, counts: Sequence[Index], views: Sequence[View], rows: int, columns: int, loop: int = 0
) -> Iterator[Sequence[View]]:
    """Emit the loop nest, and yield the views at the corner of each block."""
    if loop == len(counts):
        yield views
        return
    width = columns if loop == moves.column else rows if loop == moves.row else 1
    for index in [0] if moves.weave == width and loop == moves.row else k.cover(counts[loop], width):
        moved = []
        for view, access in zip(views, moves.accesses, strict=False):
            known = access.step if loop == moves.column else 1 if loop == moves.row and access.across else None
            moved.append(View(view.pointer + index * (view.strides[loop] if known is None else known), view.strides))
        yield from _blocks(k, moves, counts, moved, rows, columns, loop + 1)


def _rows(view: View, moves: Moves, rows: int) -> list[Pointer]:
    return [view.pointer] if moves.row is None else strided(view.pointer, view.strides[moves.row], rows)


def strided(pointer: Pointer, stride: Index, count: int) -> list[Pointer]:
    """Return `count` pointers. Each is stepped from the last, which takes one register where multiples take many."""
    pointers = [pointer]
    while len(pointers) < count:
        pointers.append(pointers[-1] + stride)
    return pointers


def _load_block(view: View, moves: Moves, access: Access, rows: int, columns: int) -> list[Value]:
    stride = view.strides[moves.column]
    if access.across and rows > 1:
        quads = [pointer.vector(0, rows) for pointer in strided(view.pointer, stride, columns)]
        return _transpose_quads([join(quads[row::rows]) for row in range(rows)])
    return [
        load_strided(row, stride if access.step is None else access.step, columns) for row in _rows(view, moves, rows)
    ]


def load_strided(pointer: Pointer, step: Index, lanes: int) -> Value:
    """Load every `step`-th element. Nothing before the first or after the last of them is read."""
    if not isinstance(step, int) or lanes <= step or lanes == 1:
        return join([element[0] for element in strided(pointer, step, lanes)])
    if step == 0:
        return pointer[0].broadcast(lanes)
    if step == -1:
        return pointer.vector(1 - lanes, lanes).shuffle(range(lanes)[::-1])
    if step == 1:
        return pointer.vector(0, lanes)
    last = (lanes - 1) * step + 1 - lanes
    loaded = join([pointer.vector(min(part * lanes, last), lanes) for part in range(step)])
    whole = (step - 1) * lanes
    return loaded.shuffle([at if at < whole else at - last + whole for at in range(0, lanes * step, step)])


def _transpose_quads(vectors: list[Value]) -> list[Value]:
    """Transpose each square of `len(vectors)` lanes that lies across these vectors."""
    size, lanes = len(vectors), vectors[0].lanes
    half = size // 2
    picks = [
        [lane - lane % size + part * half + lane % size // 2 + lane % 2 * lanes for lane in range(lanes)]
        for part in (0, 1)
    ]
    for _ in range(size.bit_length() - 1):
        vectors = [vectors[i].shuffle(pick, vectors[i + half]) for i in range(half) for pick in picks]
    return vectors


def _store_block(view: View, moves: Moves, block: list[Value]) -> None:
    if moves.weave and block[0].lanes > 1:
        store_interleaved(view.pointer, block)
        return
    for pointer, value in zip(_rows(view, moves, len(block)), block, strict=True):
        store_strided(pointer, 1 if moves.accesses[0].step == 1 else view.strides[moves.column], value)


def store_interleaved(target: Pointer, vectors: Sequence[Value]) -> None:
    """Store the first lane of each vector, then the second lane of each, and so on."""
    count, lanes, joined = len(vectors), vectors[0].lanes, join(vectors)
    for start in range(0, count * lanes, lanes):
        target[start] = joined.shuffle([at % count * lanes + at // count for at in range(start, start + lanes)])


def store_strided(pointer: Pointer, step: Index, value: Value) -> None:
    if isinstance(step, int) and step == 1:
        pointer[0] = value
        return
    for lane, element in enumerate(strided(pointer, step, value.lanes)):
        element[0] = value[lane]


@routine
def fill(k: Kernel, target: Pointer, count: Index, value: Value) -> None:
    """Set `count` elements, rounded up to whole vectors."""
    lanes = k.lanes(target.dtype)
    vector = value.broadcast(lanes)
    for at in k.range(0, count, lanes):
        target[at] = vector


def padded_pitch(count: Index, dtype: DType) -> Index:
    """A stride of at least `count` in whole cache lines, but no multiple of four: rows spread over the cache's sets."""
    line = 64 // dtype.itemsize
    lines = (count + line - 1) // line
    return (lines + (lines % 4 == 0)) * line
