import copy
import functools
import gc
import inspect
import itertools
import pickle
import subprocess
import sys
import textwrap
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import faltung
from faltung.core.algorithm import PackedWeights
from faltung.torch import accelerate, report, restore

each = pytest.mark.parametrize
both_ways = each("freeze", [False, True])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def network():
    layers = nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, nn.ConvTranspose1d(4, 4, 3)).eval()


def signal():
    return torch.randn(2, 4, 10)


@torch.no_grad()
def assert_current(model, x):
    """The model answers as a copy that PyTorch runs with the same state."""
    assert_close(model(x), restore(copy.deepcopy(model))(x))


def assert_all_ours(model):
    assert all(layer.algorithm for layer in report(model)), report(model)


@both_ways
def test_classes_state_and_signature_stay_and_restore_leaves_no_trace(freeze):
    model = network()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    state, arguments = model.state_dict(), inspect.signature(model.forward)
    assert accelerate(model, freeze=freeze) is model
    assert_current(model, signal())
    assert_all_ours(model)
    assert_close(model.state_dict(), state)
    assert inspect.signature(model.forward) == arguments
    assert [(type(module), set(vars(module))) for module in restore(model).modules()] == before


@both_ways
@each("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"])
def test_a_copy_is_accelerated_and_reads_its_own_weights(freeze, duplicate):
    model, x = accelerate(network(), freeze=freeze), signal()
    with torch.no_grad():
        before = model(x)
        twin = duplicate(model)
        twin[0].weight.neg_()
        assert_close(model(x), before)
    assert_current(twin, x)
    assert_all_ours(twin)
    assert b"Snapshot" not in pickle.dumps(model)


def test_a_data_parallel_replica_reads_its_own_weights():
    conv, x = accelerate(nn.Conv1d(4, 4, 3, padding=1)), signal()
    replica = conv._replicate_for_data_parallel()
    replica.weight, replica.bias = -conv.weight.detach(), -conv.bias.detach()
    assert_close(replica(x), -conv(x))


def fused_step(model):
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1, fused=True)
    model(signal()).square().sum().backward()
    assert_current(model, signal())
    optimiser.step()


def gather_statistics(model):
    with torch.no_grad():
        model.train()(signal())
    model.eval()


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assign": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "write to data": lambda model: model[0].weight.data.mul_(2),
    "replace data": lambda model: setattr(model[5].weight, "data", torch.randn(4, 4, 3)),
    "write to statistics": lambda model: model[1].running_var.data.add_(1),
    "new eps": lambda model: setattr(model[1], "eps", 0.5),
    "new padding": lambda model: setattr(model[0], "padding", (3,)),
    "new bias": lambda model: setattr(model[0], "bias", None),
    "new layer": lambda model: model.__setitem__(1, nn.Identity()),
    "shared memory": lambda model: model.share_memory(),
    "weight norm": lambda model: parametrizations.weight_norm(model[0]).parametrizations.weight.original0.data.add_(1),
    "fused optimiser": fused_step,
    "training mode": gather_statistics,
}


@both_ways
@each("change", CHANGES)
def test_no_change_leaves_stale_weights(freeze, change):
    model, x = accelerate(network(), freeze=freeze), signal()
    assert_current(model, x)
    CHANGES[change](model)
    assert_current(model, x)


@both_ways
def test_gradients_are_pytorchs(freeze):
    eager, x = network().train().double(), signal().double().requires_grad_()
    models = accelerate(copy.deepcopy(eager), freeze=freeze), eager
    assert_close(*(torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()]) for model in models))
    assert_all_ours(models[0])


def test_the_input_of_a_frozen_model_with_constant_weights_gets_its_gradient():
    eager, x = network().requires_grad_(False).double(), signal().double().requires_grad_()
    models = accelerate(copy.deepcopy(eager), freeze=True), eager
    assert_close(*(torch.autograd.grad(model(x).sin().sum(), x) for model in models))


class Noise(nn.Module):
    def forward(self, weight):
        return weight + torch.rand(())


