"""Compiles a launch for a GPU that is not there, exactly as a real launch would, and reads the result."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from faltung.cuda.device import Gpu

_INSTRUCTION_BYTES = 16
GPUS = {
    "sm_80": Gpu(capability=80, processors=108, shared_bytes=163 * 1024),
    "sm_86": Gpu(capability=86, processors=84, shared_bytes=99 * 1024),
    "sm_90": Gpu(capability=90, processors=132, shared_bytes=227 * 1024),
}


class AbsentDriver(NamedTuple):
    capability: int

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class MachineCode(NamedTuple):
    registers: int
    spills: int
    """The loads and stores of local memory. The stack's size would not do: LLVM can leave a slot that nothing uses."""
    shared_bytes: int
    ptx: str
    sass: list
    """The instructions up to the last exit, without their predicates."""
    loops: list
    """The instructions of each."""

    @property
    def main_loop(self):
        return max(self.loops, key=len, default=[])


def count(instructions, pattern):
    return sum(bool(re.match(pattern, instruction)) for instruction in instructions)


def compile_launch(launch, gpu):
    triton.runtime.driver.set_active(AbsentDriver(gpu.capability))
    pointers = [buffer and torch.empty(16, dtype=getattr(torch, buffer.dtype.name)) for buffer in launch.buffers]
    return launch.compile(pointers)


def machine_code(launch, gpu):
    compiled = compile_launch(launch, gpu)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spills = int(re.search(r"REG:(\d+)", dump)[1]), len(re.findall(r"\b(?:STL|LDL)\b", dump))
    sass = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(.*?) ?;", dump.rpartition("EXIT")[0])
    targets = (re.match(r"BRA\S* (?:\S+, )?0x([0-9a-f]+)", instruction) for instruction in sass)
    jumps = [(int(target[1], 16) // _INSTRUCTION_BYTES, at) for at, target in enumerate(targets) if target]
    loops = [sass[start : end + 1] for start, end in jumps if start < end]
    return MachineCode(registers, spills, compiled.metadata.shared, compiled.asm["ptx"], sass, loops)
