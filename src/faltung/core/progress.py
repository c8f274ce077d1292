"""A line on the terminal that tells what a long pause is for."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_SILENT_SECONDS = 1.0


def with_progress(items: Sequence[T], activity: str) -> Iterator[T]:
    """Yield the items. If they take long and stderr is a terminal, count them on a line that is erased at the end."""
    start, width = time.monotonic(), 0
    try:
        for number, item in enumerate(items):
            if time.monotonic() - start > _SILENT_SECONDS and _is_terminal():
                line = f"faltung: {activity}, {number} of {len(items)}"
                width = len(line)
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        if width:
            print(f"\r{'':{width}}\r", end="", file=sys.stderr, flush=True)


def _is_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # A service may have replaced or closed it.
        return False
