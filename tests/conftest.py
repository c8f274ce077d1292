from contextlib import suppress

import pytest

from faltung.core.settings import state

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
def _restore_thread_count(monkeypatch):
    monkeypatch.setattr(state, "threads", state.threads)
