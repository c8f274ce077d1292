"""Operands for `multiply_panel` in bfloat16. Two neighbours along K share a 32-bit word, and are one step."""

from faltung.core.chain import Chain
from faltung.core.dtypes import BFLOAT16, FLOAT32
from faltung.core.precision import Operands
from faltung.cpu.jit import Index, Kernel, ceil_div, minimum, routine, where
from faltung.cpu.jit.narrow import bfloat16_pairs
from faltung.cpu.machine import current_machine
from faltung.cpu.micro.copy import Route, View, copy
from faltung.cpu.micro.epilogue import Epilogue


def takes_pairs(operands: Operands) -> bool:
    return operands is Operands.BFLOAT16 and current_machine().has_bfloat16_vectors


@routine
def pair_rows(k: Kernel, target: View, source: View, rows: Index, columns: Index) -> None:
    """Round each two rows of float32 into one row of pairs. An odd last row is paired with zeros.

    Rows are contiguous and at least a vector long. If they are whole vectors, the target may be the source.
    """
    lanes = k.lanes(FLOAT32)
    for pair in k.range(ceil_div(rows, 2), nonempty=True):
        first, second = (source.at(minimum(2 * pair + n, rows - 1)).pointer for n in range(2))
        for at in k.cover(columns, lanes):
            partner = where(2 * pair + 1 < rows, second.vector(at), 0)
            target.at(pair).pointer[at] = bfloat16_pairs(first.vector(at), partner)


def pair_columns(k: Kernel, route: Route, target: View, source: View, rows: Index, columns: Index) -> None:
    """Round a matrix of any strides into rows of pairs. The `route` is planned for a target of bfloat16."""
    halves = View(target.pointer.cast(BFLOAT16), (2 * target.strides[0], 1))
    copy(k, route, (rows, columns), halves, source, epilogue=Epilogue.to_bfloat16(Chain()))
    with k.when((columns & 1) != 0):
        for row in k.range(rows, nonempty=True):
            halves.at(row).pointer[columns] = k.constant(0, BFLOAT16)
