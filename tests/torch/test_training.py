"""Training steps of compiled models, against eager PyTorch in float64."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import faltung.torch
from faltung.torch import report
from support.processes import run

SHAPE = (2, 8, 6, 6)


class Block(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.first, self.norm = nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.second, self.body = nn.Conv2d(8, 8, 3, padding=1), body

    def hidden(self, x):
        return self.norm(self.first(x)).relu_()

    def forward(self, x):
        return self.body(self, x) if self.body else self.second(self.hidden(x)) + x


def pair(model, shape=SHAPE):
    """The compiled model, past the call that PyTorch computes for the trace, and a copy in float64."""
    faltung.torch.compile(model)(torch.randn(shape, requires_grad=True))
    return model, faltung.torch.restore(copy.deepcopy(model)).double()


def is_graph(tensor):
    nodes = [tensor.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each is not None and each not in nodes]
    return any("RegionFunction" in node.name() for node in nodes)


def assert_same_effect(models, step, shape=SHAPE):
    """`step(model, x)` returns tensors. Those, the gradients and the buffers must be the float64 model's."""
    x, outcomes = torch.randn(shape), []
    for model, dtype in zip(models, (torch.float32, torch.float64), strict=True):
        model.zero_grad()
        torch.manual_seed(1)
        results = step(model, given := x.to(dtype, copy=True).requires_grad_())
        outcomes.append([*results, given.grad, *(each.grad for each in model.parameters()), *model.buffers()])
    scale = max(float(each.detach().abs().max()) for each in outcomes[1] if each is not None)
    assert_close(*outcomes, check_dtype=False, rtol=1e-4, atol=2e-5 * scale)


def learn(model, x):
    y = model(x)
    assert is_graph(y) == (x.dtype is torch.float32), report(model)
    y.sin().sum().backward()
    return [y]


class Sum(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Halves(nn.Sequential):
    def forward(self, x):
        left, right = x.chunk(2, 1)
        return super().forward(torch.cat([right.tanh(), left], 1))


class Gate(nn.Sequential):
    def forward(self, x):
        return x * super().forward(x).mean((2, 3), keepdim=True).sigmoid()


class OverChannels(nn.Sequential):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def random_network(seed, width):
    rng = random.Random(seed)

    def unit():
        taps, groups = rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 2, width])
        # Before a norm, a channel's only weight has a gradient of rounding errors alone.
        groups = min(groups, 2) if taps == 1 else groups
        mode = rng.choice(["zeros", "zeros", "zeros", "replicate"])
        norms = [nn.BatchNorm2d(width)] * 2 + [nn.GroupNorm(2, width), nn.InstanceNorm2d(width), nn.Identity()]
        activations = [nn.ReLU(True), nn.ReLU6(), nn.SiLU(), nn.GELU(), nn.Hardswish(), nn.PReLU(width), nn.ELU()]
        conv = nn.Conv2d(width, width, taps, padding=taps // 2, groups=groups, padding_mode=mode)
        return rng.choice([Sum, Halves, Gate, nn.Sequential])(conv, rng.choice(norms), rng.choice(activations))

    changes = [
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.Upsample(scale_factor=2.0, mode=rng.choice(["nearest", "bilinear"])),
        nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, 2, groups=rng.choice([1, width]))),
        nn.ConvTranspose2d(width, width, 3, 2, 1, 1),
        OverChannels(nn.LayerNorm(width), nn.Linear(width, width)),
    ]
    return nn.Sequential(unit(), rng.choice(changes), unit(), nn.Flatten(2))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_a_random_network_has_the_gradients_of_float64(seed):
    torch.manual_seed(seed)
    width, side = (16, 6, 24, 32)[seed % 4], 9 + seed % 7
    models = pair(random_network(seed, width), (2, width, side, side))
    for shape in (2, width, side, side), (3, width, side + 1, side - 1):
        assert_same_effect(models, learn, shape)


def accumulated(model, x):
    model(x).sum().backward()
    (model(x).square().mean() + model(2 * x).mean()).backward()
    return []


def retained(model, x):
    loss = model(x).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    return []


def penalised(model, x):
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [slope]


def batched(model, x):
    y = model(x)
    return torch.autograd.grad(y, x, torch.stack([y.detach(), y.detach().cos()]), is_grads_batched=True)


def with_result_changed(model, x):
    model(x).mul_(3).square().sum().backward()
    return []


def with_parameter_hook(model, x):
    handle = model.first.weight.register_hook(lambda gradient: -gradient)
    learn(model, x)
    handle.remove()
    return []


def with_frozen_layer(model, x):
    model.first.requires_grad_(False)
    model(x)
    results = learn(model, x)
    model.first.requires_grad_(True)
    return results


def with_frozen_statistics(model, x):
    model.norm.eval()
    model(x)
    results = learn(model, x)
    model.norm.train()
    return results


def checkpointed(model, x):
    for reentrant in (False, True, False, True):
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    return []


def with_module_hooks(model, x):
    seen, gradients = [], []
    handles = [model.second.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))]
    for _ in range(2):
        gradients += torch.autograd.grad(model(x).square().sum(), seen[-1])
    handles.append(model.norm.register_full_backward_pre_hook(lambda module, given: gradients.append(given[0])))
    model.body = lambda self, x: self.second(self.norm(self.first(x)))
    for _ in range(3):
        model(x).square().sum().backward()
    return gradients


