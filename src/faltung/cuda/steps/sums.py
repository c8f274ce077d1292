"""Long sums that stay accurate, in an order that depends on the shapes alone."""

from typing import NamedTuple

import triton.language as tl

from faltung.core.dtypes import INT32, INT64, DType, is_float
from faltung.cuda.language import Fixed, jit

# So many roundings in a row stay within the accuracy promised for a result, by its size in bytes, on any data.
_SAFE_TERMS = {2: 1 << 13, 4: 1 << 8, 8: 1 << 12}


class Summation(NamedTuple):
    dtype: Fixed[DType]
    """The type of the registers. Integers wrap, so signed ones serve for all."""
    period: Fixed[int]
    """The steps between two carries from the subtotal into the total, or 0 if there is no need for any."""

    @staticmethod
    def of(accumulator: DType, result: DType, steps: int, roundings_per_step: int = 1) -> "Summation":
        if not is_float(accumulator):
            return Summation(INT64 if accumulator.itemsize == 8 else INT32, 0)
        period = _SAFE_TERMS[result.itemsize] // roundings_per_step
        return Summation(accumulator, period if steps > period else 0)


@jit
def carry(total: tl.tensor, subtotal: tl.tensor, step: tl.tensor, summation: Summation) -> tl.tuple:
    """Now and then move the subtotal into the total. What rounding drops stays behind, as in Kahan's sum."""
    if summation.period > 0:  # noqa: SIM102 (decided while compiling, unlike the next)
        if step % summation.period == summation.period - 1:
            grown = total + subtotal
            subtotal = tl.where(grown - grown == 0, subtotal - (grown - total), 0)
            total = grown
    return total, subtotal


@jit
def settle(total: tl.tensor, subtotal: tl.tensor, summation: Summation) -> tl.tensor:
    if summation.period > 0:
        subtotal += total
    return subtotal


@jit
def sum_rows(values: tl.tensor, along_channels: tl.constexpr) -> tl.tensor:
    """Sum a tile's rows, pair by pair.

    The order of one `tl.sum` follows the layout of the registers, and so the alignment of the caller's arrays.
    """
    if along_channels:
        values = tl.trans(values)
    for _ in tl.static_range(16):
        if values.shape[1] > 1:
            values = tl.sum(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), 1)
    if along_channels:
        values = tl.trans(values)
    return values
