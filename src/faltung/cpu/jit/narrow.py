"""Instructions on 8 and 16 bits that LLVM does not find by itself. Those on integers give the same bits everywhere."""

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from faltung.core.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, INT64, UINT8, DType
from faltung.core.symbolic import clamp, round_up
from faltung.cpu.jit.assembly import vector_of
from faltung.cpu.jit.convert import convert
from faltung.cpu.jit.values import Pointer, Value, ir_type, join
from faltung.cpu.target import Target

_LEAST_BYTES = 16


def _call(name: str, dtype: DType, lanes: int, *operands: Value) -> Value:
    k = operands[0].k
    return Value(k, k.builder.call(name, ir_type(dtype, lanes), *(each.ir for each in operands)), dtype, lanes)


def _by_register(function: Callable[..., Value], *operands: Value) -> Value:
    """Apply `function` to vectors of one type, in pieces that fill a register. They may be narrower, or several."""
    lanes, itemsize, target = operands[0].lanes, operands[0].dtype.itemsize, operands[0].k.target
    widest = 64 if target.has("avx512bw") else 32 if target.has("avx2") else _LEAST_BYTES
    if lanes & (lanes - 1):
        filled = [*range(lanes), *[0] * ((1 << lanes.bit_length()) - lanes)]
        return _by_register(function, *(each.shuffle(filled) for each in operands)).shuffle(range(lanes))
    if lanes * itemsize > widest:
        return join([_by_register(function, *half) for half in zip(*(each.halves() for each in operands), strict=True)])
    if lanes * itemsize < _LEAST_BYTES:
        return _by_register(function, *(join([each, each]) for each in operands)).halves()[0]
    return function(*operands)


def multiply_pairs(left: Value, right: Value) -> Value:
    """Multiply the pairs of int16 in each lane, and add the two products. Only x86 has the instruction."""

    def pmaddwd(a: Value, b: Value) -> Value:
        name = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[a.lanes]
        return _call(f"llvm.x86.{name}", INT32, a.lanes, a.bits(INT16), b.bits(INT16))

    return _by_register(pmaddwd, left, right)


def multiply_byte_pairs(samples: Value, weights: Value) -> Value:
    """Multiply unsigned bytes by signed ones, and add neighbours in 16 bits, with saturation. Only x86 can."""

    def pmaddubsw(a: Value, b: Value) -> Value:
        name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[a.lanes]
        return _call(f"llvm.x86.{name}", INT16, 2 * a.lanes, a.bits(INT8), b.bits(INT8)).bits(INT32)

    return _by_register(pmaddubsw, samples, weights)


def add_byte_pairs(total: Value, samples: Value, weights: Value) -> Value:
    """As `add_quads`, but through `multiply_byte_pairs`."""
    ones = total.k.constant(0x00010001, INT32, total.lanes)
    return add_in_place(total, multiply_pairs(multiply_byte_pairs(samples, weights), ones))


def add_in_place(total: Value, term: Value) -> Value:
    """Add int32 lanes in the register of `total`. Left to itself, LLVM moves sums around until one of them spills."""
    k, kind = total.k, total.ir.type
    if not (k.target.has("avx2") and _LEAST_BYTES <= 4 * total.lanes <= k.target.register_bytes):
        return (total + term).pinned()
    return total.like(
        k.builder.emit(kind, f'call {kind} asm sideeffect "vpaddd $2, $0, $0", "=v,0,v"({total.ir}, {term.ir})')
    )


def quad_samples(target: Target) -> DType | None:
    """The type of the bytes that `add_quads` multiplies by signed ones, if the processor can."""
    if target.has("avx512vnni") or (target.has("avxvnni") and target.register_bytes == 32):
        return UINT8
    return INT8 if target.has("dotprod") else None


def add_quads(total: Value, samples: Value, weights: Value) -> Value:
    """Each lane holds four bytes, whose four products are added to its total."""

    def instruction(total: Value, a: Value, b: Value) -> Value:
        name = "aarch64.neon.sdot.v4i32.v16i8" if a.k.target.is_arm else f"x86.avx512.vpdpbusd.{32 * a.lanes}"
        return _call(f"llvm.{name}", INT32, a.lanes, total, a.bits(INT8), b.bits(INT8))

    return _by_register(instruction, total, samples, weights)


def add_bfloat16_pairs(total: Value, left: Value, right: Value) -> Value:
    """Each lane holds two bfloat16, whose two products are added to its float32 total. Subnormals count as zero."""

    def vdpbf16ps(total: Value, *factors: Value) -> Value:
        k, lanes = total.k, total.lanes
        pairs = (k.builder.cast("bitcast", each.ir, vector_of("bfloat", 2 * lanes)) for each in factors)
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}"
        return total.like(k.builder.call(name, ir_type(FLOAT32, lanes), total.ir, *pairs))

    return _by_register(vdpbf16ps, total, left, right)


