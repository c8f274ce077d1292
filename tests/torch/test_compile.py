"""`compile`, the back end and `stream`: each operator that is ours, and what capture must not change."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import faltung
import faltung.torch
from faltung.torch import report
from faltung.torch.capture import cache
from faltung.torch.capture.backend import backend
from faltung.torch.overrides import installed

each = pytest.mark.parametrize


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self, body, layer=nn.Conv2d):
        super().__init__()
        self.conv, self.body, self.slope = layer(8, 8, 3, padding=1), body, 0.2
        self.vector, self.matrix = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8, 8))
        self.register_buffer("state", torch.zeros(8, 1, 1))

    def forward(self, x, *others):
        return self.body(self, self.conv(x), *others)


def traces_of(model):
    return installed(model).traces.entries


def pair(body, layer=nn.Conv2d):
    eager = Net(body, layer).eval()
    return faltung.torch.compile(copy.deepcopy(eager)), eager


def same(models, *inputs):
    assert_close(*(model(*inputs) for model in models), atol=2e-5, rtol=1e-4, check_stride=True)


def last(y):
    return y.permute(0, 2, 3, 1)


OURS = {
    "activations": lambda m, y: [f(y) for f in (F.mish, F.softplus, F.hardsigmoid, F.elu, torch.erf, torch.cos)],
    "arithmetic": lambda m, y: (1 - y / 3).pow(2).add(y, alpha=2).clamp(max=4) * -y.abs().add_(1).rsqrt(),
    "slopes": lambda m, y: (F.prelu(y, m.vector), F.gelu(y, approximate="tanh"), F.glu(y, 1), F.leaky_relu(y, m.slope)),
    "norms": lambda m, y: (F.group_norm(y, 2, m.vector), F.instance_norm(y, bias=m.vector), F.normalize(y)),
    "tokens": lambda m, y: F.linear(F.layer_norm(last(y), [8], m.vector), m.matrix).softmax(-1) @ m.matrix.t(),
    "pools": lambda m, y: (F.max_pool2d(y, 3, 2, 1, ceil_mode=True), F.avg_pool2d(y, 2), F.adaptive_avg_pool2d(y, 3)),
    "reductions": lambda m, y: (y.mean((2, 3), keepdim=True) * y, y.amax(1), y.sum(-1)),
    "nearest": lambda m, y: [F.interpolate(y, scale_factor=3), F.interpolate(y, [2 * n - 1 for n in y.shape[2:]])],
    "linear": lambda m, y: [
        F.interpolate(y, scale_factor=1.5, mode="bilinear", align_corners=a) for a in (True, False)
    ],
    "shuffles": lambda m, y: (
        F.pixel_unshuffle(F.pixel_shuffle(y, 2) + 1, 2).flatten(2).transpose(1, 2).relu().unflatten(2, (2, 4))
    ),
    "parts": lambda m, y: torch.cat([*y.chunk(3, 1)[::-1], y[:, None, 0], y.split([5, 3], 1)[1].flip(3)], 1),
    "sizes": lambda m, y: F.pad(y, (0, y.shape[3] % 4, 1, 0))[..., 1 : y.shape[2] - 2, :].reshape(y.size(0), -1) * 2,
}


@each("name", OURS)
def test_operators_join_one_region_that_serves_new_sizes(name):
    models = pair(OURS[name])
    for shape in [(2, 8, 12, 12), (3, 8, 13, 18)]:
        same(models, torch.randn(shape))
    assert len(traces_of(models[0])) == 1 and not report(models[0]).delegated


def assigned(m, y):
    out = torch.zeros_like(y)
    out[:, 2:5, 1:] = y[:, :3, :-1]
    out[..., -1] = 2
    return out


def heads(y):
    return y.flatten(2).unflatten(1, (2, 4)).mT


def standardised(m, y):
    weight = F.batch_norm(m.conv.weight.reshape(1, 8, -1), None, None, training=True).view_as(m.conv.weight)
    return F.conv2d(y, weight) + F.batch_norm(y, None, None, training=True)[..., 2:, 2:]


MORE = {
    "scaled nearest": lambda m, y: [F.interpolate(y, scale_factor=each) for each in (1 / 3, 1.2, 0.7)],
    "elu": lambda m, y: (F.elu_(y + 1, 1.0, 2.0), F.selu(y), torch.addcmul(y, y, y, value=2)),
    "masks": lambda m, y: (y.masked_fill(~(y > 0) | (y > 1), 3), y.where(y < 0, -y), (y >= 0).sum(1), y.argmax(1)),
    "statistics": lambda m, y: (y.var(1), *torch.std_mean(y, (2, 3), correction=0), y.norm(dim=1), *y.min(2)),
    "repeats": lambda m, y: (y.repeat(1, 2, 1, 3), y.repeat_interleave(2, 1), y.roll((1, -3), (2, 3)), y.cumsum(3)),
    "patches": lambda m, y: F.fold(F.unfold(y, 2, stride=2) * 2, [n // 2 * 2 for n in y.shape[2:]], 2, stride=2),
    "indices": lambda m, y: (
        F.embedding(y.argmax(1), m.matrix),
        y.gather(1, y.argmin(1, True)),
        y[:, y[0, :, 0].argmax(0), 1:],
    ),
    "assignment": assigned,
    "standardised": standardised,
    "attention": lambda m, y: F.scaled_dot_product_attention(heads(y), heads(y), heads(y), is_causal=True),
    "products": lambda m, y: (torch.einsum("bhid,bhjd->bhij", heads(y), heads(y)), F.rms_norm(heads(y), [4])),
}


@each("name", MORE)
def test_nothing_is_left_to_pytorch(name):
    models = pair(MORE[name])
    for shape in [(2, 8, 6, 7), (3, 8, 8, 5)]:
        x = torch.randn(shape)
        assert_close(*(model(x) for model in models), atol=2e-5, rtol=1e-4)
    assert len(traces_of(models[0])) == 1 and not report(models[0]).delegated


MASK = torch.arange(5) >= torch.tensor([[5], [3]])
SEQUENCES = {
    "lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True), lambda m, x: m(x)),
    "gru": (lambda: nn.GRU(8, 4, bias=False, batch_first=True), lambda m, x: m(x, x[None, :, 0, :4].contiguous())),
    "rnn": (lambda: nn.RNN(8, 4, nonlinearity="relu"), lambda m, x: m(x)),
    "cell": (lambda: nn.LSTMCell(8, 4), lambda m, x: m(x[0])),
    "attention": (lambda: nn.MultiheadAttention(8, 2), lambda m, x: m(x, x + 1, x, key_padding_mask=MASK)),
    "transformer": (
        lambda: nn.TransformerDecoderLayer(8, 2, 8),
        lambda m, x: m(x, x[1:], torch.ones(5, 5).triu(1) > 0),
    ),
}


@each("name", SEQUENCES)
def test_sequence_modules_are_graphs(name):
    make, call = SEQUENCES[name]
    eager, x = make().eval(), torch.randn(5, 2, 8)
    model = faltung.torch.compile(copy.deepcopy(eager))
    assert_close(call(model, x), call(eager, x), atol=2e-5, rtol=1e-4)
    assert traces_of(model) and not report(model).delegated


def test_results_are_no_views_and_storage_stays_resizable():
    model, x = pair(lambda m, y: y.relu())[0], torch.randn(1, 8, 400, 400).to(memory_format=torch.channels_last)
    y = model(x)
    assert y.untyped_storage().resizable() and x.untyped_storage().resizable()
    with torch.enable_grad():
        y += nn.Parameter(torch.zeros(()))


def test_a_size_at_which_a_rule_declines_runs_in_pytorch():
    models = pair(lambda m, y, like: F.interpolate(y, like.shape[2:]).relu())
    for size in (12, 14, 15):
        same(models, torch.randn(1, 8, 6, 6), torch.empty(1, 1, size, size))
    assert report(models[0])[0].algorithm


def test_changed_attributes_numbers_and_state_are_seen():
    def body(m, y, gain):
        m.state.add_(1)
        return F.leaky_relu(y, m.slope) * gain + m.state

    models, x = pair(body), torch.randn(1, 8, 5, 5)
    for slope, gain in [(0.2, 2), (0.2, 3), (0.5, 3), (0.5, 0.25)]:
        models[0].slope = models[1].slope = slope
        same(models, x, gain)
    assert not report(models[0]).uncaptured


CHANGES = {
    "mode": lambda m: m.train(),
    "hook": lambda m: m[0].register_forward_hook(lambda module, x, y: y * 2),
    "instance forward": lambda m: setattr(m[2], "forward", torch.neg),
    "child": lambda m: m.__setitem__(2, nn.Tanh()),
    "more children": lambda m: m.append(nn.Sigmoid()),
    "stride": lambda m: setattr(m[0], "stride", (2, 1)),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "fewer taps": lambda m: setattr(m[0].weight, "data", m[0].weight.data[:, :, :2]),
    "transposed taps": lambda m: setattr(m[0].weight, "data", m[0].weight.data.mT),
}


@each("change", CHANGES)
def test_a_change_to_the_modules_is_seen(change):
    eager, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval(), torch.randn(2, 8, 6, 7)
    models = faltung.torch.compile(copy.deepcopy(eager)), eager
    same(models, x)
    for model in models:
        CHANGES[change](model)
    assert_close(*(model(x) for model in models), atol=2e-5, rtol=1e-4)
    assert not report(models[0]).uncaptured


def test_other_weights_and_an_earlier_mode_need_no_new_trace():
    eager, x = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), torch.randn(2, 8, 6, 7)
    models = faltung.torch.compile(copy.deepcopy(eager)), eager
    for training in (False, True, False):
        same([model.train(training) for model in models], x)
        models[0].load_state_dict(copy.deepcopy(eager.state_dict()), assign=True)
    assert len(traces_of(models[0])) == 2


def test_tracing_ends_for_python_that_branches_on_every_size(monkeypatch):
    monkeypatch.setattr(cache, "MOST_TRACES", 2)
    models = pair(lambda m, y: sum(y[..., n] for n in range(y.shape[3])))
    for width in (2, 3, 4, 5, 2):
        same(models, torch.randn(1, 8, 5, width))
        assert bool(report(models[0]).uncaptured) == (width > 3)
    assert len(traces_of(models[0])) == 2


def test_a_wrong_first_input_does_not_end_capture():
    models = pair(lambda m, y: y.relu())
    with pytest.raises(RuntimeError, match="channels"):
        models[0](torch.randn(1, 3, 5, 5))
    same(models, torch.randn(1, 8, 5, 5))
    assert report(models[0])[0].fused == ("relu",)


@each("dynamic", [None, True])
def test_the_back_end_keeps_the_weights_of_models_apart_and_gives_gradients(dynamic):
    torch.compiler.reset()
    body, x = lambda m, y: F.leaky_relu(y, m.slope).sort().values * m.slope, torch.randn(2, 8, 6, 6)
    models = [Net(body).eval() for _ in range(2)]
    for model in models * 2:
        same((torch.compile(model, backend=backend, dynamic=dynamic, mode="reduce-overhead"), model), x)
    with torch.enable_grad():
        results = torch.compile(model, backend=backend, dynamic=dynamic)(x), model(x)
        assert_close(*(torch.autograd.grad(y.square().sum(), model.conv.weight) for y in results), atol=1e-4, rtol=1e-4)


class TestStream:
    def test_chunks_add_up_to_the_whole(self):
        layers = [nn.ConvTranspose1d(8, 8, 8, 4, 2), nn.BatchNorm1d(8), nn.ELU(inplace=True), nn.ReflectionPad1d(2)]
        residual = Net(lambda m, y: y[..., 1 : y.shape[2] - 1] + y.sigmoid()[..., 2:], nn.Conv1d)
        model, x = nn.Sequential(*layers, residual).eval(), torch.randn(2, 8, 40)
        nn.utils.parametrizations.weight_norm(residual.conv)
        stream, expected = faltung.torch.stream(model, x[..., :16]), model(x)
        model[0].weight.zero_()
        assert_close(torch.cat([*map(stream.push, x.tensor_split([0, 3, 11, 19], 2)), stream.flush()], 2), expected)
        with pytest.raises(faltung.ShapeError, match="axis 2"):
            stream.push(x[:1])

    @each(
        "body",
        [
            lambda m, y: y[..., 2:] + (z := m.conv(y)[..., 2:])[..., y.shape[2] - z.shape[2] - 2 :],
            lambda m, y: torch.cat([torch.zeros_like(y[..., :2]), y], 2),
            lambda m, y: F.pad(y, (3, 0), "reflect" if y.shape[2] > 3 else "constant"),
            lambda m, y: m.lstm(y.permute(2, 0, 1))[0].permute(1, 2, 0),
        ],
    )
    @each("example", [2, 12])
    def test_ordinary_code_streams_from_any_example(self, body, example):
        model, x = Net(body, nn.Conv1d), torch.randn(1, 8, 30)
        model.lstm = nn.LSTM(8, 4)
        stream = faltung.torch.stream(model, x[..., : example + 1])
        assert_close(torch.cat([*map(stream.push, x.split(10, 2)), stream.flush()], 2), model(x))

    @each(
        "body, reason",
        [
            (lambda m, y: y.cumsum(2), "cumsum"),
            (lambda m, y: y.softmax(2), "softmax"),
            (lambda m, y: y.relu() if y.shape[2] % 8 else y, "length"),
            (lambda m, y: y / y.shape[2], "length"),
            (lambda m, y: y.relu() if y.shape[2] > 1000 else y, "length"),
            (lambda m, y: (y, y), "one tensor"),
            (lambda m, y: y + m.state.add_(1)[:, 0], "add_"),
        ],
    )
    def test_a_model_that_cannot_stream_names_the_cause(self, body, reason):
        with pytest.raises(faltung.UnsupportedError, match=reason):
            faltung.torch.stream(Net(body, nn.Conv1d), torch.randn(1, 8, 10))