@pytest.mark.parametrize(
    "step",
    [
        accumulated,
        retained,
        penalised,
        batched,
        with_result_changed,
        with_parameter_hook,
        with_frozen_layer,
        with_frozen_statistics,
        checkpointed,
        with_module_hooks,
    ],
)
def test_autograd_behaves_as_in_pytorch(step):
    torch.manual_seed(0)
    assert_same_effect(pair(Block()), step)


def without_gradients_inside(self, x):
    with torch.no_grad():
        hidden = self.hidden(x)
    return self.second(hidden) + x


BODIES = {
    "shared": lambda self, x: self.hidden(self.hidden(x)),
    "detached": lambda self, x: self.second(self.hidden(x).detach()) + x,
    "bounds": lambda self, x: functional.hardtanh(self.first(x * 0), 0, 2) + self.second(x).amax(1, keepdim=True),
    "zero length": lambda self, x: self.second(x) + self.first(x * 0).norm(dim=1, keepdim=True),
    "statistics read": lambda self, x: self.second(self.hidden(x)) + self.norm.running_mean.view(-1, 1, 1),
    "no_grad": without_gradients_inside,
}


@pytest.mark.parametrize("name", BODIES)
def test_a_gradient_flows_only_where_pytorch_lets_it(name):
    torch.manual_seed(0)
    assert_same_effect(pair(Block(BODIES[name])), lambda model, x: [model(x).sin().sum().backward()])


@pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.ELU(), nn.Hardswish(), nn.MaxPool2d(3, 1, 1)], ids=str
)
def test_a_kink_a_tie_and_a_nan_have_the_gradient_that_pytorch_gives_them(activation):
    eager = Block(lambda self, x: activation(x) + self.second((x > 0).float()))
    model, _ = pair(copy.deepcopy(eager))
    # At NaN, PyTorch's vector loops differ from their scalar tails. This size leaves no tail.
    x = torch.tensor([-3, 0, 0, 3, 6, 6, torch.nan, 1]).repeat(128).view(2, 8, 8, 8).requires_grad_()
    results = model(x), eager(x)
    assert is_graph(results[0])
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in results), equal_nan=True)


def test_dropout_draws_the_numbers_that_it_would_in_pytorch():
    model, eager = pair(Block(lambda self, x: self.second(functional.dropout(self.hidden(x)))))
    assert_same_effect((model, eager), lambda model, x: [*learn(model, x), torch.rand(3)])


def test_a_result_that_feeds_another_has_its_whole_gradient():
    def step(model, x):
        hidden, y = model(x)
        return torch.autograd.grad(y.square().sum(), hidden)

    assert_same_effect(pair(Block(lambda self, x: (hidden := self.hidden(x), self.second(hidden)))), step)


def test_independent_results_have_backward_passes_of_their_own():
    def step(model, x):
        left, right = model(x)
        left.square().sum().backward()
        assert model.second.weight.grad is None
        return [right.square().sum().backward()]

    assert_same_effect(pair(Block(lambda self, x: (self.hidden(x), self.second(x)))), step)


def test_only_a_change_to_an_input_that_a_gradient_needs_raises():
    model, _ = pair(Block())
    x = torch.randn(SHAPE, requires_grad=True).clone()
    first, second = model(x), model(x)
    with torch.no_grad():
        model.second.bias += 1
    first.sum().backward()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()


@pytest.mark.parametrize("copied", [torch.clone, lambda x: functional.pad(x, (1, 1, 1, 1))])
def test_an_input_may_change_where_pytorch_saves_a_copy(copied):
    def step(model, x):
        y = model(own := x * 2)
        own.zero_()
        return [y.square().sum().backward()]

    assert_same_effect(pair(Block(lambda self, x: self.second(copied(x)))), step)


def test_a_backward_pass_frees_what_was_saved():
    model, _ = pair(Block())
    x = torch.randn(SHAPE, requires_grad=True).clone()
    loss, watched = model(x).sum(), weakref.ref(x)
    del x
    gc.disable()
    try:
        loss.backward()
        assert watched() is None
    finally:
        gc.enable()


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    (model, _), x, found = pair(Block(), (4, 8, 96, 96)), torch.randn(4, 8, 96, 96, requires_grad=True), []
    seed, before = torch.randn(x.shape), torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(torch.autograd.grad(model(x), [x, *model.parameters()], seed))
    finally:
        torch.set_num_threads(before)
    assert_close(*found, rtol=0, atol=0)


def test_accelerate_takes_a_large_batch_norm_in_training():
    shape = 4, 8, 256, 128
    model = faltung.torch.accelerate(Block(lambda self, x: self.norm(x)))
    model(torch.randn(shape, requires_grad=True))
    assert_same_effect((model, faltung.torch.restore(copy.deepcopy(model)).double()), learn, shape)


def test_two_processes_average_their_gradients(tmp_path):
    run(f"""
    import copy, torch, torch.distributed as dist, faltung.torch
    from torch import nn
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    eager = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
    models = [nn.parallel.DistributedDataParallel(m) for m in (faltung.torch.compile(copy.deepcopy(eager)), eager)]
    torch.manual_seed(rank)
    for x in torch.randn(3, *{SHAPE}):
        results = [model(x) for model in models]
        for result in results:
            result.sin().mean().backward()
    assert "RegionFunction" in results[0].grad_fn.name()
    torch.testing.assert_close(*([*(p.grad for p in m.parameters()), *m.buffers()] for m in models))
    dist.barrier()
    os._exit(0 if rank else os.wait()[1] != 0)
    """)
