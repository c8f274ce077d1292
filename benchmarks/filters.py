"""Time `faltung.ndimage` and `faltung.signal` against the quickest way to do each job with SciPy.

    python benchmarks/filters.py [words of job names]

Prints a Markdown table. Each result is checked against SciPy's first. Run it on an idle machine.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

import faltung
from faltung import ndimage, signal

# Beyond this many products, SciPy's defining sums take seconds and cannot win.
DIRECT_PRODUCTS = 1e9
rng = np.random.default_rng(0)


def kernel(*shape):
    weights = rng.random(shape, np.float32)
    return weights / weights.sum()


def through_spectrum(method, x, weights, dtype):
    padded = np.pad(x.astype(np.float32, copy=False), [(taps // 2,) * 2 for taps in weights.shape], "symmetric")
    return method(padded, weights, "valid").astype(dtype, copy=False)


def image_job(x, weights, dtype):
    ways = {}
    if x.size * weights.size < DIRECT_PRODUCTS:
        ways["ndimage.convolve"] = partial(scipy.ndimage.convolve, x, weights, dtype)
    if weights.dtype.kind == "f":
        for method in (scipy.signal.fftconvolve, scipy.signal.oaconvolve):
            ways[method.__name__] = partial(through_spectrum, method, x, weights, dtype)
    return partial(ndimage.convolve, x, weights, dtype), ways


def axis_job(x, weights, axis):
    ours, theirs = (partial(module.convolve1d, x, weights, axis) for module in (ndimage, scipy.ndimage))
    return ours, {"convolve1d": theirs}


def audio_job(x, weights):
    methods = scipy.signal.convolve, scipy.signal.fftconvolve, scipy.signal.oaconvolve
    return partial(signal.convolve, x, weights), {method.__name__: partial(method, x, weights) for method in methods}


def jobs():
    photo, image = rng.integers(0, 256, (1080, 1920, 3), np.uint8), rng.random((1024, 1024), np.float32)
    volume, audio = rng.integers(0, 4096, (128,) * 3, np.uint16), rng.standard_normal(480_000, np.float32)
    sharpen = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])
    return {
        "1080p colour photo, 5x5, to float32": image_job(photo, kernel(5, 5, 1), np.float32),
        "1080p colour photo, 5x5, to uint8": image_job(photo, kernel(5, 5, 1), np.uint8),
        "1080p grey photo, integer 3x3": image_job(photo[..., 0].copy(), sharpen, np.uint8),
        "1024x1024 image, 15x15": image_job(image, kernel(15, 15), np.float32),
        "1024x1024 image, 63x63": image_job(image, kernel(63, 63), np.float32),
        "1024x1024 image, 21 taps down": axis_job(image, kernel(21), 0),
        "1024x1024 image, 21 taps across": axis_job(image, kernel(21), 1),
        "128x128x128 uint16 volume, 7x7x7": image_job(volume, kernel(7, 7, 7), np.float32),
        **{f"480,000 audio samples, {taps:,} taps": audio_job(audio, kernel(taps)) for taps in (31, 255, 48_000)},
    }


def milliseconds(call, slot=0.3):
    samples, deadline = [], time.perf_counter() + slot
    while len(samples) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def agree(result, expected):
    error = result.astype(np.float64) - expected
    return (
        abs(error).max() <= 1 if result.dtype.kind in "iu" else np.linalg.norm(error) <= 2e-5 * np.linalg.norm(expected)
    )


def main(words):
    print("| Job | SciPy's quickest | ms | faltung, ms | Speed-up |\n|---|---|--:|--:|--:|")
    speedups = []
    for name, (ours, ways) in jobs().items():
        if not all(word in name for word in words):
            continue
        if not agree(ours(), next(iter(ways.values()))()):
            sys.exit(f"{name}: the result differs from SciPy's")
        mine, (theirs, way) = milliseconds(ours), min((milliseconds(call), way) for way, call in ways.items())
        speedups.append(theirs / mine)
        print(f"| {name} | `{way}` | {theirs:.1f} | {mine:.2f} | {speedups[-1]:.1f} |", flush=True)
    if not speedups:
        sys.exit(f"no job's name holds all of {words}")
    print(f"\nGeometric mean {statistics.geometric_mean(speedups):.1f}, on {faltung.get_num_threads()} threads.")


if __name__ == "__main__":
    with scipy.fft.set_workers(faltung.get_num_threads()):
        main(sys.argv[1:])
