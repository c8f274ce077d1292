"""Stand-ins for CUDA's streams, which run everything at once and note what they were told."""

import contextlib

import pytest
import torch


class Stream:
    device = priority = None

    def __init__(self, log, name):
        self.log, self.name = log, name

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        self.log.append(f"event on {self.name}")
        return f"the event on {self.name}"

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for {event}")


@pytest.fixture
def stream_log(monkeypatch):
    """A list of what happens to the streams "main" and "side"."""
    log = []
    active = [Stream(log, "main")]

    @contextlib.contextmanager
    def on(stream):
        active.append(stream)
        try:
            yield
        finally:
            active.pop()

    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: Stream(log, "side"))
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: active[-1])
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(f"kept for {stream.name}"))
    return log
