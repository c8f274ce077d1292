import os
from contextlib import suppress

import numpy as np
import pytest

from faltung.core.settings import state

# A test sees its own planning, and leaves no weights in the user's cache. Those of saved plans lift this.
os.environ.setdefault("FALTUNG_MODEL_CACHE_MIB", "0")

pytest.register_assert_rewrite("support.cases")

# The tests for a GPU do without Hypothesis.
with suppress(ImportError):
    from hypothesis import HealthCheck, settings

    # An example may compile kernels, so none has a deadline.
    checks = list(HealthCheck)
    settings.register_profile(
        "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=checks
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restart_the_generator(request):
    """A test that draws from its module's `rng` gets the same numbers whichever tests ran before it."""
    if rng := getattr(request.module, "rng", None):
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


@pytest.fixture(autouse=True)
def _restore_thread_count(monkeypatch):
    monkeypatch.setattr(state, "threads", state.threads)
