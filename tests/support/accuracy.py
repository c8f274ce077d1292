"""The accuracy that the interface promises."""

import numpy as np

TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def assert_close(result, exact, scale=None):
    """Integers must be equal modulo their width. Floats are held to the tolerance times `scale`, by default `exact`.

    The norm of a large result would hide one wrong element, so each is also held against the largest.
    """
    assert result.shape == exact.shape, f"shape {result.shape}, expected {exact.shape}"
    if result.dtype.kind in "iu":
        wrong, summary = result != exact.astype(result.dtype), "not exact"
    else:
        scale, tolerance = np.abs(exact if scale is None else scale), TOLERANCE[result.dtype.name]
        error = np.abs(result.astype(np.float64) - exact)
        wrong = ~(error <= 4 * tolerance * scale.max(initial=0))
        summary = f"error {np.linalg.norm(error):.2e}, allowed {tolerance * np.linalg.norm(scale):.2e}"
        assert wrong.any() or np.linalg.norm(error) <= tolerance * np.linalg.norm(scale), summary
    if wrong.any():
        places = np.argwhere(wrong)
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{summary}: {len(places)} of {result.shape} are wrong, from {places.min(0).tolist()} to "
            f"{places.max(0).tolist()}; {first} is {result[first]}, expected {exact[first]}"
        )
