"""Kernels for a processor other than this one: their assembly, and running those for AArch64 under QEMU.

Both change the library for the rest of the process, so they belong in one of its own.
"""

import ctypes
import re
import subprocess
import tempfile
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from faltung.cpu.jit import compiler, disk_cache, target
from faltung.cpu.jit.routine import flatten
from faltung.cpu.runtime import program, scheduler
from faltung.cpu.runtime.memory import Buffer, Region, table

TOOLS = ("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
_BASE = 0x10000000

# Runs the scheduler on a frame, and writes all memory to standard output.
_START = """
    .text
    .globl _start
_start:
    ldr x0, =frame
    bl {launch}
    mov x0, 1
    ldr x1, ={base}
    ldr x2, ={size}
    mov x8, 64
    svc 0
    mov x0, 0
    mov x8, 93
    svc 0
    .data
    .balign 8
steps:
    .quad {steps}
frame:
    .quad steps, {frame}
    .section .memory, "aw"
    .incbin "memory"
"""


def _plan_for(name):
    """Plans and kernels are made for the target, and nothing is loaded."""
    foreign = target.named_target(name)
    target._host = lambda: foreign
    target.current_target.cache_clear()
    compiler.current_target = lambda: None


def collect_assembly(name):
    """Calls compile instead of running, and add each function's assembly to the list that is returned."""
    _plan_for(name)
    listings, compile_object = [], compiler._compile

    def compile_both(symbol, k):
        code = compile_object(symbol, k)
        listings.append(compiler.machine(k.target).emit_assembly(llvm.parse_assembly(str(k.builder.module))))
        return code

    compiler._compile, disk_cache.read = compile_both, lambda symbol: None
    program.Program.run = lambda self, arrays, packed: self._whole
    return listings


def innermost_loops(listing):
    """The instructions of each block that branches to its own start."""
    blocks = re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", listing, re.S | re.M)
    return [body.partition(label + "\n")[0].splitlines() for label, body in blocks if label + "\n" in body]


class _Memory(bytearray):
    def put(self, data):
        """Append `data`, and return its address in the guest."""
        self.extend(bytes(-len(self) % 64))
        self.extend(data)
        return _BASE + len(self) - len(data)

    def mirror(self, array):
        """Copy the array's span, and return the guest's address of its element zero."""
        low, high = np.lib.array_utils.byte_bounds(array)
        return self.put(ctypes.string_at(low, high - low)) + array.ctypes.data - low

    def word(self, leaf):
        if not isinstance(leaf, Buffer):
            return leaf % 2**64
        if leaf.region == Region.ABSOLUTE and leaf.owner is not None:
            return self.mirror(leaf.owner) + leaf.offset - leaf.owner.ctypes.data
        return leaf.offset % 2**64


def _with_callees(codes):
    return {symbol: image for c in codes for symbol, image in ({c.symbol: c.image} | _with_callees(c.callees)).items()}


def _execute(start, memory, codes):
    assembler, linker, emulator = TOOLS
    objects = {f"{symbol}.o": image for symbol, image in _with_callees(codes).items()}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (objects | {"start.s": start.encode(), "memory": memory}).items():
            Path(folder, name).write_bytes(content)
        subprocess.run([assembler, "start.s", "-o", "start.o"], cwd=folder, check=True)
        link = [linker, "-z", "noexecstack", f"--section-start=.memory={_BASE:#x}", "start.o", *objects, "-o", "guest"]
        subprocess.run(link, cwd=folder, check=True)
        with open(Path(folder, "dump"), "wb") as dump:
            subprocess.run([emulator, "./guest"], cwd=folder, check=True, stdout=dump, timeout=120)
        return Path(folder, "dump").read_bytes()


def _run_emulated(self, arrays, packed):
    memory, stages, steps = _Memory(), self._whole.stages, []
    for compiled in stages:
        flatten(compiled.stage.job, leaves := [])
        words = memory.put(np.array(list(map(memory.word, leaves)), np.uint64).tobytes())
        steps += [compiled.code.symbol, words, 0, compiled.stage.tasks, 0]
    board, scratch, shared, weights = (
        memory.put(b"\xff" * size)
        for size in (2 * program._LINE_BYTES, self._scratch_bytes, self._shared_bytes, self._packed_bytes)
    )
    addresses = [0 if array is None else memory.mirror(array) for array in arrays]
    frame = [len(stages), 1, 0, 0, board, scratch, self._scratch_bytes, shared, weights, *addresses]
    launch = scheduler.launch.compile(table([]))
    listed = {name: ", ".join(map(str, words)) for name, words in (("steps", steps), ("frame", frame))}
    start = _START.format(launch=launch.symbol, base=_BASE, size=len(memory), **listed)
    after = _execute(start, memory, [launch, *(compiled.code for compiled in stages)])
    low, high = np.lib.array_utils.byte_bounds(arrays[-1])
    offset = addresses[-1] - _BASE - (arrays[-1].ctypes.data - low)
    ctypes.memmove(low, after[offset : offset + high - low], high - low)


def emulate_aarch64():
    """Calls link their kernels with a copy of their memory into a program, and take the result from its run."""
    _plan_for("neon")
    program.Program.run = _run_emulated
