"""Compiling, linking and loading, for every system."""

import ctypes
import sys
import threading

import llvmlite.binding as llvm
import numpy as np
import pytest

from faltung.core import disk_cache
from faltung.core.cache import BoundedCache
from faltung.core.dtypes import FLOAT32
from faltung.cpu.jit import codegen, compiler, current_target, routine
from faltung.cpu.jit.assembly import POINTER, VOID, FunctionWriter, constant
from faltung.cpu.jit.kernel import Kernel
from faltung.cpu.jit.routine import Known
from faltung.cpu.jit.values import Pointer
from faltung.cpu.loader import LoadedImage
from faltung.cpu.target import Target
from support import processes

SYSTEMS = [
    *("x86_64-unknown-linux-gnu", "x86_64-apple-darwin23.0.0", "x86_64-pc-windows-msvc"),
    *("aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0", "aarch64-pc-windows-msvc"),
]


def kernel_with_every_relocation(target):
    """A vector constant, a call to another routine, and one to the C library."""
    k = Kernel(FunctionWriter("kernel", [POINTER, "i64"]), target)
    address, count = k.builder.parameters
    k.builder.call("callee", VOID, address)
    k.builder.call("llvm.memset.p0.i64", VOID, address, constant("i8", [1]), count, constant("i1", [0]))
    Pointer(k, address, FLOAT32)[0] = k.constant([1.5, 2.5, 3.5, 4.7], FLOAT32)
    return k


def compiled(k, monkeypatch):
    monkeypatch.setattr(disk_cache, "write", lambda *_: None)
    with compiler.batch() as batch:
        return batch.compile("kernel", k)


@pytest.mark.parametrize("triple", SYSTEMS)
def test_every_system_gets_objects_that_link_and_follow_its_convention(triple, monkeypatch):
    k = kernel_with_every_relocation(Target(triple, "", "", 16, 16, False))
    image = compiler.link([compiled(k, monkeypatch)])
    assert image.entries == {"kernel": 0} and image.imports.keys() == {"callee", "memset"}
    listing = codegen.target_machine(k.target).emit_assembly(
        llvm.parse_assembly(codegen.module_text(k.builder, k.target))
    )
    assert ("%rcx" in listing) == (triple == "x86_64-pc-windows-msvc"), listing


def test_an_image_finds_its_constants_its_callees_and_the_c_library(monkeypatch):
    calls, data = [], np.zeros(6, np.float32)
    callee = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
    image = compiler.link([compiled(kernel_with_every_relocation(current_target()), monkeypatch)])
    loaded = LoadedImage(image, {"callee": ctypes.cast(callee, ctypes.c_void_p).value})
    ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(loaded.addresses["kernel"])(data.ctypes.data, 20)
    assert calls == [data.ctypes.data]
    assert data.tobytes() == np.float32([1.5, 2.5, 3.5, 4.7]).tobytes() + bytes([1] * 4 + [0] * 4)


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's interfaces")
def test_kernels_run_where_writable_memory_may_not_become_executable_and_a_whole_ban_is_explained():
    script = """
        import ctypes, faltung
        set_mdwe, refuse_exec_gain = 65, 1
        is_banned = ctypes.CDLL(None).prctl(set_mdwe, refuse_exec_gain, 0, 0, 0) == 0  # From Linux 6.3 on.
        convolve()

        def refuse(name):
            raise PermissionError(13, "Permission denied")

        os.memfd_create = refuse
        try:
            faltung.max_pool(np.ones((1, 1, 4), "f4"), 2)
            assert not is_banned
        except faltung.UnsupportedError as error:
            assert "MemoryDenyWriteExecute" in str(error)
    """
    processes.run(script)


@routine
def _interrupted(k, number):
    _nothing(k, Known(-number))
    raise KeyboardInterrupt


def test_an_interruption_while_emitting_leaves_no_unfinished_code_and_no_thread():
    with pytest.raises(KeyboardInterrupt):
        _interrupted.compile(Known(1))
    assert "faltung-compiler" not in [thread.name for thread in threading.enumerate()]
    assert _nothing.compile(Known(-1)).address


@routine
def _nothing(k, number):
    pass


def test_the_code_that_no_plan_holds_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(compiler, "_recent", BoundedCache(3 * _nothing.compile(Known(0)).bytes + 100))
    for number in range(1, 9):
        latest = _nothing.compile(Known(number))
    assert len(compiler._recent) == 3
    assert latest in compiler._recent.values() and latest.address
