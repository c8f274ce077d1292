import numpy as np
import pytest

import faltung
from support import definition
from support.accuracy import TOLERANCE


def through(x, activation):
    return faltung.conv(x[None], np.ones((1, 1, 1), x.dtype), activation=activation)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", [*definition.ACTIVATIONS, ("leaky_relu", -2.5)], ids=str)
class TestActivation:
    def test_is_accurate_from_tiny_to_huge_arguments(self, activation, dtype):
        magnitudes = np.concatenate([np.linspace(0, 40, 8001), np.geomspace(1e-30, 1e30, 601)])
        x = np.concatenate([magnitudes, -magnitudes]).astype(dtype)
        exact = definition.activate(x.astype(float), activation)
        # Tails are held to the relative error that rounding the argument of their exponential alone would cause.
        conditioning = 1 + np.clip(-x, 0, 40).astype(float) ** 2
        allowed = TOLERANCE[x.dtype.name] / 5 * conditioning * np.abs(exact) + 1e-35
        excess = np.abs(through(x, activation) - exact) / allowed
        assert excess.max() <= 1, f"at {x[excess.argmax()]}"

    def test_passes_nan_on_and_has_its_limit_at_infinity(self, activation, dtype):
        result = through(np.array([np.nan, np.inf] * 20, dtype), activation)
        assert np.isnan(result[::2]).all()
        assert (result[1::2] == definition.activate(np.inf, activation)).all()
