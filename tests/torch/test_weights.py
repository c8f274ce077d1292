"""Frozen weights follow every write that eager PyTorch would see, and cost no pass over them where that can be."""

import copy
import functools
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import faltung.torch
from faltung.graph import Network
from faltung.torch import accelerate, report, weights

each = pytest.mark.parametrize
both_ways = each("fuse", [False, True], ids=["layers", "graph"])


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Conv1d(64, 96, 3)).eval()


def assert_current(model):
    x = torch.randn(1, 64, 8)
    assert_close(
        model(x), nn.functional.conv1d(x, model[0].weight.clone(), model[0].bias.clone()), atol=1e-4, rtol=1e-4
    )
    assert report(model)[0].algorithm


def fused_step(weight):
    weight.grad = torch.zeros_like(weight)
    weight.grad[50] = 1
    torch.optim.Adam([weight], 0.1, fused=True).step()


WRITES = {
    "part of data": lambda w: w.data[50].zero_(),
    "exchange of filters": lambda w: w.data.copy_(w.data[[*range(40), 41, 40, *range(42, 96)]]),
    "signs of every other": lambda w: w.data.view(-1)[1:10_000:2].neg_(),
    "new view in numpy": lambda w: w.detach().numpy()[50].fill(1),
    "new view by dlpack": lambda w: torch.from_dlpack(w.detach())[50].fill_(1),
    "storage": lambda w: w.untyped_storage()[40_000:40_400].fill_(0),
    "fused optimiser": fused_step,
}


@both_ways
@each("name", WRITES)
def test_a_write_is_seen(name, fuse):
    model = accelerate(network(), freeze=True, fuse=fuse)
    assert_current(model)
    WRITES[name](model[0].weight)
    assert_current(model)


@both_ways
@each("view", [torch.Tensor.numpy, np.from_dlpack, lambda w: w.share_memory_().numpy()])
def test_a_write_through_an_earlier_view_is_seen(view, fuse):
    model = network()
    array = view(model[0].weight.data)
    assert_current(accelerate(model, freeze=True, fuse=fuse))
    torch.from_dlpack(array)[50] = 1
    assert_current(model)


def test_two_models_that_share_a_weight_both_see_a_write():
    models = [faltung.torch.compile(network()) for _ in range(2)]
    models[1][0].weight = models[0][0].weight
    for _ in range(2):
        for model in models:
            assert_current(model)
        models[0][0].weight.data[50] += 1


@each(
    "is_mapped", [False, pytest.param(True, marks=pytest.mark.skipif(sys.platform != "linux", reason="no page table"))]
)
def test_unchanged_weights_are_not_read(is_mapped, tmp_path, monkeypatch):
    model, summed = faltung.torch.compile(network()), []
    if is_mapped:
        torch.save(model.state_dict(), tmp_path / "weights.pt")
        model.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    assert_current(model)
    checksum = weights._checksum
    monkeypatch.setattr(weights, "_checksum", lambda tensor: summed.append(tensor) or checksum(tensor))
    assert_current(model)
    assert not summed
    model[0].weight.data[50] = 0
    assert_current(model)


def test_a_weight_that_changes_in_every_call_stops_being_a_constant():
    model = faltung.torch.compile(network())
    for _ in range(5):
        model[0].weight.data[50] += 1
        assert_current(model)
    assert not report(model)[0].frozen


def test_a_write_by_forward_itself_is_seen():
    class Decaying(nn.Sequential):
        def forward(self, x):
            self[0].weight.data[50:] *= 0.5
            return self[0](x)

    eager, x = Decaying(*network()), torch.randn(1, 64, 8)
    model = faltung.torch.compile(copy.deepcopy(eager))
    for _ in range(3):
        assert_close(model(x), eager(x), atol=1e-4, rtol=1e-4)


def test_saved_plans_serve_just_the_same_weights(monkeypatch, tmp_path):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("FALTUNG_MODEL_CACHE_MIB", "64")
    planned, plan = [], Network._compile_graph
    monkeypatch.setattr(Network, "_compile_graph", lambda *args: planned.append(1) or plan(*args))
    first = network()
    twin, other = copy.deepcopy(first), copy.deepcopy(first)
    other[0].weight[50, 0, 0] += 1
    for model, count in [(first, 1), (twin, 1), (other, 2)]:
        assert_current(faltung.torch.compile(model))
        assert len(planned) == count


@both_ways
def test_a_model_whose_forward_is_wrapped_can_be_copied(fuse):
    model = accelerate(network(), freeze=True, fuse=fuse)
    assert_current(model)
    for module in model.modules():
        module.inner = module.forward
        module.forward = functools.update_wrapper(functools.partial(lambda m, x: m.inner(x), module), module.inner)
    twin, x = copy.deepcopy(model), torch.randn(1, 64, 8)
    twin[0].weight.neg_(), twin[0].bias.neg_()
    assert_close(twin(x), -model(x))