@both_ways
@pytest.mark.filterwarnings("ignore::FutureWarning")
@each(
    "wrap, constant",
    [
        (parametrizations.weight_norm, True),
        (nn.utils.weight_norm, True),
        (parametrizations.spectral_norm, True),
        (lambda conv: prune.l1_unstructured(conv, "weight", 0.5), False),
        (lambda conv: parametrize.register_parametrization(conv, "weight", Noise()), False),
    ],
)
def test_computed_weights_are_frozen_only_where_they_are_known_to_be_constant(freeze, wrap, constant):
    conv, x = accelerate(wrap(nn.Conv1d(4, 4, 3, padding=1)).eval(), freeze=freeze), signal()
    with torch.no_grad():
        for seed in range(2):
            torch.manual_seed(seed)
            y = conv(x)
            torch.manual_seed(seed)
            assert_close(y, functional.conv1d(x, conv.weight, conv.bias, padding=1))
            for parameter in conv.parameters():
                parameter.add_(0.1)
    assert report(conv)[0].frozen == (freeze and constant)


class Causal(nn.Conv1d):
    def forward(self, x, gain=1):
        return super().forward(functional.pad(x, (2, 0))) * gain


class Centred(nn.ConvTranspose1d):
    def forward(self, x):
        return functional.conv_transpose1d(x, self.weight - self.weight.mean(), self.bias)


@both_ways
def test_a_subclass_keeps_its_forward_and_gets_our_kernels(freeze):
    model = accelerate(nn.Sequential(Causal(4, 4, 3), Centred(4, 4, 3)), freeze=freeze)
    assert_current(model, signal())
    assert_all_ours(model)
    assert report(model)[0].fused == ("padding",) * freeze
    assert not model[0](signal(), gain=0).any()


@both_ways
def test_output_size_and_keyword_input_work(freeze):
    conv, x = accelerate(nn.ConvTranspose1d(4, 4, 3, stride=2), freeze=freeze), signal()
    with torch.no_grad():
        for size in ([21], [22]):
            assert_close(conv(input=x, output_size=size), nn.ConvTranspose1d.forward(conv, x, size))


