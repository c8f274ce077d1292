"""Processors other than the host's own level."""

import json
import os
import platform
import shutil

import pytest

from faltung.cpu.jit import current_target
from support import foreign, processes

EVERY_ALGORITHM = """
    from support.layers import ONE_PER_PASS, case_of
    for algorithm, layer, suffix in ONE_PER_PASS:
        print(algorithm, layer, suffix)
        assert case_of(layer, suffix, out="contiguous").check(algorithm)
    for case in (
        case_of("3x3", views=("channels_last",) * 2, bias="vector", activation="gelu", prepared=True),
        case_of("depthwise", views=("channels_last",) * 2, types=("float16",) * 2),
        case_of("stem", types=("bfloat16",) * 2, residual="sliced"),
        case_of("dilated", types=("float64",) * 2, activation="tanh"),
        case_of("pointwise", types=("uint8", "int8"), dtype="int32"),
    ):
        print(case)
        case.check("exact")
"""
QUANTIZED = """
    from support.quantized import ONE_PER_TILE, check_a_table
    for algorithm, case in ONE_PER_TILE:
        print(case)
        case.check(algorithm)
    check_a_table()
"""


@pytest.mark.parametrize(("level", "vector_bytes"), [("sse2", 16), ("avx2", 32), ("host16", 64)])
def test_kernels_are_right_at_each_level_that_the_host_can_execute(level, vector_bytes):
    if level != "host16" and f"+{level}" not in current_target().features.split(","):
        pytest.skip(f"{platform.machine()} here has no {level}")
    script = f"""
    from faltung.cpu.jit import current_target
    assert current_target().vector_bytes == {vector_bytes}"""
    processes.run(script + EVERY_ALGORITHM + QUANTIZED, FALTUNG_TARGET=level)


def test_direct_takes_float64_depthwise_layers_where_a_vector_has_two_lanes():
    if "+sse2" not in current_target().features.split(","):
        pytest.skip(f"{platform.machine()} has no sse2")
    script = """
        from support.cases import Case
        for x, taps in (((8, 4, 9), 9), ((64, 2, 9), 9), ((64, 2, 3), 3), ((64, 2, 33), 32)):
            case = Case("conv", x, (x[1], 1, taps), {"groups": x[1]}, types=("float64",) * 2, prepared=True)
            assert case.check("direct"), case
    """
    processes.run(script, FALTUNG_TARGET="sse2")


needs_qemu = pytest.mark.skipif(
    not all(map(shutil.which, foreign.TOOLS)) and not os.environ.get("CI"),
    reason="needs Debian's qemu-user and binutils-aarch64-linux-gnu",
)


@needs_qemu
def test_bytes_are_right_on_an_arm_core_without_the_dot_product():
    script = """
        from support import foreign
        foreign.emulate_cortex_a72()
        import faltung
        x, w = np.full((1, 6, 6, 16), 200, "u1"), np.full((16, 16, 1, 1), -3, "i1")
        assert (faltung.conv(x, w, dtype="i4", layout="NHWC", algorithm="direct") == -9600).all()
    """
    processes.run(script, FALTUNG_TARGET=None)


@needs_qemu
@pytest.mark.parametrize("level,cases", [("neon", EVERY_ALGORITHM), ("dotprod", QUANTIZED)], ids=["neon", "dotprod"])
def test_aarch64_kernels_are_right_under_qemu(level, cases):
    processes.run(f"\n    from support import foreign; foreign.emulate_aarch64({level!r})" + cases, FALTUNG_TARGET=None)


@pytest.mark.parametrize(
    "level,instruction", [("avxvnni", "vpdpbusd"), ("avx512vnni", "vpdpbusd"), ("dotprod", "sdot")]
)
def test_bytes_take_one_instruction_for_four_products(level, instruction):
    script = f"""
        from support import foreign
        listings = foreign.collect_assembly({level!r})
        import faltung
        x, w = np.ones((1, 28, 28, 64), "u1"), np.ones((64, 64, 1, 1), "i1")
        faltung.conv(x, w, dtype="i4", layout="NHWC")
        loops = [loop for listing in listings for loop in foreign.innermost_loops(listing)]
        print(max(sum({instruction!r} in line for line in loop) for loop in loops))
    """
    assert int(processes.run(script, FALTUNG_TARGET=None)) >= 32


