"""The multiply-add at the heart of a tile: which types go in, which comes out, and how many terms a lane takes."""

from dataclasses import dataclass

from faltung.core.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, UINT16, UINT32, DType
from faltung.cpu.jit import Value, convert, working_type


@dataclass(frozen=True)
class DotProduct:
    operands: DType
    """The type of patches and packed weights."""
    total: DType
    terms: int = 1
    """The neighbouring steps whose products one instruction adds to each lane."""
    longest: int | None = None
    """The most terms that it sums within the promised accuracy, if there is a limit."""

    def add(self, total: Value, left: Value, right: Value) -> Value:
        if self.operands == UINT16:
            return (total + convert((convert(left, UINT32) * convert(right, UINT32)) >> 16, UINT16)).pinned()
        return (total + left * right).pinned()


DOT_PRODUCTS = {
    dot.operands: dot
    for dot in (
        # Sums in two levels keep float32's promise up to here, even if all terms are equal.
        DotProduct(FLOAT32, FLOAT32, longest=1 << 16),
        DotProduct(FLOAT64, FLOAT64),
        DotProduct(INT32, INT32),
        DotProduct(INT64, INT64),
        # For filters of 8-bit images: whole numbers, and fractions of 65536.
        DotProduct(INT16, INT16),
        DotProduct(UINT16, UINT16),
    )
}
"""By the operands' type."""


def choose_dot_product(accumulator: DType, terms: int) -> DotProduct:
    dot = DOT_PRODUCTS[working_type(accumulator)]
    return DOT_PRODUCTS[FLOAT64] if dot.longest and terms > dot.longest else dot
