import pytest

from support.choices import forget_choices


@pytest.fixture
def new_choices():
    """For a test that changes which schedule is chosen: it neither finds others' choices nor leaves its own."""
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def prefer(monkeypatch, new_choices):
    """A function that makes a kind of schedule the cheapest wherever it is offered. It returns a list of its plans."""

    def preferred(kind):
        planned, plan = [], kind.plan_microkernel
        monkeypatch.setattr(kind, "cost", 0)
        monkeypatch.setattr(kind, "plan_microkernel", lambda *args: planned.append(args[0]) or plan(*args))
        return planned

    return preferred
