"""The GEMM microkernel on Intel's AMX tiles. A row of its tables stands for a run of up to 16 positions."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, routine
from faltung.cpu.jit.matrix_unit import ROW_BYTES, Matrix, configure, release, shapes
from faltung.cpu.micro.gemm import GemmArgs, NextPanel, Side, Tile, sides
from faltung.cpu.runtime.memory import table

SIDE = 2
"""MR and NR, counted in AMX tiles. The sums take the first four of those, the samples two, and the weights two."""


class AmxConfig(NamedTuple):
    shapes: Pointer
    """The palette for `ldtilecfg`."""
    in_samples: Index
    in_sums: Index
    """The strides between the positions of a run, in the samples and in the sums."""

    @staticmethod
    def of(positions: int, packs: int, in_samples: Index, in_sums: Index) -> "AmxConfig":
        """Configure the tiles for runs of `positions`, and for `packs` K-packs of four bytes in an instruction."""
        registers = shapes([positions] * 6 + [packs] * 2, [ROW_BYTES] * 4 + [4 * packs] * 2 + [ROW_BYTES] * 2)
        return AmxConfig(table(registers, registers.dtype), in_samples, in_sums)


@routine
def amx_microkernel(k: Kernel, tile: Tile, args: GemmArgs, amx: AmxConfig) -> None:
    """Compute what `gemm_microkernel` does with a `beta` of 0 or 1. One instruction takes `unroll.factor` steps."""
    configure(k, amx.shapes)
    for columns in sides(k, args.right, args.columns, tile.columns, 0, args.columns.length):
        ahead = NextPanel.of(k, tile, args, columns.operands[0], most=8) if tile.streams else None
        for rows in _pairs_then_one(k, args):
            cells = itertools.product(range(len(rows.places)), range(tile.columns))
            sums = {(row, column): Matrix(k, SIDE * row + column) for row, column in cells}
            places = {(row, column): args.sums + rows.places[row] + columns.places[column] for row, column in sums}
            for case in k.cases(args.beta == 0, True):
                for cell, matrix in sums.items():
                    if case:
                        matrix.load(places[cell], amx.in_sums)
                    elif args.bias:
                        matrix.load(args.bias + columns.numbers[cell[1]] * k.lanes(args.bias.dtype), 0)
                    else:
                        matrix.clear()
            for left, right in args.steps.each(k):
                for (row, column), matrix in sums.items():
                    samples, weights = Matrix(k, 4 + row), Matrix(k, 6 + column)
                    if column == 0:
                        samples.load(rows.operands[row] + left, amx.in_samples)
                    if row == 0:
                        weights.load(columns.operands[column] + right, args.unroll.right)
                    matrix.add_product(samples, weights, tile.dot.operands)
                if ahead:
                    ahead.advance(k, 0, 1)
            for cell, matrix in sums.items():
                matrix.store(places[cell], amx.in_sums)
    release(k)


def _pairs_then_one(k: Kernel, args: GemmArgs) -> Iterator[Side]:
    edge = args.rows.length // SIDE * SIDE
    yield from sides(k, args.left, args.rows, SIDE, 0, edge)
    yield from sides(k, args.left, args.rows, 1, edge, args.rows.length)
