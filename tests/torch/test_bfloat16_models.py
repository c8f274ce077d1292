"""Models in bfloat16, under autocast, and compiled with `precision="bfloat16"`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import faltung.torch
from faltung.core.errors import ShapeError
from faltung.cpu.machine import gains_by_bfloat16


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(64, 64, 1), nn.Tanh(), nn.Conv2d(64, 64, 1))


def image():
    return torch.randn(2, 64, 16, 16, generator=torch.Generator().manual_seed(1))


def error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


@torch.no_grad()
def test_precision_is_lowered_only_on_request_and_survives_pickling():
    expected = network()(image())
    assert error(faltung.torch.compile(network())(image()), expected) < 1e-5
    model = faltung.torch.compile(network(), precision="bfloat16")
    y = model(image())
    assert y.dtype == torch.float32
    assert error(y, expected) < 1e-2
    assert (error(y, expected) > 1e-4) == gains_by_bfloat16()
    assert torch.equal(pickle.loads(pickle.dumps(model))(image()), y)
    with pytest.raises(ShapeError, match="precision is 'half'"):
        faltung.torch.compile(network(), precision="half")


@torch.no_grad()
def test_autocast_has_traces_of_its_own():
    expected, model = network()(image()), faltung.torch.compile(network())
    for _ in range(2):
        with torch.autocast("cpu"):
            y = model(image())
        assert not faltung.torch.report(model).uncaptured
        assert y.dtype == torch.bfloat16
        assert error(y, expected) < 1e-2
        assert error(model(image()), expected) < 1e-5


@pytest.mark.parametrize("prepare", [faltung.torch.compile, faltung.torch.accelerate])
@pytest.mark.parametrize("twice", [False, True])
def test_training_under_autocast_gives_float32_gradients(prepare, twice):
    plain = network()
    model = prepare(copy.deepcopy(plain))
    with torch.autocast("cpu"):
        loss = model(image()).float().square().sum()
    found = torch.autograd.grad(loss, list(model.parameters()), create_graph=twice)
    expected = torch.autograd.grad(plain(image()).square().sum(), list(plain.parameters()))
    assert {each.dtype for each in found} == {torch.float32}
    assert max(map(error, (each.detach() for each in found), expected)) < 2e-2


@torch.no_grad()
def test_a_float32_head_keeps_its_precision_behind_a_bfloat16_body():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = network().bfloat16(), network()

        def forward(self, x):
            return self.body(x.bfloat16()), self.head(x)

    narrow, wide = faltung.torch.compile(Mixed())(image())
    assert error(wide, network()(image())) < 1e-5 < error(narrow, wide) < 2e-2
