"""The multiply-add at the heart of a tile: which types go in, which comes out, and how many terms a lane takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from faltung.core.dtypes import BYTES, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT16, UINT32, DType
from faltung.core.problem import ConvProblem
from faltung.cpu.jit import Value, convert, current_target, working_type
from faltung.cpu.jit.narrow import add_quads, multiply_pairs, quad_samples


@dataclass(frozen=True)
class DotProduct:
    operands: DType
    """The type of patches."""
    total: DType
    k_pack: int = 1
    """The neighbouring channels that lie in one lane, and whose products one instruction adds to it."""
    longest: int | None = None
    """The most terms that it sums within the promised accuracy, if there is a limit."""
    by_halves: bool = False
    """Whether it multiplies 16-bit halves of lanes, and so takes a register for the product on its way to the sum."""

    @property
    def takes_bytes(self) -> bool:
        """A byte has no room for a sample less its zero point, so that is made up for in the bias."""
        return self.operands in BYTES

    @property
    def weights(self) -> DType:
        """The type of packed weights."""
        return INT8 if self.takes_bytes else self.operands

    def add(self, total: Value, left: Value, right: Value) -> Value:
        """Both factors have the total's type. Of bytes, the samples are on the left."""
        if self.takes_bytes:
            return add_quads(total, left, right).pinned()
        if self.by_halves:
            return (total + multiply_pairs(left if self.k_pack > 1 else left & 0xFFFF, right)).pinned()
        if self.operands == UINT16:
            return (total + convert((convert(left, UINT32) * convert(right, UINT32)) >> 16, UINT16)).pinned()
        return (total + left * right).pinned()

    def add_each(self, terms: Sequence[tuple[Value, Value, Value]]) -> list[Value]:
        """`add` for a row of a tile. Zen 3 keeps a tenth more of its pipes busy if the products all come first."""
        if self.k_pack != 2 or terms[0][0].k.target.has("avx512vnni") or terms[0][0].k.target.has("avxvnni"):
            return [self.add(*each) for each in terms]
        products = [multiply_pairs(left, right).pinned() for _, left, right in terms]
        return [(each[0] + product).pinned() for each, product in zip(terms, products, strict=True)]


PLAIN = {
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
SHORT = DotProduct(INT32, INT32, by_halves=True)
"""Of numbers that fit 16 bits. Intel's processors take twice as long over whole lanes."""
PAIRS = DotProduct(INT16, INT32, 2, by_halves=True)
"""It never saturates, unlike the instruction for pairs of bytes, and takes no longer."""


def dot_products(problem: ConvProblem, terms: int) -> list[DotProduct]:
    """All that suit sums of this many terms. The first has one term in a lane, which every tile can take."""
    plain, target = PLAIN[working_type(problem.precision.accumulator)], current_target()
    if plain.longest and terms > plain.longest:
        return [PLAIN[FLOAT64]]
    types = {problem.first.dtype, problem.second.dtype}
    if plain.total != INT32 or problem.fill or not types <= {*BYTES, INT16}:
        return [plain]
    found = [SHORT, PAIRS] if target.is_x86 else [plain]
    if (samples := quad_samples(target)) is not None and problem.first.dtype in BYTES and problem.second.dtype == INT8:
        found.append(DotProduct(samples, INT32, 4))
    return found
