import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import faltung
import faltung.onnx
import faltung.torch as ours
from faltung.torch.custom_op import convolution

each = pytest.mark.parametrize


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def values_and_gradients(function, x, *parameters):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *parameters])


@each(
    "name, shape, options",
    [
        ("Conv1d", (2, 4, 9), {"padding": "same", "kernel_size": 4, "padding_mode": "circular"}),
        ("Conv1d", (4, 9), {"stride": 2, "groups": 2, "bias": False}),
        ("Conv2d", (2, 4, 6, 7), {"padding": (1, 2), "padding_mode": "reflect"}),
        ("Conv3d", (1, 4, 4, 5, 5), {"padding": "valid", "kernel_size": 2}),
        ("ConvTranspose1d", (4, 9), {"stride": 2, "output_padding": 1}),
        ("ConvTranspose2d", (2, 4, 3, 4), {"stride": 2, "padding": 1, "groups": 2}),
        ("ConvTranspose3d", (1, 4, 2, 3, 3), {"kernel_size": 2}),
    ],
)
def test_modules_start_and_compute_as_pytorchs(name, shape, options):
    built = []
    for library in (ours, nn):
        torch.manual_seed(0)
        built.append(getattr(library, name)(4, 6, **{"kernel_size": 3} | options))
    assert_close(built[0].state_dict(), built[1].state_dict(), rtol=0, atol=0)
    x = torch.randn(shape)
    assert_close(*(values_and_gradients(module, x, *module.parameters()) for module in built), rtol=1e-4, atol=1e-4)


def test_output_size_picks_the_output_padding():
    module, x = ours.ConvTranspose1d(4, 6, 3, stride=2), torch.randn(4, 9)
    assert_close(module(x, output_size=[20]), nn.ConvTranspose1d.forward(module, x, output_size=[20]))


def test_functions_take_pytorchs_arguments_in_its_order():
    x, w, bias = torch.randn(2, 4, 5, 6), torch.randn(4, 2, 3, 3), torch.randn(4)
    assert_close(ours.conv2d(x, w, bias, [2], (1,), 1, 2), functional.conv2d(x, w, bias, [2], (1,), 1, 2))
    transposed = x, w, bias, 2, 1, 1, 2, 1
    assert_close(ours.conv_transpose2d(*transposed), functional.conv_transpose2d(*transposed))
    assert list(inspect.signature(ours.conv1d).parameters)[:3] == ["input", "weight", "bias"]


@each("x_last, w_last, batch", [(False, False, 2), (True, False, 2), (False, True, 2), (True, False, 1)])
def test_results_have_pytorchs_memory_format(x_last, w_last, batch):
    formats = torch.contiguous_format, torch.channels_last
    x = torch.randn(batch, 4, 6, 7).to(memory_format=formats[x_last])
    w = torch.randn(6, 4, 3, 3).to(memory_format=formats[w_last])
    assert_close(ours.conv2d(x, w), functional.conv2d(x, w), check_stride=True, rtol=1e-4, atol=1e-4)


def test_a_transposed_sequence_gives_a_contiguous_result():
    x, w = torch.randn(2, 9, 4).transpose(1, 2), torch.randn(6, 4, 3)
    assert_close(ours.conv1d(x, w), functional.conv1d(x, w), check_stride=True)


def test_autocast_narrows_the_result_and_not_the_gradient():
    x, w = torch.randn(2, 4, 9), torch.randn(6, 4, 3, requires_grad=True)
    with torch.autocast("cpu"):
        y, exact = ours.conv1d(x, w), functional.conv1d(x, w)
    assert_close(y, exact)
    assert_close(torch.autograd.grad(y.sum(), w), torch.autograd.grad(exact.sum(), w), rtol=2e-2, atol=2e-2)