def flushed_bfloat16(value: Value) -> Value:
    """Round float32 to bfloat16, to nearest even, in one instruction. Unlike `convert` it flushes subnormal numbers."""
    k, lanes = value.k, value.lanes
    if lanes > 32:
        return join([flushed_bfloat16(half) for half in value.halves()])
    if lanes not in (8, 16, 32):
        width = max(1 << (lanes - 1).bit_length(), 8)
        wide = value.broadcast(width) if lanes == 1 else value.shuffle([lane % lanes for lane in range(width)])
        return flushed_bfloat16(wide)[0] if lanes == 1 else flushed_bfloat16(wide).shuffle(range(lanes))
    name, parts = (
        ("cvtne2ps2bf16.512", value.halves()[::-1]) if lanes == 32 else (f"cvtneps2bf16.{32 * lanes}", [value])
    )
    rounded = k.builder.call(f"llvm.x86.avx512bf16.{name}", vector_of("bfloat", lanes), *(each.ir for each in parts))
    return Value(k, k.builder.cast("bitcast", rounded, ir_type(BFLOAT16, lanes)), BFLOAT16, lanes)


def bfloat16_pairs(first: Value, second: Value) -> Value:
    """Round two vectors of float32 into one whose lanes each hold a pair, as `add_bfloat16_pairs` takes them."""
    lanes, rounded = first.lanes, flushed_bfloat16(join([first, second]))
    return rounded.shuffle([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]).bits(FLOAT32)


def saturated(value: Value, dtype: DType) -> Value:
    """Clip int32 values to bytes. The instructions that pack also clip, so this is cheapest even where none is due."""
    if value.lanes in (16, 24, 32) and value.k.target.has("avx2") and not value.k.target.has("avx512f"):
        # Packing works within 16 bytes. LLVM would put the lanes in order after each of the three steps.
        filled = value.shuffle([lane % value.lanes for lane in range(32)])
        pairs = (_call("llvm.x86.avx2.packssdw", INT16, 16, *half.halves()) for half in filled.halves())
        packed = _call(f"llvm.x86.avx2.pack{'us' if dtype == UINT8 else 'ss'}wb", dtype, 32, *pairs)
        return packed.bits(INT32).shuffle([0, 4, 1, 5, 2, 6, 3, 7]).pinned().bits(dtype).shuffle(range(value.lanes))
    return convert(clamp(value, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), dtype)


def spread_table(entries: bytes) -> bytes:
    """Return a table as `look_up` reads it: plain, then each 16 entries XORed with those before, in either half."""
    parts = np.frombuffer(entries, np.uint8).reshape(2, 8, 16).copy()
    parts[:, 1:] ^= parts[:, :-1].copy()
    return entries + parts.tobytes()


def look_up(index: Value, table: Pointer) -> Value:
    """Return `table[index]` in each lane. Both hold unsigned bytes, and `spread_table` has laid the table out."""
    k = index.k

    def shuffles(index: Value) -> Value:
        """A shuffle gives 0 for a negative index, so the parts up to the index's own add up to its entry."""
        name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[index.lanes]
        found, sixteen = [], k.constant(16, UINT8, index.lanes)
        for start, rest in (256, index), (384, index ^ 0x80):
            for part in range(start, start + 128, 16):
                entries = table.vector(part, 16).shuffle([*range(16)] * (index.lanes // 16))
                found.append(_call(f"llvm.x86.{name}", UINT8, index.lanes, entries, rest))
                rest = _call(f"llvm.ssub.sat.v{index.lanes}i8", UINT8, index.lanes, rest, sixteen)
        return reduce(operator.xor, found)

    def halves(index: Value) -> Value:
        low, high = (
            _call(
                "llvm.x86.avx512.vpermi2var.qi.512", UINT8, 64, table.vector(at, 64), index, table.vector(at + 64, 64)
            )
            for at in (0, 128)
        )
        return (index < 128).select(low, high)

    def quarters(index: Value) -> Value:
        found = index
        for start in range(0, 256, 64):
            entries = (table.vector(part, 16) for part in range(start, start + 64, 16))
            found = _call("llvm.aarch64.neon.tbx4.v16i8", UINT8, 16, found, *entries, index ^ start)
        return found

    if index.lanes >= _LEAST_BYTES and k.target.has("avx512vbmi"):
        whole = index.shuffle([lane % index.lanes for lane in range(round_up(index.lanes, 64))])
        return _by_register(halves, whole).shuffle(range(index.lanes))
    if index.lanes >= _LEAST_BYTES // 2 and (k.target.has("ssse3") or k.target.is_arm):
        return _by_register(quarters if k.target.is_arm else shuffles, index)
    return join([table[convert(index[lane], INT64)] for lane in range(index.lanes)])
