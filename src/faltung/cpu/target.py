"""The processor that kernels are emitted for."""

import ctypes
import hashlib
import itertools
import os
import platform
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import llvmlite
import numpy as np

from faltung.core import disk_cache
from faltung.core.cache import cached_property
from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from faltung.core.errors import UnsupportedError
from faltung.core.fingerprint import source_digest

# What the processors that stand for x86's levels have, beyond the features that the levels list.
_IMPLIED = {"x86-64-v3": {"+bmi", "+bmi2", "+lzcnt", "+movbe"}}
_IMPLIED["x86-64-v4"] = _IMPLIED["x86-64-v3"] | {"+avx512cd", "+avx512dq"}
# The lines of /proc/cpuinfo that tell one kind of processor from another, on x86 and on Arm.
_IDENTIFYING = (b"vendor_id", b"cpu family", b"model", b"stepping", b"flags", b"Features", b"CPU ")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_half: bool
    """Whether float16 converts in hardware."""

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @cached_property
    def register_bytes(self) -> int:
        """The widest vector that the instruction set is known to hold in one register."""
        if self.is_x86:
            return _x86(self.triple, self.cpu, self.features).vector_bytes
        return 16 if self.is_arm else 0

    @cached_property
    def label(self) -> str:
        """A word for a file's name. Virtual machines can give one model of processor different features."""
        return f"{self.cpu.replace('.', '-')}-{zlib.crc32(repr(self).encode()):08x}"

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


def working_type(dtype: DType) -> DType:
    """The type in which values of `dtype` are held in registers. Integers wrap, so their sign does not matter."""
    if is_float(dtype):
        return FLOAT64 if dtype.itemsize == 8 else FLOAT32
    return INT64 if dtype.itemsize == 8 else INT32


def _x86(triple: str, cpu: str, features: str) -> Target:
    has = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    vector_bytes, registers = (64, 32) if "avx512f" in has else (32, 16) if "avx" in has else (16, 16)
    # Without this LLVM splits 512-bit vectors in two on processors that it tunes for 256.
    return Target(
        triple, cpu, features + ",-prefer-256-bit" * (vector_bytes == 64), vector_bytes, registers, "f16c" in has
    )


def named_target(name: str) -> Target:
    """A level of x86 or of Arm, or "host16": this processor, with vectors of 16 floats made from narrower ones."""
    host = _host()
    triple = host.triple
    x86 = triple if triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
    arm = triple if triple.startswith(("aarch64", "arm64")) else "aarch64-unknown-linux-gnu"
    avx2 = "+ssse3,+avx,+avx2,+fma,+f16c"
    avx512 = avx2 + ",+avx512f,+avx512bw,+avx512vl"
    bfloat16 = avx512 + ",+avx512vnni,+avx512bf16"
    targets = {
        "sse2": _x86(x86, "x86-64", "+sse2"),
        "avx2": _x86(x86, "x86-64-v3", avx2),
        "avxvnni": _x86(x86, "x86-64-v3", avx2 + ",+avxvnni"),
        "avx512": _x86(x86, "x86-64-v4", avx512),
        "avx512vnni": _x86(x86, "x86-64-v4", avx512 + ",+avx512vnni"),
        "avx512bf16": _x86(x86, "x86-64-v4", bfloat16),
        "amx": _x86(x86, "x86-64-v4", bfloat16 + ",+avx512vbmi,+amx-tile,+amx-int8,+amx-bf16"),
        "neon": Target(arm, "generic", "+neon", 16, 32, True),
        "dotprod": Target(arm, "generic", "+neon,+dotprod", 16, 32, True),
        "host16": Target(host.triple, host.cpu, host.features, 64, 32, host.converts_half),
    }
    if name not in targets:
        raise UnsupportedError(f"FALTUNG_TARGET is {name!r} but must be one of {', '.join(targets)}")
    return targets[name]


def _ask_llvm() -> tuple[str, str, str]:
    """Return this processor's triple, name and features."""
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _simd_extensions() -> list[str]:
    """The extensions that NumPy has found in this processor."""
    listed = np.show_config("dicts").get("SIMD Extensions", {})
    return [*listed.get("baseline", ()), *listed.get("found", ())]


def _host_identity() -> str | None:
    """A digest of all that Linux and NumPy say of the kind of processor, or None on another system."""
    try:
        with open("/proc/cpuinfo", "rb") as file:
            lines = [line for line in itertools.takewhile(bytes.strip, file) if line.startswith(_IDENTIFYING)]
    except OSError:
        return None
    facts = lines, _simd_extensions(), platform.machine(), llvmlite.__version__
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32] if lines else None


def _described_host() -> Sequence[str]:
    """Loading LLVM takes longer than all else in a warm start, so its description of a processor is cached."""
    if "llvmlite.binding" in sys.modules or (identity := _host_identity()) is None:
        return _ask_llvm()
    name = identity + disk_cache.HOST_SUFFIX
    with suppress(disk_cache.CacheError):
        if stored := disk_cache.read_file(name):
            return stored.decode().split("\n")
    description = _ask_llvm()
    with suppress(disk_cache.CacheError):
        disk_cache.write_file(name, "\n".join(description).encode())
    return description


@cache
def _host() -> Target:
    triple, cpu, features = _described_host()
    if triple.startswith("x86_64"):
        return _x86(triple, cpu, features)
    arm = platform.machine().lower() in ("aarch64", "arm64")
    # LLVM does not ask the system for this extension, but NumPy does.
    if arm and "ASIMDDP" in _simd_extensions():
        features = f"{features},+dotprod".lstrip(",")
    return Target(triple, cpu, features, 16, 32 if arm else 16, arm)


@cache
def current_target() -> Target:
    """The host, or the lesser level of it that FALTUNG_TARGET names."""
    host, name = _host(), os.environ.get("FALTUNG_TARGET")
    if not name:
        return host
    target = named_target(name)
    wanted = {feature for feature in target.features.split(",") if feature.startswith("+")}
    wanted |= _IMPLIED.get(target.cpu, set())
    if target.triple != host.triple or not wanted <= {*host.features.split(","), *["+neon"] * host.is_arm}:
        raise UnsupportedError(f"FALTUNG_TARGET is {name!r}, which this processor ({host.cpu}) cannot execute")
    return target


@cache
def code_fingerprint(target: Target) -> bytes:
    """Return a digest of all that machine code depends on: the emitting code, LLVM and the processor."""
    emitters = source_digest("core"), source_digest("cpu")
    return hashlib.sha256(repr((emitters, llvmlite.__version__, target)).encode()).digest()


@cache
def has_matrices(target: Target) -> bool:
    """Whether AMX may be used. Linux wants to be asked first, and may refuse. Other systems have not been tried."""
    if not (target.has("amx-int8") and "linux" in target.triple):
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)
