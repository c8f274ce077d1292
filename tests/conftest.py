import pytest
from hypothesis import HealthCheck, settings

from faltung.core.settings import state

pytest.register_assert_rewrite("support.cases")

# An example may compile kernels, so none has a deadline.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _restore_thread_count(monkeypatch):
    monkeypatch.setattr(state, "threads", state.threads)
