"""The multiply-add of a microkernel: the types that go in and come out, and how many products a lane takes at once."""

from collections.abc import Sequence
from dataclasses import dataclass

from faltung.core.dtypes import (
    BFLOAT16,
    BYTES,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from faltung.core.problem import ConvProblem
from faltung.cpu.jit import Value, convert, current_target, working_type
from faltung.cpu.jit.narrow import (
    add_bfloat16_pairs,
    add_byte_pairs,
    add_in_place,
    add_quads,
    multiply_pairs,
    quad_samples,
)
from faltung.cpu.machine import gains_by_bfloat16


@dataclass(frozen=True)
class DotProduct:
    """One way to multiply and accumulate: an FMA, a dot of two 16-bit integers or bfloat16, or a dot of four bytes."""

    operands: DType
    """The type of packed samples."""
    total: DType
    """The type of the accumulators."""
    k_pack: int = 1
    """How many neighbouring channels lie in one lane. One instruction adds all their products to it."""
    longest: int | None = None
    """The most terms that it sums within the promised accuracy, if there is a limit."""
    by_halves: bool = False
    """Whether it multiplies 16-bit halves of lanes, and so takes a register for the product on its way to the sum."""
    latency: float = 1
    """How long a sum waits for the instruction before, in units of an FMA's latency."""
    saturates: bool = False
    """Whether it is exact only on the samples that `saturation.py` calls safe."""

    @property
    def takes_bytes(self) -> bool:
        """Whether samples stay bytes. Those cannot hold a sample less its zero point, so the bias compensates."""
        return self.operands in BYTES

    @property
    def weights(self) -> DType:
        """The type of packed weights."""
        return INT8 if self.takes_bytes else self.operands

    def add(self, total: Value, left: Value, right: Value) -> Value:
        """Return `total + left * right`. The factors are typed as the total, and of bytes the samples are `left`."""
        if self.saturates:
            return add_byte_pairs(total, left, right)
        if self == BYTE_PAIRS:
            even = left & 0x00FF00FF
            return add_byte_pairs(add_byte_pairs(total, even, right), left ^ even, right)
        if self.takes_bytes:
            return add_quads(total, left, right).pinned()
        if self.operands == BFLOAT16:
            return add_bfloat16_pairs(total, left, right).pinned()
        if self.by_halves:
            return (total + multiply_pairs(left if self.k_pack > 1 else left & 0xFFFF, right)).pinned()
        if self.operands == UINT16:
            return (total + convert((convert(left, UINT32) * convert(right, UINT32)) >> 16, UINT16)).pinned()
        return (total + left * right).pinned()

    def add_each(self, terms: Sequence[tuple[Value, Value, Value]]) -> list[Value]:
        """Apply `add` to a row of a tile. Zen 3 keeps a tenth more of its pipes busy if the products come first."""
        if self != PAIRS or terms[0][0].k.target.has("avx512vnni") or terms[0][0].k.target.has("avxvnni"):
            return [self.add(*each) for each in terms]
        products = [multiply_pairs(left, right).pinned() for _, left, right in terms]
        return [add_in_place(each[0], product) for each, product in zip(terms, products, strict=True)]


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
"""The plain multiply-add of each operand type."""
SHORT = DotProduct(INT32, INT32, by_halves=True)
"""A product of int32 lanes whose numbers fit 16 bits. Intel's processors take twice as long over whole lanes."""
PAIRS = DotProduct(INT16, INT32, 2, by_halves=True)
"""A product of 16-bit pairs."""
BYTE_PAIRS = DotProduct(UINT8, INT32, 4, by_halves=True)
"""Four bytes without VNNI. Their even and odd ones are multiplied apart, unless a kernel knows that they are safe."""
BFLOAT16_PAIRS = DotProduct(BFLOAT16, FLOAT32, 2, latency=1.5)
"""`vdpbf16ps`, and `tdpbf16ps` on AMX. Its channels must come in pairs: the odd one's neighbour could be NaN."""


def dot_products(problem: ConvProblem, terms: int) -> list[DotProduct]:
    """List the ways to sum `terms` products of a problem. The first has no K-pack, so every microkernel takes it."""
    plain, target = PLAIN[working_type(problem.precision.accumulator)], current_target()
    if plain.longest and terms > plain.longest:
        return [PLAIN[FLOAT64]]
    if problem.precision.allows_bfloat16 and plain.total == FLOAT32 and gains_by_bfloat16():
        return [plain, BFLOAT16_PAIRS]
    types = {problem.first.dtype, problem.second.dtype}
    if plain.total != INT32 or problem.fill or not types <= {*BYTES, INT16}:
        return [plain]
    found = [SHORT, PAIRS] if target.is_x86 else [plain]
    if problem.first.dtype in BYTES and problem.second.dtype == INT8:
        if (samples := quad_samples(target)) is not None:
            found.append(DotProduct(samples, INT32, 4))
        elif problem.precision.has_small_samples and target.has("avx2"):
            found.append(BYTE_PAIRS)
    return found
