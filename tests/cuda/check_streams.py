"""What only a GPU can show: streams, graphs, concurrent threads, and layers that fill it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import faltung
import faltung.cuda

each = pytest.mark.parametrize


def normal(*shape):
    return torch.randn(shape, device="cuda").half()


def assert_near(result, exact):
    assert (result.double() - exact).norm() <= 1e-3 * exact.norm()


def exact_gradients(y, x, w, **options):
    leaves = x.double().requires_grad_(), w.double().requires_grad_()
    return torch.autograd.grad(F.conv2d(*leaves, **options), leaves, y.double())


def test_a_graph_replays_with_new_inputs_after_other_calls():
    x, w = normal(4, 24, 20, 20), normal(32, 24, 3, 3)
    layer, graph = faltung.Conv(w, 0.5), torch.cuda.CUDAGraph()
    layer(x)
    with torch.cuda.graph(graph):
        result = layer(x)
    layer(normal(16, 24, 40, 40))
    faltung.release_workspace()
    x.copy_(normal(*x.shape))
    graph.replay()
    assert_near(result, F.conv2d(x.double(), w.double()) + 0.5)


def test_a_call_never_waits_for_the_device():
    x, w = normal(2, 8, 9, 9), normal(8, 8, 3, 3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = faltung.conv(x, w, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(result, F.conv2d(x.double(), w.double()) + 1)


def test_threads_share_a_layer_on_streams_of_their_own():
    w = normal(32, 24, 3, 3)
    layer = faltung.Conv(w)
    layer(normal(4, 24, 20, 20))
    torch.cuda.synchronize()

    def call(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = normal(4, 24, 20, 20)
            assert_near(layer(x), F.conv2d(x.double(), w.double()))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(32)))


@each("memory_format", [torch.contiguous_format, torch.channels_last])
@each("groups,stride", [(1, 1), (1, 2), (128, 1)])
def test_both_gradients_of_a_large_layer_side_by_side(groups, stride, memory_format):
    shapes = (16, 128, 56 // stride, 56 // stride), (16, 128, 56, 56), (128, 128 // groups, 3, 3)
    y, x, w = (normal(*shape).contiguous(memory_format=memory_format) for shape in shapes)
    options = {"padding": 1, "groups": groups, "stride": stride}
    of_input = partial(faltung.conv_grad_input, y, w, x.shape, **options)
    of_weight = partial(faltung.conv_grad_weight, y, x, w.shape, **options)
    results = faltung.cuda.overlap(of_input, of_weight, x.device)
    for result, again, exact in zip(
        results, (of_input(), of_weight()), exact_gradients(y, x, w, **options), strict=True
    ):
        assert_near(result, exact)
        assert torch.equal(result, again)


def test_operands_on_two_devices_are_refused():
    with pytest.raises(faltung.UnsupportedError, match="one device"):
        faltung.conv(normal(1, 2, 9), normal(2, 2, 3).cpu())
