"""Data as users have it, on which an algorithm that mixes samples shows its rounding error."""

import numpy as np

KINDS = ("mask", "holes", "sparse", "rectified", "uneven channels", "wide range", "faint region", "no data", "flat")


def _regions(rng, shape, axes):
    """True in a few boxes, which reach through all axes but the last `axes`."""
    found = np.zeros(shape, bool)
    for _ in range(rng.integers(1, 4)):
        ends = [sorted(rng.integers(0, size + 1, 2)) if rng.random() < 0.7 else (0, size) for size in shape[-axes:]]
        found[(..., *(slice(low, high + 1) for low, high in ends))] = True
    return found


def realistic(rng, kind, shape, dtype, axes=None):
    """An array (N, C, *spatial), or one with `axes` spatial axes. Narrow types get narrower ranges."""
    axes = axes or len(shape) - 2
    noise, region = rng.standard_normal(shape), _regions(rng, shape, axes)
    decades = 1 if dtype.kind in "iu" or dtype == np.float16 else rng.integers(2, 9)
    values = {
        "mask": lambda: region * 1.0,
        "holes": lambda: np.where(region, 0, noise + rng.integers(0, 4)),
        "sparse": lambda: noise * (rng.random(shape[-axes:]) < 10 ** rng.uniform(-3, -0.5)),
        "rectified": lambda: np.maximum(noise - rng.uniform(0, 2.5), 0),
        "uneven channels": lambda: noise * 10 ** rng.uniform(-decades, decades, shape[:-axes] + (1,) * axes),
        "wide range": lambda: abs(noise) * 10 ** rng.uniform(-decades, decades, shape),
        "faint region": lambda: (1 + abs(noise)) * np.where(region, 10.0**-decades, 1),
        "no data": lambda: np.where(region, -(10.0**decades), noise),
        "flat": lambda: np.where(region, 7.0, abs(noise)),
    }[kind]()
    return (np.ceil(abs(values) * 5) % 128 if dtype.kind in "iu" else values).astype(dtype)
