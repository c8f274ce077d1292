"""Results are right on any machine, the same with any number of cores, and cut finely enough for all of them."""

from dataclasses import replace

import pytest

import faltung
from faltung.cpu import machine
from faltung.cpu.lowering import lower
from faltung.cpu.machine import read_caches
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import array_buffer
from faltung.ops import calls
from support import processes
from support.cases import Case
from support.layers import ONE_PER_PASS, PASSES, case_of, problem_of


@pytest.fixture
def become(monkeypatch):
    host = machine.current_machine()

    def change(**fields):
        calls.forget()
        monkeypatch.setattr(machine, "_host", lambda: replace(host, **fields))

    yield change
    calls.forget()


def larger(case, factor):
    return replace(case, x=(*case.x[:-1], case.x[-1] * factor))


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), ONE_PER_PASS)
def test_bits_are_the_same_on_any_number_of_cores(algorithm, layer, suffix, become):
    case, results = larger(case_of(layer, suffix), 1 if algorithm == "generic" else 12), set()
    for cores in (1, 2, 6, 128):
        become(cores=cores)
        faltung.set_num_threads(min(cores, 8))
        results.add(case.run(algorithm).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(("second", "last"), [(16 << 10, 256 << 10), (2 << 20, 256 << 20)], ids=["small", "large"])
@pytest.mark.parametrize(("algorithm", "layer", "suffix"), [row for row in ONE_PER_PASS if row[0] != "generic"])
def test_results_are_right_under_other_caches(algorithm, layer, suffix, second, last, become):
    become(second_level_bytes=second, last_level_bytes=last, way_bytes=1 << 10)
    assert larger(case_of(layer, suffix), 4).check(algorithm)


@pytest.mark.parametrize("target", ["sse2", "host16"])
def test_results_are_right_at_new_sizes_under_other_lanes(target):
    if target == "sse2" and not machine.current_machine().target.is_x86:
        pytest.skip("needs an x86 processor")
    script = """
        from dataclasses import replace
        from support.layers import case_of
        for name in ("3x3", "depthwise", "pointwise"):
            case = case_of(name)
            for more in (0, 3, 10):
                assert replace(case, x=(*case.x[:-1], case.x[-1] + more)).check("exact")
    """
    processes.run(script, FALTUNG_TARGET=target)


LARGE = {
    "dense": ("conv", (8, 128, 112, 112), (128, 128, 3, 3), {"padding": 1}),
    "pointwise": ("conv", (1, 256, 256, 256), (256, 256, 1, 1), {}),
    "depthwise": ("conv", (8, 256, 112, 112), (256, 1, 3, 3), {"padding": 1, "groups": 256}),
    "up": ("conv_transpose", (1, 256, 100_000), (256, 128, 16), {"stride": 8}),
    "filter": ("conv", (1, 1, 4000, 6000), (1, 1, 31, 31), {}),
}


@pytest.mark.parametrize(("cache", "multiplies"), [(512 << 10, 2), (1 << 20, 1), (2 << 20, 2)])
@pytest.mark.parametrize("suffix", PASSES)
@pytest.mark.parametrize("layer", LARGE)
def test_a_large_layer_has_a_task_for_each_of_128_cores(layer, suffix, cache, multiplies, become):
    become(cores=128, second_level_bytes=cache, multiplies=multiplies, loads=multiplies)
    function, *geometry = LARGE[layer]
    problem, builder = problem_of(Case(function + suffix, *geometry)), Builder()
    lower(problem, [each and array_buffer(0, each.dtype) for each in problem.arrays], builder)
    assert max(builder.stages, key=lambda stage: stage.cycles).tasks >= 128


def test_caches_are_read_where_the_system_tells_them(tmp_path):
    assert read_caches(tmp_path) == {}
    for number, (level, size) in enumerate([(1, "48K"), (1, "32K"), (2, "1280K"), (3, "unknown"), (3, "49152K")]):
        (folder := tmp_path / f"index{number}").mkdir()
        (folder / "level").write_text(f"{level}\n")
        (folder / "size").write_text(f"{size}\n")
    assert read_caches(tmp_path) == {"second_level_bytes": 1280 << 10, "last_level_bytes": 48 << 20}
