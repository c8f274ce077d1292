"""Kernels for a processor other than this one: their assembly, and running those for AArch64 under QEMU.

Both change the library for the rest of the process, so they belong in one of its own.
"""

import ctypes
import os
import platform
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np

from faltung.core import disk_cache
from faltung.cpu import machine, target
from faltung.cpu.jit import codegen, compiler
from faltung.cpu.runtime import native, program, records, scheduler
from faltung.cpu.runtime.memory import table

TOOLS = ("aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64")
# Without the dot product, as in a Raspberry Pi 4, and with it.
_CORES = {False: "cortex-a72", True: "neoverse-n1"}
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
    .ltorg
    .balign 4096
kernels:
    .incbin "kernels"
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
    native.replayer()  # Sizing stays on this processor.
    target._host = lambda: foreign
    target.current_target.cache_clear()
    machine._host.cache_clear()


def _plan_for(name, **changes):
    """Nothing is loaded either, so no plan can be saved."""
    os.environ["FALTUNG_MODEL_CACHE_MIB"] = "0"
    plan_for(name, **changes)
    compiler.current_target = lambda: None


def collect_assembly(name, **changes):
    """Calls compile instead of running, and add each function's assembly to the list that is returned."""
    _plan_for(name, **changes)
    listings, parse = [], codegen.Compilation

    def list_and_parse(text, target, optimise):
        listings.append(codegen.target_machine(target).emit_assembly(llvm.parse_assembly(text)))
        return parse(text, target, optimise)

    codegen.Compilation, disk_cache.read = list_and_parse, lambda symbol, processor: None
    program.SizedProgram.run = lambda self, arrays, packed: self.program.compile()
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


def _execute(start, memory, image):
    """The kernels are linked by our own linker. The guest has no C library, so they may import nothing."""
    assembler, linker, emulator = TOOLS
    assert not image.imports
    start += "".join(f"    .set {name}, kernels + {offset}\n" for name, offset in image.entries.items())
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {"start.s": start.encode(), "memory": memory, "kernels": image.code}.items():
            Path(folder, name).write_bytes(content)
        subprocess.run([assembler, "start.s", "-o", "start.o"], cwd=folder, check=True)
        link = [linker, "-z", "noexecstack", f"--section-start=.memory={_BASE:#x}", "start.o", "-o", "guest"]
        subprocess.run(link, cwd=folder, check=True)
        with open(Path(folder, "dump"), "wb") as dump:
            core = _CORES[target.current_target().has("dotprod")]
            subprocess.run([emulator, "-cpu", core, "./guest"], cwd=folder, check=True, stdout=dump, timeout=120)
        return Path(folder, "dump").read_bytes()


def _run_emulated(self, arrays, packed):
    memory, words, count = _Memory(), self.words.copy(), len(self.program.functions)
    assert len(self.program.packed) <= 1
    self.program.compile()
    constants = [memory.mirror(constant) for constant in reversed(self.program.constants)]
    # The steps that pack weights come last in a program, and run first here.
    steps = words[self.program.outline.first_record :][: count * len(records.StageRecord)]
    steps[:] = np.roll(steps, -len(self.program.outline.stages) * len(records.StageRecord))
    job_state, scratch, shared = (
        memory.put(b"\xff" * size) for size in (2 * records.LINE_BYTES, self.scratch_bytes, self.shared_bytes)
    )
    addresses = [0 if array is None else memory.mirror(array) for array in arrays]
    # The emulated clock may end a launch early, so it is resumed until the job state says that all steps are done.
    frame = [
        self.program.outline.first_record,
        "functions",
        0,
        count,
        1,
        1,
        0,
        0,
        job_state,
        scratch,
        self.scratch_bytes,
    ]
    frame += [
        job_state,
        memory.put(words.tobytes()),
        shared,
        *(memory.put(b"\xff" * each.size) for each in self.program.packed),
        *addresses,
    ]
    memory[job_state - _BASE : job_state - _BASE + records.LINE_BYTES] = _FRESH_JOB_STATE
    order = [*range(len(self.program.outline.stages), count), *self.program.outline.stages]
    launch, codes = scheduler.launch.compile(table([])), [self.program.codes[number] for number in order]
    listed = {"functions": ", ".join([*(code.symbol for code in codes), "0"]), "frame": ", ".join(map(str, frame))}
    listed["constants"] = ", ".join(map(str, [0, *constants]))
    number = job_state + 8 * records.JobState.STAGE
    start = _START.format(launch=launch.symbol, base=_BASE, size=len(memory), number=number, count=count, **listed)
    after = _execute(start, memory, compiler.link([launch, *codes]))
    low, high = np.lib.array_utils.byte_bounds(arrays[-1])
    offset = addresses[-1] - _BASE - (arrays[-1].ctypes.data - low)
    ctypes.memmove(low, after[offset : offset + high - low], high - low)


def emulate_cortex_a72():
    """Like `emulate_aarch64`, but the target is detected, from what LLVM and NumPy say on that core."""
    native.replayer()
    extensions = {"baseline": ["NEON", "ASIMD"], "not found": ["ASIMDHP", "ASIMDDP", "SVE"]}
    np.show_config, platform.machine = lambda mode: {"SIMD Extensions": extensions}, lambda: "aarch64"
    target._ask_llvm = lambda: ("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,+crc,+fp-armv8")
    for cached in (target._host, target.current_target, machine._host):
        cached.cache_clear()
    compiler.current_target, program.SizedProgram.run = lambda: None, _run_emulated


def emulate_aarch64(level="neon"):
    """Calls link their kernels with a copy of their memory into a program, and take the result from its run."""
    _plan_for(level)
    program.SizedProgram.run = _run_emulated
