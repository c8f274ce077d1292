"""A private name that a release of PyTorch lacks costs speed, and nothing else."""

import ast
import copy
import importlib
import pickle
import re
from functools import reduce

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import faltung
import faltung.torch
from faltung.torch import accelerate, internals, report
from support.processes import ROOT

SOURCE = ROOT / "src" / "faltung"
INTERNALS = (SOURCE / "torch" / "internals.py").read_text()
NAMES = [
    *re.findall(r'_find\("([\w.]+)", "([\w.]+)"\)', INTERNALS),
    ("torch.nn", "Module._replicate_for_data_parallel"),
]
ATTRIBUTES = [
    "_parameters",
    "_modules",
    "_forward_pre_hooks",
    "_compiled_call_impl",
    "_conv_forward",
    "_output_padding",
    "_reversed_padding_repeated_twice",
]


class Doubled(nn.Conv1d):
    def forward(self, x):
        return 2 * super().forward(x)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.act = nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.ReLU()
        self.normed = parametrizations.weight_norm(nn.Conv1d(2, 2, 3))
        self.spectral = parametrizations.spectral_norm(Doubled(2, 2, 3, padding=1, padding_mode="circular"))
        self.up = nn.ConvTranspose1d(2, 2, 2, stride=2)

    def forward(self, x):
        y = self.act(self.norm(self.first(functional.pad(x, (1, 1)))) + x)
        return self.up(self.spectral(self.normed(y)), output_size=[13])


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result / 2 if func is torch.conv1d else result


def observe(model, convolve, direct):
    """Results in every situation that a private name tells apart."""
    torch.manual_seed(1)
    x, w = torch.randn(2, 2, 8), torch.randn(2, 2, 3)
    seen = []
    with torch.no_grad():
        seen.append(model(x))
        model.normed.parametrizations.weight.original0.mul_(2)
        model.first.weight.add_(1)
        seen.append(model(x))
        with Halving():
            seen.append(model(x))
        with FlopCounterMode(display=False) as counter:
            model(x)
        seen.append(counter.get_total_flops())
        for function in (model.first, lambda x: convolve(x, w), lambda x: direct(x, w)):
            seen += [function(x), torch.vmap(function)(x[None])]
            with forward_ad.dual_level():
                seen.append(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1))).tangent)
    seen.append(torch.autograd.grad(model(x).sum(), model.first.weight))
    return seen


def check_against_pytorch():
    torch.manual_seed(0)
    eager = Network().eval()
    model = accelerate(copy.deepcopy(eager), freeze=True)
    expected = observe(eager, functional.conv1d, functional.conv1d)
    assert_close(observe(model, faltung.torch.conv1d, faltung.conv), expected)
    x, out = torch.ones(2, 2, 8), torch.empty(2, 2, 6)
    assert (faltung.conv(x, torch.ones(2, 2, 3), out=out) == 6).all()
    ours = faltung.torch.ConvTranspose1d(2, 2, 2, stride=2)
    assert_close(ours(x, [17]), nn.ConvTranspose1d.forward(ours, x, [17]))
    chain = pickle.loads(pickle.dumps(accelerate(nn.Sequential(Doubled(2, 2, 3)), freeze=True)))
    assert_close(chain(x), 2 * functional.conv1d(x, chain[0].weight, chain[0].bias))
    return model


class Absent:
    """Hides an attribute that a class inherits from C++, where it cannot be deleted."""

    def __get__(self, instance, owner):
        raise AttributeError


@pytest.fixture
def _reloaded():
    yield
    importlib.reload(internals)


def test_this_release_has_every_name():
    assert not internals.missing
    assert all(layer.algorithm for layer in report(check_against_pytorch()))


@pytest.mark.usefixtures("_reloaded")
@pytest.mark.parametrize(("module", "name"), NAMES, ids=[name for _, name in NAMES])
def test_results_hold_without_a_name(module, name):
    """PyTorch itself needs the name, so it is gone only while we look for it."""
    *path, last = name.split(".")
    owner = reduce(getattr, path, importlib.import_module(module))
    with pytest.MonkeyPatch.context() as patch:
        if last in vars(owner):
            patch.delattr(owner, last)
        else:
            patch.setattr(owner, last, Absent())
        importlib.reload(internals)
    assert internals.missing == [f"{module}.{name}"]
    check_against_pytorch()


@pytest.mark.usefixtures("_reloaded")
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_results_hold_without_an_attribute_of_modules(name):
    """To ask for another name is what we would do in a release that has renamed it."""
    renamed, count = re.subn(rf'(?<=[."]){name}\b', "_renamed", INTERNALS.replace("super()._", "super(). _"))
    assert count
    exec(renamed, vars(internals))
    check_against_pytorch()


def test_no_other_file_of_the_front_has_a_private_name():
    def private(name):
        return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))

    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "torch" / "internals.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                assert not any(private(f"{node.module}.{alias.name}") for alias in node.names), path
            elif isinstance(node, ast.Attribute) and private(node.attr):
                owner = ast.unparse(node.value)
                assert not re.match(r"(torch|nn|forward_ad|[Tt]ensor|(self\.)?module)\b", owner), (path, node.attr)


def test_zeros_without_memory_are_read_and_freed_memory_is_refused():
    zeros, freed = torch._efficientzerotensor((3, 2, 8)), torch.ones(2, 2, 8)
    assert (faltung.conv(zeros[:2], torch.ones(2, 2, 3), 1.0) == 1).all()
    freed.untyped_storage().resize_(0)
    with pytest.raises(faltung.DTypeError, match="without memory"):
        faltung.conv(freed, torch.ones(2, 2, 3))
