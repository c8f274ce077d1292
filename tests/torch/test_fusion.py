"""Programs around frozen convolutions: each gives PyTorch's answer, and fuses just what its data flow allows."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import faltung
from faltung.torch import accelerate, report, restore

each = pytest.mark.parametrize


class Program(nn.Module):
    """The attributes are in an order that says nothing about their use."""

    def __init__(self, body, rank=1):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        conv, norm = (nn.Conv1d, nn.BatchNorm1d) if rank == 1 else (nn.Conv2d, nn.BatchNorm2d)
        self.norm, self.a, self.other_norm = norm(4), conv(4, 4, 3, padding=1), norm(4, affine=False)
        self.b, self.bare = conv(4, 4, 3, padding=1, bias=False), conv(4, 4, 3)
        self.up = nn.ConvTranspose1d(4, 4, 3, padding=1, groups=2)
        for tensor in (*self.norm.parameters(), *self.norm.buffers(), *self.other_norm.buffers()):
            if tensor.is_floating_point():
                tensor.data.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return self.body(self, x)


def check(body, shape=(2, 4, 10), prepare=lambda model, x: x, tolerance=1e-4):
    """Return what was fused into each convolution that ran."""
    eager = Program(body, 1 if len(shape) < 4 else 2)
    x = prepare(eager, torch.randn(shape) * 3)
    frozen = accelerate(copy.deepcopy(eager), freeze=True)
    for _ in range(2):
        with torch.inference_mode():
            inputs = x.clone(), x.clone()
            results = frozen(inputs[0]), eager(inputs[1])
        assert_close(
            *zip(results, inputs, strict=True),
            rtol=tolerance,
            atol=tolerance,
            check_stride=True,
            allow_subclasses=False,
        )
    return {layer.name: " ".join(layer.fused) for layer in report(frozen) if layer.algorithm}


def bottleneck(m, x):
    y = m.norm(m.a(x))
    y += m.other_norm(m.b(x))
    return y.relu_()


def used_twice(m, x):
    y = m.a(x)
    return m.b(F.leaky_relu(y, 0.1)) + y


def two_activations(m, x):
    y = m.a(x)
    first, second = y.relu(), y.tanh()
    del y
    return first, second


def input_overwritten(m, x):
    y = m.a(x)
    x.zero_()
    return y.relu()


def residual_overwritten(m, x):
    residual = x.clone()
    y = m.a(x) + residual
    residual.relu_()
    return y, residual


def padded_input_overwritten(m, x):
    padded = F.pad(x, (2, 0))
    x[..., 0] = 7
    return m.bare(padded)


def written_through_an_alias(m, x):
    y = alias = m.a(x)
    y.relu_()
    return alias


def written_after_a_use(m, x):
    y = m.a(x)
    z = m.norm(y)
    y.relu_()
    return y, z


def written_through_a_view(m, x):
    padded = F.pad(x, (2, 0))
    view = padded[..., :12]
    padded.add_(1)
    return m.bare(view), view


def written_after_a_dropout(m, x):
    y = m.a(x)
    F.dropout(y, training=False).relu_()
    F.relu(F.dropout(x, training=False), True)
    return m.b(y)


def added_to_the_input(m, x):
    x += m.a(x)
    return x


def branches_on_a_value(m, x):
    y = m.a(x)
    return y.relu() if y.sum() > 0 else y.tanh()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return torch.from_numpy(y.numpy() * 2)


SCRIPTS = torch.jit.CompilationUnit("def clear(x):\n  return x.zero_()\ndef twice(x):\n  return x * 2\n")


def on_another_thread(m, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, m.a(x)).result()


@each(
    "body, fused",
    [
        (bottleneck, {"a": "batch norm residual relu", "b": "batch norm"}),
        (lambda m, x: F.relu6(x + m.norm(m.bare(F.pad(x, (2, 0))))), {"bare": "padding batch norm residual relu6"}),
        (lambda m, x: m.bare(F.pad(x, (2, 1), "reflect")), {"bare": "padding"}),
        (lambda m, x: m.a(F.pad(x, (0, 1))), {"a": "padding"}),
        (lambda m, x: m.norm(m.up(x)), {"up": "batch norm"}),
        (lambda m, x: (m.norm(m.a(x)), m.other_norm(m.a(x))), {"a": "batch norm"}),
        (lambda m, x: F.dropout(m.a(x), training=False).relu(), {"a": "relu"}),
        (used_twice, {"a": "", "b": "leaky_relu residual"}),
        (written_through_an_alias, {"a": "relu"}),
        (residual_overwritten, {"a": "residual"}),
        (lambda m, x: m.norm(m.a(x).relu()), {"a": "relu batch norm"}),
        (lambda m, x: m.a(x).relu() + x, {"a": "relu residual"}),
        (lambda m, x: m.other_norm(m.norm(m.a(x))), {"a": "batch norm batch norm"}),
    ],
)
def test_fusion_follows_the_data(body, fused):
    assert check(body) == fused


@each(
    "body",
    [
        two_activations,
        input_overwritten,
        padded_input_overwritten,
        written_after_a_use,
        written_through_a_view,
        added_to_the_input,
        branches_on_a_value,
        lambda m, x: SCRIPTS.twice(m.a(x)),
        lambda m, x: (y := m.a(x), SCRIPTS.clear(y), y.relu()),
        on_another_thread,
        written_after_a_dropout,
        lambda m, x: (y := m.a(x), y[:, :2].relu_(), m.b(y)),
        lambda m, x: (y := m.a(x), y.transpose_(1, 2), y.relu()),
        lambda m, x: m.a(x) * torch.from_numpy(x.numpy().cumsum(2)),
        lambda m, x: Doubled.apply(m.a(x)),
        lambda m, x: (y := m.a(x)) + y,
        lambda m, x: m.a(x) + x[:1],
        lambda m, x: m.a(x) + x.double(),
        lambda m, x: m.a(x) + 1,
        lambda m, x: torch.add(m.a(x), x, alpha=2),
        lambda m, x: torch.add(m.a(x), x, out=torch.empty_like(x)),
        lambda m, x: x.mT.contiguous().mT + m.a(x),
        lambda m, x: F.elu(m.a(x), 2.0),
        lambda m, x: F.gelu(m.a(x), approximate="tanh"),
        lambda m, x: F.hardtanh(m.a(x)),
        lambda m, x: m.a(F.pad(x, (1, 1), "reflect")),
        lambda m, x: m.bare(F.pad(x, (1, 1), value=2.0)),
        lambda m, x: m.bare(F.pad(x, (-1, 2))),
        lambda m, x: m.bare(F.pad(x, (2, 2))[..., 1:]),
        lambda m, x: m.bare(F.pad(x[:, :3], (1, 1, 1, 0))),
        lambda m, x: m.up(F.pad(x, (1, 1))),
        lambda m, x: m.norm(m.a(x[0, :, :4])),
        lambda m, x: torch.cat([m.a(x), m.b(x)], 1).view(-1),
        lambda m, x: faltung.max_pool(m.a(x), 2),
        lambda m, x: {"deep": [m.a(x)]},
    ],
)
def test_any_program_gives_pytorchs_answer_on_our_kernels(body):
    assert check(body)


@each(
    "activation, name",
    [
        (nn.ReLU(inplace=True), "relu"),
        (nn.ReLU6(), "relu6"),
        (nn.LeakyReLU(0.2), "leaky_relu"),
        (nn.ELU(), "elu"),
        (nn.GELU(), "gelu"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.Hardswish(), "hardswish"),
        (nn.Sigmoid(), "sigmoid"),
        (nn.Tanh(), "tanh"),
    ],
)
def test_each_activation_is_fused(activation, name):
    assert check(lambda m, x: activation(m.a(x))) == {"a": name}


@each("mode", ["constant", "reflect", "replicate", "circular"])
@each("order", [torch.contiguous_format, torch.channels_last])
def test_uneven_pads_of_images_keep_their_axes_and_memory_format(mode, order):
    def body(m, x):
        return m.norm(m.bare(F.pad(x, (0, 2, 3, 1), mode)))

    fused = check(body, (2, 4, 6, 7), lambda model, x: x.to(memory_format=order))
    assert fused == {"bare": "padding batch norm"}


def test_a_narrow_model_is_folded_too():
    def narrow(model, x):
        model.bfloat16()
        return x.bfloat16()

    assert check(bottleneck, prepare=narrow, tolerance=5e-2)["a"] == "batch norm residual relu"


def test_a_pad_that_pytorch_refuses_is_refused():
    with pytest.raises(RuntimeError, match="Padding size"):
        check(lambda m, x: m.bare(F.pad(x, (10, 0), "reflect")))


def test_a_write_by_torchscript_comes_after_the_convolution_that_reads_before_it():
    assert check(lambda m, x: (m.a(x), SCRIPTS.clear(x)))


@torch.no_grad()
def test_results_share_memory_as_in_pytorch():
    y, view, other = accelerate(Program(lambda m, x: (y := m.a(x), y[:, 1:], y.clone())), freeze=True)(
        torch.randn(2, 4, 10)
    )
    y.zero_()
    assert other.any() and not view.any()


@torch.no_grad()
def test_hooks_see_and_change_the_true_values():
    eager, x, seen = Program(bottleneck), torch.randn(2, 4, 10), {True: [], False: []}
    frozen = accelerate(copy.deepcopy(eager), freeze=True)
    frozen(x)
    for model in (frozen, eager):
        model.a.register_forward_hook(lambda _, inputs, y, kept=seen[model is frozen]: kept.append(y))
        model.other_norm.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    assert_close(frozen(x), eager(x))
    assert_close(seen[True], seen[False], allow_subclasses=False)


@torch.no_grad()
def test_threads_share_a_frozen_model():
    eager = Program(bottleneck).requires_grad_(False)
    frozen, inputs = accelerate(copy.deepcopy(eager), freeze=True), torch.randn(16, 2, 4, 10)
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(frozen, inputs)), list(map(eager, inputs)))


@torch.no_grad()
def test_fusion_can_be_turned_off():
    model = accelerate(Program(bottleneck), freeze=True, fuse=False)
    model(torch.randn(2, 4, 10))
    assert [(layer.frozen, layer.fused) for layer in report(model)[:2]] == [(True, ())] * 2


@torch.no_grad()
def test_fusion_without_freezing_reads_every_weight():
    model, x = accelerate(Program(bottleneck), fuse=True), torch.randn(2, 4, 10)
    for _ in range(2):
        assert_close(model(x), bottleneck(restore(copy.deepcopy(model)), x))
        model.a.weight.data[-1, -1, -1] += 1
    assert (report(model)[0].frozen, report(model)[0].fused) == (False, ("batch norm", "residual", "relu"))


STATEMENTS = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: m.b(x),
    lambda m, x, y: m.bare(F.pad(x, (2, 0))),
    lambda m, x, y: m.norm(x),
    lambda m, x, y: x.relu(),
    lambda m, x, y: x.relu_(),
    lambda m, x, y: x + y,
    lambda m, x, y: x.add_(y),
    lambda m, x, y: x.mul_(0.5),
    lambda m, x, y: x[..., :10],
    lambda m, x, y: x,
]


@each("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 400))])
@torch.inference_mode()
def test_random_programs_over_three_variables_match_pytorch(seed):
    def body(m, x):
        variables = [x, x.flip(0), x.flip(1)]
        for statement, target, source, other in program:
            variables[target] = statement(m, variables[source], variables[other])
        return variables

    pick, program = random.Random(seed), []
    for target in pick.choices(range(3), k=12):
        program.append((pick.choice(STATEMENTS), target, pick.choice([target] * 5 + [0, 1, 2]), pick.randrange(3)))
    eager, x = Program(body), torch.randn(2, 4, 10)
    frozen, inputs = accelerate(copy.deepcopy(eager), freeze=seed % 2, fuse=True), (x.clone(), x.clone())
    assert_close((frozen(inputs[0]), inputs[0]), (eager(inputs[1]), inputs[1]), rtol=1e-4, atol=1e-4)
    assert not report(frozen).uncaptured


def test_a_result_from_outside_inference_mode_stays_writable_after_a_use_inside():
    def body(m, x):
        y = m.a(x)
        with torch.inference_mode():
            doubled = y * 2
        return y.mul_(3), doubled

    eager, x = Program(body), torch.randn(2, 4, 10)
    with torch.no_grad():
        assert_close(accelerate(copy.deepcopy(eager), freeze=True)(x), eager(x))
