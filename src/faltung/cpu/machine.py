"""All that planning knows of the processor. A plan may depend on any of it but the number of cores."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from faltung.core.cores import read_text, usable_cores
from faltung.cpu.core_kinds import core_of
from faltung.cpu.target import Target, code_fingerprint, current_target, has_matrices


@dataclass(frozen=True)
class Costs:
    """The overheads that planning counts, in a core's cycles, measured on Zen 3."""

    task: int = 600
    share: int = 20_000
    """The least work that is worth a thread. Handing it over costs about 2 µs, or 20 if the thread sleeps."""
    bytes_per_cycle: int = 14
    """The bandwidth between a core and a caller's array."""
    run: int = 14
    """The cold start of a run of bytes that is read."""
    written_run: int = 50
    """The lines at the ends of a written run also belong to other blocks, perhaps on another core."""
    run_from_memory: int = 500
    packed_weight: float = 0.9


@dataclass(frozen=True)
class Machine:
    target: Target
    cores: int
    multiplies: int
    loads: int
    way_bytes: int
    second_level_bytes: int
    last_level_bytes: int
    gains_by_pairs: bool
    winograd_premium: float
    """The fields from `multiplies` to here are those of a `Core`."""
    costs: Costs = Costs()

    @property
    def vector_cycles(self) -> float:
        """Estimates count two vector operations in a cycle. This many cycles of the core pass for each of theirs."""
        return 2 / self.multiplies

    @property
    def has_bfloat16_vectors(self) -> bool:
        """Whether its vectors multiply bfloat16 faster than float32."""
        return self.gains_by_pairs and self.target.has("avx512bf16")

    @property
    def has_bfloat16_matrices(self) -> bool:
        return self.target.has("amx-bf16") and has_matrices(self.target)

    @property
    def block_bytes(self) -> int:
        """A third of the second-level cache, which leaves room for the weights and results that stream through."""
        return self.second_level_bytes * 11 // 32

    @property
    def linear_block_bytes(self) -> int:
        """A block that is read from end to end may fill that cache and lose nothing."""
        return self.second_level_bytes * 7 // 8

    @property
    def shared_bytes(self) -> int:
        """What of the last-level cache one can count on. A virtual machine is told of all that its host has."""
        return min(self.last_level_bytes, 32 << 20) * 5 // 8


def read_caches(folder: str = "/sys/devices/system/cpu/cpu0/cache") -> dict[str, int]:
    """Return the first core's cache sizes as Linux tells them, under the names of a `Machine`'s fields."""
    sizes = {}
    for index in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        with suppress(OSError, ValueError):
            level, size = (
                int(read_text(os.path.join(folder, index, name)).rstrip("K\n")) for name in ("level", "size")
            )
            sizes[level] = size << 10
    if 2 not in sizes:
        return {}
    # A second level that is larger than this is shared by a cluster of cores.
    second = min(max(sizes[2], 256 << 10), 2 << 20)
    return {"second_level_bytes": second, "last_level_bytes": max(*sizes.values(), 4 << 20)}


@cache
def _host() -> Machine:
    """A named target plans alike on every host, so that they can share its kernels."""
    caches = {} if os.environ.get("FALTUNG_TARGET") else read_caches()
    figures: dict[str, Any] = core_of(current_target())._asdict() | caches
    return Machine(current_target(), len(usable_cores()), **figures)


def current_machine() -> Machine:
    return _host()


def gains_by_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 faster than float32."""
    return current_machine().has_bfloat16_vectors or current_machine().has_bfloat16_matrices


def plan_fingerprint() -> bytes:
    """Return a digest of all that a plan depends on here. Asking for AMX also lets a saved plan use it."""
    machine = replace(current_machine(), cores=0)
    return hashlib.sha256(
        repr((code_fingerprint(machine.target), machine, has_matrices(machine.target))).encode()
    ).digest()