def test_large_layers_of_bytes_take_matrix_registers():
    script = """
        from support import foreign
        listings = foreign.collect_assembly("amx")
        import faltung.cpu.conv.direct
        faltung.cpu.conv.direct.has_matrices = lambda target: True
        faltung.conv(np.ones((1, 28, 28, 64), "u1"), np.ones((64, 64, 3, 3), "i1"), dtype="i4", layout="NHWC")
        loops = [loop for listing in listings for loop in foreign.innermost_loops(listing)]
        print(max((str(loop).count("tdpbusd"), str(loop).count("tileloadd")) for loop in loops))
    """
    assert processes.run(script, FALTUNG_TARGET=None).strip() == "(4, 4)"


@pytest.mark.parametrize(
    ("level", "cpu", "instructions"),
    [
        ("avx512bf16", "znver5", "vcvtne2ps2bf16 vdpbf16ps"),
        ("avx512bf16", "cooperlake", ""),
        ("amx", "sapphirerapids", "tdpbf16ps vcvtne2ps2bf16"),
    ],
)
def test_bfloat16_is_multiplied_only_by_instructions_that_are_faster(level, cpu, instructions):
    script = f"""
        from support import foreign
        listings = foreign.collect_assembly({level!r}, cpu={cpu!r})
        from faltung.core.precision import Operands
        from faltung.graph import Network
        import faltung.cpu.machine
        faltung.cpu.machine.has_matrices = lambda target: True

        def build(graph, x):
            graph.operands = Operands.BFLOAT16
            return [graph.linear(x, np.ones((128, 128), "f4"))]

        Network(build, [(1, 256, 128)]).run([np.ones((1, 256, 128), "f4")])
        print(*(name for name in ("tdpbf16ps", "vcvtne2ps2bf16", "vdpbf16ps") if name in "".join(listings)))
    """
    assert processes.run(script, FALTUNG_TARGET=None).strip() == instructions


@pytest.mark.parametrize(
    ("level", "fma", "spill"),
    [
        ("avx512", r"vfn?m(add|sub)\d+ps.*%zmm", r"\(%rsp\).*%[xyz]mm|%[xyz]mm.*\(%rsp\)"),
        ("neon", r"fml[as]\s+v\d+\.4s", r"\b[qv]\d+.*\[sp"),
    ],
    ids=["avx512", "neon"],
)
def test_tiles_use_whole_vector_fmas_and_spill_nothing(level, fma, spill):
    script = f"""
        import json, re
        from support import foreign
        listings = foreign.collect_assembly({level!r})
        from support.cases import Case
        from faltung.cpu.jit import compiler
        counts = {{}}
        for algorithm, groups in (("direct", 1), ("depthwise", 96)):
            for function in ("conv", "conv_grad_weight"):
                for view in ("contiguous", "channels_last"):
                    listings.clear(), compiler._recent.clear()
                    compiler._find = lambda *_: None
                    options, w = {{"groups": groups, "padding": 1}}, (96, 96 // groups, 3, 3)
                    Case(function, (1, 96, 56, 56), w, options, views=(view, view)).run(algorithm)
                    loops = [loop for listing in listings for loop in foreign.innermost_loops(listing)]
                    found = [[sum(bool(re.search(p, line)) for line in loop) for p in {(fma, spill)}] for loop in loops]
                    counts[f"{{algorithm}} {{function}} {{view}}"] = max(found)
        print(json.dumps(counts))
    """
    counts = json.loads(processes.run(script, FALTUNG_TARGET=None))
    assert not {name: (fmas, spills) for name, (fmas, spills) in counts.items() if fmas < 8 or spills}


@pytest.mark.parametrize("level", ["pentium", "avx512" if platform.machine() in ("aarch64", "arm64") else "neon"])
def test_a_level_that_cannot_run_here_is_refused(level):
    script = """
        import faltung
        try:
            convolve()
        except faltung.UnsupportedError as error:
            print(error)
    """
    assert f"FALTUNG_TARGET is {level!r}" in processes.run(script, FALTUNG_TARGET=level)
