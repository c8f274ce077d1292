"""Compiles a launch for a GPU that is not there, exactly as a real launch would, and reads the result."""

import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from faltung.cuda.device import Gpu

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
    spilled_bytes: int
    shared_bytes: int
    ptx: str


def compile_launch(launch, gpu):
    triton.runtime.driver.set_active(AbsentDriver(gpu.capability))
    pointers = [buffer and torch.empty(16, dtype=getattr(torch, buffer.dtype.name)) for buffer in launch.buffers]
    return launch.kernel.run(*pointers, launch.lowered, grid=(launch.programs,), warmup=True, **launch.options)


def machine_code(launch, gpu):
    compiled = compile_launch(launch, gpu)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.search(name + r":(\d+)", dump)[1]) for name in ("REG", "STACK"))
    return MachineCode(registers, stack, compiled.metadata.shared, compiled.asm["ptx"])
