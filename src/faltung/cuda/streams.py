"""CUDA streams: which one work goes on, and how two pieces of work overlap."""

from collections.abc import Callable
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
    """Each stream keeps its companion, so that the allocator can reuse the companion's scratch."""
    return torch.cuda.Stream(stream.device, priority=stream.priority)  # type: ignore[no-untyped-call]


def overlap(first: Callable[[], T], second: Callable[[], torch.Tensor], device: torch.device) -> tuple[T, torch.Tensor]:
    """Run `first` on the current stream and `second` beside it, as for the two gradients of one layer.

    Both see all earlier work of the current stream, and its later work sees both results. The host never waits.
    """
    current = torch.cuda.current_stream(device)
    side = _companion(current)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            beside = second()
        beside.record_stream(current)
        return first(), beside
    finally:
        current.wait_stream(side)
