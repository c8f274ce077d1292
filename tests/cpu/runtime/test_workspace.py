"""Memory stays bounded, whatever the sizes."""

import itertools
import threading
from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung.core.dtypes import FLOAT32, FLOAT64
from faltung.core.settings import core_count, state
from faltung.core.tensor import TensorDesc
from faltung.cpu.runtime import workspace
from support import processes
from support.cases import ALGORITHMS, Case
from support.layers import ONE_PER_PASS, PASSES, TAKEN, case_of, planned, problem_of, registered


def call(length):
    faltung.conv(np.ones((1, 16, length), np.float32), np.ones((16, 16, 3), np.float32), padding=1)


def test_the_workspace_is_reused_grows_only_and_can_be_released():
    faltung.release_workspace()
    assert faltung.cache_info().workspace_bytes == 0
    call(5000)
    held = faltung.cache_info().workspace_bytes
    call(5000)
    assert faltung.cache_info().workspace_bytes == held > 0
    call(10)
    assert faltung.cache_info().workspace_bytes >= held


def test_threads_that_take_turns_share_one_workspace():
    faltung.release_workspace()
    call(5000)
    held, done, called = faltung.cache_info().workspace_bytes, threading.Event(), threading.Semaphore(0)
    for _ in range(4):
        threading.Thread(target=lambda: (call(5000), called.release(), done.wait()), daemon=True).start()
        assert called.acquire(timeout=60)
    after = faltung.cache_info().workspace_bytes
    done.set()
    assert after == held


class Borrower:
    pass


def test_a_burst_leaves_few_workspaces_and_they_go_with_the_program_that_sized_them():
    faltung.release_workspace()
    borrower = Borrower()
    blocks = [workspace.borrow(1 << 20, borrower) for _ in range(core_count() + 5)]
    assert len({block.address for block in blocks}) == len(blocks)
    for block in blocks:
        workspace.give_back(block)
    assert faltung.cache_info().workspace_bytes == core_count() << 20
    del borrower
    assert faltung.cache_info().workspace_bytes == 0


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), TAKEN)
def test_scratch_stays_below_16_mib_however_large_the_input(algorithm, layer, suffix):
    faltung.set_num_threads(1)
    case = case_of(layer, suffix)
    for x in ((10**5, *case.x[1:]), (*case.x[:-1], 10**8), (*case.x[:2], *(300 * size for size in case.x[2:]))):
        problem = problem_of(replace(case, x=x))
        if registered(algorithm, problem):
            plan = planned(problem, algorithm)
            assert plan.scratch_bytes <= 16 << 20 and plan.shared_bytes <= 16 << 20, x


HUGE_WINDOWS = {
    "long kernel": ("conv", (1, 32, 132_000), (16, 32, 131_072), {}),
    "long kernel, one output": ("conv", (1, 32, 20_000), (1, 32, 16_384), {}),
    "long dilated kernel": ("conv", (1, 32, 800_000), (1, 32, 30_000), {"dilation": 20}),
    "long kernel over padding": ("conv", (1, 32, 100), (1, 32, 30_000), {"dilation": 20, "padding": 299_990}),
    "long depthwise kernel": ("conv", (1, 16, 140_000), (16, 1, 100_000), {"groups": 16}),
    "wide kernel": ("conv", (1, 32, 400, 400), (1, 32, 200, 200), {}),
    "wide depthwise kernel": ("conv", (1, 16, 400, 400), (16, 1, 300, 300), {"groups": 16}),
    "wide dilated kernel": ("conv", (1, 1, 4000, 4000), (1, 1, 300, 300), {"dilation": (1, 10)}),
    "far taps": ("conv", (1, 16, 3 * 10**6), (16, 1, 3), {"stride": 10**5, "dilation": 10**5, "groups": 16}),
    "far taps in padding": ("conv", (1, 1, 100), (1, 1, 3), {"stride": 10**9, "dilation": 10**9, "padding": 10**10}),
    "far rows": ("conv_transpose", (1, 32, 40, 40), (32, 4, 3, 1), {"dilation": (20_001, 1), "stride": (2, 1)}),
    "far phases": ("conv_transpose", (1, 32, 40, 40), (32, 32, 3, 3), {"dilation": 301, "stride": 2}),
    "many phases": ("conv_transpose", (1, 32, 40, 40), (32, 64, 128, 128), {"stride": 64}),
    "many depthwise phases": ("conv_transpose", (1, 16, 30, 30), (16, 1, 64, 64), {"stride": 64, "groups": 16}),
    "many channels": ("conv", (1, 20_000, 8, 8), (16, 20_000, 3, 3), {}),
}


def channels_last(shape, dtype):
    return TensorDesc.dense(shape, dtype, (0, *range(2, len(shape)), 1))


