"""The kinds of core, by the name that LLVM gives a processor.

Those of Zen 3 to Zen 5 and Emerald Rapids are measured. The others are estimates, from their makers' guides.
"""

from typing import NamedTuple

from faltung.cpu.target import Target

KIB, MIB = 1 << 10, 1 << 20


class Core(NamedTuple):
    multiplies: int = 2
    """The multiply-adds of its widest vectors that start in a cycle. Each takes four."""
    loads: int = 2
    """The loads of such vectors that start in a cycle."""
    way_bytes: int = 4 * KIB
    """Addresses this far apart share a set of the first-level cache."""
    second_level_bytes: int = 512 * KIB
    """One core's share of that cache. Both cache sizes count only where the system does not tell them."""
    last_level_bytes: int = 32 * MIB
    gains_by_pairs: bool = True
    """Whether `vdpbf16ps`, if it has that, does more products in a cycle than FMA. On Intel's cores it does not."""
    winograd_premium: float = 1.08
    """Winograd's time over its estimate, beside that of `direct`."""


def _intel_server(second_level_bytes: int) -> Core:
    return Core(second_level_bytes=second_level_bytes, gains_by_pairs=False)


_INTEL_CLIENT = Core(1, 2, second_level_bytes=512 * KIB, last_level_bytes=12 * MIB, gains_by_pairs=False)
_AVX512 = {
    "znver4": Core(1, 1, second_level_bytes=MIB),
    "znver5": Core(second_level_bytes=MIB, winograd_premium=0.93),
    **dict.fromkeys(("skylake-avx512", "cascadelake", "cooperlake"), _intel_server(MIB)),
    "icelake-server": _intel_server(1280 * KIB),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids", "graniterapids", "diamondrapids"), _intel_server(2 * MIB)),
    **dict.fromkeys(("icelake-client", "tigerlake", "rocketlake"), _INTEL_CLIENT),
}
_ARM = {
    "neoverse-n": Core(2, 2, 16 * KIB, MIB),
    "neoverse-v": Core(4, 3, 16 * KIB, MIB),
    "apple-": Core(4, 3, 16 * KIB, 2 * MIB, 12 * MIB),
}


def core_of(target: Target) -> Core:
    """Return the figures of a target's core. An unknown one counts as Zen 3."""
    known = _ARM if target.is_arm else _AVX512 if target.vector_bytes == 64 else {}
    return next((core for name, core in known.items() if target.cpu.startswith(name)), Core())
