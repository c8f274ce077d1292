import pytest

from faltung.cpu.blocks import blocked_algorithm


@pytest.fixture
def new_choices():
    """For a test that changes which schedule is chosen: it neither finds others' choices nor leaves its own."""
    blocked_algorithm._choose.cache_clear()
    yield
    blocked_algorithm._choose.cache_clear()
