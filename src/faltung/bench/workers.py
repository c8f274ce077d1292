"""Running checks in processes of their own, so that one which crashes, hangs or spoils the GPU stops no other."""

import multiprocessing
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from faltung.core.cores import usable_cores

START_METHOD = "spawn"
LONGEST_SECONDS = 120
# Each process has a context of its own on the GPU, of about half a gigabyte.
_MOST_WORKERS = 16


class Check(NamedTuple):
    name: str
    run: Callable[[], Any]
    """A call that raises if the check fails, and otherwise returns a detail to print."""


class Result(NamedTuple):
    name: str
    passed: bool
    detail: Any
    seconds: float


def default_workers() -> int:
    return min(len(usable_cores()), _MOST_WORKERS)


def _serve(connection: Connection) -> None:
    """Run checks until one fails, since a fault on a GPU spoils every later call of its process."""
    while run := connection.recv():
        try:
            connection.send((True, run()))
        except Exception as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            connection.send((False, f"{type(error).__name__} in {where.name}: {' '.join(str(error).split())[-300:]}"))
            return


class _Worker:
    def __init__(self) -> None:
        context: Any = multiprocessing.get_context(START_METHOD)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, check: Check) -> None:
        self.name, self.start = check.name, time.monotonic()
        self.connection.send(check.run)

    def result(self) -> Result:
        try:
            passed, detail = self.connection.recv() if self.connection.poll() else (False, "it did not end in time")
        except (EOFError, OSError):
            self.process.join()
            passed, detail = False, f"its process ended with status {self.process.exitcode}"
        return Result(self.name, passed, detail, time.monotonic() - self.start)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run_checks(checks: Sequence[Check], workers: int, deadline: float) -> Iterator[Result]:
    """Run checks in order, for up to `LONGEST_SECONDS` each. One that is not over by the deadline has no result."""
    waiting, busy, idle = deque(checks), list[_Worker](), list[_Worker]()
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            while waiting and len(busy) < workers:
                busy.append(idle.pop() if idle else _Worker())
                busy[-1].begin(waiting.popleft())
            due = min(deadline, *(worker.start + LONGEST_SECONDS for worker in busy))
            ready = wait([worker.connection for worker in busy], max(due - time.monotonic(), 0))
            for worker in [
                each for each in busy if each.connection in ready or time.monotonic() >= each.start + LONGEST_SECONDS
            ]:
                result = worker.result()
                busy.remove(worker)
                idle.append(worker) if result.passed else worker.stop()
                yield result
    finally:
        for worker in (*busy, *idle):
            worker.stop()
