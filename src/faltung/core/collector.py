"""Pausing Python's collector of cycles while a model is planned.

Planning makes hundreds of thousands of objects that all live until it ends. The collector would walk them, and all
else that the process holds, again and again, and free nothing.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause it, unless it is off already. The block that began a pause ends it, so overlapping ones add no time."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)  # The thread that would have ended the pause is gone.
