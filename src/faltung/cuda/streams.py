"""CUDA streams: which one work goes on, and how two pieces of work overlap."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def current_stream(device: torch.device) -> int | None:
    """A name for the stream that takes the work, or None while a graph captures it."""
    if device.type != "cuda":  # Triton's interpreter works on host memory, in order.
        return 0
    return None if torch.cuda.is_current_stream_capturing() else int(torch.cuda.current_stream(device).cuda_stream)


@cache
def _companion(stream: Any) -> Any:
    """The side stream of a stream. It is always the same one, so that the allocator can reuse its scratch."""
    return torch.cuda.Stream(stream.device, priority=stream.priority)  # type: ignore[no-untyped-call]


class SharedCopies:
    """The operands that the last plan on a side stream has copied, for the work that `overlap` runs beside it.

    The two gradients of a layer both copy the output's gradient, and in the same way.
    """

    def __init__(self, side: Any, current: Any) -> None:
        self.is_offering = True
        self._side, self._current = side, current
        self._copies: dict[tuple[int, str], tuple[torch.Tensor, torch.Tensor, Any]] = {}

    def begin_plan(self) -> None:
        if self.is_offering:
            self._copies.clear()

    def offer(self, array: torch.Tensor, description: str, copy: torch.Tensor) -> None:
        """Keep a copy that was just launched. `array` is kept too, so that no other takes its address."""
        if self.is_offering and torch.cuda.current_stream(array.device) == self._side:
            self._copies[array.data_ptr(), description] = array, copy, self._side.record_event()

    def take(self, array: torch.Tensor, description: str) -> torch.Tensor | None:
        """Return an offered copy, once the current stream has been told to wait for it."""
        key = array.data_ptr(), description
        if self.is_offering or key not in self._copies or torch.cuda.current_stream(array.device) != self._current:
            return None
        _, copy, made = self._copies.pop(key)
        self._current.wait_event(made)
        copy.record_stream(self._current)
        return copy


shared_copies: ContextVar[SharedCopies | None] = ContextVar("shared_copies", default=None)


def overlap(first: Callable[[], T], second: Callable[[], torch.Tensor], device: torch.device) -> tuple[T, torch.Tensor]:
    """Run `first` on the current stream and `second` beside it, as for the two gradients of one layer.

    Both see all earlier work of the current stream, and its later work sees both results. The host never waits.
    Neither may write to an array that the other reads. An operand that both would copy is copied once.
    """
    current = torch.cuda.current_stream(device)
    side = _companion(current)
    side.wait_stream(current)
    token = shared_copies.set(shared := SharedCopies(side, current))
    try:
        with torch.cuda.stream(side):
            beside = second()
        beside.record_stream(current)
        shared.is_offering = False
        return first(), beside
    finally:
        shared_copies.reset(token)
        current.wait_stream(side)
