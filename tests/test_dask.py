import pickle

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import faltung
from faltung import ndimage, signal
from support import definition
from support.accuracy import assert_close

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


@pytest.fixture(autouse=True)
def _two_threads():
    with dask.config.set(scheduler="threads", num_workers=2):
        yield


def unevenly_chunked(x, rng):
    edges = (np.sort([0, *rng.integers(0, size + 1, rng.integers(0, 7)), size]) for size in x.shape)
    return da.from_array(x, tuple(tuple(np.diff(axis).tolist()) for axis in edges))


def assert_chunks_are_as_declared(lazy):
    blocks = dask.compute(*lazy.to_delayed().ravel())
    for index, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
        assert block.shape == tuple(chunks[number] for chunks, number in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype


@pytest.mark.parametrize("seed", range(60))
def test_any_geometry_on_uneven_chunks_matches_the_defining_sum(seed):
    rng, name = np.random.default_rng(seed), ("conv", "conv", "conv_transpose")[seed % 3]
    rank = rng.integers(1, 3)
    taps, stride, dilation = rng.integers(1, 5, (3, rank)).tolist()
    x, w = rng.standard_normal((2, 2, *rng.integers(20, 70, rank))), rng.standard_normal((2, 2, *taps))
    options = {"stride": stride, "dilation": dilation, "padding": rng.integers(0, 10, (rank, 2)).tolist()}
    if seed % 4 == 0:
        options["padding"] = str(rng.choice(["same", "same_lower", "causal", "valid"]))
    elif name == "conv_transpose":
        options["output_padding"] = rng.integers(np.maximum(stride, dilation)).tolist()
    if name == "conv":
        options["padding_mode"] = ("zeros", "reflect", "replicate", "circular", "symmetric")[seed % 5]
    bias, oracle = rng.standard_normal(2), getattr(definition, name)
    residual = rng.standard_normal(oracle(x, w, **options).shape)
    options["activation"] = "relu"
    # The chunks' geometry is under test, and `generic` takes all of it with one kernel.
    lazy = getattr(faltung, name)(unevenly_chunked(x, rng), w, bias, residual=residual, algorithm="generic", **options)
    assert_chunks_are_as_declared(lazy)
    assert_close(lazy.compute(), oracle(x, w, bias, residual=residual, **options))


@pytest.mark.parametrize("mode", ["reflect", "mirror", "nearest", "wrap", "constant"])
@pytest.mark.parametrize(("chunks", "taps"), [((7, 9), (4, 3)), ((2, 1), (4, 3)), ((5, 9), (45, 1))])
def test_filters_match_scipy_whatever_the_chunks(mode, chunks, taps):
    rng = np.random.default_rng(0)
    x, w, options = (
        rng.standard_normal((20, 31)),
        rng.standard_normal(taps),
        {"mode": mode, "cval": 2, "origin": (1, 0)},
    )
    lazy = ndimage.convolve(da.from_array(x, chunks), w, **options)
    assert_close(lazy.compute(), scipy.ndimage.convolve(x, w, **options))


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_a_filter_keeps_chunks_that_hold_its_kernel(mode):
    x = da.from_array(np.arange(600, dtype=">u2").reshape(20, 30), (8, 10))
    lazy = ndimage.correlate1d(x, [1, 2, 1], 0, mode=mode)
    assert (lazy.chunks, lazy.dtype) == (x.chunks, np.uint16)
    np.testing.assert_array_equal(lazy, scipy.ndimage.correlate1d(x.compute(), [1, 2, 1], 0, mode=mode))


def test_nothing_is_computed_until_asked_and_weights_may_be_lazy():
    def fail(block):
        raise ZeroDivisionError

    x, w = (da.ones(shape, chunks=2).map_blocks(fail, meta=np.empty(0)) for shape in [(1, 1, 9), (1, 1, 3)])
    lazy = faltung.conv(x, w)
    assert lazy.shape == (1, 1, 7)
    with pytest.raises(ZeroDivisionError):
        lazy.compute()
    assert faltung.conv(da.ones((1, 9), chunks=4), da.ones((1, 1, 3), chunks=1)).compute().tolist() == [[3] * 7]


def test_different_filters_of_one_array_stay_apart_in_a_graph():
    x, weights = da.arange(12, chunks=4), np.array([1, 1])
    lazies = [ndimage.correlate(x, weights, mode="constant", cval=cval) for cval in (0, 5)]
    weights[0] = 2
    lazies.append(ndimage.correlate(x, weights, mode="constant", cval=5))
    assert [result[0] for result in dask.compute(*lazies)] == [0, 5, 10]


def test_tasks_start_no_threads_of_their_own(monkeypatch):
    faltung.set_num_threads(4)
    monkeypatch.setattr("faltung.cpu.runtime.threads.workers", lambda: pytest.fail("a task asked for helpers"))
    assert ndimage.correlate(da.ones((1000, 1000), chunks=500), np.ones((3, 3))).mean().compute() == 9


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: faltung.conv(x, np.ones((1, 1, 3)), out=np.empty((1, 7))), faltung.DTypeError, "store"),
        (lambda x: ndimage.convolve1d(x, [1], output=np.empty((1, 9))), faltung.DTypeError, "store"),
        (lambda x: faltung.conv(x, np.ones((1, 2, 3))), faltung.ShapeError, "channels"),
        (lambda x: ndimage.convolve(x[x > 0], [1]), faltung.ShapeError, "compute_chunk_sizes"),
        (lambda x: faltung.conv_grad_input(x, np.ones((1, 1, 1)), (1, 9)), faltung.UnsupportedError, "compute"),
    ],
)
def test_errors_come_before_any_computation(call, error, words):
    with pytest.raises(error, match=words):
        call(da.ones((1, 9), chunks=3))


