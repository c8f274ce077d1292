"""The product of `product.py` on matrix registers. Each of its rows stands for a run of positions."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from faltung.cpu.jit import Index, Kernel, Pointer, routine
from faltung.cpu.jit.matrix_unit import ROW_BYTES, Matrix, configure, release, shapes
from faltung.cpu.micro.gemm import NextPanel, Product, Side, Tile, sides
from faltung.cpu.runtime.memory import table

SIDE = 2
"""Of the largest tile. Its sums take the first four registers, its samples two, and its weights two."""


class Matrices(NamedTuple):
    shapes: Pointer
    in_samples: Index
    in_sums: Index
    """The distances between a run's positions."""

    @staticmethod
    def of(positions: int, words: int, in_samples: Index, in_sums: Index) -> "Matrices":
        """For steps of `words` lanes of channels."""
        registers = shapes([positions] * 6 + [words] * 2, [ROW_BYTES] * 4 + [4 * words] * 2 + [ROW_BYTES] * 2)
        return Matrices(table(registers, registers.dtype), in_samples, in_sums)


@routine
def multiply_matrices(k: Kernel, tile: Tile, product: Product, matrices: Matrices) -> None:
    """A stride's steps are one instruction's. It has no epilogue, and `add` is not None."""
    configure(k, matrices.shapes)
    for columns in sides(k, product.right, product.columns, tile.columns, 0, product.columns.length):
        ahead = NextPanel.of(k, tile, product, columns.operands[0], most=8) if tile.streams else None
        for rows in _pairs_then_one(k, product):
            cells = itertools.product(range(len(rows.places)), range(tile.columns))
            sums = {(row, column): Matrix(k, SIDE * row + column) for row, column in cells}
            places = {(row, column): product.sums + rows.places[row] + columns.places[column] for row, column in sums}
            for case in k.cases(product.add == 0, True):
                for cell, matrix in sums.items():
                    if case:
                        matrix.load(places[cell], matrices.in_sums)
                    elif product.bias:
                        matrix.load(product.bias + columns.numbers[cell[1]] * k.lanes(product.bias.dtype), 0)
                    else:
                        matrix.clear()
            for left, right in product.steps.each(k):
                for (row, column), matrix in sums.items():
                    samples, weights = Matrix(k, 4 + row), Matrix(k, 6 + column)
                    if column == 0:
                        samples.load(rows.operands[row] + left, matrices.in_samples)
                    if row == 0:
                        weights.load(columns.operands[column] + right, product.stride.right)
                    matrix.add_product(samples, weights)
                if ahead:
                    ahead.advance(k, 0, 1)
            for cell, matrix in sums.items():
                matrix.store(places[cell], matrices.in_sums)
    release(k)


def _pairs_then_one(k: Kernel, product: Product) -> Iterator[Side]:
    edge = product.rows.length // SIDE * SIDE
    yield from sides(k, product.left, product.rows, SIDE, 0, edge)
    yield from sides(k, product.left, product.rows, 1, edge, product.rows.length)
