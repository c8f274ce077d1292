"""Kernels for a processor other than this one: their assembly, and running those for AArch64 under QEMU.

Both change the library for the rest of the process, so they belong in one of its own.
"""

import ctypes
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from faltung.core import disk_cache
from faltung.cpu import machine, target
from faltung.cpu.jit import compiler
from faltung.cpu.runtime import program, records, scheduler, template
from faltung.cpu.runtime.memory import table

TOOLS = ("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
_BASE = 0x10000000
_FRESH_JOB_STATE = (np.eye(records.LINE_WORDS, dtype=np.int64)[records.JobState.FAILURE] * records.NO_FAILURE).tobytes()

# Runs the scheduler on a frame, and writes all memory to standard output.
_START = """
    .text
    .globl _start
_start:
    ldr x0, =frame
    bl {launch}
    ldr x0, ={number}
    ldr x0, [x0]
    cmp x0, {count}
    b.lt _start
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
    .quad {constants}
functions:
    .quad {functions}
frame:
    .quad {frame}
    .section .memory, "aw"
    .incbin "memory"
"""


def plan_for(name, **changes):
    """Plans and kernels are made for the target."""
    foreign = replace(target.named_target(name), **changes)
    template.replayer()  # Sizing stays on this processor.
    target._host = lambda: foreign
    target.current_target.cache_clear()
    machine._host.cache_clear()


def _plan_for(name, **changes):
    """Nothing is loaded either."""
    plan_for(name, **changes)
    compiler.current_target = lambda: None


def collect_assembly(name, **changes):
    """Calls compile instead of running, and add each function's assembly to the list that is returned."""
    _plan_for(name, **changes)
    listings, compile_object = [], compiler._compile

    def compile_both(symbol, k):
        code = compile_object(symbol, k)
        listings.append(compiler.machine(k.target).emit_assembly(llvm.parse_assembly(str(k.builder.module))))
        return code

    compiler._compile, disk_cache.read = compile_both, lambda symbol, processor: None
    program.SizedProgram.run = lambda self, arrays, packed: self.program.compile(range(len(self.program.functions)))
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
    memory, words, count = _Memory(), self.words.copy(), len(self.program.functions)
    assert len(self.program.packed) <= 1
    self.program.compile(range(count))
    constants = [memory.mirror(constant) for constant in reversed(self.program.constants)]
    # The steps that pack weights come last in a program, and run first here.
    steps = words[self.program.first_step :][: count * len(records.StageRecord)]
    steps[:] = np.roll(steps, -len(self.program.steps) * len(records.StageRecord))
    job_state, scratch, shared = (
        memory.put(b"\xff" * size) for size in (2 * records.LINE_BYTES, self.scratch_bytes, self.shared_bytes)
    )
    addresses = [0 if array is None else memory.mirror(array) for array in arrays]
    # The emulated clock may end a launch early, so it is resumed until the job state says that all steps are done.
    frame = [self.program.first_step, "functions", 0, count, 1, 1, 0, 0, job_state, scratch, self.scratch_bytes]
    frame += [
        job_state,
        memory.put(words.tobytes()),
        shared,
        *(memory.put(b"\xff" * each.size) for each in self.program.packed),
        *addresses,
    ]
    memory[job_state - _BASE : job_state - _BASE + records.LINE_BYTES] = _FRESH_JOB_STATE
    order = [*range(len(self.program.steps), count), *self.program.steps]
    launch, codes = scheduler.launch.compile(table([])), [self.program.codes[number] for number in order]
    listed = {"functions": ", ".join([*(code.symbol for code in codes), "0"]), "frame": ", ".join(map(str, frame))}
    listed["constants"] = ", ".join(map(str, [0, *constants]))
    number = job_state + 8 * records.JobState.STAGE
    start = _START.format(launch=launch.symbol, base=_BASE, size=len(memory), number=number, count=count, **listed)
    after = _execute(start, memory, [launch, *codes])
    low, high = np.lib.array_utils.byte_bounds(arrays[-1])
    offset = addresses[-1] - _BASE - (arrays[-1].ctypes.data - low)
    ctypes.memmove(low, after[offset : offset + high - low], high - low)


def emulate_aarch64(level="neon"):
    """Calls link their kernels with a copy of their memory into a program, and take the result from its run."""
    _plan_for(level)
    program.SizedProgram.run = _run_emulated
