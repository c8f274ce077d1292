"""Every way in which the gather's vectors run, on guarded arrays, against the definitions."""

import numpy as np
import pytest

import faltung
from faltung.core import disk_cache
from faltung.core.dtypes import FLOAT16
from faltung.core.geometry import Axis
from faltung.core.tensor import TensorDesc
from faltung.core.windows import WindowPass, WindowProblem
from faltung.cpu import windows
from faltung.cpu.jit.routine import flatten
from faltung.cpu.runtime.builder import Builder
from faltung.cpu.runtime.memory import array_buffer
from faltung.cpu.target import named_target
from support.windows import FUNCTIONS, TYPES, WindowCase, random_window_case

RESNET = {"kernel": 3, "stride": 2, "padding": 1}


def options_for(function, sizes, scale=2):
    return {"size": tuple(scale * size for size in sizes)} if "upsample" in function else RESNET


def kernels_built():
    return sum(faltung.cache_info()[:2])


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("seed", range(20))
def test_random_calls_match_the_definition(function, seed):
    random_window_case(function, seed).check()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_rows_below_at_and_above_each_vector_edge(function):
    for width in (*range(1, 37), *range(92, 104), 127, 128, 129, 130):
        options = options_for(function, (3, width))
        WindowCase(function, (1, 2, 3, width), options, ties="max" in function, seed=width).check()


@pytest.mark.parametrize("function", FUNCTIONS)
def test_channels_below_at_and_above_each_vector_edge(function):
    for channels in (3, 4, 7, 8, 9, 63, 64, 65):
        options = options_for(function, (5, 6))
        WindowCase(function, (2, channels, 5, 6), options, view="channels_last", seed=channels).check()


@pytest.mark.parametrize("function", FUNCTIONS[:4])
def test_global_windows_of_every_length(function):
    for width in (*range(1, 20), 63, 64, 65, 130, 700):
        options = {"kernel": (2, width)} | ({"return_indices": True} if function == "max_pool" else {})
        WindowCase(function, (2, 3, 2, width), options, ties="max" in function, seed=width).check()


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("view", ["contiguous", "scattered"])
def test_large_blocks_that_do_not_overlap(function, view):
    options = {"size": (6, 63 * 21)} if "upsample" in function else {"kernel": (2, 21), "stride": (1, 21)}
    WindowCase(function, (2, 2, 3, 63), options, view=view, out=view, ties="max" in function).check()


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("function", ["max_pool", "avg_pool"])
def test_every_type_over_its_whole_range(function, dtype):
    WindowCase(function, (1, 2, 5, 40), RESNET, dtype).check()


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize(("shape", "view"), [((1, 1, 150_000), "contiguous"), ((2, 72, 30, 31), "channels_last")])
def test_threads_share_the_work_and_do_not_change_the_bits(function, shape, view):
    case = WindowCase(function, shape, options_for(function, shape[2:]), view=view)
    inputs, _ = case.inputs_and_results()
    faltung.set_num_threads(3)
    case.check()
    (shared,) = case.call(inputs)
    faltung.set_num_threads(1)
    np.testing.assert_array_equal(case.call(inputs)[0], shared)


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("view", ["contiguous", "channels_last"])
def test_a_new_size_compiles_nothing(function, view):
    def run(batch, *sizes):
        WindowCase(function, (batch, 8, *sizes), options_for(function, sizes), view=view).check()

    run(1, 20, 224)
    built = kernels_built()
    run(3, 15, 235)
    run(2, 25, 460)
    assert kernels_built() == built


def test_a_global_window_of_a_new_length_compiles_nothing():
    faltung.avg_pool(np.ones((1, 4, 1000), np.float32), 1000)
    built = kernels_built()
    assert (faltung.avg_pool(np.ones((2, 4, 1777), np.float32), 1777) == 1).all()
    assert kernels_built() == built


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_million_equal_terms_do_not_drift(dtype, order):
    x = np.full((1, 4, 1_000_000), 0.1, dtype, order)
    np.testing.assert_allclose(faltung.avg_pool(x, x.shape[2]), x[..., :1], rtol=1e-14)


def test_a_compensated_sum_keeps_infinity():
    x = np.ones((1, 1, 5000))
    x[..., 7] = np.inf
    assert faltung.avg_pool(x, 5000).item() == np.inf


@pytest.mark.parametrize("dtype", [name for name in TYPES if "int" in name])
def test_the_mean_of_extreme_integers_is_exact(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.min, limits.max], dtype).repeat(70_000).reshape(1, 2, -1)
    x[:, :, 0] = limits.min + 1, limits.max - 1
    assert faltung.avg_pool(x, 70_000).ravel().tolist() == [limits.min + (limits.min < 0), limits.max - 1]


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if "upsample" not in name])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel": 3, "stride": 2**48},
        {"kernel": 2, "stride": 1, "dilation": 2**47, "padding": ((2**47, 0),)},
        {"kernel": 2, "stride": 2**30, "dilation": 2**30 + 1, "padding": ((2**30, 2**30),)},
    ],
)
def test_enormous_steps_neither_overflow_nor_leave_the_array(function, options):
    WindowCase(function, (2, 5, 40), options).check()


def test_indices_beyond_32_bits():
    x = np.broadcast_to(np.float32(1), (1, 1, 2**33))
    indices = faltung.max_pool(x, 2, stride=2**30, return_indices=True)[1]
    assert indices.ravel().tolist() == list(range(0, 2**33, 2**30))


@pytest.mark.parametrize("target", ["avx512", "neon"])
@pytest.mark.parametrize("kind", [WindowPass.MAX_POOL_GRAD, WindowPass.AVG_POOL, WindowPass.COL2IM])
def test_other_processors_can_compile_it(kind, target, monkeypatch):
    """The code is emitted and never run."""
    monkeypatch.setattr(disk_cache, "read", lambda *_: None)
    x, y = (TensorDesc.dense((1, 2, size), FLOAT16) for size in (71, 36))
    columns = TensorDesc.dense((1, 2, 3, 36), FLOAT16)
    grad_x = x if kind is WindowPass.MAX_POOL_GRAD else None
    problem = WindowProblem(
        kind, x, columns if kind is WindowPass.COL2IM else y, (Axis(71, 36, 3, 2, 1, 1, 1),), grad_x=grad_x
    )
    monkeypatch.setattr(windows, "current_target", lambda: named_target(target))
    windows.WindowGather().lower(problem, [array_buffer(0, FLOAT16)] * len(problem.arrays), builder := Builder())
    for stage in builder.stages:
        assert stage.task.code(flatten(((0, stage.job), ()), []), named_target(target)).elf
