"""What runs on each platform: the README's examples, networks, training, threads, and random cases of every kind."""

import argparse
import copy
import os
import platform
import random
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

import faltung
import faltung.onnx
from faltung.cpu.jit import current_target
from support import differences, filters, generator, layers, onnx_models, quantized, windows

# Most of the time goes to compiling, so each case is repeated on other sizes and values.
_VARIANTS = 6
_FEATURES = ("avx2", "avx512f", "avx512vnni", "dotprod")


def readme():
    text = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    for example in re.findall(r"^```python\n(.*?)^```$", text, re.S | re.M):
        yield exec(example, {"print": str})


def networks():
    """These delegate nothing. ONNX Runtime crashes when it is imported under QEMU."""
    for graph in map(onnx_models.RandomGraph, (0, 2, 5)):
        onnx_models.check(graph.model, graph.feed(), graph.feed(), tolerance=1e-4)
        yield


def hybrids():
    """Attention, layer norm, an LSTM and a gather, in one graph and on two lengths."""
    text = """g (float[n, 1, 32] x, int64[3] picks) => (y) {
        states = LSTM <hidden_size = 32> (x, w, r) rows = Squeeze(states, middle) normal = LayerNormalization(rows, s)
        keys = Transpose(normal) scores = MatMul(normal, keys) shares = Softmax(scores) mixed = MatMul(shares, rows)
        y = Gather(mixed, picks) }"""
    w, r = (onnx_models.normal(1, 128, 32, seed=seed) / 6 for seed in (0, 1))
    model = onnx_models.parse(text, w=w, r=r, s=np.full(32, 0.3, "f4"), middle=[1, 2])
    feeds = [{"x": onnx_models.normal(length, 1, 32), "picks": np.array([4, -1, 0])} for length in (9, 37)]
    yield onnx_models.check(model, *feeds, tolerance=1e-4)


def gradients():
    for name in ("block", "strided block", "residual block", "max pool", "layer norm"):
        yield differences.check_case(name)


def saved_plans():
    text = "g (float[1, 64, n] x) => (float[1, 64, m] y) { c = Conv(x, w) y = Tanh(c) }"
    model, feed = onnx_models.parse(text, w=onnx_models.normal(64, 64, 3)), {"x": onnx_models.normal(1, 64, 20)}
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(model.SerializeToString())
        first = faltung.onnx.InferenceSession(path).run(None, feed)[0]
        later = faltung.onnx.InferenceSession(path)
    yield np.testing.assert_array_equal(later.run(None, feed)[0], first)
    assert (later.report().plans, later.report().loaded_plans) == (0, 1)


def algorithms():
    for algorithm, layer, suffix in layers.ONE_PER_PASS:
        yield layers.case_of(layer, suffix).check(algorithm)


def floats():
    source = random.Random(0)
    for _ in range(14):
        case = generator.random_case(source)
        for each in (case, *(generator.resized(source, case) for _ in range(_VARIANTS))):
            yield each.check()


def int8():
    source = random.Random(0)
    yield quantized.check_a_table()
    for algorithm, case in (
        *quantized.ONE_PER_TILE,
        *(("auto", quantized.random_quantized_case(source)) for _ in range(8)),
    ):
        for seed in range(_VARIANTS):
            yield replace(case, seed=seed, extreme=seed % 2 == 0).check(algorithm)
    yield quantized.QuantizedCase((1, 32, 9, 9), (32, 32, 3, 3), extreme=True).check("winograd", may_decline=True)
    rng = np.random.default_rng(0)
    weight, x = rng.integers(-128, 128, (64, 96, 1), np.int8), rng.integers(0, 256, (1, 200, 96), np.uint8)
    layer = quantized.integer_network(weight)
    for samples in x, x // 2:
        yield quantized.assert_exact_sums(layer, samples.transpose(0, 2, 1), weight)


def pools():
    for function in windows.FUNCTIONS:
        case = windows.random_window_case(function, 0)
        for seed in range(3):
            yield replace(case, seed=seed).check()


def scipy_filters():
    source = random.Random(0)
    for case in (filters.random_filter_case(source) for _ in range(5)):
        for seed in range(3):
            yield replace(case, seed=seed).check()
    import scipy.ndimage

    photo = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    for name, size in (("gaussian_filter", (2, 2, 0)), ("uniform_filter", (5, 5, 1)), ("maximum_filter", 3)):
        ours, theirs = (getattr(module, name)(photo, size).astype(int) for module in (faltung.ndimage, scipy.ndimage))
        assert abs(ours - theirs).max() <= 2
        yield


def threads():
    x, layer = (
        np.random.default_rng(0).standard_normal((1, 16, 3000), np.float32),
        faltung.Conv(np.ones((16, 16, 3), "f4")),
    )
    faltung.set_num_threads(1)
    alone = layer(x)
    faltung.set_num_threads(3)
    with ThreadPoolExecutor(3) as pool:
        for result in pool.map(layer, [x] * 30):
            yield np.testing.assert_array_equal(result, alone)


def tensors():
    import torch

    import faltung.torch
    from faltung.cpu.runtime.threads import openmp_entry

    torch.set_num_threads(2)
    model, x = (
        torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU(), torch.nn.MaxPool2d(2)),
        torch.randn(2, 16, 64, 64),
    )
    expected = model(x)
    for _ in range(20):
        yield torch.testing.assert_close(faltung.torch.accelerate(model)(x), expected, atol=1e-4, rtol=1e-4)
    assert openmp_entry(), "PyTorch's OpenMP team is not found"
    model = torch.nn.Sequential(model[0], torch.nn.BatchNorm2d(32), torch.nn.SiLU(), torch.nn.Conv2d(32, 4, 1))
    eager, ours = copy.deepcopy(faltung.torch.restore(model)), faltung.torch.compile(model)
    for each in (eager, ours) * 2:
        each(x).square().mean().backward()
    assert not faltung.torch.report(ours).uncaptured
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        yield torch.testing.assert_close(mine.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulate", metavar="LEVEL", help="run the kernels of this level of x86 in Bochs")
    parser.add_argument("--torch", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="PART")
    arguments, parts = (
        parser.parse_args(),
        [readme, int8, networks, hybrids, gradients, saved_plans, algorithms, floats, pools, scipy_filters],
    )
    if arguments.emulate:
        import bochs

        bochs.emulate(arguments.emulate)
    print(
        platform.system(),
        current_target().triple,
        current_target().cpu,
        *filter(current_target().has, _FEATURES),
        flush=True,
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["FALTUNG_CACHE_DIR"] = folder
        for part in parts + [threads] * (not arguments.emulate) + [tensors] * arguments.torch:
            if arguments.only and part.__name__ not in arguments.only:
                continue
            start = time.monotonic()
            print(f"{part.__name__}: {len(list(part()))} passed in {time.monotonic() - start:.0f} s", flush=True)
    # The emulator crashes while Python takes it apart.
    if arguments.emulate:
        os._exit(0)


if __name__ == "__main__":
    main()
