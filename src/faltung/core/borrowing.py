"""Keeping another library's memory on a GPU alive until our kernels are done with it.

Its allocator knows nothing of PyTorch's stream, and would hand the memory out again while a kernel is still queued.
"""

import weakref
from collections import deque
from contextlib import suppress
from typing import Any

_returning: deque[tuple[Any, Any]] = deque()
"""An event, and a tensor that the work before it may read."""


def borrow(torch: Any, array: Any) -> Any:
    """A tensor over the memory of a DLPack producer, which may export only while its device is the current one."""
    with torch.cuda.device(array.__dlpack_device__()[1]):
        owner = torch.from_dlpack(array)
        is_capturing = torch.cuda.is_current_stream_capturing()
    tensor = owner.detach()
    # A graph replays on whatever lies at its addresses, so whoever captures one must keep its arrays.
    if not is_capturing:
        give_back()
        weakref.finalize(tensor, _await, torch.cuda.current_stream(owner.device), owner).atexit = False
    return tensor


def _await(stream: Any, owner: Any) -> None:
    _returning.append((stream.record_event(), owner))


def give_back() -> None:
    """Let go of what the streams have passed."""
    for _ in range(len(_returning)):
        with suppress(IndexError):
            if not (entry := _returning.popleft())[0].query():
                _returning.append(entry)
