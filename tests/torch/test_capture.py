"""What a trace must never change: side effects, the state that Python reads, and the paths that it takes."""

import collections
import contextlib
import copy
import cProfile
import dataclasses
import functools
import gc
import itertools
import math
import random
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import faltung.torch
from faltung.torch import report
from faltung.torch.capture import stamps
from faltung.torch.overrides import installed

each = pytest.mark.parametrize
GAIN = 1


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    level = 1

    def __init__(self, body, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.body = nn.Conv1d(4, 4, 3, padding=1), body
        for name, value in attributes.items():
            setattr(self, name, value)
        self.eval()

    def forward(self, x, *others):
        return self.body(self, self.conv(x), *others)


def pair(body, **attributes):
    return faltung.torch.compile(Net(body, **copy.deepcopy(attributes))), Net(body, **copy.deepcopy(attributes))


def same(models, *others, shape=(2, 4, 10)):
    x, results = torch.randn(shape), []
    for model in models:
        random.seed(1), np.random.seed(1), torch.manual_seed(x.flatten()[0].abs().mul(1000).long().item())
        results.append(model(x, *others))
    assert_close(*results, atol=2e-5, rtol=1e-4, allow_subclasses=False)


def trace_count(model):
    return len(installed(model).traces.entries)


def is_whole(model):
    return not report(model).uncaptured and not report(model).delegated


# Side effects


def counts_in_an_attribute(m, y):
    m.calls += 1
    return y * m.calls


def counts_in_a_new_attribute(m, y):
    m.notes.calls = getattr(m.notes, "calls", 0) + 1
    return y * m.notes.calls


def counts_on_a_tensor(m, y):
    m.count.calls = getattr(m.count, "calls", 0) + 1
    return y * m.count.calls


def counts_in_a_buffer(m, y):
    return y * m.count.add_(1)


def keeps_its_last_result(m, y):
    m.count = m.count + y.mean()
    return y * m.count


def observes_its_range(m, y):
    on = torch.ones(1, dtype=torch.long)
    return (
        torch.fused_moving_avg_obs_fake_quant(y.round(), on, on, m.low, m.high, m.scale, m.zero, 0.5, 0, 255, 0)
        + m.high
    )


EFFECTS = {
    "attribute": counts_in_an_attribute,
    "new attribute": counts_in_a_new_attribute,
    "tensor's attribute": counts_on_a_tensor,
    "buffer": counts_in_a_buffer,
    "stored tensor": keeps_its_last_result,
    "list": lambda m, y: (m.log.append(1), y * len(m.log))[1],
    "deque": lambda m, y: (m.ring.rotate(), y * m.ring[0])[1],
    "array": lambda m, y: y * float(np.add(m.array, 1, out=m.array)[0]),
    "iterator": lambda m, y: y * next(m.numbers),
    "numpy's generator": lambda m, y: y * m.generator.random(),
    "pytorch's noise": lambda m, y: F.dropout(y, 0.5) + torch.randn(1),
    "unannounced write": observes_its_range,
}


@each("name", EFFECTS)
def test_a_side_effect_happens_once_in_each_call(name):
    state = {"calls": 0, "notes": types.SimpleNamespace(), "count": torch.ones(()), "log": [], "array": np.zeros(1)}
    state |= {"ring": collections.deque([1, 2, 3]), "generator": np.random.default_rng(0)}
    state |= {"low": torch.zeros(1), "high": torch.zeros(1), "scale": torch.ones(1), "zero": torch.zeros(1).int()}
    models = pair(EFFECTS[name], **state)
    for model in models:
        model.numbers = itertools.count()
    for _ in range(5):
        same(models)
    assert bool(report(models[0]).uncaptured) != (
        name in ("buffer", "stored tensor", "pytorch's noise", "unannounced write")
    )


@each("rest", [lambda y: sum(y.split(4, 2)[:2]) * len(y.split(4, 2)), lambda y: y[:, :, 9:].squeeze().softmax(-1)])
def test_a_new_size_that_takes_another_path_repeats_no_write(rest):
    models = pair(lambda m, y: rest(y * m.count.add_(1)), count=torch.ones(()))
    for length in (10, 10, 14, 10):
        same(models, shape=(2, 4, length))
    assert not report(models[0]).uncaptured


@each(
    "rest",
    [
        lambda y: y * sum(y[0, 0].tolist()),
        lambda y: torch.unbind_copy(y, 2),
        lambda y: sum(y[y > 0].unbind()) * y.stride(2),
    ],
)
def test_the_number_of_results_may_change_after_a_write(rest):
    models = pair(lambda m, y: rest(y * m.count.add_(1)), count=torch.ones(()))
    for length in (10, 10, 12, 10):
        same(models, shape=(2, 4, length))


def test_nested_lists_of_values_follow_the_shape():
    models = pair(lambda m, y, table: y * table.tolist()[1][0])
    for shape in [(2, 3), (3, 2)]:
        same(models, torch.arange(6.0).view(shape))


@each("effect", [lambda m, y: F.dropout(y), lambda m, y: y * m.count.mul_(2).add_(1)])
def test_a_first_call_with_a_side_effect_has_the_bits_of_later_ones(effect):
    model = faltung.torch.compile(Net(lambda m, y: effect(m, m.conv(y).sigmoid().mul(3).exp()), count=torch.ones(())))
    x, results = torch.randn(2, 4, 100), []
    for _ in range(2):
        torch.manual_seed(1), model.count.fill_(1)
        results.append(model(x))
    assert torch.equal(*results)


@each("speak", [print, functools.partial(print, end="\n"), lambda text: sys.stdout.write(text + "\n")])
def test_output_is_written_once_in_each_call(speak, capsys):
    model = faltung.torch.compile(Net(lambda m, y: (speak("called"), y)[1]))
    for _ in range(4):
        model(torch.randn(2, 4, 10))
    assert capsys.readouterr().out == "called\n" * 4 and report(model)[0].algorithm


@each("draw", [random.random, lambda: np.random.rand(), lambda: sum(map(random.getrandbits, [30]))])
def test_random_numbers_of_python_are_drawn_anew(draw):
    model, x = faltung.torch.compile(Net(lambda m, y: y * draw())), torch.randn(2, 4, 10)
    assert len({model(x).sum().item() for _ in range(4)}) == 4


def test_python_that_fills_a_cache_is_captured_in_its_second_call():
    def body(m, y):
        if y.shape[2] not in m.grids:
            m.grids[y.shape[2]] = torch.arange(y.shape[2])
        m.length = y.shape[2]
        return y + m.grids[y.shape[2]]

    models = pair(body, grids={})
    for length in (10, 10, 10, 12, 12, 12):
        same(models, shape=(2, 4, length))
        assert type(models[0].length) is int and models[0].length == length
    assert is_whole(models[0])


def test_a_hook_that_takes_notes_is_called_from_the_trace():
    models, notes = pair(lambda m, y: y.relu_() + 1), ([], [])
    for model, kept in zip(models, notes, strict=True):
        model.conv.register_forward_hook(lambda _, x, y, kept=kept: kept.append((x, y, y.clone())))
    for length in (10, 10, 12):
        same(models, shape=(2, 4, length))
    assert_close(*notes)
    assert trace_count(models[0]) == 1 and len(notes[0]) == 3


def test_a_hook_whose_notes_the_model_reads_keeps_its_python():
    models = pair(lambda m, y: y * len(m.log), log=[])
    for model in models:
        model.conv.register_forward_hook(lambda _, x, y, log=model.log: log.append(1))
    for _ in range(4):
        same(models)


def test_a_hook_reads_the_tensor_that_this_call_has_stored():
    inner = Net(keeps_its_last_result, count=torch.ones(()))
    models, notes = pair(lambda m, y: m.inner(y), inner=inner), ([], [])
    for model, kept in zip(models, notes, strict=True):
        model.inner.register_forward_hook(lambda module, x, y, kept=kept: kept.append(module.count))
    for _ in range(3):
        same(models)
    assert_close(*notes)


def test_an_attribute_is_set_on_a_result_in_each_call():
    model = faltung.torch.compile(Net(lambda m, y: (setattr(y, "tag", "seen"), y)[1]))
    assert [model(torch.randn(2, 4, 10)).tag for _ in range(3)] == ["seen"] * 3


def test_what_the_collector_runs_is_no_side_effect_of_the_model():
    model = faltung.torch.compile(Net(lambda m, y: [[y] for _ in range(3000)].pop()))
    gc.callbacks.append(lambda phase, info: time.perf_counter())
    try:
        model(torch.randn(2, 4, 10))
    finally:
        gc.callbacks.pop()
    assert gc.isenabled() and is_whole(model) and not installed(model).traces.entries[0].replay.trace.is_pinned


# State


class Slotted:
    __slots__ = ("gain",)

    def __init__(self, gain):
        self.gain = gain


def reads_a_computed_name(m, y):
    return y * getattr(m, f"gain{len(m.gains)}")


READS = {
    "int to float": (lambda m, y: (y > 0).long() * m.gain1, lambda m, patch: setattr(m, "gain1", 1.0)),
    "sign of zero": (lambda m, y: (y.abs() * m.zero).reciprocal(), lambda m, patch: setattr(m, "zero", -0.0)),
    "global": (lambda m, y: y * GAIN, lambda m, patch: patch.setitem(globals(), "GAIN", 2)),
    "class": (lambda m, y: y * m.level, lambda m, patch: patch.setattr(Net, "level", 2)),
    "shadowed class": (lambda m, y: y * m.level, lambda m, patch: setattr(m, "level", 2)),
    "library": (lambda m, y: F.relu(y), lambda m, patch: patch.setattr(F, "relu", torch.tanh)),
    "list": (lambda m, y: y * m.gains[0], lambda m, patch: m.gains.__setitem__(0, 2)),
    "nested": (lambda m, y: y * m.options["a"].gain, lambda m, patch: setattr(m.options["a"], "gain", 2)),
    "array": (lambda m, y: y * float(m.array[0]), lambda m, patch: m.array.fill(2)),
    "computed name": (reads_a_computed_name, lambda m, patch: setattr(m, "gain1", 2)),
    "new name": (lambda m, y: y * getattr(m, "extra", 1), lambda m, patch: setattr(m, "extra", 2)),
    "tensor's value": (lambda m, y: y if m.flag else -y, lambda m, patch: m.flag.zero_()),
    "tensor's attribute": (lambda m, y: y * m.flag.gain, lambda m, patch: setattr(m.flag, "gain", 2)),
    "new on a tensor": (lambda m, y: y * getattr(m.flag, "extra", 1), lambda m, patch: setattr(m.flag, "extra", 2)),
    "setting": (
        lambda m, y: y * torch.backends.mkldnn.enabled,
        lambda m, p: p.setattr(torch.backends.mkldnn, "enabled", False),
    ),
}


@each("has_versions", [True, False])
@each("name", READS)
def test_a_change_to_what_python_reads_is_seen(name, has_versions, monkeypatch):
    monkeypatch.setattr(stamps, "_HAS_VERSIONS", has_versions and stamps._HAS_VERSIONS)
    (body, change), flag = READS[name], torch.ones(())
    flag.gain = 1
    models = pair(body, gain1=1, zero=0.0, gains=[1], options={"a": Slotted(1)}, array=np.ones(1), flag=flag)
    for _ in range(2):
        same(models)
    assert trace_count(models[0]) == 1
    for model in models:
        change(model, monkeypatch)
    same(models)
    assert not report(models[0]).uncaptured


def test_a_closure_and_a_global_hook_are_seen():
    gain = 1
    models = pair(lambda m, y: y * gain)
    same(models)
    gain = 2
    same(models)
    with nn.modules.module.register_module_forward_pre_hook(lambda module, x: x[0] + 1):
        same(models)
    same(models)


def test_an_attribute_that_no_code_reads_costs_no_trace():
    models = pair(lambda m, y: y.relu())
    for step in range(3):
        models[0].tally = step
        same(models)
    assert trace_count(models[0]) == 1


# Paths and sizes


def same_padding(m, y):
    for _ in range(7):
        total = max((math.ceil(y.shape[2] / 2) - 1) * 2 + 3 - int(y.shape[2]), 0)
        y = F.conv1d(F.pad(y, (total // 2, total - total // 2)), m.conv.weight, stride=2)
    return y


def whole_frames(m, y):
    """Arithmetic on sizes in tensors, as in EnCodec."""
    frames = torch.ceil((y.shape[-1] - m.kernel) / m.kernel + 1).to(torch.int64)
    return F.pad(y, (0, frames * m.kernel - y.shape[-1]))


SIZES = {
    "same padding": same_padding,
    "frames": whole_frames,
    "len": lambda m, y: y.view(len(y), -1) / float(y.size(2)),
    "resizing": lambda m, y: F.interpolate(y[..., ::2], size=y.shape[-1:], mode="linear"),
    "grid": lambda m, y: y * y.new_full(y.shape[2:], m.kernel) + torch.arange(y.shape[2]) / y.shape[2],
    "scaled": lambda m, y: y[..., : int(y.shape[2] * 0.75)],
}


@each("name", SIZES)
def test_arithmetic_on_sizes_needs_one_trace(name):
    models = pair(SIZES[name], kernel=torch.tensor(4))
    for shape in [(1, 4, 301), (2, 4, 310)]:
        same(models, shape=shape)
    assert trace_count(models[0]) == 1 and is_whole(models[0])


@each(
    "body",
    [
        lambda m, y: y.relu() if y.shape[2] % 2 else y.tanh(),
        lambda m, y: y * {10: 2, 11: 3}[y.shape[2]],
        lambda m, y: y * (type(y.shape[2]) is int) * y.shape[2],
        lambda m, y: y * y.stride(1),
        lambda m, y: y * math.log(y.shape[2]),
        lambda m, y: y[y > 0].sum() * len(y[y > 0]),
        lambda m, y: y[:, :, 9:].squeeze().softmax(-1),
    ],
)
def test_python_that_needs_plain_sizes_is_right_at_each(body):
    models = pair(body)
    for length in (10, 11, 10, 11):
        same(models, shape=(2, 4, length))


def test_a_branch_on_a_value_is_captured_until_it_goes_the_other_way():
    inner = Net(lambda m, y: y.relu())
    models = pair(lambda m, y, x: m.inner(y) if x.sum() > 0 else -m.inner(y), inner=inner)
    same(models, torch.ones(2))
    assert not report(models[0]).uncaptured
    for sign in (-1, 1):
        same(models, sign * torch.ones(2))
    assert list(report(models[0]).uncaptured) == [""] and "branches on a value" in str(report(models[0]))
    assert report(models[0])[1].fused == ("relu",)


def test_an_operator_that_a_new_size_takes_from_the_graph_leaves_the_rest_fused():
    models = pair(lambda m, y, size: F.interpolate(y.relu(), size))
    for size, delegated in [(20, ()), (23, ("interpolate",))]:
        same(models, size)
        assert (report(models[0]).delegated, report(models[0])[0].fused) == (delegated, ("relu",))
    assert "PyTorch ran interpolate" in str(report(models[0])) and 0 < report(models[0]).delegated_share < 1


def catches(y):
    try:
        return y.view(2, 4, 5, -1)
    except RuntimeError:
        return y


def only_tries(y):
    with contextlib.suppress(RuntimeError):
        y.view(2, 4, 5, -1)
        return -y
    return y


@each("rest", [catches, only_tries])
@each("first", [lambda m: 1, lambda m: m.count.add_(1)])
def test_python_may_catch_what_an_operator_raises(first, rest):
    models = pair(lambda m, y: rest(y * first(m)), count=torch.ones(()))
    for length in (10, 11, 10, 11):
        same(models, shape=(2, 4, length))


@dataclasses.dataclass
class Features:
    maps: dict
    size: torch.Size
    peak: tuple


def test_results_keep_their_classes():
    model = faltung.torch.compile(Net(lambda m, y: Features(collections.OrderedDict(y=y), y.shape, y.max(1))))
    for length in (10, 12):
        result = model(torch.randn(2, 4, length))
        assert (type(result.maps), type(result.size), result.size[2]) == (collections.OrderedDict, torch.Size, length)
        assert result.peak.values.equal(result.maps["y"].amax(1))
    assert trace_count(model) == 1


def test_a_profiler_goes_on_after_a_recording():
    model, profiler = faltung.torch.compile(Net(lambda m, y: y.relu())), cProfile.Profile()
    with profiler:
        model(torch.randn(2, 4, 10))
        math.gcd(1, 1)
    assert any("gcd" in str(entry.code) for entry in profiler.getstats()) and is_whole(model)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_zeroes_padded_positions_as_in_pytorch():
    eager = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    model, x = faltung.torch.compile(copy.deepcopy(eager)), torch.randn(2, 4, 8)
    mask = torch.arange(4) >= torch.tensor([[4], [2]])
    for _ in range(3):
        assert_close(model(x, src_key_padding_mask=mask), eager(x, src_key_padding_mask=mask))
