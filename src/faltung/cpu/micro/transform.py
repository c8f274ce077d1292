"""Winograd's transforms: small constant matrices applied along each axis of a block in turn, on whole vectors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from faltung.cpu.jit import Index, Kernel, Known, Pointer, Value, routine
from faltung.cpu.micro.cook_toom import CookToom, Matrix
from faltung.cpu.micro.copy import strided


class Repeat(NamedTuple):
    times: Index
    source_step: Index
    target_step: Index

    @staticmethod
    def of(times: int, source_step: Index, target_step: Index) -> "Repeat":
        return Repeat(Known(1), Known(0), Known(0)) if times == 1 else Repeat(times, source_step, target_step)


class AxisTransform(NamedTuple):
    """The matrix `kind` of `cook_toom` along one axis, for each tile and each phase of it."""

    cook_toom: CookToom
    kind: str
    tiles: Repeat
    phases: Repeat
    source_stride: Index
    target_stride: Index
    """The strides between the matrix's columns in the source, and between its rows in the final target."""
    length: Index
    """The elements that lie inside this axis, which are taken in whole vectors."""
    between: Pointer | None
    """Scratch for the rows on their way to the next axis, `pitch` apart."""
    pitch: Index


def over(passes: Sequence[AxisTransform], tiles: Sequence[Index]) -> tuple[AxisTransform, ...]:
    return tuple(axis._replace(tiles=axis.tiles._replace(times=n)) for axis, n in zip(passes, tiles, strict=True))


@routine
def transform(
    k: Kernel, passes: tuple[AxisTransform, ...], source: Pointer, target: Pointer, bias: Pointer | None = None
) -> None:
    divisor = math.prod(axis.cook_toom.matrices().divisor for axis in passes if axis.kind == "collect")
    _transform(k, passes, source, target, _Ending(divisor, bias))


class _Ending(NamedTuple):
    divisor: int = 1
    bias: Pointer | None = None


def _divided(multiple: Value, divisor: int) -> Value:
    """Divide exactly. Integers wrap, but an odd factor has an inverse, so only the divisor's twos cost any bits."""
    twos = divisor & -divisor
    return (multiple * pow(divisor // twos, -1, 1 << 32)) >> (twos.bit_length() - 1) if divisor > 1 else multiple


def _transform(k: Kernel, passes: Sequence[AxisTransform], source: Pointer, target: Pointer, ending: _Ending) -> None:
    axis, *inner = passes
    matrix = getattr(axis.cook_toom.matrices(), axis.kind)
    for tile in k.times(axis.tiles.times):
        for phase in k.times(axis.phases.times):
            start = source + (tile * axis.tiles.source_step + phase * axis.phases.source_step)
            end = target + (tile * axis.tiles.target_step + phase * axis.phases.target_step)
            if not inner:
                _apply(k, matrix, start, axis.source_stride, end, axis.target_stride, axis.length, ending)
            elif axis.between is None:
                _transform(k, inner, start, end, ending)
            else:
                _apply(k, matrix, start, axis.source_stride, axis.between, axis.pitch, axis.length, _Ending())
                for row in k.range(len(matrix), nonempty=True):
                    _transform(k, inner, axis.between + row * axis.pitch, end + row * axis.target_stride, ending)


def _apply(
    k: Kernel,
    matrix: Matrix,
    source: Pointer,
    source_stride: Index,
    target: Pointer,
    target_stride: Index,
    length: Index,
    ending: _Ending,
) -> None:
    for at in k.range(0, length, k.lanes(source.dtype), nonempty=True):
        columns = [pointer.vector() for pointer in strided(source + at, source_stride, len(matrix[0]))]
        addend = ending.bias.vector(at) if ending.bias else None
        for pointer, row in zip(strided(target + at, target_stride, len(matrix)), times(matrix, columns), strict=True):
            row = _divided(row, ending.divisor)
            pointer[0] = row if addend is None else row + addend


def times(matrix: Matrix, columns: list[Value]) -> list[Value]:
    """Multiply `matrix` by a column of vectors.

    A point and its negative give rows, or columns, that differ only in the signs of the odd places, and so share sums.
    """
    if len(matrix) < len(columns):
        return _with_paired_columns(matrix, columns)
    rows: list[Value] = []
    while len(rows) < len(matrix):
        row, *rest = matrix[len(rows) :]
        if rest and _mirrors(row, rest[0]):
            even, odd = _weighted(row[::2], columns[::2]), _weighted(row[1::2], columns[1::2])
            rows += [even + odd, even - odd] if rest[0] == _flipped(row) else [even + odd, odd - even]
        else:
            rows.append(_weighted(row, columns))
    return rows


def _with_paired_columns(matrix: Matrix, columns: list[Value]) -> list[Value]:
    factors, by_parity = [], []
    transposed, number = list(zip(*matrix, strict=True)), 0
    while number < len(columns):
        paired = number + 1 < len(columns) and transposed[number + 1] == _flipped(transposed[number])
        first, second = columns[number], columns[number + paired]
        by_parity.append((first + second, first - second) if paired else (first, first))
        factors.append(transposed[number])
        number += 1 + paired
    return [
        _weighted([column[n] for column in factors], [pair[n % 2] for pair in by_parity]) for n in range(len(matrix))
    ]


def _flipped(row: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(-factor if place % 2 else factor for place, factor in enumerate(row))


def _mirrors(row: Sequence[Any], other: Sequence[Any]) -> bool:
    return any(row[::2]) and any(row[1::2]) and _flipped(row) in (other, tuple(-factor for factor in other))


def _weighted(factors: Sequence[Any], values: Sequence[Value]) -> Value:
    """Sum `values` times `factors`. Terms with the factor 1 come first, since they start the sum for nothing."""
    terms = sorted(((float(f), v) for f, v in zip(factors, values, strict=True) if f), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else total - value if factor == -1 else total + value * factor
    return total