def test_what_the_kernels_lack_goes_to_pytorch():
    x, w = torch.randn(2, 4, 9, dtype=torch.complex64), torch.randn(6, 4, 3, dtype=torch.complex64)
    assert_close(ours.conv1d(x, w), functional.conv1d(x, w))
    assert ours.conv1d(x.real.to("meta"), w.real.to("meta")).shape == (2, 6, 7)


@each("options", [{"groups": 3}, {"padding": "same", "stride": 2}, {"padding": "causal"}, {"dilation": 9}])
@each("error", [RuntimeError, faltung.ShapeError])
def test_errors_are_both_pytorchs_and_ours(options, error):
    with pytest.raises(error):
        ours.conv1d(torch.randn(2, 4, 9), torch.randn(6, 4, 3), **options)


def test_operands_of_different_types_are_refused_as_in_pytorch():
    with pytest.raises(RuntimeError):
        ours.conv1d(torch.randn(2, 4, 9), torch.randn(6, 4, 3).double())


@each(
    "transform",
    [
        lambda conv, x, w: torch.vmap(conv, (0, None))(torch.stack([x, -x]), w),
        lambda conv, x, w: torch.vmap(conv, (None, 0))(x, torch.stack([w, -w])),
        lambda conv, x, w: torch.vmap(torch.func.grad(lambda w, x: conv(x, w).sin().sum()), (None, 0))(w, x),
        lambda conv, x, w: torch.func.jacrev(conv, (0, 1))(x, w),
        lambda conv, x, w: torch.func.jvp(conv, (x, w), (x.cos(), w.cos())),
        lambda conv, x, w: torch.func.hessian(lambda w: conv(x, w).sin().sum())(w),
    ],
    ids=["vmap x", "vmap w", "per-sample gradients", "jacrev", "jvp", "hessian"],
)
def test_function_transforms_match_pytorch(transform):
    x, w = torch.randn(2, 2, 6).double(), torch.randn(3, 2, 3).double()
    assert_close(transform(ours.conv1d, x, w), transform(functional.conv1d, x, w))


@each("transposed, w_shape, length", [(False, (3, 2, 3), 4), (True, (2, 3, 3), 8)])
def test_the_operator_passes_opcheck(transposed, w_shape, length):
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 2, 6), w_shape, (3,)]]
    settings = "y", [2, 3, length], False, transposed, [1], [0], [0], [1], [0], 1, "zeros"
    assert set(torch.library.opcheck(convolution, (*tensors, *settings)).values()) == {"SUCCESS"}


def test_compile_makes_one_graph_for_every_length():
    model = nn.Sequential(ours.Conv1d(2, 3, 3, padding="same"), nn.Tanh(), ours.ConvTranspose1d(3, 2, 3)).double()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (6, 9):
        x = torch.randn(2, 2, length).double()
        assert_close(*(values_and_gradients(run, x, *model.parameters()) for run in (compiled, model)))


def test_compile_runs_the_librarys_own_functions_outside_its_graph():
    x, w = torch.randn(2, 4, 9), torch.randn(6, 4, 3)
    assert_close(
        torch.compile(lambda x: faltung.conv(x + 1, w) * 2, backend="eager")(x), functional.conv1d(x + 1, w) * 2
    )


def test_a_module_pads_by_the_amounts_that_pytorch_reads():
    ours = faltung.torch.Conv1d(2, 2, 3, padding=1, padding_mode="circular")
    ours._reversed_padding_repeated_twice = (2, 0)
    x = torch.randn(1, 2, 6)
    torch.testing.assert_close(ours(x), torch.nn.Conv1d._conv_forward(ours, x, ours.weight, ours.bias))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_modules_export_to_onnx_with_either_exporter(dynamo, tmp_path):
    layers = faltung.torch.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), faltung.torch.ConvTranspose2d(4, 2, 2, 2)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 2, 6, 6)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo)
    session = faltung.onnx.InferenceSession(tmp_path / "model.onnx")
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x).detach())
    assert not session.report().delegated
