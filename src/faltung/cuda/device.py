"""The limits of a GPU, and a rough model of its speed."""

from functools import cache
from typing import Any, NamedTuple

import torch

from faltung.core.errors import UnsupportedError

MAX_PROGRAMS = 2**30
"""The most programs of one launch. A `Radix` divides their numbers exactly up to here."""

# Costs count clock cycles. These figures follow the A100's data sheet and have not been fitted to measurements.
LAUNCH_CYCLES = 4000
LANES = 64
_BYTES_PER_CYCLE = 12


class Gpu(NamedTuple):
    capability: int
    """80 for sm_80."""
    processors: int
    shared_bytes: int
    """The most shared memory that one program may ask for."""

    def memory_cycles(self, count: float) -> float:
        return count / (_BYTES_PER_CYCLE * self.processors)

    def compute_cycles(self, programs: int, cycles_each: float) -> float:
        """The time of a grid whose programs each keep one processor busy for `cycles_each`."""
        return -(-programs // self.processors) * cycles_each


@cache
def gpu_named(device: str) -> Gpu:
    properties: Any = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    if capability < 80 or torch.version.hip:
        raise UnsupportedError(
            f"{device} is a {properties.name}, but the kernels need an NVIDIA GPU of compute capability 8.0 or more; "
            "move the arrays to the CPU"
        )
    return Gpu(capability, properties.multi_processor_count, properties.shared_memory_per_block_optin)