@each(
    "module, shape",
    [
        (nn.MaxPool2d(3, 2, 1, ceil_mode=True, return_indices=True), (2, 3, 7, 8)),
        (nn.MaxPool2d(2), (3, 7, 8)),
        (nn.AvgPool1d(3, 2, 1, count_include_pad=False), (2, 3, 9)),
        (nn.AvgPool3d(2), (1, 2, 4, 5, 6)),
        (nn.UpsamplingNearest2d(size=(6, 12)), (2, 3, 3, 4)),
    ],
)
@each("channels_last", [False, True])
def test_windows_have_pytorchs_values_and_strides(module, shape, channels_last):
    x = torch.randn(shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    fast = accelerate(copy.deepcopy(module))
    assert_close(fast(x), module(x), check_stride=True)
    if not (channels_last and len(shape) == 3):
        assert_all_ours(fast)


@each(
    "module, dtype, reason",
    [
        (nn.Upsample(scale_factor=1.5), torch.float32, "whole number"),
        (nn.Upsample(scale_factor=2, mode="bilinear"), torch.float32, "bilinear"),
        (nn.AvgPool2d(2, divisor_override=3), torch.float32, "divisor_override"),
        (nn.AdaptiveAvgPool2d(1), torch.float32, "no such layer"),
        (nn.Conv2d(2, 2, 1, dtype=torch.complex64), torch.complex64, "complex64"),
    ],
)
def test_what_we_cannot_take_goes_to_pytorch_and_is_reported(module, dtype, reason):
    model, x = accelerate(nn.Sequential(module)), torch.randn(1, 2, 4, 4, dtype=dtype)
    assert_current(model, x)
    assert report(model)[0].algorithm is None
    assert reason in str(report(model))


def test_a_forward_that_someone_else_replaced_stays():
    conv = nn.Conv1d(4, 4, 3)
    conv.forward = torch.neg
    assert restore(accelerate(conv)).forward is torch.neg
    assert "replaced" in report(conv)[0].reason


@both_ways
def test_a_wrong_input_raises_pytorchs_error_at_the_layer(freeze):
    model = accelerate(network(), freeze=freeze)
    with torch.no_grad(), pytest.raises(RuntimeError, match="channels"):
        model(torch.randn(2, 5, 10))
    assert_current(model, signal())


@both_ways
def test_autocast_gives_pytorchs_type(freeze):
    model, x = accelerate(network(), freeze=freeze), signal()
    with torch.no_grad(), torch.autocast("cpu"):
        assert_close(model(x), restore(copy.deepcopy(model))(x), atol=2e-2, rtol=2e-2)


@both_ways
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@each(
    "capture",
    [
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: lambda x: torch.vmap(model)(x[None])[0],
    ],
    ids=["compile", "export", "jit.trace", "fx", "vmap"],
)
def test_tracers_and_transforms_take_an_accelerated_model(freeze, capture):
    model, x = accelerate(network(), freeze=freeze), signal()
    with torch.no_grad():
        assert_close(capture(model, signal())(x), model(x))


def test_a_small_network_follows_pytorchs_loss_curve():
    eager, x = network().train().double(), signal().double()

    def losses(model):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(10):
            optimiser.zero_grad()
            loss = functional.mse_loss(model(x)[..., 1:-1], x)
            loss.backward()
            optimiser.step()
            yield loss.item()

    curve = list(losses(accelerate(copy.deepcopy(eager))))
    assert curve == pytest.approx(list(losses(eager)), rel=1e-9)
    assert curve[-1] < curve[0]


def run_script(folder, code):
    script = folder / "script.py"
    script.write_text("import copy, os, sys, torch, faltung.torch\n" + textwrap.dedent(code))
    done = subprocess.run([sys.executable, script, folder], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def test_two_processes_give_the_gradients_of_one(tmp_path):
    code = """
    import torch.distributed as dist
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    eager, x = torch.nn.Conv1d(4, 4, 3, padding=1).double(), torch.randn(4, 4, 10).double()
    eager(x).sin().mean().backward()
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/meeting", rank=rank, world_size=2)
    model = faltung.torch.accelerate(copy.deepcopy(eager))
    model.zero_grad()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(x.chunk(2)[rank]).sin().mean().backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in eager.parameters()])
    assert faltung.torch.report(model)[0].algorithm
    dist.barrier()
    os._exit(0 if rank else os.wait()[1] != 0)
    """
    run_script(tmp_path, code)


def test_data_loader_workers_can_run_a_model_that_the_parent_ran_on_threads(tmp_path):
    code = """
    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    model, x = faltung.torch.accelerate(torch.nn.Conv1d(32, 32, 3), freeze=True), torch.randn(2, 32, 4000)
    expected = model(x)
    collate = lambda items: model(torch.stack(items))
    loader = torch.utils.data.DataLoader(
        [*x, *x], 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), [expected, expected])
    """
    run_script(tmp_path, code)


@both_ways
def test_an_empty_batch_gives_an_empty_result(freeze):
    with torch.inference_mode():
        assert accelerate(network(), freeze=freeze)(torch.empty(0, 4, 10)).shape == (0, 4, 12)


def test_a_model_made_in_inference_mode_freezes_and_sees_new_weights():
    with torch.inference_mode():
        model, x = accelerate(network(), freeze=True), signal()
        assert_current(model, x)
        model.load_state_dict(network().state_dict())
        assert_current(model, x)
    assert report(model)[0].frozen


def test_a_lazy_module_is_taken_once_it_has_weights():
    model, x = accelerate(nn.Sequential(nn.LazyConv1d(4, 3), nn.LazyBatchNorm1d()).eval(), freeze=True), signal()
    assert_current(model, x)
    assert_all_ours(model)


def test_checkpointing_recomputes_the_same_gradients():
    model, x = accelerate(network()), signal().requires_grad_()
    results = model(x), checkpoint(model, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]) for y in results))


@torch.no_grad()
def test_freezing_captures_attention_too():
    attention = nn.TransformerEncoderLayer(12, 2, 8, batch_first=True)
    model = accelerate(nn.Sequential(network(), attention).eval(), freeze=True)
    model(signal())
    assert not report(model).delegated and not report(model).uncaptured
    assert report(model)[0].fused == ("batch norm", "relu")


def _tile(layer, monkeypatch):
    def wrapped(x, weight, bias):
        return functional.conv1d(functional.pad(x, (1, 1), "circular"), weight, bias)

    layer._conv_forward = wrapped


def _double(layer, monkeypatch):
    stock = type(layer).forward
    monkeypatch.setattr(type(layer), "forward", functools.wraps(stock)(lambda self, x: 2 * stock(self, x)))


