"""Kernels load wherever free pages happen to lie, on every system."""

import re
import sys

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32, INT64
from faltung.cpu.jit import compiler, routine
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.jit.routine import Known
from faltung.cpu.jit.values import POINTER, Pointer, Value, ir_type
from faltung.cpu.target import Target
from support import processes

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
SYSTEMS = {
    "x86_64-unknown-linux-gnu": ELF,
    "aarch64-unknown-linux-gnu": ELF,
    "x86_64-apple-darwin23.0.0": MACH_O,
    "arm64-apple-darwin23.0.0": MACH_O,
    "x86_64-pc-windows-msvc": ELF,
    "aarch64-pc-windows-msvc": ELF,
}


def kernel_with_every_relocation(target):
    """A vector constant, a call to another routine, and one to the C library."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER, ir_type(INT64)]), "kernel")
    k = Kernel(function, target)
    data, count = Pointer(k, function.args[0], FLOAT32), Value(k, function.args[1], INT64, 1)
    k.builder.call(k.declare("callee", ir.VoidType(), [POINTER]), [data.ir])
    byte, volatile = ir.Constant(ir.IntType(8), 1), ir.Constant(ir.IntType(1), 0)
    k.call_intrinsic("llvm.memset.p0.i64", ir.VoidType(), data.ir, byte, count.ir, volatile)
    k.builder.store(k.constant([1.5, 2.5, 3.5, 4.7], FLOAT32).ir, data.ir, align=4)
    k.builder.ret_void()
    return k


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' linkers add to the names of symbols")
@pytest.mark.parametrize("triple", SYSTEMS)
def test_every_relocation_resolves_with_callees_far_away_and_constants_in_reach(triple, monkeypatch):
    monkeypatch.setattr(compiler.disk_cache, "write", lambda *_: None)
    target = Target(triple, "", "", 16, 16, False)
    k = kernel_with_every_relocation(target)
    image = compiler._compile("kernel", k).image
    assert image[:4] == SYSTEMS[triple]
    prefix = "_" * (image[:4] == MACH_O)
    with compiler.link(f"{prefix}kernel", image, {f"{prefix}callee": 0x1000, f"{prefix}memset": 0x2000}) as loaded:
        assert loaded[f"{prefix}kernel"] > 1 << 33
    listing = compiler.machine(target).emit_assembly(llvm.parse_assembly(str(k.builder.module)))
    # Only on Windows can an object's constants land far from its code.
    is_near = bool(re.search(r"CPI0_0\(%rip\)|adrp\s+x\d+, \S*CPI0_0", listing))
    assert is_near != bool(re.search(r"movabs|movk", listing)) and is_near != ("windows" in triple), listing
    if triple == "x86_64-pc-windows-msvc":
        assert "%rcx" in listing


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_kernels_load_when_one_free_page_lies_gigabytes_from_all_others():
    script = """
        import faltung, mmap
        x, w, kept = np.ones((1, 1, 4), "f"), np.full((1, 1, 3), 24, "f"), []
        faltung.conv(x, w, algorithm="generic")
        for activation in ("gelu", "silu", "elu"):
            pages = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(2000)]
            kept += [pages, mmap.mmap(-1, 3 << 30, mmap.MAP_PRIVATE, mmap.PROT_READ)]
            pages[1000].close()
            assert np.allclose(faltung.conv(x, w, activation=activation, algorithm="generic"), 72)
    """
    processes.run(script)


@routine
def _nothing(k, number):
    pass


def test_the_code_that_no_plan_holds_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(compiler, "_recent", BoundedCache(3 * _nothing.compile(Known(0)).bytes + 100))
    for number in range(1, 9):
        latest = _nothing.compile(Known(number))
    assert len(compiler._recent) == 3
    assert latest in compiler._recent.values() and latest.address
