"""What surrounds the kernels: operands on the device, packed weights, wide offsets. Run with the plug-in `relay`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from relay import DEVICE

import faltung
from faltung.cuda import language, program, streams
from support.cases import Case
from support.windows import WindowCase

each = pytest.mark.parametrize


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def assert_convolves(result, x, w, bias=0.0):
    torch.testing.assert_close(result.double(), F.conv1d(x.double(), w.double()) + bias, rtol=1e-5, atol=1e-5)


@pytest.fixture
def kernels(monkeypatch):
    """The names of the kernels that are launched."""
    names, original = [], program.Launch.__call__

    def launch(self, arrays):
        names.append(self.kernel.__name__)
        original(self, arrays)

    monkeypatch.setattr(program.Launch, "__call__", launch)
    return names


@each("where", ["host", "device"])
def test_a_scalar_bias_is_read_anew_in_each_call(where):
    x, w = normal(1, 2, 9), normal(3, 2, 2)
    for bias in (0.5, -2.0):
        assert_convolves(faltung.conv(x, w, bias if where == "host" else torch.tensor(bias, device=DEVICE)), x, w, bias)


def test_a_layer_packs_its_weights_once_for_each_stream_and_always_in_a_graph(kernels, monkeypatch):
    x, w = normal(1, 9, 8).transpose(1, 2), normal(3, 8, 2)
    layer, copies = faltung.Conv(w, algorithm="direct"), []
    for stream in (1, 1, 2, 1, None, None, 2):
        monkeypatch.setattr(streams, "current_stream", lambda device, stream=stream: stream)
        kernels.clear()
        assert_convolves(layer(x), x, w)
        copies.append(kernels.count("copy_tiles"))
    assert copies == [1, 0, 1, 0, 1, 1, 0]


def test_channels_last_operands_are_not_copied(kernels):
    x, w = normal(1, 9, 8).transpose(1, 2), normal(4, 2, 8).transpose(1, 2)
    x, w = x.half(), w.half()
    assert_convolves(faltung.conv(x, w, algorithm="direct", dtype="float32"), x, w)
    assert kernels == ["multiply_windows"]
    assert faltung.explain(x, w, algorithm="direct").workspace_bytes == 0


@each("algorithm", ["direct", "depthwise"])
def test_bits_do_not_depend_on_alignment(algorithm):
    values, results = normal(2, 40, 8), []
    for shift in (0, 1, 0):
        x = torch.empty(values.numel() + 1, device=DEVICE)[shift:][: values.numel()].view_as(values).copy_(values).mT
        results.append(faltung.conv_grad_weight(x, x, (8, 1, 3), padding=1, groups=8, algorithm=algorithm))
    assert all(torch.equal(result, results[0]) for result in results)


@each("algorithm", ["generic", "direct"])
def test_offsets_beyond_32_bits(algorithm):
    """On the host, the pages between the rows are never touched and take no memory."""
    x = torch.empty_strided((3, 1, 4), (2**30 + 16, 1, 1), dtype=torch.uint8, device=DEVICE)
    x.copy_(torch.arange(12).view(3, 1, 4))
    result = faltung.conv(x, torch.ones(1, 1, 2, dtype=torch.uint8, device=DEVICE), algorithm=algorithm)
    assert torch.equal(result, x[..., 1:] + x[..., :-1])


@each(
    "case,options",
    [
        *(
            (
                Case(
                    function, (2, 2, 9), (2, 1, 3), {"stride": 2, "padding": 1, "groups": 2, "padding_mode": "reflect"}
                ),
                [algorithm],
            )
            for function in ("conv", "conv_grad_input", "conv_grad_weight")
            for algorithm in ("direct", "depthwise")
        ),
        (WindowCase("max_pool_grad", (1, 2, 9), {"kernel": 3, "stride": 2}), []),
        (WindowCase("avg_pool_grad", (1, 2, 9), {"kernel": 3, "stride": 2}), []),
        (WindowCase("upsample_nearest_grad", (1, 2, 9), {"size": 20}), []),
    ],
)
def test_kernels_with_64_bit_indices(case, options, monkeypatch, replanned):
    monkeypatch.setattr(language, "NARROW_LIMIT", 0)
    assert case.check(*options) is not False


def test_too_many_tiles_are_refused(monkeypatch, replanned):
    monkeypatch.setattr(program, "MAX_PROGRAMS", 1)
    with pytest.raises(faltung.UnsupportedError, match="split the batch"):
        faltung.max_pool(normal(1, 2, 9), 2)


def test_a_layer_serves_another_thread():
    x, w = normal(1, 2, 9), normal(3, 2, 2)
    layer = faltung.Conv(w)
    with ThreadPoolExecutor(1) as pool:
        assert_convolves(pool.submit(layer, x).result(), x, w)
    assert_convolves(layer(x), x, w)


def test_half_precision_gradients_keep_their_type_under_an_activation(monkeypatch):
    factors, original = [], program.Launch.__call__
    monkeypatch.setattr(
        program.Launch,
        "__call__",
        lambda self, arrays: (factors.append(getattr(self.job, "dtype", None)), original(self, arrays)),
    )
    x, w = (normal(*shape).half().requires_grad_() for shape in ((1, 8, 9), (8, 8, 2)))
    torch.autograd.grad(faltung.conv(x, w, activation="silu", algorithm="direct").sum(), (x, w))
    assert {str(dtype) for dtype in factors} == {"None", "float16"}