def _swap_class(layer, monkeypatch):
    stock = type(layer).forward
    layer.__class__ = type("Doubled", (type(layer),), {"forward": lambda self, x: 2 * stock(self, x)})


def _pad_before(layer, monkeypatch):
    layer.padding_mode, layer._reversed_padding_repeated_twice = "circular", (2, 0)


@both_ways
@each("patched_first", [False, True])
@each(("index", "patch"), [(0, _tile), (0, _pad_before), *itertools.product((0, 2, 3, 4, 5), (_double, _swap_class))])
@torch.no_grad()
def test_a_patched_module_or_class_runs_its_patch(freeze, patched_first, index, patch, monkeypatch):
    model, x = network(), signal()
    if not patched_first:
        accelerate(model, freeze=freeze)(x)
    patch(model[index], monkeypatch)
    if patched_first:
        accelerate(model, freeze=freeze)
    assert_close(model(x), restore(model)(x))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_a_pruned_part_of_weight_norm_is_not_frozen():
    layer, x = prune.identity(nn.utils.weight_norm(nn.Conv1d(4, 32, 3)), "weight_v"), signal()
    accelerate(layer, freeze=True)(x)
    layer.weight_v_mask[-1, 0] = 0
    layer(x)
    assert_close(layer(x), restore(layer)(x))


@each("dtype", [torch.float32, torch.float64])
@each("factor", [3, 41, 49, 300])
def test_upsampling_picks_the_samples_that_pytorch_does(factor, dtype):
    layer, x = nn.Upsample(scale_factor=factor), signal().to(dtype)
    assert torch.equal(layer(x), accelerate(layer)(x))
    assert report(layer)[0].algorithm or factor in (41, 49)


@both_ways
@torch.no_grad()
def test_a_function_mode_sees_the_calls_but_a_default_device_need_not(freeze):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return 2 * result if func is torch.conv1d else result

    model, x = accelerate(network(), freeze=freeze), signal()
    with torch.device("cpu"):
        model(x)
    assert_all_ours(model)
    with Doubling():
        assert_close(model(x), restore(model)(x))


@pytest.mark.parametrize("freeze", [False, True])
def test_exact_keeps_whole_numbers_in_the_result_and_in_the_gradients(freeze):
    model = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1, bias=False))
    model[0].weight.data = torch.randint(-3, 4, (64, 64, 3, 3)).float()
    x, results = torch.randint(0, 9, (1, 64, 40, 40)).float().requires_grad_(), []
    for each in (copy.deepcopy(model).double(), accelerate(model, freeze=freeze, algorithm="exact")):
        with torch.no_grad():
            y = each(x.to(each[0].weight.dtype))
        gradients = torch.autograd.grad((each(x.to(y.dtype)) * x.detach()).sum(), (x, each[0].weight))
        results.append([part.double() for part in (y, *gradients)])
    assert all(map(torch.equal, *results))
    with pytest.raises(faltung.ShapeError, match="'auto', 'exact'"):
        accelerate(model, algorithm="fft")


@both_ways
@torch.no_grad()
def test_a_shallow_copy_runs_its_own_children(freeze):
    model, x = accelerate(network(), freeze=freeze), signal()
    twin, layer = copy.copy(model), copy.copy(model[0])
    twin._modules, layer.padding = dict(list(model._modules.items())[:3]), (2,)
    assert (twin(x).shape, layer(x).shape, model(x).shape) == ((2, 4, 10), (2, 4, 12), (2, 4, 12))
    assert_all_ours(layer)


@torch.no_grad()
def test_a_wrapper_may_unbind_and_rebind_forward():
    model, x = accelerate(network(), freeze=True), signal()
    expected, inner = model(x), model.forward.__func__
    model.forward = types.MethodType(lambda self, x: -inner(self, x), model)
    assert_close(model(x), -expected)
    assert report(model)[0].fused


@both_ways
@torch.no_grad()
def test_a_model_is_freed_at_once_unless_its_forward_is_held(freeze):
    model, x = accelerate(network(), freeze=freeze), signal()
    expected, forward, weight = model(x), model.forward, weakref.ref(model[0].weight.untyped_storage())
    del model
    assert_close(forward(x), expected)
    gc.collect()
    gc.disable()
    try:
        del forward
        assert weight() is None
    finally:
        gc.enable()


