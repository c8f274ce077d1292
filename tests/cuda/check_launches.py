"""What surrounds the kernels: operands on the device, packed weights, wide offsets. Run with the plug-in `relay`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from stand_ins import stream_log  # noqa: F401

import faltung
import faltung.torch
from faltung.core.arrays import describe
from faltung.core.chain import Chain, Fused, Ref, Step
from faltung.core.dtypes import FLOAT16
from faltung.core.problem import Pass
from faltung.core.reference import evaluate_chain
from faltung.core.spec import ConvSpec
from faltung.cuda import language, program, streams
from faltung.ops.conv import CONV
from support.cases import Case
from support.windows import WindowCase

each = pytest.mark.parametrize


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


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
        assert_convolves(faltung.conv(x, w, bias if where == "host" else torch.tensor(bias)), x, w, bias)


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


@each("same", [True, False])
def test_overlapped_gradients_copy_the_same_operand_once(same, kernels, stream_log):  # noqa: F811
    x, w, y = normal(1, 9, 8).mT, normal(8, 2, 8).mT, normal(1, 8, 8)
    other = y if same else y + 1
    gradients = (
        lambda: faltung.conv_grad_input(other, w, x.shape, algorithm="direct"),
        lambda: faltung.conv_grad_weight(y, x, w.shape, algorithm="direct"),
    )
    alone, copies = [gradient() for gradient in gradients], kernels.count("copy_tiles")
    kernels.clear()
    assert all(map(torch.equal, streams.overlap(*gradients, x.device), alone))
    assert (copies, kernels.count("copy_tiles")) == (2, 1 if same else 2)
    taken = ["main waits for the event on side", "kept for main"] * same
    assert stream_log == ["side waits for main", "event on side", "kept for main", *taken, "main waits for side"]


@each("taps,channels_last", [(1, False), (3, True)])
def test_tf32_has_no_bias_over_50_layers(taps, channels_last):
    """Truncated factors would shrink each layer's result by 7e-4, and leave an error of 3e-2."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(1, 16, 32, generator=generator)
    x = x.mT.contiguous().mT if channels_last else x
    exact = x.double()
    for _ in range(50):
        w = torch.linalg.qr(torch.randn(16 * taps, 16, generator=generator)).Q.T.reshape(16, 16, taps).contiguous()
        x = faltung.conv(x, w, padding=taps // 2, algorithm="direct", tf32=True)
        exact = F.conv1d(exact, w.double(), padding=taps // 2)
    assert 1e-4 < (x - exact).norm() / exact.norm() < 4e-3


def test_a_frozen_model_on_a_gpu_sees_changed_weights(kernels, monkeypatch):
    """Even through memory that PyTorch does not watch, as a replayed graph or another library writes to it."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    model, x = torch.nn.Conv1d(32, 32, 2, bias=False).eval(), normal(1, 32, 4)
    memory = model.weight.detach().numpy()
    faltung.torch.accelerate(model, freeze=True, cuda=True)
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        for edit in (lambda: None, lambda: model.weight.data[-1].add_(1), lambda: memory[-2].fill(3)):
            edit()
            kernels.clear()
            assert_convolves(model(x), x, model.weight)
            assert kernels


def fused(chain, operands=1, **fields):
    """A convolution with this epilogue, its arrays, and its sums."""
    x, w, operand = normal(1, 4, 9), normal(4, 4, 2), normal(1, 4, 8)
    descriptors = [describe(array, "array") for array in (x, w, operand)]
    problem = CONV.describe(ConvSpec(), None, *descriptors[:2], None, None, None).problem
    problem = replace(problem, epilogue=Fused(chain, (descriptors[2],) * operands), **fields)
    return problem, (x, w, None, operand, torch.empty(1, 4, 8)), F.conv1d(x, w)


@each("algorithm", ["generic", "direct", "im2col"])
def test_every_step_of_an_epilogue_is_applied(algorithm):
    chain = Chain(2).then("elu", 0.5).then("add", Ref(1)).then("leaky_relu", 0.2).then("multiply", 3.0)
    chain = chain.then("tanh").then("subtract", Ref(1))
    problem, arrays, sums = fused(chain)
    faltung.cuda.plan(problem, algorithm, "cuda", None, ())[0].run(arrays, None)
    exact = evaluate_chain(chain, [sums.numpy(), arrays[3].numpy()])
    torch.testing.assert_close(arrays[-1], torch.from_numpy(exact))


@each(
    "chain,fields,reason",
    [
        (Chain(2).then("relu").then("mish"), {}, "has no mish"),
        (Chain(2).then("relu").then("multiply", Ref(0)), {}, "an earlier value"),
        (Chain(2, (Step("relu", (Ref(1),)),)), {}, "an earlier value"),
        (Chain(2, (Step("identity", (Ref(0),), FLOAT16),)), {}, "computes in float16"),
        (Chain(3).then("add", Ref(2)), {"operands": 2}, "has 2 operands"),
        (Chain(2), {"prologue": Fused(Chain().then("relu"))}, "only prologue"),
        (Chain(2).then("relu"), {"kind": Pass.GRAD_WEIGHT}, "fuses no bias or epilogue"),
        (Chain(2).then("relu"), {"kind": Pass.GRAD_INPUT, "padding_mode": "reflect"}, "fuses no bias or epilogue"),
    ],
)
def test_fused_work_that_no_kernel_does_is_refused_by_every_algorithm(chain, fields, reason):
    problem = fused(chain, **fields)[0]
    problem = replace(problem, groups=4, w=problem.w._replace(shape=(4, 1, 2)))
    reasons = {each.name: each.why_unsupported(problem) for each in faltung.cuda.algorithms_for(problem, "cuda")}
    assert all(reasons.values())
    assert all(reason in reasons[name] for name in ("generic", "direct", "depthwise"))


@each("algorithm", ["direct", "depthwise"])
def test_bits_do_not_depend_on_alignment(algorithm):
    values, results = normal(2, 40, 8), []
    for shift in (0, 1, 0):
        x = torch.empty(values.numel() + 1)[shift:][: values.numel()].view_as(values).copy_(values).mT
        results.append(faltung.conv_grad_weight(x, x, (8, 1, 3), padding=1, groups=8, algorithm=algorithm))
    assert all(torch.equal(result, results[0]) for result in results)


@each("algorithm", ["generic", "direct"])
def test_offsets_beyond_32_bits(algorithm):
    """On the host, the pages between the rows are never touched and take no memory."""
    x = torch.empty_strided((3, 1, 4), (2**30 + 16, 1, 1), dtype=torch.uint8)
    x.copy_(torch.arange(12).view(3, 1, 4))
    result = faltung.conv(x, torch.ones(1, 1, 2, dtype=torch.uint8), algorithm=algorithm)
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
        lambda self, arrays: (
            factors.append(getattr(getattr(self.job, "source", None), "dtype", None)),
            original(self, arrays),
        ),
    )
    x, w = (normal(*shape).half().requires_grad_() for shape in ((1, 8, 9), (8, 8, 2)))
    torch.autograd.grad(faltung.conv(x, w, activation="silu", algorithm="direct").sum(), (x, w))
    assert {str(dtype) for dtype in factors} == {"None", "float16"}
