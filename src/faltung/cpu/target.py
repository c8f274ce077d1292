"""The processor that kernels are emitted for."""

import os
import platform
import zlib
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from faltung.core.cache import cached_property
from faltung.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType, is_float
from faltung.core.errors import UnsupportedError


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
    triple = llvm.get_process_triple()
    x86 = triple if triple.startswith("x86_64") else "x86_64-unknown-linux-gnu"
    arm = triple if triple.startswith(("aarch64", "arm64")) else "aarch64-unknown-linux-gnu"
    avx2 = "+ssse3,+avx,+avx2,+fma,+f16c"
    avx512 = avx2 + ",+avx512f,+avx512bw,+avx512vl"
    host = _host()
    targets = {
        "sse2": _x86(x86, "x86-64", "+sse2"),
        "avx2": _x86(x86, "x86-64-v3", avx2),
        "avxvnni": _x86(x86, "x86-64-v3", avx2 + ",+avxvnni"),
        "avx512": _x86(x86, "x86-64-v4", avx512),
        "avx512vnni": _x86(x86, "x86-64-v4", avx512 + ",+avx512vnni"),
        "amx": _x86(x86, "x86-64-v4", avx512 + ",+avx512vnni,+avx512vbmi,+amx-tile,+amx-int8"),
        "neon": Target(arm, "generic", "+neon", 16, 32, True),
        "dotprod": Target(arm, "generic", "+neon,+dotprod", 16, 32, True),
        "host16": Target(host.triple, host.cpu, host.features, 64, 32, host.converts_half),
    }
    if name not in targets:
        raise UnsupportedError(f"FALTUNG_TARGET is {name!r} but must be one of {', '.join(targets)}")
    return targets[name]


def _host() -> Target:
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    if triple.startswith("x86_64"):
        return _x86(triple, cpu, features)
    arm = platform.machine().lower() in ("aarch64", "arm64")
    # LLVM does not ask the system for this extension, but NumPy does.
    if arm and "ASIMDDP" in str(np.show_config("dicts").get("SIMD Extensions")):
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
    if target.triple != host.triple or not wanted <= {*host.features.split(","), *["+neon"] * host.is_arm}:
        raise UnsupportedError(f"FALTUNG_TARGET is {name!r}, which this processor ({host.cpu}) cannot execute")
    return target