@pytest.mark.parametrize("suffix", PASSES)
@pytest.mark.parametrize("layer", HUGE_WINDOWS)
def test_a_threads_scratch_stays_below_16_mib_however_large_the_window(layer, suffix):
    function, *geometry = HUGE_WINDOWS[layer]
    for dtype, layout in itertools.product((FLOAT32, FLOAT64), (TensorDesc.dense, channels_last)):
        problem = problem_of(Case(function + suffix, *geometry), dtype, layout)
        plans = {name: planned(problem, name) for name in ALGORITHMS if registered(name, problem)}
        assert plans
        for name, plan in plans.items():
            assert plan.scratch_bytes <= 16 << 20, (name, dtype, layout)


@pytest.mark.parametrize(
    ("algorithm", "layer", "suffix"), [row for row in ONE_PER_PASS if row[0] != "generic" and row[2] != "_grad_weight"]
)
def test_lengths_fall_into_a_few_size_classes_that_compile_once(algorithm, layer, suffix):
    """Where one class ends follows the cost model and the processor, so no length is named as a class's member."""
    case, totals = case_of(layer, suffix), set()
    for length in range(520, 800, 7):
        replace(case, x=(*case.x[:-1], length)).run(algorithm)
        totals.add(state.compiled + state.loaded_from_disk)
    assert len(totals) <= 4


def test_plans_and_code_are_bounded():
    script = """
        import gc
        from faltung.cpu.jit import compiler
        from faltung.ops import calls
        import faltung
        calls._cache.plans.capacity = compiler._recent.capacity = 2
        for slope in range(1, 15):
            result = faltung.conv([[-1.0]], [[[1.0]]], activation=("leaky_relu", slope), algorithm="generic")
            assert result.item() == -slope
        gc.collect()
        assert len(calls._cache) == len(calls._cache.plans) == 1 and len(compiler._known) <= 8
    """
    processes.run(script)


@pytest.mark.slow
def test_a_hundred_thousand_changing_shapes_reach_a_plateau():
    script = """
        import resource
        peaks = []
        for number in range(100_000):
            import faltung
            faltung.conv(np.ones((1 + number % 7, 4, 3 + number % 14_293), "f4"), np.ones((4, 4, 3), "f4"))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if number % 1000 == 0 else 0)
        assert max(peaks) < 1.1 * max(peaks[:30_000]), peaks[::1000]
    """
    processes.finish(processes.start(script), timeout=3000)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["conv", "conv_transpose"])
def test_an_input_and_a_result_of_more_than_two_to_the_31_elements(function):
    period = np.arange(251, dtype=np.uint8)
    x, w = np.tile(period, (1, 2, 2**30 // 251 + 1000)), np.uint8([[[1, 2, 3]], [[4, 5, 6]]])
    convolve = getattr(faltung, function)
    result, short = convolve(x, w, padding=1, groups=2), convolve(x[..., : 3 * 251], w, padding=1, groups=2)
    assert min(x.size, result.size) > 2**31
    for channel in range(2):
        rows, (first, middle, last) = result[0, channel].reshape(-1, 251), short[0, channel].reshape(3, 251)
        assert (rows[0] == first).all() and (rows[-1] == last).all()
        assert (rows[1:-1].min(0) == middle).all() and (rows[1:-1].max(0) == middle).all()


def test_huge_strides_dilations_and_paddings_are_computed_or_refused_under_a_memory_cap():
    script = """
        import resource, signal, faltung
        from support.cases import ALGORITHMS
        convolve()
        with open("/proc/self/statm") as file:
            mapped = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
        x, w, y = np.ones((1, 4, 5, 5), "f4"), np.ones((4, 1, 3, 3), "f4"), np.ones((1, 4, 1, 1), "f4")
        for huge in (2**16, 2**31, 2**40):
            apart, spread = {"stride": huge}, {"dilation": huge, "padding": huge}
            for function, arguments, options, total in (
                (faltung.conv, (x, w), apart, 36),
                (faltung.conv, (x, w), spread, 100),
                (faltung.conv, (x, w), apart | {"padding": huge}, 36),
                (faltung.conv, (x, w), spread | {"padding_mode": "replicate"}, 900),
                (faltung.conv_transpose, (y, w), apart, 36),
                (faltung.conv_grad_input, (y, w, x.shape), apart, 36),
                (faltung.conv_grad_input, (x, w, x.shape), spread, 100),
                (faltung.conv_grad_input, (x, w, x.shape), spread | {"padding_mode": "replicate"}, 900),
                (faltung.conv_grad_weight, (y, x, w.shape), apart, 36),
                (faltung.conv_grad_weight, (x, x, w.shape), spread, 100),
                (faltung.conv, (x, w), {"padding": huge}, None),
                (faltung.conv_transpose, (x, w), apart, None),
            ):
                for algorithm in ("auto", *ALGORITHMS):
                    print(function.__name__, options, algorithm, flush=True)
                    signal.alarm(30)
                    try:
                        assert abs(function(*arguments, **options, groups=4, algorithm=algorithm).sum() - total) < 0.01
                    except faltung.UnsupportedError:
                        assert algorithm != "auto"
                    except (MemoryError, faltung.ShapeError):
                        assert total is None or (function is faltung.conv_grad_input and "padding_mode" in options)
    """
    processes.run(script)
