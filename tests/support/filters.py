"""A call of `ndimage` on realistic data, and its check element by element."""

from dataclasses import dataclass

import numpy as np
import scipy.ndimage

from faltung import ndimage
from support.realistic import KINDS, realistic

PER_ELEMENT = {"float32": 1e-4, "float64": 1e-9}


def _kernel(rng, kind, taps):
    radii = np.sqrt(sum(np.ix_(*(np.linspace(-1, 1, count + 2)[1:-1] ** 2 for count in taps))))
    bell = np.exp(-8 * radii**2)
    return {
        "box": lambda: np.ones(taps),
        "disk": lambda: (radii < 0.9) * 1.0,
        "bell": lambda: bell,
        "edge": lambda: bell - bell.mean(),
        "random": lambda: rng.standard_normal(taps),
    }[kind]()


@dataclass(frozen=True)
class FilterCase:
    """Each element of the result must be within the tolerance of its own terms' magnitudes."""

    shape: tuple
    taps: tuple
    data: str
    kernel: str
    dtype: str = "float32"
    mode: str = "reflect"
    seed: int = 0
    function = "ndimage"

    def check(self):
        rng = np.random.default_rng(self.seed)
        x = realistic(rng, self.data, self.shape, np.dtype(self.dtype), len(self.shape))
        w = _kernel(rng, self.kernel, self.taps).astype(self.dtype)
        exact, scale = (
            scipy.ndimage.correlate(each(x).astype(float), each(w).astype(float), mode=self.mode)
            for each in (np.positive, np.abs)
        )
        wrong = ~(abs(ndimage.correlate(x, w, mode=self.mode) - exact) <= PER_ELEMENT[self.dtype] * scale)
        assert not wrong.any(), f"{wrong.sum()} elements are wrong, the first at {np.argwhere(wrong)[0].tolist()}"


def random_filter_case(random):
    rank = random.choice([1, 2, 2, 2, 3])
    taps = tuple(random.randint(*((40, 900), (5, 25), (4, 8))[rank - 1]) for _ in range(rank))
    shape = tuple(count + random.randint(1, (12_000, 130, 24)[rank - 1]) for count in taps)
    kernel = random.choice(["box", "disk", "bell", "edge", "random"])
    dtype, mode = random.choice([*PER_ELEMENT, "float32"]), random.choice(["reflect", "constant", "nearest", "wrap"])
    return FilterCase(shape, taps, random.choice(KINDS), kernel, dtype, mode, random.randrange(10**6))
