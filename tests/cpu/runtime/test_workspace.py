"""Memory stays bounded, whatever the sizes."""

import threading
from dataclasses import replace

import numpy as np
import pytest

import faltung
from faltung.core.settings import state
from support import processes
from support.layers import ONE_PER_PASS, TAKEN, case_of, problem_of, registered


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


def test_a_threads_workspace_goes_with_it():
    faltung.release_workspace()
    thread = threading.Thread(target=call, args=(5000,))
    thread.start()
    thread.join()
    assert faltung.cache_info().workspace_bytes == 0


@pytest.mark.parametrize(("algorithm", "layer", "suffix"), TAKEN)
def test_scratch_stays_below_16_mib_however_large_the_input(algorithm, layer, suffix):
    faltung.set_num_threads(1)
    case = case_of(layer, suffix)
    for x in ((10**5, *case.x[1:]), (*case.x[:-1], 10**8), (*case.x[:2], *(300 * size for size in case.x[2:]))):
        problem = problem_of(replace(case, x=x))
        for candidate in registered(algorithm, problem):
            plan = candidate.plan(problem)
            assert plan.workspace_bytes - (plan.packing.size if plan.packing else 0) <= 16 << 20, x


@pytest.mark.parametrize(
    ("algorithm", "layer", "suffix"), [row for row in ONE_PER_PASS if row[0] != "generic" and row[2] != "_grad_weight"]
)
def test_a_new_length_of_a_known_size_class_compiles_nothing(algorithm, layer, suffix):
    case = case_of(layer, suffix)

    def kernels_after(lengths):
        for length in lengths:
            replace(case, x=(*case.x[:-1], length)).run(algorithm)
        return state.compiled + state.loaded_from_disk

    assert kernels_after([520, 600, 700, 800]) == kernels_after([521, 555, 641, 777])


def test_plans_and_code_are_bounded():
    script = """
        import gc
        from faltung.cpu.jit import compiler
        from faltung.ops import dispatch
        import faltung
        dispatch._calls.capacity = compiler._recent.capacity = 2
        for slope in range(1, 15):
            result = faltung.conv([[-1.0]], [[[1.0]]], activation=("leaky_relu", slope), algorithm="generic")
            assert result.item() == -slope
        gc.collect()
        assert len(dispatch._calls) <= 2 and len(compiler._loaded) <= 8 and len(compiler._unused) <= 8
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