@each("whole", [False, True])
@torch.no_grad()
def test_moving_a_frozen_model_frees_all_forms_of_its_weights(whole):
    model = accelerate(network(), freeze=True, fuse=whole)
    model(signal())
    gc.collect()
    before = {id(each) for each in gc.get_objects() if type(each) is PackedWeights}
    memory = weakref.ref(model[0].weight.untyped_storage())
    model.double()
    assert memory() is None and before - {id(each) for each in gc.get_objects() if type(each) is PackedWeights}


@each("whole", [False, True])
@torch.inference_mode()
def test_weights_from_inference_mode_follow_any_part_of_a_new_state(whole):
    model, x = accelerate(nn.Sequential(nn.Conv1d(4, 64, 3)), freeze=True, fuse=whole), signal()
    for assign in (False, True, False):
        model(x)
        state = {name: value.clone() for name, value in model.state_dict().items()}
        state["0.weight"][-1] += 1
        model.load_state_dict(state, assign=assign)
        assert_close(model(x), functional.conv1d(x, state["0.weight"], state["0.bias"]))


@both_ways
@each("wrap", [torch.as_tensor, nn.Parameter])
@torch.no_grad()
def test_functional_call_uses_the_given_weights(freeze, wrap):
    model, other, x = accelerate(network(), freeze=freeze), network(), signal()
    before, weights = model(x), {name: wrap(value.data) for name, value in other.named_parameters()}
    assert_close(torch.func.functional_call(model, weights, x), other(x))
    assert_close(model(x), before)


@each("capture", [lambda model, x: torch.compile(model, backend="eager")(x), lambda m, x: torch.export.export(m, (x,))])
@torch.no_grad()
def test_the_report_tells_when_pytorchs_compiler_has_taken_over(capture):
    model = accelerate(network())
    model(signal())
    capture(model, signal())
    assert all("compiler" in layer.reason for layer in report(model))
    model(signal())
    assert_all_ours(model)


@both_ways
def test_a_profile_names_our_calls(freeze):
    model = accelerate(network(), freeze=freeze)
    model(signal())
    with torch.no_grad():
        model(signal())
    with torch.profiler.profile() as profile:
        model(signal()).sum().backward()
        with torch.no_grad():
            model(signal())
    layers = {"faltung::conv", "faltung::max_pool", "faltung::conv_grad_weight"}
    names = {"faltung::graph", "faltung::graph_backward"} if freeze else layers
    assert names <= {event.name for event in profile.events()}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each(
    "options",
    [{"padding_mode": mode, "padding": 1} for mode in ("reflect", "replicate", "circular")]
    + [{"kernel_size": 2, "padding": "same"}],
)
def test_a_padded_input_may_change_before_the_backward_pass(options):
    eager, x = nn.Conv2d(4, 4, **{"kernel_size": 3} | options), torch.randn(2, 6, 6, 4).permute(0, 3, 1, 2)
    results = []
    for layer in (accelerate(copy.deepcopy(eager)), eager):
        y = layer(buffer := x.clone())
        buffer.zero_()
        results.append((y.is_contiguous(), layer(x[0]).is_contiguous(), torch.autograd.grad(y.sum(), layer.weight)))
    assert_close(*results)


@each("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorised_jacobian_and_hessian_are_pytorchs(strategy):
    eager, x = network().double(), signal()[:1].double()
    if strategy == "forward-mode":
        eager[3] = nn.AvgPool1d(2)  # PyTorch's own max pool fails here.
    results = [
        (
            torch.autograd.functional.jacobian(model, x, vectorize=True, strategy=strategy),
            torch.autograd.functional.hessian(lambda x, model=model: model(x).sin().sum(), x, vectorize=True),
        )
        for model in (accelerate(copy.deepcopy(eager)), eager)
    ]
    assert_close(*results)


@each("name", ["Conv2d", "ConvTranspose2d"])
def test_the_flop_counter_counts_our_modules_as_pytorchs(name):
    counts = []
    for package in (faltung.torch, nn):
        with FlopCounterMode(display=False) as counter:
            getattr(package, name)(4, 8, 3, 2)(torch.randn(2, 4, 8, 8, requires_grad=True)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