def test_two_worker_processes_filter_and_run_a_pickled_layer():
    distributed = pytest.importorskip("distributed")
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((40, 50, 2), np.float32), rng.standard_normal((3, 2, 3, 3), np.float32)
    layer = pickle.loads(pickle.dumps(faltung.Conv(w, padding="same", layout="HWC")))
    lazy = da.from_array(x, (13, 20, 2))
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        chunked, filtered = dask.compute(layer(lazy), ndimage.correlate(lazy, w[0, 0], axes=(0, 1)), scheduler=client)
        shipped = client.submit(layer, x).result()
    exact = definition.conv(x.transpose(2, 0, 1)[None], w, padding="same")[0].transpose(1, 2, 0)
    assert_close(chunked, exact)
    assert_close(shipped, exact)
    assert_close(filtered, scipy.ndimage.correlate(x, w[0, 0], float, axes=(0, 1)))


def test_a_residual_may_be_a_tensor():
    torch = pytest.importorskip("torch")
    x = np.arange(8.0).reshape(1, 1, 8)
    lazy = faltung.conv(da.from_array(x, 3), [[[2.0]]], residual=torch.from_numpy(x))
    np.testing.assert_array_equal(lazy.compute(), 3 * x)


@pytest.mark.parametrize("seed", range(12))
def test_a_result_of_the_inputs_shape_has_the_inputs_chunks(seed):
    rng = np.random.default_rng(seed)
    x, w = rng.standard_normal((2, 3, 30)), rng.standard_normal((3, 3, 7))
    lazy, options = unevenly_chunked(x, rng), {"padding": ("same", "causal")[seed % 2], "algorithm": "generic"}
    mode = ("wrap", "reflect", "constant")[seed % 3]
    for result, exact in (
        (faltung.conv(lazy, w, **options), faltung.conv(x, w, **options)),
        (faltung.conv_transpose(lazy, w, **options), faltung.conv_transpose(x, w, **options)),
        (ndimage.convolve(lazy, w[:1, :1], mode=mode), scipy.ndimage.convolve(x, w[:1, :1], mode=mode)),
        (signal.convolve(lazy, w[:1, :1], "same"), scipy.signal.convolve(x, w[:1, :1], "same")),
    ):
        assert result.chunks == lazy.chunks
        assert_chunks_are_as_declared(result)
        assert_close(result.compute(), exact)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("lazy", [(True, False), (False, True), (True, True)], ids=["first", "second", "both"])
@pytest.mark.parametrize("shapes", [((90,), (8,)), ((8,), (90,)), ((17, 20), (3, 4))], ids=str)
@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_signal_is_lazy_in_either_array(name, shapes, lazy, mode):
    rng, started = np.random.default_rng(0), []
    values = [rng.standard_normal(shape) for shape in shapes]
    given = [unevenly_chunked(each, rng) if wanted else each for each, wanted in zip(values, lazy, strict=True)]
    with dask.callbacks.Callback(start=started.append):
        result = getattr(signal, name)(*given, mode)
    assert not started
    assert_chunks_are_as_declared(result)
    assert_close(result.compute(), getattr(scipy.signal, name)(*values, mode))
    if lazy[0] and mode == "same":
        assert result.chunks == given[0].chunks


@pytest.mark.parametrize(
    ("a", "b"), [([1, 2, 3, 4], [1, 10]), ([True, False, False, True], [True, True]), ([1j, 2, 3], [1, 2j]), (3, 4)]
)
def test_lazy_signals_have_the_types_of_eager_ones(a, b):
    for function in (signal.convolve, signal.correlate):
        result, expected = function(da.from_array(np.array(a), 2), da.from_array(np.array(b), 1)), function(a, b)
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result.compute(), expected, atol=1e-12)


def test_signal_refuses_an_unknown_shape_and_keeps_an_empty_one():
    x = da.arange(9, chunks=3)
    with pytest.raises(faltung.ShapeError, match="compute_chunk_sizes"):
        signal.convolve(x[x > 2], [1, 1])
    assert signal.convolve(x[:0], [1, 1], "same").compute().shape == (0,)
