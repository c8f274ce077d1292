"""Time `faltung.ndimage` and `faltung.signal` against the quickest way to do each job with SciPy, and against OpenCV.

    python benchmarks/filters.py [words of job names]

Prints a Markdown table. Each result is checked against SciPy's first. It needs `opencv-python-headless` and an
idle machine.
"""

import statistics
import sys
import time
from functools import partial

import cv2
import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

import faltung
from faltung import ndimage, signal

# Beyond this many products, SciPy's direct sums take seconds and cannot win.
DIRECT_PRODUCTS = 1e9
BORDER = {"borderType": cv2.BORDER_REFLECT}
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
    if weights.squeeze().ndim == 2:
        depth = cv2.CV_32F if dtype == np.float32 else -1
        ways["OpenCV"] = partial(cv2.filter2D, x, depth, np.flip(weights.squeeze()).astype(np.float32), **BORDER)
    return partial(ndimage.convolve, x, weights, dtype), ways


def named_job(name, *arguments, opencv=None, **options):
    modules = (ndimage, scipy.ndimage) if name in ndimage.__all__ else (signal, scipy.signal)
    ours, theirs = (partial(getattr(module, name), *arguments, **options) for module in modules)
    return ours, {name: theirs} | ({"OpenCV": partial(opencv, **BORDER)} if opencv else {})


def median_job(x, size):
    ours, ways = named_job("median_filter", x, size, mode="nearest", axes=(0, 1))
    return ours, ways | {"OpenCV": partial(cv2.medianBlur, x, size)}


def morphology_job(name, operation, x, shape, size):
    element = cv2.getStructuringElement(shape, (size, size))
    return named_job(name, x, footprint=element, opencv=partial(cv2.morphologyEx, x, operation, element))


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
    grey, square = photo[..., 0].copy(), np.ones((15, 15), np.uint8)
    return {
        "1080p colour photo, Gaussian of 2": named_job(
            "gaussian_filter", photo, (2, 2, 0), opencv=partial(cv2.GaussianBlur, photo, (17, 17), 2)
        ),
        "1024x1024 image, Gaussian of 5": named_job(
            "gaussian_filter", image, 5, opencv=partial(cv2.GaussianBlur, image, (41, 41), 5)
        ),
        "1080p colour photo, box of 15": named_job(
            "uniform_filter", photo, (15, 15, 1), opencv=partial(cv2.blur, photo, (15, 15))
        ),
        "1080p grey photo, Sobel to int16": named_job(
            "sobel", grey, output=np.int16, opencv=partial(cv2.Sobel, grey, cv2.CV_16S, 1, 0)
        ),
        "1080p grey photo, maximum of 15": named_job(
            "maximum_filter", grey, 15, opencv=partial(cv2.dilate, grey, square)
        ),
        **{f"1080p grey photo, median of {size}": median_job(grey, size) for size in (3, 5, 15)},
        "1024x1024 image, median of 5": median_job(image, 5),
        "1080p grey photo, opening by a square of 3": morphology_job(
            "grey_opening", cv2.MORPH_OPEN, grey, cv2.MORPH_RECT, 3
        ),
        "1080p grey photo, top-hat by a disc of 21": morphology_job(
            "white_tophat", cv2.MORPH_TOPHAT, grey, cv2.MORPH_ELLIPSE, 21
        ),
        "128x128x128 uint16 volume, Gaussian of 2": named_job("gaussian_filter", volume, 2, output=np.float32),
        "480,000 audio samples, 44.1 to 48 kHz": named_job("resample_poly", audio, 160, 147),
        "480,000 audio samples, zero-phase FIR of 255": named_job("filtfilt", kernel(255), 1, audio),
        "1024x1024 image, autocorrelation": named_job("fftconvolve", image, np.flip(image)),
        "1080p colour photo, 5x5, to float32": image_job(photo, kernel(5, 5, 1), np.float32),
        "1080p colour photo, 5x5, to uint8": image_job(photo, kernel(5, 5, 1), np.uint8),
        "1080p grey photo, integer 3x3": image_job(grey, sharpen, np.uint8),
        "1024x1024 image, 15x15": image_job(image, kernel(15, 15), np.float32),
        "1024x1024 image, 63x63": image_job(image, kernel(63, 63), np.float32),
        "1024x1024 image, 21 taps down": axis_job(image, kernel(21), 0),
        "1024x1024 image, 21 taps across": axis_job(image, kernel(21), 1),
        "128x128x128 uint16 volume, 7x7x7": image_job(volume, kernel(7, 7, 7), np.float32),
        **{f"480,000 audio samples, {taps:,} taps": audio_job(audio, kernel(taps)) for taps in (31, 255, 48_000)},
    }


def milliseconds(call, slot=0.3):
    samples, deadline = [], time.perf_counter() + slot
    while len(samples) < (3 if sum(samples) < 2 else 1) or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def agree(result, expected):
    error = result.astype(np.float64) - expected
    return (
        abs(error).max() <= 2 if result.dtype.kind in "iu" else np.linalg.norm(error) <= 2e-5 * np.linalg.norm(expected)
    )


def main(words):
    print("| Job | faltung | SciPy's quickest | Speed-up | OpenCV | Speed-up |\n|---" + "|--:" * 5 + "|")
    over_scipy, over_opencv = [], []
    for name, (ours, ways) in jobs().items():
        if not all(word in name for word in words):
            continue
        if not agree(ours(), next(iter(ways.values()))()):
            sys.exit(f"{name}: the result differs from SciPy's")
        mine, times = milliseconds(ours), {way: milliseconds(call) for way, call in ways.items()}
        opencv, quickest = times.pop("OpenCV", None), min(times.values())
        over_scipy.append(quickest / mine)
        over_opencv += [opencv / mine] if opencv else []
        last = f"{opencv:.2f} | {opencv / mine:.2f} |" if opencv else "| |"
        print(f"| {name} | {mine:.2f} | {quickest:.1f} | {quickest / mine:.1f} | {last}", flush=True)
    if not over_scipy:
        sys.exit(f"no job's name holds all of {words}")
    means = (f"{statistics.geometric_mean(each):.2f}" if each else "" for each in (over_scipy, over_opencv))
    print("| Geometric mean | | |", " | | ".join(means), "|")


if __name__ == "__main__":
    cv2.setNumThreads(faltung.get_num_threads())
    with scipy.fft.set_workers(faltung.get_num_threads()):
        main(sys.argv[1:])
